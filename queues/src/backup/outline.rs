//! Telling whether one backup of a server goes on from another, or the server has lost history in between.

use std::collections::BTreeMap;

use tidepost_wire::{Position, decode};

use crate::base::disk::RowChanges;
use crate::base::table::Table;
use crate::engine::meta::Meta;

/// How far the commit index in a backup reaches, and which start of the server wrote each stretch of it.
#[derive(Debug, Default)]
pub struct BackupOutline {
    end: Position,
    /// Each start's random number, by the first position that it wrote.
    branches: BTreeMap<Position, u64>,
}

impl BackupOutline {
    /// A row that cannot be decoded is passed over. Opening the restored data is what reports it.
    pub(super) fn note(&mut self, rows: &RowChanges) {
        for (key, value) in rows.iter().filter_map(|(key, value)| Some((key.split_first()?, value.as_ref()?))) {
            match key {
                (table, []) if *table == Table::Meta as u8 => {
                    self.end = decode::<Meta>(value).map(|meta| meta.position).unwrap_or_default();
                }
                (table, inverted) if *table == Table::Branches as u8 => {
                    let first = inverted.try_into().map(|bytes| Position(!u64::from_be_bytes(bytes)));
                    self.branches.extend(first.ok().zip(decode(value).ok()));
                }
                _ => {}
            }
        }
    }

    /// Whether this commit index begins with the whole of the `older` one.
    pub fn continues(&self, older: &Self) -> bool {
        self.end >= older.end && self.branch_at(older.end) == older.branch_at(older.end)
    }

    fn branch_at(&self, position: Position) -> Option<u64> {
        self.branches.range(..=position).next_back().map(|(_, branch)| *branch)
    }
}
