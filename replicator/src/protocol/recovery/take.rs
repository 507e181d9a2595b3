//! Checking a committed run that a peer has given, and taking it back into the history of a stream hosted here.

use bytes::Bytes;
use tidepost_queues::{Extent, HistoryEntry, RecalledRun, Result, StateOf, StoredRun};
use tidepost_wire::{
    AppliedRun, HostWord, Life, NoticedRun, Place, Placement, Run, Start, Statement, StreamRef, StreamState,
    WordChecker, limits,
};

use crate::Event;
use crate::protocol::context::{Context, Effect, Trouble, ensure};
use crate::protocol::expiry;
use crate::protocol::follower::fold_committing;
use crate::protocol::host::Record;

/// A run that its host has signed for.
pub(crate) struct Signed {
    pub(crate) stream: StreamRef,
    pub(crate) placement: Placement,
    pub(super) start: Option<Start>,
    pub(crate) bytes: Bytes,
    pub(crate) after: StreamState,
    pub(crate) run: Run,
    before: StreamState,
    pub(crate) notice: HostWord,
}

/// Checks each, under any key that the host has had.
pub(super) fn signed(cx: &Context, stream: &StreamRef, runs: Vec<NoticedRun>) -> Result<Vec<Signed>, Trouble> {
    let mut host = cx.keys.checker(&stream.host);
    runs.into_iter().map(|run| Signed::check(cx, &mut host, stream, run)).collect()
}

impl Signed {
    pub(crate) fn check(
        cx: &Context,
        host: &mut WordChecker,
        stream: &StreamRef,
        noticed: NoticedRun,
    ) -> Result<Self, Trouble> {
        let NoticedRun { applied: AppliedRun { placement, start, run: bytes }, life, notice } = noticed;
        let (run, place) = (Run::from_bytes(&bytes)?, placement.before.place);
        ensure(place.index.max(place.version).max(placement.lamport) < limits::LAMPORT, "a run's place is impossible")?;
        ensure(run.stream == stream.name && run.deltas().next().is_some(), "a run is not what was asked for")?;
        let before = StreamState { mark: placement.before, life };
        let after = placement.state_after(before.clone(), &run);
        host.check(Statement::notice(&placement, &run, &after), &notice)?;
        if !cx.keys.allow_author(&placement, &stream.host, &run) {
            let detail =
                format!("no key known here for {} sealed its deltas in {stream}; check that key", placement.origin);
            return Err(Trouble::Link { reason: "bad_seal", detail });
        }
        Ok(Self { stream: stream.clone(), placement, start, bytes, after, run, before, notice })
    }

    pub(crate) fn life_before(&self) -> Option<Life> {
        self.before.life.clone()
    }

    /// Whether a stream that stands at `head` could go on with it, and would then lack something.
    pub(super) fn skips_from(&self, head: Place) -> bool {
        self.start.is_some() && self.placement.before.place.index > head.index && self.placement.before.place > head
    }

    /// Whether all that came before it was of an earlier incarnation, or held no record.
    pub(super) fn lacks_nothing(&self) -> bool {
        let before = self.placement.before.place;
        before.since != self.after.mark.place.since || before.version == 0
    }

    pub(crate) fn entry(&self, cx: &Context, payload: Extent) -> HistoryEntry {
        let (stream, placement, withheld) =
            (self.stream.clone(), self.placement.clone(), self.run.empty_slots().collect());
        let run = StoredRun { stream, placement, after: self.after.mark, payload, withheld, at_hand: None };
        HistoryEntry { run, notice: self.notice.clone(), time: cx.now.wall }
    }

    /// Commits it as the next of its stream, with all that applying it had put on record.
    pub(super) fn take_back(self, cx: &mut Context) -> Result<()> {
        let (stream, placement, run) = (&self.stream, &self.placement, &self.run);
        let (head, payload) = (cx.store.stream_state(stream)?, cx.store.put_run(&self.bytes)?);
        let (entry, skips) = (self.entry(cx, payload), placement.before != head.mark);
        if let Some(start) = self.start.as_ref().filter(|_| skips) {
            // The records of this run are here, whatever the peer has trimmed.
            skip_to(
                cx,
                head.mark.place,
                &entry.run,
                &Start { floor: 0, is_chosen: false, ..start.clone() },
                self.after.life.as_ref(),
            )?;
        }
        let (mut state, mut tails, mut records) = (self.before.clone(), vec![None; run.slots.len()], 0);
        for (number, delta) in run.deltas() {
            placement.advance(&mut state, run, number, delta);
            state.tail().inspect(|tail| Record::keep(&mut cx.store, stream, *tail, delta));
            tails[(number - run.first) as usize] = Some(state.tail().unwrap_or_default());
            records += u64::from(delta.records().count());
        }
        if state.mark.place.since != head.mark.place.since {
            cx.store.uncount_stream(stream).and_then(|()| cx.store.clear_deadline(&stream.name))?;
            if state.life.is_some() && placement.origin != stream.host {
                cx.store.count_stream(stream, &placement.origin)?;
            }
        }
        if let Some(life) = &state.life {
            expiry::used(cx, &stream.name, life)?;
            life.apply.as_ref().map(|name| fold_committing(cx, name, &entry.run, records)).transpose()?;
        }
        // A delta of our own can come again only from the FIFO.
        if placement.origin != stream.host
            || cx.store.lane(placement.lane)?.is_some_and(|lane| lane.admitted >= run.first)
        {
            cx.store.set_recalled_run(
                stream,
                placement.lane.delta(run.last()),
                &RecalledRun { first: run.first, index: state.mark.place.index, tails },
            )?;
        }
        let (lamport, index) = (placement.stamp(run, run.last()), state.mark.place.index);
        cx.store.update_recalled(stream, |recalled| {
            (recalled.index, recalled.lamport) = (index, lamport);
            if skips {
                (recalled.skipped, recalled.resumed_at) =
                    (recalled.skipped.max(placement.before.place.index), placement.lamport);
            }
        })?;
        cx.store.observe_lamport(lamport);
        cx.store.revive(&stream.host, run.deltas().map(|(number, _)| placement.lane.delta(number)))?;
        cx.store.set_stream_state(stream.clone(), state, payload.length())?;
        cx.store.append_history(entry);
        cx.tell_of_change(stream);
        Ok(())
    }
}

/// Puts on record what a stream that stood at `head` goes without when it takes `run`, after which it has `life`.
pub(crate) fn skip_to(
    cx: &mut Context,
    head: Place,
    run: &StoredRun,
    start: &Start,
    life: Option<&Life>,
) -> Result<()> {
    let (stream, before, since) = (&run.stream, run.placement.before.place, run.after.place.since);
    cx.store.skip_to(head, run, start)?;
    let [after, skipped] = [head, before].map(|place| if place.since == since { place.version } else { 0 });
    let (through, of) = (start.floor.min(run.after.place.version).max(skipped), StateOf { stream, since });
    if through > after && !start.is_chosen {
        cx.after_sync(Effect::Report(Event::Gap { stream: stream.clone(), after, through }));
    }
    if skipped > after && life.is_some_and(|life| life.apply.is_some()) && cx.store.folded_through(of)?.is_none() {
        cx.store.set_unfolded(of, after);
    }
    Ok(())
}
