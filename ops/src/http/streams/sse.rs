//! A stream as server-sent events. The next chunk is read only once the client has taken the last.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use data_encoding::BASE64;
use futures_util::{StreamExt, stream};
use tidepost_wire::ContentType;
use tokio::time::Instant;

use super::reader::{Chunk, Reader, Size, live_cursor};
use crate::http::request::parts;
use crate::http::response::problem::Problem;

const EVENT: Size = Size::About(256 << 10);
/// A quiet stream still gets a control event this often, so that proxies keep the connection.
const QUIET_TIME: Duration = Duration::from_secs(20);
const EVENT_STREAM: &str = "text/event-stream";

struct Events {
    reader: Reader,
    size: Size,
    cursor: u64,
    is_binary: bool,
    has_ended: bool,
    /// How an answer ends before its stream does. The protocol's Python client takes a clean end for the end of the
    /// stream, so it needs a cut connection. Its JavaScript client connects again only after a clean end, and is then
    /// told the cause. Of the two, only the first asks for `text/event-stream`, as does a browser, which copes with both.
    cuts_on_trouble: bool,
}

/// Trouble with the first event is answered as a problem. The answer then stays open while the stream and the token do.
pub(crate) async fn answer(
    mut reader: Reader,
    size: Option<Size>,
    sent_cursor: Option<String>,
    request: &HeaderMap,
) -> Result<Response, Problem> {
    reader.looks_back = reader.life().content_type.is_text();
    let is_binary = is_binary(&reader.life().content_type);
    let (size, cursor) = (size.unwrap_or(EVENT), live_cursor(sent_cursor.as_deref()));
    let (chunk, first) = reader.read(size, |chunk, body| events_of(chunk, body, is_binary, cursor)).await?;
    let cuts_on_trouble = parts::text(request, "accept").is_some_and(|accepted| accepted.contains(EVENT_STREAM));
    let events = Events { reader, size, cursor, is_binary, has_ended: chunk.is_last, cuts_on_trouble };
    let rest = stream::try_unfold(events, async |mut events| match events.next().await {
        Ok(next) => Ok(next.map(|next| (next, events))),
        Err(problem) if events.cuts_on_trouble => Err(problem),
        Err(_) => Ok(None),
    });
    let headers = [
        (header::CONTENT_TYPE, EVENT_STREAM),
        (header::CACHE_CONTROL, "no-cache, no-store"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    let encoding = is_binary.then_some(("stream-sse-data-encoding", "base64"));
    Ok((headers, AppendHeaders(encoding), Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
}

fn is_binary(content_type: &ContentType) -> bool {
    !content_type.is_json() && !content_type.is_text()
}

impl Events {
    /// There are none after the close of the stream.
    async fn next(&mut self) -> Result<Option<Bytes>, Problem> {
        if self.has_ended {
            return Ok(None);
        }
        self.reader.wait(Instant::now() + QUIET_TIME).await?;
        let (is_binary, cursor) = (self.is_binary, self.cursor.max(live_cursor(None)));
        let (chunk, events) =
            self.reader.read_on(self.size, |chunk, body| events_of(chunk, body, is_binary, cursor)).await?;
        self.has_ended = chunk.is_last;
        Ok(Some(events))
    }
}

/// Both events have the next offset as their id, so a browser resumes rightly wherever the connection breaks.
fn events_of(chunk: &Chunk, body: Vec<u8>, is_binary: bool, cursor: u64) -> Vec<u8> {
    let data = match is_binary {
        _ if chunk.is_empty() => Vec::new(),
        true => BASE64.encode(&body).into_bytes(),
        false => in_whole_characters(chunk, body),
    };
    let (mut text, next) = (Vec::with_capacity(data.len() + 512), chunk.next.to_string());
    if !data.is_empty() {
        write_event(&mut text, "data", &data, &next);
    }
    let mut control = serde_json::json!({ "streamNextOffset": next });
    match chunk.is_last {
        true => control["streamClosed"] = true.into(),
        false => control["streamCursor"] = cursor.to_string().into(),
    }
    if chunk.is_up_to_date {
        control["upToDate"] = true.into();
    }
    write_event(&mut text, "control", control.to_string().as_bytes(), &next);
    text
}

/// A client decodes each event alone. So a character that spans appends goes with its last byte, and a CRLF with its first.
fn in_whole_characters(Chunk { before, is_last, .. }: &Chunk, mut text: Vec<u8>) -> Vec<u8> {
    if before.ends_with(b"\r") && text.starts_with(b"\n") {
        text.remove(0);
    }
    text.splice(..0, before[whole_length(before)..].iter().copied());
    text.truncate(if *is_last { text.len() } else { whole_length(&text) });
    text
}

/// Without a last character that has only begun.
fn whole_length(text: &[u8]) -> usize {
    let has_only_begun = |at: &usize| {
        str::from_utf8(&text[*at..]).is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (text.len().saturating_sub(3)..text.len()).find(has_only_begun).unwrap_or(text.len())
}

/// Each line of `data` gets a field of its own, however it ends, so no record can forge an event.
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
