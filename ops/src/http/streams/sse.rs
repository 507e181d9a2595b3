//! Sends a stream as server-sent events, for `GET /v1/stream?live=sse`.
//!
//! Each chunk, a range of consecutive records, becomes a `data` event. A `control` event follows
//! with the next offset, from which the client can resume. A chunk is read only once the client has
//! taken the last, so a slow client costs no more memory. Binary streams are sent as base64. No
//! record can forge an event, whatever bytes it holds.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use data_encoding::BASE64;
use futures_util::{StreamExt, stream};
use tidepost_wire::ContentType;
use tokio::time::Instant;

use super::chunk::{Chunk, Size};
use super::live_cursor::live_cursor;
use super::reader::Reader;
use crate::http::request::parts;
use crate::http::response::problem::Problem;

/// The size of a `data` event, unless the client gives `max_bytes`.
const EVENT: Size = Size::About(256 << 10);
/// A quiet stream still gets a control event this often, so that proxies keep the connection.
const QUIET_TIME: Duration = Duration::from_secs(20);
const EVENT_STREAM: &str = "text/event-stream";

/// The state of one answer after its first events.
struct Events {
    reader: Reader,
    size: Size,
    /// The `streamCursor` of the first events. Later ones never have a lower one.
    cursor: u64,
    is_binary: bool,
    /// Whether the end of a closed stream has been sent.
    has_ended: bool,
    /// Whether a failure cuts the connection, rather than end the answer cleanly. The protocol's
    /// Python client takes a clean end for the end of the stream, so it needs the cut. Its
    /// JavaScript client connects again only after a clean end, and is then told the cause. Of the
    /// two, only the Python client asks for `text/event-stream`. So does a browser, which copes
    /// with both.
    cuts_on_failure: bool,
}

/// Starts the events. A failure of the first read is answered as a problem. After that the answer
/// stays open until the stream is closed or a read fails.
pub(super) async fn answer(
    mut reader: Reader,
    size: Option<Size>,
    sent_cursor: Option<String>,
    request: &HeaderMap,
) -> Result<Response, Problem> {
    reader.looks_back = reader.life().content_type.is_text();
    let is_binary = is_binary(&reader.life().content_type);
    let size = size.unwrap_or(EVENT);
    let cursor = live_cursor(sent_cursor.as_deref());
    let (chunk, first) =
        reader.read(size, |chunk, body| events_of(chunk, body, is_binary, cursor)).await?;
    let cuts_on_failure =
        parts::text(request, "accept").is_some_and(|accepted| accepted.contains(EVENT_STREAM));
    let events =
        Events { reader, size, cursor, is_binary, has_ended: chunk.is_last, cuts_on_failure };
    let rest = stream::try_unfold(events, async |mut events| match events.next().await {
        Ok(next) => Ok(next.map(|next| (next, events))),
        Err(problem) if events.cuts_on_failure => Err(problem),
        // This client connects again after a clean end, and is then told the cause.
        Err(_) => Ok(None),
    });
    let headers = [
        (header::CONTENT_TYPE, EVENT_STREAM),
        (header::CACHE_CONTROL, "no-cache, no-store"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    let encoding = is_binary.then_some(("stream-sse-data-encoding", "base64"));
    Ok((headers, AppendHeaders(encoding), Body::from_stream(stream::iter([Ok(first)]).chain(rest)))
        .into_response())
}

fn is_binary(content_type: &ContentType) -> bool {
    !content_type.is_json() && !content_type.is_text()
}

impl Events {
    /// Waits for the next events, for at most [`QUIET_TIME`]. Returns `None` after the stream's
    /// close.
    async fn next(&mut self) -> Result<Option<Bytes>, Problem> {
        if self.has_ended {
            return Ok(None);
        }
        self.reader.wait(Instant::now() + QUIET_TIME).await?;
        let is_binary = self.is_binary;
        let cursor = self.cursor.max(live_cursor(None));
        let (chunk, events) = self
            .reader
            .read_on(self.size, |chunk, body| events_of(chunk, body, is_binary, cursor))
            .await?;
        self.has_ended = chunk.is_last;
        Ok(Some(events))
    }
}

/// A chunk's `data` event, unless it is empty, and its `control` event. Both have the next offset
/// as their id, so a browser resumes at the right record wherever the connection breaks.
fn events_of(chunk: &Chunk, body: Vec<u8>, is_binary: bool, cursor: u64) -> Vec<u8> {
    let data = if chunk.is_empty() {
        Vec::new()
    } else if is_binary {
        BASE64.encode(&body).into_bytes()
    } else {
        in_whole_characters(chunk, body)
    };
    let mut text = Vec::with_capacity(data.len() + 512);
    let next = chunk.next.to_string();
    if !data.is_empty() {
        write_event(&mut text, "data", &data, &next);
    }
    let mut control = serde_json::json!({ "streamNextOffset": next });
    if chunk.is_last {
        control["streamClosed"] = true.into();
    } else {
        control["streamCursor"] = cursor.to_string().into();
    }
    if chunk.is_up_to_date {
        control["upToDate"] = true.into();
    }
    write_event(&mut text, "control", control.to_string().as_bytes(), &next);
    text
}

/// Moves the edges of a chunk of text so that a client can decode each event alone. A character
/// that spans two chunks goes with its last byte, and a CRLF goes with its CR.
fn in_whole_characters(Chunk { before, is_last, .. }: &Chunk, mut text: Vec<u8>) -> Vec<u8> {
    if before.ends_with(b"\r") && text.starts_with(b"\n") {
        text.remove(0);
    }
    text.splice(..0, before[whole_length(before)..].iter().copied());
    text.truncate(if *is_last { text.len() } else { whole_length(&text) });
    text
}

/// The length of `text` without a last UTF-8 character that is incomplete.
fn whole_length(text: &[u8]) -> usize {
    let has_only_begun = |at: &usize| {
        str::from_utf8(&text[*at..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (text.len().saturating_sub(3)..text.len()).find(has_only_begun).unwrap_or(text.len())
}

/// Writes one event. Each line of `data` gets a field of its own, whether it ends in LF, CR or
/// CRLF, so no record can forge an event.
fn write_event(text: &mut Vec<u8>, kind: &str, data: &[u8], id: &str) {
    text.extend_from_slice(format!("event: {kind}\n").as_bytes());
    let mut lines = data.split(|byte| *byte == b'\n').peekable();
    while let Some(line) = lines.next() {
        let line = line.strip_suffix(b"\r").filter(|_| lines.peek().is_some()).unwrap_or(line);
        for part in line.split(|byte| *byte == b'\r') {
            // A client drops one space after the colon.
            text.extend_from_slice(if part.starts_with(b" ") { b"data: " } else { b"data:" });
            text.extend_from_slice(part);
            text.push(b'\n');
        }
    }
    text.extend_from_slice(format!("id: {id}\n\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::offset::Offset;

    fn after(before: &[u8], text: &[u8]) -> Vec<u8> {
        let before = before.to_vec();
        let chunk =
            Chunk { start: 0, next: Offset::START, is_up_to_date: true, is_last: false, before };
        in_whole_characters(&chunk, text.to_vec())
    }

    #[test]
    fn a_character_or_a_crlf_that_spans_two_chunks_is_sent_once() {
        assert_eq!(after(b"", b"caf\xc3"), b"caf");
        assert_eq!(after(b"af\xc3", b"\xa9!"), "é!".as_bytes());
        assert_eq!(after(b"a\r", b"\nb"), b"b");
    }

    #[test]
    fn no_line_of_a_record_can_pass_for_a_field() {
        let mut text = Vec::new();
        write_event(&mut text, "data", b"a\r\n\nevent: control\r b", "7");
        let expected = "event: data\ndata:a\ndata:\ndata:event: control\ndata:  b\nid: 7\n\n";
        assert_eq!(str::from_utf8(&text).unwrap(), expected);
    }
}
