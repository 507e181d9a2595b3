//! The headers that say on what terms a write is made.

use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use tidepost_wire::{ApplyName, Condition, Expiry, IdempotencyKey, Producer, limits};

use super::offset::Offset;
use super::shapes::timestamp_of;
use super::{APPLY_HEADER, Problem, request};

/// The greatest whole number that JavaScript holds exactly.
const LARGEST_NUMBER: u64 = (1 << 53) - 1;
const FORK_HEADERS: [&str; 3] = ["stream-forked-from", "stream-fork-offset", "stream-fork-sub-offset"];
pub(super) const CONDITIONS: [&str; 5] = ["producer-id", "producer-epoch", "producer-seq", "stream-seq", "if-match"];
pub(super) const OF_A_CREATE: [&str; 3] = ["stream-ttl", "stream-expires-at", APPLY_HEADER];
const PRODUCER_HEADERS: [&str; 3] = ["producer-id", "producer-epoch", "producer-seq"];

pub(super) fn closes(headers: &HeaderMap) -> bool {
    request::text(headers, "stream-closed").is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub(super) fn is_async(headers: &HeaderMap) -> bool {
    let mut preferences =
        headers.get_all("prefer").iter().flat_map(|value| value.to_str().unwrap_or("").split([',', ';']));
    preferences.any(|preference| preference.trim().eq_ignore_ascii_case("respond-async"))
}

pub(super) fn refuse_forks(headers: &HeaderMap) -> Result<(), Problem> {
    let detail = "forks are not supported; read the source stream, and append what you need of it to a new one";
    let is_fork = FORK_HEADERS.iter().any(|name| headers.contains_key(*name));
    if is_fork { Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail)) } else { Ok(()) }
}

/// Ignoring one of these headers would be worse than refusing it.
pub(super) fn refuse(headers: &HeaderMap, names: &[&str], why: &str) -> Result<(), Problem> {
    match names.iter().find(|name| headers.contains_key(**name)) {
        Some(name) => Err(Problem::bad_request(format!("{why}, so leave out the header {name}"))),
        None => Ok(()),
    }
}

fn number(headers: &HeaderMap, name: &str) -> Result<u64, Problem> {
    let text = request::text(headers, name).unwrap_or_default();
    let number = text.parse().ok().filter(|number: &u64| *number <= LARGEST_NUMBER && number.to_string() == text);
    number.ok_or_else(|| {
        Problem::bad_request(format!("write {name} as a whole number from 0, with no sign or leading zero"))
    })
}

pub(super) fn expiry(headers: &HeaderMap) -> Result<Option<Expiry>, Problem> {
    match (headers.contains_key("stream-ttl"), headers.contains_key("stream-expires-at")) {
        (false, false) => Ok(None),
        (true, false) => Ok(Some(Expiry::Idle { seconds: number(headers, "stream-ttl")? })),
        (false, true) => {
            let time = request::text(headers, "stream-expires-at").and_then(|text| {
                // People write the last day of 9999 for "never", and jiff's time ends a day sooner.
                text.parse().ok().or(text.starts_with("9999-12-3").then_some(jiff::Timestamp::MAX))
            });
            let bad = || Problem::bad_request("write Stream-Expires-At as in RFC 3339, such as 2030-01-01T08:00:00Z");
            Ok(Some(Expiry::At(timestamp_of(time.ok_or_else(bad)?))))
        }
        (true, true) => Err(Problem::bad_request("give Stream-TTL or Stream-Expires-At, and not both")),
    }
}

pub(super) fn apply(headers: &HeaderMap) -> Result<Option<ApplyName>, Problem> {
    request::named(headers, APPLY_HEADER)
}

pub(super) fn idempotency_key(headers: &HeaderMap) -> Result<Option<IdempotencyKey>, Problem> {
    match headers.get("idempotency-key").map(|key| key.as_bytes()) {
        Some([]) => {
            Err(Problem::bad_request("Idempotency-Key is empty; give each write a key of its own, or leave it out"))
        }
        key => Ok(key.map(IdempotencyKey::new)),
    }
}

pub(super) fn producer(headers: &HeaderMap) -> Result<Option<Producer>, Problem> {
    match PRODUCER_HEADERS.map(|name| headers.get(name)) {
        [None, None, None] => Ok(None),
        [Some(id), Some(_), Some(_)] if !id.is_empty() => {
            Ok(Some(Producer::new(id.as_bytes(), number(headers, "producer-epoch")?, number(headers, "producer-seq")?)))
        }
        _ => Err(Problem::bad_request("give all of Producer-Id, Producer-Epoch and Producer-Seq, none of them empty")),
    }
}

pub(super) fn sequence(headers: &HeaderMap) -> Result<Option<Condition>, Problem> {
    match headers.get("stream-seq").map(|value| value.as_bytes()) {
        Some(bytes) if !(1..=limits::SEQUENCE_BYTES).contains(&bytes.len()) => {
            Err(Problem::bad_request(format!("Stream-Seq takes 1 to {} bytes", limits::SEQUENCE_BYTES)))
        }
        bytes => Ok(bytes.map(|bytes| Condition::Sequence(Bytes::copy_from_slice(bytes)))),
    }
}

pub(super) fn if_match(headers: &HeaderMap) -> Result<Option<Condition>, Problem> {
    let offsets = headers.get_all("if-match").iter().map(|value| Offset::parse(value.to_str().ok()?.trim_matches('"')));
    match offsets.collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [Some(Offset { incarnation, version })] => Ok(Some(Condition::AtTail { incarnation, version })),
        _ => Err(Problem::bad_request("If-Match takes one Stream-Next-Offset, in quotes")),
    }
}
