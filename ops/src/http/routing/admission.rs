//! The steps that every request from the network passes through, before and after its handler.
//!
//! Before: the token is identified, and then the parameters and headers are checked. No handler
//! sees a request that fails either. After: a refusal is counted for the metrics, the headers for
//! browsers are added, and the answer is compressed. The steps are one function rather than layers
//! of the router, each of which would box and clone for every request.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use tidepost_replicator::{Event, Observer};

use super::bearer::{self, Bearer};
use super::route_table;
use crate::config::Config;
use crate::http::request::encoding;
use crate::http::response::browser;
use crate::http::response::problem::{Counted, Early, Problem};
use crate::schema::contract::AT_HOST_HEADER;
use crate::schema::offset::Offset;

/// Gives a request to `route` if it is admitted, and completes the answer. `admin` is the hash of
/// the admin token. Every `OPTIONS` is answered here, with no token, and reaches no route.
pub(super) async fn answer<F: Future<Output = Response>>(
    config: Arc<Config>,
    admin: blake3::Hash,
    observer: &Observer,
    request: Request,
    route: impl FnOnce(Request, Bearer) -> F,
) -> Response {
    let origin = browser::allowed_origin(&config.api, request.headers());
    let is_preflight = request.method() == Method::OPTIONS;
    let has_body = !request.body().is_end_stream();
    // Compression takes away an answer's length, which is all that marks its end under HTTP/1.0.
    let may_compress = request.method() != Method::HEAD && request.version() != Version::HTTP_10;
    let accepted_codings =
        request.headers().get(header::ACCEPT_ENCODING).filter(|_| may_compress).cloned();
    let takes_no_hashes = takes_no_hashes(request.headers());
    let mut response = if is_preflight {
        StatusCode::NO_CONTENT.into_response()
    } else {
        match admit(&config, admin, &request) {
            Ok(bearer) => route(request, bearer).await,
            Err(problem) => problem.into_response(),
        }
    };
    // The problem's detail stays out of the log, since it may quote the request.
    if let Some(Counted(reason)) = response.extensions().get() {
        observer(&Event::Refused {
            peer: None,
            reason,
            detail: format!("a request: {}", response.status()),
        });
    }
    // An early answer may leave the request's body unread, so the connection cannot be used again.
    let is_early = response.extensions().get::<Early>().is_some()
        || [404, 405].contains(&response.status().as_u16());
    if has_body && is_early {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    browser::add_headers(response.headers_mut(), origin, is_preflight);
    if takes_no_hashes {
        drop_hash_from_offset(response.headers_mut());
    }
    match accepted_codings {
        Some(accepted) => encoding::compressed(response, accepted).await,
        None => response,
    }
}

/// The token is checked first, so that a stranger learns nothing of what a route takes.
fn admit(config: &Config, admin: blake3::Hash, request: &Request) -> Result<Bearer, Problem> {
    let bearer = bearer::identify(config, admin, request)?;
    route_table::check(request)?;
    Ok(bearer)
}

/// Whether the request is from a cluster member of release 0.1, which keeps its role log (the
/// record of who its coordinator is) in a stream on this server. Such a member sends no
/// `User-Agent` and cannot read an offset with a history hash, so it would lose its role log the
/// moment that this server was upgraded.
fn takes_no_hashes(request: &HeaderMap) -> bool {
    request.contains_key(AT_HOST_HEADER) && !request.contains_key(header::USER_AGENT)
}

fn drop_hash_from_offset(answer: &mut HeaderMap) {
    if let Some(value) = answer.get_mut("stream-next-offset")
        && let Some(offset) = value.to_str().ok().and_then(Offset::parse)
    {
        *value = HeaderValue::try_from(Offset { history: None, ..offset }.to_string())
            .expect("an offset is ASCII");
    }
}
