//! Applying a delta that may have been applied before, in what the host has lost. What came back as history is not
//! committed again, what did not commit then does not now, and what had committed and is gone commits again.

use tidepost_queues::{HostEntry, HostTables, Owner, RecoveredRun, RecoveredStream, Result, Store, StoredRun};
use tidepost_wire::{
    Change, Delta, DeltaId, Outcome, Placement, Records, Rejection, Run, RunOutcomes, Slot, Statement, StreamRef,
    StreamState, Tail, encode,
};

use crate::server::core::origin::{lane_id, untaken_reason};

/// What is known of one run's past.
pub(super) struct ReplayFilter<'a> {
    stream: &'a StreamRef,
    recovered: RecoveredStream,
    /// The outcomes that its origin had kept, and the lane number of the first.
    known: Option<(&'a RunOutcomes, u64)>,
    /// Whether history that came back is later than its entry, or it may have been in a stretch that did not come back.
    is_passed: bool,
    stamp: u64,
    /// The index after the last run in which one of its deltas came back.
    pub(super) came_back_at: Option<u64>,
    run: Option<RecoveredRun>,
}

pub(super) enum PriorOutcome {
    /// It has had no outcome that anyone knows of.
    None,
    /// This is its outcome, and it changes nothing.
    Settled(Outcome),
    /// It had committed, and is not in the history.
    Lost,
    /// It had committed with this outcome, is not in the history, and has no place there: its versions are now a gap,
    /// or later deltas came back without it.
    Stranded(Outcome),
    /// It is not in the history, and later deltas are.
    Overtaken,
}

impl PriorOutcome {
    /// The outcome of the delta if it must not commit, given the one that `judge` has for a delta with no past.
    pub(super) fn objection(
        &self,
        is_broken: bool,
        judge: impl FnOnce() -> Result<Option<Outcome>>,
    ) -> Result<Option<Outcome>> {
        Ok(match self {
            Self::Settled(outcome) | Self::Stranded(outcome) => Some(outcome.clone()),
            _ if is_broken => Some(Outcome::Rejected(Rejection::Broken)),
            Self::None => judge()?,
            Self::Lost => judge()?.filter(|outcome| !is_excused(outcome)),
            // It may have committed, so no rejection that says otherwise will do.
            Self::Overtaken => judge()?.filter(Outcome::is_duplicate).or(Some(Outcome::Rejected(Rejection::Overtaken))),
        })
    }

    /// Why the delta must become a dead letter here: its origin has been told that it committed, and hears no more.
    /// The delta is absent if it is damaged.
    pub(super) fn unheard(&self, delta: Option<&Delta>, objection: Option<&Outcome>) -> Option<Rejection> {
        match (self, objection) {
            (Self::Lost, Some(Outcome::Rejected(reason))) => Some(reason.clone()),
            (Self::Lost, Some(outcome)) => untaken_reason(delta?, outcome),
            (Self::Stranded(_), _) => Some(Rejection::Overtaken),
            _ => None,
        }
    }
}

impl<'a> ReplayFilter<'a> {
    /// The run is of the entry with this number, and its origin had seen the stamp `seen` when it sealed it.
    pub(super) fn new(
        store: &Store,
        stream: &'a StreamRef,
        (number, entry, seen): (u64, &HostEntry, u64),
        known: Option<(&'a RunOutcomes, u64)>,
    ) -> Result<Self> {
        let recovered = if store.has_recovered() { store.recovered(stream)? } else { RecoveredStream::default() };
        let is_passed = match store.is_old_entry(number) {
            true if !entry.came_in_recovery => entry.lamport <= recovered.lamport,
            // Any stamp that it had was above that.
            is_old => seen < recovered.resumed_at && (is_old || store.is_in_doubt(&entry.origin, entry.last)?),
        };
        Ok(Self { stream, recovered, known, is_passed, stamp: entry.lamport, came_back_at: None, run: None })
    }

    /// To be asked for each delta in turn.
    pub(super) fn of(&mut self, tables: &mut HostTables, id: DeltaId) -> Result<PriorOutcome> {
        let last = |run: &RecoveredRun| run.first + run.tails.len() as u64 - 1;
        if self.recovered.index > 0 && self.run.as_ref().is_none_or(|run| last(run) < id.number) {
            self.run = tables.recovered_run(self.stream, id)?;
            if let Some(run) = self.run.as_ref().filter(|run| run.first <= id.number) {
                self.spend(tables, id.lane.delta(last(run)), id);
            }
        }
        let tail = self.run.as_ref().and_then(|run| *run.tails.get(id.number.checked_sub(run.first)? as usize)?);
        self.came_back_at = tail.and(self.run.as_ref()).map(|run| run.index).or(self.came_back_at);
        let known =
            self.known.and_then(|(run, first)| Some((run.outcomes.get((id.number - first) as usize)?, run.index)));
        Ok(match (tail, known) {
            (Some(tail), _) => PriorOutcome::Settled(Outcome::Committed(tail)),
            (None, Some((outcome @ Outcome::Committed(tail), index))) => {
                let is_forked = index <= self.recovered.forked && self.stamp < self.recovered.resumed_at;
                let is_passed = index <= self.recovered.skipped || is_forked;
                match is_passed || tables.has_ended(self.stream, tail.incarnation)? {
                    // An earlier recovery made it a dead letter, and that is lost too.
                    false if self.run.is_some() => PriorOutcome::Stranded(outcome.clone()),
                    false => PriorOutcome::Lost,
                    true if self.is_in_a_gap(tables, tail)? => PriorOutcome::Stranded(outcome.clone()),
                    true => PriorOutcome::Settled(outcome.clone()),
                }
            }
            (None, Some((outcome, _))) => PriorOutcome::Settled(outcome.clone()),
            (None, None) if self.run.is_some() || self.is_passed => PriorOutcome::Overtaken,
            (None, None) => PriorOutcome::None,
        })
    }

    fn is_in_a_gap(&self, store: &Store, tail: &Tail) -> Result<bool> {
        let is_present = store.stream_state(self.stream)?.life.is_some_and(|life| life.incarnation == tail.incarnation);
        let holds = |(after, through, is_gap)| is_gap && after < tail.version && tail.version <= through;
        Ok(is_present && store.missing(self.stream)?.versions().any(holds))
    }

    /// A run that came back is needed no more once all of it has been judged. Only a batch that has its outcomes is
    /// sure to hold the whole of one: an origin that was restored may send it in parts.
    fn spend(&self, tables: &mut HostTables, last: DeltaId, id: DeltaId) {
        if self.known.is_some() || last == id {
            tables.recovery().clear_recovered_run(self.stream, last);
        }
    }
}

/// Whether a delta that had committed fails only because the deltas round it are lost.
fn is_excused(outcome: &Outcome) -> bool {
    matches!(
        outcome,
        Outcome::Rejected(
            Rejection::NotAtTail(_)
                | Rejection::SequenceNotLater
                | Rejection::ProducerGap { .. }
                | Rejection::EpochNotFromZero
                | Rejection::StaleEpoch { .. }
        )
    )
}

/// A stream that was made after the backup, by a delta that nobody kept, is made again for a run that had committed.
/// Gives the create, with the state after it and what its notice is to say.
pub(super) fn create_again(
    tables: &mut HostTables,
    entry: &HostEntry,
    stream: &StreamRef,
    run: &Run,
    known: &RunOutcomes,
) -> Result<Option<(StoredRun, StreamState, Statement)>> {
    let committed = run.slots.iter().zip(&known.outcomes).find(|(_, outcome)| matches!(outcome, Outcome::Committed(_)));
    let Some(Change::Append { content_type, create: false, .. }) =
        committed.and_then(|(slot, _)| slot.delta()).map(Delta::change)
    else {
        return Ok(None);
    };
    let before = tables.stream_state(stream)?;
    if before.mark.place.index > 0 || tables.is_broken(stream)? {
        return Ok(None);
    }
    let create = Change::Create { content_type: content_type.clone(), close: false, expiry: None, apply: None };
    let slots = vec![Slot::Delta(Delta::new(create, Vec::new(), Records::none()).into())];
    let run = Run { stream: stream.name.clone(), first: 1, slots };
    let placement = Placement {
        origin: stream.host.clone(),
        lane: lane_id(&encode(&(stream, entry.last))),
        time: entry.time,
        lamport: entry.lamport.saturating_sub(1),
        before: before.mark,
        authorship: None,
    };
    let (state, payload) = (placement.state_after(before, &run), tables.put_payload(Owner::History, &run.to_bytes())?);
    tables.history().set_stream_state(stream.clone(), state.clone(), payload.length())?;
    let (notice, stream) = (Statement::notice(&placement, &run, &state), stream.clone());
    let stored = StoredRun { stream, placement, after: state.mark, payload, withheld: Vec::new(), at_hand: None };
    Ok(Some((stored, state, notice)))
}
