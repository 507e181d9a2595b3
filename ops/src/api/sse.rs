//! A stream as server-sent events. The next chunk is read only once the client has taken the last.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use data_encoding::BASE64;
use futures_util::{StreamExt, stream};
use tidepost_wire::ContentType;
use tokio::time::Instant;

use super::Problem;
use super::offset::Offset;
use super::reader::{Chunk, Reader, live_cursor};

/// An event ends with the delta that takes it past this.
const EVENT_BYTES: usize = 256 << 10;
/// The client then connects again. That lets caches merge readers.
const CONNECTION_TIME: Duration = Duration::from_secs(60);
/// A quiet stream still gets a control event this often, so that proxies keep the connection.
const QUIET_TIME: Duration = Duration::from_secs(20);

struct Events {
    reader: Reader,
    cursor: u64,
    ends_at: Instant,
    has_ended: bool,
}

/// Trouble with the first event is answered as a problem.
pub(super) async fn answer(mut reader: Reader, sent_cursor: Option<String>) -> Result<Response, Problem> {
    reader.looks_back = reader.life().content_type.is_text();
    let encoding = is_binary(&reader.life().content_type).then_some(("stream-sse-data-encoding", "base64"));
    let (cursor, ends_at) = (live_cursor(sent_cursor.as_deref()), Instant::now() + CONNECTION_TIME);
    let mut events = Events { reader, cursor, ends_at, has_ended: false };
    let first = stream::iter([events.read().await?]);
    let body = first.chain(stream::unfold(events, async |mut events| Some((events.next().await?, events))));
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache, no-store"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, AppendHeaders(encoding), Body::from_stream(body.map(Ok::<_, Infallible>))).into_response())
}

fn is_binary(content_type: &ContentType) -> bool {
    !content_type.is_json() && !content_type.is_text()
}

impl Events {
    /// After any trouble it just ends. The client connects again from its offset, and is told then.
    async fn next(&mut self) -> Option<Bytes> {
        if self.has_ended || Instant::now() >= self.ends_at {
            return None;
        }
        self.reader.renew();
        self.reader.wait(self.ends_at.min(Instant::now() + QUIET_TIME)).await.ok()?;
        self.read().await.ok()
    }

    async fn read(&mut self) -> Result<Bytes, Problem> {
        let (is_binary, cursor) = (is_binary(&self.reader.life().content_type), self.cursor.max(live_cursor(None)));
        let (chunk, events) =
            self.reader.read(EVENT_BYTES, |chunk, body| events_of(chunk, body, is_binary, cursor)).await?;
        self.has_ended = chunk.tail.closed;
        Ok(events)
    }
}

fn events_of(chunk: &Chunk, body: Vec<u8>, is_binary: bool, cursor: u64) -> Vec<u8> {
    let data = match is_binary {
        _ if chunk.tail.version == chunk.start => Vec::new(),
        true => BASE64.encode(&body).into_bytes(),
        false => in_whole_characters(chunk, body),
    };
    let mut text = Vec::with_capacity(data.len() + 256);
    if !data.is_empty() {
        write_event(&mut text, "data", &data);
    }
    let mut control = serde_json::json!({ "streamNextOffset": Offset::from(chunk.tail).to_string() });
    match chunk.tail.closed {
        true => control["streamClosed"] = true.into(),
        false => control["streamCursor"] = cursor.to_string().into(),
    }
    if chunk.is_up_to_date {
        control["upToDate"] = true.into();
    }
    write_event(&mut text, "control", control.to_string().as_bytes());
    text
}

/// A client decodes each event alone. So a character that spans appends goes with its last byte, and a CRLF with its first.
fn in_whole_characters(Chunk { before, tail, .. }: &Chunk, mut text: Vec<u8>) -> Vec<u8> {
    if before.ends_with(b"\r") && text.starts_with(b"\n") {
        text.remove(0);
    }
    text.splice(..0, before[whole_length(before)..].iter().copied());
    text.truncate(if tail.closed { text.len() } else { whole_length(&text) });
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
fn write_event(text: &mut Vec<u8>, kind: &str, data: &[u8]) {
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
    text.push(b'\n');
}
