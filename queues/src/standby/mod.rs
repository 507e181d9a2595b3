//! A store that follows a cluster's journal: which entry it stands at, and how it is rebuilt from another's.
//!
//! The stamp of the last entry is a row, written with that entry. A store without the row is not whole.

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

/// The rows that one transaction of an erasure deletes.
const ERASED_ROWS: usize = 4096;

fn files_key() -> Key<[Bytes; 3]> {
    Key::new(Table::SharedFiles)
}

impl SnapshotChunk {
    /// Takes out the stamp at which the snapshot stands, if that is in this part. It must be stored last.
    pub fn take_log_id(&mut self) -> Option<LogId> {
        let Self::Rows(rows) = self else { return None };
        decode(&rows.remove(&applied_key())??).ok()
    }
}

impl Commit {
    /// The body of the journal entry that stands for it.
    pub fn to_entry(&self) -> Bytes {
        encode_versioned(self, self.bytes as usize + 16 * self.rows.len() + 1024)
    }

    /// One that no [`Store`] made.
    pub fn of_rows(rows: RowChanges) -> Self {
        Self { rows, ..Self::default() }
    }
}

impl Store {
    /// Keeps the server's files among the rows, so that they reach the other members in order with all else.
    pub fn share(&mut self, files: ServerFiles) {
        self.put(files_key(), &files.into());
    }
}

/// A member's store, while no server has it open.
pub struct StandbyStore<'a>(pub &'a dyn Disk);

impl StandbyStore<'_> {
    /// The last entry in it, if it is whole.
    pub fn applied(&self) -> Result<Option<LogId>> {
        let key = applied_key();
        self.0.get(&key)?.map(|value| decode_row(&key, &value)).transpose()
    }

    /// The last that were [shared](Store::share).
    pub fn files(&self) -> Result<Option<ServerFiles>> {
        let key = files_key().into_bytes();
        Ok(self.0.get(&key)?.map(|value| decode_row::<[Bytes; 3]>(&key, &value)).transpose()?.map(Into::into))
    }

    /// Makes a server's store the start of a journal.
    pub fn found(&self, stamp: LogId, files: ServerFiles) -> Result<()> {
        let mut rows = log_id_row(stamp);
        rows.insert(files_key().into_bytes(), Some(encode(&<[Bytes; 3]>::from(files))));
        self.0.commit(&rows)
    }

    /// Declares it whole, and standing at this entry.
    pub fn stand_at(&self, stamp: LogId) -> Result<()> {
        self.cut_tails()?;
        self.0.commit(&log_id_row(stamp))
    }

    /// Clears away what a crash left of an entry. To be done before the next is applied.
    pub fn cut_tails(&self) -> Result<()> {
        cut_unused_segments(self.0).map(drop)
    }

    /// Writes the entries as one transaction.
    pub fn apply(&self, entries: &Entries) -> Result<()> {
        let mut all = Commit::default();
        for body in &entries.bodies {
            let Commit { appends, rows, unused, .. } = decode_versioned(body, "an entry of the journal")?;
            all.appends.extend(appends);
            all.rows.extend(rows);
            all.unused.extend(unused);
        }
        all.rows.append(&mut log_id_row(entries.last()));
        all.write_segments(self.0)?;
        all.write_rows(self.0, &all.rows)
    }

    /// Makes it not whole, and then empties it.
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

    /// Stores and syncs the next part of a snapshot.
    pub fn install(&self, part: &SnapshotChunk) -> Result<()> {
        match part {
            SnapshotChunk::Rows(rows) => self.0.commit(rows),
            SnapshotChunk::Piece { segment, at, bytes } => {
                self.0.append(*segment, *at, bytes).and_then(|()| self.0.sync(*segment))
            }
        }
    }
}
