//! Takes a backup of a running server (a `Node`), as a stream of bytes.
//!
//! A thread of its own reads a snapshot of the disk, a bounded way ahead of the caller, while the
//! node goes on. The backup holds all that was acknowledged before it began. This file only reads:
//! restoring is `BackupReader`'s job.

use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{Backup, LocalDisk, Rows, ServerFiles};
use tidepost_wire::PublicKey;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Node;
use super::threads::{blocking, spawn};
use crate::api::Error;

/// How many pieces are read ahead of the caller. A piece is about 1 MiB.
const PIECES_AHEAD: usize = 2;
/// How often a backup whose caller has paused checks whether it must let go of the disk.
const PAUSED_POLL: Duration = Duration::from_millis(200);

/// The bytes of a backup, which a [`BackupReader`](crate::BackupReader) checks and restores.
/// Dropping it ends the backup.
pub struct BackupStream {
    pieces: mpsc::Receiver<Piece>,
    is_whole: bool,
}

/// Some bytes of a backup, on their way from its thread to the caller.
struct Piece {
    bytes: Bytes,
    /// Whether the backup is whole with this piece.
    completes_backup: bool,
}

impl BackupStream {
    /// Returns the next bytes, or `None` at the end. If the disk fails or the node stops, the
    /// backup ends early or with a piece that says so, and a reader will refuse it.
    pub async fn next(&mut self) -> Option<Bytes> {
        let piece = self.pieces.recv().await?;
        self.is_whole = piece.completes_backup;
        Some(piece.bytes)
    }

    /// Whether all of the backup has been taken, with no failure and no damaged part left out.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }
}

impl Node {
    /// Starts a backup of all that has been acknowledged so far. The node goes on meanwhile.
    ///
    /// `files` go into the backup with the data. `key` is the public key of the key file among
    /// them, and must be one that this data has been used with.
    pub async fn backup(&self, files: ServerFiles, key: PublicKey) -> Result<BackupStream, Error> {
        self.barrier().await?;
        let disk = self.read_unsynced(|data| Ok(data.disk.clone())).await?;
        let name = self.status().await?.name;
        let (pieces, stream) = mpsc::channel(PIECES_AHEAD);
        let runtime = Handle::current();
        blocking(move || {
            Rows::new(disk.clone()).check_own_key(&name, &key)?;
            let backup = Backup::start(disk.clone(), &files)?;
            spawn("backup", move || runtime.block_on(send(backup, &disk, &pieces)))
        })
        .await?;
        Ok(BackupStream { pieces: stream, is_whole: false })
    }
}

/// Passes the backup's pieces to the caller. The caller may pause for as long as it likes, but that
/// must not keep a disk that has failed from being opened again.
async fn send(mut backup: Backup, disk: &LocalDisk, pieces: &mpsc::Sender<Piece>) {
    while let Some(bytes) = backup.next() {
        loop {
            match timeout(PAUSED_POLL, pieces.reserve()).await {
                Ok(Ok(room)) => {
                    break room.send(Piece { bytes, completes_backup: backup.is_whole() });
                }
                // The wait goes on unless the disk is being closed, or the caller has gone.
                Err(_paused) if !disk.storage().has_ended() => {}
                _ => return,
            }
        }
    }
}
