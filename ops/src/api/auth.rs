//! Who may use the API over the network, and the count of what is refused there.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use tidepost_replicator::Event;
use tower::ServiceExt;

use super::access::Access;
use super::browser;
use super::problem::{Counted, Problem};
use crate::config::ApiConfig;
use crate::listener::Handler;
use crate::server::Server;
use crate::token;

/// The routes for a command that has opened the data itself, and so may do everything.
pub(crate) fn trusted(server: Arc<Server>) -> Router {
    super::router(server).layer(Extension(Access::Everything))
}

/// The routes for the network.
pub(crate) fn guarded(server: Arc<Server>, admin_token: &str) -> Handler {
    // Not as layers of the router, each of which would box and clone for every request.
    let guard = Arc::new(Guard { router: super::router(server.clone()), server, admin: token::hash(admin_token) });
    Arc::new(move |request| Box::pin(answer(guard.clone(), request)))
}

struct Guard {
    server: Arc<Server>,
    admin: blake3::Hash,
    router: Router,
}

/// Answers every `OPTIONS` itself, so that none reaches a route.
async fn answer(guard: Arc<Guard>, request: Request) -> Response {
    let origin = browser::allowed_origin(&guard.server.config().api, request.headers());
    let is_preflight = request.method() == Method::OPTIONS;
    let mut response = if is_preflight { StatusCode::NO_CONTENT.into_response() } else { pass(&guard, request).await };
    browser::inform(response.headers_mut(), origin, is_preflight);
    response
}

async fn pass(Guard { server, admin, router }: &Guard, mut request: Request) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = match identify(server, *admin, &request) {
        Ok(access) => {
            request.extensions_mut().insert(access);
            router.clone().oneshot(request).await.into_response()
        }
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

fn identify(server: &Arc<Server>, admin: blake3::Hash, request: &Request) -> Result<Access, Problem> {
    let shown = bearer(request.headers()).map(token::hash);
    if shown == Some(admin) {
        return Ok(Access::Everything);
    }
    let (config, is_for_applications) = (server.config(), is_for_applications(request.uri().path()));
    let open = (is_for_applications && !config.api.auth).then(|| check_is_local(&config.api, request.headers()));
    match (open, config.tokens.iter().find(|(_, token)| Some(token.hash) == shown)) {
        (Some(Ok(())), _) => Ok(Access::Everything),
        (_, Some((name, token))) if is_for_applications || request.uri().path().starts_with("/v1/roles/") => {
            Ok(Access::Token { server: server.clone(), name: name.clone(), hash: token.hash })
        }
        (_, Some(_)) => {
            let detail =
                "this token is only for streams, records, receipts, roles and the feed; use the one in admin.token";
            Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("not_granted"))
        }
        (Some(Err(problem)), None) => Err(problem),
        (None, None) => {
            let detail = "the token is missing or unknown; send `Authorization: Bearer TOKEN` (for a command, set \
                          TIDEPOST_TOKEN) with one from `tidepost token add`, or the one in admin.token";
            Err(Problem::new(StatusCode::UNAUTHORIZED, detail)
                .with_header("www-authenticate", "Bearer")
                .counted("unauthorized"))
        }
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (kind, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    kind.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}

/// The routes that `api.auth = false` opens. They and those of roles check a token's grants through [`Access`].
/// Every other one is for `admin.token` alone.
fn is_for_applications(path: &str) -> bool {
    ["/v1/feed", "/v1/openapi.json"].contains(&path)
        || ["/v1/stream/", "/v1/records/", "/v1/receipts/"].iter().any(|route| path.starts_with(route))
}

/// With no token to ask for, an unlisted web page must not be able to reach the API through its reader's browser.
fn check_is_local(api: &ApiConfig, headers: &HeaderMap) -> Result<(), Problem> {
    let authority = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_loopback = authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    });
    let detail = if !is_loopback {
        "with no token, only a request to localhost or a loopback address is served; use one of those, or send a token"
    } else if headers.contains_key(header::ORIGIN) && browser::allowed_origin(api, headers).is_none() {
        "with no token, a web page is served only if its origin is listed; add it to api.cors_origins"
    } else {
        return Ok(());
    };
    Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("unauthorized"))
}
