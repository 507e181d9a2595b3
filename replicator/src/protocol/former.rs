//! What is left of a server that is no longer a peer. It stays on disk, and goes on if the peer is
//! added again, until the operator gives it up.

use tidepost_queues::{OutboxCursors, Result};
use tidepost_wire::ServerName;

use super::follower::Replica;
use super::origin::Outbox;
use super::{Core, Mode, Reply, Ticket};

/// Batches that become dead letters in one transaction, and the bytes or deltas after which no more do.
const BATCHES: usize = 256;
const BYTES: u64 = 8 << 20;
const DELTAS: u64 = 8192;

impl Core {
    /// Those for which deltas are unsettled.
    pub(super) fn former_peers(&self) -> Result<Vec<(ServerName, OutboxCursors)>> {
        let mut outboxes = self.cx.store.outboxes()?;
        outboxes.retain(|(name, cursors)| !self.peers.contains_key(name) && cursors.settled != cursors.end);
        Ok(outboxes)
    }

    /// Takes a bounded step: unsettled deltas become dead letters whose outcome is unknown, and then
    /// the sent log and the tentative runs go. The copies of its streams stay.
    pub(super) fn abandon(&mut self, ticket: Ticket, name: &ServerName) -> Result<()> {
        let cx = &mut self.cx;
        if self.peers.contains_key(name) || self.mode == Mode::Inspect {
            cx.reply(ticket, Reply::Unknown);
            return Ok(());
        }
        let mut outbox = Outbox::load(cx, name)?;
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
        let mut replica = Replica::load(cx, name)?;
        while let Some(number) = { replica.runs_from(0).next().map(|held| held.number) } {
            replica.discard(cx, number)?;
        }
        cx.reply(ticket, Reply::Synced);
        Ok(())
    }
}
