//! Committing a *round*: all the batches of writes that the host has just applied from its inbound
//! queue, the *FIFO*.
//!
//! Applying has produced *runs* (consecutive writes that extend one stream) and an *outcome* for
//! each write. This file stores the runs as history and each batch's outcomes as its *receipt*,
//! which is step 7 of `docs/protocol.md`. That goes into the transaction that has dequeued the
//! batches, so history, receipts and the dequeue reach the disk together or not at all.
//!
//! One signature covers the round's commit notices, for followers, and its outcomes, for the
//! *origins* that accepted the writes. Nothing is sent to a peer from here: the senders read both
//! from the store, and send them only after the sync.

use std::collections::BTreeMap;

use tidepost_queues::{BatchReceipt, HistoryEntry, HostTables, Result};
use tidepost_wire::{CommitProof, Outcome, Rejection, SealedOutcomes, Statement, encode};

use super::applied::AppliedEntry;
use super::entry::{EntrySource, UnsignedRun};
use crate::api::{Event, Step};
use crate::server::core::base::{Changed, Effect, Effects, Env};
use crate::server::core::history::{Source, commit_run};
use crate::server::core::origin::{Settlement, Waiters};

/// Signs the results of `round`, and writes them to the open transaction in the order applied.
pub(super) fn sign_and_record(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    waiters: &mut Waiters,
    round: Vec<AppliedEntry>,
) -> Result<()> {
    let encoded: Vec<_> = round.iter().map(|applied| encode(&applied.outcomes)).collect();
    // The loop further down takes the proofs in this order: an entry's outcomes, then its runs.
    let mut statements = Vec::new();
    for (applied, encoded) in round.iter().zip(&encoded) {
        statements.push(Statement::outcomes(&applied.dequeued.entry.origin, encoded));
        statements.extend(applied.runs.iter().map(|run| run.notice));
    }
    let mut proofs = CommitProof::seal(env.name(), &env.key, &statements).into_iter();
    let mut next_proof = || proofs.next().expect("there is a proof for each statement");

    let records = round.iter().map(|applied| applied.records).sum();
    let mut changed = Vec::new();
    for (applied, encoded) in round.into_iter().zip(encoded) {
        report_uncommitted(out, &applied);
        let sealed = SealedOutcomes { encoded, proof: next_proof() };
        record_outcomes(tables, env, out, waiters, &applied, sealed)?;
        if let Some(parts) = &applied.history_parts {
            let drops_records = parts.len() < applied.outcomes.runs.len();
            tables.divide_payload(&applied.dequeued.entry.payload, parts, drops_records);
        }
        let time = applied.dequeued.first_committed_at().unwrap_or(env.steady());
        for UnsignedRun { stored, state, .. } in applied.runs {
            let stream = stored.stream.clone();
            let entry = HistoryEntry { run: stored, notice: next_proof(), time };
            commit_run(&mut tables.history(), env, out, entry, Source::Applied)?;
            changed.push(Changed { stream, newest: Some((tables.position(), state)) });
        }
    }
    assert!(proofs.next().is_none(), "every statement that is signed is also stored");

    out.report(Event::Step(Step::Applied));
    out.publish_commit(tables, changed);
    out.after_sync(tables, Effect::Report(Event::Step(Step::HostCommitted)));
    out.after_sync(tables, Effect::Report(Event::Committed { host: env.name().clone(), records }));
    Ok(())
}

/// Reports an entry's duplicates, and its creates that were over quota, to the log and metrics.
fn report_uncommitted(out: &mut Effects, applied: &AppliedEntry) {
    let origin = &applied.dequeued.entry.origin;
    let duplicates = applied.outcomes.iter().filter(|(.., outcome)| outcome.is_duplicate()).count();
    if duplicates > 0 {
        out.report(Event::Duplicates { from: origin.clone(), deltas: duplicates as u64 });
    }
    for (.., outcome) in applied.outcomes.iter() {
        if let Outcome::Rejected(rejection @ Rejection::TooManyStreams { .. }) = outcome {
            out.report_refusal(Some(origin), "too_many_streams", format!("a delta: {rejection}"));
        }
    }
}

/// Stores an entry's signed outcomes as the receipt of its batch.
///
/// A receipt is marked as fit for the archive once the batch's origin has the outcomes.
fn record_outcomes(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    waiters: &mut Waiters,
    applied: &AppliedEntry,
    sealed: SealedOutcomes,
) -> Result<()> {
    let host = env.name();
    let entry = &applied.dequeued.entry;
    match applied.dequeued.source {
        // The origin gave this batch back after a loss of data here. It has the outcomes from
        // before the loss, and asks for nothing more.
        EntrySource::Staged { .. } => {
            tables.receipts().mark_retirable(entry.last, 1);
            tables.receipts().set_batch_receipt(entry.last, BatchReceipt::Settled(sealed));
            Ok(())
        }
        // The batch was submitted here, so this server records the outcomes as its origin too.
        EntrySource::Fifo { .. } if entry.origin == *host => {
            tables.receipts().mark_retirable(entry.last, 1);
            let mut hashes = BTreeMap::new();
            for UnsignedRun { stored, .. } in &applied.runs {
                hashes.insert((&stored.stream.name, stored.after.place.index), stored.after.hash);
            }
            let settlement = Settlement {
                host,
                last: entry.last,
                accepted_at: &|_| entry.arrived,
                payload: &entry.payload,
                outcomes: &applied.outcomes,
                sealed,
                hashes,
            };
            // A host has the stream itself, so there is no copy to wait for.
            settlement.record(&mut tables.origin(), env, out, waiters, |_| false)
        }
        EntrySource::Fifo { .. } => tables.receipts().settle_batch(host, entry.last, Some(sealed)),
    }
}
