//! Repairing one stream from one peer: its damaged runs first, and then, if it is broken, its fork.
//!
//! The fork is found by asking for runs from further and further back. Our branch is cut there and becomes dead
//! letters. The stream stays broken until it has the peer's history, so a repair that is cut short is only run again.

use std::collections::VecDeque;

use tidepost_queues::{DeadCause, Fault, Result, Section, StoreError};
use tidepost_wire::{Answer, Goodbye, Life, Mark, Place, Question, ServerName, StreamRef, StreamRuns, StreamState};

use crate::api::{Event, RepairError};
use crate::server::core::Core;
use crate::server::core::base::{Context, DeferredTask, Effect, PeerError, Reply, Ticket};
use crate::server::core::history::{SignedRun, refold, signed, stand_by_own_branch, unbreak};

/// Each look for the fork goes this many times as far back.
const STRIDE: u64 = 16;
/// The runs that were set aside and that one step erases.
const ASIDE: usize = 2048;

pub(crate) struct Repair {
    ticket: Ticket,
    stream: StreamRef,
    peer: ServerName,
    /// The end of the host's FIFO at the start. What entered before the stream broke must have been applied.
    fifo_end: u64,
    /// Where the peer's copy ends.
    theirs: Place,
    /// Whether the peer lacks some of its history after the last point that is known to be common.
    has_skipped: bool,
    phase: Phase,
}

enum Phase {
    /// The faults that are left, each from where it has been mended, and the runs so far of a section to be rebuilt.
    Mending(VecDeque<Fault>, Vec<SignedRun>),
    /// The next question is for the runs after this place, which is this many versions back.
    Seeking(Place, u64),
    /// Both histories pass through the mark. The next question is for the runs after the place.
    Walking(Mark, Place),
    /// They part after this mark.
    Cutting(Mark),
    Closing,
    Ended,
}

impl Core {
    pub(crate) fn repair(
        &mut self,
        ticket: Ticket,
        stream: StreamRef,
        from: Option<ServerName>,
        faults: Vec<Fault>,
    ) -> Result<()> {
        let is_busy = self.cx.store.is_forgetting(&stream)?
            || self.peers.values().any(|peer| peer.exchange().is_some_and(|exchange| exchange.is_repairing()));
        let (may_write, cx) = (self.may_write(), &mut self.cx);
        let (is_hosted, is_broken) = (stream.host == *cx.name(), cx.store.is_broken(&stream)?);
        let error = match from.map(|name| (self.peers.get_mut(&name).map(|peer| peer.exchange_mut()), name)) {
            _ if !may_write => {
                cx.reply(ticket, Reply::Unknown);
                return Ok(());
            }
            _ if is_busy => RepairError::Busy,
            None if is_broken && !is_hosted => RepairError::BrokenCopy,
            None => return accept_loss(cx, ticket, stream, &faults),
            Some(_) if cx.spare_bytes() == 0 => {
                cx.reply(ticket, Reply::Refused(cx.disk_full()));
                return Ok(());
            }
            Some((None, name)) => RepairError::NotAPeer(name),
            Some((_, name)) if !is_hosted && name != stream.host => RepairError::NotItsHost(stream.host),
            _ if is_hosted && is_broken && (cx.store.paused() || !cx.is_ordering) => RepairError::NotApplying,
            Some((Some(None), name)) => RepairError::NoLink(name),
            Some((Some(Some(exchange)), peer)) => {
                let (fifo_end, phase) = (cx.store.host_fifo().end, Phase::Mending(faults.into(), Vec::new()));
                *exchange.repair() = Some(Repair {
                    ticket,
                    stream,
                    peer,
                    fifo_end,
                    theirs: Place::default(),
                    has_skipped: false,
                    phase,
                });
                return Ok(());
            }
        };
        cx.reply(ticket, Reply::Repaired(Err(error)));
        Ok(())
    }

    /// Ends the repair that nobody waits for. Its question may be open, so the connection ends too.
    pub(crate) fn cancel_repair(&mut self, ticket: Ticket) {
        for peer in self.peers.values_mut() {
            if peer
                .exchange_mut()
                .is_some_and(|exchange| exchange.repair().as_ref().is_some_and(|repair| repair.ticket == ticket))
            {
                peer.leave(&mut self.cx, &mut self.shared, Goodbye::Leaving, "a repair was given up");
            }
        }
    }
}

fn accept_loss(cx: &mut Context, ticket: Ticket, stream: StreamRef, faults: &[Fault]) -> Result<()> {
    for Fault { from, to, .. } in faults {
        cx.store.accept_loss(&stream, *from, *to)?;
        cx.after_sync(Effect::Report(Event::Gap { stream: stream.clone(), after: from.version, through: to.version }));
    }
    if cx.store.is_broken(&stream)? {
        stand_by_own_branch(cx, &stream)?;
    }
    cx.tell_of_change(&stream);
    cx.errands.push(DeferredTask::Repaired(stream));
    cx.reply(ticket, Reply::Repaired(Ok(Place::default())));
    Ok(())
}

impl Repair {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    pub(super) fn end(&mut self, cx: &mut Context, result: Result<Place, RepairError>) {
        cx.reply(self.ticket, Reply::Repaired(result));
        self.phase = Phase::Ended;
    }

    fn is_hosted(&self, cx: &Context) -> bool {
        self.stream.host == *cx.name()
    }

    /// Does what needs no answer, and gives the next question if there is one.
    pub(super) fn work(&mut self, cx: &mut Context) -> Result<Option<Question>> {
        let (stream, head) = (&self.stream, cx.store.stream_state(&self.stream)?);
        let after = match &self.phase {
            Phase::Mending(faults, _) if !faults.is_empty() => faults[0].from,
            Phase::Mending(..) if !cx.store.is_broken(stream)? => {
                cx.errands.push(DeferredTask::Repaired(stream.clone()));
                self.end(cx, Ok(Place::default()));
                return Ok(None);
            }
            Phase::Mending(..)
                if self.is_hosted(cx) && (cx.store.host_fifo().start < self.fifo_end || cx.store.staged() > 0) =>
            {
                return Ok(None);
            }
            Phase::Mending(..) => {
                let place = Place { index: head.mark.place.index.saturating_sub(1), ..head.mark.place };
                self.phase = Phase::Seeking(place, 0);
                place
            }
            Phase::Seeking(place, _) | Phase::Walking(_, place) => *place,
            Phase::Cutting(mark) => {
                let goes_on = mark.place.index > 0 && mark.place.since == head.mark.place.since;
                let life = head.life.map(|life| Life { closed: false, ..life });
                cx.store.keep_floor(stream, self.theirs)?;
                cx.store.begin_cutting(
                    stream,
                    if goes_on { StreamState { mark: *mark, life } } else { StreamState::start(stream) },
                    if self.has_skipped { DeadCause::PerhapsForked } else { DeadCause::Forked },
                )?;
                cx.errands.push(DeferredTask::Cut(stream.clone(), self.ticket, self.theirs));
                self.phase = Phase::Ended;
                return Ok(None);
            }
            Phase::Closing => return self.close(cx).map(|()| None),
            Phase::Ended => return Ok(None),
        };
        Ok(Some(Question::Runs { host: stream.host.clone(), after: vec![(stream.name.clone(), after)] }))
    }

    fn close(&mut self, cx: &mut Context) -> Result<()> {
        if cx.store.erase_aside(&self.stream, ASIDE)? == ASIDE || !refold(cx, &self.stream)? {
            cx.store.hurry();
            return Ok(());
        }
        if self.is_hosted(cx) {
            cx.store.count_fork();
            stand_by_own_branch(cx, &self.stream)?;
        } else {
            unbreak(cx, &self.stream)?;
        }
        cx.errands.push(DeferredTask::Repaired(self.stream.clone()));
        self.end(cx, Ok(self.theirs));
        Ok(())
    }

    pub(super) fn take(&mut self, cx: &mut Context, answer: Answer) -> Result<(), PeerError> {
        let Answer::Runs(mut streams) = answer else {
            return Err(PeerError::protocol("an answer is not for its question"));
        };
        let StreamRuns { runs, head, more } = streams.pop().unwrap_or_default();
        let runs = signed(cx, &self.stream, runs)?;
        let more = more && !runs.is_empty();
        self.theirs = head;
        if head.index == 0 {
            self.end(cx, Err(RepairError::NoCopy(self.peer.clone())));
            return Ok(());
        }
        self.phase = match std::mem::replace(&mut self.phase, Phase::Closing) {
            Phase::Mending(mut faults, mut gathered) => {
                let mut fault = faults.pop_front().expect("only a fault asks in this phase");
                let (from, to) = (fault.from, fault.to);
                for run in runs.into_iter().filter(|run| run.after.mark.place > from && run.after.mark.place <= to) {
                    fault.from = run.after.mark.place;
                    mend(cx, run, &mut gathered)?;
                }
                if more && from < fault.from && fault.from < to {
                    faults.push_front(fault)
                } else {
                    gathered.clear()
                }
                Phase::Mending(faults, gathered)
            }
            Phase::Seeking(asked, back) => self.seek(cx, (asked, back), runs, more)?,
            Phase::Walking(common, asked) => self.walk(cx, (common, asked), runs, more)?,
            phase => phase,
        };
        Ok(())
    }

    fn seek(
        &mut self,
        cx: &mut Context,
        (asked, back): (Place, u64),
        runs: Vec<SignedRun>,
        more: bool,
    ) -> Result<Phase> {
        let (head, start) = (cx.store.stream_state(&self.stream)?.mark.place, StreamState::start(&self.stream).mark);
        let first = runs.first().map(|run| run.placement.before);
        let is_ours =
            first.map(|mark| cx.store.passes_through(&self.stream, &mark)).transpose()?.flatten() == Some(true);
        if is_ours || asked == Place::default() {
            return self.walk(cx, (first.filter(|_| is_ours).unwrap_or(start), asked), runs, more);
        }
        let (back, version) = ((back * STRIDE).max(1), head.version.min(self.theirs.version));
        let place = version.checked_sub(back).filter(|_| head.since == self.theirs.since).map(|version| Place {
            version,
            index: 0,
            ..head
        });
        Ok(Phase::Seeking(place.unwrap_or_default(), back))
    }

    fn walk(
        &mut self,
        cx: &mut Context,
        (mut common, mut asked): (Mark, Place),
        runs: Vec<SignedRun>,
        more: bool,
    ) -> Result<Phase> {
        for run in runs {
            let head = cx.store.stream_state(&self.stream)?.mark;
            if run.after.mark.place <= asked {
                continue;
            }
            self.has_skipped |= run.placement.before != common && run.placement.before.place > asked;
            asked = run.after.mark.place;
            match cx.store.passes_through(&self.stream, &run.after.mark)? {
                Some(true) => (common, self.has_skipped) = (run.after.mark, false),
                None => {}
                Some(false) if common != head => return Ok(Phase::Cutting(common)),
                // The host sends a copy the rest by itself.
                Some(false) if !self.is_hosted(cx) => return Ok(Phase::Closing),
                Some(false) if run.placement.before == head || run.skips_from(head.place) => {
                    common = run.after.mark;
                    run.take_back(cx)?;
                }
                Some(false) => return Ok(Phase::Closing),
            }
        }
        // A copy that goes further than its host has nowhere to go on from. A host may well go further than a copy.
        let is_ahead = !self.is_hosted(cx) && common != cx.store.stream_state(&self.stream)?.mark;
        Ok(if more {
            Phase::Walking(common, asked)
        } else if is_ahead {
            Phase::Cutting(common)
        } else {
            Phase::Closing
        })
    }
}

/// Puts a run in the place of ours, if that is the same run. A section that cannot be read needs all of its own.
fn mend(cx: &mut Context, run: SignedRun, gathered: &mut Vec<SignedRun>) -> Result<()> {
    let (stream, before) = (run.stream.clone(), run.placement.before);
    let Some(position) = cx.store.history_after(&stream, before.place, 1)?.pop() else { return Ok(()) };
    match cx.store.history_if_kept(position) {
        Ok(ours) if ours.as_ref().is_some_and(|ours| ours.run.after == run.after.mark) => {
            let payload = cx.store.put_run(&run.bytes)?;
            cx.store.mend_run(position, run.entry(cx, payload).run)
        }
        Err(StoreError::Damaged(_)) => {
            let Some(section) = cx.store.sections_after(&stream, before.place, 1)?.pop() else { return Ok(()) };
            if gathered.last().is_none_or(|last| last.after.mark != before) {
                gathered.clear();
            }
            gathered.push(run);
            rebuild(cx, &stream, &section, gathered)
        }
        ours => ours.map(drop),
    }
}

fn rebuild(cx: &mut Context, stream: &StreamRef, section: &Section, gathered: &mut Vec<SignedRun>) -> Result<()> {
    if (gathered.len() as u64) < section.runs {
        return Ok(());
    }
    let runs = std::mem::take(gathered);
    if runs.last().is_some_and(|last| last.after.mark == section.after) {
        let mut entries = Vec::new();
        for run in &runs {
            let payload = cx.store.put_run(&run.bytes)?;
            entries.push(run.entry(cx, payload));
        }
        cx.store.mend_section(stream, section, entries)?;
    }
    Ok(())
}
