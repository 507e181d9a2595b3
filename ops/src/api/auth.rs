//! Who may use the API over the network, and the count of what is refused there.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use tidepost_replicator::Event;

use super::problem::{Counted, Problem};
use crate::server::Server;

/// The routes behind the bearer token.
pub(crate) fn guarded(server: Arc<Server>, token: &str) -> Router {
    // BLAKE3 hashes compare in constant time, and tokens of any length have one.
    super::router(server.clone()).layer(from_fn_with_state((server, blake3::hash(token.as_bytes())), guard))
}

async fn guard(State((server, token)): State<(Arc<Server>, blake3::Hash)>, request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = match check(&server, token, &request) {
        Ok(()) => next.run(request).await,
        Err(problem) => problem.into_response(),
    };
    // The problem's own words stay out of the log, since they may quote the request.
    if let Some(Counted(reason)) = response.extensions().get() {
        (server.observer)(&Event::Refused { peer: None, reason, detail: format!("a request: {}", response.status()) });
    }
    // These may come before the body has been read, and the connection then takes no other request.
    let is_early = response.extensions().get::<Counted>().is_some() || [404, 405].contains(&response.status().as_u16());
    if has_body && is_early {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn check(server: &Server, token: blake3::Hash, request: &Request) -> Result<(), Problem> {
    let authorization = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let shown =
        authorization.and_then(|value| value.split_once(' ')).filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
    let has_token = shown.is_some_and(|(_, shown)| blake3::hash(shown.trim().as_bytes()) == token);
    if !has_token && request.method() != Method::OPTIONS {
        let path = request.uri().path();
        let is_open = ["/v1/stream/", "/v1/records/", "/v1/receipts/"].iter().any(|open| path.starts_with(open));
        if server.config().api.auth || !is_open {
            let detail =
                "the token is missing or unknown; send `Authorization: Bearer TOKEN` with the one in admin.token";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, detail)
                .with_header("www-authenticate", "Bearer")
                .counted("unauthorized"));
        }
        check_is_local(request.headers())?;
    }
    Ok(())
}

/// With no token to ask for, a web page must not be able to reach the API through its reader's browser.
fn check_is_local(headers: &HeaderMap) -> Result<(), Problem> {
    let authority = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_loopback = authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    });
    if is_loopback && !headers.contains_key(header::ORIGIN) {
        return Ok(());
    }
    let detail = "with no token, only a request to localhost that comes from no web page is served; send the token";
    Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("unauthorized"))
}
