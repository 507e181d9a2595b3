//! Tells which streams' *heads* a commit changes, for those who cache heads.
//!
//! A head is what a reader must know of a stream: where it ends, what is missing from it, and
//! whether it is broken. The answer comes from the keys of the rows that the commit writes, so no
//! code that changes a stream can forget to say so.

use tidepost_wire::StreamRef;

use crate::base::table::{Key, Table};
use crate::engine::commit::Commit;
use crate::engine::handle::FollowerTables;

/// The tables from which a head is read. Each has one row for a stream.
const TABLES: [Table; 4] = [Table::Streams, Table::Tombstones, Table::Missing, Table::Broken];

/// The name by which [`Commit::changed_heads`] knows a stream.
pub fn head_key(stream: &StreamRef) -> Vec<u8> {
    let mut key = Key::<()>::new(Table::Streams).stream(stream).into_bytes();
    key.remove(0);
    key
}

impl Commit {
    /// The [`head_key`] of each stream whose head may change, or `None` if that is any stream.
    pub fn changed_heads(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let keys_in = |table: Table| {
            let keys = vec![table as u8]..vec![table as u8 + 1];
            self.transaction.rows.range(keys).map(|(key, _)| &key[1..])
        };
        (!self.changes_all_heads).then(|| TABLES.into_iter().flat_map(keys_in))
    }
}

impl FollowerTables<'_> {
    /// Notes that something has changed which the heads of all of a host's streams show.
    pub fn note_change_of_all_heads(&mut self) {
        self.store.rows.open.changes_all_heads = true;
        self.request_commit();
    }
}
