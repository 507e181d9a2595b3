//! The headers for browsers: CORS for the pages in `api.cors_origins`, and protections that keep
//! any other page from embedding an answer. `routing` adds them to the answer of every request that
//! passes through `admission`.
//!
//! A header that a route takes or gives must be listed here, or a page's script cannot use it.

use axum::http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::config::{ApiConfig, Origin};

/// The headers on every answer. The resource policy binds only requests made without CORS, so it
/// does not hinder the listed pages.
pub(crate) const PROTECTIONS: [(&str, &str); 2] =
    [("x-content-type-options", "nosniff"), ("cross-origin-resource-policy", "same-origin")];

/// The methods that a listed page may use.
const METHODS: &str = "GET, HEAD, PUT, POST, PATCH, DELETE, OPTIONS";
/// The headers that a listed page may send.
const REQUEST_HEADERS: &str = "Authorization, Content-Type, Content-Encoding, If-None-Match, If-Match, Idempotency-Key, Prefer, \
    Last-Event-ID, Tidepost-Apply, Tidepost-At-Host, \
    Stream-Seq, Stream-TTL, Stream-Expires-At, Stream-Closed, Producer-Id, Producer-Epoch, Producer-Seq";
/// The headers that a listed page may read.
const ANSWER_HEADERS: &str = "ETag, Location, Retry-After, Tidepost-Receipt, Tidepost-Max-Delta, Tidepost-Apply, \
    Tidepost-State, Tidepost-Content-Type, Tidepost-Standby, Tidepost-Coordinator, Tidepost-Coordinator-Url, \
    Stream-Next-Offset, Stream-Cursor, Stream-Up-To-Date, Stream-Closed, Stream-TTL, Stream-Expires-At, \
    Stream-SSE-Data-Encoding, Producer-Epoch, Producer-Seq, Producer-Expected-Seq, Producer-Received-Seq";
/// How long a browser may keep the answer to a preflight.
const PREFLIGHT_SECONDS: &str = "600";

/// The value for `Access-Control-Allow-Origin`, if the request comes from a listed page.
pub(crate) fn allowed_origin(api: &ApiConfig, request: &HeaderMap) -> Option<HeaderValue> {
    let origin = request.get(header::ORIGIN)?;
    api.cors_origins.iter().find_map(|listed| match listed {
        Origin::Any => Some(HeaderValue::from_static("*")),
        Origin::Exactly(listed) => (origin == listed).then(|| origin.clone()),
    })
}

/// Adds the protections to an answer, and the CORS headers if [`allowed_origin`] gave an `origin`.
pub(crate) fn add_headers(
    headers: &mut HeaderMap,
    origin: Option<HeaderValue>,
    is_preflight: bool,
) {
    for (name, value) in PROTECTIONS {
        headers.insert(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
    headers.append(header::VARY, HeaderValue::from_static("Origin"));
    let Some(origin) = origin else { return };
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    if is_preflight {
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(METHODS));
        headers.insert(
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            HeaderValue::from_static(REQUEST_HEADERS),
        );
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static(PREFLIGHT_SECONDS));
    }
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(ANSWER_HEADERS));
}
