//! Replaces damaged history with sound copies of the same runs, which a repair has fetched from a
//! peer.
//!
//! A run is consecutive deltas (writes) of one stream. The caller has verified the copies and
//! stored their *payloads*, the encoded bytes. Every run keeps its position in the *commit index*,
//! the table of all committed runs, so the cursors of the servers that copy it stay valid. A recent
//! run is in a database row. An old one is in a *section* of the archive, one checksummed block of
//! a file, which is then written anew.

use tidepost_wire::{Position, StreamRef};

use crate::base::error::Result;
use crate::engine::handle::HistoryTables;
use crate::tables::history::archive::{ArchivedRun, Section};
use crate::tables::history::commit_index::{HistoryEntry, StoredRun};

impl HistoryTables<'_> {
    /// Replaces the run at `position` with `sound`, and frees its damaged payload. The run's entry
    /// must be readable.
    pub fn mend_run(&mut self, position: Position, sound: StoredRun) -> Result<()> {
        // The copy may have records that have been trimmed here.
        self.begin_erasing(&sound.stream)?;
        self.replace_run(position, sound)
    }

    /// Replaces an unreadable archive section with a new one made from `entries`, which must have
    /// one entry for each of its runs, in order.
    pub fn mend_section(
        &mut self,
        stream: &StreamRef,
        section: &Section,
        entries: Vec<HistoryEntry>,
    ) -> Result<()> {
        let mut archived = Vec::new();
        for (position, entry) in self.positions_of(section)?.into_iter().zip(entries) {
            let payload = self.store.take_if_small(&entry.run.payload)?;
            archived.push(ArchivedRun {
                position,
                entry: HistoryEntry { time: section.time, ..entry },
                payload,
            });
        }
        self.begin_erasing(stream)?;
        self.replace_unreadable(stream, section, &archived)
    }
}
