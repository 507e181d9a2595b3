//! Runs that arrived for a broken stream and could not commit, kept as evidence until the stream is
//! repaired or its copy here is deleted.
//!
//! A stream breaks when it has two conflicting histories. A run (consecutive writes) that is set
//! aside belongs to no queue and is no part of the history, so readers never see it. Each row owns
//! its run's *payload*, the stored bytes, which are freed with the row.

use tidepost_wire::StreamRef;

use super::commit_index::StoredRun;
use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;

/// The key of a run that is set aside. It includes the history hash, so that both branches of a
/// fork are kept.
fn aside_key(run: &StoredRun) -> Key<StoredRun> {
    Key::new(Table::Aside)
        .stream(&run.stream)
        .place(run.after.place)
        .bytes(run.after.hash.as_bytes())
}

impl HistoryTables<'_> {
    /// Keeps a run of a broken stream, and takes over its payload. If the same run is already kept,
    /// the new payload is freed.
    pub fn set_aside(&mut self, run: &StoredRun) -> Result<()> {
        if self.get(aside_key(run))?.is_some() {
            return self.release_payload(&run.payload);
        }
        self.put(aside_key(run), run);
        Ok(())
    }

    /// Deletes up to `limit` of the stream's runs that were set aside, and returns how many it
    /// deleted.
    pub fn erase_aside(&mut self, stream: &StreamRef, limit: usize) -> Result<usize> {
        let runs: Vec<StoredRun> = self.scan(Key::new(Table::Aside).stream(stream).all(), limit)?;
        for run in &runs {
            self.delete(aside_key(run));
            self.release_payload(&run.payload)?;
        }
        Ok(runs.len())
    }
}
