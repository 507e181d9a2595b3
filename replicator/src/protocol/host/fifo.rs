//! Working through the host's FIFO. The result depends on committed state and the FIFO alone, so a
//! replay after a crash gives the same history, to the bit.

use std::collections::BTreeMap;

use tidepost_queues::{BatchReceipt, DeadCause, Extent, HistoryEntry, HostEntry, Result, StoreError, StoredRun};
use tidepost_wire::{
    Authorship, Batch, Change, Delta, Hash, HostWord, LaneId, Outcome, Outcomes, Placement, Records, Rejection, Run,
    RunOutcomes, SealedOutcomes, Slot, Statement, StreamRef, StreamState, encode,
};

use super::hindsight::{self, Hindsight, Past};
use super::judge::{Record, objection};
use super::{damage, rules};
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
    /// In the FIFO. A staged batch counts as coming after all that is there.
    number: u64,
    entry: HostEntry,
    /// The outcomes that a staged batch once had.
    known: Option<Outcomes>,
    /// Those parts of the entry's payload that have become history. A damaged payload has none, and stays whole.
    parts: Option<Vec<Extent>>,
    /// Each with its stream's state after it, and what its notice is to say.
    runs: Vec<(StoredRun, StreamState, Statement)>,
    outcomes: Outcomes,
    records: u64,
}

impl HostFifo {
    pub(crate) fn load(cx: &Context) -> Self {
        Self { synced: cx.store.host_fifo().end, parsed: BTreeMap::new(), parsed_bytes: 0, applied_cost: 0 }
    }

    pub(crate) fn enqueue(&mut self, cx: &mut Context, batch: Batch, mut refused: Vec<(u64, Rejection)>) -> Result<()> {
        for run in batch.runs() {
            if cx.store.broken_count() > 0 && cx.store.is_broken(&run.stream.at(cx.name()))? {
                refused.extend(run.deltas().map(|(number, _)| (number, Rejection::Broken)));
            }
        }
        refused.sort_by_key(|(number, _)| *number);
        refused.dedup_by_key(|(number, _)| *number);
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
        while cx.is_ordering
            && !cx.store.paused()
            && self.applied_cost < TRANSACTION_COST
            && let Some((number, entry, known)) = self.dequeue(cx)?
        {
            let batch = match self.parsed.remove(&number) {
                Some(batch) => {
                    self.parsed_bytes -= memory(&batch);
                    batch
                }
                None => match cx.store.read_batch(&entry.payload) {
                    Err(error @ StoreError::Damaged(_)) => {
                        self.applied_cost += entry.deltas.max(1) * DELTA_COST;
                        let outcomes = damage::outcomes(cx, &entry, known.as_ref(), &error)?;
                        round.push(Applied {
                            number,
                            entry,
                            known,
                            parts: None,
                            runs: Vec::new(),
                            outcomes,
                            records: 0,
                        });
                        continue;
                    }
                    batch => batch?,
                },
            };
            let (cost, before) =
                (entry.payload.length() + batch.delta_count() * DELTA_COST, cx.store.unwritten_bytes());
            round.push(Applied::new(cx, number, entry, known, &batch)?);
            // An `Apply` may write more than it was given.
            self.applied_cost += cost.max(cx.store.unwritten_bytes() - before);
        }
        if round.is_empty() { Ok(()) } else { sign_and_record(cx, waiters, round) }
    }

    /// The next entry, with its number and any outcomes that it once had. What a recovery has staged is merged with
    /// the FIFO by their stamps, which gives the order of the first time.
    fn dequeue(&self, cx: &mut Context) -> Result<Option<(u64, HostEntry, Option<Outcomes>)>> {
        let (store, fifo) = (&cx.store, cx.store.host_fifo());
        let front = (fifo.start < self.synced).then(|| store.host_entry(fifo.start)).transpose()?;
        let stamp = |entry: &HostEntry| entry.lamport + if entry.came_in_recovery { store.stamp_base() } else { 0 };
        let front = front.map(|entry| HostEntry { lamport: stamp(&entry), ..entry });
        if let Some(staged) = store
            .first_staged()?
            .filter(|staged| front.as_ref().is_none_or(|front| staged.entry.lamport < front.lamport))
        {
            cx.store.unstage(&staged.entry);
            return Ok(Some((u64::MAX, staged.entry, Some(BatchReceipt::outcomes(&staged.outcomes)?))));
        }
        front.as_ref().inspect(|entry| cx.store.dequeue_at_host(entry));
        Ok(front.map(|entry| (fifo.start, entry, None)))
    }
}

fn memory(batch: &Batch) -> usize {
    batch.bytes().len() + (batch.delta_count() * DELTA_COST) as usize
}

impl Applied {
    fn new(cx: &mut Context, number: u64, entry: HostEntry, known: Option<Outcomes>, batch: &Batch) -> Result<Self> {
        // The host keeps no batch of its own, so it needs nothing to know one again by.
        let digest = if entry.origin == *cx.name() { Hash::of(&[]) } else { batch.digest() };
        let (lane, first, time, lamport) = (entry.last.lane, batch.first().number, entry.time, entry.lamport);
        let outcomes = Outcomes { lane, first, time, lamport, digest, runs: Vec::new() };
        let mut applied =
            Self { number, entry, known, parts: Some(Vec::new()), runs: Vec::new(), outcomes, records: 0 };
        for (n, authorship) in batch.authorships().into_iter().enumerate() {
            applied.apply_run(cx, batch, n, authorship)?;
        }
        Ok(applied)
    }

    /// A stream that was made after the backup, by a delta that nobody kept, is made again for one that had committed.
    fn create_again(&mut self, cx: &mut Context, stream: &StreamRef, run: &Run, known: &RunOutcomes) -> Result<()> {
        let mut committed =
            run.slots.iter().zip(&known.outcomes).filter(|(_, outcome)| matches!(outcome, Outcome::Committed(_)));
        let first = committed.next().and_then(|(slot, _)| slot.delta()).map(Delta::change);
        let (Some(Change::Append { content_type, create: false, .. }), before) =
            (first, cx.store.stream_state(stream)?)
        else {
            return Ok(());
        };
        if before.mark.place.index > 0 || cx.store.is_broken(stream)? {
            return Ok(());
        }
        let create = Change::Create { content_type: content_type.clone(), close: false, expiry: None, apply: None };
        let slots = vec![Slot::Delta(Delta::new(create, Vec::new(), Records::none()).into())];
        let (run, hash) =
            (Run { stream: stream.name.clone(), first: 1, slots }, Hash::of(&encode(&(stream, self.entry.last))));
        let lane = LaneId(u64::from_be_bytes(hash.start()));
        let HostEntry { time, lamport, .. } = self.entry;
        let placement = Placement {
            origin: stream.host.clone(),
            lane,
            time,
            lamport: lamport.saturating_sub(1),
            before: before.mark,
            authorship: None,
        };
        let (state, payload) = (placement.state_after(before, &run), cx.store.put_run(&run.to_bytes())?);
        cx.store.set_stream_state(stream.clone(), state.clone(), payload.length())?;
        let notice = Statement::notice(&placement, &run, &state);
        self.runs.push((
            StoredRun {
                stream: stream.clone(),
                placement,
                after: state.mark,
                payload,
                withheld: Vec::new(),
                at_hand: None,
            },
            state,
            notice,
        ));
        Ok(())
    }

    fn apply_run(&mut self, cx: &mut Context, batch: &Batch, n: usize, authorship: Option<Authorship>) -> Result<()> {
        let run = &batch.runs()[n];
        let (stream, known) =
            (run.stream.at(cx.name()), self.known.as_ref().and_then(|known| known.runs.get(n).cloned()));
        known.as_ref().map(|known| self.create_again(cx, &stream, run, known)).transpose()?;
        let (mut state, entry) = (cx.store.stream_state(&stream)?, &self.entry);
        let (entered, had) = ((self.number, entry, batch.header()), known.as_ref().map(|known| (known, run.first)));
        let mut hindsight = Hindsight::new(&cx.store, &stream, entered, had)?;
        // What waited through a recovery could not be told on entry that its stream would break.
        let is_broken = (known.is_some() || entry.came_in_recovery) && cx.store.is_broken(&stream)?;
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
            let (id, rejected) = (entry.last.lane.delta(number), |why| Some(Outcome::Rejected(why)));
            let past = hindsight.of(&mut cx.store, id)?;
            let objection = match &past {
                Past::Settled(outcome) | Past::InGap(outcome) => Some(outcome.clone()),
                _ if is_broken => rejected(Rejection::Broken),
                Past::None => objection_at_entry_or_now(cx, entry, (&stream, &state), number, delta)?,
                Past::Lost => objection_at_entry_or_now(cx, entry, (&stream, &state), number, delta)?
                    .filter(|outcome| !hindsight::is_excused(outcome)),
                // It may have committed, so no rejection that says otherwise will do.
                Past::Overtaken => objection_at_entry_or_now(cx, entry, (&stream, &state), number, delta)?
                    .filter(Outcome::is_duplicate)
                    .or(rejected(Rejection::Overtaken)),
            };
            let objection = match objection {
                None => rules::rejection(cx, self.number, (&stream, &state), delta, as_stored)?.map(Outcome::Rejected),
                objection => objection,
            };
            // Its origin has been told that it committed, and will not hear of this.
            let unheard = match (past, &objection) {
                (Past::Lost, Some(Outcome::Rejected(reason))) => Some(reason),
                (Past::InGap(_), _) => Some(&Rejection::Overtaken),
                _ => None,
            };
            if let Some(reason) = unheard {
                cx.store.add_dead_letter(id, stream.clone(), delta, DeadCause::Rejected(reason.clone()), entry.time)?;
                cx.after_sync(Effect::Report(Event::DeadLetter { id, stream: stream.clone(), reason: reason.clone() }));
            }
            if let Some(outcome) = objection {
                withheld.push(number);
                outcomes.push(outcome);
                continue;
            }
            let existed = state.life.as_ref().map(|life| life.incarnation);
            placement.advance(&mut state, run, number, delta);
            match (existed, state.life.is_some()) {
                (None, true) if entry.origin != stream.host => cx.store.count_stream(&stream, &entry.origin)?,
                (Some(life), false) => {
                    // A late peer must not bring it back.
                    if !cx.unmet.is_empty() {
                        cx.store.set_ended(&stream, life);
                    }
                    cx.store.uncount_stream(&stream).and_then(|()| cx.store.clear_deadline(&stream.name))?;
                }
                _ => {}
            }
            state.tail().inspect(|tail| Record::keep(&mut cx.store, &stream, *tail, delta));
            self.records += u64::from(delta.records().count());
            outcomes.push(Outcome::Committed(state.tail().unwrap_or_default()));
        }
        // After another loss, this index tells whether its deltas were in a stretch that is gone.
        let index = hindsight.came_back_at.filter(|_| state.mark == placement.before).unwrap_or(state.mark.place.index);
        self.outcomes.runs.push(RunOutcomes { stream: run.stream.clone(), index, outcomes });
        if state.mark != placement.before {
            let notice = Statement::notice(&placement, run, &state);
            let payload = entry.payload.part(batch.bytes(), batch.range_of(n));
            let stored =
                StoredRun { stream: stream.clone(), placement, after: state.mark, payload, withheld, at_hand: None };
            self.parts.get_or_insert_default().push(payload);
            self.runs.push((stored, state.clone(), notice));
            state.life.as_ref().map(|life| expiry::used(cx, &stream.name, life)).transpose()?;
            cx.store.set_stream_state(stream, state, payload.length())?;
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
        statements.extend(applied.runs.iter().map(|(.., notice)| *notice));
    }
    let mut words = HostWord::seal(&host, &cx.key, &statements).into_iter();
    let mut word = || words.next().expect("there is a word for each statement");
    let records = round.iter().map(|applied| applied.records).sum();
    let mut changed = Vec::new();
    for (Applied { entry, known, parts, runs, outcomes, .. }, encoded) in round.into_iter().zip(encoded) {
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
        if entry.origin == host || known.is_some() {
            cx.store.collected(entry.last, 1);
        }
        if known.is_some() {
            cx.store.set_batch_receipt(entry.last, BatchReceipt::Settled(sealed));
        } else if entry.origin == host {
            let (last, accepted_at, payload) = (entry.last, &|_| entry.time, &entry.payload);
            Settlement { host: &host, last, accepted_at, payload, outcomes: &outcomes, sealed }.record(
                cx,
                waiters,
                |_| false,
            )?;
        } else {
            cx.store.settle_batch(&host, entry.last, Some(sealed))?;
        }
        parts.map(|parts| cx.store.divide_payload(&entry.payload, &parts)).transpose()?;
        for (run, state, _) in runs {
            let stream = run.stream.clone();
            cx.store.append_history(HistoryEntry { run, notice: word(), time: cx.now.wall });
            changed.push(Changed { stream, newest: Some((cx.store.position(), state)) });
        }
    }
    cx.report(Event::Step(Step::Applied));
    cx.tell_of_commit(changed);
    cx.after_sync(Effect::Report(Event::Step(Step::HostCommitted)));
    cx.after_sync(Effect::Report(Event::Committed { host, records }));
    Ok(())
}
