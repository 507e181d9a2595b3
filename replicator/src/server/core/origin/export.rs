//! Handing the sent log to relays and bundles. That acks nothing: only the host's word does.

use bytes::Bytes;
use tidepost_queues::{BatchReceipt, OriginTables, Result, SentBatch, Store, StoreError};
use tidepost_wire::DeltaId;

use super::outbox::Outbox;
use crate::server::core::base::{Effects, Env};

/// One batch of the sent log, ready to leave by relay or bundle.
pub(crate) struct ExportedBatch {
    /// The offset in the sent log before the batch.
    pub(crate) start: u64,
    /// The offset in the sent log after the batch.
    pub(crate) end: u64,
    pub(crate) bytes: Bytes,
}

impl Outbox {
    /// Up to `limit` batches after `offset`, each with the offsets before and after it, for as long as `takes` wants
    /// one with that end and length. They may leave once what has been written so far is on disk.
    pub(crate) fn export_batches(
        &mut self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        offset: u64,
        limit: usize,
        mut takes: impl FnMut(u64, u64) -> bool,
    ) -> Result<Vec<ExportedBatch>> {
        let (mut batches, mut end_bytes) = (Vec::new(), 0);
        if !(self.cursors.settled.deltas..self.cursors.end.deltas).contains(&offset) {
            return Ok(batches);
        }
        let next = tables.sent_batches(&self.host, offset, self.cursors.end.deltas, limit)?;
        for sent in next.iter().take_while(|sent| takes(sent.end.deltas, sent.payload.length())) {
            match self.sealed(tables, env, sent) {
                // It is named when it is the first.
                Err(StoreError::Damaged(_)) if !batches.is_empty() => break,
                bytes => {
                    batches.push(ExportedBatch { start: sent.start().deltas, end: sent.end.deltas, bytes: bytes? })
                }
            }
            end_bytes = sent.end.bytes;
        }
        if end_bytes > self.cursors.handed_bytes {
            (self.cursors.handed_bytes, self.cursors.exposed_bytes) =
                (end_bytes, self.cursors.exposed_bytes.max(end_bytes));
            tables.set_outbox_cursors(&self.host, &self.cursors);
            tables.hurry();
            self.await_sync(tables, out);
        }
        Ok(batches)
    }

    /// A relay says that it has the log on its disk through this offset.
    pub(crate) fn relayed(&mut self, tables: &mut OriginTables, offset: u64) -> Result<()> {
        if offset > self.cursors.relayed
            && self.batch_ending(tables, offset)?.is_some_and(|sent| self.cursors.may_have_sent(&sent))
        {
            self.cursors.relayed = offset;
            tables.set_outbox_cursors(&self.host, &self.cursors);
        }
        Ok(())
    }

    /// The unsettled batch that ends at an offset which another server has named, if there is one.
    pub(crate) fn batch_ending(&self, store: &Store, offset: u64) -> Result<Option<SentBatch>> {
        if offset <= self.cursors.settled.deltas || offset > self.cursors.end.deltas {
            return Ok(None);
        }
        Ok(store.sent_batches(&self.host, offset - 1, offset, 1)?.pop())
    }

    pub(crate) fn last_settled(&self, store: &Store) -> Result<Option<DeltaId>> {
        let (start, settled) = (self.cursors.lane_start, self.cursors.settled.deltas);
        let lane = store.own_lanes(&self.host, start, 1)?.pop().filter(|_| settled > start);
        Ok(lane.map(|own| own.lane.delta(settled - start)))
    }

    /// Whether this is one of its deltas, and waits for nothing more.
    pub(crate) fn has_settled(&self, store: &Store, env: &Env, id: DeltaId) -> Result<bool> {
        let is_ours = store.lane(id.lane)?.is_some_and(|lane| lane.host == self.host && lane.origin == *env.name());
        let is_over =
            || Ok(!matches!(store.batch_receipts_from(id, 1)?.pop(), None | Some((_, BatchReceipt::Waiting { .. }))));
        if is_ours && !store.is_retired(id)? { is_over() } else { Ok(is_ours) }
    }
}
