//! What is left of a server that is no longer a peer. It stays on disk, and goes on if the peer is
//! added again, until the operator gives it up.

use tidepost_queues::{OutboxCursors, Result};
use tidepost_wire::ServerName;

use super::context::Context;
use super::follower::Replica;
use super::origin::Outbox;
use super::{Core, Mode, Reply, Ticket};

/// Batches that become dead letters in one transaction, and the bytes or deltas after which no more do.
const BATCHES: usize = 256;
const BYTES: u64 = 8 << 20;
const DELTAS: u64 = 8192;

impl Core {
    /// Those for which deltas are unsettled.
    pub(super) fn former_peers(&self) -> impl Iterator<Item = (&ServerName, &OutboxCursors)> {
        self.former
            .iter()
            .map(|(name, outbox)| (name, outbox.cursors()))
            .filter(|(_, cursors)| cursors.settled != cursors.end)
    }

    /// Takes a bounded step: unsettled deltas become dead letters whose outcome is unknown, and then
    /// the sent log and the tentative runs go. The copies of its streams stay.
    pub(super) fn abandon(&mut self, ticket: Ticket, name: &ServerName) -> Result<()> {
        let cx = &mut self.cx;
        if self.peers.contains_key(name) || self.mode == Mode::Inspect {
            cx.reply(ticket, Reply::Unknown);
            return Ok(());
        }
        let Some(outbox) = self.former.get_mut(name) else {
            return discard_tentative(cx, ticket, name);
        };
        let OutboxCursors { settled, end, .. } = *outbox.cursors();
        let unsettled = cx.store.sent_batches(name, settled.deltas, end.deltas, BATCHES)?;
        let is_within = |done: tidepost_queues::Tally| done.bytes < BYTES && done.deltas < DELTAS;
        for sent in unsettled.iter().take_while(|sent| is_within(sent.start() - settled)) {
            for run in cx.store.read_batch(&sent.payload)?.runs() {
                for (number, delta) in run.deltas() {
                    cx.store.add_dead_letter(
                        sent.last.lane.delta(number),
                        run.stream.at(name),
                        delta,
                        None,
                        sent.time,
                    )?;
                }
                cx.store.set_unpinned(&run.stream.at(name), None);
            }
            cx.store.settle_batch(name, sent.last, None)?;
            outbox.settled(cx, sent);
        }
        if outbox.drop_some(cx)? {
            cx.reply(ticket, Reply::Again);
            return Ok(());
        }
        discard_tentative(cx, ticket, name)
    }

    /// To be called whenever the peers have changed.
    pub(super) fn load_former_outboxes(&mut self) -> Result<()> {
        let names =
            self.cx.store.outboxes()?.into_iter().map(|(name, _)| name).filter(|name| !self.peers.contains_key(name));
        self.former =
            names.map(|name| Ok((name.clone(), Outbox::load(&mut self.cx, &name)?))).collect::<Result<_>>()?;
        Ok(())
    }
}

fn discard_tentative(cx: &mut Context, ticket: Ticket, host: &ServerName) -> Result<()> {
    let mut replica = Replica::load(cx, host)?;
    while let Some(number) = { replica.runs_from(0).next().map(|held| held.number) } {
        replica.discard(cx, number)?;
    }
    cx.reply(ticket, Reply::Synced);
    Ok(())
}
