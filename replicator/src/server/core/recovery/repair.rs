//! Repairing one stream from one peer: its damaged runs first, and then, if it is broken, its fork.
//!
//! The fork is found by asking for runs from further and further back. Our branch is cut there and becomes dead
//! letters. The stream stays broken until it has the peer's history, so a repair that is cut short is only run again.

use std::collections::VecDeque;

use tidepost_queues::{DeadCause, Fault, PayloadOwner, RecoveryTables, Result, Section, Store, StoreError};
use tidepost_wire::{Answer, Life, Mark, Place, Question, ServerName, StreamRef, StreamRuns, StreamState};

use crate::api::RepairError;
use crate::server::core::base::{DeferredTask, Effects, Env, PeerError, Reply, Ticket};
use crate::server::core::history::{Fit, SignedRun, refold, signed, stand_by_own_branch, unbreak};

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

impl Repair {
    pub(crate) fn new(ticket: Ticket, stream: StreamRef, peer: ServerName, faults: Vec<Fault>, fifo_end: u64) -> Self {
        let phase = Phase::Mending(faults.into(), Vec::new());
        Self { ticket, stream, peer, fifo_end, theirs: Place::default(), has_skipped: false, phase }
    }

    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    pub(super) fn end(&mut self, store: &Store, out: &mut Effects, result: Result<Place, RepairError>) {
        out.reply(store, self.ticket, Reply::Repaired(result));
        self.phase = Phase::Ended;
    }

    fn is_hosted(&self, env: &Env) -> bool {
        self.stream.host == *env.name()
    }

    /// Does what needs no answer, and gives the next question if there is one.
    pub(super) fn work(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
    ) -> Result<Option<Question>> {
        let (stream, head) = (&self.stream, tables.stream_state(&self.stream)?);
        let after = match &self.phase {
            Phase::Mending(faults, _) if !faults.is_empty() => faults[0].from,
            Phase::Mending(..) if !tables.is_broken(stream)? => {
                out.defer(DeferredTask::ResetLinks(stream.clone()));
                self.end(tables, out, Ok(Place::default()));
                return Ok(None);
            }
            Phase::Mending(..)
                if self.is_hosted(env) && (tables.host_fifo().start < self.fifo_end || tables.staged_count() > 0) =>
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
                tables.history().keep_floor(stream, self.theirs)?;
                tables.history().begin_cutting(
                    stream,
                    if goes_on { StreamState { mark: *mark, life } } else { StreamState::start(stream) },
                    if self.has_skipped { DeadCause::PerhapsForked } else { DeadCause::Forked },
                )?;
                out.defer(DeferredTask::EraseBranch {
                    stream: stream.clone(),
                    ticket: self.ticket,
                    peer_head: self.theirs,
                });
                self.phase = Phase::Ended;
                return Ok(None);
            }
            Phase::Closing => return self.close(tables, env, out).map(|()| None),
            Phase::Ended => return Ok(None),
        };
        Ok(Some(Question::Runs { host: stream.host.clone(), after: vec![(stream.name.clone(), after)] }))
    }

    fn close(&mut self, tables: &mut RecoveryTables, env: &Env, out: &mut Effects) -> Result<()> {
        if tables.history().erase_aside(&self.stream, ASIDE)? == ASIDE
            || !refold(&mut tables.history(), env, out, &self.stream)?
        {
            tables.request_commit();
            return Ok(());
        }
        if self.is_hosted(env) {
            tables.count_fork();
            stand_by_own_branch(&mut tables.host(), env, out, &self.stream)?;
        } else {
            unbreak(&mut tables.history(), out, &self.stream)?;
        }
        out.defer(DeferredTask::ResetLinks(self.stream.clone()));
        self.end(tables, out, Ok(self.theirs));
        Ok(())
    }

    pub(super) fn take(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        answer: Answer,
    ) -> Result<(), PeerError> {
        let Answer::Runs(mut streams) = answer else {
            return Err(PeerError::protocol("an answer is not for its question"));
        };
        let StreamRuns { runs, head, more } = streams.pop().unwrap_or_default();
        let runs = signed(env, &self.stream, runs)?;
        let more = more && !runs.is_empty();
        self.theirs = head;
        if head.index == 0 {
            self.end(tables, out, Err(RepairError::NoCopy(self.peer.clone())));
            return Ok(());
        }
        self.phase = match std::mem::replace(&mut self.phase, Phase::Closing) {
            Phase::Mending(mut faults, mut gathered) => {
                let mut fault = faults.pop_front().expect("only a fault asks in this phase");
                let (from, to) = (fault.from, fault.to);
                for run in runs.into_iter().filter(|run| run.after.mark.place > from && run.after.mark.place <= to) {
                    fault.from = run.after.mark.place;
                    mend(tables, env, run, &mut gathered)?;
                }
                if more && from < fault.from && fault.from < to {
                    faults.push_front(fault)
                } else {
                    gathered.clear()
                }
                Phase::Mending(faults, gathered)
            }
            Phase::Seeking(asked, back) => self.seek(tables, env, out, (asked, back), runs, more)?,
            Phase::Walking(common, asked) => self.walk(tables, env, out, (common, asked), runs, more)?,
            phase => phase,
        };
        Ok(())
    }

    fn seek(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        (asked, back): (Place, u64),
        runs: Vec<SignedRun>,
        more: bool,
    ) -> Result<Phase> {
        let (head, start) = (tables.stream_state(&self.stream)?.mark.place, StreamState::start(&self.stream).mark);
        let first = runs.first().map(|run| run.placement.before);
        let is_ours = first.map(|mark| tables.passes_through(&self.stream, &mark)).transpose()?.flatten() == Some(true);
        if is_ours || asked == Place::default() {
            return self.walk(tables, env, out, (first.filter(|_| is_ours).unwrap_or(start), asked), runs, more);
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
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        (mut common, mut asked): (Mark, Place),
        runs: Vec<SignedRun>,
        more: bool,
    ) -> Result<Phase> {
        for run in runs {
            let head = tables.stream_state(&self.stream)?.mark;
            if run.after.mark.place <= asked {
                continue;
            }
            self.has_skipped |= run.placement.before != common && run.placement.before.place > asked;
            asked = run.after.mark.place;
            match run.classify(tables, &head, run.start.is_some())? {
                Fit::Repeat => (common, self.has_skipped) = (run.after.mark, false),
                Fit::Unverifiable => {}
                _ if common != head => return Ok(Phase::Cutting(common)),
                // The host sends a copy the rest by itself.
                _ if !self.is_hosted(env) => return Ok(Phase::Closing),
                Fit::Next | Fit::AfterGap => {
                    common = run.after.mark;
                    run.take_back(tables, env, out)?;
                }
                Fit::Early | Fit::Fork => return Ok(Phase::Closing),
            }
        }
        // A copy that goes further than its host has nowhere to go on from. A host may well go further than a copy.
        let is_ahead = !self.is_hosted(env) && common != tables.stream_state(&self.stream)?.mark;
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
fn mend(tables: &mut RecoveryTables, env: &Env, run: SignedRun, gathered: &mut Vec<SignedRun>) -> Result<()> {
    let (stream, before) = (run.stream.clone(), run.placement.before);
    let Some(position) = tables.history_after(&stream, before.place, 1)?.pop() else { return Ok(()) };
    match tables.history_entry(position) {
        Ok(ours) if ours.as_ref().is_some_and(|ours| ours.run.after == run.after.mark) => {
            let payload = tables.put_payload(PayloadOwner::History, &run.bytes)?;
            tables.history().mend_run(position, run.entry(env, payload).run)
        }
        Err(StoreError::Damaged(_)) => {
            let Some(section) = tables.sections_after(&stream, before.place, 1)?.pop() else { return Ok(()) };
            if gathered.last().is_none_or(|last| last.after.mark != before) {
                gathered.clear();
            }
            gathered.push(run);
            rebuild(tables, env, &stream, &section, gathered)
        }
        ours => ours.map(drop),
    }
}

fn rebuild(
    tables: &mut RecoveryTables,
    env: &Env,
    stream: &StreamRef,
    section: &Section,
    gathered: &mut Vec<SignedRun>,
) -> Result<()> {
    if (gathered.len() as u64) < section.runs {
        return Ok(());
    }
    let runs = std::mem::take(gathered);
    if runs.last().is_some_and(|last| last.after.mark == section.after) {
        let mut entries = Vec::new();
        for run in &runs {
            let payload = tables.put_payload(PayloadOwner::History, &run.bytes)?;
            entries.push(run.entry(env, payload));
        }
        tables.history().mend_section(stream, section, entries)?;
    }
    Ok(())
}
