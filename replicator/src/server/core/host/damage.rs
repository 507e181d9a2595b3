//! Applying a batch of writes (*deltas*) whose bytes are damaged in the host's inbound queue, the
//! *FIFO*.
//!
//! Its deltas are rejected, so that the FIFO never sticks. The batch's *receipt*, a separate row,
//! still lists them, so each gets its own outcome. If their *origin*, the server that accepted
//! them, is another one, it keeps its sound copies for an operator as *dead letters*. After a loss
//! of data a delta may already have had an outcome, and `replay_filter` then decides as for any
//! other entry. This file writes only the dead letters that the origin will not make. Nothing
//! commits here, and the damaged bytes stay on disk.

use tidepost_queues::{BatchReceipt, HostTables, Result, Span, StoreError};
use tidepost_wire::{Hash, Outcome, Outcomes, Rejection, RunOutcomes};

use super::applied::AppliedEntry;
use super::entry::DequeuedEntry;
use super::replay_filter::{KnownOutcomes, PriorOutcome, ReplayFilter};
use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

/// Gives an outcome to every delta of an entry whose payload could not be read because of `error`.
/// It returns that error if the batch's receipt cannot name the deltas either.
pub(super) fn reject_damaged_entry(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    dequeued: DequeuedEntry,
    error: &StoreError,
) -> Result<AppliedEntry> {
    let entry = &dequeued.entry;
    let known = dequeued.known_outcomes();
    let peer = Some(&entry.origin).filter(|origin| *origin != env.name());
    out.report_refusal(
        peer,
        "unreadable",
        format!("the inbound batch that ends with {}: {error}", entry.last),
    );
    let spans = match known {
        Some(known) => spans_of(known),
        None => match tables.batch_receipt(entry.last)? {
            Some(BatchReceipt::Waiting { spans, .. }) => spans,
            _ => return Err(error.clone()),
        },
    };
    let mut outcomes = Outcomes {
        lane: entry.last.lane,
        first: spans.first().map_or(entry.last.number, |span| span.first),
        time: entry.time,
        lamport: entry.lamport,
        digest: known.map_or_else(|| Hash::of(&[]), |known| known.digest),
        runs: Vec::new(),
    };
    for (run_index, span) in spans.into_iter().enumerate() {
        outcomes.runs.push(reject_run(tables, env, out, &dequeued, run_index, span)?);
    }
    Ok(AppliedEntry { dequeued, history_parts: None, runs: Vec::new(), outcomes, records: 0 })
}

/// Gives outcomes to the deltas of one run (consecutive deltas for one stream), whose stream and
/// numbers are in `span`.
fn reject_run(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    dequeued: &DequeuedEntry,
    run_index: usize,
    span: Span,
) -> Result<RunOutcomes> {
    let entry = &dequeued.entry;
    let stream = span.stream.at(env.name());
    let known = dequeued.known_run(run_index).map(|run| KnownOutcomes { run, first: span.first });
    // The Lamport stamp in the batch's header cannot be read, so the lowest is assumed.
    let mut replay_filter = ReplayFilter::new(tables, &stream, dequeued, 0, known)?;
    // An entry from before a loss may have had its outcomes sent, and an origin that has those
    // takes no others. The dead letters must then be made here.
    let origin_may_have_settled =
        dequeued.predates_loss(tables) && !entry.came_in_recovery && entry.origin != stream.host;
    let mut outcomes = Vec::new();
    for number in span.first..=span.last {
        if span.is_dropped(number) {
            outcomes.push(Outcome::Rejected(Rejection::Dropped));
            continue;
        }
        let id = entry.last.lane.delta(number);
        let refusal = dequeued.refusal_on_entry(number);
        let prior = match replay_filter.prior_outcome(tables, id)? {
            PriorOutcome::None if origin_may_have_settled && refusal.is_none() => {
                PriorOutcome::Lost
            }
            prior => prior,
        };
        let rejected = refusal.unwrap_or(Outcome::Rejected(Rejection::Damaged));
        // The reason to give is the damage, even if a fork has also stopped the stream.
        let is_broken = false;
        let outcome =
            prior.resolve(None, is_broken, || Ok(Some(rejected.clone())))?.unwrap_or(rejected);
        if let Some(reason) = prior.dead_letter_reason(None, Some(&outcome)) {
            let cause = prior.dead_cause(&reason);
            tables.dead().add_damaged_letter(
                id,
                stream.clone(),
                entry.payload,
                cause,
                entry.arrived,
            )?;
            let event = Event::DeadLetter { id, stream: stream.clone(), reason };
            out.after_sync(tables, Effect::Report(event));
        }
        outcomes.push(outcome);
    }
    let present_index = tables.stream_state(&stream)?.mark.place.index;
    let index = replay_filter.recovered_index().unwrap_or(present_index);
    Ok(RunOutcomes { stream: span.stream, index, outcomes })
}

/// The stream and delta numbers of each run of a batch that its origin gave back after a loss. Such
/// a batch has no receipt, but its earlier outcomes list every delta, including the dropped ones.
fn spans_of(known: &Outcomes) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut first = known.first;
    for run in &known.runs {
        let end = first + run.outcomes.len() as u64;
        spans.push(Span { stream: run.stream.clone(), first, last: end - 1, dropped: Vec::new() });
        first = end;
    }
    spans
}
