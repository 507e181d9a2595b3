//! Sealing many small batches anew as one, while they wait.
//!
//! An application that appends a record at a time leaves a batch for each. The host would have to
//! check a signature and write several rows for every one, and the link would carry the seals.
//! Only batches at the end of the log that cannot have been sent are gathered, so no host ever sees
//! a delta under two seals. Numbers, order and receipts stay as they were.

use tidepost_queues::{OriginTables, Result, StoreError};
use tidepost_wire::{Batch, limits};

use super::outbox::Outbox;
use crate::server::core::base::Env;

/// A batch that is this long is left as it is. A gathered one is at most the second length.
const SMALL_BYTES: usize = 64 << 10;
const GATHERED_BYTES: usize = 192 << 10;
/// Fewer batches are not worth writing again.
const FEWEST: usize = 4;

/// The small batches that this run has put at the end of the log.
#[derive(Default)]
pub(super) struct Loose {
    batches: usize,
    runs: usize,
    deltas: u64,
    bytes: usize,
}

impl Loose {
    /// With one more batch, if it is small and the whole would fit under one seal.
    fn with(&self, batch: &Batch) -> Option<Self> {
        let (runs, deltas) = (self.runs + batch.runs().len(), self.deltas + batch.delta_count());
        let bytes = self.bytes + batch.bytes().len();
        let fits = runs <= limits::BATCH_RUNS && deltas <= limits::BATCH_DELTAS as u64 && bytes <= GATHERED_BYTES;
        (fits && batch.bytes().len() < SMALL_BYTES).then_some(Self { batches: self.batches + 1, runs, deltas, bytes })
    }
}

impl Outbox {
    /// To be called before `next` is added. The old batches go and the new one comes in one transaction.
    pub(super) fn gather_before(&mut self, tables: &mut OriginTables, env: &Env, next: &Batch) -> Result<()> {
        if self.cursors.exposed_bytes >= self.cursors.end.bytes {
            self.loose = Loose::default();
        }
        self.loose = match self.loose.with(next) {
            Some(more) => more,
            None => self.gather(tables, env).map(|()| Loose::default().with(next).unwrap_or_default())?,
        };
        Ok(())
    }

    fn gather(&mut self, tables: &mut OriginTables, env: &Env) -> Result<()> {
        let (Loose { batches, deltas, bytes, .. }, end) = (&self.loose, self.cursors.end.deltas);
        if *batches < FEWEST || !env.space(tables).has_room_for(*bytes as u64) {
            return Ok(());
        }
        let mut old = tables.sent_batches(&self.host, end - deltas, end, *batches)?;
        let last_fixed = old.iter().rposition(|sent| self.cursors.may_have_sent(sent) || sent.dropped().deltas > 0);
        old.drain(..last_fixed.map_or(0, |at| at + 1));
        if old.len() < FEWEST {
            return Ok(());
        }
        match old.iter().map(|sent| tables.read_batch(&sent.payload)).collect() {
            Ok(batches) => tables.gather_outbound(&old, &Batch::gather(batches, &env.key), &mut self.cursors),
            // It is named when its turn to be sent comes.
            Err(StoreError::Damaged(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
