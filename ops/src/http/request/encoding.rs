//! Content codings: decompresses the body of a write, and compresses an answer if its client
//! accepts that.
//!
//! Only gzip is supported. Any other coding is refused, because its bytes would be stored as
//! records. The limits on a body's size and memory apply to what comes out, so a small request
//! cannot expand without bound.

use std::convert::Infallible;
use std::io::Read;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use http_body_util::BodyExt;
use tidepost_wire::{RecordsError, limits};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::block_in_place;
use tower::{ServiceExt, service_fn};
use tower_http::CompressionLevel;
use tower_http::compression::Compression;
use tower_http::compression::predicate::{NotForContentType, Predicate, SizeAbove};

use super::body::Body;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;

/// A body is decompressed this much at a time, and takes its share of the bodies' memory as it
/// grows.
const STEP_BYTES: u32 = 256 << 10;
/// A shorter answer is not compressed, since it fits in one packet as it is.
const SHORTEST_COMPRESSED: u16 = 1024;

/// A supported `Content-Encoding`.
#[derive(PartialEq)]
enum Coding {
    Identity,
    Gzip,
}

/// Returns `None` for a coding that is not supported, and for one coding on top of another.
fn coding_of(headers: &HeaderMap) -> Option<Coding> {
    let values = headers.get_all(header::CONTENT_ENCODING).iter();
    let names = values
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii);
    let names: Vec<_> =
        names.filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(b"identity")).collect();
    match names[..] {
        [] => Some(Coding::Identity),
        [name] if name.eq_ignore_ascii_case(b"gzip") || name.eq_ignore_ascii_case(b"x-gzip") => {
            Some(Coding::Gzip)
        }
        _ => None,
    }
}

/// Refuses a body in a coding that its route cannot undo.
pub(crate) fn check(headers: &HeaderMap, takes_gzip: bool) -> Result<(), Problem> {
    let (accepted, remedy) = match (coding_of(headers), takes_gzip) {
        (Some(Coding::Identity), _) | (Some(Coding::Gzip), true) => return Ok(()),
        (_, true) => ("gzip", "send the body as it is, or in gzip"),
        (_, false) => ("identity", "send the body as it is"),
    };
    let detail = format!("this request cannot take that Content-Encoding; {remedy}");
    let problem = Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail);
    Err(problem.with_header("accept-encoding", accepted).counted("malformed"))
}

/// Refuses any transfer coding besides `chunked`. hyper undoes only that one, and passes the rest
/// on as the body.
pub(crate) fn check_transfer(headers: &HeaderMap) -> Result<(), Problem> {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
    if codings.all(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked")) {
        return Ok(());
    }
    let detail = "Transfer-Encoding may only be chunked; name gzip in Content-Encoding";
    Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail).counted("malformed"))
}

/// A whole body with its `Content-Encoding` undone, and its share of the memory for bodies. The
/// handler must keep the share until it answers.
pub(crate) struct Decoded(pub(crate) Bytes, pub(crate) Option<OwnedSemaphorePermit>);

impl FromRequest<Arc<Server>> for Decoded {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Problem> {
        let is_gzip = coding_of(request.headers()) == Some(Coding::Gzip);
        let Body(bytes, memory) = Body::from_request(request, server).await?;
        if is_gzip && !bytes.is_empty() {
            block_in_place(|| gunzip(&bytes, server))
        } else {
            Ok(Self(bytes, memory))
        }
    }
}

fn gunzip(compressed: &[u8], server: &Server) -> Result<Decoded, Problem> {
    let reserve = || {
        let detail = "the requests in progress hold all the memory that they may; nothing was accepted, so send it again";
        server
            .body_memory
            .clone()
            .try_acquire_many_owned(STEP_BYTES)
            .map_err(|_| Problem::too_busy(detail))
    };
    let mut decoder = MultiGzDecoder::new(compressed);
    let mut bytes = Vec::new();
    let mut memory = reserve()?;
    loop {
        let length =
            decoder.by_ref().take(STEP_BYTES.into()).read_to_end(&mut bytes).map_err(|error| {
                Problem::bad_request(format!(
                    "the body is not valid gzip ({error}); compress it, or drop Content-Encoding"
                ))
            })?;
        if bytes.len() > limits::BODY_BYTES {
            return Err(RecordsError::TooLarge.into());
        }
        if length < STEP_BYTES as usize {
            bytes.shrink_to_fit();
            return Ok(Decoded(bytes.into(), Some(memory)));
        }
        memory.merge(reserve()?);
    }
}

/// Compresses an answer if the request's `Accept-Encoding` allows. Server-sent events stay as they
/// are, since a compressor for each open connection would take far more memory than the connection.
pub(crate) async fn compressed(response: Response, accepted: HeaderValue) -> Response {
    let mut request = Request::new(());
    request.headers_mut().insert(header::ACCEPT_ENCODING, accepted);
    // The body is fused, because the compressor polls it again after its end.
    let mut response = Some(response.map(BodyExt::fuse));
    let answer = service_fn(move |_| {
        std::future::ready(Ok::<_, Infallible>(response.take().expect("it is asked once")))
    });
    let worthwhile = SizeAbove::new(SHORTEST_COMPRESSED).and(NotForContentType::SSE);
    let compression =
        Compression::new(answer).quality(CompressionLevel::Fastest).compress_when(worthwhile);
    let Ok(response) = compression.oneshot(request).await;
    response.map(axum::body::Body::new)
}
