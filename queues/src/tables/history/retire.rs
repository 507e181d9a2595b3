//! Retirement: moves the oldest history out of the database's rows and into the *archive*, which is
//! in payloads (bulk bytes, stored apart). That keeps the database small.
//!
//! History is stored in *runs*, each of consecutive writes to one stream, which the *commit index*
//! lists in order. Each step takes the next range of that list as one archive *batch*, and groups
//! its runs by stream into *sections*. The sections are written and the rows deleted in one commit,
//! so readers find every run either in a row or in the archive. The replicator decides when to take
//! a step.

use std::collections::BTreeMap;

use tidepost_wire::{Position, StreamRef};

use super::archive::{ArchivedRun, Directory, DirectoryRun, SectionStart, directories, live_key};
use super::commit_index::{IndexRow, entry_key, index_of};
use crate::base::error::Result;
use crate::engine::handle::HistoryTables;
use crate::engine::payload::ReadAhead;
use crate::engine::store::Store;

/// The positions that are read at a time. Most archive batches have no more.
const PAGE_POSITIONS: usize = 2048;
/// The most positions in one archive batch.
const POSITIONS: usize = 4 * PAGE_POSITIONS;
/// A batch takes another page while its sections average fewer runs than this. Each section costs a
/// row for ever, and a read whenever its stream is read.
const SECTION_RUNS: usize = 16;
/// A batch takes no more runs once it has copied this many bytes of small payloads.
const COPIED_BYTES: u64 = 2 << 20;
/// A batch takes no more runs once its payloads, copied or not, total this many bytes.
const PAYLOAD_BYTES: u64 = 16 << 20;

/// An archive batch that is being put together.
struct NewBatch {
    directory: Directory,
    /// The runs of each section, in the order of the directory's sections.
    sections: Vec<Vec<ArchivedRun>>,
    /// The index in `sections` of each stream's latest section.
    latest: BTreeMap<StreamRef, usize>,
    /// The payload bytes that were copied into the sections.
    copied_bytes: u64,
    /// The payload bytes of all the runs.
    payload_bytes: u64,
}

impl NewBatch {
    fn starting_at(first: Position) -> Self {
        Self {
            directory: Directory { first, sections: Vec::new(), runs: Vec::new() },
            sections: Vec::new(),
            latest: BTreeMap::new(),
            copied_bytes: 0,
            payload_bytes: 0,
        }
    }

    fn is_full(&self) -> bool {
        self.copied_bytes >= COPIED_BYTES || self.payload_bytes >= PAYLOAD_BYTES
    }

    /// Whether its runs are spread over so many streams that it should take another page.
    fn is_scattered(&self) -> bool {
        let positions = self.directory.runs.len();
        positions < POSITIONS && positions < SECTION_RUNS * self.sections.len()
    }

    fn next_position(&self) -> Position {
        Position(self.directory.first.0 + self.directory.runs.len() as u64)
    }

    /// Adds the run at the next position. It joins its stream's latest section if it follows that
    /// with no gap, and otherwise begins a new one.
    fn push(&mut self, archived: ArchivedRun) {
        debug_assert_eq!(
            archived.position,
            self.next_position(),
            "a batch has consecutive positions"
        );
        let run = &archived.entry.run;
        self.copied_bytes += archived.payload.as_ref().map_or(0, |bytes| bytes.len() as u64);
        self.payload_bytes += run.payload.length();
        let continues = |n: &usize| {
            self.sections[*n]
                .last()
                .is_some_and(|last| last.entry.run.after == run.placement.before)
        };
        let section =
            self.latest.get(&run.stream).copied().filter(continues).unwrap_or(self.sections.len());
        if section == self.sections.len() {
            self.latest.insert(run.stream.clone(), section);
            self.directory.sections.push(SectionStart {
                stream: run.stream.clone(),
                place: run.after.place,
                time: archived.entry.time,
            });
            self.sections.push(Vec::new());
        }
        self.directory
            .runs
            .push(Some(DirectoryRun { section: section as u32, tally: run.tally() }));
        self.sections[section].push(archived);
    }
}

impl Store {
    /// The number of records whose runs have not been retired.
    pub fn recent_records(&self) -> u64 {
        self.meta.records - self.meta.retired.records
    }

    /// The position through which the commit index is in the archive.
    fn retired(&self) -> Position {
        self.meta.retired.position
    }
}

impl HistoryTables<'_> {
    /// Retires one batch of the runs that lie at or before `through`, but not those with the newest
    /// `keep` records. Returns the number of records retired.
    pub fn retire_history(&mut self, through: Position, keep: u64) -> Result<u64> {
        let most_records = self.store.meta.records.saturating_sub(keep);
        let before = self.store.meta.retired.records;
        let mut batch = NewBatch::starting_at(Position(self.retired().0 + 1));
        while self.take_page(&mut batch, through, most_records)? && batch.is_scattered() {}
        if batch.directory.runs.is_empty() {
            return Ok(0);
        }

        let last = batch.directory.last();
        self.store.meta.retired.position = last;
        self.store.rows.open.rearranges = true;
        for runs in &batch.sections {
            self.put_section(last, runs)?;
        }
        if !batch.sections.is_empty() {
            self.put(directories().number(last.0), &batch.directory);
            self.put(live_key(last), &(batch.sections.len() as u64));
        }
        Ok(self.store.meta.retired.records - before)
    }

    /// Moves the next page of runs from their rows to `batch`, as long as no more than
    /// `most_records` are retired in all. Returns whether it took a whole page.
    fn take_page(
        &mut self,
        batch: &mut NewBatch,
        through: Position,
        most_records: u64,
    ) -> Result<bool> {
        let keys = entry_key(batch.next_position())..entry_key(Position(through.0 + 1));
        let rows = self.scan(keys, PAGE_POSITIONS)?;
        let is_whole = rows.len() == PAGE_POSITIONS;
        let mut rows = rows.into_iter();
        let mut ahead = ReadAhead::default();
        while let Some(IndexRow { records, entry }) = rows.next() {
            if records > most_records || batch.is_full() {
                return Ok(false);
            }
            self.store.meta.retired.records = records;
            let position = batch.next_position();
            self.delete(entry_key(position));
            let Some(entry) = entry else {
                batch.directory.runs.push(None);
                continue;
            };
            let later =
                rows.as_slice().iter().filter_map(|row| Some(&row.entry.as_ref()?.run.payload));
            let payload =
                self.store.take_if_small_reading_ahead(&entry.run.payload, later, &mut ahead)?;
            self.delete(index_of(&entry.run.stream).place(entry.run.after.place));
            batch.push(ArchivedRun { position, entry, payload });
        }
        Ok(is_whole)
    }
}
