//! `GET` and `HEAD` on `/v1/stream`: reads of committed records, in the open HTTP protocol Durable
//! Streams. An offset is a client's position in a stream, and a chunk is a range of consecutive
//! records that is read and sent in one piece.
//!
//! A `GET` is one of four kinds: a whole read through to the end, one page (`max_bytes`), a long
//! poll, or server-sent events. `reader` fetches the records, and this module chooses the status
//! and the headers. A whole read promises the stream's end in its headers before it sends the body,
//! so if it cannot get there it cuts the connection.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tidepost_wire::{Expiry, Life};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::chunk::{Chunk, Size};
use super::live_cursor::live_cursor;
use super::reader::{Reader, Start, View, end_of};
use super::sse;
use super::write_answer::end_headers;
use crate::http::request::access::Access;
use crate::http::request::parts::{self, Params, Stream};
use crate::http::response::etag::Etag;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::contract::{APPLY_HEADER, MAX_DELTA_HEADER};
use crate::schema::offset::Offset;
use crate::schema::time_text;

/// The size of a page. A long poll's answer ends with the delta that takes it past this, and
/// `max_bytes` is capped at this.
const PAGE_BYTES: usize = 4 << 20;
/// A read through to the end holds about this much in memory at a time.
const CHUNK: Size = Size::About(1 << 20);

/// The query of `GET /v1/stream`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct GetParams {
    /// `-1` for the first record that is kept, `now` for the end, or a `Stream-Next-Offset`.
    offset: Option<String>,
    /// Wait for records that have yet to commit: for one answer, or as server-sent events.
    #[param(inline)]
    live: Option<Live>,
    /// The last `Stream-Cursor`, so that a cache does not give the last answer again.
    cursor: Option<String>,
    /// Give one page, of as many records as fit in this many bytes and in 4 MiB, and at least one.
    #[param(value_type = Option<u64>, minimum = 1)]
    max_bytes: Option<NonZeroUsize>,
}

/// How a client waits for new records.
#[derive(Deserialize, Clone, Copy, PartialEq, ToSchema)]
#[serde(rename_all = "kebab-case")]
enum Live {
    LongPoll,
    Sse,
}

/// Tell a stream's type, end and expiry.
#[utoipa::path(
    head, path = "/v1/stream/{*stream}", operation_id = "describeStream",
    params(parts::AtHost),
    responses((status = 200, description = "The stream exists", headers(("Stream-Next-Offset" = String)))),
)]
pub(crate) async fn head(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
) -> Result<Response, Problem> {
    let with_tentative = false;
    let head = server.node.head(stream, with_tentative).await?;
    let life = match parts::life(&server, &head) {
        Ok(life) => life,
        Err(missing) => return Err(parts::with_append_hints(missing, &server, head).await?),
    };
    let expiry = life.expiry.map(|expiry| match expiry {
        Expiry::Idle { seconds } => ("stream-ttl", seconds.to_string()),
        Expiry::At(time) => ("stream-expires-at", time_text(time)),
    });
    let apply = life.apply.as_ref().map(|name| (APPLY_HEADER, name.to_string()));
    let max_delta = head.max_delta.map(|limit| (MAX_DELTA_HEADER, limit.to_string()));
    let terms = AppendHeaders([expiry, apply, max_delta].into_iter().flatten());
    let end = end_headers(end_of(&server, &head).await?, life.closed);
    Ok((content_headers(life, "no-store"), end, terms).into_response())
}

/// Read committed records after an offset, at once or as they come.
#[utoipa::path(
    get, path = "/v1/stream/{*stream}", operation_id = "readStream",
    params(
        GetParams,
        parts::AtHost,
        ("If-None-Match" = Option<String>, Header, description = "The ETag of an earlier answer"),
        ("Last-Event-ID" = Option<String>, Header, description = "With `live=sse`, the offset to go on from"),
    ),
    responses(
        (status = 200, description = "The records, in the stream's type or as events", body = String, content_type = "*/*", headers(("Stream-Next-Offset" = String))),
        (status = 204, description = "A long poll found nothing, or events have ended", headers(("Stream-Next-Offset" = String))),
        (status = 304, description = "The answer has the tag in `If-None-Match`"),
    ),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    access: Access,
    Stream(stream): Stream,
    Params(GetParams { offset, live, cursor, max_bytes }): Params<GetParams>,
    version: Version,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let last_event = headers.get("last-event-id").filter(|id| !id.is_empty());
    let start = start_of(last_event, offset, live)?;
    let page = max_bytes.map(|bytes| Size::AtMost(bytes.get().min(PAGE_BYTES)));
    let deadline = Instant::now() + server.config().api.long_poll;
    let view = if live.is_some() { View::Live } else { View::Committed };
    let mut reader = Reader::open(server, access, stream, start, view).await?;

    let (chunk, first) = match (live, page) {
        (Some(Live::Sse), _) => {
            let is_closed = true;
            let end = (end_headers(reader.end(), is_closed), [("stream-up-to-date", "true")]);
            // This is the only answer after which a browser's `EventSource` does not connect again.
            if reader.is_finished() && last_event.is_some() {
                return Ok((StatusCode::NO_CONTENT, end).into_response());
            }
            // A client that starts at the end of a closed stream is told so in headers too, however
            // it reads.
            let end = (reader.is_finished() && start == Start::Now).then_some(end);
            return Ok((end, sse::answer(reader, page, cursor, &headers).await?).into_response());
        }
        (Some(Live::LongPoll), _) => {
            reader.wait(deadline).await?;
            reader.read(page.unwrap_or(Size::About(PAGE_BYTES)), |_, records| records).await?
        }
        (None, Some(page)) => reader.read(page, |_, records| records).await?,
        (None, None) => {
            reader.check_can_reach_the_end()?;
            let is_json = reader.life().content_type.is_json();
            let is_first = true;
            reader
                .read(CHUNK, |chunk, records| part_of_answer(chunk, records, is_json, is_first))
                .await?
        }
    };
    // A whole read that is longer than one chunk has the headers of its last chunk.
    let goes_on = live.is_none() && page.is_none() && !chunk.is_up_to_date;
    let is_up_to_date = chunk.is_up_to_date || goes_on;
    let is_closed = is_up_to_date && reader.life().closed;
    let next = if goes_on { reader.end() } else { chunk.next };
    let range = Etag { start: chunk.start, next, is_up_to_date, is_closed };

    let tag = (start != Start::Now).then_some(&range);
    let progress = [
        is_up_to_date.then(|| ("stream-up-to-date", "true".into())),
        (live.is_some() && !is_closed)
            .then(|| ("stream-cursor", live_cursor(cursor.as_deref()).to_string())),
        tag.map(|tag| ("etag", tag.to_string())),
    ];
    let progress = AppendHeaders(progress.into_iter().flatten());
    let found_nothing = live.is_some() && chunk.is_empty();
    let caching =
        if found_nothing { "no-store" } else { cache_control(start, &range, reader.end()) };
    let content = content_headers(reader.life(), caching);
    let end = end_headers(next, is_closed);
    Ok(if found_nothing {
        (StatusCode::NO_CONTENT, content, end, progress).into_response()
    } else if tag.is_some_and(|tag| tag.is_in_if_none_match(&headers)) {
        (StatusCode::NOT_MODIFIED, content, end, progress).into_response()
    } else if goes_on {
        let mut length = None;
        if version == Version::HTTP_10 {
            length =
                Some((header::CONTENT_LENGTH, length_of(first.clone(), reader.snapshot()).await?));
        }
        (content, end, progress, AppendHeaders(length), through_to_the_end(first, reader))
            .into_response()
    } else {
        (content, end, progress, first).into_response()
    })
}

/// Where a read begins. `Last-Event-ID` outranks `offset`, because a browser that connects again
/// sends it along with the URL of its first request.
fn start_of(
    last_event: Option<&HeaderValue>,
    offset: Option<String>,
    live: Option<Live>,
) -> Result<Start, Problem> {
    match (last_event, offset, live) {
        (Some(id), _, Some(Live::Sse)) => Start::parse(id.to_str().unwrap_or_default()),
        (Some(_), ..) => {
            Err(Problem::bad_request("Last-Event-ID is only for live=sse; send it as ?offset="))
        }
        (None, Some(offset), _) => Start::parse(&offset),
        (None, None, None) => Ok(Start::First),
        (None, None, Some(_)) => Err(Problem::bad_request(
            "a live read needs an offset; send -1, now, or a Stream-Next-Offset",
        )),
    }
}

/// The `Cache-Control` for an answer with this `range` of a stream that ends at `end`. Only a full
/// page from a real offset stays true, whatever becomes of the stream and its name.
fn cache_control(start: Start, range: &Etag, end: Offset) -> &'static str {
    match start {
        Start::Now => "no-store",
        Start::At(_) if !range.is_up_to_date && range.next != end => "private, max-age=60",
        _ => "private, no-cache",
    }
}

/// Measures a whole read by doing it once more. HTTP/1.0 has no chunks, so only a length lets its
/// client tell the end of an answer from a server that has died.
async fn length_of(first: Bytes, reader: Reader) -> Result<usize, Problem> {
    let parts = through_to_the_end(first, reader).into_data_stream();
    let sum = parts.try_fold(0, async |sum, part| Ok(sum + part.len())).await;
    sum.map_err(Problem::try_again)
}

/// The body of a whole read: `first`, and then a chunk at a time. A failure on the way cuts the
/// connection, so that no client takes a part for the whole.
fn through_to_the_end(first: Bytes, reader: Reader) -> Body {
    let is_json = reader.life().content_type.is_json();
    let rest = stream::try_unfold(Some(reader), move |reader| async move {
        let Some(mut reader) = reader else { return Ok::<_, Problem>(None) };
        let is_first = false;
        let (chunk, part) = reader
            .read_on(CHUNK, |chunk, records| part_of_answer(chunk, records, is_json, is_first))
            .await?;
        Ok(Some((part, (!chunk.is_up_to_date).then_some(reader))))
    });
    Body::from_stream(stream::iter([Ok(first)]).chain(rest))
}

/// Joins the chunks of a JSON stream into one array: each but the first has a comma in place of its
/// `[`, and each but the last loses its `]`. The chunks of other streams stay as they are.
fn part_of_answer(chunk: &Chunk, mut records: Vec<u8>, is_json: bool, is_first: bool) -> Vec<u8> {
    if is_json && !is_first {
        records[0] = b',';
    }
    if is_json && !chunk.is_up_to_date {
        records.pop();
    }
    records
}

/// The content type, the caching, and a policy that stops a browser from running what the stream
/// holds.
fn content_headers(life: &Life, caching: &str) -> [(header::HeaderName, String); 3] {
    [
        (header::CONTENT_TYPE, life.content_type.to_string()),
        (header::CACHE_CONTROL, caching.into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".into()),
    ]
}
