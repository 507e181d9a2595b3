//! The node's calls for bundles, which are files that carry replication between servers with no
//! network connection.
//!
//! The protocol's state machine makes and checks a bundle's contents. This file streams them a part
//! at a time, with one request to the protocol for each, so that no whole bundle is ever in memory.
//! It opens no file: the caller reads or writes the bytes. Each imported part is on disk before the
//! next is taken, so an import that fails keeps what came before.

use bytes::Bytes;
use tidepost_wire::{BundleId, BundleSplitter, ServerName};

use super::{Node, disk_full};
use crate::api::{Error, Exported, Imported};
use crate::server::core::{Input, Reply, Ticket};

/// The most commits that are waited for until the inbound queues are applied. A busy server may
/// never empty them.
const MAX_COMMITS: usize = 128;

/// A bundle that is being exported. Dropping it ends the export.
pub struct BundleExport {
    node: Node,
    /// The ticket of the first request, by which the protocol knows this export.
    id: Ticket,
    /// The bundle's first bytes, until they have been taken.
    first: Option<Bytes>,
    exported: Exported,
    has_ended: bool,
}

/// A bundle that is being imported. Each part is checked and on disk before the next is read.
pub struct BundleImport {
    node: Node,
    splitter: BundleSplitter,
    /// The bundle's label, once its first part has been accepted. Later parts are checked against
    /// it.
    label: Option<BundleId>,
    imported: Imported,
}

impl Node {
    /// Starts a bundle for `peer`, with this server's marks (how much it has stored so far) and all
    /// that the peer is not known to hold. With `all`, it has all that the peer may be sent.
    ///
    /// An export removes nothing from the queues, so it can be repeated. Even under `max_bytes` the
    /// bundle has the marks and one item.
    pub async fn export_bundle(
        &self,
        peer: ServerName,
        all: bool,
        max_bytes: Option<u64>,
    ) -> Result<BundleExport, Error> {
        self.check_writable().await?;
        self.finish_applying().await?;
        let most_bytes = max_bytes.unwrap_or(u64::MAX);
        let mut id = Ticket(0);
        let begin = |ticket| {
            id = ticket;
            Input::Export { ticket, peer, all, most_bytes }
        };
        match self.request(begin).await? {
            Reply::Exported { bytes, exported, .. } => Ok(BundleExport {
                node: self.clone(),
                id,
                first: Some(bytes),
                exported,
                has_ended: false,
            }),
            Reply::Declined(why) => Err(Error::Declined(why)),
            _ => Err(Error::Stopped),
        }
    }

    /// Starts to import a bundle. Give it the bytes with [`BundleImport::write`], and then call
    /// [`BundleImport::finish`].
    pub fn import_bundle(&self) -> BundleImport {
        BundleImport {
            node: self.clone(),
            splitter: BundleSplitter::default(),
            label: None,
            imported: Imported::default(),
        }
    }

    /// Waits until the inbound queues are applied. A server that is open only for one command then
    /// has the outcomes of what one bundle brought ready for the next.
    async fn finish_applying(&self) -> Result<(), Error> {
        for _ in 0..MAX_COMMITS {
            if !self.read_synced(|core| Ok(core.is_applying())).await? {
                break;
            }
        }
        Ok(())
    }
}

impl BundleExport {
    /// Returns the bundle's next bytes, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        if self.first.is_some() || self.has_ended {
            return Ok(self.first.take());
        }
        match self.node.request(|ticket| Input::ExportMore(ticket, self.id)).await? {
            Reply::Exported { bytes, exported, is_last } => {
                self.exported = exported;
                self.has_ended = is_last;
                Ok(Some(bytes))
            }
            _ => Err(Error::Stopped),
        }
    }

    /// What has gone into the bundle so far.
    pub fn exported(&self) -> Exported {
        self.exported
    }
}

impl Drop for BundleExport {
    fn drop(&mut self) {
        self.node.0.mailbox.post_input(Input::Cancel(self.id));
    }
}

impl BundleImport {
    /// Takes the bundle's next bytes, however they are divided. After an error, what was imported
    /// before stays.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.splitter.push(bytes);
        let result = self.take_parts().await;
        // The parts before the bad one stay, so they are applied as they would be by `finish`.
        if matches!(result, Err(Error::Bundle(_))) {
            self.node.finish_applying().await?;
        }
        result
    }

    async fn take_parts(&mut self) -> Result<(), Error> {
        while let Some(part) = self.splitter.next_part()? {
            if part.number == 0 {
                self.node.check_writable().await?;
            }
            let (label, imported) = match self
                .node
                .request(|ticket| Input::Import(ticket, self.label.clone(), part))
                .await?
            {
                Reply::Imported(result) => result?,
                Reply::Refused(full) => {
                    return Err(disk_full(full));
                }
                _ => return Err(Error::Stopped),
            };
            self.label = Some(label);
            self.imported.add(&imported);
        }
        Ok(())
    }

    /// Waits until what was imported has been applied. It fails if the bundle's end has not come.
    pub async fn finish(&mut self) -> Result<(), Error> {
        self.node.finish_applying().await?;
        Ok(self.splitter.finish()?)
    }

    /// What the bundle has brought so far.
    pub fn imported(&self) -> Imported {
        self.imported.clone()
    }
}
