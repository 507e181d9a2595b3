//! Repairing one stream from one peer, at an operator's request.
//!
//! A [`Repair`] first has the stream's damaged runs (groups of consecutive deltas, or writes)
//! replaced. If the stream is broken, which means that its history has forked from the peer's, the
//! repair then makes the peer's branch win. It asks for runs from further and further back until it
//! finds a common mark, which is a place with the same history hash at both servers. It walks
//! forward from there to the fork, and cuts off the local branch, whose deltas are kept for an
//! operator as dead letters.
//!
//! Over a link, the connection carries the questions, and the operator's request gets one reply.
//! Through relays or bundles a round trip may take days, so the repair is *stored* between its
//! steps, and no request waits for it. The stream stays broken until the two histories agree, so an
//! interrupted repair can simply be run again.

use serde::{Deserialize, Serialize};
use tidepost_queues::{DeadCause, Fault, RecoveryTables, Result, Store};
use tidepost_wire::{
    Answer, Life, Mark, Place, Question, ServerName, StreamRef, StreamRuns, StreamState,
};

use super::compare::WRONG_ANSWER;
use super::mend::Mender;
use super::take_back::take_back;
use crate::api::RepairError;
use crate::server::core::base::{DeferredTask, Effects, Env, PeerError, Reply, Ticket};
use crate::server::core::history::{
    Fit, SignedRun, keep_own_branch, replay_state, unbreak, verify_runs,
};

/// Each search for a common mark goes this many times as far back as the one before.
const STRIDE: u64 = 16;
/// A stored repair begins its search this many versions back, to save round trips.
const STORED_FIRST_REACH: u64 = 1024;
/// The most runs that one step erases, of those that a follower set aside while the stream was
/// broken.
const ERASED_PER_STEP: usize = 2048;

/// The progress of one repair. The order of the fields, and of the phases, is part of the disk
/// format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Repair {
    /// The operator's request, which a stored repair does not have.
    #[serde(skip)]
    ticket: Option<Ticket>,
    stream: StreamRef,
    peer: ServerName,
    /// The end of the host's inbound queue when the repair began. The search for a fork waits until
    /// all entries before it are applied, since they may have been accepted before the stream
    /// broke.
    fifo_end: u64,
    /// Whether the repair goes on after the mending if the stream is broken.
    resolves_fork: bool,
    /// Where the peer's copy ends, by its last answer.
    peer_head: Place,
    /// Whether the peer lacks some of its history after the last common mark. The deltas that are
    /// cut off here may then be part of its history after all.
    has_skipped: bool,
    /// How many versions before the end of the history here the search for a common mark begins.
    first_reach: u64,
    phase: Phase,
}

/// The steps of a repair, in order.
#[derive(Serialize, Deserialize)]
enum Phase {
    /// Damaged runs are being replaced.
    Mending(Mender),
    /// No common mark is known. The runs after `from` are asked for, `versions_back` before the end
    /// of the shorter history.
    Seeking { from: Place, versions_back: u64 },
    /// The peer's runs are being compared with the history here, one by one.
    Walking(Walk),
    /// The two histories part after this mark, so the local one is to be cut there.
    Cutting(Mark),
    /// The histories agree, and the stream is to be put back into service.
    Closing,
    /// The repair is over, and has failed if there is an error.
    #[serde(skip)]
    Ended(Option<RepairError>),
}

/// How far the peer's runs have been compared.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Walk {
    /// The last mark that both histories are known to pass through.
    common: Mark,
    /// The end of the last run that has been looked at. The runs after it are asked for next.
    from: Place,
}

impl Repair {
    /// Begins a repair. `faults` are the damaged ranges that a check of the stream has found.
    /// Without a `ticket` it is a stored repair.
    pub(crate) fn new(
        ticket: Option<Ticket>,
        stream: StreamRef,
        peer: ServerName,
        faults: Vec<Fault>,
        fifo_end: u64,
        resolves_fork: bool,
    ) -> Self {
        let phase = Phase::Mending(Mender::new(faults));
        Self {
            ticket,
            stream,
            peer,
            fifo_end,
            resolves_fork,
            peer_head: Place::default(),
            has_skipped: false,
            first_reach: if ticket.is_some() { 0 } else { STORED_FIRST_REACH },
            phase,
        }
    }

    pub(crate) fn ticket(&self) -> Option<Ticket> {
        self.ticket
    }

    pub(crate) fn stream(&self) -> &StreamRef {
        &self.stream
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// Why the repair has failed, if it has ended so.
    pub(crate) fn error(&self) -> Option<&RepairError> {
        match &self.phase {
            Phase::Ended(error) => error.as_ref(),
            _ => None,
        }
    }

    /// Whether the mending is over, and the repair is at work on a fork.
    pub(crate) fn is_at_fork(&self) -> bool {
        !matches!(self.phase, Phase::Mending(_) | Phase::Ended(_))
    }

    /// Forgets what has been found of the fork, because the history here has changed.
    pub(crate) fn search_again(&mut self) {
        self.has_skipped = false;
        self.phase = Phase::Mending(Mender::new(Vec::new()));
    }

    /// Replies to the operator. A success has the end of the peer's history, or the zero place if
    /// the stream was only mended.
    pub(crate) fn end(
        &mut self,
        store: &Store,
        out: &mut Effects,
        result: Result<Place, RepairError>,
    ) {
        self.phase = Phase::Ended(result.clone().err());
        if let Some(ticket) = self.ticket {
            out.reply(store, ticket, Reply::Repaired(result));
        }
    }

    /// Whether this server is the stream's host, the server that orders its writes.
    fn is_hosted(&self, env: &Env) -> bool {
        self.stream.host == *env.name()
    }

    /// Does the work that needs no answer, and gives the next question if there is one.
    pub(crate) fn work(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
    ) -> Result<Option<Question>> {
        let state = tables.stream_state(&self.stream)?;
        let wanted_after = match &self.phase {
            Phase::Mending(mender) => match mender.wanted_after() {
                Some(place) => Some(place),
                None => self.finish_mending(tables, env, out, state.mark.place)?,
            },
            Phase::Seeking { from, .. } | Phase::Walking(Walk { from, .. }) => Some(*from),
            Phase::Cutting(common) => {
                self.cut(tables, out, state, *common)?;
                None
            }
            Phase::Closing => {
                self.close(tables, env, out)?;
                None
            }
            Phase::Ended(_) => None,
        };
        let StreamRef { host, name } = &self.stream;
        Ok(wanted_after
            .map(|place| Question::Runs { host: host.clone(), after: vec![(name.clone(), place)] }))
    }

    /// Ends the repair if the stream is not broken, and otherwise begins the search for its fork
    /// as soon as it may. Gives the place after which the search first asks for runs.
    fn finish_mending(
        &mut self,
        store: &Store,
        env: &Env,
        out: &mut Effects,
        head: Place,
    ) -> Result<Option<Place>> {
        if !self.resolves_fork || !store.is_broken(&self.stream)? {
            out.defer(DeferredTask::ResetLinks(self.stream.clone()));
            self.end(store, out, Ok(Place::default()));
            return Ok(None);
        }
        // Staged batches, which a recovery got back, wait to be applied too.
        let has_unapplied_deltas =
            store.host_fifo().start < self.fifo_end || store.staged_count() > 0;
        if self.is_hosted(env) && has_unapplied_deltas {
            return Ok(None);
        }
        let versions_back = self.first_reach;
        let from = match head.version.checked_sub(versions_back) {
            Some(_) if versions_back == 0 => Place { index: head.index.saturating_sub(1), ..head },
            Some(version) => Place { version, index: 0, ..head },
            None => Place::default(),
        };
        self.phase = Phase::Seeking { from, versions_back };
        Ok(Some(from))
    }

    /// Begins to erase the history after `common`. The core finishes that, and replies to the
    /// request, which is then made again. A stored repair goes on by itself.
    fn cut(
        &mut self,
        tables: &mut RecoveryTables,
        out: &mut Effects,
        state: StreamState,
        common: Mark,
    ) -> Result<()> {
        let stream = &self.stream;
        let is_in_present_incarnation =
            common.place.index > 0 && common.place.since == state.mark.place.since;
        let kept = if is_in_present_incarnation {
            // Nothing follows a close, so any close is in the part that is cut off.
            let life = state.life.map(|life| Life { closed: false, ..life });
            StreamState { mark: common, life }
        } else {
            StreamState::start(stream)
        };
        let cause = if self.has_skipped { DeadCause::PerhapsForked } else { DeadCause::Forked };
        tables.history().keep_floor(stream, self.peer_head)?;
        tables.history().begin_cutting(stream, kept, cause)?;
        out.defer(DeferredTask::EraseBranch {
            stream: stream.clone(),
            ticket: self.ticket,
            peer_head: self.peer_head,
        });
        if self.ticket.is_some() {
            self.phase = Phase::Ended(None);
        } else {
            // What is left of the history here is the peer's too.
            self.first_reach = 0;
            self.search_again();
        }
        Ok(())
    }

    /// Takes a bounded step in cleaning up, and puts the stream back into service after the last.
    fn close(&mut self, tables: &mut RecoveryTables, env: &Env, out: &mut Effects) -> Result<()> {
        let has_more_to_erase =
            tables.history().erase_aside(&self.stream, ERASED_PER_STEP)? == ERASED_PER_STEP;
        if has_more_to_erase || !replay_state(&mut tables.history(), env, out, &self.stream)? {
            // The end of the commit brings the next step.
            tables.request_commit();
            return Ok(());
        }
        if self.is_hosted(env) {
            tables.count_fork();
            keep_own_branch(&mut tables.host(), env, out, &self.stream)?;
        } else {
            unbreak(&mut tables.history(), out, &self.stream)?;
        }
        out.defer(DeferredTask::ResetLinks(self.stream.clone()));
        self.end(tables, out, Ok(self.peer_head));
        Ok(())
    }

    /// Takes the answer to the question that [`Self::work`] gave last.
    pub(crate) fn take(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        answer: Answer,
    ) -> Result<(), PeerError> {
        let Answer::Runs(mut streams) = answer else {
            return Err(PeerError::protocol(WRONG_ANSWER));
        };
        let StreamRuns { runs, head, more } = streams.pop().unwrap_or_default();
        let runs = verify_runs(env, &self.stream, runs)?;
        let more = more && !runs.is_empty();
        self.peer_head = head;
        if head.index == 0 {
            self.end(tables, out, Err(RepairError::NoCopy(self.peer.clone())));
            return Ok(());
        }
        match self.phase {
            Phase::Mending(ref mut mender) => {
                mender.take(&mut tables.history(), env, runs, more)?
            }
            Phase::Seeking { from, versions_back } => {
                self.phase = match self.common_start(tables, from, &runs)? {
                    Some(common) => {
                        self.walk(tables, env, out, Walk { common, from }, runs, more)?
                    }
                    None => self.seek_further(tables, versions_back)?,
                };
            }
            Phase::Walking(walk) => self.phase = self.walk(tables, env, out, walk, runs, more)?,
            Phase::Cutting(_) | Phase::Closing | Phase::Ended(_) => {}
        }
        Ok(())
    }

    /// A mark at or before the start of `runs` that is known to be in both histories. `from` is the
    /// place after which the runs were asked for.
    fn common_start(&self, store: &Store, from: Place, runs: &[SignedRun]) -> Result<Option<Mark>> {
        if let Some(first) = runs.first()
            && store.passes_through(&self.stream, &first.placement.before)? == Some(true)
        {
            return Ok(Some(first.placement.before));
        }
        // Every history of the stream begins with the same mark.
        Ok((from == Place::default()).then(|| StreamState::start(&self.stream).mark))
    }

    /// The next search for a common mark, after one that went `versions_back`. It starts from the
    /// very beginning once it has passed that, or if the two servers have different incarnations.
    fn seek_further(&self, store: &Store, versions_back: u64) -> Result<Phase> {
        let head = store.stream_state(&self.stream)?.mark.place;
        let versions_back = (versions_back * STRIDE).max(1);
        let from = match head.version.min(self.peer_head.version).checked_sub(versions_back) {
            Some(version) if head.since == self.peer_head.since => {
                Place { version, index: 0, ..head }
            }
            _ => Place::default(),
        };
        Ok(Phase::Seeking { from, versions_back })
    }

    /// Compares the peer's `runs` with the history here, and gives the next phase. A host also
    /// commits those that continue its history.
    fn walk(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        mut walk: Walk,
        runs: Vec<SignedRun>,
        more: bool,
    ) -> Result<Phase> {
        for run in runs {
            let head = tables.stream_state(&self.stream)?.mark;
            if run.after.mark.place <= walk.from {
                continue;
            }
            self.has_skipped |=
                run.placement.before != walk.common && run.placement.before.place > walk.from;
            walk.from = run.after.mark.place;
            match run.classify(tables, &head, run.start.is_some())? {
                Fit::Repeat => {
                    walk.common = run.after.mark;
                    self.has_skipped = false;
                }
                Fit::Unverifiable => {}
                _ if walk.common != head => return Ok(Phase::Cutting(walk.common)),
                // A follower gets the rest from the host in the usual way.
                _ if !self.is_hosted(env) => return Ok(Phase::Closing),
                Fit::Next | Fit::AfterGap => {
                    walk.common = run.after.mark;
                    take_back(tables, env, out, run, env.steady())?;
                }
                Fit::Early | Fit::Fork => return Ok(Phase::Closing),
            }
        }
        // A host may have more history than a follower, but a follower's surplus must be cut off.
        let has_surplus =
            !self.is_hosted(env) && walk.common != tables.stream_state(&self.stream)?.mark;
        Ok(if more {
            Phase::Walking(walk)
        } else if has_surplus {
            Phase::Cutting(walk.common)
        } else {
            Phase::Closing
        })
    }
}
