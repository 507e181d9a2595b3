//! Comparing with one peer: its marks, then the history that lies beyond ours, then the deltas that it has kept.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_queues::{Broken, PendingPeer, RecoveredStream, RecoveryTables, Result, Store, BrokenUntil};
use tidepost_wire::{Answer, Mark, Place, Position, Question, ServerName, StreamName, StreamRef, StreamRuns};

use super::progress::{AWAITED, found_loss, peers_that_are};
use super::refill::stage;
use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::history::{Fit, SignedRun, mark_broken, signed};
use crate::server::core::host::lane_mark;

/// The streams in one question.
const STREAMS: usize = 256;
/// At a fork the Lamport clock leaps this far, so that every stamp of the other branch is below all that come later.
const LEAP: u64 = 1 << 32;

#[derive(Serialize, Deserialize)]
pub(crate) struct Comparison {
    peer: ServerName,
    /// The last name of the marks so far, until they have all come.
    marked: Option<Option<StreamName>>,
    /// The marks of the last page that are not in our history.
    foreign: VecDeque<(StreamName, Mark)>,
    /// The offset of the next page of lanes, and the stretches of the peer's sent log that we lack.
    lanes_from: Option<u64>,
    kept: VecDeque<Range<u64>>,
    /// Whether it takes history from beyond a gap, and whether it has left any.
    may_skip: bool,
    has_deferred: bool,
    /// What was committed after this may have been written since the loss.
    trusted: Position,
    /// Whether the peer has had notices that are not on record here.
    is_ahead: bool,
    /// Its copies that may be of a lost branch, and that can no longer be checked.
    pub(super) diverged: Vec<StreamName>,
}

impl Comparison {
    pub(crate) fn new(store: &Store, peer: &ServerName, is_ahead: bool) -> Self {
        let pending_peers = store.pending_peers().get(peer);
        let may_skip = matches!(pending_peers, Some(PendingPeer::Late | PendingPeer::Deferred));
        let trusted = pending_peers.map_or(Position(0), |_| store.trusted_position());
        let (foreign, kept) = Default::default();
        Self {
            peer: peer.clone(),
            marked: Some(None),
            foreign,
            lanes_from: Some(0),
            kept,
            may_skip,
            has_deferred: false,
            trusted,
            is_ahead,
            diverged: Vec::new(),
        }
    }

    /// Once it has no more questions: puts on record that the peer has been met, and tells whether that is for good.
    pub(crate) fn end(&self, tables: &mut RecoveryTables, out: &mut Effects) -> bool {
        tables.set_pending_peer(&self.peer, self.has_deferred.then_some(PendingPeer::Deferred));
        out.work_again();
        !self.has_deferred
    }

    /// `None` once it has ended.
    pub(crate) fn question(&mut self, store: &Store, env: &Env) -> Result<Option<Question>> {
        let (mut after, mut foreign) = (Vec::new(), VecDeque::new());
        // Another peer may have brought some of them meanwhile.
        while after.len() < STREAMS
            && let Some((name, mark)) = self.foreign.pop_front()
        {
            let stream = name.at(env.name());
            match store.passes_through(&stream, &mark)? {
                Some(false) => {
                    let just_before = Place { index: mark.place.index - 1, ..mark.place };
                    after.push((name.clone(), store.stream_state(&stream)?.mark.place.min(just_before)));
                    foreign.push_back((name, mark));
                }
                None if self.is_ahead && self.may_be_of_a_branch(store, &stream, mark.place)? => {
                    self.diverged.push(name)
                }
                Some(true) | None => {}
            }
        }
        foreign.append(&mut self.foreign);
        self.foreign = foreign;
        let runs = (!after.is_empty()).then(|| Question::Runs { host: env.name().clone(), after });
        let kept = self.kept.front().map(|offsets| Question::Kept { after: offsets.start, through: offsets.end });
        Ok(runs
            .or(self.marked.clone().map(|after| Question::Marks { after }))
            .or(kept)
            .or(self.lanes_from.map(|from| Question::Lanes { from })))
    }

    pub(crate) fn take(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        answer: Answer,
    ) -> Result<(), PeerError> {
        let unasked = "an answer is not for its question";
        match answer {
            Answer::Marks(marks) => {
                let names = self.marked.iter().flatten().chain(marks.iter().map(|(name, _)| name));
                ensure(self.foreign.is_empty() && names.is_sorted_by(|a, b| a < b), unasked)?;
                self.marked = marks.last().map(|(last, _)| Some(last.clone()));
                self.foreign = marks.into();
            }
            Answer::Runs(streams) => {
                ensure((1..=self.foreign.len()).contains(&streams.len()), unasked)?;
                let asked: Vec<_> = self.foreign.drain(..streams.len()).collect();
                for ((name, mark), runs) in asked.into_iter().zip(streams) {
                    if self.take_runs(tables, env, out, &name, runs)? {
                        self.foreign.push_front((name, mark));
                    }
                }
            }
            Answer::Lanes { lanes, next } => {
                ensure(self.kept.is_empty() && (next.is_none() || next > self.lanes_from), unasked)?;
                self.lanes_from = next;
                for lane in lanes {
                    let admitted = lane_mark(tables, env, &self.peer, lane.lane)?;
                    if lane.sent > lane.settled.max(admitted) && tables.recovering().is_some() {
                        tables.set_in_doubt(&self.peer, lane.lane.delta(lane.sent));
                    }
                    let offsets = lane.start.saturating_add(admitted)..lane.start.saturating_add(lane.settled);
                    self.kept.extend(Some(offsets).filter(|offsets| !offsets.is_empty()));
                }
            }
            Answer::Kept { batches, reached } => {
                let offsets = self
                    .kept
                    .pop_front()
                    .filter(|offsets| reached > offsets.start)
                    .ok_or(PeerError::protocol(unasked))?;
                batches
                    .into_iter()
                    .try_for_each(|(bytes, sealed)| stage(tables, env, out, &self.peer, bytes, sealed))?;
                if reached < offsets.end {
                    self.kept.push_front(reached..offsets.end);
                }
            }
        }
        Ok(())
    }

    /// Whether nothing has been written since the loss to a stream that stands at `head`, of which `recovered` came back.
    fn is_untouched(
        &self,
        store: &Store,
        stream: &StreamRef,
        head: Place,
        recovered: &RecoveredStream,
    ) -> Result<bool> {
        Ok(head.index == recovered.index || store.position_through(stream, head)? <= self.trusted)
    }

    /// A copy of an earlier incarnation is about to be deleted, whichever branch it is of.
    fn may_be_of_a_branch(&self, store: &Store, stream: &StreamRef, copy: Place) -> Result<bool> {
        let (head, recovered) = (store.stream_state(stream)?.mark.place, store.recovered(stream)?);
        Ok(copy.since == head.since
            && copy.index > recovered.index
            && !self.is_untouched(store, stream, head, &recovered)?)
    }

    /// Whether a run beyond a gap has to wait, since another peer may have some of what lies between.
    fn defers(&self, tables: &mut RecoveryTables, env: &Env, run: &SignedRun, head: Place) -> Result<bool> {
        let from = run.placement.before.place;
        let is_awaited =
            |other: &ServerName| *other != self.peer && peers_that_are(tables, &env, AWAITED).any(|peer| peer == other);
        if tables
            .recovered(&run.stream)?
            .nearest_resume
            .is_some_and(|(place, other)| head < place && place < from && is_awaited(&other))
        {
            return Ok(true);
        }
        tables.update_recovered(&run.stream, |recovered| recovered.nearest_resume = Some((from, self.peer.clone())))?;
        Ok(!self.may_skip)
    }

    /// Tells whether there is more to ask for.
    fn take_runs(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        name: &StreamName,
        runs: StreamRuns,
    ) -> Result<bool, PeerError> {
        let (stream, StreamRuns { runs, head: theirs, more }) = (name.at(env.name()), runs);
        let runs = signed(env, &stream, runs)?;
        let last = runs.last().map(|run| run.after.mark);
        for run in runs {
            let (head, recovered) = (tables.stream_state(&stream)?.mark, tables.recovered(&stream)?);
            let fit = run.classify(tables, &head, run.start.is_some())?;
            if matches!(fit, Fit::Repeat | Fit::Unverifiable) {
                continue;
            } else if run.placement.lamport <= recovered.abandoned_lamport {
                return Ok(false);
            }
            let goes_on = fit == Fit::Next
                || (fit == Fit::AfterGap && self.is_untouched(tables, &stream, head.place, &recovered)?);
            if !goes_on || tables.is_broken(&stream)? {
                return self.fork(tables, out, &run, theirs).map(|()| false).map_err(PeerError::Store);
            }
            found_loss(tables, env, out, &self.peer);
            if fit == Fit::AfterGap && !run.lacks_nothing() && self.defers(tables, env, &run, head.place)? {
                self.has_deferred = true;
                return Ok(false);
            }
            run.take_back(tables, env, out)?;
        }
        Ok(more
            && last.is_none_or(|last| tables.stream_state(&stream).is_ok_and(|state| state.mark.place >= last.place)))
    }

    /// The peer has shown our signature on another history than ours.
    fn fork(
        &self,
        tables: &mut RecoveryTables,
        out: &mut Effects,
        SignedRun { stream, after, placement, .. }: &SignedRun,
        theirs: Place,
    ) -> Result<()> {
        // What origins have kept of that branch is not lost. It wins or becomes dead letters with the branch.
        tables.observe_lamport(placement.lamport + LEAP);
        let resumed_at = tables.lamport();
        tables.update_recovered(stream, |recovered| {
            (recovered.forked, recovered.resumed_at) = (recovered.forked.max(theirs.index), resumed_at)
        })?;
        let (peer, version) = (&self.peer, after.mark.place.version);
        let reason = format!(
            "{peer} holds another history of it, through version {version} or later, which this server signed before it lost data"
        );
        mark_broken(
            &mut tables.history(),
            out,
            &Broken { stream: stream.clone(), reason, until: BrokenUntil::Agrees(peer.clone()) },
        )
    }
}
