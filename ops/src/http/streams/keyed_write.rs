//! `POST /v1/records`: many records in one request, each a delta with an idempotency key of its own.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Deserialize;
use tidepost_replicator::Progress;
use tidepost_wire::{Framing, IdempotencyKey, Outcome, Records, RecordsError};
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
/// number in it. So a second try may divide the input into other requests, and still repeats nothing.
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
        (status = 200, description = "All are committed", body = Appended),
        (status = 202, description = "Some are only queued", body = Appended),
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
        let detail = format!("this route takes at most {KEYED_RECORDS} records; send them in several requests");
        return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail).counted("too_large"));
    }
    let (template, mut each) = (submission(&server, &headers, stream, change, Records::none()), Vec::new());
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
    let problem = write_answer::rejection(&server, &receipt.stream, rejection).await;
    Err(problem
        .with_header(RECEIPT_HEADER, receipt.id)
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
