//! Comparing with one peer, to get back all that it has and this server has lost.
//!
//! This server is the host here: it orders the streams in question. A [`Comparison`] is a series of
//! questions, which its caller carries over a link or through relays:
//!
//! 1. The peer's marks, a page at a time. A mark is the place where its copy of a stream ends, with
//!    the hash of the history up to there.
//! 2. For each mark that is not in the history here, the runs (consecutive deltas, or writes) that
//!    lie beyond ours. They are committed at once, or show that the history has forked.
//! 3. The peer's lanes, which are the numbered sequences of deltas that it has sent here.
//! 4. For each lane, the deltas that it has kept and this server lacks. They are *staged*: stored,
//!    to be applied again when the recovery ends.
//!
//! No history or delta is taken back without this server's own signature. An answer's kind is not
//! checked against the question. The peer gets a protocol error for an answer that is out of order,
//! or that brings runs or batches which are not wanted.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_queues::{
    Broken, BrokenUntil, PendingPeer, RecoveredStream, RecoveryTables, Result, Store,
};
use tidepost_wire::{
    Ages, Answer, KeptLane, Mark, Place, Position, Question, SealedOutcomes, ServerName,
    StreamName, StreamRef, StreamRuns,
};

use super::ages::ReturnedAges;
use super::early_replay::{is_too_far_ahead, note_history_returning, note_staged};
use super::progress::{found_loss, may_return_history, own_verifier};
use super::stage::stage;
use super::take_back::take_back;
use crate::server::core::base::{Effects, Env, PeerError, ensure};
use crate::server::core::history::{Fit, SignedRun, mark_broken, verify_runs};
use crate::server::core::host::lane_mark;

/// The most streams whose runs one question asks for.
const STREAMS_PER_QUESTION: usize = 256;
/// At a fork the Lamport clock moves this far ahead, so that every stamp on the other branch is
/// below all stamps that come later.
const LAMPORT_LEAP: u64 = 1 << 32;
/// The protocol error for an answer that is out of order or brings what is not wanted.
pub(super) const WRONG_ANSWER: &str = "an answer is not for its question";

/// How far the peer's marks have been read. The order of the variants is part of the disk format.
#[derive(Serialize, Deserialize)]
enum MarksCursor {
    Done,
    /// The next page begins after this stream, or with the first stream if there is none.
    After(Option<StreamName>),
}

/// The progress of a comparison with one peer. A comparison through relays is stored, so the order
/// of the fields is part of the disk format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Comparison {
    peer: ServerName,
    marks: MarksCursor,
    /// The marks of the last page that have not been found in the history here.
    unknown_marks: VecDeque<(StreamName, Mark)>,
    /// The offset in the peer's sent log (its stored queue of deltas for this server) of the next
    /// page of lanes, or `None` after the last page.
    lanes_from: Option<u64>,
    /// The ranges of offsets in the peer's sent log that this server lacks.
    wanted_offsets: VecDeque<Range<u64>>,
    /// Whether history from beyond a gap may be taken. It may once the other peers have been asked.
    may_skip: bool,
    /// Whether history from beyond a gap has been left for a later comparison.
    has_deferred: bool,
    /// Anything committed after this position may have been written since the loss.
    trusted: Position,
    /// Whether the peer has had commit notices (this server's signed statements that history is on
    /// its disk) that are not on record here.
    peer_is_ahead: bool,
    /// The streams whose copies at the peer may be of a lost branch, and can no longer be checked.
    diverged: Vec<StreamName>,
}

/// Asking.
impl Comparison {
    pub(crate) fn new(store: &Store, peer: &ServerName, peer_is_ahead: bool) -> Self {
        let pending = store.pending_peers().get(peer);
        // A peer that has been compared with may connect again before the recovery ends.
        let is_in_recovery = pending.is_some() || store.recovering().is_some();
        Self {
            peer: peer.clone(),
            marks: MarksCursor::After(None),
            unknown_marks: VecDeque::new(),
            lanes_from: Some(0),
            wanted_offsets: VecDeque::new(),
            may_skip: matches!(pending, Some(PendingPeer::Late | PendingPeer::Deferred)),
            has_deferred: false,
            // Outside a recovery the time of any loss is unknown.
            trusted: if is_in_recovery { store.trusted_position() } else { Position(0) },
            peer_is_ahead,
            diverged: Vec::new(),
        }
    }

    /// Whether the next question has to wait, because there is no room for its answer.
    pub(crate) fn waits_for_room(&self, store: &Store, env: &Env) -> bool {
        !self.wanted_offsets.is_empty() && is_too_far_ahead(store, env, &self.peer)
    }

    /// The next question, or `None` if the caller is now to call [`Self::end`].
    pub(crate) fn question(&mut self, store: &Store, env: &Env) -> Result<Option<Question>> {
        let after = self.streams_to_ask_for(store, env)?;
        if !after.is_empty() {
            return Ok(Some(Question::Runs { host: env.name().clone(), after }));
        }
        if let MarksCursor::After(after) = &self.marks {
            return Ok(Some(Question::Marks { after: after.clone() }));
        }
        // The peer will be asked again, and its batches could not be applied before that.
        if self.has_deferred {
            return Ok(None);
        }
        if let Some(offsets) = self.wanted_offsets.front() {
            return Ok(Some(Question::Kept { after: offsets.start, through: offsets.end }));
        }
        Ok(self.lanes_from.map(|from| Question::Lanes { from }))
    }

    /// The next streams whose marks are not in the history here, each with the place after which
    /// its runs are wanted. Their marks are left at the front of `unknown_marks`, in the same
    /// order. Each mark is checked only now, since another peer may have brought its history
    /// meanwhile.
    fn streams_to_ask_for(&mut self, store: &Store, env: &Env) -> Result<Vec<(StreamName, Place)>> {
        let mut streams = Vec::new();
        let mut still_unknown = VecDeque::new();
        while streams.len() < STREAMS_PER_QUESTION
            && let Some((name, mark)) = self.unknown_marks.pop_front()
        {
            let stream = name.at(env.name());
            match store.passes_through(&stream, &mark)? {
                Some(true) => {}
                Some(false) => {
                    // If the history here is the longer, the peer's last run is what shows the
                    // fork.
                    let just_before = Place { index: mark.place.index - 1, ..mark.place };
                    let head = store.stream_state(&stream)?.mark.place;
                    streams.push((name.clone(), head.min(just_before)));
                    still_unknown.push_back((name, mark));
                }
                // That part of the history is trimmed or unreadable here.
                None => {
                    if self.peer_is_ahead
                        && self.may_be_of_lost_branch(store, &stream, mark.place)?
                    {
                        self.diverged.push(name);
                    }
                }
            }
        }
        still_unknown.append(&mut self.unknown_marks);
        self.unknown_marks = still_unknown;
        Ok(streams)
    }

    /// The deltas that the peer is known to have, and that have yet to come back.
    pub(super) fn deltas_left(&self, store: &Store, env: &Env) -> Result<u64> {
        let mut left = 0u64;
        for (name, mark) in &self.unknown_marks {
            let head = store.stream_state(&name.at(env.name()))?.mark.place;
            left = left.saturating_add(mark.place.index.saturating_sub(head.index));
        }
        let kept = self.wanted_offsets.iter().map(|offsets| offsets.end - offsets.start);
        Ok(kept.fold(left, u64::saturating_add))
    }

    /// Takes the streams whose copies the peer is to be told have diverged.
    pub(super) fn take_diverged(&mut self) -> Vec<StreamName> {
        mem::take(&mut self.diverged)
    }

    /// Records that the peer has been compared with. Returns `false` if some of its history was
    /// deferred, so that it must be asked again.
    pub(crate) fn end(&self, tables: &mut RecoveryTables, out: &mut Effects) -> bool {
        tables.set_pending_peer(&self.peer, self.has_deferred.then_some(PendingPeer::Deferred));
        out.work_again();
        !self.has_deferred
    }

    /// Whether nothing has been written since the loss to a stream that ends at `head`.
    fn is_untouched(
        &self,
        store: &Store,
        stream: &StreamRef,
        head: Place,
        recovered: &RecoveredStream,
    ) -> Result<bool> {
        Ok(head.index == recovered.index || store.position_through(stream, head)? <= self.trusted)
    }

    /// Whether a copy that ends at `copy` may hold history which this server lost and then wrote
    /// over. A copy of an earlier incarnation does not count, since it is about to be deleted in
    /// any case.
    fn may_be_of_lost_branch(
        &self,
        store: &Store,
        stream: &StreamRef,
        copy: Place,
    ) -> Result<bool> {
        let head = store.stream_state(stream)?.mark.place;
        let recovered = store.recovered(stream)?;
        Ok(copy.since == head.since
            && copy.index > recovered.index
            && !self.is_untouched(store, stream, head, &recovered)?)
    }
}

/// Taking answers.
impl Comparison {
    /// Takes the answer to the last question.
    pub(crate) fn take(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        answer: Answer,
        ages: Ages,
    ) -> Result<(), PeerError> {
        let mut ages = ReturnedAges::new(ages);
        match answer {
            Answer::Marks(marks) => self.take_marks(marks),
            Answer::Runs(streams) => {
                ensure((1..=self.unknown_marks.len()).contains(&streams.len()), WRONG_ANSWER)?;
                let asked: Vec<_> = self.unknown_marks.drain(..streams.len()).collect();
                for ((name, mark), runs) in asked.into_iter().zip(streams) {
                    let stream = name.at(env.name());
                    let ages = ages.take(runs.runs.len());
                    let has_more = self.take_runs(tables, env, out, &stream, runs, ages)?;
                    if has_more {
                        self.unknown_marks.push_front((name, mark));
                    }
                }
                Ok(())
            }
            Answer::Lanes { lanes, next } => self.take_lanes(tables, env, lanes, next),
            Answer::Kept { batches, reached } => {
                self.take_kept(tables, env, out, batches, reached, ages)
            }
        }
    }

    /// Takes a page of marks. The names must rise from page to page, so that the paging moves on.
    fn take_marks(&mut self, marks: Vec<(StreamName, Mark)>) -> Result<(), PeerError> {
        let previous = match &self.marks {
            MarksCursor::After(name) => name.as_ref(),
            MarksCursor::Done => None,
        };
        let names = previous.into_iter().chain(marks.iter().map(|(name, _)| name));
        ensure(self.unknown_marks.is_empty() && names.is_sorted_by(|a, b| a < b), WRONG_ANSWER)?;
        self.marks = match marks.last() {
            Some((last, _)) => MarksCursor::After(Some(last.clone())),
            None => MarksCursor::Done,
        };
        self.unknown_marks = marks.into();
        Ok(())
    }

    /// Takes a page of lanes, and notes which of their deltas to ask for.
    fn take_lanes(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        lanes: Vec<KeptLane>,
        next: Option<u64>,
    ) -> Result<(), PeerError> {
        ensure(
            self.wanted_offsets.is_empty() && (next.is_none() || next > self.lanes_from),
            WRONG_ANSWER,
        )?;
        self.lanes_from = next;
        note_staged(tables, &self.peer, 0);
        for lane in lanes {
            let admitted = lane_mark(tables, env, &self.peer, lane.lane)?;
            // A delta that was sent and has no outcome may have committed in what was lost. Its
            // origin may come only after the recovery has ended.
            let has_lost_data = tables.recovering().is_some() || tables.has_recovered();
            if lane.sent > lane.settled.max(admitted) && has_lost_data {
                tables.set_in_doubt(&self.peer, lane.lane.delta(lane.sent), lane.start);
            }
            let offsets =
                lane.start.saturating_add(admitted)..lane.start.saturating_add(lane.settled);
            if !offsets.is_empty() {
                self.wanted_offsets.push_back(offsets);
            }
        }
        Ok(())
    }

    /// Stages the kept batches of the first wanted range, which the answer covers through
    /// `reached`.
    fn take_kept(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        batches: Vec<(Bytes, SealedOutcomes)>,
        reached: u64,
        mut ages: ReturnedAges,
    ) -> Result<(), PeerError> {
        let Some(offsets) =
            self.wanted_offsets.pop_front().filter(|offsets| reached > offsets.start)
        else {
            return Err(PeerError::protocol(WRONG_ANSWER));
        };
        let mut highest_stamp = None;
        for (bytes, sealed) in batches {
            let stamp = stage(tables, env, out, &self.peer, bytes, sealed, ages.take(1))?;
            highest_stamp = highest_stamp.max(stamp);
        }
        note_staged(tables, &self.peer, highest_stamp.unwrap_or(0));
        if reached < offsets.end {
            self.wanted_offsets.push_front(reached..offsets.end);
        }
        Ok(())
    }

    /// Commits the runs that continue `stream`, and tells whether there are more to ask for.
    fn take_runs(
        &mut self,
        tables: &mut RecoveryTables,
        env: &Env,
        out: &mut Effects,
        stream: &StreamRef,
        answer: StreamRuns,
        mut ages: ReturnedAges,
    ) -> Result<bool, PeerError> {
        let StreamRuns { runs, head: peer_head, more } = answer;
        let runs = verify_runs(env, stream, runs)?;
        let answer_end = runs.last().map(|run| run.after.mark.place);
        for run in runs {
            let committed_at = ages.next_commit_time(env, run.placement.time);
            let head = tables.stream_state(stream)?.mark;
            let recovered = tables.recovered(stream)?;
            let fit = run.classify(tables, &head, run.start.is_some())?;
            if matches!(fit, Fit::Repeat | Fit::Unverifiable) {
                continue;
            }
            let is_of_abandoned_branch = run.placement.lamport <= recovered.abandoned_lamport;
            if is_of_abandoned_branch {
                return Ok(false);
            }
            // `verify_runs` has accepted every key that a pending peer's history may have.
            let is_pending = tables.pending_peers().contains_key(&self.peer);
            if !is_pending && !run.is_noticed_by(&mut own_verifier(tables, env, &self.peer)) {
                let detail = format!("history of {stream} that only a lost key has signed");
                out.report_refusal(Some(&self.peer), "removed_key", detail);
                return Ok(false);
            }
            let continues_stream = fit == Fit::Next
                || (fit == Fit::AfterGap
                    && self.is_untouched(tables, stream, head.place, &recovered)?);
            if !continues_stream || tables.is_broken(stream)? {
                self.record_fork(tables, out, &run, peer_head)?;
                return Ok(false);
            }
            found_loss(tables, env, out, &self.peer);
            note_history_returning(tables, &self.peer);
            let leaves_gap =
                (fit == Fit::AfterGap && !run.lacks_nothing()) || run.erased_through() > 0;
            if leaves_gap && self.defer_gap(tables, env, &run, head.place)? {
                self.has_deferred = true;
                return Ok(false);
            }
            take_back(tables, env, out, run, committed_at)?;
        }
        // The next question starts from the stream's end here. If that lies before the end of this
        // answer, asking again would only bring the same runs.
        let head = tables.stream_state(stream)?.mark.place;
        Ok(more && answer_end.is_none_or(|end| head >= end))
    }

    /// Tells whether a run beyond a gap has to wait, since another peer may have some of what lies
    /// between. Unless an awaited peer resumes earlier, this one is recorded as the earliest.
    fn defer_gap(
        &self,
        tables: &mut RecoveryTables,
        env: &Env,
        run: &SignedRun,
        head: Place,
    ) -> Result<bool> {
        let resumes_at = run.records_from();
        if let Some((place, other)) = tables.recovered(&run.stream)?.nearest_resume
            && head < place
            && place < resumes_at
            && other != self.peer
            && may_return_history(tables, env, &other)
        {
            return Ok(true);
        }
        let nearest = (resumes_at, self.peer.clone());
        tables
            .update_recovered(&run.stream, |recovered| recovered.nearest_resume = Some(nearest))?;
        Ok(!self.may_skip)
    }

    /// Marks the stream as broken, which stops it until the fork is repaired, because `run` has
    /// this server's signature and conflicts with the history here. The peer's branch ends at
    /// `peer_head`.
    fn record_fork(
        &self,
        tables: &mut RecoveryTables,
        out: &mut Effects,
        run: &SignedRun,
        peer_head: Place,
    ) -> Result<()> {
        // The deltas that origins have kept of the other branch must not be applied again as if
        // they were lost. A repair either takes that branch whole, or makes dead letters of it.
        tables.observe_lamport(run.placement.lamport + LAMPORT_LEAP);
        let resumed_at = tables.lamport();
        tables.update_recovered(&run.stream, |recovered| {
            recovered.forked = recovered.forked.max(peer_head.index);
            recovered.resumed_at = resumed_at;
        })?;
        let peer = &self.peer;
        let version = run.after.mark.place.version;
        let reason = format!(
            "{peer} holds another history of it, through version {version} or later, which this \
             server signed before it lost data"
        );
        let broken =
            Broken { stream: run.stream.clone(), reason, until: BrokenUntil::Agrees(peer.clone()) };
        mark_broken(&mut tables.history(), out, &broken)
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{Hash, LaneId, encode};

    use super::*;
    use crate::server::core::base::testing::Fixture;

    /// The server `north`, which has no streams, and its comparison with `south`.
    struct Asker {
        fixture: Fixture,
        comparison: Comparison,
    }

    impl Asker {
        fn new() -> Self {
            let fixture = Fixture::new("north");
            let peer_is_ahead = false;
            let comparison =
                Comparison::new(&fixture.store, &"south".parse().unwrap(), peer_is_ahead);
            Self { fixture, comparison }
        }

        fn question(&mut self) -> Option<Question> {
            self.comparison.question(&self.fixture.store, &self.fixture.env).unwrap()
        }

        /// Gives an answer, and tells whether it was accepted.
        fn accepts(&mut self, answer: Answer) -> bool {
            let Fixture { store, env, out, .. } = &mut self.fixture;
            self.comparison.take(&mut store.recovery(), env, out, answer, Ages::default()).is_ok()
        }
    }

    fn marks(names: &[&str]) -> Answer {
        let mark = Mark { place: Place::after(1), hash: Hash::of(b"history") };
        Answer::Marks(names.iter().map(|name| (name.parse().unwrap(), mark)).collect())
    }

    #[test]
    fn marks_are_asked_for_first_and_then_each_range_of_deltas_that_is_missing() {
        let mut asker = Asker::new();
        assert_eq!(asker.question(), Some(Question::Marks { after: None }));
        assert!(asker.accepts(marks(&[])));
        assert_eq!(asker.question(), Some(Question::Lanes { from: 0 }));
        let lane = KeptLane { lane: LaneId(7), start: 100, settled: 5, sent: 9 };
        assert!(asker.accepts(Answer::Lanes { lanes: vec![lane], next: None }));
        assert_eq!(asker.question(), Some(Question::Kept { after: 100, through: 105 }));
        assert!(asker.accepts(Answer::Kept { batches: Vec::new(), reached: 102 }));
        assert_eq!(asker.question(), Some(Question::Kept { after: 102, through: 105 }));
        assert!(asker.accepts(Answer::Kept { batches: Vec::new(), reached: 105 }));
        assert_eq!(asker.question(), None);
    }

    #[test]
    fn an_answer_that_would_not_move_the_comparison_on_is_refused() {
        assert!(!Asker::new().accepts(marks(&["b", "a"])));
        assert!(!Asker::new().accepts(Answer::Runs(Vec::new())));
        assert!(!Asker::new().accepts(Answer::Lanes { lanes: Vec::new(), next: Some(0) }));
        assert!(!Asker::new().accepts(Answer::Kept { batches: Vec::new(), reached: 1 }));
    }

    #[test]
    fn the_cursor_of_marks_is_stored_as_the_disk_format_says() {
        let name: StreamName = "orders".parse().unwrap();
        assert_eq!(encode(&MarksCursor::Done), encode(&None::<Option<StreamName>>));
        assert_eq!(encode(&MarksCursor::After(Some(name.clone()))), encode(&Some(Some(name))));
    }
}
