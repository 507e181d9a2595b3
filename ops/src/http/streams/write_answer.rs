//! Submits one delta (one write) to the replicator, and turns what comes back into the answer that
//! its client expects.
//!
//! The delta is refused here, or is queued on this server's disk and may get its outcome
//! (committed, duplicate or rejected) in time from the stream's host, the server that orders its
//! writes. A receipt says how far the delta has come. No success is answered before the delta is on
//! disk. The status also depends on the client: one that sent an HTTP precondition must not get a
//! 2xx before the host has judged it, and an idempotent producer, which numbers its writes, takes a
//! 403 to mean that it is fenced and a 409 to mean that a number is missing.

use axum::Json;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use tidepost_replicator::{Progress, Receipt, Refusal, Submission};
use tidepost_wire::{Change, Condition, Outcome, Producer, Rejection, StreamRef, Tail};

use crate::http::request::terms;
use crate::http::response::problem::Problem;
use crate::http::state::page_log::{appends_page, trim_witnessed_log};
use crate::http::state::pipelines::WriteSlot;
use crate::http::state::server::Server;
use crate::schema::ReceiptBody;
use crate::schema::contract::{AT_HOST_HEADER, RECEIPT_HEADER, STATE_HEADER};
use crate::schema::offset::Offset;

/// A condition of HTTP's own. A client takes any 2xx to mean that it held, and expects 412 if it
/// did not.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precondition {
    /// The request has `If-Match`.
    Matches,
    /// The request has `If-None-Match: *`.
    Missing,
}

/// What the answer to a write depends on, besides its receipt.
pub(super) struct Write<'a> {
    server: &'a Server,
    stream: StreamRef,
    change: Change,
    has_records: bool,
    /// The write's number, if its client is an idempotent producer.
    producer: Option<Producer>,
    precondition: Option<Precondition>,
    /// Whether the client sent `Prefer: respond-async`, and so expects a receipt in place of an
    /// outcome.
    is_async: bool,
}

impl<'a> Write<'a> {
    /// Submits the write and answers it. A producer's write has a `slot`, and first waits for its
    /// turn.
    pub(super) async fn submit(
        server: &'a Server,
        headers: &HeaderMap,
        mut submission: Submission,
        precondition: Option<Precondition>,
        slot: Option<WriteSlot>,
    ) -> Result<Response, Problem> {
        let producer = submission.conditions.iter().find_map(|condition| match condition {
            Condition::Producer(producer) => Some(*producer),
            _ => None,
        });
        let write = Self {
            server,
            stream: submission.stream.clone(),
            change: submission.change.clone(),
            has_records: submission.records.count() > 0,
            producer,
            precondition,
            is_async: terms::is_async(headers),
        };
        submission.needs_host = write.needs_outcome();
        let is_role_page = headers.contains_key(AT_HOST_HEADER) && appends_page(&submission);
        submission.has_transient_receipt = is_role_page;
        let submitted = match slot {
            Some(slot) => slot.in_turn(server.node.submit(submission)).await?,
            None => server.node.submit(submission).await?,
        };
        let receipt = match submitted {
            Ok(receipt) => receipt,
            Err(Refusal::Foreseen(rejection)) => return Err(write.rejected(&rejection).await),
            Err(refusal) => return Err(Problem::from(refusal).for_producer(producer.is_some())),
        };
        if is_role_page && let Progress::Settled(Outcome::Committed(tail)) = &receipt.progress {
            trim_witnessed_log(&server.node, &write.stream, tail.version);
        }
        let answer = write.answer(&receipt).await;
        // Only a new number is noted. `last_seq` is set if the write repeats an earlier one.
        if let Some(producer) = producer.filter(|_| answer.is_ok() && receipt.last_seq.is_none()) {
            server.pipelines.acknowledged(&write.stream, producer);
        }
        Ok(([(const { HeaderName::from_static(RECEIPT_HEADER) }, receipt.id.to_string())], answer)
            .into_response())
    }

    /// Whether the client cannot be told of a success until the host has judged the write.
    fn needs_outcome(&self) -> bool {
        self.precondition.is_some() && !self.is_async
    }

    /// The answer for a delta that the replicator has accepted.
    async fn answer(&self, receipt: &Receipt) -> Result<Response, Problem> {
        let Progress::Settled(outcome) = &receipt.progress else { return self.queued(receipt) };
        // `joined` means that the write repeated one that was still on its way, and shares its
        // receipt.
        let (tail, is_new, last_seq) = match outcome {
            Outcome::Committed(tail) => (*tail, !receipt.joined, None),
            Outcome::Duplicate(tail) => (*tail, false, None),
            Outcome::Resent { tail, last_seq } => (*tail, false, Some(*last_seq)),
            Outcome::Rejected(rejection) => return Err(self.rejected(rejection).await),
        };
        if self.change == Change::Delete {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        if self.precondition == Some(Precondition::Missing) && !is_new {
            let detail = format!(
                "{} exists already, so nothing was created or appended; use it as it is",
                self.stream
            );
            return Err(Problem::new(StatusCode::PRECONDITION_FAILED, detail).rejected());
        }
        let end = match receipt.history_hash.filter(|_| is_new && self.has_records) {
            Some(hash) => Offset::of(tail, Some(hash)),
            None => offset_of(self.server, &self.stream, tail).await,
        };
        Ok((
            self.status(is_new),
            end_headers(end, tail.closed),
            self.producer_headers(last_seq),
            (),
        )
            .into_response())
    }

    /// The status of a success. `is_new` is false if the write repeats an earlier one.
    fn status(&self, is_new: bool) -> StatusCode {
        match self.change {
            Change::Create { .. } if is_new => StatusCode::CREATED,
            Change::Create { .. } => StatusCode::OK,
            _ if self.producer.is_some() && is_new && self.has_records => StatusCode::OK,
            _ => StatusCode::NO_CONTENT,
        }
    }

    /// The headers that confirm a producer's write. `last_seq` is the producer's highest number, if
    /// this write repeats an earlier one.
    fn producer_headers(
        &self,
        last_seq: Option<u64>,
    ) -> Option<AppendHeaders<[(&'static str, u64); 2]>> {
        let Producer { epoch, seq, .. } = self.producer?;
        Some(AppendHeaders([("producer-epoch", epoch), ("producer-seq", last_seq.unwrap_or(seq))]))
    }

    /// The answer for a delta that is on the disk here and has no outcome yet.
    fn queued(&self, receipt: &Receipt) -> Result<Response, Problem> {
        let location = format!("/v1/receipts/{}", receipt.id);
        // `is_doubted` marks a producer's write that seems out of sequence from here. The host may
        // well reject it, so it must not be answered with a success yet.
        if self.needs_outcome() || (receipt.is_doubted && !self.is_async) {
            let detail = format!(
                "the write is queued here and its host has not judged its condition or its number yet, so it may still commit; {location} will tell"
            );
            return Err(Problem::try_again(detail)
                .with_header(STATE_HEADER, "queued")
                .with_header("location", location));
        }
        // The write's offset is not known yet, but some clients take an answer with none for a
        // failure.
        let about = [
            (header::LOCATION, location),
            (HeaderName::from_static(STATE_HEADER), "queued".into()),
            (HeaderName::from_static("stream-next-offset"), Offset::START.to_string()),
        ];
        if self.producer.is_none() || self.is_async {
            return Ok(
                (StatusCode::ACCEPTED, about, Json(ReceiptBody::from(receipt))).into_response()
            );
        }
        // The protocol's producers take every status but 200 and 204 for a failure, and do not send
        // again.
        let is_new = !receipt.joined && receipt.last_seq.is_none();
        Ok((self.status(is_new), about, self.producer_headers(receipt.last_seq), ())
            .into_response())
    }

    /// The problem for a rejection. A failed HTTP precondition gets 412.
    async fn rejected(&self, why: &Rejection) -> Problem {
        let mut problem = rejection(self.server, &self.stream, why).await;
        if let (Some(Precondition::Matches), Rejection::NoStream | Rejection::Replaced)
        | (Some(Precondition::Missing), Rejection::Exists(_)) = (self.precondition, why)
        {
            problem = problem.with_status(StatusCode::PRECONDITION_FAILED);
        }
        match self.producer {
            Some(producer) => self.rejected_for_producer(problem, why, producer).await,
            None => problem,
        }
    }

    /// Adapts a rejection to an idempotent producer, which takes any 409 for a gap in its numbers.
    /// It waits for its writes from `Producer-Expected-Seq` on, or from 0 without that header, and
    /// then sends again without end. So a 409 must name a lower number only if waiting can help.
    async fn rejected_for_producer(
        &self,
        problem: Problem,
        why: &Rejection,
        producer: Producer,
    ) -> Problem {
        let numbered = |problem: Problem, expected| {
            problem
                .with_header("producer-expected-seq", expected)
                .with_header("producer-received-seq", producer.seq)
        };
        match *why {
            Rejection::StaleEpoch { .. } => problem,
            Rejection::ProducerGap { expected } => {
                // A dead letter is a queued write that was rejected and is kept for an operator.
                // The look-up only refines the answer, so its failure counts as finding none.
                let is_dead = self
                    .server
                    .node
                    .follows_dead_letter(self.stream.clone(), producer)
                    .await
                    .unwrap_or(false);
                let remedy = if is_dead {
                    "writes before it were queued and then rejected, and are dead letters here; see `tidepost queue list --dead`, and go on with a later epoch"
                } else if self.server.pipelines.gap_persists(&self.stream, producer, expected) {
                    "they are not on their way, or the stream has been made anew since; go on with a later epoch"
                } else {
                    return numbered(problem, expected);
                };
                numbered(problem, expected).with_status(StatusCode::PRECONDITION_FAILED).and(remedy)
            }
            Rejection::Closed(_) => numbered(problem, producer.seq)
                .and("if this was sent before, it may have committed then"),
            _ if problem.status() == StatusCode::CONFLICT => numbered(problem, producer.seq),
            _ => problem.for_producer(true),
        }
    }
}

/// A rejection as a problem, with the stream's end if the rejection names that.
pub(super) async fn rejection(server: &Server, stream: &StreamRef, why: &Rejection) -> Problem {
    let problem = Problem::rejection(stream, why);
    match why.tail() {
        Some(tail) => {
            problem.with_header("stream-next-offset", offset_of(server, stream, tail).await)
        }
        None => problem,
    }
}

/// The offset at `tail`, with its history hash if that can be looked up. The write's outcome is
/// certain by now, so a failed look-up must not turn it into an error.
async fn offset_of(server: &Server, stream: &StreamRef, tail: Tail) -> Offset {
    Offset::of(tail, server.node.history_hash(stream.clone(), tail).await.unwrap_or(None))
}

/// `Stream-Next-Offset`, and `Stream-Closed` if the stream is closed.
pub(super) fn end_headers(
    next: Offset,
    is_closed: bool,
) -> AppendHeaders<impl Iterator<Item = (HeaderName, String)>> {
    let closed = is_closed.then(|| (HeaderName::from_static("stream-closed"), "true".to_owned()));
    let offset = (const { HeaderName::from_static("stream-next-offset") }, next.to_string());
    AppendHeaders([offset].into_iter().chain(closed))
}
