//! Telling a client how far its write (a *delta*) has come on the way to the stream's *host*, the
//! server that orders it.
//!
//! A [`Receipt`] says that the delta is queued here, is stored by a relay, has been acked by the
//! host, or is *settled*, which means that it has an outcome: committed, duplicate or rejected. The
//! store keeps one receipt row for each batch, and a delta's receipt is derived from that row and
//! the cursors of the queue to its host. This file only reads the store. A request that wants the
//! outcome waits in [`Waiters`] until the outcome comes or its time is up. Every reply waits for a
//! sync, so a receipt never reports progress that a crash could undo.

use std::time::Duration;

use tidepost_queues::{BatchReceipt, QueuedAt, Result, Rows, Span, Store};
use tidepost_wire::{DeltaId, Outcome, Outcomes, Rejection, StreamName};

use crate::api::{Progress, Receipt};
use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::origin::{Waiter, Waiters};

/// Answers a request for a receipt, or lets it wait up to `wait` for the delta's outcome.
pub(crate) fn watch_receipt(
    store: &Store,
    env: &Env,
    out: &mut Effects,
    waiters: &mut Waiters,
    ticket: Ticket,
    id: DeltaId,
    wait: Duration,
) -> Result<()> {
    // Reading the archive is too slow for the protocol's thread.
    if store.is_retired(id)? {
        out.reply(store, ticket, Reply::Archived);
        return Ok(());
    }
    let Some(receipt) = read_receipt(store, id)? else {
        out.reply(store, ticket, Reply::Unknown);
        return Ok(());
    };
    let is_final = matches!(receipt.progress, Progress::Settled(_) | Progress::Unknown);
    if is_final || wait.is_zero() || env.is_stopping {
        out.reply(store, ticket, Reply::Receipt(receipt));
    } else {
        let deadline = env.elapsed().saturating_add(wait);
        waiters.add(
            ticket,
            Waiter { receipt, deadline, stored_by: None, is_write: false, is_submitter: false },
        );
    }
    Ok(())
}

/// Answers each request whose time is up at `now`, with the progress that its delta has made.
pub(crate) fn answer_expired_waiters(
    store: &Store,
    out: &mut Effects,
    waiters: &mut Waiters,
    now: Duration,
) -> Result<()> {
    while let Some((ticket, mut receipt)) = waiters.expired(now) {
        if !matches!(receipt.progress, Progress::Settled(_))
            && let Some(latest) = read_receipt(store, receipt.id)?
        {
            receipt.progress = latest.progress;
        }
        out.reply(store, ticket, Reply::Receipt(receipt));
    }
    Ok(())
}

/// Reads a delta's receipt, from the archive if need be. It is `None` for an unknown id.
pub fn read_receipt(store: &Rows, id: DeltaId) -> Result<Option<Receipt>> {
    let lane = store.lane(id.lane)?;
    // A host calls a create of an existing stream a duplicate, and ignores its records. This server
    // then records a rejection, which overrides that outcome. Folding moves the rejection into the
    // receipt, and settling stores it with the receipt, so it is looked for on both sides of that.
    let untaken = store.ignored_create(id)?;
    let batch = store.batch_receipts_from(id, 1)?.pop();
    let untaken = untaken.or(store.ignored_create(id)?).map(Outcome::Rejected);
    let (Some(lane), Some((_, batch))) = (lane, batch) else {
        return Ok(None);
    };
    let found = match batch {
        BatchReceipt::Waiting { spans, queued_at, .. } => {
            let cursors = store.outbox_cursors(&lane.host)?;
            let progress = match queued_at {
                QueuedAt::Sent(end) if end > cursors.acked.deltas.max(cursors.relayed) => {
                    Progress::Queued
                }
                QueuedAt::Sent(end) if end > cursors.acked.deltas => Progress::Relayed,
                _ => Progress::Acked,
            };
            find_in_spans(spans, id, progress)
        }
        BatchReceipt::Abandoned(spans) => find_in_spans(spans, id, Progress::Unknown),
        settled @ (BatchReceipt::Settled(_) | BatchReceipt::Folded(_)) => {
            let outcomes = settled.into_outcomes()?;
            let found =
                outcomes.iter().flat_map(Outcomes::iter).find(|(number, ..)| *number == id.number);
            found.map(|(_, run, outcome)| {
                let outcome = untaken.unwrap_or_else(|| outcome.clone());
                (run.stream.clone(), Progress::Settled(outcome))
            })
        }
    };
    Ok(found.map(|(stream, progress)| Receipt::new(id, stream.at(&lane.host), progress)))
}

/// The stream and progress of a delta in a batch without outcomes. The delta shares the batch's
/// progress unless an operator has dropped it.
fn find_in_spans(
    spans: Vec<Span>,
    id: DeltaId,
    of_batch: Progress,
) -> Option<(StreamName, Progress)> {
    let span = spans.into_iter().find(|span| span.contains(id.number))?;
    if span.is_dropped(id.number) {
        return Some((span.stream, Progress::Settled(Outcome::Rejected(Rejection::Dropped))));
    }
    Some((span.stream, of_batch))
}
