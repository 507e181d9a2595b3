//! Exporting and importing bundles, a part at a time, so that neither holds a whole one in memory.

use bytes::Bytes;
use tidepost_wire::{BundleSplitter, Label, ServerName};

use super::mailbox::Message;
use super::{Error, Node};
use crate::server::core::{Input, Reply, Ticket};
use crate::{Exported, Imported};

/// A server that never stops being given work is waited for through this many commits.
const COMMITS: usize = 128;

/// The bytes of a bundle. Dropping it ends the export.
pub struct BundleExport {
    node: Node,
    id: Ticket,
    first: Option<Bytes>,
    exported: Exported,
    has_ended: bool,
}

/// Takes the bytes of a bundle. Each part is checked and on disk before the next is looked at.
pub struct BundleImport {
    node: Node,
    splitter: BundleSplitter,
    label: Option<Label>,
    imported: Imported,
}

impl Node {
    /// Starts a bundle of our marks and all that `peer` is not known to hold, or with `all` of all that it may be
    /// sent. It settles nothing, so it can be repeated. Even under `max_bytes` it has our marks and one item.
    pub async fn export_bundle(
        &self,
        peer: ServerName,
        all: bool,
        max_bytes: Option<u64>,
    ) -> Result<BundleExport, Error> {
        self.check_writable().await?;
        self.finish_applying().await?;
        let (mut id, most_bytes) = (Ticket(0), max_bytes.unwrap_or(u64::MAX));
        let begin = |ticket| {
            id = ticket;
            Input::Export { ticket, peer, all, most_bytes }
        };
        match self.ask(begin).await? {
            Reply::Exported { bytes, exported, .. } => {
                Ok(BundleExport { node: self.clone(), id, first: Some(bytes), exported, has_ended: false })
            }
            Reply::Declined(why) => Err(Error::Declined(why)),
            _ => Err(Error::Stopped),
        }
    }

    pub fn import_bundle(&self) -> BundleImport {
        BundleImport {
            node: self.clone(),
            splitter: BundleSplitter::default(),
            label: None,
            imported: Imported::default(),
        }
    }

    /// So that what one bundle brought has its outcomes in the next, on a server that is open only for the command.
    async fn finish_applying(&self) -> Result<(), Error> {
        for _ in 0..COMMITS {
            if !self.inspect(|core| Ok(core.is_applying())).await? {
                break;
            }
        }
        Ok(())
    }
}

impl BundleExport {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        if self.first.is_some() || self.has_ended {
            return Ok(self.first.take());
        }
        match self.node.ask(|ticket| Input::ExportMore(ticket, self.id)).await? {
            Reply::Exported { bytes, exported, is_last } => {
                (self.exported, self.has_ended) = (exported, is_last);
                Ok(Some(bytes))
            }
            _ => Err(Error::Stopped),
        }
    }

    /// So far.
    pub fn exported(&self) -> Exported {
        self.exported
    }
}

impl Drop for BundleExport {
    fn drop(&mut self) {
        self.node.0.mailbox.post(Message::Input(Input::Cancel(self.id)));
    }
}

impl BundleImport {
    /// Takes the next bytes, however they are divided. After an error, what came before stays.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.splitter.push(bytes);
        let result = self.take_parts().await;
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
            let (label, imported) =
                match self.node.ask(|ticket| Input::Import(ticket, self.label.clone(), part)).await? {
                    Reply::Imported(result) => result?,
                    Reply::Refused(full) => {
                        return Err(Error::Unavailable { cause: full.to_string(), disk_full: true });
                    }
                    _ => return Err(Error::Stopped),
                };
            self.label = Some(label);
            self.imported.add(&imported);
        }
        Ok(())
    }

    /// Waits until what came has been applied. It fails if the bundle's end has not come.
    pub async fn finish(&mut self) -> Result<(), Error> {
        self.node.finish_applying().await?;
        Ok(self.splitter.finish()?)
    }

    /// So far.
    pub fn imported(&self) -> Imported {
        self.imported.clone()
    }
}
