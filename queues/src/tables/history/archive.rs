//! The archive: old history that has been *retired*, which means moved out of the database's rows
//! and into *payloads* (bulk bytes, stored apart from the rows), which the storage compresses.
//!
//! History is stored in *runs*, each of consecutive writes to one stream, and the *commit index*
//! gives each run a position. An archive *batch* is a range of those positions. Each stream's
//! consecutive runs in it form one checksummed *section*, which also holds the encoded writes of
//! those runs that are small.
//!
//! Two kinds of row index a batch: one directory, with a few bytes for each position, and one row
//! for each section. Counting and seeking therefore read no section. A section's bytes never
//! change: erasing or mending a run replaces the section.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Mark, Place, Position, StreamRef};

use super::archive_cache::Cache;
use super::commit_index::{HistoryEntry, IndexRow, RunSummary, StoredRun, entry_key};
use crate::base::address::{Address, Arena};
use crate::base::error::{Result, StoreError};
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HistoryTables;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::Rows;

/// Roughly the bytes that a run takes in a section besides its payload, for sizing a buffer.
const ENTRY_BYTES: usize = 384;

/// The row that says which section holds each position of one archive batch.
#[derive(Serialize, Deserialize)]
pub(super) struct Directory {
    /// The first position of the batch.
    pub(super) first: Position,
    pub(super) sections: Vec<SectionStart>,
    /// One entry for each position from `first` on, and at least one. `None` is a run that was
    /// erased before it was retired, or whose section has been taken out since.
    pub(super) runs: Vec<Option<DirectoryRun>>,
}

/// How a section began when it was retired. This stays the same if the section is replaced.
#[derive(Serialize, Deserialize)]
pub(super) struct SectionStart {
    pub(super) stream: StreamRef,
    /// The place after the section's first run.
    pub(super) place: Place,
    /// When the section's first run committed here.
    pub(super) time: SteadyTime,
}

/// What a directory records of one run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct DirectoryRun {
    /// The index of the run's section in [`Directory::sections`].
    pub(super) section: u32,
    pub(super) tally: Tally,
}

impl Directory {
    /// The last position of the batch, by which the batch is known.
    pub(super) fn last(&self) -> Position {
        Position(self.first.0 + self.runs.len() as u64 - 1)
    }

    /// The run at `position`, unless that lies outside the batch or was erased before retirement.
    fn at(&self, position: Position) -> Option<DirectoryRun> {
        *self.runs.get(position.0.checked_sub(self.first.0)? as usize)?
    }
}

/// The row that locates consecutive runs of one stream in one archive batch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Section {
    /// The last position of the section's batch.
    pub(crate) batch: Position,
    /// The location of the encoded runs.
    pub(crate) extent: Extent,
    /// The position of the first run.
    pub(crate) first: Position,
    /// The position of the last run. Runs of other streams may lie between it and `first`.
    pub(crate) last: Position,
    /// The stream's place before the first run.
    pub before: Place,
    /// The end of the stream's history after the last run.
    pub after: Mark,
    /// The number of runs, which is at least one.
    pub runs: u64,
    /// The total size of the runs' payloads, wherever they are stored.
    pub(crate) bytes: u64,
    /// When the first run committed here.
    pub(crate) time: SteadyTime,
    /// The addresses of the payloads that are not in the section, so that they can be released even
    /// if it cannot be read.
    outside: Vec<(Arena, Range<u64>)>,
}

impl Section {
    /// The addresses of those payloads of the section's runs that it does not hold itself.
    pub(crate) fn outside(&self) -> impl Iterator<Item = Range<Address>> {
        self.outside.iter().map(|&(arena, Range { start, end })| {
            Address { arena, offset: start }..Address { arena, offset: end }
        })
    }
}

/// One run as it is encoded in a section.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ArchivedRun {
    pub(crate) position: Position,
    pub(crate) entry: HistoryEntry,
    /// The run's bytes, if they were small enough to be moved here. Otherwise the entry's extent still locates
    /// them.
    pub(crate) payload: Option<Bytes>,
}

/// The prefix of the directories, each keyed by the last position of its batch.
pub(super) fn directories() -> Key<Directory> {
    Key::new(Table::Directories)
}

/// The key of the number of sections that a batch has left. The directory is deleted with the last.
pub(super) fn live_key(batch: Position) -> Key<u64> {
    Key::new(Table::LiveSections).number(batch.0)
}

/// The prefix of a stream's sections, each keyed by the place after its last run.
fn sections(stream: &StreamRef) -> Key<Section> {
    Key::new(Table::Sections).stream(stream)
}

impl Rows {
    /// The first `limit` sections of `stream` that end after `place`.
    pub fn sections_after(
        &self,
        stream: &StreamRef,
        place: Place,
        limit: usize,
    ) -> Result<Vec<Section>> {
        self.scan(sections(stream).place(place).successor()..sections(stream).end(), limit)
    }

    /// The directory of the first batch that ends at or after `position`.
    fn directory(&self, position: Position) -> Result<Option<Arc<Directory>>> {
        self.cache::<Cache>().directory(position, || {
            self.first(directories().number(position.0)..directories().end())
        })
    }

    /// What the directory alone tells of a retired position.
    pub(crate) fn archived_summary(&self, position: Position) -> Result<Option<RunSummary>> {
        let Some(directory) = self.directory(position)? else { return Ok(None) };
        let Some(run) = directory.at(position) else { return Ok(None) };
        let Some(start) = directory.sections.get(run.section as usize) else { return Ok(None) };
        Ok(Some(RunSummary {
            stream: start.stream.clone(),
            tally: run.tally,
            time: start.time,
            batch: Some(directory.last()),
        }))
    }

    /// The section that holds a retired position, unless that run has been erased.
    pub(crate) fn section_at(&self, position: Position) -> Result<Option<Section>> {
        let Some(directory) = self.directory(position)? else { return Ok(None) };
        let Some(run) = directory.at(position) else { return Ok(None) };
        let Some(SectionStart { stream, place, .. }) = directory.sections.get(run.section as usize)
        else {
            return Ok(None);
        };
        let holds = |section: &Section| (section.first..=section.last).contains(&position);
        Ok(self.first(sections(stream).place(*place)..sections(stream).end())?.filter(holds))
    }

    /// The entry at a retired position, unless it has been erased. This reads the whole section.
    pub(crate) fn archived_at(&self, position: Position) -> Result<Option<HistoryEntry>> {
        let Some(section) = self.section_at(position)? else { return Ok(None) };
        let runs = self.read_section(&section)?;
        let found = runs.binary_search_by_key(&position, |run| run.position).ok();
        Ok(found.map(|at| runs[at].entry.clone().with_payload(runs[at].payload.clone())))
    }

    /// The runs of a section, from this view's cache or from the disk.
    pub(crate) fn read_section(&self, section: &Section) -> Result<Arc<Vec<ArchivedRun>>> {
        self.cache::<Cache>().section(
            section,
            || self.count_archive_read(),
            || decode_versioned(&self.payload(&section.extent)?, section.extent),
        )
    }

    /// The positions of a section's runs, from the index alone.
    pub(crate) fn positions_of(&self, section: &Section) -> Result<Vec<Position>> {
        let lost =
            || StoreError::damaged(format_args!("the index of archive batch {}", section.batch.0));
        let directory = self.directory(section.first)?.ok_or_else(lost)?;
        let number = |position| directory.at(position).map(|run| run.section);
        let ours = number(section.first).ok_or_else(lost)?;
        Ok((section.first.0..=section.last.0)
            .map(Position)
            .filter(|at| number(*at) == Some(ours))
            .collect())
    }

    /// The number of archive batches that this view has read from the disk.
    pub fn batches_read(&self) -> u64 {
        self.cache::<Cache>().reads()
    }

    /// The number of archive batches and ranges of receipts that the store and all its views have
    /// read from the disk.
    pub fn all_batches_read(&self) -> u64 {
        self.archive_reads()
    }
}

impl HistoryTables<'_> {
    /// Writes a section for `runs`, which are consecutive runs of one stream in the batch that ends
    /// at `batch`.
    pub(super) fn put_section(&mut self, batch: Position, runs: &[ArchivedRun]) -> Result<()> {
        assert!(!runs.is_empty(), "a section has at least one run");
        let first = &runs[0];
        let last = &runs[runs.len() - 1];
        let outside = outside_ranges(runs);
        let copied: usize =
            runs.iter().filter_map(|run| run.payload.as_ref()).map(Bytes::len).sum();
        let section = Section {
            batch,
            extent: self.put_payload(
                PayloadOwner::Archive,
                &encode_versioned(&runs, copied + ENTRY_BYTES * runs.len()),
            )?,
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

    /// Replaces a section with one that holds `runs`, or removes it if there are none. The caller
    /// releases the payloads of any runs that it leaves out.
    pub(crate) fn replace_section(
        &mut self,
        stream: &StreamRef,
        old: &Section,
        runs: &[ArchivedRun],
    ) -> Result<()> {
        self.store.rows.open.rearranges = true;
        self.delete(sections(stream).place(old.after.place));
        match self.get(live_key(old.batch))? {
            _ if !runs.is_empty() => self.put_section(old.batch, runs)?,
            Some(live @ 2..) => {
                self.put(live_key(old.batch), &(live - 1));
                if (live - 1).is_power_of_two() {
                    self.shrink_directory(old.batch, live - 1)?;
                }
            }
            _ => {
                self.delete(live_key(old.batch));
                self.delete(directories().number(old.batch.0));
            }
        }
        self.release_payload(&old.extent)
    }

    /// Takes the sections that are gone out of a batch's directory, if they are at least as many
    /// as the `live` ones. Otherwise one lasting stream would keep the names of all deleted ones.
    fn shrink_directory(&mut self, batch: Position, live: u64) -> Result<()> {
        let Some(old) = self.get(directories().number(batch.0))? else { return Ok(()) };
        if (old.sections.len() as u64) < 2 * live {
            return Ok(());
        }
        let mut is_live = Vec::new();
        for (index, SectionStart { stream, place, .. }) in (0..).zip(&old.sections) {
            let section = self.first(sections(stream).place(*place)..sections(stream).end())?;
            let first_run = section.and_then(|section| old.at(section.first));
            is_live.push(first_run.is_some_and(|run| run.section == index));
        }
        let mut new = Directory { first: old.first, sections: Vec::new(), runs: Vec::new() };
        let mut new_indexes = Vec::new();
        for (start, is_live) in old.sections.into_iter().zip(is_live) {
            new_indexes.push(is_live.then_some(new.sections.len() as u32));
            new.sections.extend(is_live.then_some(start));
        }
        for run in old.runs {
            new.runs.push(run.and_then(|run| {
                Some(DirectoryRun { section: (*new_indexes.get(run.section as usize)?)?, ..run })
            }));
        }
        self.put(directories().number(batch.0), &new);
        Ok(())
    }

    /// Replaces the run at `position`, in its row or its section, with another encoding of the same
    /// run, and frees the old payload. The run's entry must be readable.
    pub(crate) fn replace_run(&mut self, position: Position, new: StoredRun) -> Result<()> {
        self.store.rows.open.rearranges = true;
        let stream = new.stream.clone();
        let added = new.payload.length();
        let old =
            if let Some(IndexRow { records, entry: Some(old) }) = self.get(entry_key(position))? {
                self.release_payload(&old.run.payload)?;
                let entry = HistoryEntry { run: new, notice: old.notice, time: old.time };
                self.put(entry_key(position), &IndexRow { records, entry: Some(entry) });
                old.run
            } else {
                let Some(section) = self.section_at(position)? else {
                    return self.release_payload(&new.payload);
                };
                let mut runs = self.read_section(&section)?.to_vec();
                let Some(run) = runs.iter_mut().find(|run| run.position == position) else {
                    return self.release_payload(&new.payload);
                };
                let old = mem::replace(&mut run.entry.run, new);
                if run.payload.take().is_none() {
                    self.release_payload(&old.payload)?;
                }
                self.replace_section(&stream, &section, &runs)?;
                old
            };
        self.change_stream_bytes(&stream, added, old.payload.length())
    }

    /// Replaces or removes a section that cannot be read, and releases all the payloads of its old
    /// runs.
    pub(crate) fn replace_unreadable(
        &mut self,
        stream: &StreamRef,
        old: &Section,
        runs: &[ArchivedRun],
    ) -> Result<()> {
        for range in old.outside() {
            self.store.release_records(range);
        }
        self.replace_section(stream, old, runs)
    }
}

/// The addresses of the payloads that `runs` do not hold themselves, with adjacent ones joined.
fn outside_ranges(runs: &[ArchivedRun]) -> Vec<(Arena, Range<u64>)> {
    let mut ranges: Vec<(Arena, Range<u64>)> = Vec::new();
    for run in runs.iter().filter(|run| run.payload.is_none()) {
        let Range { start, end } = run.entry.run.payload.range();
        match ranges.last_mut() {
            Some((arena, last)) if *arena == start.arena && last.end == start.offset => {
                last.end = end.offset
            }
            _ => ranges.push((start.arena, start.offset..end.offset)),
        }
    }
    ranges
}
