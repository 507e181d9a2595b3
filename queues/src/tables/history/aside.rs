//! Runs that arrived for a broken stream and could not commit, kept as evidence until the stream is
//! repaired, its copy here is deleted, or the stream is trimmed or deleted past them.
//!
//! A stream breaks when it has two conflicting histories. A run (consecutive writes) that is set
//! aside belongs to no queue and is no part of the history, so readers never see it. Each row owns
//! its run's *payload*, the stored bytes, which are freed with the row.

use tidepost_wire::{Place, StreamRef};

use super::commit_index::StoredRun;
use super::erasing::Budget;
use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;

/// The key of a run that is set aside. It includes the history hash, so that both branches of a
/// fork are kept.
fn aside_key(run: &StoredRun) -> Key<StoredRun> {
    Key::new(Table::Aside)
        .stream(&run.stream)
        .place(run.after.place)
        .bytes(run.after.hash.as_bytes())
}

impl Rows {
    /// The first `limit` of the stream's runs that were set aside, by the places at which they end.
    pub fn runs_set_aside(&self, stream: &StreamRef, limit: usize) -> Result<Vec<StoredRun>> {
        self.scan(Key::new(Table::Aside).stream(stream).all(), limit)
    }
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
        let runs = self.runs_set_aside(stream, limit)?;
        runs.iter().try_for_each(|run| self.remove_aside(run))?;
        Ok(runs.len())
    }

    /// Deletes the runs set aside that may have records at or before `floor`, as far as the budget
    /// allows. Returns whether none is left.
    pub(super) fn erase_aside_below(
        &mut self,
        stream: &StreamRef,
        floor: Place,
        budget: &mut Budget,
    ) -> Result<bool> {
        let limit = budget.left();
        let mut runs = self.runs_set_aside(stream, limit)?;
        runs.retain(|run| {
            let start = run.placement.before.place;
            (start.since, start.version) < (floor.since, floor.version)
        });
        for run in &runs {
            self.remove_aside(run)?;
            budget.spend(1, run.payload.length());
        }
        Ok(runs.len() < limit)
    }

    fn remove_aside(&mut self, run: &StoredRun) -> Result<()> {
        self.delete(aside_key(run));
        self.release_payload(&run.payload)
    }
}
