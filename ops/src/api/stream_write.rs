//! Writes: create, append, close and delete. One request is one delta, except in [`post_each`].

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use serde::Deserialize;
use tidepost_replicator::{Progress, Receipt, Submission};
use tidepost_wire::{Change, ContentType, Framing, IdempotencyKey, Outcome, Records, RecordsError, StreamRef, Tail};

use super::body::Body;
use super::offset::Offset;
use super::request::{self, Params, Stream};
use super::shapes::{Appended, ReceiptBody};
use super::{KEYED_RECORDS, Problem, RECEIPT_HEADER};
use crate::server::Server;

/// Each would change what a write means, so ignoring it would be worse than refusing.
const UNSUPPORTED_HEADERS: [&str; 8] = [
    "producer-id",
    "producer-epoch",
    "producer-seq",
    "stream-seq",
    "stream-ttl",
    "stream-expires-at",
    "stream-forked-from",
    "if-match",
];

#[derive(Deserialize)]
pub(super) struct PostParams {
    #[serde(default)]
    create: bool,
    split: Option<Split>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Split {
    Lines,
}

pub(super) async fn put(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    uri: Uri,
    headers: HeaderMap,
    Body(body, _memory): Body,
) -> Result<Response, Problem> {
    let content_type = request::content_type(&headers)?.unwrap_or_else(ContentType::binary);
    let records = if body.is_empty() { Records::none() } else { records(&content_type, None, body)? };
    let change = Change::Create { content_type: content_type.clone(), close: closes(&headers) };
    let receipt = server.node.submit(submission(&server, &headers, stream, change, records)?).await??;
    answer(&receipt, |is_new, tail| {
        let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
        let location = match request::text(&headers, "host") {
            Some(host) if !server.config().api.behind_proxy => format!("http://{host}{}", uri.path()),
            _ => uri.path().to_owned(),
        };
        let about = [(header::LOCATION, location), (header::CONTENT_TYPE, content_type.to_string())];
        (status, tail_headers(tail), about, ()).into_response()
    })
}

pub(super) async fn post(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(params): Params<PostParams>,
    headers: HeaderMap,
    Body(body, _memory): Body,
) -> Result<Response, Problem> {
    let (change, records) = if body.is_empty() && closes(&headers) {
        (Change::Close, Records::none())
    } else {
        append(&headers, &params, body)?
    };
    let mut submission = submission(&server, &headers, stream, change, records)?;
    submission.key = idempotency_key(&headers)?.map(IdempotencyKey::new);
    let receipt = server.node.submit(submission).await??;
    answer(&receipt, |_, tail| (StatusCode::NO_CONTENT, tail_headers(tail)).into_response())
}

pub(super) async fn delete(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let receipt = server.node.submit(submission(&server, &headers, stream, Change::Delete, Records::none())?).await??;
    answer(&receipt, |_, _| StatusCode::NO_CONTENT.into_response())
}

#[derive(Deserialize)]
pub(super) struct EachParams {
    /// The name that the client gave its whole input.
    id: String,
    /// The number of records of that input before these.
    #[serde(default)]
    skip: u32,
}

/// Appends each record as a delta of its own, under a key made of the input's id and the record's
/// number in it. So a second try may divide the input into other requests, and still repeats nothing.
pub(super) async fn post_each(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(params): Params<PostParams>,
    Params(EachParams { id, skip }): Params<EachParams>,
    headers: HeaderMap,
    Body(body, _memory): Body,
) -> Result<Response, Problem> {
    let (change, all) = append(&headers, &params, body)?;
    if all.count() as usize > KEYED_RECORDS {
        let detail = format!("this route takes at most {KEYED_RECORDS} records; send them in several requests");
        return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail).counted("too_large"));
    }
    if change.ends_stream() {
        return Err(Problem::bad_request("this route cannot close a stream; post that to /v1/stream"));
    }
    let (template, mut each) = (submission(&server, &headers, stream, change, Records::none())?, Vec::new());
    all.for_each(|record| each.push(alone(all.framing(), record)))?;
    let submissions = (u64::from(skip)..).zip(each).map(|(number, records)| {
        let mut submission = template.clone();
        (submission.records, submission.key) = (records?, Some(IdempotencyKey::for_record(id.as_bytes(), number)));
        Ok(submission)
    });
    let receipts = server.node.submit_all(submissions.collect::<Result<_, RecordsError>>()?).await??;
    let (mut appended, mut rejected) =
        (Appended { last: receipts.last().map(ReceiptBody::from), ..Appended::default() }, Vec::new());
    for (number, receipt) in (u64::from(skip) + 1..).zip(&receipts) {
        match &receipt.progress {
            Progress::Settled(Outcome::Rejected(rejection)) => rejected.push((number, receipt, rejection)),
            Progress::Settled(Outcome::Committed(_)) => appended.committed += 1,
            Progress::Settled(Outcome::Duplicate(_)) => appended.duplicate += 1,
            _ => appended.queued += 1,
        }
    }
    let Some((_, receipt, rejection)) = rejected.first() else {
        return Ok(
            (if appended.queued > 0 { StatusCode::ACCEPTED } else { StatusCode::OK }, Json(appended)).into_response()
        );
    };
    // This answer is the only word of these rejections, so it names them all.
    let (numbers, Appended { committed, duplicate, queued, .. }) =
        (ranges(rejected.iter().map(|(number, ..)| *number)), appended);
    let others = format!("{committed} committed, {duplicate} there already, {queued} queued");
    Err(Problem::rejection(receipt, rejection)
        .and(&format!("rejected records: {numbers}; others in the request: {others}")))
}

/// Rising numbers as `1-3, 7`.
fn ranges(numbers: impl Iterator<Item = u64>) -> String {
    let numbers: Vec<_> = numbers.collect();
    let ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(", ")
}

fn alone(framing: Framing, record: &[u8]) -> Result<Records, RecordsError> {
    match framing {
        Framing::JsonArray => Records::json([b"[", record, b"]"].concat().into()),
        Framing::Lines => Records::lines([record, b"\n"].concat().into()),
        Framing::Whole => Records::whole(Bytes::copy_from_slice(record)),
    }
}

fn append(headers: &HeaderMap, params: &PostParams, body: Bytes) -> Result<(Change, Records), Problem> {
    if body.is_empty() {
        return Err(Problem::bad_request(
            "the body is empty; send records, or `Stream-Closed: true` to close the stream",
        ));
    }
    let content_type = request::content_type(headers)?;
    let content_type =
        content_type.ok_or_else(|| Problem::bad_request("Content-Type is missing; send the stream's"))?;
    let records = records(&content_type, params.split, body)?;
    if records.count() == 0 {
        return Err(Problem::bad_request("the array is empty; send at least one record"));
    }
    Ok((Change::Append { content_type, create: params.create, close: closes(headers) }, records))
}

fn records(content_type: &ContentType, split: Option<Split>, body: Bytes) -> Result<Records, Problem> {
    Ok(match (content_type.is_json(), split) {
        (true, None) => Records::json(body)?,
        (true, Some(Split::Lines)) => return Err(Problem::bad_request("split=lines is not for JSON; post an array")),
        (false, Some(Split::Lines)) => Records::lines(body)?,
        (false, None) => Records::whole(body)?,
    })
}

fn closes(headers: &HeaderMap) -> bool {
    request::text(headers, "stream-closed").is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<&[u8]>, Problem> {
    match headers.get("idempotency-key").map(|key| key.as_bytes()) {
        Some([]) => {
            Err(Problem::bad_request("Idempotency-Key is empty; give each write a key of its own, or leave it out"))
        }
        key => Ok(key),
    }
}

fn submission(
    server: &Server,
    headers: &HeaderMap,
    stream: StreamRef,
    change: Change,
    records: Records,
) -> Result<Submission, Problem> {
    if let Some(name) = UNSUPPORTED_HEADERS.iter().find(|name| headers.contains_key(**name)) {
        let detail = format!("the header {name} is not supported; use Idempotency-Key to make a retry safe");
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail));
    }
    let mut preferences =
        headers.get_all("prefer").iter().flat_map(|value| value.to_str().unwrap_or("").split([',', ';']));
    let is_async = preferences.any(|preference| preference.trim().eq_ignore_ascii_case("respond-async"));
    let mut submission = Submission::new(stream, change, records);
    submission.wait = if is_async { Duration::ZERO } else { server.config().api.wait };
    Ok(submission)
}

/// `settled` answers for a delta that committed (`true`) or was a duplicate.
fn answer(receipt: &Receipt, settled: impl FnOnce(bool, Tail) -> Response) -> Result<Response, Problem> {
    let response = match &receipt.progress {
        Progress::Settled(Outcome::Committed(tail)) => settled(true, *tail),
        Progress::Settled(Outcome::Duplicate(tail)) => settled(false, *tail),
        Progress::Settled(Outcome::Rejected(rejection)) => return Err(Problem::rejection(receipt, rejection)),
        Progress::Queued | Progress::Acked | Progress::Unknown => {
            let location = [(header::LOCATION, format!("/v1/receipts/{}", receipt.id))];
            (StatusCode::ACCEPTED, location, Json(ReceiptBody::from(receipt))).into_response()
        }
    };
    Ok(([(RECEIPT_HEADER, receipt.id.to_string())], response).into_response())
}

pub(super) fn tail_headers(tail: Tail) -> AppendHeaders<impl Iterator<Item = (&'static str, String)>> {
    let closed = tail.closed.then(|| ("stream-closed", "true".to_owned()));
    AppendHeaders([("stream-next-offset", Offset::from(tail).to_string())].into_iter().chain(closed))
}
