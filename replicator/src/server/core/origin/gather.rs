//! Merging many small batches of writes (*deltas*) into one while they wait in the *sent log*, the
//! stored queue for the host of their streams.
//!
//! An application that appends one record at a time leaves a signed batch for each. The host would
//! have to verify a signature and write several rows for every one, and the link would carry all
//! the signatures. The `Outbox` calls this before each append to its log, and the merge rewrites
//! the log's rows in the same transaction.
//!
//! Only batches at the end of the log that cannot have been sent are merged, so no host ever sees a
//! delta under two signatures. Ids, order, ages and receipts stay as they were.

use tidepost_queues::{OriginTables, Result, SentBatch, StoreError};
use tidepost_wire::{Batch, limits};

use super::sent_log::SentLog;
use crate::server::core::base::Env;

/// A batch of this size or more is left as it is.
const SMALL_BYTES: usize = 64 << 10;
/// The batches that are merged into one take at most this many bytes together.
const GATHERED_BYTES: usize = 192 << 10;
/// Fewer batches than this are not worth writing again.
const FEWEST_BATCHES: usize = 4;

/// The totals of the small batches at the end of a sent log, which would all fit in one batch.
///
/// It counts only batches that were added since the log was loaded, so their deltas are all
/// numbered in one sequence (one lane).
#[derive(Default)]
pub(super) struct Gatherer {
    batches: usize,
    runs: usize,
    deltas: u64,
    bytes: usize,
}

impl Gatherer {
    /// Counts `next`, which is about to be appended. If it does not fit with the batches counted so
    /// far, those are merged first, in the same transaction.
    pub(super) fn before_append(
        &mut self,
        log: &mut SentLog,
        tables: &mut OriginTables,
        env: &Env,
        next: &Batch,
    ) -> Result<()> {
        if log.cursors.exposed_bytes >= log.cursors.end.bytes {
            // The whole log may have been sent, so nothing in it can be merged any more.
            *self = Self::default();
        }
        if !self.try_add(next) {
            self.merge(log, tables, env)?;
            *self = Self::default();
            self.try_add(next);
        }
        Ok(())
    }

    /// Counts `batch` if it is small and the whole still fits in one batch. Returns whether it did.
    fn try_add(&mut self, batch: &Batch) -> bool {
        let with_batch = Self {
            batches: self.batches + 1,
            runs: self.runs + batch.runs().len(),
            deltas: self.deltas + batch.delta_count(),
            bytes: self.bytes + batch.bytes().len(),
        };
        let fits = batch.bytes().len() < SMALL_BYTES
            && with_batch.runs <= limits::BATCH_RUNS
            && with_batch.deltas <= limits::BATCH_DELTAS as u64
            && with_batch.bytes <= GATHERED_BYTES;
        if fits {
            *self = with_batch;
        }
        fits
    }

    /// Replaces the counted batches by one, leaving out any that may no longer be rewritten.
    fn merge(&self, log: &mut SentLog, tables: &mut OriginTables, env: &Env) -> Result<()> {
        if self.batches < FEWEST_BATCHES || !env.space(tables).has_room_for(self.bytes as u64) {
            return Ok(());
        }
        let end = log.cursors.end.deltas;
        let counted = tables.sent_batches(&log.host, end - self.deltas, end, self.batches)?;
        let is_fixed =
            |sent: &SentBatch| log.cursors.may_have_sent(sent) || sent.dropped().deltas > 0;
        let first_free = counted.iter().rposition(is_fixed).map_or(0, |last_fixed| last_fixed + 1);
        let old = &counted[first_free..];
        if old.len() < FEWEST_BATCHES {
            return Ok(());
        }
        let batches = match old.iter().map(|sent| tables.read_batch(&sent.payload)).collect() {
            Ok(batches) => batches,
            // The damaged batch is reported when its turn to be sent comes.
            Err(StoreError::Damaged(_)) => return Ok(()),
            Err(error) => return Err(error),
        };
        tables.merge_outbound(old, &Batch::merge(batches, &env.key), &mut log.cursors)
    }
}
