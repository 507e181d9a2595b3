//! Identifies the sender of a request by its bearer token, and decides which routes it may reach.
//!
//! The admin token reaches every route. An application's token reaches only streams, records,
//! receipts, roles and the feed, whose handlers then check its grants (its permissions on streams),
//! and the OpenAPI description. With `api.auth = false`, a request to loopback needs no token for
//! those routes, apart from roles. Only hashes of tokens are compared, and in constant time.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};

use crate::base::url::is_loopback;
use crate::config::{ApiConfig, Config, token};
use crate::http::request::access::{Access, AdminHashSource};
use crate::http::response::browser;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::TokenName;

/// The token by which a request was let in, with the hash that it had then.
pub(super) enum Bearer {
    Unneeded,
    Admin(blake3::Hash),
    Token(TokenName, blake3::Hash),
}

impl Bearer {
    /// The permissions that the handlers will ask about.
    pub(super) fn access(self, server: &Arc<Server>, source: Arc<dyn AdminHashSource>) -> Access {
        match self {
            Self::Unneeded => Access::Everything,
            Self::Admin(hash) => Access::Admin { source, hash },
            Self::Token(name, hash) => Access::Token { server: server.clone(), name, hash },
        }
    }
}

/// Finds the request's token among those that are valid now, or refuses the request. `admin` is the
/// hash of the admin token.
pub(super) fn identify(
    config: &Config,
    admin: blake3::Hash,
    request: &Request,
) -> Result<Bearer, Problem> {
    let shown = bearer(request.headers()).map(token::hash);
    if shown == Some(admin) {
        return Ok(Bearer::Admin(admin));
    }
    let is_for_applications = is_for_applications(request.uri().path());
    let open = (is_for_applications && !config.api.auth)
        .then(|| check_is_local(&config.api, request.headers()));
    match (open, config.tokens.iter().find(|(_, token)| Some(token.hash) == shown)) {
        (Some(Ok(())), _) => Ok(Bearer::Unneeded),
        (_, Some((name, token)))
            if is_for_applications || request.uri().path().starts_with("/v1/roles/") =>
        {
            Ok(Bearer::Token(name.clone(), token.hash))
        }
        (_, Some(_)) => {
            let detail = "this token is only for streams, records, receipts, roles and the feed; use the one in admin.token";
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

/// Whether the request has a token, and that is neither the admin token nor one in `config`.
pub(super) fn shows_unknown_token(
    config: &Config,
    admin: blake3::Hash,
    headers: &HeaderMap,
) -> bool {
    let is_known =
        |shown| shown == admin || config.tokens.values().any(|token| token.hash == shown);
    bearer(headers).is_some_and(|shown| !is_known(token::hash(shown)))
}

/// The secret in `Authorization: Bearer`.
fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (kind, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    kind.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}

/// Whether `api.auth = false` opens the route. These routes and those of roles check a token's
/// grants through [`Access`]. Every other route is for `admin.token` alone.
fn is_for_applications(path: &str) -> bool {
    ["/v1/feed", "/v1/openapi.json"].contains(&path)
        || ["/v1/stream/", "/v1/records/", "/v1/receipts/"]
            .iter()
            .any(|route| path.starts_with(route))
}

/// Refuses a request without a token that an unlisted web page may have sent through its visitor's
/// browser. Checking `Host` defeats DNS rebinding, and checking `Origin` defeats a direct request.
fn check_is_local(api: &ApiConfig, headers: &HeaderMap) -> Result<(), Problem> {
    let authority =
        headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let detail = if !authority.is_some_and(|authority| is_loopback(authority.host())) {
        "with no token, only a request to localhost or a loopback address is served; use one of those, or send a token"
    } else if headers.contains_key(header::ORIGIN)
        && browser::allowed_origin(api, headers).is_none()
    {
        "with no token, a web page is served only if its origin is listed; add it to api.cors_origins"
    } else {
        return Ok(());
    };
    Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("unauthorized"))
}
