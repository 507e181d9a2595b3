//! Which deltas may have been sent, and so can no longer be dropped.
//!
//! The mark is synced before anything behind it is sent. While the link moves, it runs a little ahead
//! of it: a new delta gets it with step 1, and the far end of a backlog can still be dropped.

use tidepost_queues::{OriginTables, Result, SentBatch, SteadyTime, Store, Tally, Waits};
use tidepost_wire::Batch;

use super::outbox::Outbox;
use crate::server::core::base::Effects;

/// The mark runs ahead by this many bytes and this many windows, so that no message waits for its sync.
const LEAD_BYTES: u64 = 1 << 20;
const LEAD_WINDOWS: u64 = 4;
/// Batches that are read at a time.
const BATCHES: usize = 1024;

/// How far a link that is moving has come.
#[derive(Clone, Copy)]
pub(crate) struct SendPosition {
    /// The point in the sent log through which deltas have left on the link.
    pub(crate) sent: Tally,
    /// The size of the link's congestion window.
    pub(crate) window_bytes: u64,
}

impl Outbox {
    /// While a link is sending, gives how far it has come in the log, and its window.
    pub(crate) fn set_sending(&mut self, tables: &mut OriginTables, out: &mut Effects, sending: Option<SendPosition>) {
        let lead = sending.map_or(0, |link| LEAD_BYTES + LEAD_WINDOWS * link.window_bytes);
        self.reach_bytes = sending.map_or(0, |link| link.sent.bytes + lead);
        if self.cursors.exposed_bytes + lead / 2 < self.reach_bytes && self.expose(tables) {
            tables.hurry();
            self.await_sync(tables, out);
        }
    }

    /// Tells whether the mark moved.
    pub(super) fn expose(&mut self, tables: &mut OriginTables) -> bool {
        let mark = self.cursors.end.bytes.min(self.reach_bytes);
        let moves = mark > self.cursors.exposed_bytes;
        if moves {
            self.cursors.exposed_bytes = mark;
            tables.set_outbox_cursors(&self.host, &self.cursors);
        }
        moves
    }

    /// The offset through which deltas may have been sent.
    pub(crate) fn may_have_sent_through(&self, store: &Store) -> Result<u64> {
        let (mut low, mut high) = (self.cursors.acked.deltas, self.cursors.end.deltas);
        while low < high {
            let batch = store.sent_batch_after(&self.host, low.midpoint(high))?;
            if self.cursors.may_have_sent(&batch) { low = batch.end.deltas } else { high = batch.start().deltas }
        }
        Ok(low)
    }

    /// After a loss, all that is here may have been sent in the time that is gone.
    pub(crate) fn mark_all_as_sent(&mut self, tables: &mut OriginTables, out: &mut Effects, is_meshed: bool) {
        self.cursors.exposed_bytes = self.cursors.end.bytes;
        if is_meshed {
            self.cursors.handed_bytes = self.cursors.end.bytes;
        }
        tables.set_outbox_cursors(&self.host, &self.cursors);
        tables.hurry();
        self.await_sync(tables, out);
    }

    /// Takes the mark back to `shipped`, beyond which this connection cannot send. Its welcome showed
    /// that the host has nothing beyond there from an earlier one, and only what was handed to relays or
    /// bundles can reach it by another way.
    pub(super) fn retract(&mut self, tables: &mut OriginTables, shipped: Tally) {
        (self.reach_bytes, self.synced.exposed_bytes) = (0, shipped.bytes);
        self.cursors.exposed_bytes = shipped.bytes.max(self.cursors.handed_bytes);
        tables.set_outbox_cursors(&self.host, &self.cursors);
    }

    /// Puts `batch` in the place of `old`, which was never sent, with some of its deltas dropped.
    pub(crate) fn replace(&mut self, tables: &mut OriginTables, old: &SentBatch, batch: &Batch) -> Result<()> {
        tables.replace_batch_receipt(batch, Waits::Sent(old.end.deltas))?;
        self.has_found_oldest = false;
        tables.replace_outbound(old, batch, &mut self.cursors)
    }

    /// What was dropped between two offsets.
    pub(super) fn dropped_between(&self, store: &Store, mut start: u64, end: u64) -> Result<Tally> {
        let mut dropped = Tally::default();
        while self.cursors.dropped.deltas > 0
            && let batches = store.sent_batches(&self.host, start, end, BATCHES)?
            && let Some(last) = batches.last()
        {
            start = last.end.deltas;
            batches.iter().for_each(|batch| dropped += batch.dropped());
        }
        Ok(dropped)
    }

    /// Takes a step past the void batches at the front of the outbound queue, which have no age.
    pub(crate) fn find_oldest(&mut self, store: &Store, out: &mut Effects) -> Result<()> {
        let cursors = &self.cursors;
        if self.has_found_oldest || cursors.dropped == cursors.dropped_acked || cursors.outbound().deltas == 0 {
            return Ok(());
        }
        let start = self.void_through.max(cursors.acked.deltas);
        let batches = store.sent_batches(&self.host, start, cursors.end.deltas, BATCHES)?;
        let void = batches.iter().take_while(|batch| batch.is_void()).count();
        self.void_through = batches[..void].last().map_or(start, |last| last.end.deltas);
        self.has_found_oldest = void < BATCHES;
        out.work_again_if(!self.has_found_oldest);
        Ok(())
    }

    /// When the oldest outbound delta was accepted, if there is one and it has been found.
    pub(crate) fn oldest_outbound(&self, store: &Store) -> Result<Option<SteadyTime>> {
        if self.cursors.outbound().deltas == 0 {
            return Ok(None);
        }
        let oldest = store.sent_batch_after(&self.host, self.void_through.max(self.cursors.acked.deltas))?;
        Ok((!oldest.is_void()).then_some(oldest.time))
    }

    /// The same for the unsettled ones. No-ops among those are about to go, so they are not passed over.
    pub(crate) fn oldest_unsettled(&self, store: &Store) -> Result<Option<SteadyTime>> {
        let oldest = || store.sent_batch_after(&self.host, self.cursors.settled.deltas).map(|batch| batch.time);
        (self.cursors.unsettled().deltas > 0).then(oldest).transpose()
    }
}
