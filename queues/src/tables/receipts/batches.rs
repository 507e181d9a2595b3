//! What became of each delta, and the keys by which a repeat of one is known.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, IdempotencyKey, Outcomes, Run, SealedOutcomes, ServerName, StreamName, decode};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::rows::Rows;

/// The deltas of one run, as far as a queue listing needs them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Span {
    pub stream: StreamName,
    pub first: u64,
    pub last: u64,
    /// The numbers that were dropped, rising.
    pub dropped: Vec<u64>,
}

impl Span {
    pub fn holds(&self, number: u64) -> bool {
        (self.first..=self.last).contains(&number)
    }

    pub fn is_dropped(&self, number: u64) -> bool {
        self.dropped.binary_search(&number).is_ok()
    }
}

/// Where a batch waits for its outcomes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Waits {
    /// At an origin that is not the host: the offset in the sent log after it.
    Sent(u64),
    /// At the host: its number in the FIFO.
    Fifo(u64),
}

/// The receipts of one batch. Its origin and its host both keep them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum BatchReceipt {
    Waiting {
        spans: Vec<Span>,
        waits: Waits,
        /// At the origin, the keys that are free again once the batch is settled, by span.
        keys: Vec<(u32, IdempotencyKey)>,
    },
    Settled(SealedOutcomes),
    /// Its host was removed before it gave the outcomes, or has lost them.
    Abandoned(Vec<Span>),
}

impl BatchReceipt {
    /// The receipt of a batch that came from another server.
    pub fn admitted(batch: &Batch, waits: Waits) -> Self {
        Self::Waiting { spans: spans(batch), waits, keys: Vec::new() }
    }

    /// The receipt of a batch that was submitted here.
    pub fn submitted(batch: &Batch, waits: Waits) -> Self {
        let keys = (0..).zip(batch.runs()).flat_map(|(span, run)| {
            run.deltas().filter_map(move |(_, delta)| delta.repeat_key().map(|key| (span, key)))
        });
        Self::Waiting { spans: spans(batch), waits, keys: keys.collect() }
    }

    /// Decodes outcomes that were checked before they were stored.
    pub fn outcomes(sealed: &SealedOutcomes) -> Result<Outcomes> {
        decode(&sealed.encoded).map_err(|_| StoreError::damaged("a receipt"))
    }
}

fn spans(batch: &Batch) -> Vec<Span> {
    let span = |run: &Run| Span {
        stream: run.stream.clone(),
        first: run.first,
        last: run.last(),
        dropped: run.empty_slots().collect(),
    };
    batch.runs().iter().map(span).collect()
}

/// Keyed by the last delta of each batch.
pub(crate) fn receipts() -> Key<(u64, BatchReceipt)> {
    Key::new(Table::Receipts)
}

impl Rows {
    /// The receipts of the batch that ends with `last`.
    pub fn batch_receipt(&self, last: DeltaId) -> Result<Option<BatchReceipt>> {
        Ok(self.get(receipts().delta(last))?.map(|(_, receipt)| receipt))
    }

    /// The first `limit` batches of the lane that end at or after `id`, each with its last number.
    /// Those that are retired are read from the archive.
    pub fn batch_receipts_from(&self, id: DeltaId, limit: usize) -> Result<Vec<(u64, BatchReceipt)>> {
        let (_steady, mut found, mut id) = (self.steady(), Vec::new(), id);
        while found.len() < limit && self.is_retired(id)? {
            let more = self.retired_receipts(id)?;
            let Some((last, _)) = more.last() else { break };
            id.number = last + 1;
            found.extend(more);
        }
        found.truncate(limit);
        if found.len() < limit {
            found.extend(self.scan(receipts().delta(id)..receipts().number(id.lane.0).end(), limit - found.len())?);
        }
        Ok(found)
    }
}

impl ReceiptTables<'_> {
    pub fn set_batch_receipt(&mut self, last: DeltaId, receipt: BatchReceipt) {
        self.put(receipts().delta(last), &(last.number, receipt));
    }

    pub fn delete_batch_receipt(&mut self, last: DeltaId) {
        self.delete(receipts().delta(last));
    }

    /// Stores a batch's outcomes, or that it will have none, and frees the keys that it held meanwhile.
    pub fn settle_batch(&mut self, host: &ServerName, last: DeltaId, outcomes: Option<SealedOutcomes>) -> Result<()> {
        let Some(BatchReceipt::Waiting { spans, keys, .. }) = self.batch_receipt(last)? else {
            return Err(StoreError::damaged(format_args!("the receipt of {last}")));
        };
        for (span, key) in keys {
            let span = spans.get(span as usize).ok_or_else(|| StoreError::damaged("a receipt"))?;
            self.store.origin().clear_unsettled_key(&span.stream.at(host), key);
        }
        self.set_batch_receipt(last, outcomes.map_or(BatchReceipt::Abandoned(spans), BatchReceipt::Settled));
        Ok(())
    }
}
