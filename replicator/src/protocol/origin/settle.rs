//! What an origin does with outcomes: it tells who waits, and keeps what was rejected.

use tidepost_queues::{DeadCause, Extent, Result, StoreError, Unpinned};
use tidepost_wire::{
    Batch, Change, Condition, DeltaId, Outcome, Outcomes, Rejection, SealedOutcomes, ServerName, StreamName, StreamRef,
    Timestamp,
};

use super::Waiters;
use crate::Event;
use crate::protocol::context::Context;
use crate::protocol::effect::Effect;

/// The outcomes of one batch that was accepted here.
pub(crate) struct Settlement<'a> {
    pub(crate) host: &'a ServerName,
    pub(crate) last: DeltaId,
    /// By lane number.
    pub(crate) accepted_at: &'a dyn Fn(u64) -> Timestamp,
    pub(crate) payload: &'a Extent,
    pub(crate) outcomes: &'a Outcomes,
    pub(crate) sealed: SealedOutcomes,
}

impl Settlement<'_> {
    /// Writes the receipts and the dead letters in one transaction, after which the waiters hear.
    /// A write to a stream that `is_copied` here waits on until the copy shows it.
    pub(crate) fn record(
        self,
        cx: &mut Context,
        waiters: &mut Waiters,
        is_copied: impl Fn(&StreamName) -> bool,
    ) -> Result<()> {
        cx.store.settle_batch(self.host, self.last, Some(self.sealed.clone()))?;
        cx.store.observe_lamport(self.outcomes.lamport);
        let (mut number, mut unheard) = (self.outcomes.first, Vec::new());
        for run in &self.outcomes.runs {
            let (stream, numbers) = (run.stream.at(self.host), number..number + run.outcomes.len() as u64);
            number = numbers.end;
            let mut awaited = None;
            if self.host != cx.name() {
                if let Some(Unpinned::UntilSettled(id)) = cx.store.unpinned(&stream)?
                    && id.lane == self.last.lane
                    && numbers.contains(&id.number)
                {
                    cx.store.set_unpinned(&stream, Some(Unpinned::UntilCopied(run.index)));
                }
                if is_copied(&run.stream) && !cx.store.paused() && !cx.store.is_broken(&stream)? {
                    awaited = (cx.store.stream_state(&stream)?.mark.place.index < run.index).then_some(run.index);
                }
            }
            for (id, outcome) in numbers.map(|number| self.last.lane.delta(number)).zip(&run.outcomes) {
                match outcome {
                    Outcome::Rejected(reason) if !waiters.settle(cx, id, outcome, None) => {
                        unheard.push((id, &run.stream, reason))
                    }
                    Outcome::Rejected(_) => {}
                    Outcome::Committed(_) | Outcome::Duplicate(_) | Outcome::Resent { .. } => {
                        waiters.settle(cx, id, outcome, awaited);
                    }
                }
            }
        }
        self.keep_as_dead_letters(cx, &unheard)?;
        cx.report(Event::Settled {
            host: self.host.clone(),
            delay: cx.now.wall.since((self.accepted_at)(self.outcomes.first)),
        });
        Ok(())
    }

    fn keep_as_dead_letters(&self, cx: &mut Context, rejected: &[(DeltaId, &StreamName, &Rejection)]) -> Result<()> {
        if rejected.is_empty() {
            return Ok(());
        }
        let batch = match cx.store.read_batch(self.payload) {
            Err(StoreError::Damaged(_)) => None,
            batch => Some(batch?),
        };
        let mut slots = batch.iter().flat_map(Batch::runs).flat_map(|run| (run.first..).zip(&run.slots));
        for &(id, stream, reason) in rejected {
            let (stream, cause) = (stream.at(self.host), DeadCause::Rejected(reason.clone()));
            let time = (self.accepted_at)(id.number);
            // Our own slot says whether it was dropped. The host's word does only if that cannot be read.
            match slots.find(|(number, _)| *number == id.number).map(|(_, slot)| slot.delta()) {
                Some(Some(delta)) => cx.store.add_dead_letter(id, stream.clone(), delta, cause, time)?,
                None if *reason != Rejection::Dropped => {
                    cx.store.add_damaged_letter(id, stream.clone(), *self.payload, cause, time)?;
                }
                _ => continue,
            }
            cx.after_sync(Effect::Report(Event::DeadLetter { id, stream, reason: reason.clone() }));
        }
        Ok(())
    }
}

/// The condition that ties a change to the incarnation of `stream` that is copied here. There is
/// none if this server's own create or delete may have replaced that one.
pub(crate) fn pin(cx: &mut Context, stream: &StreamRef, change: &Change) -> Result<Option<Condition>> {
    if change.creates().is_some() || cx.store.is_broken(stream)? {
        return Ok(None);
    }
    let state = cx.store.stream_state(stream)?;
    match cx.store.unpinned(stream)? {
        Some(Unpinned::UntilCopied(index)) if index <= state.mark.place.index => cx.store.set_unpinned(stream, None),
        Some(_) => return Ok(None),
        None => {}
    }
    Ok(state.life.map(|life| Condition::Incarnation(life.incarnation)))
}
