//! Backing up a node, and making a data directory from a backup.

use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{Backup, LocalDisk, Rows, ServerFiles};
use tidepost_wire::PublicKey;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Error, Node, blocking, writer};

/// The pieces that are read ahead of whoever takes them. One is about 1 MiB.
const PIECES_AHEAD: usize = 2;
/// How often a backup whose reader has paused looks whether it must let go of the disk.
const PAUSED_POLL: Duration = Duration::from_millis(200);

/// The bytes of a backup, which a [`BackupReader`](crate::BackupReader) checks and restores.
/// Dropping it ends the backup.
pub struct BackupStream {
    pieces: mpsc::Receiver<Piece>,
    is_whole: bool,
}

struct Piece {
    bytes: Bytes,
    completes_backup: bool,
}

impl BackupStream {
    /// If the disk fails or the node stops, it ends early or with a piece that says so, and no reader takes the backup.
    pub async fn next(&mut self) -> Option<Bytes> {
        let piece = self.pieces.recv().await?;
        self.is_whole = piece.completes_backup;
        Some(piece.bytes)
    }

    /// Whether all of it has been taken, with no failure.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }
}

impl Node {
    /// Starts a backup of all that has been acknowledged so far. The node goes on meanwhile.
    /// `key` is that of the key file, which must be one that this data has been used with.
    pub async fn backup(&self, files: ServerFiles, key: PublicKey) -> Result<BackupStream, Error> {
        self.barrier().await?;
        let (disk, name) = (self.glance(|opened| Ok(opened.disk.clone())).await?, self.status().await?.name);
        let (pieces, stream) = mpsc::channel(PIECES_AHEAD);
        let runtime = Handle::current();
        blocking(move || {
            Rows::new(disk.clone()).check_own_key(&name, &key)?;
            let backup = Backup::start(disk.clone(), &files)?;
            writer::spawn("backup", move || runtime.block_on(send(backup, &disk, &pieces)))
        })
        .await?;
        Ok(BackupStream { pieces: stream, is_whole: false })
    }
}

/// A reader may pause for as long as it likes, but must not keep a disk that has failed from being opened again.
async fn send(mut backup: Backup, disk: &LocalDisk, pieces: &mpsc::Sender<Piece>) {
    while let Some(bytes) = backup.next() {
        loop {
            match timeout(PAUSED_POLL, pieces.reserve()).await {
                Ok(Ok(room)) => break room.send(Piece { bytes, completes_backup: backup.is_whole() }),
                Err(_paused) if !disk.has_ended_backups() => {}
                _ => return,
            }
        }
    }
}
