//! What is left of a server that is no longer a peer. It stays on disk, and goes on if the peer is
//! added again, until the operator gives it up.

use tidepost_queues::{OutboxCursors, Result, Store};
use tidepost_wire::ServerName;

use crate::server::core::base::{Effects, Reply, Ticket};
use crate::server::core::follower::FollowerFifo;
use crate::server::core::origin::Outbox;
use crate::server::core::{Core, Mode};

/// Batches that become dead letters in one transaction, and the bytes or deltas after which no more do.
const BATCHES: usize = 256;
const BYTES: u64 = 8 << 20;
const DELTAS: u64 = 8192;

impl Core {
    /// Takes a bounded step: unsettled deltas become dead letters whose outcome is unknown, and then
    /// the sent log, the tentative runs and any hold go. The copies of its streams stay.
    pub(crate) fn abandon(&mut self, ticket: Ticket, name: &ServerName) -> Result<()> {
        if self.peers.contains_key(name) || self.mode == Mode::Inspect {
            self.out.reply(&self.store, ticket, Reply::Unknown);
            return Ok(());
        }
        let Some(outbox) = self.former.get_mut(name) else {
            return finish(&mut self.store, &mut self.out, ticket, name);
        };
        let OutboxCursors { settled, end, .. } = *outbox.cursors();
        let unsettled = self.store.sent_batches(name, settled.deltas, end.deltas, BATCHES)?;
        let is_within = |done: tidepost_queues::Tally| done.bytes < BYTES && done.deltas < DELTAS;
        for sent in unsettled.iter().take_while(|sent| is_within(sent.start() - settled)) {
            outbox.give_up(&mut self.store.origin(), &self.env, sent)?;
        }
        if outbox.drop_oldest_kept(&mut self.store.origin())? {
            self.out.reply(&self.store, ticket, Reply::Again);
            return Ok(());
        }
        finish(&mut self.store, &mut self.out, ticket, name)
    }

    /// To be called whenever the peers have changed.
    pub(crate) fn load_former_outboxes(&mut self) -> Result<()> {
        let names =
            self.store.outboxes()?.into_iter().map(|(name, _)| name).filter(|name| !self.peers.contains_key(name));
        self.former = names
            .map(|name| Ok((name.clone(), Outbox::load(&self.store, &self.env, &mut self.out, &name)?)))
            .collect::<Result<_>>()?;
        Ok(())
    }
}

fn finish(store: &mut Store, out: &mut Effects, ticket: Ticket, name: &ServerName) -> Result<()> {
    FollowerFifo::load(store, name)?.discard_all(&mut store.follower())?;
    store.trust().set_held(name, false);
    out.reply(store, ticket, Reply::Synced);
    Ok(())
}
