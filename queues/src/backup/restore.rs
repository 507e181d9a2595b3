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
use super::read::{BackupReader, BackupSummary};
use crate::base::disk::{Disk, Files};
use crate::base::error::{Result, StoreError};
use crate::base::loss::Loss;
use crate::base::snapshot::SnapshotChunk;
use crate::engine::store::Store;
use crate::local::LocalDisk;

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
        let disk = Arc::new(LocalDisk::open(data)?);
        let mut unsynced = None;
        while let Some(chunk) = self.next_chunk()? {
            match chunk {
                SnapshotChunk::Rows(rows) => disk.commit(&rows)?,
                SnapshotChunk::Piece { segment, at, bytes } => {
                    // Each segment is synced once, when the next one begins.
                    if let Some(last) = unsynced
                        && last != segment
                    {
                        disk.sync(last)?;
                    }
                    unsynced = Some(segment);
                    disk.append(segment, at, &bytes)?;
                }
            }
        }
        if let Some(last) = unsynced {
            disk.sync(last)?;
        }
        disk.commit(&Loss::Restored.as_rows())?;
        Store::open(disk.clone(), name)?.check_own_key(name, key)?;
        disk.close()?;
        Ok(self.summary)
    }
}
