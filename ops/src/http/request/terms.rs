//! Parses the headers that set the terms of a write: its conditions, its idempotency key or
//! producer number, the stream's expiry, and whether to wait for the outcome.
//!
//! Most are defined by Durable Streams, the open HTTP protocol that `/v1/stream` speaks. This
//! module checks only their syntax. The stream's host, which orders all its writes, judges the
//! conditions.

use axum::http::{HeaderMap, header};
use bytes::Bytes;
use tidepost_wire::{ApplyName, Condition, Expiry, IdempotencyKey, Producer, limits};
use utoipa::IntoParams;
use utoipa::openapi::path::{Parameter, ParameterIn};

use super::parts;
use crate::http::response::etag::Etag;
use crate::http::response::problem::Problem;
use crate::schema::contract::APPLY_HEADER;
use crate::schema::offset::Offset;
use crate::schema::timestamp_of;

/// The limit on numbers in headers, which is the greatest whole number that JavaScript holds
/// exactly.
const LARGEST_NUMBER: u64 = (1 << 53) - 1;
/// The headers of an idempotent producer, which come all together or not at all.
const PRODUCER_HEADERS: [&str; 3] = ["producer-id", "producer-epoch", "producer-seq"];

/// Declares the header `Prefer` for a route.
pub(crate) struct Async;

impl IntoParams for Async {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        vec![parts::header_parameter(
            "Prefer",
            "`respond-async`: answer once it is on the disk here",
        )]
    }
}

/// Declares the header `Content-Encoding` for a route that reads its body as
/// [`Decoded`](super::encoding::Decoded).
pub(crate) struct Coding;

impl IntoParams for Coding {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        vec![parts::header_parameter("Content-Encoding", "`gzip`, if the body is compressed")]
    }
}

/// Whether the write closes the stream. The protocol says that any value but `true` counts as no
/// header.
pub(crate) fn closes(headers: &HeaderMap) -> bool {
    parts::text(headers, "stream-closed").is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Whether the client wants its answer once the write is on disk here, without waiting for the
/// host.
pub(crate) fn is_async(headers: &HeaderMap) -> bool {
    let mut preferences = headers
        .get_all("prefer")
        .iter()
        .flat_map(|value| value.to_str().unwrap_or("").split([',', ';']));
    preferences.any(|preference| preference.trim().eq_ignore_ascii_case("respond-async"))
}

/// Parses a header that must hold a number in its shortest decimal form.
fn number(headers: &HeaderMap, name: &str) -> Result<u64, Problem> {
    let text = parts::text(headers, name).unwrap_or_default();
    let number = text
        .parse()
        .ok()
        .filter(|number: &u64| *number <= LARGEST_NUMBER && number.to_string() == text);
    number.ok_or_else(|| {
        Problem::bad_request(format!(
            "write {name} as a whole number from 0, with no sign or leading zero"
        ))
    })
}

/// When a new stream is to be deleted: after an idle time, at a fixed time, or never.
pub(crate) fn expiry(headers: &HeaderMap) -> Result<Option<Expiry>, Problem> {
    match (headers.contains_key("stream-ttl"), headers.contains_key("stream-expires-at")) {
        (false, false) => Ok(None),
        (true, false) => Ok(Some(Expiry::Idle { seconds: number(headers, "stream-ttl")? })),
        (false, true) => {
            let time = parts::text(headers, "stream-expires-at").and_then(|text| {
                // People write the last day of 9999 for "never", and jiff's time ends a day sooner.
                text.parse().ok().or(text.starts_with("9999-12-3").then_some(jiff::Timestamp::MAX))
            });
            let bad = || {
                Problem::bad_request(
                    "write Stream-Expires-At as in RFC 3339, such as 2030-01-01T08:00:00Z",
                )
            };
            Ok(Some(Expiry::At(timestamp_of(time.ok_or_else(bad)?))))
        }
        (true, true) => {
            Err(Problem::bad_request("give Stream-TTL or Stream-Expires-At, and not both"))
        }
    }
}

/// The name of the embedding program's validation logic that a new stream is to have.
pub(crate) fn apply(headers: &HeaderMap) -> Result<Option<ApplyName>, Problem> {
    parts::named(headers, APPLY_HEADER)
}

pub(crate) fn idempotency_key(headers: &HeaderMap) -> Result<Option<IdempotencyKey>, Problem> {
    match headers.get("idempotency-key").map(|key| key.as_bytes()) {
        Some([]) => Err(Problem::bad_request(
            "Idempotency-Key is empty; give each write a key of its own, or leave it out",
        )),
        key => Ok(key.map(IdempotencyKey::new)),
    }
}

/// The id, epoch and number of the write, if its client is an idempotent producer.
pub(crate) fn producer(headers: &HeaderMap) -> Result<Option<Producer>, Problem> {
    match PRODUCER_HEADERS.map(|name| headers.get(name)) {
        [None, None, None] => Ok(None),
        [Some(id), Some(_), Some(_)] if !id.is_empty() => Ok(Some(Producer::new(
            id.as_bytes(),
            number(headers, "producer-epoch")?,
            number(headers, "producer-seq")?,
        ))),
        _ => Err(Problem::bad_request(
            "give all of Producer-Id, Producer-Epoch and Producer-Seq, none of them empty",
        )),
    }
}

/// The condition that `Stream-Seq` sorts after that of every earlier write to the stream.
pub(crate) fn sequence(headers: &HeaderMap) -> Result<Option<Condition>, Problem> {
    match headers.get("stream-seq").map(|value| value.as_bytes()) {
        Some(bytes) if !(1..=limits::SEQUENCE_BYTES).contains(&bytes.len()) => Err(
            Problem::bad_request(format!("Stream-Seq takes 1 to {} bytes", limits::SEQUENCE_BYTES)),
        ),
        bytes => Ok(bytes.map(|bytes| Condition::Sequence(Bytes::copy_from_slice(bytes)))),
    }
}

/// What `If-Match` demands of the stream.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfMatch {
    /// The value was `*`.
    Exists,
    /// The value was an offset in quotes, or the entity tag of a read that ended there.
    EndsAt(Offset),
}

pub(crate) fn if_match(headers: &HeaderMap) -> Result<Option<IfMatch>, Problem> {
    let Some(value) = headers.get(header::IF_MATCH) else { return Ok(None) };
    if value == "*" {
        return Ok(Some(IfMatch::Exists));
    }
    match value.to_str().ok().and_then(Etag::offset_in) {
        Some(offset) => Ok(Some(IfMatch::EndsAt(offset))),
        None => Err(Problem::bad_request(
            "If-Match takes one Stream-Next-Offset in quotes, one ETag of a read, or *",
        )),
    }
}

/// Whether a create is only for a stream that does not exist.
pub(crate) fn if_none_match(headers: &HeaderMap) -> Result<bool, Problem> {
    if headers.get_all(header::IF_NONE_MATCH).iter().any(|value| value != "*") {
        return Err(Problem::bad_request("on PUT, If-None-Match takes only *"));
    }
    Ok(headers.contains_key(header::IF_NONE_MATCH))
}
