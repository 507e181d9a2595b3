//! Settling a batch: recording the outcomes of writes that this server accepted from its clients.
//!
//! A write is a *delta*. This server is its *origin*, and its stream's *host* gives it an
//! *outcome*: committed, duplicate or rejected. The deltas of a batch have consecutive numbers, and
//! a *run* is consecutive deltas for one stream. A host settles the batches that were submitted at
//! itself here too. The caller must have verified the outcomes, and must move the cursor of any
//! outbox.
//!
//! One transaction stores the outcomes as the batch's *receipt*, from which clients' questions are
//! answered. It also advances the Lamport clock, corrects the rows of idempotent producers, and
//! notes any create whose records the host ignored. Waiting requests are answered after its sync.
//! An accepted delta must never vanish, so a rejected one is kept for an operator as a *dead
//! letter*, unless the request that submitted it still waits and can be told.
//!
//! This file also *pins* a write: it adds the condition that the stream is still the incarnation
//! (one lifetime of its name) that the local copy shows. A create or delete from here suspends
//! that, and its outcome decides when pinning resumes, so this file updates that stored note too.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;

use tidepost_queues::{
    DeadCause, Extent, IncarnationUnknown, OriginTables, Result, SteadyTime, Store, unless_damaged,
};
use tidepost_wire::{
    Batch, Change, Condition, Delta, DeltaId, Hash, Life, Outcome, Outcomes, Rejection,
    SealedOutcomes, ServerName, Slot, StreamName, StreamRef,
};

use super::producers::KnownProducer;
use super::waiters::{Visibility, Waiters};
use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

/// Has a request answered without waiting for the local copy, and so without a history hash.
const NOW_WITHOUT_HASH: Visibility = Visibility::Now(None);

/// The outcomes of one batch that was accepted here, with what is needed to record them.
pub(crate) struct Settlement<'a> {
    pub(crate) host: &'a ServerName,
    /// The batch's last delta, under which its receipt is stored.
    pub(crate) last: DeltaId,
    /// Gives the time at which a delta of the batch was accepted, from the number in its id.
    pub(crate) accepted_at: &'a dyn Fn(u64) -> SteadyTime,
    /// Where the batch's bytes are stored.
    pub(crate) payload: &'a Extent,
    /// One outcome for each delta of the batch, in order.
    pub(crate) outcomes: &'a Outcomes,
    /// The outcomes as the host signed them, which become the receipt.
    pub(crate) sealed: SealedOutcomes,
    /// The history hash after each run that the batch has committed, by the run's stream and that
    /// stream's index (its count of committed deltas) after the run. It is empty unless this server
    /// is the host.
    pub(crate) hashes: BTreeMap<(&'a StreamName, u64), Hash>,
}

/// A delta whose outcome is a duplicate or a rejection.
struct Uncommitted<'a> {
    id: DeltaId,
    stream: &'a StreamRef,
    /// The batch's entry for the delta, which holds the delta or says that an operator dropped it.
    /// It is `None` if the batch is damaged.
    slot: Option<&'a Slot>,
    outcome: &'a Outcome,
    /// Whether the request that submitted the delta still waits, and so will be told the outcome.
    submitter_waits: bool,
}

impl Settlement<'_> {
    /// Writes the receipt and any dead letters, and has the waiters answered after the sync.
    /// `is_copied` tells whether this server follows a stream. A write to such a stream waits on
    /// until the local copy shows it, so that its client can read it.
    pub(crate) fn record(
        self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
        is_copied: impl Fn(&StreamName) -> bool,
    ) -> Result<()> {
        tables.receipts().settle_batch(self.host, self.last, Some(self.sealed.clone()))?;
        tables.observe_lamport(self.outcomes.lamport);
        let batch = self.batch_if_needed(tables)?;
        let mut first = self.outcomes.first;
        for run in &self.outcomes.runs {
            let stream = run.stream.at(self.host);
            let numbers = first..first + run.outcomes.len() as u64;
            first = numbers.end;
            self.resume_pinning_at(tables, env, &stream, &numbers, run.index)?;
            let visibility =
                self.visibility(tables, env, &stream, run.index, is_copied(&run.stream))?;
            for (number, outcome) in numbers.zip(&run.outcomes) {
                let id = self.last.lane.delta(number);
                // A write is doubted if this server expected the host to reject it for its
                // producer's epoch or number, and so queued it without advancing that producer. If
                // it has committed after all, the producer advances now.
                let doubted_write = waiters.take_doubted_write(id);
                if let Outcome::Committed(_) = outcome {
                    if let Some(write) = doubted_write {
                        KnownProducer::load(tables, &stream, write)?.accept(tables);
                    }
                    waiters.settle(tables, out, id, outcome, visibility);
                    continue;
                }
                let slot = batch.as_ref().and_then(|batch| slot_of(batch, number));
                let submitter_waits = waiters.submitter_waits(id);
                let uncommitted =
                    Uncommitted { id, stream: &stream, slot, outcome, submitter_waits };
                let answer = self.record_uncommitted(tables, out, uncommitted)?;
                // A client that is told the stream's end reads on from there, so it must wait for
                // the local copy. A rejection that names no end can be told at once.
                let names_no_end =
                    matches!(&answer, Outcome::Rejected(why) if why.tail().is_none());
                let visibility = if names_no_end { NOW_WITHOUT_HASH } else { visibility };
                waiters.settle(tables, out, id, &answer, visibility);
            }
        }
        let delay = env.steady().since((self.accepted_at)(self.outcomes.first));
        out.report(Event::Settled { host: self.host.clone(), delay });
        Ok(())
    }

    /// Reads the batch if one of its deltas has not committed. A damaged batch gives `None` too.
    fn batch_if_needed(&self, store: &Store) -> Result<Option<Batch>> {
        if self.outcomes.iter().all(|(.., outcome)| matches!(outcome, Outcome::Committed(_))) {
            return Ok(None);
        }
        unless_damaged(store.read_batch(self.payload))
    }

    /// Lets writes to `stream` be pinned again once the local copy reaches `index`, if this
    /// server's last create or delete of the stream is among the batch's deltas with these
    /// `numbers`.
    fn resume_pinning_at(
        &self,
        tables: &mut OriginTables,
        env: &Env,
        stream: &StreamRef,
        numbers: &Range<u64>,
        index: u64,
    ) -> Result<()> {
        if self.host != env.name()
            && let Some(IncarnationUnknown::UntilSettled(id)) =
                tables.incarnation_unknown(stream)?
            && id.lane == self.last.lane
            && numbers.contains(&id.number)
        {
            tables.set_incarnation_unknown(stream, Some(IncarnationUnknown::UntilCopied(index)));
        }
        Ok(())
    }

    /// When a reader of this server can see the run of `stream` that ends at `index`.
    fn visibility(
        &self,
        store: &Store,
        env: &Env,
        stream: &StreamRef,
        index: u64,
        is_copied: bool,
    ) -> Result<Visibility> {
        if self.host == env.name() {
            return Ok(Visibility::Now(self.hashes.get(&(&stream.name, index)).copied()));
        }
        // A copy that is absent or cannot advance is not waited for. It cannot while an operator
        // has paused this server, or while the stream is broken, which means stopped by conflicting
        // history until it is repaired.
        if !is_copied || store.paused() || store.is_broken(stream)? {
            return Ok(NOW_WITHOUT_HASH);
        }
        let end = store.stream_state(stream)?.mark;
        Ok(match end.place.index.cmp(&index) {
            Ordering::Less => Visibility::AtIndex(index),
            Ordering::Equal => Visibility::Now(Some(end.hash)),
            // The copy has moved on, so its hash is no longer the one after this run.
            Ordering::Greater => NOW_WITHOUT_HASH,
        })
    }

    /// Corrects the delta's producer, and makes a dead letter if its records would otherwise be
    /// lost. Returns the outcome to give to the waiters.
    fn record_uncommitted(
        &self,
        tables: &mut OriginTables,
        out: &mut Effects,
        uncommitted: Uncommitted<'_>,
    ) -> Result<Outcome> {
        let Uncommitted { id, stream, slot, outcome, submitter_waits } = uncommitted;
        let delta = slot.and_then(Slot::delta);
        if let Some(write) = delta.and_then(Delta::producer) {
            let producer_is_not_told = !submitter_waits;
            KnownProducer::load(tables, stream, *write)?.correct(
                tables,
                outcome,
                producer_is_not_told,
            )?;
        }
        if submitter_waits {
            return Ok(outcome.clone());
        }
        let reason = if let Outcome::Rejected(reason) = outcome {
            reason.clone()
        } else if let Some(reason) = delta.and_then(|delta| untaken_reason(delta, outcome)) {
            tables.set_ignored_create(id, &reason);
            reason
        } else {
            return Ok(outcome.clone());
        };
        let cause = DeadCause::Rejected(reason.clone());
        let accepted_at = (self.accepted_at)(id.number);
        // A delta that an operator dropped needs no dead letter. Its slot here says whether it was
        // dropped, and the host's claim of that counts only if the slot cannot be read.
        if let Some(delta) = delta {
            tables.dead().add_dead_letter(id, stream.clone(), delta, cause, accepted_at)?;
        } else if slot.is_none() && reason != Rejection::Dropped {
            tables.dead().add_damaged_letter(
                id,
                stream.clone(),
                *self.payload,
                cause,
                accepted_at,
            )?;
        } else {
            return Ok(outcome.clone());
        }
        let event = Event::DeadLetter { id, stream: stream.clone(), reason: reason.clone() };
        out.after_sync(tables, Effect::Report(event));
        Ok(Outcome::Rejected(reason))
    }
}

/// The entry of `batch` for the delta with this number.
fn slot_of(batch: &Batch, number: u64) -> Option<&Slot> {
    let runs = batch.runs();
    let run = runs[..runs.partition_point(|run| run.first <= number)].last()?;
    run.slots.get((number - run.first) as usize)
}

/// Why a delta's records are in no history although it was not rejected, if that is so.
///
/// A host calls a create a duplicate if the stream exists with the same settings, and does not take
/// the records that came with it.
pub(crate) fn untaken_reason(delta: &Delta, outcome: &Outcome) -> Option<Rejection> {
    let Change::Create { content_type, close, expiry, apply } = delta.change() else { return None };
    let Outcome::Duplicate(tail) = outcome else { return None };
    if delta.records().count() == 0 {
        return None;
    }
    Some(Rejection::Exists(Life {
        incarnation: tail.incarnation,
        content_type: content_type.clone(),
        closed: *close,
        expiry: *expiry,
        apply: apply.clone(),
    }))
}

/// The condition that ties a change to the incarnation of `stream` that the local copy shows.
///
/// There is none for a change that may create the stream, for a broken copy, or while a create or
/// delete from this server may have replaced that incarnation. The stored note of such a create or
/// delete is removed here once the copy shows it.
pub(crate) fn incarnation_pin(
    tables: &mut OriginTables,
    stream: &StreamRef,
    change: &Change,
) -> Result<Option<Condition>> {
    if change.creates().is_some() || tables.is_broken(stream)? {
        return Ok(None);
    }
    let state = tables.stream_state(stream)?;
    match tables.incarnation_unknown(stream)? {
        Some(IncarnationUnknown::UntilCopied(index)) if index <= state.mark.place.index => {
            tables.set_incarnation_unknown(stream, None)
        }
        Some(_) => return Ok(None),
        None => {}
    }
    Ok(state.life.map(|life| Condition::Incarnation(life.incarnation)))
}
