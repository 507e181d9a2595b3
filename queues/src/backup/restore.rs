//! Makes a new data directory from a backup.
//!
//! The directory is marked as restored, so the server that next runs on it knows that it may lack
//! acknowledged data, and fetches what it lacks from other servers before it commits new writes to
//! its own streams. Only the data directory is written here. The caller writes the configuration,
//! key and token, and moves the directory into place.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use tidepost_wire::{PublicKey, ServerName};

use super::BackupError;
use super::read::{BackupReader, BackupSummary, Part};
use crate::base::disk::Disk;
use crate::base::error::{Result, StoreError};
use crate::base::format::FORMAT;
use crate::base::loss::Loss;
use crate::base::snapshot::SnapshotChunk;
use crate::base::transaction::Transaction;
use crate::engine::store::Store;
use crate::local::LocalDisk;
use crate::migrate::OldBackup;
use crate::storage::Effort;

impl<R: Read> BackupReader<R> {
    /// Creates the directory `data`, which must not exist, for the server with this name and key.
    ///
    /// On success all of it is synced, with [`Loss::Restored`] on record. After a failure or a
    /// crash the directory is unusable, so give a temporary path.
    pub fn restore(
        mut self,
        data: &Path,
        name: &ServerName,
        key: &PublicKey,
    ) -> Result<BackupSummary, BackupError> {
        std::fs::create_dir(data)
            .map_err(|error| StoreError::io(format_args!("create {}", data.display()), error))?;
        if self.format() < FORMAT {
            self.restore_older(data)?;
        }
        let disk = Arc::new(LocalDisk::open(data)?);
        while let Some(Part::Chunk(chunk)) = self.next_part()? {
            disk.commit(&chunk.into())?;
            // A backup is not compressed, so it may only fit if it is compressed as it comes.
            if disk.storage().is_short_of_space()? {
                disk.storage().settle(Effort::Compress)?;
            }
        }
        disk.commit(&Transaction::of_rows(Loss::Restored.as_rows()))?;
        Store::open(disk.clone(), name)?.check_own_key(name, key)?;
        disk.storage().close()?;
        Ok(self.summary)
    }

    /// Writes all of a backup of format 1 to `data`.
    fn restore_older(&mut self, data: &Path) -> Result<(), BackupError> {
        let disk = LocalDisk::open(data)?;
        let mut old = OldBackup::new(disk.storage(), data);
        while let Some(part) = self.next_part()? {
            match part {
                Part::Chunk(SnapshotChunk::Rows(rows)) => old.add_rows(rows)?,
                Part::OfSegment(piece) => old.add_piece(piece)?,
                Part::Chunk(SnapshotChunk::Payloads(_)) => {
                    unreachable!("format 1 has no such frame")
                }
            }
        }
        Ok(old.finish()?)
    }
}
