//! Reads in the Durable Streams protocol. They serve committed data only.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use tidepost_wire::{Expiry, Life};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::access::Access;
use super::offset::Offset;
use super::reader::{Chunk, Reader, live_cursor};
use super::request::{self, Params, Stream};
use super::shapes::time_text;
use super::stream_write::tail_headers;
use super::{APPLY_HEADER, MAX_DELTA_HEADER, Problem, sse};
use crate::server::Server;

/// An answer ends with the delta that takes it past this.
const ANSWER_BYTES: usize = 4 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct GetParams {
    /// `-1` for the first record that is kept, `now` for the end, or a `Stream-Next-Offset`.
    offset: Option<String>,
    #[param(inline)]
    live: Option<Live>,
    /// The last `Stream-Cursor`, so that a cache does not give the last answer again.
    cursor: Option<String>,
}

#[derive(Deserialize, Clone, Copy, PartialEq, ToSchema)]
#[serde(rename_all = "kebab-case")]
enum Live {
    LongPoll,
    Sse,
}

/// Tell a stream's type, end and expiry.
#[utoipa::path(
    head, path = "/v1/stream/{*stream}", operation_id = "describeStream",
    responses((status = 200, description = "It exists", headers(("Stream-Next-Offset" = String)))),
)]
pub(super) async fn head(State(server): State<Arc<Server>>, Stream(stream): Stream) -> Result<Response, Problem> {
    let head = server.node.head(stream, false).await?;
    let about = request::life(&server, &head).map(|life| {
        let expiry = life.expiry.map(|expiry| match expiry {
            Expiry::Idle { seconds } => ("stream-ttl", seconds.to_string()),
            Expiry::At(time) => ("stream-expires-at", time_text(time)),
        });
        let terms = expiry.into_iter().chain(life.apply.as_ref().map(|name| (APPLY_HEADER, name.to_string())));
        (content_headers(life, "no-store"), head.state.tail().map(tail_headers), AppendHeaders(terms), ())
    });
    Ok((AppendHeaders(head.max_delta.map(|limit| (MAX_DELTA_HEADER, limit))), about).into_response())
}

/// Read committed records after an offset, at once or as they come.
#[utoipa::path(
    get, path = "/v1/stream/{*stream}", operation_id = "readStream",
    params(
        GetParams,
        ("If-None-Match" = Option<String>, Header, description = "The ETag of an earlier answer"),
    ),
    responses(
        (status = 200, description = "In the stream's type, or as events", body = String, content_type = "*/*", headers(("Stream-Next-Offset" = String))),
        (status = 204, description = "A long poll found nothing", headers(("Stream-Next-Offset" = String))),
        (status = 304, description = "It is as `If-None-Match` says"),
    ),
)]
pub(super) async fn get(
    State(server): State<Arc<Server>>,
    access: Access,
    Stream(stream): Stream,
    Params(GetParams { offset, live, cursor }): Params<GetParams>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    if live.is_some() && offset.is_none() {
        return Err(Problem::bad_request("a live read needs an offset; send -1, now, or a Stream-Next-Offset"));
    }
    let offset = offset.as_deref().filter(|offset| Offset::parse(offset) != Some(Offset::START));
    let (offset, deadline) = (offset.unwrap_or("-1"), Instant::now() + server.config().api.long_poll);
    let mut reader = Reader::open(server, access, stream, offset, live.is_some()).await?;
    match live {
        Some(Live::Sse) => {
            // A client that starts at the end of a closed stream is told so in headers too, however it reads.
            let end = reader.closed_tail().filter(|_| offset == "now");
            let about = end.map(|tail| (tail_headers(tail), [("stream-up-to-date", "true")]));
            return Ok((about, sse::answer(reader, cursor).await?).into_response());
        }
        Some(Live::LongPoll) => reader.wait(deadline).await?,
        None => {}
    }
    let (Chunk { start, tail, is_up_to_date, .. }, body) = reader.read(ANSWER_BYTES, |_, records| records).await?;
    // A cache keeps the headers that a 304 leaves out, so the tag must stand for those too.
    let (is_empty, end) = (
        tail.version == start,
        if tail.closed {
            ":c"
        } else if is_up_to_date {
            ""
        } else {
            ":more"
        },
    );
    let tag = format!("\"{}:{}{end}\"", Offset { version: start, ..tail.into() }, tail.version);
    let marks = [
        is_up_to_date.then(|| ("stream-up-to-date", "true".into())),
        (live.is_some() && !tail.closed).then(|| ("stream-cursor", live_cursor(cursor.as_deref()).to_string())),
        (offset != "now").then(|| ("etag", tag.clone())),
    ];
    // Only a full chunk from a real offset stays true, whatever becomes of the stream and its name.
    let caching = match offset {
        _ if offset == "now" || (live.is_some() && is_empty) => "no-store",
        _ if offset == "-1" || is_up_to_date => "private, no-cache",
        _ => "private, max-age=60",
    };
    let about =
        (content_headers(reader.life(), caching), tail_headers(tail), AppendHeaders(marks.into_iter().flatten()), ());
    Ok(if live.is_some() && is_empty {
        (StatusCode::NO_CONTENT, about).into_response()
    } else if offset != "now" && is_held(&headers, &tag) {
        (StatusCode::NOT_MODIFIED, about).into_response()
    } else {
        (about.0, about.1, about.2, body).into_response()
    })
}

/// Whether the client has the answer that `tag` stands for.
fn is_held(headers: &HeaderMap, tag: &str) -> bool {
    let mut held =
        headers.get_all(header::IF_NONE_MATCH).iter().flat_map(|value| value.to_str().unwrap_or("").split(','));
    held.any(|held| [tag, "*"].contains(&held.trim().trim_start_matches("W/")))
}

/// Whatever a stream holds, a browser must not run it.
fn content_headers(life: &Life, caching: &str) -> [(header::HeaderName, String); 3] {
    [
        (header::CONTENT_TYPE, life.content_type.to_string()),
        (header::CACHE_CONTROL, caching.into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".into()),
    ]
}
