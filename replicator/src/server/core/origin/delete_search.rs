//! Finding a delete in the *sent log*, the stored queue for a host, while that host's disk is full.
//!
//! Such a host takes only what frees space. But one origin's writes (*deltas*) reach their host in
//! order, so a delete can be sent only with all that is queued before it. The host says how much
//! room it has for that, and this file reads ahead that far. Each batch is read once, in bounded
//! steps, and nothing is written.

use tidepost_queues::{Result, SentBatch, Store, StoreError, Tally};
use tidepost_wire::{Message, Run};

use super::outbox::Outbox;
use crate::server::core::base::Effects;

/// One step reads no further batch once it has read this much.
const STEP_BYTES: u64 = 4 << 20;

/// One connection's search. Offsets count the deltas in the log.
#[derive(Default)]
pub(super) struct DeleteSearch {
    /// The offset from which the search began.
    start: u64,
    /// The offset through which batches have been read.
    end: u64,
    /// The cost of sending those batches.
    cost: u64,
    /// Whether the last of them has a delete.
    has_found: bool,
    /// What an operator had dropped from the log when the search began. A drop shortens the way to
    /// a delete, or removes the delete.
    dropped: Tally,
}

impl DeleteSearch {
    /// Whether the batch after `offset` is to be sent to a host that has `room` for deletes.
    pub(super) fn leads_to_delete(
        &mut self,
        store: &Store,
        out: &mut Effects,
        outbox: &Outbox,
        offset: u64,
        room: u64,
    ) -> Result<bool> {
        let dropped = outbox.cursors.dropped;
        let is_current = if self.has_found { offset < self.end } else { offset == self.start };
        if !is_current || dropped != self.dropped {
            *self = Self { start: offset, end: offset, cost: 0, has_found: false, dropped };
        }
        match self.step(store, out, outbox, offset, room) {
            // The damage is reported once the host takes deltas again.
            Err(StoreError::Damaged(_)) => Ok(false),
            result => result,
        }
    }

    fn step(
        &mut self,
        store: &Store,
        out: &mut Effects,
        outbox: &Outbox,
        offset: u64,
        room: u64,
    ) -> Result<bool> {
        let step_end = self.cost + STEP_BYTES;
        while !self.has_found && self.end < outbox.send_mark().synced_end() {
            let sent = store.sent_batch_after(&outbox.host, self.end)?;
            if self.cost + cost_of(&sent) > room {
                break;
            }
            if self.cost >= step_end {
                out.work_again();
                break;
            }
            let batch = store.read_batch(&sent.payload)?;
            self.has_found = batch.runs().iter().any(Run::deletes_stream);
            self.cost += cost_of(&sent);
            self.end = sent.end.deltas;
        }
        // The host's room may have shrunk since the delete was found.
        Ok(self.has_found && cost_of(&store.sent_batch_after(&outbox.host, offset)?) <= room)
    }
}

fn cost_of(sent: &SentBatch) -> u64 {
    Message::cost_of_item(sent.payload.length() as usize)
}
