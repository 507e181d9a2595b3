//! The core's side of exporting and importing. Each answer waits until all that it shows is on disk.

use tidepost_queues::Result;
use tidepost_wire::{BundleError, Label, SealedPart};

use super::Core;
use crate::server::core::base::{Reply, Ticket};
use crate::server::core::mesh::LocalQueues;

impl Core {
    pub(super) fn answer_by_mesh(
        &mut self,
        ticket: Ticket,
        work: impl FnOnce(&mut Self) -> Result<Reply>,
    ) -> Result<()> {
        let reply = if self.may_write() { work(self)? } else { Reply::Unknown };
        self.out.reply(&self.store, ticket, reply);
        Ok(())
    }

    pub(super) fn import(&mut self, ticket: Ticket, label: Option<Label>, part: &SealedPart) -> Result<()> {
        let label = match label.ok_or_else(|| part.head()) {
            Ok(label) => label,
            Err(Ok(head)) => {
                head.lineages.into_iter().try_for_each(|lineage| self.learn(lineage)).map(|()| head.label)?
            }
            Err(Err(_)) => {
                self.out.reply(&self.store, ticket, Reply::Imported(Err(BundleError::Altered(part.at))));
                return Ok(());
            }
        };
        self.answer_by_mesh(ticket, |core| {
            // Marks may use the reserve, since they are what lets queues go.
            if part.item_bytes().is_some_and(|bytes| !core.env.space(&core.store).has_room_for(bytes)) {
                return Ok(Reply::Refused(core.env.space(&core.store).refusal()));
            }
            let mut queues = LocalQueues { peers: &mut core.peers, shared: &mut core.shared };
            let result = core.mesh.import(&mut core.store, &core.env, &mut core.out, &mut queues, &label, part)?;
            Ok(Reply::Imported(result.map(|imported| (label, imported))))
        })
    }

    /// Whether something that is queued here is about to be applied without further input.
    pub fn is_applying(&self) -> bool {
        let store = &self.store;
        let as_host = (self.store.is_ordering() || store.recovering().is_none())
            && (!store.host_fifo().is_empty() || store.staged() > 0);
        let as_follower = self.peers.values().any(|peer| peer.queues.inbound.has_noticed());
        self.may_write() && !store.paused() && (as_host || as_follower)
    }
}
