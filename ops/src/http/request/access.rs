//! Decides which streams the sender of a request may use.
//!
//! `routing` identifies the sender by its token, and attaches an [`Access`] to the request. A
//! token's grants, its permissions to read, append to or write the streams that match a pattern,
//! are looked up in the current configuration at each check, and never cached. So a long upload or
//! a live read checks again, and ends once its token has been removed.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use tidepost_wire::StreamRef;

use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Grant, TokenName};

/// Who sent a request, as far as permissions go.
#[derive(Clone)]
pub(crate) enum Access {
    /// No token is needed: `api.auth = false` opens the route, or a command has opened the data
    /// itself.
    Everything,
    /// The admin token, which may do everything for as long as `admin.token` has this hash.
    Admin { source: Arc<dyn AdminHashSource>, hash: blake3::Hash },
    /// An application's token, which has its grants for as long as its name has this hash.
    Token { server: Arc<Server>, name: TokenName, hash: blake3::Hash },
}

/// Knows the hash of `admin.token` as it is now.
pub(crate) trait AdminHashSource: Send + Sync {
    fn admin(&self) -> blake3::Hash;
}

impl Access {
    pub(crate) fn may_read(&self, stream: &StreamRef) -> bool {
        self.has(Grant::Read, stream)
    }

    pub(crate) fn may_append(&self, stream: &StreamRef) -> bool {
        self.has(Grant::Append, stream)
    }

    fn has(&self, grant: Grant, stream: &StreamRef) -> bool {
        match self {
            Self::Everything => true,
            Self::Admin { source, hash } => source.admin() == *hash,
            Self::Token { server, name, hash } => {
                let config = server.config();
                config.tokens.get(name).is_some_and(|token| {
                    token.hash == *hash
                        && token.grants.allow(grant, stream, &config.api.default_host)
                })
            }
        }
    }

    /// Refuses a request for `stream` that the grants do not cover. The method and `Stream-Closed`
    /// decide which grant it needs.
    pub(crate) fn check(&self, request: &Parts, stream: &StreamRef) -> Result<(), Problem> {
        let (grant, action, flag) = match request.method {
            Method::GET | Method::HEAD => (Grant::Read, "read", "--read"),
            Method::PUT | Method::POST if may_close(&request.headers) => {
                (Grant::Write, "close", "--write")
            }
            Method::PUT | Method::POST => (Grant::Append, "create or append to", "--append"),
            _ => (Grant::Write, "delete", "--write"),
        };
        if self.has(grant, stream) {
            return Ok(());
        }
        let is_producer = request.headers.keys().any(|name| name.as_str().starts_with("producer-"));
        let detail = format!(
            "this token may not {action} {stream}; use one that was added with {flag} for that stream"
        );
        Err(Problem::new(StatusCode::FORBIDDEN, detail)
            .for_producer(is_producer)
            .counted("not_granted"))
    }

    /// Refuses a request whose token was removed, or lost its grant, while its body was arriving.
    /// The stream is the one that the `Stream` extractor left in the request's extensions.
    pub(crate) fn check_again(request: &Parts) -> Result<(), Problem> {
        match (request.extensions.get::<Self>(), request.extensions.get::<StreamRef>()) {
            (Some(access), Some(stream)) => access.check(request, stream),
            (Some(Self::Admin { source, hash }), None) if source.admin() != *hash => {
                let detail = "admin.token changed while the request was coming; send it again with the new one";
                Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("not_granted"))
            }
            _ => Ok(()),
        }
    }

    /// Ends a read whose token has been removed, or has lost its grant, since the request came.
    pub(crate) fn check_still_reads(&self, stream: &StreamRef) -> Result<(), Problem> {
        if self.may_read(stream) {
            return Ok(());
        }
        let detail = format!(
            "this token may no longer read {stream}; use one that was added with --read for it"
        );
        Err(Problem::new(StatusCode::FORBIDDEN, detail))
    }

    /// Refuses to show the receipt of a write to `stream` to a token with no grant on it. The
    /// refusal does not reveal the stream's name.
    pub(crate) fn check_receipt(&self, stream: &StreamRef) -> Result<(), Problem> {
        if self.may_read(stream) || self.may_append(stream) {
            return Ok(());
        }
        let detail = "this token has no grant on the stream of that receipt; use the token that made the write";
        Err(Problem::new(StatusCode::FORBIDDEN, detail).counted("not_granted"))
    }
}

/// Whether any `Stream-Closed` header says `true`. All are looked at, so that the check holds
/// whichever one a handler reads.
fn may_close(headers: &HeaderMap) -> bool {
    headers
        .get_all("stream-closed")
        .iter()
        .any(|value| value.as_bytes().trim_ascii().eq_ignore_ascii_case(b"true"))
}

impl<S: Sync> FromRequestParts<S> for Access {
    type Rejection = Problem;

    /// Fails closed: a request whose sender `routing` has not identified gets no access.
    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let unguarded = || {
            Problem::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "this route has no guard; report the bug",
            )
        };
        parts.extensions.get().cloned().ok_or_else(unguarded)
    }
}
