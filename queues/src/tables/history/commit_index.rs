//! Committed history: one commit index for the whole server, and an index into it for each stream.
//! Its newest entries are rows and the rest is in the archive. Nothing that reads it here needs to know which.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{BranchPosition, CommitProof, Mark, Place, Placement, Position, Run, StreamRef};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HistoryTables;
use crate::engine::payload::Extent;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// Rows of an index that are read at a time.
const PAGE: usize = 1024;

/// An applied run whose bytes are on this server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRun {
    pub stream: StreamRef,
    pub placement: Placement,
    pub after: Mark,
    pub payload: Extent,
    /// The lane numbers in `payload` that did not commit.
    pub withheld: Vec<u64>,
    /// The bytes of `payload`, if they have been read and checked. They may then be there no longer.
    #[serde(skip)]
    pub at_hand: Option<Bytes>,
}

impl StoredRun {
    pub fn tally(&self) -> Tally {
        Tally { deltas: self.after.place.index - self.placement.before.place.index, bytes: self.payload.length() }
    }

    fn records(&self) -> u64 {
        let (before, after) = (self.placement.before.place, self.after.place);
        after.version.saturating_sub(if before.since == after.since { before.version } else { 0 })
    }
}

/// A committed run, with the host's word for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub run: StoredRun,
    pub notice: CommitProof,
    /// When it committed here.
    pub time: SteadyTime,
}

impl HistoryEntry {
    pub(crate) fn with_payload(mut self, payload: Option<Bytes>) -> Self {
        self.run.at_hand = payload;
        self
    }
}

/// What is known of a position without reading the archive. Its run may have been erased since it was retired.
#[derive(Debug, Clone)]
pub struct RunSummary {
    pub stream: StreamRef,
    pub tally: Tally,
    /// It committed here no earlier than this.
    pub time: SteadyTime,
    /// The last position of its batch, if it is in the archive.
    pub batch: Option<Position>,
}

/// One position in the commit index.
#[derive(Serialize, Deserialize)]
pub(crate) struct Indexed {
    /// The records through here, as retirement counts them.
    pub(crate) records: u64,
    /// `None` once it has been erased.
    pub(crate) entry: Option<HistoryEntry>,
}

pub(crate) fn entry_key(position: Position) -> Key<Indexed> {
    Key::new(Table::History).number(position.0)
}

/// The runs that are not retired, keyed by the place after each.
pub(crate) fn index_of(stream: &StreamRef) -> Key<(Position, Place)> {
    Key::new(Table::HistoryIndex).stream(stream)
}

/// Keyed by each one's first position, falling, so that a scan finds the one before.
fn branch_key(first: Position) -> Key<u64> {
    Key::new(Table::Branches).number(!first.0)
}

impl Rows {
    fn entry(&self, position: Position) -> Result<Option<HistoryEntry>> {
        self.get(entry_key(position))?.map_or_else(|| self.archived_at(position), |indexed| Ok(indexed.entry))
    }

    /// The entry at any position that the commit index has reached, unless it has been erased.
    pub fn history_if_kept(&self, position: Position) -> Result<Option<HistoryEntry>> {
        let _steady = self.steady();
        self.entry(position)
    }

    /// The same with its payload at hand, which retirement could otherwise move in between.
    pub fn load_history(&self, position: Position) -> Result<Option<HistoryEntry>> {
        let _steady = self.steady();
        let load = |entry: HistoryEntry| self.bytes_of(&entry.run).map(|bytes| entry.with_payload(Some(bytes)));
        self.entry(position)?.map(load).transpose()
    }

    pub fn summary_at(&self, position: Position) -> Result<Option<RunSummary>> {
        let _steady = self.steady();
        let Some(Indexed { entry, .. }) = self.get(entry_key(position))? else {
            return self.archived_summary(position);
        };
        Ok(entry.map(|HistoryEntry { run, time, .. }| RunSummary {
            tally: run.tally(),
            time,
            stream: run.stream,
            batch: None,
        }))
    }

    /// A position that the commit index has reached, with what tells it from the same one in another history.
    pub fn reach_at(&self, position: Position) -> Result<BranchPosition> {
        let branch = self.first(branch_key(position)..Key::new(Table::Branches).end())?;
        Ok(BranchPosition { position, branch: branch.unwrap_or(0) })
    }

    /// The positions of up to `limit` runs of `stream` that end after `place`. There are none only at its end.
    /// If a section that cannot be read holds `place`, it gives all of that, so that whoever reads on is told.
    pub fn history_after(&self, stream: &StreamRef, place: Place, limit: usize) -> Result<Vec<Position>> {
        let _steady = self.steady();
        let Some(section) = self.sections_after(stream, place, 1)?.pop() else {
            return Ok(self.recent_after(stream, place, limit)?.into_iter().map(|(position, _)| position).collect());
        };
        let mut positions = match (place > section.before).then(|| self.read_section(&section)) {
            None | Some(Err(StoreError::Damaged(_))) => self.positions_of(&section)?,
            Some(runs) => {
                let runs = runs?;
                let later = &runs[runs.partition_point(|run| run.entry.run.after.place <= place)..];
                later.iter().take(limit).map(|run| run.position).collect()
            }
        };
        positions.truncate(limit);
        Ok(positions)
    }

    pub(crate) fn recent_after(
        &self,
        stream: &StreamRef,
        place: Place,
        limit: usize,
    ) -> Result<Vec<(Position, Place)>> {
        self.scan(index_of(stream).place(place).successor()..index_of(stream).end(), limit)
    }

    /// The first run of `stream` that ends after `place`.
    pub fn run_after(&self, stream: &StreamRef, place: Place) -> Result<Option<HistoryEntry>> {
        self.history_after(stream, place, 1)?.pop().map_or(Ok(None), |position| self.history_if_kept(position))
    }

    /// Whether the stream's history passes through `mark`. It is `None` if that part is gone or cannot be read.
    pub fn passes_through(&self, stream: &StreamRef, mark: &Mark) -> Result<Option<bool>> {
        let head = self.stream_state(stream)?.mark;
        if mark.place.index == 0 || mark.place >= head.place {
            return Ok(Some(mark.place.index == 0 || *mark == head));
        }
        // The run after a mark holds it too, and is still there when the one before has just been trimmed.
        match self.run_after(stream, mark.place) {
            Ok(Some(next)) if next.run.placement.before.place == mark.place => {
                Ok(Some(next.run.placement.before == *mark))
            }
            Ok(_) => Ok((!self.missing(stream)?.touches(mark.place)).then_some(false)),
            Err(StoreError::Damaged(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The last run of `stream` after `place` that lies at or before `through`.
    pub fn last_run_through(
        &self,
        stream: &StreamRef,
        mut place: Place,
        through: Position,
    ) -> Result<Option<Position>> {
        let mut last = None;
        while let sections @ [_, ..] = &self.sections_after(stream, place, PAGE)?[..] {
            for section in sections {
                if section.last > through {
                    return Ok(self.positions_of(section)?.into_iter().rfind(|at| *at <= through).or(last));
                }
                (last, place) = (Some(section.last), section.after.place);
            }
        }
        while let Some((position, after)) =
            self.recent_after(stream, place, PAGE)?.into_iter().rfind(|(at, _)| *at <= through)
        {
            (last, place) = (Some(position), after);
        }
        Ok(last)
    }

    /// The position and the time of the first run after `place`, or of one before it in the same section.
    pub fn oldest_after(&self, stream: &StreamRef, place: Place) -> Result<Option<(Position, SteadyTime)>> {
        if let Some(section) = self.sections_after(stream, place, 1)?.pop() {
            return Ok(Some((section.first, section.time)));
        }
        let Some((position, _)) = self.recent_after(stream, place, 1)?.pop() else { return Ok(None) };
        Ok(self.entry(position)?.map(|entry| (position, entry.time)))
    }

    fn bytes_of(&self, stored: &StoredRun) -> Result<Bytes> {
        stored.at_hand.clone().map_or_else(|| self.payload(&stored.payload), Ok)
    }

    /// The deltas of a run, without those that did not commit.
    pub fn read_run(&self, stored: &StoredRun) -> Result<Run> {
        let mut run = Run::from_bytes(&self.bytes_of(stored)?).map_err(|_| StoreError::damaged(stored.payload))?;
        run.withhold(&stored.withheld);
        Ok(run)
    }

    /// The same as bytes, as a follower gets them.
    pub fn read_run_bytes(&self, stored: &StoredRun) -> Result<Bytes> {
        if stored.withheld.is_empty() { self.bytes_of(stored) } else { Ok(self.read_run(stored)?.to_bytes()) }
    }
}

impl Store {
    /// The position of the newest entry.
    pub fn position(&self) -> Position {
        self.meta.position
    }

    /// Names what this start adds to the commit index. The number must be random.
    pub fn begin_branch(&mut self, branch: u64) {
        assert_eq!(self.position(), self.branch.1, "a branch is named before anything is added to it");
        self.branch.0 = branch;
    }

    /// The position of the newest entry that was on disk when the store was opened.
    pub fn position_at_open(&self) -> Position {
        self.branch.1
    }

    /// As [`Rows::reach_at`], and with no look at the disk for what this start has committed.
    pub fn reach(&self, position: Position) -> Result<BranchPosition> {
        if position > self.branch.1 {
            Ok(BranchPosition { position, branch: self.branch.0 })
        } else {
            self.reach_at(position)
        }
    }
}

impl HistoryTables<'_> {
    /// Adds the next run of its stream. The stream's state is set apart, once for many runs.
    pub fn append_history(&mut self, entry: HistoryEntry) {
        let (position, run) = (Position(self.position().0 + 1), &entry.run);
        if self.position() == self.branch.1 {
            self.put(branch_key(position), &{ self.branch.0 });
        }
        (self.store.meta.position, self.store.meta.records) =
            (position, self.store.meta.records + run.records().max(1));
        self.put(index_of(&run.stream).place(run.after.place), &(position, run.after.place));
        self.put(entry_key(position), &Indexed { records: self.store.meta.records, entry: Some(entry) });
    }
}
