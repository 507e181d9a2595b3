//! What an origin does with outcomes: it tells who waits, and keeps what was rejected.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;

use tidepost_queues::{DeadCause, Extent, OriginTables, Result, SteadyTime, Store, StoreError, Unpinned};
use tidepost_wire::{
    Batch, Change, Condition, Delta, DeltaId, Hash, Life, Outcome, Outcomes, Rejection, SealedOutcomes, ServerName,
    Slot, StreamName, StreamRef,
};

use super::producers::KnownProducer;
use super::waiters::{Visibility, Waiters};
use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

/// The outcomes of one batch that was accepted here.
pub(crate) struct Settlement<'a> {
    pub(crate) host: &'a ServerName,
    pub(crate) last: DeltaId,
    /// By lane number.
    pub(crate) accepted_at: &'a dyn Fn(u64) -> SteadyTime,
    pub(crate) payload: &'a Extent,
    pub(crate) outcomes: &'a Outcomes,
    pub(crate) sealed: SealedOutcomes,
    /// At the host: the history hash after each run that the batch has committed, by stream and by the index after it.
    pub(crate) hashes: BTreeMap<(&'a StreamName, u64), Hash>,
}

impl Settlement<'_> {
    /// Writes the receipts and the dead letters in one transaction, after which the waiters hear.
    /// A write to a stream that `is_copied` here waits on until the copy shows it.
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
        let mut slots = batch.iter().flat_map(Batch::runs).flat_map(|run| (run.first..).zip(&run.slots));
        let mut first = self.outcomes.first;
        for run in &self.outcomes.runs {
            let (stream, numbers) = (run.stream.at(self.host), first..first + run.outcomes.len() as u64);
            first = numbers.end;
            self.unpin(tables, env, &stream, &numbers, run.index)?;
            let shown = self.shown(tables, env, &stream, run.index, is_copied(&run.stream))?;
            for (number, outcome) in numbers.zip(&run.outcomes) {
                let id = self.last.lane.delta(number);
                let doubted = waiters.end_doubt(id);
                if let Outcome::Committed(_) = outcome {
                    if let Some(write) = doubted {
                        KnownProducer::load(tables, &stream, write)?.accept(tables);
                    }
                    waiters.settle(tables, out, id, outcome, shown);
                    continue;
                }
                let slot = slots.find(|(of_slot, _)| *of_slot == number).map(|(_, slot)| slot);
                let outcome = self.not_committed(tables, out, id, &stream, slot, outcome, waiters.maker_waits(id))?;
                // Whoever is told of the stream's end reads on from there, so the copy here must have come that far.
                let names_no_end = matches!(&outcome, Outcome::Rejected(why) if why.tail().is_none());
                waiters.settle(tables, out, id, &outcome, if names_no_end { Visibility::Now(None) } else { shown });
            }
        }
        out.report(Event::Settled {
            host: self.host.clone(),
            delay: env.steady().since((self.accepted_at)(self.outcomes.first)),
        });
        Ok(())
    }

    /// The batch itself, if one of its deltas has not committed and it can be read.
    fn batch_if_needed(&self, store: &Store) -> Result<Option<Batch>> {
        if self.outcomes.iter().all(|(.., outcome)| matches!(outcome, Outcome::Committed(_))) {
            return Ok(None);
        }
        match store.read_batch(self.payload) {
            Err(StoreError::Damaged(_)) => Ok(None),
            batch => batch.map(Some),
        }
    }

    /// If this server's last create or delete of the stream is among these lane numbers, notes when the copy will show it.
    fn unpin(
        &self,
        tables: &mut OriginTables,
        env: &Env,
        stream: &StreamRef,
        numbers: &Range<u64>,
        index: u64,
    ) -> Result<()> {
        if self.host != env.name()
            && let Some(Unpinned::UntilSettled(id)) = tables.unpinned(stream)?
            && id.lane == self.last.lane
            && numbers.contains(&id.number)
        {
            tables.set_unpinned(stream, Some(Unpinned::UntilCopied(index)));
        }
        Ok(())
    }

    /// When the history here shows a run of `stream` that ends at `index`.
    fn shown(&self, store: &Store, env: &Env, stream: &StreamRef, index: u64, is_copied: bool) -> Result<Visibility> {
        if self.host == env.name() {
            return Ok(Visibility::Now(self.hashes.get(&(&stream.name, index)).copied()));
        }
        if !is_copied || store.paused() || store.is_broken(stream)? {
            return Ok(Visibility::Now(None));
        }
        let end = store.stream_state(stream)?.mark;
        Ok(match end.place.index.cmp(&index) {
            Ordering::Less => Visibility::AtIndex(index),
            Ordering::Equal => Visibility::Now(Some(end.hash)),
            Ordering::Greater => Visibility::Now(None),
        })
    }

    /// Keeps the records of a delta that has not committed, unless its writer `is_told` of that. Gives the outcome
    /// for those who wait. There is no slot if the batch is damaged.
    fn not_committed(
        &self,
        tables: &mut OriginTables,
        out: &mut Effects,
        id: DeltaId,
        stream: &StreamRef,
        slot: Option<&Slot>,
        outcome: &Outcome,
        is_told: bool,
    ) -> Result<Outcome> {
        let delta = slot.and_then(Slot::delta);
        if let Some(write) = delta.and_then(Delta::producer) {
            KnownProducer::load(tables, stream, *write)?.correct(tables, outcome, !is_told)?;
        }
        if is_told {
            return Ok(outcome.clone());
        }
        let reason = match (outcome, delta.and_then(|delta| untaken(delta, outcome))) {
            (Outcome::Rejected(reason), _) => reason.clone(),
            (_, Some(reason)) => {
                tables.set_untaken(id, &reason);
                reason
            }
            (_, None) => return Ok(outcome.clone()),
        };
        let (cause, time) = (DeadCause::Rejected(reason.clone()), (self.accepted_at)(id.number));
        // Our own slot says whether it was dropped. The host's word does only if that cannot be read.
        match (slot, delta) {
            (_, Some(delta)) => tables.dead().add_dead_letter(id, stream.clone(), delta, cause, time)?,
            (None, _) if reason != Rejection::Dropped => {
                tables.dead().add_damaged_letter(id, stream.clone(), *self.payload, cause, time)?;
            }
            _ => return Ok(outcome.clone()),
        }
        out.after_sync(
            tables,
            Effect::Report(Event::DeadLetter { id, stream: stream.clone(), reason: reason.clone() }),
        );
        Ok(Outcome::Rejected(reason))
    }
}

/// Why a delta's records are in no history although its outcome is no rejection. A host calls the create of a stream
/// that exists alike a duplicate, and does not take its records.
pub(crate) fn untaken(delta: &Delta, outcome: &Outcome) -> Option<Rejection> {
    let (Change::Create { content_type, close, expiry, apply }, Outcome::Duplicate(tail)) = (delta.change(), outcome)
    else {
        return None;
    };
    let (content_type, apply) = (content_type.clone(), apply.clone());
    let life = Life { incarnation: tail.incarnation, content_type, closed: *close, expiry: *expiry, apply };
    (delta.records().count() > 0).then_some(Rejection::Exists(life))
}

/// The condition that ties a change to the incarnation of `stream` that is copied here. There is
/// none if this server's own create or delete may have replaced that one.
pub(crate) fn incarnation_pin(
    tables: &mut OriginTables,
    stream: &StreamRef,
    change: &Change,
) -> Result<Option<Condition>> {
    if change.creates().is_some() || tables.is_broken(stream)? {
        return Ok(None);
    }
    let state = tables.stream_state(stream)?;
    match tables.unpinned(stream)? {
        Some(Unpinned::UntilCopied(index)) if index <= state.mark.place.index => tables.set_unpinned(stream, None),
        Some(_) => return Ok(None),
        None => {}
    }
    Ok(state.life.map(|life| Condition::Incarnation(life.incarnation)))
}
