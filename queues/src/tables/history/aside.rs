//! x

use tidepost_wire::StreamRef;

use super::commit_index::StoredRun;
use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;

/// Keyed by hash as well as place, so that both branches of a fork are kept.
fn aside_key(run: &StoredRun) -> Key<StoredRun> {
    Key::new(Table::Aside).stream(&run.stream).place(run.after.place).bytes(run.after.hash.as_bytes())
}

impl HistoryTables<'_> {
    /// Keeps a run of a broken stream as evidence, outside any FIFO.
    pub fn set_aside(&mut self, run: &StoredRun) -> Result<()> {
        if self.get(aside_key(run))?.is_some() {
            return self.release_payload(&run.payload);
        }
        self.put(aside_key(run), run);
        Ok(())
    }

    /// Deletes up to `limit` of the runs that were set aside, and gives their number.
    pub fn erase_aside(&mut self, stream: &StreamRef, limit: usize) -> Result<usize> {
        let runs: Vec<StoredRun> = self.scan(Key::new(Table::Aside).stream(stream).all(), limit)?;
        for run in &runs {
            self.delete(aside_key(run));
            self.release_payload(&run.payload)?;
        }
        Ok(runs.len())
    }
}
