//! Putting sound bytes from a peer in the place of damaged ones. Every run keeps its position.

use tidepost_wire::{Position, StreamRef};

use crate::base::error::Result;
use crate::engine::handle::HistoryTables;
use crate::tables::history::archive::{Archived, Section};
use crate::tables::history::commit_index::{HistoryEntry, Indexed, StoredRun, entry_key};

impl HistoryTables<'_> {
    /// Replaces the payload of the run at `position`, whose entry can be read, by that of the same run from a peer.
    pub fn mend_run(&mut self, position: Position, sound: StoredRun) -> Result<()> {
        self.store.rows.open.rearranges = true;
        if let Some(Indexed { records, entry: Some(old) }) = self.get(entry_key(position))? {
            self.release_payload(&old.run.payload)?;
            self.put(entry_key(position), &Indexed { records, entry: Some(HistoryEntry { run: sound, ..old }) });
        } else if let Some(section) = self.sections_after(&sound.stream, sound.placement.before.place, 1)?.pop() {
            let (mut runs, stream) = (self.read_section(&section)?.to_vec(), sound.stream.clone());
            if let Some(run) = runs.iter_mut().find(|run| run.position == position) {
                self.release_payload(&run.entry.run.payload)?;
                run.entry.run = sound;
            }
            self.replace_section(&stream, &section, &runs)?;
        }
        Ok(())
    }

    /// Writes a section that cannot be read anew, from as many runs as it had.
    pub fn mend_section(&mut self, stream: &StreamRef, section: &Section, entries: Vec<HistoryEntry>) -> Result<()> {
        let mut archived = Vec::new();
        for (position, entry) in self.positions_of(section)?.into_iter().zip(entries) {
            let payload = self.store.take_from_row(&entry.run.payload)?;
            archived.push(Archived { position, entry: HistoryEntry { time: section.time, ..entry }, payload });
        }
        self.replace_unreadable(stream, section, &archived)
    }
}
