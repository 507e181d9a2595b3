//! Reading queued writes for relays and bundle files, which carry them when this server has no
//! connection to their streams' host.
//!
//! The writes (*deltas*) lie in signed batches in the *sent log*, the stored queue for that host,
//! where an offset counts deltas. This file only reads. The `mesh` folder asks through
//! [`Outbox::export_batches`](super::Outbox::export_batches), which then marks what was read as
//! possibly sent. An export acks nothing: the batches stay queued until the host itself confirms
//! them.

use bytes::Bytes;
use tidepost_queues::{Result, Store, StoreError};

use super::sent_log::SentLog;
use crate::server::core::base::Env;

/// One batch of the sent log, ready to leave by relay or bundle.
pub(crate) struct ExportedBatch {
    /// The offset in the sent log before the batch.
    pub(crate) start: u64,
    /// The offset in the sent log after the batch.
    pub(crate) end: u64,
    pub(crate) bytes: Bytes,
}

/// Consecutive batches that were read for one export.
#[derive(Default)]
pub(super) struct ExportPage {
    pub(super) batches: Vec<ExportedBatch>,
    /// The bytes of the log through the last batch, or 0 if there is none.
    pub(super) end_bytes: u64,
}

impl ExportPage {
    /// Reads up to `limit` batches after `offset`, for as long as `takes` accepts a batch's end
    /// offset and length. The page is empty unless the delta after `offset` has no outcome yet.
    pub(super) fn read(
        log: &SentLog,
        store: &Store,
        env: &Env,
        offset: u64,
        limit: usize,
        mut takes: impl FnMut(u64, u64) -> bool,
    ) -> Result<Self> {
        let mut page = Self::default();
        let without_outcome = log.cursors.settled.deltas..log.cursors.end.deltas;
        if !without_outcome.contains(&offset) {
            return Ok(page);
        }
        for sent in store.sent_batches(&log.host, offset, without_outcome.end, limit)? {
            if !takes(sent.end.deltas, sent.payload.length()) {
                break;
            }
            let bytes = match log.sealed_bytes(store, env, &sent) {
                // A damaged batch ends the page, and is reported when it is the first of one.
                Err(StoreError::Damaged(_)) if !page.batches.is_empty() => break,
                bytes => bytes?,
            };
            page.batches.push(ExportedBatch {
                start: sent.start().deltas,
                end: sent.end.deltas,
                bytes,
            });
            page.end_bytes = sent.end.bytes;
        }
        Ok(page)
    }
}
