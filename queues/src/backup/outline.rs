//! Tells whether one backup of a server continues another, or the server lost history between the
//! two.
//!
//! The backup command asks this before it overwrites an older backup, which may be the only copy of
//! what was lost. The *commit index* is a table that gives a position to everything that a server
//! has committed. Each start of the server tags the positions that it adds with a random *branch*
//! number. Two backups that have the same branch at a position have the same history up to it.
//! Nothing here does I/O.

use std::collections::BTreeMap;

use tidepost_wire::Position;

use crate::base::transaction::RowChanges;
use crate::engine::meta::position_in_row;
use crate::tables::history::commit_index::branch_in_row;

/// How far the commit index in a backup reaches, and which start of the server wrote each part of
/// it.
#[derive(Debug, Default)]
pub struct BackupOutline {
    /// The last position in the commit index.
    end: Position,
    /// Each start's random number, by the first position that it wrote.
    branches: BTreeMap<Position, u64>,
}

impl BackupOutline {
    /// Takes what the outline needs from some of a backup's rows. A row that cannot be decoded is
    /// skipped: opening the restored data reports it.
    pub(super) fn note(&mut self, rows: &RowChanges) {
        for (key, value) in rows {
            let Some(value) = value else { continue };
            if let Some(end) = position_in_row(key, value) {
                self.end = end;
            } else if let Some((first, branch)) = branch_in_row(key, value) {
                self.branches.insert(first, branch);
            }
        }
    }

    /// Whether this commit index begins with the whole of the `older` one.
    pub fn continues(&self, older: &Self) -> bool {
        self.end >= older.end && self.branch_at(older.end) == older.branch_at(older.end)
    }

    /// The random number of the start that wrote `position`.
    fn branch_at(&self, position: Position) -> Option<u64> {
        self.branches.range(..=position).next_back().map(|(_, branch)| *branch)
    }
}
