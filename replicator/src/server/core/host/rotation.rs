//! Chooses which *run* (consecutive writes to one stream) a stream's host sends next to a follower,
//! among the streams that have runs waiting.
//!
//! A run is known by its position in the *commit index*, the host's list of all committed runs. The
//! history sender adds runs as it scans that index, and normally takes the oldest. Behind a
//! backlog, every other message takes the streams in turn instead, so that a busy stream cannot
//! hold up a quiet one. Either way the runs of one stream leave in order. The state belongs to one
//! connection, and is bounded: runs that do not fit are looked up in the store again when their
//! time comes. Nothing here writes to the store.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Place, Position, StreamName};

use crate::server::core::base::Env;

/// The streams that take turns at one time. Others wait until one of these has been sent in full.
const STREAMS: usize = 4096;
/// The runs of one stream that are remembered at one time.
const RUNS: usize = 64;

/// How the next run is chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum SendOrder {
    /// The run with the lowest position, whatever its stream.
    OldestFirst,
    /// The next run of the next stream by name.
    RoundRobin,
    /// The next run of a stream that may have been deleted, for a follower whose disk is full.
    Deletes,
}

/// The runs of one stream that wait to be sent.
#[derive(Default)]
struct WaitingStream {
    /// The positions of the next runs, in order. It is empty only if the stream is blocked by a run
    /// that cannot be read.
    runs: VecDeque<Position>,
    /// Whether scanned runs beyond `runs` may exist, which must then be looked up in the store.
    has_more: bool,
    /// The runs that end at or before this place in the stream have been dealt with.
    passed: Place,
    /// Whether the follower chose to go without the next run's records and all before them.
    is_joining: bool,
}

/// The runs that have been found for a follower and not yet sent.
#[derive(Default)]
pub(super) struct Rotation {
    /// The commit index has been scanned through here. Runs after it are not in the rotation.
    scanned: Position,
    streams: BTreeMap<StreamName, WaitingStream>,
    /// Each stream of `streams` that is not blocked, under the position of its first run.
    by_next_run: BTreeMap<Position, StreamName>,
    /// The stream that last had its turn in the round robin.
    last_turn: Option<StreamName>,
    /// The position of the oldest run that blocks its stream.
    first_blocked: Option<Position>,
    /// Present during a search for deletes: the streams that have changed since they were last
    /// found not to go on with one.
    unexamined: Option<BTreeSet<StreamName>>,
}

impl Rotation {
    /// An empty rotation, whose scan of the commit index starts after `scanned`.
    pub(super) fn after(scanned: Position) -> Self {
        Self { scanned, ..Self::default() }
    }

    pub(super) fn scanned(&self) -> Position {
        self.scanned
    }

    /// Whether more streams may be added.
    pub(super) fn has_room(&self) -> bool {
        self.by_next_run.len() < STREAMS
    }

    /// Whether no run can be sent. Blocked streams do not count.
    pub(super) fn is_empty(&self) -> bool {
        self.by_next_run.is_empty()
    }

    /// Moves the scan on by one position, and returns that position.
    pub(super) fn scan_next(&mut self) -> Position {
        self.scanned.0 += 1;
        self.scanned
    }

    /// Moves the scan on to `position`, through which no run is for the follower.
    pub(super) fn scan_past(&mut self, position: Position) {
        self.scanned = self.scanned.max(position);
    }

    /// Adds the run that has just been scanned, which is of `stream`.
    pub(super) fn add_scanned_run(&mut self, stream: &StreamName) {
        self.note_change(stream);
        match self.streams.get_mut(stream) {
            Some(waiting) if waiting.has_more || waiting.runs.len() == RUNS => {
                waiting.has_more = true
            }
            Some(waiting) => waiting.runs.push_back(self.scanned),
            None => {
                let waiting =
                    WaitingStream { runs: [self.scanned].into(), ..WaitingStream::default() };
                self.insert(stream.clone(), waiting);
            }
        }
    }

    /// Adds a stream with its stored runs that come after `place` and within the scan.
    pub(super) fn add_runs_after(
        &mut self,
        store: &Store,
        env: &Env,
        stream: StreamName,
        place: Place,
    ) -> Result<()> {
        self.refill(store, env, stream, place, Position(0))
    }

    /// Adds a stream for a follower that wants only the records after the run at `position`. That
    /// run is sent too, because it carries the state from which the copy starts.
    pub(super) fn join(&mut self, stream: StreamName, position: Position) {
        let runs = [position].into();
        self.insert(
            stream,
            WaitingStream { runs, has_more: true, passed: Place::default(), is_joining: true },
        );
    }

    /// Whether the stream's next run is the one that it was [joined](Rotation::join) at.
    pub(super) fn is_joining(&self, stream: &StreamName) -> bool {
        self.streams.get(stream).is_some_and(|waiting| waiting.is_joining)
    }

    /// Begins or ends the search for deletes, which [`SendOrder::Deletes`] needs.
    pub(super) fn search_for_deletes(&mut self, is_searching: bool) {
        if is_searching != self.unexamined.is_some() {
            self.unexamined = is_searching.then(|| self.by_next_run.values().cloned().collect());
        }
    }

    fn note_change(&mut self, stream: &StreamName) {
        let is_blocked = |waiting: &WaitingStream| waiting.runs.is_empty();
        if let Some(unexamined) = &mut self.unexamined
            && !self.streams.get(stream).is_some_and(is_blocked)
        {
            unexamined.insert(stream.clone());
        }
    }

    /// Leaves a stream out of the search for deletes until it changes.
    pub(super) fn note_examined(&mut self, stream: &StreamName) {
        if let Some(unexamined) = &mut self.unexamined {
            unexamined.remove(stream);
        }
    }

    /// The position of the run to send next. It stays the next until it is passed or blocked.
    pub(super) fn next(&self, order: SendOrder) -> Option<Position> {
        match order {
            SendOrder::OldestFirst => self.by_next_run.keys().next().copied(),
            SendOrder::RoundRobin => {
                let after_last = self.last_turn.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
                let later = self.streams.range((after_last, Bound::Unbounded));
                later.chain(&self.streams).find_map(|(_, waiting)| waiting.runs.front().copied())
            }
            SendOrder::Deletes => {
                let stream = self.unexamined.as_ref()?.first()?;
                self.streams[stream].runs.front().copied()
            }
        }
    }

    /// Moves past the run at `position`, which [`Rotation::next`] gave for `order`. `end` is where
    /// the run ends in its stream, or `None` if it has been erased.
    pub(super) fn pass(
        &mut self,
        store: &Store,
        env: &Env,
        position: Position,
        end: Option<Place>,
        order: SendOrder,
    ) -> Result<()> {
        let Some((stream, mut waiting)) = self.remove(position) else {
            return Ok(());
        };
        if order == SendOrder::RoundRobin {
            self.last_turn = Some(stream.clone());
        }
        waiting.runs.pop_front();
        waiting.passed = end.unwrap_or(waiting.passed);
        waiting.is_joining = false;
        if waiting.runs.is_empty() && waiting.has_more {
            return self.refill(store, env, stream, waiting.passed, position);
        }
        self.insert(stream, waiting);
        Ok(())
    }

    /// Sends no more of the stream whose next run, at `position`, cannot be read.
    pub(super) fn block(&mut self, position: Position) {
        if let Some((stream, _)) = self.remove(position) {
            // With `has_more` set, runs that are scanned later do not enter the rotation.
            self.streams
                .insert(stream, WaitingStream { has_more: true, ..WaitingStream::default() });
            self.first_blocked =
                Some(self.first_blocked.map_or(position, |first| first.min(position)));
        }
    }

    /// The position through which every run has been sent, and so the furthest cursor to give out.
    pub(super) fn sent_through(&self) -> Position {
        let oldest_waiting = self.next(SendOrder::OldestFirst);
        match oldest_waiting.into_iter().chain(self.first_blocked).min() {
            Some(first_unsent) => Position(first_unsent.0 - 1),
            None => self.scanned,
        }
    }

    /// Adds a stream with its next runs from the store: those that end after `place` in the stream,
    /// and lie after the position `after` and within the scan.
    fn refill(
        &mut self,
        store: &Store,
        env: &Env,
        name: StreamName,
        place: Place,
        after: Position,
    ) -> Result<()> {
        let stream = name.at(env.name());
        let passed = store.missing(&stream)?.skip(place);
        let mut runs = store.history_after(&stream, passed, RUNS)?;
        let has_more = runs.last().is_some_and(|last| *last < self.scanned);
        // The store returns only runs that were passed already if their section of the archive
        // cannot be read. They are kept, so that the first of them blocks the stream.
        let is_unreadable = runs.last().is_some_and(|last| *last <= after);
        runs.retain(|position| *position <= self.scanned && (is_unreadable || *position > after));
        self.insert(name, WaitingStream { has_more, runs: runs.into(), passed, is_joining: false });
        Ok(())
    }

    /// Puts a stream into both maps, unless it has no run waiting.
    fn insert(&mut self, stream: StreamName, waiting: WaitingStream) {
        if let Some(next) = waiting.runs.front() {
            self.by_next_run.insert(*next, stream.clone());
            self.note_change(&stream);
            let replaced = self.streams.insert(stream, waiting);
            debug_assert!(replaced.is_none(), "a stream is in the rotation only once");
        }
    }

    /// Takes the stream whose next run is at `position` out of both maps.
    fn remove(&mut self, position: Position) -> Option<(StreamName, WaitingStream)> {
        let stream = self.by_next_run.remove(&position)?;
        self.note_examined(&stream);
        let removed = self.streams.remove_entry(&stream);
        debug_assert!(
            removed.as_ref().is_some_and(|(_, waiting)| waiting.runs.front() == Some(&position)),
            "a stream is listed under the position of its next run"
        );
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::history::testing::{chain, commit};

    /// A rotation that has scanned one run for each letter, of the stream with that name.
    fn scanned(streams: &str) -> Rotation {
        let mut rotation = Rotation::default();
        for stream in streams.chars() {
            rotation.scan_next();
            rotation.add_scanned_run(&stream.to_string().parse().unwrap());
        }
        rotation
    }

    /// Takes up to `count` runs, and returns their positions.
    fn take(rotation: &mut Rotation, order: SendOrder, count: usize) -> Vec<u64> {
        let server = Fixture::new("north");
        let mut taken = Vec::new();
        while let Some(position) = rotation.next(order).filter(|_| taken.len() < count) {
            rotation.pass(&server.store, &server.env, position, None, order).unwrap();
            taken.push(position.0);
        }
        taken
    }

    #[test]
    fn a_quiet_stream_passes_a_busy_one_only_in_the_round_robin() {
        assert_eq!(take(&mut scanned("aaabca"), SendOrder::OldestFirst, 9), [1, 2, 3, 4, 5, 6]);
        assert_eq!(take(&mut scanned("aaabca"), SendOrder::RoundRobin, 9), [1, 4, 5, 2, 3, 6]);
    }

    #[test]
    fn the_cursor_stops_before_the_oldest_unsent_run() {
        let mut rotation = scanned("aab");
        assert_eq!(take(&mut rotation, SendOrder::RoundRobin, 2), [1, 3]);
        assert_eq!(rotation.sent_through(), Position(1));
        assert_eq!(take(&mut rotation, SendOrder::OldestFirst, 9), [2]);
        assert_eq!(rotation.sent_through(), Position(3));
    }

    #[test]
    fn a_blocked_stream_sends_nothing_more_and_holds_the_cursor() {
        let mut rotation = scanned("abab");
        rotation.block(Position(2));
        rotation.scan_next();
        rotation.add_scanned_run(&"b".parse().unwrap());
        assert_eq!(take(&mut rotation, SendOrder::RoundRobin, 9), [1, 3]);
        assert!(rotation.is_empty());
        assert_eq!(rotation.sent_through(), Position(1));
    }

    #[test]
    fn runs_that_are_not_remembered_are_looked_up_again() {
        let mut server = Fixture::new("north");
        let runs = chain(&["x"; 2 * RUNS + 5]);
        commit(&mut server, &runs);
        let mut rotation = Rotation::default();
        // The last run is stored but not scanned, and so must not be sent yet.
        let scanned = &runs[..runs.len() - 1];
        for run in scanned {
            rotation.scan_next();
            rotation.add_scanned_run(&run.stream.name);
        }
        let order = SendOrder::OldestFirst;
        for (position, run) in (1..).map(Position).zip(scanned) {
            assert_eq!(rotation.next(order), Some(position));
            rotation
                .pass(&server.store, &server.env, position, Some(run.after.mark.place), order)
                .unwrap();
        }
        assert_eq!(rotation.next(order), None);
    }
}
