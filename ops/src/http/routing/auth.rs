//! Who may use the API over the network, and the count of what is refused there.

use std::sync::{Arc, PoisonError, RwLock};

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use futures_util::FutureExt;
use tidepost_replicator::{Event, Observer};
use tower::ServiceExt;

use super::route_table;
use crate::base::url::is_loopback;
use crate::config::{ApiConfig, Config, token};
use crate::http::listener::Handler;
use crate::http::request::access::{Access, AdminKeeper};
use crate::http::request::encoding;
use crate::http::response::browser;
use crate::http::response::problem::{Counted, Early, Problem};
use crate::http::state::server::Server;
use crate::schema::TokenName;
use crate::schema::contract::AT_HOST_HEADER;
use crate::schema::offset::Offset;

/// The routes for a command that has opened the data itself, and so may do everything.
pub(crate) fn trusted(server: Arc<Server>) -> Router {
    crate::http::routing::routes::router(server).layer(Extension(Access::Everything))
}

/// The routes for the network, on a server of its own.
pub(crate) struct Guard {
    server: Arc<Server>,
    admin: RwLock<blake3::Hash>,
    router: Router,
}

impl Guard {
    pub(crate) fn new(server: Arc<Server>, admin_token: &str) -> Arc<Self> {
        Arc::new(Self {
            router: crate::http::routing::routes::router(server.clone()),
            server,
            admin: token::hash(admin_token).into(),
        })
    }

    pub(crate) fn replace_admin_token(&self, admin_token: &str) {
        *self.admin.write().unwrap_or_else(PoisonError::into_inner) = token::hash(admin_token);
    }

    /// Not as layers of the router, each of which would box and clone for every request.
    pub(crate) fn handler(self: Arc<Self>) -> Handler {
        Arc::new(move |request| Box::pin(self.clone().answer(request)))
    }

    async fn answer(self: Arc<Self>, request: Request) -> Response {
        let route = |mut request: Request, bearer: Bearer| {
            request.extensions_mut().insert(bearer.access(&self.server, self.clone()));
            self.router.clone().oneshot(request).map(IntoResponse::into_response)
        };
        answer(self.server.config(), self.admin(), &self.server.observer, request, route).await
    }
}

impl AdminKeeper for Guard {
    fn admin(&self) -> blake3::Hash {
        *self.admin.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The token by which a request is let in.
pub(crate) enum Bearer {
    Unneeded,
    Admin(blake3::Hash),
    Token(TokenName, blake3::Hash),
}

impl Bearer {
    pub(crate) fn access(self, server: &Arc<Server>, keeper: Arc<dyn AdminKeeper>) -> Access {
        match self {
            Self::Unneeded => Access::Everything,
            Self::Admin(hash) => Access::Admin { keeper, hash },
            Self::Token(name, hash) => Access::Token { server: server.clone(), name, hash },
        }
    }
}

/// Gives a request to `route` if its sender is known. It answers every `OPTIONS` itself, so that none reaches a route.
pub(crate) async fn answer<F: Future<Output = Response>>(
    config: Arc<Config>,
    admin: blake3::Hash,
    observer: &Observer,
    request: Request,
    route: impl FnOnce(Request, Bearer) -> F,
) -> Response {
    let origin = browser::allowed_origin(&config.api, request.headers());
    let (is_preflight, has_body) = (request.method() == Method::OPTIONS, !request.body().is_end_stream());
    // Compression takes away an answer's length, which is all that marks its end under HTTP/1.0.
    let may_compress = request.method() != Method::HEAD && request.version() != Version::HTTP_10;
    let accepted_codings = request.headers().get(header::ACCEPT_ENCODING).filter(|_| may_compress);
    let (accepted_codings, takes_no_hashes) = (accepted_codings.cloned(), takes_no_hashes(request.headers()));
    let admit = || identify(&config, admin, &request).and_then(|bearer| route_table::check(&request).map(|()| bearer));
    let mut response = match (!is_preflight).then(admit) {
        None => StatusCode::NO_CONTENT.into_response(),
        Some(Ok(bearer)) => route(request, bearer).await,
        Some(Err(problem)) => problem.into_response(),
    };
    // The problem's own words stay out of the log, since they may quote the request.
    if let Some(Counted(reason)) = response.extensions().get() {
        observer(&Event::Refused { peer: None, reason, detail: format!("a request: {}", response.status()) });
    }
    // These may come before the body has been read, and the connection then takes no other request.
    let is_early = response.extensions().get::<Early>().is_some() || [404, 405].contains(&response.status().as_u16());
    if has_body && is_early {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    browser::inform(response.headers_mut(), origin, is_preflight);
    if takes_no_hashes {
        drop_hash_from_offset(response.headers_mut());
    }
    match accepted_codings {
        Some(accepted) => encoding::compressed(response, accepted).await,
        None => response,
    }
}

/// A cluster's member says by its `User-Agent` that it can read an offset with a history hash. One of release 0.1
/// cannot, and would lose its role log the moment that its witness was upgraded.
fn takes_no_hashes(request: &HeaderMap) -> bool {
    request.contains_key(AT_HOST_HEADER) && !request.contains_key(header::USER_AGENT)
}

fn drop_hash_from_offset(answer: &mut HeaderMap) {
    if let Some(value) = answer.get_mut("stream-next-offset")
        && let Some(offset) = value.to_str().ok().and_then(Offset::parse)
    {
        *value = HeaderValue::try_from(Offset { history: None, ..offset }.to_string()).expect("an offset is ASCII");
    }
}

fn identify(config: &Config, admin: blake3::Hash, request: &Request) -> Result<Bearer, Problem> {
    let shown = bearer(request.headers()).map(token::hash);
    if shown == Some(admin) {
        return Ok(Bearer::Admin(admin));
    }
    let is_for_applications = is_for_applications(request.uri().path());
    let open = (is_for_applications && !config.api.auth).then(|| check_is_local(&config.api, request.headers()));
    match (open, config.tokens.iter().find(|(_, token)| Some(token.hash) == shown)) {
        (Some(Ok(())), _) => Ok(Bearer::Unneeded),
        (_, Some((name, token))) if is_for_applications || request.uri().path().starts_with("/v1/roles/") => {
            Ok(Bearer::Token(name.clone(), token.hash))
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

/// Whether the request shows a token that is none of these.
pub(crate) fn shows_unknown_token(config: &Config, admin: blake3::Hash, headers: &HeaderMap) -> bool {
    let is_known = |shown| shown == admin || config.tokens.values().any(|token| token.hash == shown);
    bearer(headers).is_some_and(|shown| !is_known(token::hash(shown)))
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
    let detail = if !authority.is_some_and(|authority| is_loopback(authority.host())) {
        "with no token, only a request to localhost or a loopback address is served; use one of those, or send a token"
    } else if headers.contains_key(header::ORIGIN) && browser::allowed_origin(api, headers).is_none() {
        "with no token, a web page is served only if its origin is listed; add it to api.cors_origins"
    } else {
        return Ok(());
    };
    Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("unauthorized"))
}
