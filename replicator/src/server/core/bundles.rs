//! Passing requests to export and import bundles to the `mesh` folder, which replicates between
//! servers that have no direct connection.
//!
//! A *bundle* is a file that carries replication traffic between two servers, in signed parts. The
//! mesh reads and writes the parts. This file refuses a request if the server is stopping or
//! read-only, and imported data if the disk is full. It also learns the key rotations that a bundle
//! brings before the bundle is checked, which the mesh cannot do. Each answer waits for a sync, so
//! an exported part never shows anything that a crash here could undo.

use tidepost_queues::Result;
use tidepost_wire::{BundleError, BundleId, SealedPart};

use super::Core;
use crate::server::core::base::{Reply, Ticket};
use crate::server::core::mesh::{ExportRequest, LocalQueues};

impl Core {
    /// Answers with the first part of a bundle. The ticket names the export from then on.
    pub(super) fn begin_export(&mut self, ticket: Ticket, request: ExportRequest) -> Result<()> {
        let Self { store, env, out, peers, shared, mesh, .. } = self;
        let reply = if env.may_write() {
            let mut queues = LocalQueues { peers: &mut peers.present, shared };
            mesh.begin_export(store, env, out, &mut queues, ticket, request)?
        } else {
            Reply::Unknown
        };
        out.reply(store, ticket, reply);
        Ok(())
    }

    /// Answers `ticket` with the next part of the bundle that `export` names.
    pub(super) fn continue_export(&mut self, ticket: Ticket, export: Ticket) -> Result<()> {
        let Self { store, env, out, peers, mesh, .. } = self;
        let reply = if env.may_write() {
            mesh.continue_export(store, env, out, &mut peers.present, export)?
        } else {
            Reply::Unknown
        };
        out.reply(store, ticket, reply);
        Ok(())
    }

    /// Imports one part of a bundle. `label` is `None` for the first part, which holds the label.
    pub(super) fn import(
        &mut self,
        ticket: Ticket,
        label: Option<BundleId>,
        part: &SealedPart,
    ) -> Result<()> {
        let label = match label {
            Some(label) => label,
            None => {
                let Ok(head) = part.head() else {
                    let altered = Reply::Imported(Err(BundleError::Altered(part.offset)));
                    self.out.reply(&self.store, ticket, altered);
                    return Ok(());
                };
                for lineage in head.lineages {
                    self.learn_lineage(lineage)?;
                }
                head.id
            }
        };
        let Self { store, env, out, peers, shared, mesh, .. } = self;
        let space = env.space(store);
        // Only parts with data need room. The others report progress, which lets queues drain.
        let lacks_room = part.item_bytes().is_some_and(|bytes| !space.has_room_for(bytes));
        let reply = if !env.may_write() {
            Reply::Unknown
        } else if lacks_room {
            Reply::Refused(space.refusal())
        } else {
            let mut queues = LocalQueues { peers: &mut peers.present, shared };
            let imported = mesh.import(store, env, out, &mut queues, &label, part)?;
            Reply::Imported(imported.map(|imported| (label, imported)))
        };
        out.reply(store, ticket, reply);
        match part.item_bytes() {
            // The next attempt then has the room that kept deltas can give.
            Some(bytes) if lacks_room => self.make_room(bytes),
            _ => Ok(()),
        }
    }
}
