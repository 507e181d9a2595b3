//! The commit index: every run that has committed on this server, in order, with an index into it
//! for each stream. Unlike Raft's commit index, this is a table and not one number.
//!
//! A run is consecutive deltas (writes) of one stream. Each gets the next position, counted over
//! all streams, and positions have no gaps: erasing a run leaves its position empty, because the
//! servers that copy this history resume by position. A place is a point in one stream's history.
//!
//! The newest entries are database rows, and older ones have been *retired* to the files of the
//! archive; the lookups here hide which.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{
    BranchPosition, CommitProof, Mark, Place, Placement, Position, Run, StreamRef,
};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HistoryTables;
use crate::engine::payload::Extent;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The number of index rows that are read at a time.
const PAGE: usize = 1024;

/// A run that its host (the server that orders its stream) has applied, and whose bytes are stored
/// on this server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRun {
    pub stream: StreamRef,
    /// The run's origin, time and starting point in the stream's history.
    pub placement: Placement,
    /// The end of the stream's history after the run.
    pub after: Mark,
    /// The location of the encoded run.
    pub payload: Extent,
    /// The deltas in `payload` that did not commit, by the numbers in their ids, in rising order.
    pub withheld: Vec<u64>,
    /// The bytes of the payload, if they have already been read and checked. `payload` may then
    /// point to nothing, because retirement moves small payloads into the archive.
    #[serde(skip)]
    pub loaded_payload: Option<Bytes>,
}

impl StoredRun {
    /// The number of deltas that committed, and the bytes of the payload.
    pub fn tally(&self) -> Tally {
        Tally {
            deltas: self.after.place.index - self.placement.before.place.index,
            bytes: self.payload.length(),
        }
    }

    /// The number of records that the run added to the stream's present incarnation.
    fn records(&self) -> u64 {
        let before = self.placement.before.place;
        let after = self.after.place;
        after.version.saturating_sub(if before.since == after.since { before.version } else { 0 })
    }
}

/// A committed run, with its host's signature.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub run: StoredRun,
    /// The host's proof that the run committed.
    pub notice: CommitProof,
    /// When the run committed on this server.
    pub time: SteadyTime,
}

impl HistoryEntry {
    /// The entry with its payload's bytes attached, so that reading the run needs no further
    /// lookup.
    pub(crate) fn with_payload(mut self, payload: Option<Bytes>) -> Self {
        self.run.loaded_payload = payload;
        self
    }
}

/// What is known of a position without reading the archive. The run may have been erased since it
/// was retired.
#[derive(Debug, Clone)]
pub struct RunSummary {
    pub stream: StreamRef,
    pub tally: Tally,
    /// The run committed here no earlier than this time.
    pub time: SteadyTime,
    /// The last position of the run's archive batch, if the run has been retired.
    pub batch: Option<Position>,
}

/// The row for one position in the commit index.
#[derive(Serialize, Deserialize)]
pub(crate) struct IndexRow {
    /// The running count of records through this position, by which retirement keeps the newest.
    pub(crate) records: u64,
    /// The run, or `None` once it has been erased.
    pub(crate) entry: Option<HistoryEntry>,
}

pub(crate) fn entry_key(position: Position) -> Key<IndexRow> {
    Key::new(Table::History).number(position.0)
}

/// The prefix of a stream's index of the runs that are not retired. Each is keyed by the place
/// after the run.
pub(crate) fn index_of(stream: &StreamRef) -> Key<(Position, Place)> {
    Key::new(Table::HistoryIndex).stream(stream)
}

/// The key of the branch, one start's part of the commit index, that begins at `first`. The
/// position is inverted, so that a forward scan from any position finds the branch that holds it.
fn branch_key(first: Position) -> Key<u64> {
    Key::new(Table::Branches).number(!first.0)
}

/// A branch's first position and its random number, if this is a branch's row and it can be
/// decoded.
pub(crate) fn branch_in_row(key: &[u8], value: &[u8]) -> Option<(Position, u64)> {
    let inverted = key.strip_prefix(&[Table::Branches as u8])?.try_into().ok()?;
    Some((Position(!u64::from_be_bytes(inverted)), tidepost_wire::decode(value).ok()?))
}

impl Rows {
    /// The entry at `position`, from its row or from the archive. In a view, the caller must hold
    /// the latch.
    fn entry(&self, position: Position) -> Result<Option<HistoryEntry>> {
        match self.get(entry_key(position))? {
            Some(row) => Ok(row.entry),
            None => self.archived_at(position),
        }
    }

    /// The entry at any position that the commit index has reached, unless it has been erased.
    pub fn history_entry(&self, position: Position) -> Result<Option<HistoryEntry>> {
        let _latch = self.read_latch();
        self.entry(position)
    }

    /// The entry at `position` with its payload already read, unless it has been erased. A view
    /// must use this rather than two reads, between which retirement could move the payload.
    pub fn load_history(&self, position: Position) -> Result<Option<HistoryEntry>> {
        let _latch = self.read_latch();
        let Some(entry) = self.entry(position)? else { return Ok(None) };
        let bytes = self.bytes_of(&entry.run)?;
        Ok(Some(entry.with_payload(Some(bytes))))
    }

    /// The next runs of `stream` that end after `place`, with their payloads already read. It
    /// stops at `most_runs`, or with the run that reaches `most_bytes`. It may also stop earlier,
    /// as before a run that cannot be read, but is empty only at the end of the stream.
    pub fn load_runs_after(
        &self,
        stream: &StreamRef,
        place: Place,
        most_runs: usize,
        most_bytes: u64,
    ) -> Result<Vec<HistoryEntry>> {
        let _latch = self.read_latch();
        let Some(section) = self.sections_after(stream, place, 1)?.pop() else {
            let entries =
                self.recent_after(stream, place, most_runs)?.into_iter().map(|(at, _)| {
                    let lost =
                        || StoreError::damaged(format_args!("a run of {stream} (it is missing)"));
                    self.entry(at)?.ok_or_else(lost)
                });
            return self.load_payloads(entries, most_bytes);
        };
        // The section alone has all that is needed. Its batch's directory lists every stream.
        let runs = self.read_section(&section)?;
        let later = &runs[runs.partition_point(|run| run.entry.run.after.place <= place)..];
        let entries = later.iter().take(most_runs);
        let entries = entries.map(|run| Ok(run.entry.clone().with_payload(run.payload.clone())));
        self.load_payloads(entries, most_bytes)
    }

    /// Reads the payloads of `entries` until they reach `most_bytes`. An error is returned only if
    /// it concerns the first.
    fn load_payloads(
        &self,
        entries: impl Iterator<Item = Result<HistoryEntry>>,
        most_bytes: u64,
    ) -> Result<Vec<HistoryEntry>> {
        let mut loaded = Vec::new();
        let mut bytes = 0;
        for entry in entries {
            match entry.and_then(|entry| Ok((self.bytes_of(&entry.run)?, entry))) {
                Ok((payload, entry)) => {
                    bytes += payload.len() as u64;
                    loaded.push(entry.with_payload(Some(payload)));
                }
                Err(error) if loaded.is_empty() => return Err(error),
                Err(_) => break,
            }
            if bytes >= most_bytes {
                break;
            }
        }
        Ok(loaded)
    }

    /// The stream, size and time of the run at `position`. This reads no segment.
    pub fn summary_at(&self, position: Position) -> Result<Option<RunSummary>> {
        let _latch = self.read_latch();
        let Some(IndexRow { entry, .. }) = self.get(entry_key(position))? else {
            return self.archived_summary(position);
        };
        Ok(entry.map(|HistoryEntry { run, time, .. }| RunSummary {
            tally: run.tally(),
            time,
            stream: run.stream,
            batch: None,
        }))
    }

    /// Tags a position that the commit index has reached with its branch, which tells it from the
    /// same position in a history that was lost.
    pub fn stored_branch_position(&self, position: Position) -> Result<BranchPosition> {
        let branch = self.first(branch_key(position)..Key::new(Table::Branches).end())?;
        Ok(BranchPosition { position, branch: branch.unwrap_or(0) })
    }

    /// The positions of up to `limit` runs of `stream` that end after `place`. The result may be
    /// shorter, but is empty only at the end of the stream.
    ///
    /// If `place` lies inside an archive section that cannot be read, the positions start at that
    /// section's first, so that whoever reads on gets the error.
    pub fn history_after(
        &self,
        stream: &StreamRef,
        place: Place,
        limit: usize,
    ) -> Result<Vec<Position>> {
        let _latch = self.read_latch();
        let Some(section) = self.sections_after(stream, place, 1)?.pop() else {
            return Ok(self
                .recent_after(stream, place, limit)?
                .into_iter()
                .map(|(position, _)| position)
                .collect());
        };
        let mut positions = if place <= section.before {
            self.positions_of(&section)?
        } else {
            match self.read_section(&section) {
                Ok(runs) => {
                    let later =
                        &runs[runs.partition_point(|run| run.entry.run.after.place <= place)..];
                    later.iter().take(limit).map(|run| run.position).collect()
                }
                Err(StoreError::Damaged(_)) => self.positions_of(&section)?,
                Err(error) => return Err(error),
            }
        };
        positions.truncate(limit);
        Ok(positions)
    }

    /// The first `limit` runs of `stream` that end after `place` and are not retired, each as its
    /// position and the place after it.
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
        self.history_after(stream, place, 1)?
            .pop()
            .map_or(Ok(None), |position| self.history_entry(position))
    }

    /// Whether the stream's history passes through `mark`, or `None` if that part of it is gone or
    /// cannot be read.
    pub fn passes_through(&self, stream: &StreamRef, mark: &Mark) -> Result<Option<bool>> {
        let head = self.stream_state(stream)?.mark;
        if mark.place.index == 0 || mark.place >= head.place || mark.place.index >= head.place.index
        {
            return Ok(Some(mark.place.index == 0 || *mark == head));
        }
        // The run after a mark holds it too, and is still there when the one before has just been
        // trimmed.
        match self.run_after(stream, mark.place) {
            Ok(Some(next)) if next.run.placement.before.place == mark.place => {
                Ok(Some(next.run.placement.before == *mark))
            }
            // The index rises along a history, so a later place with no higher index is on another
            // branch. That shows even where a delete has hidden the mark's own place.
            Ok(Some(HistoryEntry { run, .. }))
                if [run.placement.before.place, run.after.place]
                    .iter()
                    .any(|ours| *ours > mark.place && ours.index <= mark.place.index) =>
            {
                Ok(Some(false))
            }
            Ok(_) => Ok((!self.missing(stream)?.touches(mark.place)).then_some(false)),
            Err(StoreError::Damaged(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The position of the last run of `stream` that ends after `place` and lies at or before
    /// `through`.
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
                    return Ok(self
                        .positions_of(section)?
                        .into_iter()
                        .rfind(|at| *at <= through)
                        .or(last));
                }
                last = Some(section.last);
                place = section.after.place;
            }
        }
        while let Some((position, after)) =
            self.recent_after(stream, place, PAGE)?.into_iter().rfind(|(at, _)| *at <= through)
        {
            last = Some(position);
            place = after;
        }
        Ok(last)
    }

    /// The position and the commit time of the first run after `place`. For a retired run, these
    /// are of the first run in its archive section, which may be earlier.
    pub fn oldest_after(
        &self,
        stream: &StreamRef,
        place: Place,
    ) -> Result<Option<(Position, SteadyTime)>> {
        if let Some(section) = self.sections_after(stream, place, 1)?.pop() {
            return Ok(Some((section.first, section.time)));
        }
        let Some((position, _)) = self.recent_after(stream, place, 1)?.pop() else {
            return Ok(None);
        };
        Ok(self.entry(position)?.map(|entry| (position, entry.time)))
    }

    /// The payload of a run, which is read only if it is not already attached.
    fn bytes_of(&self, stored: &StoredRun) -> Result<Bytes> {
        stored.loaded_payload.clone().map_or_else(|| self.payload(&stored.payload), Ok)
    }

    /// Reads and decodes a run, with each delta that did not commit replaced by its hash.
    pub fn read_run(&self, stored: &StoredRun) -> Result<Run> {
        let mut run = Run::from_bytes(&self.bytes_of(stored)?)
            .map_err(|_| StoreError::damaged(stored.payload))?;
        run.withhold(&stored.withheld);
        Ok(run)
    }

    /// The encoded run as a follower gets it, with each delta that did not commit replaced by its
    /// hash.
    pub fn read_run_bytes(&self, stored: &StoredRun) -> Result<Bytes> {
        if stored.withheld.is_empty() {
            self.bytes_of(stored)
        } else {
            Ok(self.read_run(stored)?.to_bytes())
        }
    }
}

impl Store {
    /// The position of the newest entry.
    pub fn position(&self) -> Position {
        self.meta.position
    }

    /// Sets the number that tags what this start adds to the commit index. It must be random.
    pub fn begin_branch(&mut self, branch: u64) {
        assert_eq!(
            self.position(),
            self.branch.opened_at,
            "a branch is named before anything is added to it"
        );
        self.branch.id = branch;
    }

    /// The position of the newest entry that was on disk when the store was opened.
    pub fn position_at_open(&self) -> Position {
        self.branch.opened_at
    }

    /// Tags a position with its branch as [`Rows::stored_branch_position`] does, without reading
    /// the disk for positions that this start has committed.
    pub fn branch_position(&self, position: Position) -> Result<BranchPosition> {
        if position > self.branch.opened_at {
            Ok(BranchPosition { position, branch: self.branch.id })
        } else {
            self.stored_branch_position(position)
        }
    }
}

impl HistoryTables<'_> {
    /// Adds a run at the next position. It must be the next run of its stream. The caller updates
    /// the stream's state in the same transaction, once for any number of runs.
    pub fn append_history(&mut self, entry: HistoryEntry) {
        assert!(self.position() >= self.branch.opened_at, "the commit index never shrinks");
        let position = Position(self.position().0 + 1);
        if self.position() == self.branch.opened_at {
            let branch = self.branch.id;
            self.put(branch_key(position), &branch);
        }
        let run = &entry.run;
        self.store.meta.position = position;
        self.store.meta.records += run.records().max(1);
        self.put(index_of(&run.stream).place(run.after.place), &(position, run.after.place));
        self.put(
            entry_key(position),
            &IndexRow { records: self.store.meta.records, entry: Some(entry) },
        );
    }
}
