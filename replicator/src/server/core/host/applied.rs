//! Step 3 for one entry of the FIFO: an outcome for each delta, and a run of history for those that commit.

use tidepost_queues::{DeadCause, Extent, HostEntry, HostTables, Result, Store, StoredRun};
use tidepost_wire::{
    Authorship, Batch, Delta, Hash, Incarnation, Outcome, Outcomes, Placement, Rejection, RunOutcomes, Statement,
    StreamRef, StreamState,
};

use super::append_rules::{Record, check_append_rules, record_conditions};
use super::apply_hook::rejection_by_apply;
use super::deadlines::note_use;
use super::replay_filter::{ReplayFilter, create_again};
use crate::api::{Event, StoredDelta};
use crate::server::core::base::{Effect, Effects, Env};

/// One entry's results, before the host has signed them.
pub(super) struct Applied {
    /// In the FIFO. A staged batch counts as coming after all that is there.
    pub(super) number: u64,
    pub(super) entry: HostEntry,
    /// The outcomes that a staged batch once had.
    pub(super) known: Option<Outcomes>,
    /// Those parts of the entry's payload that have become history. A damaged payload has none, and stays whole.
    pub(super) parts: Option<Vec<Extent>>,
    /// Each with its stream's state after it, and what its notice is to say.
    pub(super) runs: Vec<(StoredRun, StreamState, Statement)>,
    pub(super) outcomes: Outcomes,
    pub(super) records: u64,
}

impl Applied {
    pub(super) fn new(
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        number: u64,
        entry: HostEntry,
        known: Option<Outcomes>,
        batch: &Batch,
    ) -> Result<Self> {
        // The host keeps no batch of its own, so it needs nothing to know one again by.
        let digest = if entry.origin == *env.name() { Hash::of(&[]) } else { batch.digest() };
        let (lane, first, time, lamport) = (entry.last.lane, batch.first().number, entry.time, entry.lamport);
        let outcomes = Outcomes { lane, first, time, lamport, digest, runs: Vec::new() };
        let mut applied =
            Self { number, entry, known, parts: Some(Vec::new()), runs: Vec::new(), outcomes, records: 0 };
        for (n, authorship) in batch.authorships().into_iter().enumerate() {
            applied.apply_run(tables, env, out, batch, n, authorship)?;
        }
        Ok(applied)
    }

    fn apply_run(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        batch: &Batch,
        n: usize,
        authorship: Option<Authorship>,
    ) -> Result<()> {
        let run = &batch.runs()[n];
        let (stream, known) =
            (run.stream.at(env.name()), self.known.as_ref().and_then(|known| known.runs.get(n).cloned()));
        if let Some(known) = &known {
            self.runs.extend(create_again(tables, &self.entry, &stream, run, known)?);
        }
        let (mut state, entry) = (tables.stream_state(&stream)?, &self.entry);
        let (entered, had) =
            ((self.number, entry, batch.header().lamport), known.as_ref().map(|known| (known, run.first)));
        let mut replay_filter = ReplayFilter::new(tables, &stream, entered, had)?;
        // What waited through a recovery could not be told on entry that its stream would break.
        let is_broken = (known.is_some() || entry.came_in_recovery) && tables.is_broken(&stream)?;
        let (origin, lamport) = (entry.origin.clone(), entry.lamport + (run.first - self.outcomes.first));
        let placement =
            Placement { origin, lane: entry.last.lane, time: entry.time, lamport, before: state.mark, authorship };
        let (mut outcomes, mut withheld) = (Vec::with_capacity(run.slots.len()), Vec::new());
        for (number, slot) in (run.first..).zip(&run.slots) {
            let Some(delta) = slot.delta() else {
                withheld.push(number);
                outcomes.push(Outcome::Rejected(Rejection::Dropped));
                continue;
            };
            let as_stored = || StoredDelta::placed(&placement, run, (number, delta), state.mark.place.version + 1);
            let id = entry.last.lane.delta(number);
            let past = replay_filter.of(tables, id)?;
            let objection = past
                .objection(is_broken, || objection_at_entry_or_now(tables, entry, (&stream, &state), number, delta))?;
            let objection = match objection {
                None => rejection_by_apply(tables, env, out, self.number, (&stream, &state), delta, as_stored)?
                    .map(Outcome::Rejected),
                objection => objection,
            };
            if let Some(reason) = past.unheard(Some(delta), objection.as_ref()) {
                tables.dead().add_dead_letter(
                    id,
                    stream.clone(),
                    delta,
                    DeadCause::Rejected(reason.clone()),
                    entry.arrived,
                )?;
                out.after_sync(tables, Effect::Report(Event::DeadLetter { id, stream: stream.clone(), reason }));
            }
            if let Some(outcome) = objection {
                withheld.push(number);
                outcomes.push(outcome);
                continue;
            }
            let existed = state.life.as_ref().map(|life| life.incarnation);
            placement.advance(&mut state, run, number, delta);
            match (existed, state.life.is_some()) {
                (None, true) if entry.origin != stream.host => tables.count_stream(&stream, &entry.origin)?,
                (Some(life), false) => note_delete(tables, &stream, life)?,
                _ => {}
            }
            state.tail().inspect(|tail| record_conditions(tables, &stream, *tail, delta));
            self.records += u64::from(delta.records().count());
            outcomes.push(Outcome::Committed(state.tail().unwrap_or_default()));
        }
        // After another loss, this index tells whether its deltas were in a stretch that is gone.
        let index =
            replay_filter.came_back_at.filter(|_| state.mark == placement.before).unwrap_or(state.mark.place.index);
        self.outcomes.runs.push(RunOutcomes { stream: run.stream.clone(), index, outcomes });
        if state.mark != placement.before {
            let notice = Statement::notice(&placement, run, &state);
            let payload = entry.payload.part(batch.bytes(), batch.range_of(n));
            let stored =
                StoredRun { stream: stream.clone(), placement, after: state.mark, payload, withheld, at_hand: None };
            self.parts.get_or_insert_default().push(payload);
            self.runs.push((stored, state.clone(), notice));
            state.life.as_ref().map(|life| note_use(tables, env, &stream.name, life, &entry.origin)).transpose()?;
            tables.history().set_stream_state(stream, state, payload.length())?;
        }
        Ok(())
    }
}

fn note_delete(tables: &mut HostTables, stream: &StreamRef, life: Incarnation) -> Result<()> {
    // A late peer must not bring it back.
    if !tables.pending_peers().is_empty() {
        tables.recovery().set_ended(stream, life);
    }
    tables.uncount_stream(stream)?;
    tables.clear_deadline(&stream.name)
}

pub(super) fn refusal_on_entry(entry: &HostEntry, number: u64) -> Option<Outcome> {
    let at = entry.refused.binary_search_by_key(&number, |(number, _)| *number).ok()?;
    Some(Outcome::Rejected(entry.refused[at].1.clone()))
}

/// The outcome of a delta that must not commit: for what was decided on entry, or for what is stored now.
fn objection_at_entry_or_now(
    store: &Store,
    entry: &HostEntry,
    (stream, state): (&StreamRef, &StreamState),
    number: u64,
    delta: &Delta,
) -> Result<Option<Outcome>> {
    if let Some(refusal) = refusal_on_entry(entry, number) {
        return Ok(Some(refusal));
    }
    let limit = entry.stream_quota;
    let creates = state.life.is_none() && delta.change().creates().is_some();
    if creates && entry.origin != stream.host && store.streams_made_by(&entry.origin)? >= limit {
        return Ok(Some(Outcome::Rejected(Rejection::TooManyStreams { limit })));
    }
    Ok(check_append_rules(state, delta, &Record::load(store, stream, state, delta)?))
}
