//! A command's request and its answer, whichever way they travel.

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

/// A request, which can be sent more than once.
pub(crate) struct Call {
    head: request::Builder,
    body: Bytes,
}

impl Call {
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
    Pieces(mpsc::Receiver<Bytes>),
}

impl Upload {
    pub(super) fn for_router(self) -> Body {
        match self {
            Self::Whole(bytes) => bytes.into(),
            Self::Pieces(pieces) => Body::new(streamed(pieces)),
        }
    }

    pub(super) fn for_http(self) -> reqwest::Body {
        match self {
            Self::Whole(bytes) => bytes.into(),
            Self::Pieces(pieces) => reqwest::Body::wrap(streamed(pieces)),
        }
    }
}

fn streamed(mut pieces: mpsc::Receiver<Bytes>) -> impl HttpBody<Data = Bytes, Error = Infallible> + Send + Sync {
    StreamBody::new(stream::poll_fn(move |context| pieces.poll_recv(context)).map(|piece| Ok(Frame::data(piece))))
}

pub(super) async fn collected(response: Response<Download>) -> Result<Response<Bytes>> {
    let (head, body) = response.into_parts();
    let mut pieces: Vec<_> = body.try_collect().await?;
    Ok(Response::from_parts(head, if pieces.len() == 1 { pieces.swap_remove(0) } else { pieces.concat().into() }))
}

/// Turns a problem into the error that it describes.
pub(crate) fn succeeded(response: &Response<Bytes>) -> Result<()> {
    if response.status().is_success() {
        return Ok(());
    }
    if let Some(location) = response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection()) {
        bail!(
            "the answer was {}, a redirect to {}, which is never followed; check --url and the proxy in front of the server",
            response.status(),
            location.as_bytes().escape_ascii()
        );
    }
    let is_problem =
        response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/problem+json");
    match serde_json::from_slice::<ProblemBody>(response.body()).ok().filter(|_| is_problem) {
        Some(problem) if problem.rejected => Err(NotDone(problem.detail).into()),
        Some(problem) => Err(anyhow!(problem.detail)),
        // The answer to a `HEAD` has no body.
        None if is_problem => bail!("the server answered {}", response.status()),
        None => Err(foreign(response)),
    }
}

/// The error for an answer that something else has given in the server's place.
pub(crate) fn foreign(response: &Response<Bytes>) -> anyhow::Error {
    anyhow!(
        "the answer was {}, and not Tidepost's; check that the address is the server's api.listen",
        response.status()
    )
}

pub(crate) fn parsed<'a, T: serde::Deserialize<'a>>(response: &'a Response<Bytes>) -> Result<T> {
    succeeded(response)?;
    serde_json::from_slice(response.body()).context("the server's answer is not what this release expects")
}
