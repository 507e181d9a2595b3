//! Backing up a node, and making a data directory from a backup.

use bytes::Bytes;
use tidepost_queues::{Backup, Rows, ServerFiles};
use tidepost_wire::PublicKey;
use tokio::sync::mpsc;

use super::{Error, Node, blocking, writer};

/// The pieces that are read ahead of whoever takes them. One is about 1 MiB.
const PIECES_AHEAD: usize = 2;

/// The bytes of a backup, which a [`BackupReader`](crate::BackupReader) checks and restores.
/// Dropping it ends the backup.
pub struct BackupStream(mpsc::Receiver<Bytes>);

impl BackupStream {
    /// If the disk fails or the node stops, the last piece says so, and no reader takes the backup.
    pub async fn next(&mut self) -> Option<Bytes> {
        self.0.recv().await
    }
}

impl Node {
    /// Starts a backup of all that has been acknowledged so far. The node goes on meanwhile.
    /// `key` is that of the key file, which must be one that this data has been used with.
    pub async fn backup(&self, files: ServerFiles, key: PublicKey) -> Result<BackupStream, Error> {
        self.barrier().await?;
        let (disk, name) = (self.glance(|opened| Ok(opened.disk.clone())).await?, self.status().await?.name);
        let (pieces, stream) = mpsc::channel(PIECES_AHEAD);
        blocking(move || {
            Rows::new(disk.clone()).check_own_key(&name, &key)?;
            let mut backup = Backup::start(disk, &files)?;
            writer::spawn("backup", move || drop(backup.try_for_each(|piece| pieces.blocking_send(piece))))
        })
        .await?;
        Ok(BackupStream(stream))
    }
}
