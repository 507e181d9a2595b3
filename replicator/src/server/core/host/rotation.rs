//! The streams that have runs for a follower, and whose turn it is.
//!
//! Runs leave in the order of the commit index. Behind a backlog, every other message takes the
//! streams in rotation instead, so that a busy stream cannot hold up a quiet one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

use tidepost_queues::{Result, Store};
use tidepost_wire::{Place, Position, StreamName};

use crate::server::core::base::Env;

/// The streams that take turns. Others wait until one of these has been sent in full.
const STREAMS: usize = 4096;
/// The runs of one stream that are remembered. The rest are looked up again when their time comes.
const RUNS: usize = 64;

#[derive(Default)]
struct Waiting {
    /// Never empty, unless the stream is held back.
    runs: VecDeque<Position>,
    has_more: bool,
    /// The runs that end at or before this have been dealt with.
    passed: Place,
    /// Whether the follower chose to go without the next run's records and all before them.
    is_joining: bool,
}

#[derive(Default)]
pub(super) struct Rotation {
    /// Every run through here that the follower lacks has been sent or is waiting.
    pub(super) scanned: Position,
    streams: BTreeMap<StreamName, Waiting>,
    by_next_run: BTreeMap<Position, StreamName>,
    last_turn: Option<StreamName>,
    /// The first run that was held back.
    held_back: Option<Position>,
}

impl Rotation {
    pub(super) fn after(scanned: Position) -> Self {
        Self { scanned, ..Self::default() }
    }

    pub(super) fn has_room(&self) -> bool {
        self.by_next_run.len() < STREAMS
    }

    /// Adds the run that has just been scanned.
    pub(super) fn add_run(&mut self, stream: &StreamName) {
        match self.streams.get_mut(stream) {
            Some(waiting) if waiting.has_more || waiting.runs.len() == RUNS => waiting.has_more = true,
            Some(waiting) => waiting.runs.push_back(self.scanned),
            None => self.wait(stream.clone(), Waiting { runs: [self.scanned].into(), ..Waiting::default() }),
        }
    }

    /// Adds the scanned runs of a stream that come after `place` and are still there.
    pub(super) fn add_runs_after(&mut self, store: &Store, env: &Env, stream: StreamName, place: Place) -> Result<()> {
        self.refill(store, env, stream, place, Position(0))
    }

    /// Adds a stream for a follower that wants only what comes after its run at `position`.
    pub(super) fn join(&mut self, stream: StreamName, position: Position) {
        self.wait(stream, Waiting { runs: [position].into(), has_more: true, is_joining: true, ..Waiting::default() });
    }

    pub(super) fn is_joining(&self, stream: &StreamName) -> bool {
        self.streams.get(stream).is_some_and(|waiting| waiting.is_joining)
    }

    fn refill(&mut self, store: &Store, env: &Env, name: StreamName, place: Place, after: Position) -> Result<()> {
        let stream = name.at(env.name());
        let passed = store.missing(&stream)?.skip(place);
        let mut runs = store.history_after(&stream, passed, RUNS)?;
        // Only a section that cannot be read gives runs again. The first of them then holds the stream back.
        let has_more = runs.last().is_some_and(|last| *last < self.scanned);
        let is_unreadable = runs.last().is_some_and(|last| *last <= after);
        runs.retain(|position| *position <= self.scanned && (is_unreadable || *position > after));
        self.wait(name, Waiting { has_more, runs: runs.into(), passed, is_joining: false });
        Ok(())
    }

    fn wait(&mut self, stream: StreamName, waiting: Waiting) {
        if let Some(next) = waiting.runs.front() {
            self.by_next_run.insert(*next, stream.clone());
            self.streams.insert(stream, waiting);
        }
    }

    /// The oldest run, or that of the stream whose turn it is.
    pub(super) fn next(&self, in_turn: bool) -> Option<Position> {
        if !in_turn {
            return self.by_next_run.keys().next().copied();
        }
        let later =
            self.streams.range((self.last_turn.as_ref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        later.chain(&self.streams).find_map(|(_, waiting)| waiting.runs.front().copied())
    }

    /// Moves past what [`Rotation::next`] gave as `position`. It ends at `place`, unless it has been erased.
    pub(super) fn pass(
        &mut self,
        store: &Store,
        env: &Env,
        position: Position,
        place: Option<Place>,
        in_turn: bool,
    ) -> Result<()> {
        let Some((stream, mut waiting)) =
            self.by_next_run.remove(&position).and_then(|name| self.streams.remove_entry(&name))
        else {
            return Ok(());
        };
        if in_turn {
            self.last_turn = Some(stream.clone());
        }
        waiting.runs.pop_front();
        (waiting.passed, waiting.is_joining) = (place.unwrap_or(waiting.passed), false);
        if waiting.runs.is_empty() && waiting.has_more {
            return self.refill(store, env, stream, waiting.passed, position);
        }
        self.wait(stream, waiting);
        Ok(())
    }

    /// Sends no more of the stream whose run at `position` cannot be read.
    pub(super) fn hold_back(&mut self, position: Position) {
        if let Some(stream) = self.by_next_run.remove(&position) {
            self.streams.insert(stream, Waiting { has_more: true, ..Waiting::default() });
            self.held_back = Some(self.held_back.map_or(position, |first| first.min(position)));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_next_run.is_empty()
    }

    /// The position through which every run has been sent.
    pub(super) fn sent_through(&self) -> Position {
        let first_unsent = self.next(false).into_iter().chain(self.held_back).min();
        first_unsent.map_or(self.scanned, |first| Position(first.0 - 1))
    }
}
