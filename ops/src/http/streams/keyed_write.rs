//! `POST /v1/records`: appends many records in one request, so that no retry can repeat one.
//!
//! Each record becomes a delta (an atomic write) of its own, with an idempotency key made of the id
//! of the client's whole input and the record's number in it. This server queues all of them or
//! none, but the stream's host, the server that orders its writes, commits or rejects each alone.
//! `tidepost append --id` uses this route.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Deserialize;
use tidepost_replicator::{Progress, Receipt};
use tidepost_wire::{Framing, IdempotencyKey, Outcome, Records, RecordsError, Rejection};
use utoipa::IntoParams;

use super::write::{PostParams, append, submission};
use super::write_answer;
use crate::http::request::encoding::Decoded;
use crate::http::request::parts::{self, Params, Stream};
use crate::http::request::terms;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::contract::{KEYED_RECORDS, RECEIPT_HEADER};
use crate::schema::{Appended, ReceiptBody};

/// The query parameters from which the keys are made.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct EachParams {
    /// The name that the client gave its whole input.
    id: String,
    /// The number of records of that input before these.
    #[serde(default)]
    skip: u32,
}

/// Append up to 4,096 records, so that a second try repeats none.
///
/// Appends each record as a delta of its own, under a key made of the input's id and the record's
/// number in it. So a second try may divide the input into other requests, and still repeats
/// nothing.
#[utoipa::path(
    post, path = "/v1/records/{*stream}", operation_id = "appendEachRecord",
    params(
        PostParams,
        EachParams,
        parts::AtHost,
        terms::Async,
        terms::Coding,
    ),
    request_body(content = String, content_type = "*/*"),
    responses(
        (status = 200, description = "All records are committed", body = Appended),
        (status = 202, description = "Some records are only queued", body = Appended),
    ),
)]
pub(crate) async fn post(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(params): Params<PostParams>,
    Params(EachParams { id, skip }): Params<EachParams>,
    headers: HeaderMap,
    Decoded(body, _memory): Decoded,
) -> Result<Response, Problem> {
    let (change, all) = append(&headers, &params, body)?;
    if all.count() as usize > KEYED_RECORDS {
        let detail = format!(
            "this route takes at most {KEYED_RECORDS} records; send them in several requests"
        );
        return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail).counted("too_large"));
    }
    let template = submission(&server, &headers, stream, change, Records::none());
    let mut each = Vec::new();
    all.for_each(|record| each.push(alone(all.framing(), record)))?;
    let mut submissions = Vec::with_capacity(each.len());
    for (number, records) in (u64::from(skip)..).zip(each) {
        let mut submission = template.clone();
        submission.records = records?;
        submission.key = Some(IdempotencyKey::for_record(id.as_bytes(), number));
        submissions.push(submission);
    }
    let receipts = server.node.submit_all(submissions).await??;
    answer(&server, &receipts, skip).await
}

/// A record that the stream's host has rejected.
struct Rejected<'a> {
    /// The record's number in the client's whole input, from 1.
    number: u64,
    receipt: &'a Receipt,
    why: &'a Rejection,
}

/// Counts the outcomes. If any record was rejected, the answer is the problem for the first of
/// them.
async fn answer(server: &Server, receipts: &[Receipt], skip: u32) -> Result<Response, Problem> {
    let mut appended =
        Appended { last: receipts.last().map(ReceiptBody::from), ..Appended::default() };
    let mut rejected = Vec::new();
    for (number, receipt) in (u64::from(skip) + 1..).zip(receipts) {
        match &receipt.progress {
            Progress::Settled(Outcome::Rejected(why)) => {
                rejected.push(Rejected { number, receipt, why })
            }
            Progress::Settled(Outcome::Committed(_)) => appended.committed += 1,
            Progress::Settled(_) => appended.duplicate += 1,
            _ => appended.queued += 1,
        }
    }
    let Some(first) = rejected.first() else {
        let status = if appended.queued > 0 { StatusCode::ACCEPTED } else { StatusCode::OK };
        return Ok((status, Json(appended)).into_response());
    };
    // A rejected delta is kept for an operator (as a dead letter) only if no client is told of it.
    // So the answer must name every rejected record.
    let numbers = ranges(rejected.iter().map(|record| record.number));
    let Appended { committed, duplicate, queued, .. } = appended;
    let others = format!("{committed} committed, {duplicate} there already, {queued} queued");
    let problem = write_answer::rejection(server, &first.receipt.stream, first.why).await;
    Err(problem
        .with_header(RECEIPT_HEADER, first.receipt.id)
        .and(&format!("rejected records: {numbers}; others in the request: {others}")))
}

/// Writes rising numbers as ranges, such as `1-3, 7`.
fn ranges(numbers: impl Iterator<Item = u64>) -> String {
    let numbers: Vec<_> = numbers.collect();
    let ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(", ")
}

/// The body of a delta that has only this record, in the framing of the request.
fn alone(framing: Framing, record: &[u8]) -> Result<Records, RecordsError> {
    match framing {
        Framing::JsonArray => Records::json([b"[", record, b"]"].concat().into()),
        Framing::Lines => Records::lines([record, b"\n"].concat().into()),
        Framing::Whole => Records::whole(Bytes::copy_from_slice(record)),
    }
}
