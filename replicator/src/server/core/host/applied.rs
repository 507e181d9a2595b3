//! Applying one batch of writes (*deltas*) from the host's inbound queue, the *FIFO*. This is step
//! 3 of `docs/protocol.md`.
//!
//! The *host* is the one server that orders a stream, and a batch's *origin* is the server that
//! accepted it from clients. To *apply* a delta is to give it exactly one outcome (committed,
//! duplicate or rejected), and to extend its stream if it commits. A batch is made of *runs*, each
//! of consecutive deltas for one stream. The stream's new state is written at once, because the
//! next run is checked against it, and so are its conditions, quota, deadline and any dead letters.
//! The runs and outcomes are returned, and `round` signs and stores them in the same transaction.
//!
//! No outcome may depend on the clock or the configuration, only on the entry and the store. A
//! replay after a crash must give the same history, because followers may already have seen it.

use tidepost_queues::{Extent, HostTables, PayloadOwner, Result, Store, StoredRun};
use tidepost_wire::{
    Authorship, Batch, Delta, Hash, Incarnation, Outcome, Outcomes, Placement, Rejection, Run,
    RunOutcomes, Statement, StreamRef, StreamState,
};

use super::append_rules::{
    ConditionState, check_append_rules, record_conditions, record_key_if_missing,
};
use super::apply_hook::{Candidate, run_apply_hook};
use super::deadlines::note_use;
use super::entry::{DequeuedEntry, UnsignedRun};
use super::erased::{hide_erased, may_commit_erased, owe_erasure_if_deleted};
use super::replay_filter::{KnownOutcomes, PriorOutcome, ReplayFilter, create_again};
use super::stranded::part_to_keep;
use crate::api::Event;
use crate::server::core::base::{Effect, Effects, Env};

/// One entry's results, before the host has signed them.
pub(super) struct AppliedEntry {
    pub(super) dequeued: DequeuedEntry,
    /// The parts of the entry's payload that have become history. The rest of it is to be freed.
    /// It is `None` for a damaged payload, which stays whole.
    pub(super) history_parts: Option<Vec<Extent>>,
    /// The runs in which at least one delta committed, in order.
    pub(super) runs: Vec<UnsignedRun>,
    /// One outcome for each delta of the batch, including those that were dropped.
    pub(super) outcomes: Outcomes,
    /// The number of records that have committed.
    pub(super) records: u64,
}

impl AppliedEntry {
    /// Applies `batch`, which is the payload of `dequeued`.
    pub(super) fn new(
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        dequeued: DequeuedEntry,
        batch: &Batch,
    ) -> Result<Self> {
        let entry = &dequeued.entry;
        // The digest identifies a batch that its origin gives back after a loss. A host keeps no
        // copy of its own batches, so those need none.
        let digest = if entry.origin == *env.name() { Hash::of(&[]) } else { batch.digest() };
        let outcomes = Outcomes {
            lane: entry.last.lane,
            first: batch.first().number,
            time: entry.time,
            lamport: entry.lamport,
            digest,
            runs: Vec::new(),
        };
        let mut applied = Self {
            dequeued,
            history_parts: Some(Vec::new()),
            runs: Vec::new(),
            outcomes,
            records: 0,
        };
        for (run_index, authorship) in batch.authorships().into_iter().enumerate() {
            applied.apply_run(tables, env, out, batch, run_index, authorship)?;
        }
        Ok(applied)
    }

    /// Applies one run of the batch. `authorship` is the origin's proof that it signed that run.
    fn apply_run(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        batch: &Batch,
        run_index: usize,
        authorship: Option<Authorship>,
    ) -> Result<()> {
        let dequeued = &self.dequeued;
        let entry = &dequeued.entry;
        let run = &batch.runs()[run_index];
        let stream = run.stream.at(env.name());
        // Outcomes are known only for a batch that its origin gave back after a loss of data.
        let known = dequeued.known_run(run_index);
        if let Some(known) = known
            && let Some(create) = create_again(tables, entry, &stream, run, known)?
        {
            self.runs.push(create);
        }
        let state = tables.stream_state(&stream)?;
        let known = known.map(|outcomes| KnownOutcomes { run: outcomes, first: run.first });
        let mut replay_filter =
            ReplayFilter::new(tables, &stream, dequeued, batch.header().lamport, known)?;
        // A broken stream has conflicting histories, and commits nothing until it is repaired.
        // Ordinary entries were rejected on entry if their stream was broken. An entry that was
        // given back in a recovery, or waited through one, could not know then that its stream
        // would break.
        let is_broken = (known.is_some() || entry.came_in_recovery) && tables.is_broken(&stream)?;
        let placement = Placement {
            origin: entry.origin.clone(),
            lane: entry.last.lane,
            time: entry.time,
            lamport: entry.lamport + (run.first - self.outcomes.first),
            before: state.mark,
            authorship,
        };
        let mut applier = RunApplier {
            dequeued,
            stream: &stream,
            run,
            known,
            placement,
            state,
            is_broken,
            records: 0,
        };

        let mut outcomes = Vec::with_capacity(run.slots.len());
        // The numbers of the deltas that do not commit, whose contents followers are not sent.
        let mut withheld = Vec::new();
        for (number, slot) in (run.first..).zip(&run.slots) {
            let Some(delta) = slot.delta() else {
                withheld.push(number);
                outcomes.push(Outcome::Rejected(Rejection::Dropped));
                continue;
            };
            let prior = replay_filter.prior_outcome(tables, entry.last.lane.delta(number))?;
            match applier.check(tables, env, out, number, delta, &prior)? {
                Some(outcome) => {
                    let repeats_records = outcome.is_duplicate() && delta.records().count() > 0;
                    if repeats_records && tables.may_lack_records(&stream)? {
                        tables.request_erasure();
                    }
                    withheld.push(number);
                    outcomes.push(outcome);
                }
                None => outcomes.push(applier.commit(tables, number, delta)?),
            }
        }

        let RunApplier { placement, state, records, .. } = applier;
        self.records += records;
        let has_grown = state.mark != placement.before;
        // After another loss, this index tells whether the deltas were in a range that is gone. So
        // a run that was recovered as history reports the index that it has there.
        let index = match replay_filter.recovered_index() {
            Some(index) if !has_grown => index,
            _ => state.mark.place.index,
        };
        self.outcomes.runs.push(RunOutcomes { stream: run.stream.clone(), index, outcomes });
        if !has_grown {
            // An earlier recovery may have committed the run again after the delete.
            let is_in_present_history = replay_filter
                .recovered_index()
                .is_some_and(|index| index >= state.mark.place.since);
            if let Some(known) = known
                && !is_in_present_history
            {
                owe_erasure_if_deleted(tables, &stream, entry, known, &state)?;
            }
            return Ok(());
        }

        let notice = Statement::notice(&placement, run, &state);
        let payload = if withheld.len() == run.empty_slots().count() {
            let part = entry.payload.part(batch.bytes(), batch.range_of(run_index));
            self.history_parts.get_or_insert_default().push(part);
            part
        } else {
            // A delta that did not commit may repeat records of an earlier run, and must not keep
            // them on disk when that run is trimmed.
            let mut committed = run.clone();
            committed.withhold(&withheld);
            tables.put_payload(PayloadOwner::History, &committed.to_bytes())?
        };
        let stored = StoredRun {
            stream: stream.clone(),
            placement,
            after: state.mark,
            payload,
            withheld,
            loaded_payload: None,
        };
        hide_erased(tables, &stored, run)?;
        self.runs.push(UnsignedRun { stored, state: state.clone(), notice });
        if let Some(life) = &state.life {
            note_use(tables, env, &stream.name, life, &entry.origin)?;
        }
        tables.history().set_stream_state(stream, state, payload.length())
    }
}

/// Takes the deltas of one run in turn, and follows the state of their stream.
struct RunApplier<'a> {
    dequeued: &'a DequeuedEntry,
    stream: &'a StreamRef,
    run: &'a Run,
    /// The outcomes that the run had before a loss of data, if its origin has given it back.
    known: Option<KnownOutcomes<'a>>,
    /// Where the run starts in the stream's history, with its time and Lamport stamp.
    placement: Placement,
    /// The stream's state after the deltas that have committed so far.
    state: StreamState,
    /// Whether the stream has broken since the entry arrived, so that nothing more may commit.
    is_broken: bool,
    /// The number of records that have committed so far.
    records: u64,
}

impl RunApplier<'_> {
    /// Returns the outcome of a delta that must not commit. After `None` the delta must commit,
    /// because the writes of its stream's `Apply` are then in the open transaction.
    fn check(
        &self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        number: u64,
        delta: &Delta,
        prior: &PriorOutcome,
    ) -> Result<Option<Outcome>> {
        let mut outcome = prior
            .resolve(Some(delta), self.is_broken, || self.check_as_new(tables, number, delta))?;
        if let Some(tail) = prior.old_tail() {
            record_key_if_missing(tables, self.stream, &self.state, tail, delta)?;
        }
        if delta.records().is_erased() {
            // It takes its old place again, or else keeps its old outcome and is left out.
            let may_commit = outcome.is_none()
                && *prior == PriorOutcome::Lost
                && may_commit_erased(tables, self.stream, &self.state, delta)?;
            let old = self.known.as_ref().and_then(|known| known.of(number)).cloned();
            let otherwise = old.or(outcome).unwrap_or(Outcome::Rejected(Rejection::Malformed));
            return Ok((!may_commit).then_some(otherwise));
        }
        if outcome.is_none() {
            let candidate = Candidate {
                dequeued: self.dequeued,
                stream: self.stream,
                state: &self.state,
                placement: &self.placement,
                run: self.run,
                number,
                delta,
            };
            outcome = run_apply_hook(tables, env, out, &candidate)?.map(Outcome::Rejected);
        }
        if let Some(reason) = prior.dead_letter_reason(Some(delta), outcome.as_ref())
            && let Some(letter) = self.letter_of(tables, env, delta, prior)?
        {
            let entry = &self.dequeued.entry;
            let id = entry.last.lane.delta(number);
            let cause = prior.dead_cause(&reason);
            tables.dead().add_dead_letter(
                id,
                self.stream.clone(),
                &letter,
                cause,
                entry.arrived,
            )?;
            let event = Event::DeadLetter { id, stream: self.stream.clone(), reason };
            out.after_sync(tables, Effect::Report(event));
        }
        Ok(outcome)
    }

    /// What is to be kept of a delta that had committed and is in no history, if anything is.
    fn letter_of(
        &self,
        store: &Store,
        env: &Env,
        delta: &Delta,
        prior: &PriorOutcome,
    ) -> Result<Option<Delta>> {
        match (prior, self.dequeued.first_committed_at()) {
            (PriorOutcome::Stranded(Outcome::Committed(tail)), Some(committed_at)) => {
                let stamp = self.dequeued.entry.lamport;
                part_to_keep(store, env, self.stream, delta, *tail, committed_at, stamp)
            }
            _ => Ok(Some(delta.clone())),
        }
    }

    /// Checks a delta as if it had never been applied: against what was decided on entry, the
    /// origin's quota of streams, and the append log's rules. `None` means that it passes.
    fn check_as_new(&self, store: &Store, number: u64, delta: &Delta) -> Result<Option<Outcome>> {
        if let Some(refusal) = self.dequeued.refusal_on_entry(number) {
            return Ok(Some(refusal));
        }
        let entry = &self.dequeued.entry;
        let limit = entry.stream_quota;
        let creates = self.state.life.is_none() && delta.change().creates().is_some();
        if creates
            && entry.origin != self.stream.host
            && store.streams_made_by(&entry.origin)? >= limit
        {
            return Ok(Some(Outcome::Rejected(Rejection::TooManyStreams { limit })));
        }
        let conditions = ConditionState::load(store, self.stream, &self.state, delta)?;
        Ok(check_append_rules(&self.state, delta, &conditions))
    }

    /// Advances the stream by a delta that has passed [`RunApplier::check`], and returns its
    /// outcome.
    fn commit(&mut self, tables: &mut HostTables, number: u64, delta: &Delta) -> Result<Outcome> {
        let origin = &self.dequeued.entry.origin;
        let incarnation_before = self.state.life.as_ref().map(|life| life.incarnation);
        self.placement.advance(&mut self.state, self.run, number, delta);
        let tail = self.state.tail();
        match (incarnation_before, tail) {
            (None, Some(_)) if *origin != self.stream.host => {
                tables.count_stream(self.stream, origin)?
            }
            (Some(deleted), None) => note_delete(tables, self.stream, deleted)?,
            _ => {}
        }
        if let Some(tail) = tail {
            record_conditions(tables, self.stream, tail, delta);
        }
        self.records += u64::from(delta.records().count());
        Ok(Outcome::Committed(tail.unwrap_or_default()))
    }
}

/// Frees the quota and the deadline of a stream that has just been deleted.
fn note_delete(tables: &mut HostTables, stream: &StreamRef, deleted: Incarnation) -> Result<()> {
    // A peer that a recovery has yet to compare with must not bring the deleted stream back.
    if !tables.pending_peers().is_empty() {
        tables.recovery().set_ended(stream, deleted);
    }
    tables.uncount_stream(stream)?;
    tables.clear_deadline(&stream.name)
}
