//! `PUT`, `POST` and `DELETE` on `/v1/stream`: create, append, close and delete.
//!
//! One request becomes one delta, an atomic write. This module checks the request and builds the
//! submission, and `write_answer` submits it and words the result. This server queues the write on
//! its disk, and forwards it to the stream's host, the one server that orders the stream's writes,
//! unless it is the host itself. Only the host judges the write's conditions, so they hold across
//! all servers.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request, State};
use axum::http::uri::Scheme;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use tidepost_replicator::Submission;
use tidepost_wire::{Change, Condition, ContentType, Incarnation, Records, StreamRef, Tail};
use utoipa::{IntoParams, ToSchema};

use super::write_answer::{Precondition, Write};
use crate::http::request::encoding::Decoded;
use crate::http::request::parts::{self, Params, Stream};
use crate::http::request::terms::{self, IfMatch, closes};
use crate::http::response::problem::Problem;
use crate::http::state::pipelines::WriteSlot;
use crate::http::state::server::Server;
use crate::schema::offset::Offset;
use crate::schema::{DryDelete, ReceiptBody};

/// The query of `PUT /v1/stream`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct PutParams {
    /// Take each line of the body as a record. Not for JSON.
    #[param(inline)]
    split: Option<Split>,
}

/// The query of an append, on `/v1/stream` or `/v1/records`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct PostParams {
    /// Create the stream if it is missing, in the same delta.
    #[serde(default)]
    create: bool,
    /// Take each line of the body as a record. Not for JSON.
    #[param(inline)]
    split: Option<Split>,
}

/// The query of `DELETE /v1/stream`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct DeleteParams {
    /// Delete nothing, and tell what would go.
    #[serde(default)]
    dry_run: bool,
}

/// How a body is divided into records.
#[derive(Deserialize, Clone, Copy, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Split {
    Lines,
}

/// Create a stream, with the body as its first records.
#[utoipa::path(
    put, path = "/v1/stream/{*stream}", operation_id = "createStream",
    params(
        PutParams,
        ("Stream-TTL" = Option<u64>, Header, description = "Delete the stream after this many seconds with no use"),
        ("Stream-Expires-At" = Option<String>, Header, description = "Delete the stream at this RFC 3339 time"),
        ("Stream-Closed" = Option<bool>, Header, description = "Close the stream at once"),
        ("Tidepost-Apply" = Option<String>, Header, description = "The name of rules that the host's program supplies"),
        ("If-None-Match" = Option<String>, Header, description = "`*`: only if the stream does not exist"),
        parts::AtHost,
        terms::Async,
        terms::Coding,
    ),
    request_body(content = Option<String>, content_type = "*/*"),
    responses(
        (status = 201, description = "Created", headers(("Stream-Next-Offset" = String))),
        (status = 200, description = "The stream exists with the same settings, and the body was not appended", headers(("Stream-Next-Offset" = String))),
        (status = 202, description = "Queued on the disk here", body = ReceiptBody, headers(("Location" = String))),
    ),
)]
pub(crate) async fn put(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(PutParams { split }): Params<PutParams>,
    uri: Uri,
    scheme: Option<Extension<Scheme>>,
    headers: HeaderMap,
    Decoded(body, _memory): Decoded,
) -> Result<Response, Problem> {
    let content_type = parts::content_type(&headers)?.unwrap_or_else(ContentType::binary);
    let records =
        if body.is_empty() { Records::none() } else { records(&content_type, split, body)? };
    let change = Change::Create {
        content_type: content_type.clone(),
        close: closes(&headers),
        expiry: terms::expiry(&headers)?,
        apply: terms::apply(&headers)?,
    };
    let precondition = terms::if_none_match(&headers)?.then_some(Precondition::Missing);
    let submission = submission(&server, &headers, stream, change, records);
    let mut response = Write::submit(&server, &headers, submission, precondition, None).await?;
    if !response.status().is_success() {
        return Ok(response);
    }
    // Clients adopt the answer's type as the stream's, so it must be that even when the body is a
    // receipt.
    let content_type =
        HeaderValue::try_from(content_type.to_string()).expect("a content type is printable ASCII");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    if response.status() == StatusCode::ACCEPTED {
        return Ok(response);
    }
    let location = match scheme.zip(parts::text(&headers, "host")) {
        // Behind a proxy, the scheme and host that the client used are not known, so the location
        // is relative.
        Some((Extension(scheme), host)) if !server.config().api.behind_proxy => {
            format!("{scheme}://{host}{}", uri.path())
        }
        _ => uri.path().to_owned(),
    };
    Ok(([(header::LOCATION, location)], response).into_response())
}

/// Append the body as one delta, close the stream, or both.
#[utoipa::path(
    post, path = "/v1/stream/{*stream}", operation_id = "appendToStream",
    params(
        PostParams,
        ("Idempotency-Key" = Option<String>, Header, description = "The same key on the same stream commits once"),
        ("If-Match" = Option<String>, Header, description = "Only if the stream ends at this offset or ETag, or with `*` exists"),
        ("Stream-Seq" = Option<String>, Header, description = "Only if this sorts after every earlier `Stream-Seq`"),
        ("Stream-Closed" = Option<bool>, Header, description = "Close the stream after any body"),
        ("Producer-Id" = Option<String>, Header, description = "The name of a writer that numbers its writes"),
        ("Producer-Epoch" = Option<u64>, Header, description = "A later epoch fences the producer's earlier ones"),
        ("Producer-Seq" = Option<u64>, Header, description = "The write's number, from 0 in each epoch"),
        parts::AtHost,
        terms::Async,
        terms::Coding,
    ),
    request_body(content = Option<String>, content_type = "*/*"),
    responses(
        (status = 204, description = "Committed, now or before; for a producer also a repeat that is queued", headers(("Stream-Next-Offset" = String))),
        (status = 200, description = "A producer's new records are committed, or queued if `Tidepost-State` says so", headers(("Stream-Next-Offset" = String))),
        (status = 202, description = "Queued on the disk here", body = ReceiptBody, headers(("Location" = String))),
    ),
)]
pub(crate) async fn post(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(mut params): Params<PostParams>,
    headers: HeaderMap,
    request: Request,
) -> Result<Response, Problem> {
    let producer = terms::producer(&headers)?;
    let slot = producer.map(|producer| server.pipelines.join(&stream, producer));
    let Decoded(body, _memory) = Decoded::from_request(request, &server).await?;
    let if_match = terms::if_match(&headers)?;
    // `If-Match: *` demands that the stream exist, so the write must not create it.
    if if_match == Some(IfMatch::Exists) {
        params.create = false;
    }
    let (change, records) = if body.is_empty() && closes(&headers) {
        (Change::Close, Records::none())
    } else {
        append(&headers, &params, body)?
    };
    let mut submission = submission(&server, &headers, stream, change, records);
    submission.key = terms::idempotency_key(&headers)?;
    submission.conditions.extend(producer.map(Condition::Producer));
    if submission.key.is_some() && !submission.conditions.is_empty() {
        return Err(Problem::bad_request(
            "a producer's number is its key, so leave out the header Idempotency-Key",
        ));
    }
    submission.conditions.extend(terms::sequence(&headers)?);
    submit_if(&server, &headers, submission, if_match, slot).await
}

/// Delete a stream, at its host and at every follower.
#[utoipa::path(
    delete, path = "/v1/stream/{*stream}", operation_id = "deleteStream",
    params(
        DeleteParams,
        ("If-Match" = Option<String>, Header, description = "Only if the stream ends at this offset or ETag, or with `*` exists"),
        parts::AtHost,
        terms::Async,
    ),
    responses(
        (status = 204, description = "Deleted"),
        (status = 200, description = "A dry run", body = DryDelete),
        (status = 202, description = "Queued on the disk here", body = ReceiptBody, headers(("Location" = String))),
    ),
)]
pub(crate) async fn delete(
    State(server): State<Arc<Server>>,
    Stream(stream): Stream,
    Params(DeleteParams { dry_run }): Params<DeleteParams>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let if_match = terms::if_match(&headers)?;
    if !dry_run {
        let submission = submission(&server, &headers, stream, Change::Delete, Records::none());
        return submit_if(&server, &headers, submission, if_match, None).await;
    }
    if if_match.is_some() {
        return Err(Problem::bad_request(
            "a dry run does not ask the host, so leave out If-Match, or dry_run",
        ));
    }
    let with_tentative = false;
    let head = server.node.head(stream, with_tentative).await?;
    let records = match parts::life(&server, &head) {
        Ok(_) => Some(head.committed.mark.place.version - head.floor()),
        // A stream may exist at its host and have no copy here.
        Err(_) if server.config().node.peers.contains_key(&head.stream.host) => None,
        Err(missing) => return Err(missing),
    };
    Ok(Json(DryDelete { stream: head.stream.to_string(), dry_run, records }).into_response())
}

/// Submits a write, with the condition of its `If-Match` if it has one.
async fn submit_if(
    server: &Server,
    headers: &HeaderMap,
    mut submission: Submission,
    if_match: Option<IfMatch>,
    slot: Option<WriteSlot>,
) -> Result<Response, Problem> {
    if let Some(IfMatch::EndsAt(offset)) = if_match {
        submission.conditions.push(at_tail(server, &submission.stream, offset).await?);
    }
    Write::submit(server, headers, submission, if_match.map(|_| Precondition::Matches), slot).await
}

/// The condition that a stream ends at `offset`. If the history here has the offset's hash, the
/// host need only compare the version, which a host of any release does. Otherwise the hash is sent
/// in the place of the incarnation, and the host compares that too.
async fn at_tail(
    server: &Server,
    stream: &StreamRef,
    offset: Offset,
) -> Result<Condition, Problem> {
    let Offset { mut incarnation, version, history } = offset;
    if let Some(history) = history {
        let tail = Tail { incarnation, version, closed: false };
        if Offset::of(tail, server.node.history_hash(stream.clone(), tail).await?) != offset {
            incarnation = Incarnation(history);
        }
    }
    Ok(Condition::AtTail { incarnation, version })
}

/// The change and the records of an append, which must have a content type and at least one record.
pub(super) fn append(
    headers: &HeaderMap,
    params: &PostParams,
    body: Bytes,
) -> Result<(Change, Records), Problem> {
    if body.is_empty() {
        return Err(Problem::bad_request(
            "the body is empty; send records, or `Stream-Closed: true` to close the stream",
        ));
    }
    let content_type = parts::content_type(headers)?;
    let content_type = content_type
        .ok_or_else(|| Problem::bad_request("Content-Type is missing; send the stream's"))?;
    let records = records(&content_type, params.split, body)?;
    if records.count() == 0 {
        return Err(Problem::bad_request("the body holds no record; send at least one"));
    }
    Ok((Change::Append { content_type, create: params.create, close: closes(headers) }, records))
}

/// Divides a body into records: the elements of a JSON array, lines if asked, or else one record.
fn records(
    content_type: &ContentType,
    split: Option<Split>,
    body: Bytes,
) -> Result<Records, Problem> {
    Ok(match (content_type.is_json(), split) {
        (true, None) => Records::json(without_byte_order_mark(body))?,
        (true, Some(Split::Lines)) => {
            return Err(Problem::bad_request("split=lines is not for JSON; post an array"));
        }
        (false, Some(Split::Lines)) if content_type.has_line_records() => {
            Records::lines(without_carriage_returns(without_byte_order_mark(body)))?
        }
        // In binary data every byte but the LF belongs to a record.
        (false, Some(Split::Lines)) => Records::lines(body)?,
        (false, None) => Records::whole(body)?,
    })
}

/// Drops the byte-order mark with which Windows begins a UTF-8 file. It is no part of the first
/// record.
fn without_byte_order_mark(body: Bytes) -> Bytes {
    body.strip_prefix("\u{feff}".as_bytes())
        .map_or_else(|| body.clone(), |text| body.slice_ref(text))
}

/// Drops one CR from the end of each line, so that a file from Windows gives the same records as
/// any other.
fn without_carriage_returns(body: Bytes) -> Bytes {
    if !body.contains(&b'\r') {
        return body;
    }
    let mut text = Vec::with_capacity(body.len() + 1);
    for line in body.split_inclusive(|byte| *byte == b'\n') {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        text.extend_from_slice(line.strip_suffix(b"\r").unwrap_or(line));
        text.push(b'\n');
    }
    text.into()
}

/// A submission that waits `api.wait` for its outcome, unless the client prefers not to wait.
pub(super) fn submission(
    server: &Server,
    headers: &HeaderMap,
    stream: StreamRef,
    change: Change,
    records: Records,
) -> Submission {
    let wait = if terms::is_async(headers) { Duration::ZERO } else { server.config().api.wait };
    Submission::new(stream, change, records).waiting(wait)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(content_type: &str, body: &'static str) -> Vec<String> {
        let records =
            records(&content_type.parse().unwrap(), Some(Split::Lines), body.into()).unwrap();
        let lines = records.split().unwrap().into_iter();
        lines.map(|line| String::from_utf8_lossy(line).into_owned()).collect()
    }

    #[test]
    fn only_text_and_json_lines_lose_what_windows_adds_to_a_file() {
        let body = "\u{feff}a\r\nb\r\n";
        for content_type in
            ["text/plain", "application/X-NDJSON; charset=utf-8", "application/geo+jsonl"]
        {
            assert_eq!(lines(content_type, body), ["a", "b"], "{content_type}");
        }
        for content_type in ["application/octet-stream", "application/x-bin; like=a/ndjson"] {
            assert_eq!(lines(content_type, body), ["\u{feff}a\r", "b\r"], "{content_type}");
        }
    }
}
