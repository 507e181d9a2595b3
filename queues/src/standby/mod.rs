//! The database of a *standby*: a machine of a cluster that only keeps a copy, while another, the
//! *coordinator*, runs the server.
//!
//! The *journal* is the replicated log of the coordinator's transactions. A standby applies its
//! entries directly to the disk, with no [`Store`] open, or is rebuilt from a snapshot. The caller
//! must apply only entries that every in-sync member has synced, because none can be undone.
//!
//! The *log id* (like Raft's term and index) of the last applied entry is a row, written atomically
//! with that entry. A store without that row is not whole and must not be served, so a rebuild
//! deletes the row first and writes it last.

use bytes::Bytes;
use tidepost_wire::{Entries, LogId, decode, encode};

use crate::backup::ServerFiles;
use crate::base::disk::{Disk, RowChanges};
use crate::base::error::Result;
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::snapshot::SnapshotChunk;
use crate::base::table::{Key, Table};
use crate::engine::commit::{Commit, applied_key, log_id_row};
use crate::engine::payload::cut_unused_segments;
use crate::engine::rows::decode_row;
use crate::engine::store::Store;

/// The most rows that one transaction deletes when a store is emptied.
const ERASED_ROWS: usize = 4096;

/// The key of the server's configuration, key and token, which all members share.
fn files_key() -> Key<[Bytes; 3]> {
    Key::new(Table::SharedFiles)
}

impl SnapshotChunk {
    /// Removes and returns the log id at which the snapshot stands, if its row is in this chunk.
    /// That row must be stored last, since it declares the store whole.
    pub fn take_log_id(&mut self) -> Option<LogId> {
        let Self::Rows(rows) = self else { return None };
        decode(&rows.remove(&applied_key())??).ok()
    }
}

impl Commit {
    /// Encodes the commit as the body of a journal entry.
    pub fn to_entry(&self) -> Bytes {
        encode_versioned(self, self.bytes as usize + 16 * self.rows.len() + 1024)
    }

    /// A commit of these rows alone, which no [`Store`] made and which has no number.
    pub fn of_rows(rows: RowChanges) -> Self {
        Self { rows, ..Self::default() }
    }
}

impl Store {
    /// Stores the server's files in a row, so that they reach the other members in order with all
    /// other writes.
    pub fn store_shared_files(&mut self, files: ServerFiles) {
        self.put(files_key(), &files.into());
    }
}

/// A member's store, while no server has it open.
pub struct StandbyStore<'a>(pub &'a dyn Disk);

impl StandbyStore<'_> {
    /// The last journal entry that the store has applied, or `None` if the store is not whole.
    pub fn applied(&self) -> Result<Option<LogId>> {
        let key = applied_key();
        self.0.get(&key)?.map(|value| decode_row(&key, &value)).transpose()
    }

    /// The server's files as they were last [shared](Store::store_shared_files).
    pub fn files(&self) -> Result<Option<ServerFiles>> {
        let key = files_key().into_bytes();
        let Some(value) = self.0.get(&key)? else { return Ok(None) };
        Ok(Some(decode_row::<[Bytes; 3]>(&key, &value)?.into()))
    }

    /// Turns a single server's store into a new cluster's first, whose journal goes on after `id`.
    pub fn bootstrap(&self, id: LogId, files: ServerFiles) -> Result<()> {
        let mut rows = log_id_row(id);
        rows.insert(files_key().into_bytes(), Some(encode(&<[Bytes; 3]>::from(files))));
        self.0.commit(&rows)
    }

    /// Declares the store whole, and standing at the journal entry `id`.
    pub fn mark_applied(&self, id: LogId) -> Result<()> {
        self.cut_tails()?;
        self.0.commit(&log_id_row(id))
    }

    /// Truncates the segment bytes that a crash left of a half-applied entry. This must be done
    /// before the next entry is applied.
    pub fn cut_tails(&self) -> Result<()> {
        cut_unused_segments(self.0)?;
        Ok(())
    }

    /// Writes the entries as one transaction.
    pub fn apply(&self, entries: &Entries) -> Result<()> {
        let mut all = Commit::default();
        for body in &entries.bodies {
            let Commit { appends, rows, unused, .. } =
                decode_versioned(body, "an entry of the journal")?;
            all.appends.extend(appends);
            all.rows.extend(rows);
            all.unused.extend(unused);
        }
        all.rows.append(&mut log_id_row(entries.last()));
        all.write_segments(self.0)?;
        all.write_rows(self.0, &all.rows)
    }

    /// Empties the store. It is first marked as not whole, so a crash midway is safe.
    pub fn erase(&self) -> Result<()> {
        self.0.commit(&[(applied_key(), None)].into())?;
        for table in 1..u8::MAX {
            let mut from = vec![table];
            while let rows = self.0.scan(&from[..]..&[table + 1][..], ERASED_ROWS)?
                && let Some((last, _)) = rows.last()
            {
                from.clone_from(last);
                self.0.commit(&rows.into_iter().map(|(key, _)| (key, None)).collect())?;
            }
        }
        self.cut_tails()
    }

    /// Stores and syncs the next chunk of a snapshot.
    pub fn install(&self, chunk: &SnapshotChunk) -> Result<()> {
        match chunk {
            SnapshotChunk::Rows(rows) => self.0.commit(rows),
            SnapshotChunk::Piece { segment, at, bytes } => {
                self.0.append(*segment, *at, bytes)?;
                self.0.sync(*segment)
            }
        }
    }
}
