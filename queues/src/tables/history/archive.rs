//! The archive: settled history and receipts, moved out of the rows in batches.
//!
//! A batch is a stretch of the commit index. Each stream's runs in it are one checksummed **section** of a
//! segment, with the payloads that were in rows. Two kinds of row index it: a **directory** for the batch, with a
//! few bytes for each position, and one for each section. So whoever only counts or seeks reads no segment.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Mark, Place, Position, StreamRef};

use super::archive_cache::Cache;
use super::commit_index::{HistoryEntry, RunSummary};
use crate::base::disk::SegmentId;
use crate::base::error::{Result, StoreError};
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HistoryTables;
use crate::engine::payload::{Extent, Owner};
use crate::engine::rows::Rows;

/// About what a run takes in a section besides its payload.
const ENTRY_BYTES: usize = 384;

/// What each position of a batch holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Directory {
    pub(super) first: Position,
    /// Each section's stream, the place after its first run, and when that run committed here.
    pub(super) sections: Vec<(StreamRef, Place, SteadyTime)>,
    /// A section's number, or none for a run that was erased before it was retired.
    pub(super) runs: Vec<Option<(u32, Tally)>>,
}

impl Directory {
    pub(super) fn last(&self) -> Position {
        Position(self.first.0 + self.runs.len() as u64 - 1)
    }

    fn at(&self, position: Position) -> Option<(u32, Tally)> {
        *self.runs.get(position.0.checked_sub(self.first.0)? as usize)?
    }
}

/// The index's row for consecutive runs of one stream in one batch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Section {
    /// The last position of its batch.
    pub(crate) batch: Position,
    pub(crate) extent: Extent,
    pub(crate) first: Position,
    pub(crate) last: Position,
    pub before: Place,
    pub after: Mark,
    pub runs: u64,
    /// Of its payloads, wherever they are.
    pub(crate) bytes: u64,
    /// When its first run committed here.
    pub(crate) time: SteadyTime,
    /// Its payloads in other segments, so that they can be released even if it cannot be read.
    outside: Vec<(SegmentId, Range<u64>)>,
}

/// A run in a section. Its payload is there too, unless it is in a segment of the history.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Archived {
    pub(crate) position: Position,
    pub(crate) entry: HistoryEntry,
    pub(crate) payload: Option<Bytes>,
}

/// Keyed by the last position.
pub(super) fn directories() -> Key<Directory> {
    Key::new(Table::Directories)
}

/// The sections that a batch has left. Its directory goes with the last.
pub(super) fn live_key(batch: Position) -> Key<u64> {
    Key::new(Table::LiveSections).number(batch.0)
}

/// Keyed by the place after each.
fn sections(stream: &StreamRef) -> Key<Section> {
    Key::new(Table::Sections).stream(stream)
}

impl Rows {
    /// The first `limit` sections of `stream` that end after `place`.
    pub fn sections_after(&self, stream: &StreamRef, place: Place, limit: usize) -> Result<Vec<Section>> {
        self.scan(sections(stream).place(place).successor()..sections(stream).end(), limit)
    }

    /// The directory of the first batch that ends at or after `position`.
    fn directory(&self, position: Position) -> Result<Option<Arc<Directory>>> {
        self.cache::<Cache>().directory(position, || self.first(directories().number(position.0)..directories().end()))
    }

    pub(crate) fn archived_summary(&self, position: Position) -> Result<Option<RunSummary>> {
        let directory = self.directory(position)?;
        Ok(directory.and_then(|directory| {
            let (section, tally) = directory.at(position)?;
            let (stream, _, time) = directory.sections.get(section as usize)?;
            Some(RunSummary { stream: stream.clone(), tally, time: *time, batch: Some(directory.last()) })
        }))
    }

    pub(crate) fn section_at(&self, position: Position) -> Result<Option<Section>> {
        let Some(directory) = self.directory(position)? else { return Ok(None) };
        let Some((stream, place, _)) = directory.at(position).and_then(|(n, _)| directory.sections.get(n as usize))
        else {
            return Ok(None);
        };
        let holds = |section: &Section| (section.first..=section.last).contains(&position);
        Ok(self.first(sections(stream).place(*place)..sections(stream).end())?.filter(holds))
    }

    pub(crate) fn archived_at(&self, position: Position) -> Result<Option<HistoryEntry>> {
        let Some(section) = self.section_at(position)? else { return Ok(None) };
        let runs = self.read_section(&section)?;
        let found = runs.binary_search_by_key(&position, |run| run.position).ok();
        Ok(found.map(|at| runs[at].entry.clone().with_payload(runs[at].payload.clone())))
    }

    pub(crate) fn read_section(&self, section: &Section) -> Result<Arc<Vec<Archived>>> {
        self.cache::<Cache>().section(
            section,
            || self.count_archive_read(),
            || decode_versioned(&self.payload(&section.extent)?, section.extent),
        )
    }

    /// The positions of a section's runs, from the index alone.
    pub(crate) fn positions_of(&self, section: &Section) -> Result<Vec<Position>> {
        let lost = || StoreError::damaged(format_args!("the index of archive batch {}", section.batch.0));
        let directory = self.directory(section.first)?.ok_or_else(lost)?;
        let number = |position| directory.at(position).map(|(section, _)| section);
        let ours = number(section.first).ok_or_else(lost)?;
        Ok((section.first.0..=section.last.0).map(Position).filter(|at| number(*at) == Some(ours)).collect())
    }

    /// The batches that this view has read from the archive's segments.
    pub fn batches_read(&self) -> u64 {
        self.cache::<Cache>().reads()
    }

    /// The same for the store and all its views.
    pub fn all_batches_read(&self) -> u64 {
        self.archive_reads()
    }
}

impl HistoryTables<'_> {
    /// There must be at least one run.
    pub(super) fn put_section(&mut self, batch: Position, runs: &[Archived]) -> Result<()> {
        let (first, last) = (&runs[0], &runs[runs.len() - 1]);
        let mut outside: Vec<_> = runs.iter().filter_map(|run| run.entry.run.payload.in_segment()).collect();
        outside.dedup_by(|(next_segment, next), (segment, range)| {
            (segment == next_segment && range.end == next.start).then(|| range.end = next.end).is_some()
        });
        let copied: usize = runs.iter().filter_map(|run| run.payload.as_ref()).map(Bytes::len).sum();
        let section = Section {
            batch,
            extent: self.put_payload(Owner::Archive, &encode_versioned(&runs, copied + ENTRY_BYTES * runs.len()))?,
            first: first.position,
            last: last.position,
            before: first.entry.run.placement.before.place,
            after: last.entry.run.after,
            runs: runs.len() as u64,
            bytes: runs.iter().map(|run| run.entry.run.payload.length()).sum(),
            time: first.entry.time,
            outside,
        };
        self.put(sections(&first.entry.run.stream).place(section.after.place), &section);
        Ok(())
    }

    /// Puts `runs`, which may be none, in the place of a section.
    pub(crate) fn replace_section(&mut self, stream: &StreamRef, old: &Section, runs: &[Archived]) -> Result<()> {
        self.store.rows.open.rearranges = true;
        self.delete(sections(stream).place(old.after.place));
        match self.get(live_key(old.batch))? {
            _ if !runs.is_empty() => self.put_section(old.batch, runs)?,
            Some(live @ 2..) => self.put(live_key(old.batch), &(live - 1)),
            _ => {
                self.delete(live_key(old.batch));
                self.delete(directories().number(old.batch.0));
            }
        }
        self.release_payload(&old.extent)
    }

    /// The same for one that cannot be read, and whose payloads go with it.
    pub(crate) fn replace_unreadable(&mut self, stream: &StreamRef, old: &Section, runs: &[Archived]) -> Result<()> {
        old.outside.iter().try_for_each(|(segment, range)| self.store.release_range(*segment, range.clone()))?;
        self.replace_section(stream, old, runs)
    }
}
