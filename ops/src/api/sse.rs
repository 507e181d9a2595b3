//! A stream as server-sent events. The next chunk is read only once the client has taken the last.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{AppendHeaders, IntoResponse, Response};
use data_encoding::BASE64;
use tidepost_wire::ContentType;
use tokio::time::Instant;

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
    has_begun: bool,
    has_ended: bool,
}

pub(super) fn answer(reader: Reader, sent_cursor: Option<String>) -> Response {
    let encoding = is_binary(&reader.life().content_type).then_some(("stream-sse-data-encoding", "base64"));
    let (cursor, ends_at) = (live_cursor(sent_cursor.as_deref()), Instant::now() + CONNECTION_TIME);
    let events = Events { reader, cursor, ends_at, has_begun: false, has_ended: false };
    let body = futures_util::stream::unfold(events, async |mut events| {
        Some((Ok::<_, Infallible>(events.next().await?), events))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache, no-store"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, AppendHeaders(encoding), Body::from_stream(body)).into_response()
}

fn is_binary(content_type: &ContentType) -> bool {
    !content_type.is_json() && !content_type.is_text()
}

impl Events {
    /// After any trouble it just ends. The client connects again from its offset, and is told then.
    async fn next(&mut self) -> Option<Vec<u8>> {
        if self.has_ended || Instant::now() >= self.ends_at {
            return None;
        }
        if std::mem::replace(&mut self.has_begun, true) {
            self.reader.renew();
            self.reader.wait(self.ends_at.min(Instant::now() + QUIET_TIME)).await.ok()?;
        }
        let Chunk { start, tail, is_up_to_date, body } = self.reader.read(EVENT_BYTES).await.ok()?;
        let mut text = Vec::with_capacity(body.len() + 256);
        match is_binary(&self.reader.life().content_type) {
            _ if tail.version == start => {}
            true => write_event(&mut text, "data", BASE64.encode(&body).as_bytes()),
            false => write_event(&mut text, "data", &body),
        }
        let mut control = serde_json::json!({ "streamNextOffset": Offset::from(tail).to_string() });
        match tail.closed {
            true => control["streamClosed"] = true.into(),
            false => control["streamCursor"] = self.cursor.max(live_cursor(None)).to_string().into(),
        }
        if is_up_to_date {
            control["upToDate"] = true.into();
        }
        write_event(&mut text, "control", control.to_string().as_bytes());
        self.has_ended = tail.closed;
        Some(text)
    }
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
