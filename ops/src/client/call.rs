//! A command's request and the answer to it, in a form that is the same over HTTP and for a stopped
//! server that the command has opened itself. This file also turns the API's error answers into
//! errors with the right exit status.

use std::convert::Infallible;

use anyhow::{Context, Result, anyhow, bail};
use axum::body::{Body, HttpBody};
use axum::http::{Method, Request, Response, header, request};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::StreamBody;
use hyper::body::Frame;
use serde::Serialize;
use tokio::sync::mpsc;

use crate::base::failure::NotDone;
use crate::schema::ProblemBody;

/// A request whose whole body is in memory, so that it can be sent more than once.
pub(crate) struct Call {
    head: request::Builder,
    body: Bytes,
}

impl Call {
    /// A request with no body. `path` includes the query, and is already escaped.
    pub(crate) fn new(method: Method, path: impl AsRef<str>) -> Self {
        Self { head: Request::builder().method(method).uri(path.as_ref()), body: Bytes::new() }
    }

    pub(crate) fn header(self, name: &'static str, value: impl ToString) -> Self {
        Self { head: self.head.header(name, value.to_string()), ..self }
    }

    pub(crate) fn body(self, content_type: impl ToString, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self.header("content-type", content_type) }
    }

    pub(crate) fn json(self, body: &impl Serialize) -> Result<Self> {
        Ok(self.body("application/json", serde_json::to_vec(body)?))
    }

    pub(super) fn build(self) -> Result<Request<Bytes>> {
        self.head.body(self.body).context("the request cannot be written in HTTP")
    }
}

/// The body of an answer, as it arrives.
pub(crate) type Download = BoxStream<'static, Result<Bytes>>;

/// The body of a request.
pub(super) enum Upload {
    Whole(Bytes),
    /// A body that is streamed, and ends when the channel closes.
    Pieces(mpsc::Receiver<Bytes>),
}

impl Upload {
    /// The body for the routes in this process.
    pub(super) fn for_router(self) -> Body {
        match self {
            Self::Whole(bytes) => bytes.into(),
            Self::Pieces(pieces) => Body::new(streamed(pieces)),
        }
    }

    /// The body for a running server.
    pub(super) fn for_http(self) -> reqwest::Body {
        match self {
            Self::Whole(bytes) => bytes.into(),
            Self::Pieces(pieces) => reqwest::Body::wrap(streamed(pieces)),
        }
    }
}

fn streamed(
    mut pieces: mpsc::Receiver<Bytes>,
) -> impl HttpBody<Data = Bytes, Error = Infallible> + Send + Sync {
    let pieces = stream::poll_fn(move |context| pieces.poll_recv(context));
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece))))
}

/// Reads the whole body of an answer into memory.
pub(super) async fn collect_body(response: Response<Download>) -> Result<Response<Bytes>> {
    let (head, body) = response.into_parts();
    let mut pieces: Vec<_> = body.try_collect().await?;
    let body = if pieces.len() == 1 { pieces.swap_remove(0) } else { pieces.concat().into() };
    Ok(Response::from_parts(head, body))
}

/// Fails with the error that the answer describes, unless its status is a success. A rejection by
/// the stream's host, the server that orders its writes, becomes [`NotDone`], which exits 3.
pub(crate) fn check_success(response: &Response<Bytes>) -> Result<()> {
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    if status.is_redirection()
        && let Some(location) = response.headers().get(header::LOCATION)
    {
        bail!(
            "the answer was {status}, a redirect to {}, which is never followed; check --url and \
             the proxy in front of the server",
            location.as_bytes().escape_ascii()
        );
    }
    let content_type = response.headers().get(header::CONTENT_TYPE);
    if content_type.is_none_or(|kind| kind != "application/problem+json") {
        return Err(foreign_answer(response));
    }
    match serde_json::from_slice::<ProblemBody>(response.body()) {
        Ok(problem) if problem.rejected => Err(NotDone(problem.detail).into()),
        Ok(problem) => Err(anyhow!(problem.detail)),
        // The answer to a `HEAD` has no body.
        Err(_) => bail!("the server answered {status}"),
    }
}

/// The error for an answer that something else, such as a proxy, gave in the server's place.
pub(crate) fn foreign_answer(response: &Response<Bytes>) -> anyhow::Error {
    anyhow!(
        "the answer was {}, and not Tidepost's; check that the address is the server's api.listen",
        response.status()
    )
}

/// Parses the JSON body of a successful answer. Any other answer fails as in [`check_success`].
pub(crate) fn parse_json<'a, T: serde::Deserialize<'a>>(
    response: &'a Response<Bytes>,
) -> Result<T> {
    check_success(response)?;
    serde_json::from_slice(response.body())
        .context("the server's answer is not what this release expects")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_for(content_type: &str, body: serde_json::Value) -> anyhow::Error {
        let answer = Response::builder().status(409).header(header::CONTENT_TYPE, content_type);
        check_success(&answer.body(body.to_string().into()).unwrap()).unwrap_err()
    }

    #[test]
    fn only_a_rejection_in_tideposts_own_problem_format_counts_as_the_hosts() {
        let problem = |rejected| {
            serde_json::json!({
                "title": "", "status": 409, "detail": "closed", "rejected": rejected,
            })
        };
        assert!(error_for("application/problem+json", problem(true)).is::<NotDone>());
        let refusal = error_for("application/problem+json", problem(false));
        assert!(!refusal.is::<NotDone>() && refusal.to_string() == "closed");
        assert!(
            error_for("application/json", problem(true)).to_string().contains("not Tidepost's")
        );
    }
}
