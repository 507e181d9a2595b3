//! Writes: create, append, close and delete. One request is one delta, except in [`post_each`].

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::uri::Scheme;
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use tidepost_replicator::{Progress, Receipt, Submission};
use tidepost_wire::{
    Change, Condition, ContentType, Framing, IdempotencyKey, Outcome, Producer, Records, RecordsError, Rejection,
    StreamRef, Tail,
};
use utoipa::{IntoParams, ToSchema};

use super::body::Body;
use super::offset::Offset;
use super::request::{self, Params, Stream};
use super::shapes::{Appended, ReceiptBody};
use super::terms::{self, closes};
use super::{KEYED_RECORDS, Problem, RECEIPT_HEADER};
use crate::server::Server;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct PostParams {
    /// Create the stream if it is missing, in the same delta.
    #[serde(default)]
    create: bool,
    /// Take each line of the body as a record. Not for JSON.
    #[param(inline)]
    split: Option<Split>,
}

#[derive(Deserialize, Clone, Copy, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Split {
    Lines,
}

/// Create a stream, with the body as its first records.
#[utoipa::path(
    put, path = "/v1/stream/{*stream}", operation_id = "createStream",
    params(
        ("Stream-TTL" = Option<u64>, Header, description = "Delete it after this many seconds with no use"),
        ("Stream-Expires-At" = Option<String>, Header, description = "Delete it at this RFC 3339 time"),
        ("Stream-Closed" = Option<bool>, Header, description = "Close it at once"),
        ("Tidepost-Apply" = Option<String>, Header, description = "The name of rules that the host's program supplies"),
        ("Prefer" = Option<String>, Header, description = "`respond-async`: answer once it is on the disk here"),
    ),
    request_body(content = Option<String>, content_type = "*/*"),
    responses(
        (status = 201, description = "Created", headers(("Stream-Next-Offset" = String))),
        (status = 200, description = "It exists alike", headers(("Stream-Next-Offset" = String))),
        (status = 202, description = "Queued on the disk here", body = ReceiptBody, headers(("Location" = String))),
    ),
)]
pub(super) async fn put(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    uri: Uri,
    scheme: Option<Extension<Scheme>>,
    headers: HeaderMap,
    Body(body, _memory): Body,
) -> Result<Response, Problem> {
    let content_type = request::content_type(&headers)?.unwrap_or_else(ContentType::binary);
    let records = if body.is_empty() { Records::none() } else { records(&content_type, None, body)? };
    terms::refuse(&headers, &terms::CONDITIONS, "a create has no conditions")?;
    let change = Change::Create {
        content_type: content_type.clone(),
        close: closes(&headers),
        expiry: terms::expiry(&headers)?,
        apply: terms::apply(&headers)?,
    };
    let receipt = server.node.submit(submission(&server, &headers, stream, change, records)?).await??;
    answer(&receipt, None, |is_new, tail| {
        let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
        let location = match scheme.zip(request::text(&headers, "host")) {
            // What a proxy's client asked for is not known here.
            Some((Extension(scheme), host)) if !server.config().api.behind_proxy => {
                format!("{scheme}://{host}{}", uri.path())
            }
            _ => uri.path().to_owned(),
        };
        let about = [(header::LOCATION, location), (header::CONTENT_TYPE, content_type.to_string())];
        (status, tail_headers(tail), about, ()).into_response()
    })
}

/// Append the body as one delta, close the stream, or both.
#[utoipa::path(
    post, path = "/v1/stream/{*stream}", operation_id = "appendToStream",
    params(
        PostParams,
        ("Idempotency-Key" = Option<String>, Header, description = "The same key on the same stream commits once"),
        ("If-Match" = Option<String>, Header, description = "Only if the stream ends at this offset, in quotes"),
        ("Stream-Seq" = Option<String>, Header, description = "Only if this sorts after every earlier one"),
        ("Stream-Closed" = Option<bool>, Header, description = "Close the stream after any body"),
        ("Producer-Id" = Option<String>, Header, description = "The name of a writer that numbers its writes"),
        ("Producer-Epoch" = Option<u64>, Header, description = "A later one fences earlier ones"),
        ("Producer-Seq" = Option<u64>, Header, description = "Counts from 0 in each epoch"),
        ("Prefer" = Option<String>, Header, description = "`respond-async`: answer once it is on the disk here"),
    ),
    request_body(content = Option<String>, content_type = "*/*"),
    responses(
        (status = 204, description = "Committed, now or before", headers(("Stream-Next-Offset" = String))),
        (status = 200, description = "A producer's new records are committed", headers(("Stream-Next-Offset" = String))),
        (status = 202, description = "Queued on the disk here", body = ReceiptBody, headers(("Location" = String))),
    ),
)]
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
    let (has_records, producer) = (records.count() > 0, terms::producer(&headers)?);
    let mut submission = submission(&server, &headers, stream, change, records)?;
    submission.key = terms::idempotency_key(&headers)?;
    let conditions = [producer.map(Condition::Producer), terms::sequence(&headers)?, terms::if_match(&headers)?];
    submission.conditions = conditions.into_iter().flatten().collect();
    let receipt = match producer {
        Some(producer) => {
            terms::refuse(&headers, &["idempotency-key"], "a producer's number is its key")?;
            server.pipelines.in_turn(&submission.stream.clone(), producer, server.node.submit(submission)).await
        }
        None => server.node.submit(submission).await,
    };
    let receipt = receipt?.map_err(|refusal| Problem::from(refusal).for_producer(producer.is_some()))?;
    if producer.is_some() && !terms::is_async(&headers) && !matches!(receipt.progress, Progress::Settled(_)) {
        let detail = "the write is queued here and its outcome is not known yet; send it again under the same number, which is safe";
        return Err(Problem::try_again(detail).with_header(RECEIPT_HEADER, receipt.id));
    }
    answer(&receipt, producer, |is_new, tail| {
        let status = if producer.is_some() && is_new && has_records { StatusCode::OK } else { StatusCode::NO_CONTENT };
        (status, tail_headers(tail), ()).into_response()
    })
}

/// Delete a stream, at its host and at every follower.
#[utoipa::path(
    delete, path = "/v1/stream/{*stream}", operation_id = "deleteStream",
    params(
        ("If-Match" = Option<String>, Header, description = "Only if the stream ends at this offset, in quotes"),
        ("Prefer" = Option<String>, Header, description = "`respond-async`: answer once it is on the disk here"),
    ),
    responses(
        (status = 204, description = "Deleted"),
        (status = 202, description = "Queued on the disk here", body = ReceiptBody, headers(("Location" = String))),
    ),
)]
pub(super) async fn delete(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    terms::refuse(&headers, &["producer-id", "stream-seq", "idempotency-key"], "only If-Match can guard a delete")?;
    let mut submission = submission(&server, &headers, stream, Change::Delete, Records::none())?;
    submission.conditions.extend(terms::if_match(&headers)?);
    answer(&server.node.submit(submission).await??, None, |_, _| StatusCode::NO_CONTENT.into_response())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct EachParams {
    /// The name that the client gave its whole input.
    id: String,
    /// The number of records of that input before these.
    #[serde(default)]
    skip: u32,
}

/// Append up to 4,096 records, so that a second try repeats none.
///
/// Appends each record as a delta of its own, under a key made of the input's id and the record's
/// number in it. So a second try may divide the input into other requests, and still repeats nothing.
#[utoipa::path(
    post, path = "/v1/records/{*stream}", operation_id = "appendEachRecord",
    params(
        PostParams,
        EachParams,
        ("Prefer" = Option<String>, Header, description = "`respond-async`: answer once it is on the disk here"),
    ),
    request_body(content = String, content_type = "*/*"),
    responses(
        (status = 200, description = "All are committed", body = Appended),
        (status = 202, description = "Some are only queued", body = Appended),
    ),
)]
pub(super) async fn post_each(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(params): Params<PostParams>,
    Params(EachParams { id, skip }): Params<EachParams>,
    headers: HeaderMap,
    Body(body, _memory): Body,
) -> Result<Response, Problem> {
    terms::refuse(&headers, &terms::CONDITIONS, "this route makes many deltas")?;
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
            Progress::Settled(_) => appended.duplicate += 1,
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
    if params.create {
        terms::refuse(headers, &terms::OF_A_CREATE, "only PUT gives a stream an expiry or an Apply")?;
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

fn submission(
    server: &Server,
    headers: &HeaderMap,
    stream: StreamRef,
    change: Change,
    records: Records,
) -> Result<Submission, Problem> {
    terms::refuse_forks(headers)?;
    let mut submission = Submission::new(stream, change, records);
    submission.wait = if terms::is_async(headers) { Duration::ZERO } else { server.config().api.wait };
    Ok(submission)
}

/// `settled` answers for a delta that committed (`true`) or was a duplicate.
fn answer(
    receipt: &Receipt,
    producer: Option<Producer>,
    settled: impl FnOnce(bool, Tail) -> Response,
) -> Result<Response, Problem> {
    let settled = |is_new, tail: &Tail, last_seq: Option<u64>| {
        let numbers = producer
            .map(|producer| [("producer-epoch", producer.epoch), ("producer-seq", last_seq.unwrap_or(producer.seq))]);
        (numbers.map(AppendHeaders), settled(is_new, *tail)).into_response()
    };
    let response = match &receipt.progress {
        Progress::Settled(Outcome::Committed(tail)) => settled(!receipt.joined, tail, None),
        Progress::Settled(Outcome::Duplicate(tail)) => settled(false, tail, None),
        Progress::Settled(Outcome::Resent { tail, last_seq }) => settled(false, tail, Some(*last_seq)),
        Progress::Settled(Outcome::Rejected(rejection)) => {
            let problem = Problem::rejection(receipt, rejection);
            return Err(match (rejection, producer) {
                (Rejection::StaleEpoch { .. }, _) => problem,
                (Rejection::ProducerGap { .. }, Some(producer)) => {
                    problem.with_header("producer-received-seq", producer.seq)
                }
                (Rejection::Closed(_), Some(_)) => problem.and("if this was sent before, it may have committed then"),
                _ => problem.for_producer(producer.is_some()),
            });
        }
        Progress::Queued | Progress::Relayed | Progress::Acked | Progress::Unknown => {
            let location = [(header::LOCATION, format!("/v1/receipts/{}", receipt.id))];
            // Its place is not known yet, and some clients take an answer with no offset for a failure.
            let offset = [("stream-next-offset", Offset::START.to_string())];
            (StatusCode::ACCEPTED, location, offset, Json(ReceiptBody::from(receipt))).into_response()
        }
    };
    Ok(([(const { HeaderName::from_static(RECEIPT_HEADER) }, receipt.id.to_string())], response).into_response())
}

pub(super) fn tail_headers(tail: Tail) -> AppendHeaders<impl Iterator<Item = (HeaderName, String)>> {
    let closed = tail.closed.then(|| (HeaderName::from_static("stream-closed"), "true".to_owned()));
    let offset = (const { HeaderName::from_static("stream-next-offset") }, Offset::from(tail).to_string());
    AppendHeaders([offset].into_iter().chain(closed))
}
