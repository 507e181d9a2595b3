//! The receipts that record what became of each delta (write), with one row for each batch.
//!
//! A delta goes from its *origin*, where it was submitted, to its stream's *host*, which gives it
//! an outcome. A *lane* numbers the deltas from one origin to one host, and a *batch* is
//! consecutive deltas of one lane. Both servers store the batch's receipt.
//!
//! The receipt starts as waiting, written in the transaction that queues the batch, and becomes
//! settled with the host's signed outcomes, or abandoned. Clients look receipts up by delta id, and
//! a host answers a resend from them. `retire` moves old ones out of the rows.

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Batch, DeltaId, IdempotencyKey, Outcomes, Rejection, Run, SealedOutcomes, ServerName,
    StreamName, decode,
};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::ReceiptTables;
use crate::engine::rows::Rows;

/// The stream and the deltas' numbers of one run (a batch's consecutive deltas for one stream), so
/// that a queue can be listed without reading its payloads.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Span {
    pub stream: StreamName,
    pub first: u64,
    pub last: u64,
    /// The deltas that were dropped, by the numbers in their ids, in rising order.
    pub dropped: Vec<u64>,
}

impl Span {
    /// Whether the delta with this lane number is in the run.
    pub fn contains(&self, number: u64) -> bool {
        (self.first..=self.last).contains(&number)
    }

    pub fn is_dropped(&self, number: u64) -> bool {
        self.dropped.binary_search(&number).is_ok()
    }
}

/// Where a batch waits for its outcomes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum QueuedAt {
    /// In the sent log of an origin that is not the host, with the offset just after the batch.
    Sent(u64),
    /// In the host's inbound FIFO, with the number of its entry.
    Fifo(u64),
}

/// The receipts of one batch. Its origin and its host both keep them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum BatchReceipt {
    /// The batch has no outcomes yet.
    Waiting {
        spans: Vec<Span>,
        queued_at: QueuedAt,
        /// At the origin, the idempotency keys to free once the batch is settled, each with the
        /// index of its span.
        keys: Vec<(u32, IdempotencyKey)>,
    },
    /// The host's signed outcomes.
    Settled(SealedOutcomes),
    /// The batch will never have outcomes: its host was removed before it gave them, or has lost
    /// them.
    Abandoned(Vec<Span>),
    /// Outcomes that were read from folded receipts, and have no signature. This is never stored.
    ///
    /// At the host of another origin's lane they are as they were signed, except that the digest is
    /// that of no bytes. Anywhere else they cover one delta, and their time, stamp and index are 0.
    Folded(Outcomes),
}

impl BatchReceipt {
    /// The receipt of a batch that came from another server.
    pub fn admitted(batch: &Batch, queued_at: QueuedAt) -> Self {
        Self::Waiting { spans: spans(batch), queued_at, keys: Vec::new() }
    }

    /// The receipt of a batch that was submitted here.
    pub fn submitted(batch: &Batch, queued_at: QueuedAt) -> Self {
        let keys = (0..).zip(batch.runs()).flat_map(|(span, run)| {
            run.deltas().filter_map(move |(_, delta)| delta.repeat_key().map(|key| (span, key)))
        });
        Self::Waiting { spans: spans(batch), queued_at, keys: keys.collect() }
    }

    /// The batch's outcomes, signed or not, if it has any.
    pub fn into_outcomes(self) -> Result<Option<Outcomes>> {
        match self {
            Self::Settled(sealed) => Self::outcomes(&sealed).map(Some),
            Self::Folded(outcomes) => Ok(Some(outcomes)),
            Self::Waiting { .. } | Self::Abandoned(_) => Ok(None),
        }
    }

    /// The number of the first delta that the receipt covers.
    pub fn first(&self) -> Result<u64> {
        Ok(match self {
            Self::Settled(sealed) => Self::outcomes(sealed)?.first,
            Self::Folded(outcomes) => outcomes.first,
            Self::Waiting { spans, .. } | Self::Abandoned(spans) => {
                spans.first().map_or(1, |span| span.first)
            }
        })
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

/// The prefix of the receipts, each keyed by the last delta of its batch. The value repeats that
/// delta's number.
pub(crate) fn receipts() -> Key<(u64, BatchReceipt)> {
    Key::new(Table::Receipts)
}

pub(crate) fn ignored_create_key(id: DeltaId) -> Key<Rejection> {
    Key::new(Table::IgnoredCreates).delta(id)
}

impl Rows {
    /// Why a create's records became a dead letter although its host called the create a duplicate.
    /// Once its receipt is folded, the rejection is the create's outcome there instead.
    pub fn ignored_create(&self, id: DeltaId) -> Result<Option<Rejection>> {
        self.get(ignored_create_key(id))
    }

    /// The receipt of the batch that ends with `last`, unless it has been retired.
    pub fn batch_receipt(&self, last: DeltaId) -> Result<Option<BatchReceipt>> {
        Ok(self.get(receipts().delta(last))?.map(|(_, receipt)| receipt))
    }

    /// The receipts of the lane's first `limit` batches that end at or after `id`, each with its
    /// last number. Retired ones are read from the archive.
    pub fn batch_receipts_from(
        &self,
        id: DeltaId,
        limit: usize,
    ) -> Result<Vec<(u64, BatchReceipt)>> {
        let _latch = self.read_latch();
        let mut found = self.retired_receipts(id, limit)?;
        let id = found.last().map_or(id, |(last, _)| id.lane.delta(last + 1));
        if found.len() < limit {
            found.extend(self.scan(
                receipts().delta(id)..receipts().number(id.lane.0).end(),
                limit - found.len(),
            )?);
        }
        Ok(found)
    }
}

impl ReceiptTables<'_> {
    /// Stores the receipt of the batch that ends with `last`.
    pub fn set_batch_receipt(&mut self, last: DeltaId, receipt: BatchReceipt) {
        self.put(receipts().delta(last), &(last.number, receipt));
    }

    /// Deletes the receipt of a batch that has been merged into another.
    pub fn delete_batch_receipt(&mut self, last: DeltaId) {
        self.delete(receipts().delta(last));
    }

    /// Stores a waiting batch's outcomes, or with `None` abandons it. Either way the idempotency
    /// keys that it reserved are freed.
    pub fn settle_batch(
        &mut self,
        host: &ServerName,
        last: DeltaId,
        outcomes: Option<SealedOutcomes>,
    ) -> Result<()> {
        let Some(BatchReceipt::Waiting { spans, keys, .. }) = self.batch_receipt(last)? else {
            return Err(StoreError::damaged(format_args!("the receipt of {last}")));
        };
        for (span, key) in keys {
            let span = spans.get(span as usize).ok_or_else(|| StoreError::damaged("a receipt"))?;
            self.store.origin().clear_unsettled_key(&span.stream.at(host), key);
        }
        self.set_batch_receipt(
            last,
            outcomes.map_or(BatchReceipt::Abandoned(spans), BatchReceipt::Settled),
        );
        Ok(())
    }
}
