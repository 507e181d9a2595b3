//! Making a data directory from a backup.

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
    /// Makes `data`, which must not exist, for the server with this name and key. All of it is synced, with
    /// [`Loss::Restored`] on record. After a failure or a crash it is of no use, so make it in a scratch place.
    pub fn restore(mut self, data: &Path, name: &ServerName, key: &PublicKey) -> Result<BackupSummary, BackupError> {
        assert_eq!(self.summary.rows, 0, "a backup is restored from its first row");
        std::fs::create_dir(data).map_err(|error| StoreError::io(format_args!("create {}", data.display()), error))?;
        let (disk, mut unsynced) = (Arc::new(LocalDisk::open(data)?), None);
        while let Some(part) = self.next_part()? {
            match part {
                SnapshotChunk::Rows(rows) => disk.commit(&rows)?,
                SnapshotChunk::Piece { segment, at, bytes } => {
                    unsynced.replace(segment).filter(|last| *last != segment).map_or(Ok(()), |last| disk.sync(last))?;
                    disk.append(segment, at, &bytes)?;
                }
            }
        }
        unsynced.map_or(Ok(()), |last| disk.sync(last))?;
        disk.commit(&Loss::Restored.as_rows())?;
        Store::open(disk.clone(), name)?.check_own_key(name, key)?;
        disk.close()?;
        Ok(self.summary)
    }
}
