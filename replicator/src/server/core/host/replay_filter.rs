//! Keeps a write (a *delta*) from committing twice, or out of order, after its stream's *host*, the
//! server that orders it, has lost data.
//!
//! A recovery takes history back from followers, and takes batches of deltas back from their
//! *origins*, the servers that first accepted them, with the outcomes that this host once signed.
//! Those batches, and any entries that survived in the host's inbound queue (the *FIFO*), are then
//! applied again. The apply step asks a [`ReplayFilter`] about each delta:
//!
//! - A delta that was recovered as history does not commit again.
//! - A delta that did not commit the first time does not commit now.
//! - A delta that had committed and is gone commits again, if no later delta has taken its place.
//!
//! On a server that has never lost data, every answer is [`PriorOutcome::None`]. This file removes
//! the records of recovered history as it uses them, and [`create_again`] writes a stream whose
//! create was lost.

use tidepost_queues::{
    DeadCause, HistoryEntry, HostEntry, HostTables, PayloadOwner, RecoveredRun, RecoveredStream,
    Result, Store, StoreError, StoredRun,
};
use tidepost_wire::{
    Change, Delta, DeltaId, IdempotencyKey, Outcome, Place, Placement, Records, Rejection, Run,
    RunOutcomes, Slot, Statement, StreamRef, Tail, encode,
};

use super::entry::{DequeuedEntry, UnsignedRun};
use crate::server::core::origin::{lane_id, untaken_reason};

/// What became of a delta before the host lost data.
#[derive(Debug, PartialEq)]
pub(super) enum PriorOutcome {
    /// The delta has had no outcome that anyone knows of, so it is applied as a new one.
    None,
    /// The delta keeps this outcome, and changes nothing now.
    Settled(Outcome),
    /// The delta had committed and is missing from the history, so it is to commit again.
    Lost,
    /// The delta had committed with this outcome and is missing from the history, but has no place
    /// there any more: its versions are now a gap, or later deltas were recovered without it.
    Stranded(Outcome),
    /// The delta has no known outcome, and later history exists. To commit it now could reorder or
    /// repeat it.
    Overtaken,
}

impl PriorOutcome {
    /// Returns the outcome of the delta if it must not commit, or `None` if it may. `check_as_new`
    /// gives that same answer for a delta that has no past. `is_broken` says that the stream has
    /// conflicting histories, and so takes nothing new. `delta` is `None` if it is damaged.
    pub(super) fn resolve(
        &self,
        delta: Option<&Delta>,
        is_broken: bool,
        check_as_new: impl FnOnce() -> Result<Option<Outcome>>,
    ) -> Result<Option<Outcome>> {
        Ok(match self {
            Self::Settled(outcome) | Self::Stranded(outcome) => Some(outcome.clone()),
            _ if is_broken => Some(Outcome::Rejected(Rejection::Broken)),
            Self::None => check_as_new()?,
            Self::Lost => check_as_new()?.filter(|outcome| !is_waived(outcome)),
            // The delta may have committed, so it gets no outcome that says it cannot have.
            Self::Overtaken => match check_as_new()? {
                Some(outcome) if outcome.is_duplicate() && !delta.is_some_and(sets_state) => {
                    Some(outcome)
                }
                _ => Some(Outcome::Rejected(Rejection::Overtaken)),
            },
        })
    }

    /// The cause of a dead letter that is made for `reason`.
    pub(super) fn dead_cause(&self, reason: &Rejection) -> DeadCause {
        match self {
            Self::Stranded(_) => DeadCause::Stranded,
            _ => DeadCause::Rejected(reason.clone()),
        }
    }

    /// The stream's end after the delta, if it had committed and does not commit again.
    pub(super) fn old_tail(&self) -> Option<Tail> {
        match self {
            Self::Settled(Outcome::Committed(tail)) | Self::Stranded(Outcome::Committed(tail)) => {
                Some(*tail)
            }
            _ => None,
        }
    }

    /// Why the delta must be kept for an operator as a dead letter at the host, if it must. That is
    /// so when its origin was told that it committed, and its records are now in no history.
    ///
    /// `delta` is `None` if it is damaged, and `outcome` is `None` if it commits now.
    pub(super) fn dead_letter_reason(
        &self,
        delta: Option<&Delta>,
        outcome: Option<&Outcome>,
    ) -> Option<Rejection> {
        match (self, outcome) {
            // The stream is gone, as the delete had left it.
            (Self::Lost, Some(Outcome::Rejected(Rejection::NoStream)))
                if delta.is_some_and(|delta| *delta.change() == Change::Delete) =>
            {
                None
            }
            (Self::Lost, Some(Outcome::Rejected(reason))) => Some(reason.clone()),
            (Self::Lost, Some(outcome)) => untaken_reason(delta?, outcome),
            (Self::Stranded(_), _) => Some(Rejection::Overtaken),
            _ => None,
        }
    }
}

/// Whether the delta is a create or a close. Such a delta is a duplicate whenever the stream is in
/// the state that it asks for, and its origin takes that to mean that it changed nothing.
fn sets_state(delta: &Delta) -> bool {
    matches!(delta.change(), Change::Create { .. } | Change::Close)
}

/// Whether a rejection is waived for a delta that had committed. These conditions held the first
/// time, and can fail now only because other deltas around it are lost.
fn is_waived(outcome: &Outcome) -> bool {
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

/// The outcomes that this host once signed for one run, which its origin had kept.
#[derive(Clone, Copy)]
pub(super) struct KnownOutcomes<'a> {
    pub(super) run: &'a RunOutcomes,
    /// The number of the delta that the first outcome is for.
    pub(super) first: u64,
}

impl KnownOutcomes<'_> {
    /// The outcome of the delta with this number.
    pub(super) fn of(&self, number: u64) -> Option<&Outcome> {
        self.run.outcomes.get((number - self.first) as usize)
    }
}

/// Whether a recovery has brought back history of `stream` that arrived after `entry` did. That is
/// for an entry which waited through an earlier recovery, and whose stamp of then is unknown.
fn has_later_history(store: &Store, stream: &StreamRef, entry: &HostEntry) -> Result<bool> {
    let head = store.stream_state(stream)?.mark.place;
    let Some(index) = head.index.checked_sub(1) else { return Ok(false) };
    let newest = match store.run_after(stream, Place { index, ..head }) {
        Err(StoreError::Damaged(_)) => None,
        newest => newest?,
    };
    Ok(newest.is_some_and(|HistoryEntry { run, .. }| {
        run.placement.lamport <= store.stamp_base() && run.placement.time > entry.time
    }))
}

/// Finds the [`PriorOutcome`] of each delta in one run (consecutive deltas for one stream).
pub(super) struct ReplayFilter<'a> {
    stream: &'a StreamRef,
    /// How much of the stream was recovered as history. It is all zero if none was.
    recovered: RecoveredStream,
    known: Option<KnownOutcomes<'a>>,
    /// Whether recovered history is later than the entry, or the entry may have been applied in a
    /// range of history that was not recovered.
    may_be_overtaken: bool,
    /// The Lamport stamp of the entry.
    stamp: u64,
    /// The number of the entry's first delta, if its outcomes are known.
    first: u64,
    /// The first recovered run of this stream and lane (the numbered deltas from one start of the
    /// origin) that does not end before the last delta asked about. If it does not hold that delta,
    /// a later one of the lane is in the history.
    recovered_run: Option<RecoveredRun>,
    /// The stream's index after the last recovered run in which one of the deltas had committed.
    recovered_index: Option<u64>,
}

impl<'a> ReplayFilter<'a> {
    /// A filter for the run of `stream` in `dequeued`. `origin_stamp` is the highest Lamport stamp
    /// that the origin had seen when it signed the batch.
    pub(super) fn new(
        store: &Store,
        stream: &'a StreamRef,
        dequeued: &DequeuedEntry,
        origin_stamp: u64,
        known: Option<KnownOutcomes<'a>>,
    ) -> Result<Self> {
        let entry = &dequeued.entry;
        let recovered = if store.has_recovered() {
            store.recovered(stream)?
        } else {
            RecoveredStream::default()
        };
        let predates_loss = dequeued.predates_loss(store);
        let may_be_overtaken = if predates_loss && !entry.came_in_recovery {
            // The entry still has the stamp with which it would have been applied.
            entry.lamport <= recovered.lamport
        } else {
            // If the batch was applied before the loss, all that is known of its stamp then is that
            // it was above `origin_stamp`. Unrecovered history has stamps below `resumed_at`.
            origin_stamp < recovered.resumed_at
                && (predates_loss || store.is_in_doubt(&entry.origin, entry.last)?)
        };
        let may_be_overtaken = may_be_overtaken
            || (predates_loss
                && entry.came_in_recovery
                && has_later_history(store, stream, entry)?);
        // An origin's order holds across its starts, each of which has a lane of its own.
        let may_be_overtaken = may_be_overtaken
            || (recovered.index > 0
                && store.is_in_doubt(&entry.origin, entry.last)?
                && store.has_run_of_later_lane(stream, &entry.origin, entry.last.lane)?);
        Ok(Self {
            stream,
            recovered,
            known,
            may_be_overtaken,
            stamp: entry.lamport,
            first: dequeued.known_outcomes().map_or(0, |outcomes| outcomes.first),
            recovered_run: None,
            recovered_index: None,
        })
    }

    /// The stream's index after the last recovered run that holds one of the deltas asked about.
    pub(super) fn recovered_index(&self) -> Option<u64> {
        self.recovered_index
    }

    /// What became of a delta before the loss. It must be asked once for each delta of the run, in
    /// order, because it removes the stored record of a recovered run when that has been used.
    pub(super) fn prior_outcome(
        &mut self,
        tables: &mut HostTables,
        id: DeltaId,
    ) -> Result<PriorOutcome> {
        let prior = self.prior_by_place(tables, id)?;
        let is_missing = matches!(prior, PriorOutcome::Lost | PriorOutcome::Stranded(_));
        if is_missing
            && let Some(outcome) = self.known.as_ref().and_then(|known| known.of(id.number))
            && self.was_requeued(tables, id)?
        {
            return Ok(PriorOutcome::Settled(outcome.clone()));
        }
        Ok(prior)
    }

    /// Whether an earlier recovery made the delta a dead letter, whose records an operator has
    /// since got into the history.
    fn was_requeued(&self, store: &Store, id: DeltaId) -> Result<bool> {
        let Some(life) = store.stream_state(self.stream)?.life else { return Ok(false) };
        store.is_key_used(self.stream, life.incarnation, &IdempotencyKey::for_dead_letter(id))
    }

    /// What the delta's place says of it: in the recovered history, before it or after it.
    fn prior_by_place(&mut self, tables: &mut HostTables, id: DeltaId) -> Result<PriorOutcome> {
        self.load_recovered_run(tables, id)?;
        if let Some(run) = &self.recovered_run
            && let Some(slot) = id.number.checked_sub(run.first)
            && let Some(&Some(tail)) = run.tails.get(slot as usize)
        {
            self.recovered_index = Some(run.index);
            // The peer that gave the run back may have erased this delta's records.
            let is_in_a_gap = self.known.is_some() && self.is_in_a_gap(tables, tail)?;
            let committed = Outcome::Committed(tail);
            return Ok(if is_in_a_gap {
                PriorOutcome::Stranded(committed)
            } else {
                PriorOutcome::Settled(committed)
            });
        }
        if let Some(known) = self.known
            && let Some(outcome) = known.of(id.number)
        {
            return match outcome {
                Outcome::Committed(tail) => {
                    self.prior_of_missing_commit(tables, id, *tail, known.run.index)
                }
                _ => Ok(PriorOutcome::Settled(outcome.clone())),
            };
        }
        let is_overtaken = self.recovered_run.is_some() || self.may_be_overtaken;
        Ok(if is_overtaken { PriorOutcome::Overtaken } else { PriorOutcome::None })
    }

    /// Moves `recovered_run` on, if it ends before `id`.
    fn load_recovered_run(&mut self, tables: &mut HostTables, id: DeltaId) -> Result<()> {
        let last_number = |run: &RecoveredRun| run.first + run.tails.len() as u64 - 1;
        if self.recovered.index == 0
            || self.recovered_run.as_ref().is_some_and(|run| last_number(run) >= id.number)
        {
            return Ok(());
        }
        self.recovered_run = tables.recovered_run(self.stream, id)?;
        if let Some(run) = self.recovered_run.as_ref().filter(|run| run.first <= id.number) {
            // The stored record may go once all of the run has its outcomes. Only a batch that was
            // given back with its outcomes is sure to hold the whole run: an origin that was
            // restored may send it in parts.
            let last = id.lane.delta(last_number(run));
            if self.known.is_some() || last == id {
                tables.recovery().clear_recovered_run(self.stream, last);
            }
        }
        Ok(())
    }

    /// Decides for a delta that had committed at `tail`, in a run that ended at `index`, and that
    /// is in no recovered run.
    fn prior_of_missing_commit(
        &self,
        store: &Store,
        id: DeltaId,
        tail: Tail,
        index: u64,
    ) -> Result<PriorOutcome> {
        let committed = Outcome::Committed(tail);
        let is_on_other_branch =
            index <= self.recovered.forked && self.stamp < self.recovered.resumed_at;
        let is_skipped = index <= self.recovered.skipped;
        let is_deleted = store.has_ended(self.stream, tail.incarnation)?;
        Ok(if is_skipped || is_on_other_branch || is_deleted {
            // Records that were trimmed or deleted are not missed, but those in a gap are.
            let may_be_displaced = is_skipped && !is_on_other_branch && !is_deleted;
            if self.is_in_a_gap(store, tail)?
                || (may_be_displaced && self.is_displaced(store, tail, index)?)
            {
                PriorOutcome::Stranded(committed)
            } else {
                PriorOutcome::Settled(committed)
            }
        } else if self.recovered_run.is_some() {
            // A later delta of its lane is in the history, so an earlier recovery made this one a
            // dead letter, which has now been lost too.
            PriorOutcome::Stranded(committed)
        } else if self.recovered.forked == 0 && self.stamp < self.recovered.resumed_at {
            // Its stamp lies in the part that did not come back, and its index beyond. An earlier
            // recovery has shortened the history, and may have committed it again in that part.
            PriorOutcome::Stranded(committed)
        } else if self.recovered.forked == 0 && self.stamp_of(id) < self.recovered.lamport {
            // The history has gone on without it, so an earlier recovery did not commit it again.
            // To do so now would put it after later writes, and a delete would remove those.
            PriorOutcome::Stranded(committed)
        } else {
            PriorOutcome::Lost
        })
    }

    /// The Lamport stamp that a delta of the entry had before the loss.
    fn stamp_of(&self, id: DeltaId) -> u64 {
        self.stamp + (id.number - self.first)
    }

    /// Whether the part of the history that did not come back cannot have held a delta at `tail` in
    /// a run that ended at `index`. An earlier recovery has then moved the delta, or has made it a
    /// dead letter, and it is unknown which.
    fn is_displaced(&self, store: &Store, tail: Tail, index: u64) -> Result<bool> {
        let state = store.stream_state(self.stream)?;
        let Some(life) = state.life else { return Ok(false) };
        if life.incarnation == tail.incarnation {
            let missing = store.missing(self.stream)?;
            return Ok(missing.versions().all(|range| range.through < tail.version));
        }
        // An incarnation that was deleted had ended before the present one began.
        let mut outcomes = self.known.iter().flat_map(|known| &known.run.outcomes).rev();
        let run_end = outcomes.find_map(|outcome| match outcome {
            Outcome::Committed(end) => Some(end.incarnation),
            _ => None,
        });
        Ok(run_end == Some(tail.incarnation) && index >= state.mark.place.since)
    }

    /// Whether the stream, as it is now, has a gap at the version of `tail`.
    fn is_in_a_gap(&self, store: &Store, tail: Tail) -> Result<bool> {
        let life = store.stream_state(self.stream)?.life;
        if life.is_none_or(|life| life.incarnation != tail.incarnation) {
            return Ok(false);
        }
        Ok(store.missing(self.stream)?.gaps().any(|gap| gap.contains(&tail.version)))
    }
}

/// Creates a stream again if it has no history, and the first delta of `run` that had committed
/// is a plain append. The delta that first created the stream has then been lost, and no peer kept
/// it.
///
/// Returns the run of the new create, whose stream state is already in the open transaction.
pub(super) fn create_again(
    tables: &mut HostTables,
    entry: &HostEntry,
    stream: &StreamRef,
    run: &Run,
    known: &RunOutcomes,
) -> Result<Option<UnsignedRun>> {
    let committed = run
        .slots
        .iter()
        .zip(&known.outcomes)
        .find(|(_, outcome)| matches!(outcome, Outcome::Committed(_)));
    let first_change = committed.and_then(|(slot, _)| slot.delta()).map(Delta::change);
    let Some(Change::Append { content_type, create: false, .. }) = first_change else {
        return Ok(None);
    };
    let before = tables.stream_state(stream)?;
    if before.mark.place.index > 0 || tables.is_broken(stream)? {
        return Ok(None);
    }
    let create = Change::Create {
        content_type: content_type.clone(),
        close: false,
        expiry: None,
        apply: None,
    };
    let slots = vec![Slot::Delta(Delta::new(create, Vec::new(), Records::none()).into())];
    let run = Run { stream: stream.name.clone(), first: 1, slots };
    // All of this derives from the entry, so that a replay after a crash makes the same create.
    let placement = Placement {
        origin: stream.host.clone(),
        lane: lane_id(&encode(&(stream, entry.last))),
        time: entry.time,
        lamport: entry.lamport.saturating_sub(1),
        before: before.mark,
        authorship: None,
    };
    let state = placement.state_after(before, &run);
    let payload = tables.put_payload(PayloadOwner::History, &run.to_bytes())?;
    tables.history().set_stream_state(stream.clone(), state.clone(), payload.length())?;
    let notice = Statement::notice(&placement, &run, &state);
    let stored = StoredRun {
        stream: stream.clone(),
        placement,
        after: state.mark,
        payload,
        withheld: Vec::new(),
        loaded_payload: None,
    };
    Ok(Some(UnsignedRun { stored, state, notice }))
}

#[cfg(test)]
mod tests {
    use tidepost_queues::Loss;
    use tidepost_wire::{Incarnation, LaneId};

    use super::super::entry::EntrySource;
    use super::*;
    use crate::server::core::base::testing::Fixture;

    const LANE: LaneId = LaneId(7);

    fn stream() -> StreamRef {
        "a@north".parse().unwrap()
    }

    fn tail(version: u64) -> Tail {
        Tail { incarnation: Incarnation(9), version, closed: false }
    }

    fn committed(version: u64) -> Outcome {
        Outcome::Committed(tail(version))
    }

    fn rejected(rejection: Rejection) -> Option<Outcome> {
        Some(Outcome::Rejected(rejection))
    }

    /// Stores that the delta with this number was recovered as history, at that version and stamp.
    fn recover(server: &mut Fixture, number: u64) {
        let mut tables = server.store.recovery();
        let run = RecoveredRun { first: number, index: number, tails: vec![Some(tail(number))] };
        tables.set_recovered_run(&stream(), LANE.delta(number), &run).unwrap();
        let reach = |recovered: &mut RecoveredStream| {
            recovered.index = number;
            recovered.lamport = number;
        };
        tables.update_recovered(&stream(), reach).unwrap();
    }

    /// The prior outcomes of the deltas 1 to 3, in entry 0 of the FIFO with the stamp `lamport`.
    fn priors(
        server: &mut Fixture,
        lamport: u64,
        known: Option<Vec<Outcome>>,
    ) -> [PriorOutcome; 3] {
        let mut tables = server.store.host();
        let entry = HostEntry {
            origin: "south".parse().unwrap(),
            last: LANE.delta(3),
            deltas: 3,
            time: server.env.now.wall,
            arrived: server.env.steady(),
            lamport,
            came_in_recovery: false,
            refused: Vec::new(),
            stream_quota: 1,
            payload: tables.put_payload(PayloadOwner::History, &"unread".into()).unwrap(),
        };
        let dequeued = DequeuedEntry { entry, source: EntrySource::Fifo { number: 0 } };
        let stream = stream();
        let run =
            known.map(|outcomes| RunOutcomes { stream: stream.name.clone(), index: 3, outcomes });
        let known = run.as_ref().map(|run| KnownOutcomes { run, first: 1 });
        let mut filter = ReplayFilter::new(&tables, &stream, &dequeued, 0, known).unwrap();
        [1, 2, 3].map(|number| filter.prior_outcome(&mut tables, LANE.delta(number)).unwrap())
    }

    #[test]
    fn a_recovered_delta_keeps_its_place_and_overtakes_those_before_it() {
        let mut server = Fixture::new("north");
        assert_eq!(priors(&mut server, 1, None), [const { PriorOutcome::None }; 3]);
        recover(&mut server, 2);
        let expected =
            [PriorOutcome::Overtaken, PriorOutcome::Settled(committed(2)), PriorOutcome::None];
        assert_eq!(priors(&mut server, 1, None), expected);
    }

    #[test]
    fn a_missing_commit_is_lost_after_recovered_history_and_stranded_before_it() {
        let mut server = Fixture::new("north");
        recover(&mut server, 2);
        let known = vec![committed(1), committed(2), committed(3)];
        let expected = [
            PriorOutcome::Stranded(committed(1)),
            PriorOutcome::Settled(committed(2)),
            PriorOutcome::Lost,
        ];
        assert_eq!(priors(&mut server, 1, Some(known)), expected);
    }

    #[test]
    fn rejections_and_commits_to_a_deleted_stream_stay_as_they_were() {
        let mut server = Fixture::new("north");
        server.store.recovery().set_ended(&stream(), Incarnation(9));
        let known =
            [Outcome::Rejected(Rejection::KeyReused), Outcome::Duplicate(tail(1)), committed(2)];
        assert_eq!(priors(&mut server, 1, Some(known.to_vec())), known.map(PriorOutcome::Settled));
    }

    #[test]
    fn an_entry_from_before_the_loss_is_overtaken_by_history_with_a_later_stamp() {
        let mut server = Fixture::new("north");
        let mut tables = server.store.recovery();
        tables.begin_recovery(Loss::Shown, 1);
        tables.update_recovered(&stream(), |recovered| recovered.lamport = 10).unwrap();
        assert_eq!(priors(&mut server, 10, None), [const { PriorOutcome::Overtaken }; 3]);
        assert_eq!(priors(&mut server, 11, None), [const { PriorOutcome::None }; 3]);
    }

    #[test]
    fn a_prior_outcome_overrides_the_checks_and_may_need_a_dead_letter() {
        let gap = rejected(Rejection::ProducerGap { expected: 0 });
        let no_stream = rejected(Rejection::NoStream);
        let duplicate = Some(Outcome::Duplicate(tail(1)));
        // The prior outcome, the result of the checks, the outcome, and the dead letter's reason.
        let cases = [
            (PriorOutcome::None, None, None, None),
            (PriorOutcome::None, gap.clone(), gap.clone(), None),
            (PriorOutcome::Settled(committed(1)), None, Some(committed(1)), None),
            (
                PriorOutcome::Stranded(committed(1)),
                None,
                Some(committed(1)),
                Some(Rejection::Overtaken),
            ),
            (PriorOutcome::Lost, gap.clone(), None, None),
            (PriorOutcome::Lost, no_stream.clone(), no_stream, Some(Rejection::NoStream)),
            (PriorOutcome::Overtaken, None, rejected(Rejection::Overtaken), None),
            (PriorOutcome::Overtaken, gap, rejected(Rejection::Overtaken), None),
            (PriorOutcome::Overtaken, duplicate.clone(), duplicate, None),
        ];
        for (prior, checked, expected, dead_letter) in cases {
            let outcome = prior.resolve(None, false, || Ok(checked)).unwrap();
            assert_eq!(outcome, expected, "{prior:?}");
            assert_eq!(prior.dead_letter_reason(None, outcome.as_ref()), dead_letter, "{prior:?}");
        }
        assert_eq!(
            PriorOutcome::Lost.resolve(None, true, || Ok(None)).unwrap(),
            rejected(Rejection::Broken)
        );
    }
}
