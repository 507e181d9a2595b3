//! Moving the oldest history out of the rows.

use std::collections::BTreeMap;

use tidepost_wire::Position;

use super::archive::{Archived, Directory, directories, live_key};
use super::commit_index::{Indexed, entry_key, index_of};
use crate::base::error::Result;
use crate::engine::handle::HistoryTables;
use crate::engine::store::Store;

/// A batch takes no more after this many positions, this many bytes from rows, or this many bytes of payload in all.
const POSITIONS: usize = 2048;
const COPIED_BYTES: u64 = 2 << 20;
const PAYLOAD_BYTES: u64 = 16 << 20;

impl Store {
    /// The records whose runs are still rows.
    pub fn recent_records(&self) -> u64 {
        self.meta.records - self.meta.retired.records
    }

    /// The commit index is in the archive through here.
    pub(crate) fn retired(&self) -> Position {
        self.meta.retired.position
    }
}

impl HistoryTables<'_> {
    /// Retires one batch of what lies at or before `through` and beyond the newest `keep` records, and gives the
    /// number of its records. The writer syncs its segment first, so a crash leaves the rows, and a tail that is cut.
    pub fn retire_history(&mut self, through: Position, keep: u64) -> Result<u64> {
        let (first, most) = (Position(self.retired().0 + 1), self.store.meta.records.saturating_sub(keep));
        let rows = self.scan(entry_key(first)..entry_key(Position(through.0 + 1)), POSITIONS)?;
        let mut directory = Directory { first, sections: Vec::new(), runs: Vec::new() };
        let (mut sections, mut open) = (Vec::<Vec<Archived>>::new(), BTreeMap::new());
        let (mut copied, mut bytes, mut reached) = (0, 0, self.store.meta.retired.records);
        for (position, Indexed { records, entry }) in (first.0..).map(Position).zip(rows) {
            if records > most || copied >= COPIED_BYTES || bytes >= PAYLOAD_BYTES {
                break;
            }
            reached = records;
            self.delete(entry_key(position));
            let Some(entry) = entry else {
                directory.runs.push(None);
                continue;
            };
            let run = &entry.run;
            let payload = self.store.take_from_row(&run.payload)?;
            copied += payload.as_ref().map_or(0, |bytes| bytes.len() as u64);
            bytes += run.payload.length();
            self.delete(index_of(&run.stream).place(run.after.place));
            let goes_on =
                |n: &usize| sections[*n].last().is_some_and(|last| last.entry.run.after == run.placement.before);
            let number = open.get(&run.stream).copied().filter(goes_on).unwrap_or(sections.len());
            if number == sections.len() {
                open.insert(run.stream.clone(), number);
                directory.sections.push((run.stream.clone(), run.after.place, entry.time));
                sections.push(Vec::new());
            }
            directory.runs.push(Some((number as u32, run.tally())));
            sections[number].push(Archived { position, entry, payload });
        }
        if directory.runs.is_empty() {
            return Ok(0);
        }
        let (last, records) = (directory.last(), reached - self.store.meta.retired.records);
        (self.store.meta.retired.position, self.store.meta.retired.records, self.store.rows.open.rearranges) =
            (last, reached, true);
        sections.iter().try_for_each(|runs| self.put_section(last, runs))?;
        if !sections.is_empty() {
            self.put(directories().number(last.0), &directory);
            self.put(live_key(last), &(sections.len() as u64));
        }
        Ok(records)
    }
}
