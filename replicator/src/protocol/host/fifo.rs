//! Working through the host's FIFO. The result depends on committed state and the FIFO alone, so a
//! replay after a crash gives the same history, to the bit.

use std::collections::BTreeMap;

use tidepost_queues::{HostEntry, Result, StoredRun};
use tidepost_wire::{
    Authorship, Batch, Delta, HostWord, Outcome, Outcomes, Placement, Rejection, RunOutcomes, SealedOutcomes,
    Statement, StreamRef, StreamState, encode,
};

use super::judge::{Record, objection};
use super::rules;
use crate::protocol::context::{Context, Effect};
use crate::protocol::origin::{Settlement, Waiters};
use crate::protocol::{Changed, expiry};
use crate::{Event, Step, StoredDelta};

/// Entries keep their parsed and hashed batches in memory up to this many bytes in all.
const PARSED_BYTES: usize = 32 << 20;
/// One transaction applies about this much at most, in bytes with a surcharge for each delta.
const TRANSACTION_COST: u64 = 16 << 20;
const DELTA_COST: u64 = 512;

pub(crate) struct HostFifo {
    /// The entries before this one are on disk. Only those may be applied, because a follower
    /// must never see an order that a crash could change.
    synced: u64,
    parsed: BTreeMap<u64, Batch>,
    parsed_bytes: usize,
    /// What has been applied in the open transaction.
    applied_cost: u64,
}

/// One entry's results, before the host has signed them.
struct Applied {
    number: u64,
    entry: HostEntry,
    /// Each with its stream's state after it.
    runs: Vec<(StoredRun, StreamState)>,
    outcomes: Outcomes,
    records: u64,
}

impl HostFifo {
    pub(crate) fn load(cx: &Context) -> Self {
        Self { synced: cx.store.host_fifo().end, parsed: BTreeMap::new(), parsed_bytes: 0, applied_cost: 0 }
    }

    pub(crate) fn enqueue(&mut self, cx: &mut Context, batch: Batch, refused: Vec<(u64, Rejection)>) -> Result<()> {
        let number = cx.store.host_fifo().end;
        cx.store.enqueue_at_host(&batch, cx.now.wall, refused, cx.settings.max_streams)?;
        cx.after_sync(Effect::Admitted { end: number + 1 });
        if self.parsed_bytes + memory(&batch) <= PARSED_BYTES {
            self.parsed_bytes += memory(&batch);
            self.parsed.insert(number, batch);
        }
        Ok(())
    }

    pub(crate) fn synced(&mut self, end: u64) {
        self.synced = end;
    }

    pub(crate) fn commit_taken(&mut self) {
        self.applied_cost = 0;
    }

    /// Step 3, and the writes of step 7. History, outcomes and the dequeue all go into the open
    /// transaction, so a crash leaves either all of them or the entries still queued.
    pub(crate) fn apply(&mut self, cx: &mut Context, waiters: &mut Waiters) -> Result<()> {
        let mut round = Vec::new();
        while cx.store.host_fifo().start < self.synced && !cx.store.paused() && self.applied_cost < TRANSACTION_COST {
            let number = cx.store.host_fifo().start;
            let entry = cx.store.host_entry(number)?;
            let batch = match self.parsed.remove(&number) {
                Some(batch) => {
                    self.parsed_bytes -= memory(&batch);
                    batch
                }
                None => cx.store.read_batch(&entry.payload)?,
            };
            let (cost, before) =
                (entry.payload.length() + batch.delta_count() * DELTA_COST, cx.store.unwritten_bytes());
            cx.store.dequeue_at_host(&entry);
            round.push(Applied::new(cx, number, entry, &batch)?);
            // An `Apply` may write more than it was given.
            self.applied_cost += cost.max(cx.store.unwritten_bytes() - before);
        }
        if round.is_empty() { Ok(()) } else { sign_and_record(cx, waiters, round) }
    }
}

fn memory(batch: &Batch) -> usize {
    batch.bytes().len() + (batch.delta_count() * DELTA_COST) as usize
}

impl Applied {
    fn new(cx: &mut Context, number: u64, entry: HostEntry, batch: &Batch) -> Result<Self> {
        let outcomes = Outcomes { lane: entry.last.lane, first: batch.first().number, runs: Vec::new() };
        let mut applied = Self { number, entry, runs: Vec::new(), outcomes, records: 0 };
        for (n, authorship) in batch.authorships().into_iter().enumerate() {
            applied.apply_run(cx, batch, n, authorship)?;
        }
        Ok(applied)
    }

    fn apply_run(&mut self, cx: &mut Context, batch: &Batch, n: usize, authorship: Option<Authorship>) -> Result<()> {
        let (run, entry) = (&batch.runs()[n], &self.entry);
        let stream = run.stream.at(cx.name());
        let mut state = cx.store.stream_state(&stream)?;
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
            let objection = match objection_at_entry_or_now(cx, entry, (&stream, &state), number, delta)? {
                None => rules::rejection(cx, self.number, (&stream, &state), delta, as_stored)?.map(Outcome::Rejected),
                objection => objection,
            };
            if let Some(outcome) = objection {
                withheld.push(number);
                outcomes.push(outcome);
                continue;
            }
            let existed = state.life.is_some();
            placement.advance(&mut state, run, number, delta);
            match (existed, state.life.is_some()) {
                (false, true) if entry.origin != stream.host => cx.store.count_stream(&stream, &entry.origin)?,
                (true, false) => {
                    cx.store.uncount_stream(&stream).and_then(|()| cx.store.clear_deadline(&stream.name))?
                }
                _ => {}
            }
            state.tail().inspect(|tail| Record::keep(&mut cx.store, &stream, *tail, delta));
            self.records += u64::from(delta.records().count());
            outcomes.push(Outcome::Committed(state.tail().unwrap_or_default()));
        }
        self.outcomes.runs.push(RunOutcomes { stream: run.stream.clone(), index: state.mark.place.index, outcomes });
        if state.mark != placement.before {
            let payload = entry.payload.part(batch.bytes(), batch.range_of(n));
            let stored = StoredRun { stream: stream.clone(), placement, after: state.mark, payload, withheld };
            self.runs.push((stored, state.clone()));
            state.life.as_ref().map(|life| expiry::used(cx, &stream.name, life)).transpose()?;
            cx.store.set_stream_state(stream, state);
        }
        Ok(())
    }
}

/// The outcome of a delta that must not commit: for what was decided on entry, or for what is stored now.
fn objection_at_entry_or_now(
    cx: &Context,
    entry: &HostEntry,
    (stream, state): (&StreamRef, &StreamState),
    number: u64,
    delta: &Delta,
) -> Result<Option<Outcome>> {
    if let Ok(at) = entry.refused.binary_search_by_key(&number, |(number, _)| *number) {
        return Ok(Some(Outcome::Rejected(entry.refused[at].1.clone())));
    }
    let limit = entry.stream_quota;
    let creates = state.life.is_none() && delta.change().creates().is_some();
    if creates && entry.origin != stream.host && cx.store.streams_made_by(&entry.origin)? >= limit {
        return Ok(Some(Outcome::Rejected(Rejection::TooManyStreams { limit })));
    }
    Ok(objection(state, delta, &Record::load(&cx.store, stream, state, delta)?))
}

/// One signature covers every notice and outcome of the round. None leaves before the commit.
fn sign_and_record(cx: &mut Context, waiters: &mut Waiters, round: Vec<Applied>) -> Result<()> {
    let host = cx.name().clone();
    let encoded: Vec<_> = round.iter().map(|applied| encode(&applied.outcomes)).collect();
    let mut statements = Vec::new();
    for (applied, encoded) in round.iter().zip(&encoded) {
        statements.push(Statement::outcomes(&applied.entry.origin, encoded));
        statements.extend(applied.runs.iter().map(|(run, _)| Statement::notice(&run.stream.name, &run.after)));
    }
    let mut words = HostWord::seal(&host, &cx.key, &statements).into_iter();
    let mut word = || words.next().expect("there is a word for each statement");
    let records = round.iter().map(|applied| applied.records).sum();
    let mut changed = Vec::new();
    for (Applied { entry, runs, outcomes, .. }, encoded) in round.into_iter().zip(encoded) {
        let sealed = SealedOutcomes { encoded, word: word() };
        let duplicates = outcomes.iter().filter(|(.., outcome)| outcome.is_duplicate()).count();
        if duplicates > 0 {
            cx.report(Event::Duplicates { from: entry.origin.clone(), deltas: duplicates as u64 });
        }
        for (.., outcome) in outcomes.iter() {
            if let Outcome::Rejected(rejection @ Rejection::TooManyStreams { .. }) = outcome {
                let (peer, detail) = (Some(entry.origin.clone()), format!("a delta: {rejection}"));
                cx.report(Event::Refused { peer, reason: "too_many_streams", detail });
            }
        }
        if entry.origin == host {
            let (last, accepted_at, payload) = (entry.last, &|_| entry.time, &entry.payload);
            Settlement { host: &host, last, accepted_at, payload, outcomes: &outcomes, sealed }.record(
                cx,
                waiters,
                |_| false,
            )?;
        } else {
            cx.store.settle_batch(&host, entry.last, Some(sealed))?;
        }
        if runs.is_empty() {
            cx.store.release_payload(&entry.payload)?;
        }
        for (run, state) in runs {
            let stream = run.stream.clone();
            cx.store.append_history(run, word());
            changed.push(Changed { stream, newest: Some((cx.store.position(), state)) });
        }
    }
    cx.report(Event::Step(Step::Applied));
    cx.tell_of_commit(changed);
    cx.after_sync(Effect::Report(Event::Step(Step::HostCommitted)));
    cx.after_sync(Effect::Report(Event::Committed { host, records }));
    Ok(())
}
