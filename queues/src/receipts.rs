//! What became of each delta, and the keys by which a repeat of one is known.

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Batch, DeltaId, Hash, IdempotencyKey, Incarnation, Outcomes, Rejection, Run, SealedOutcomes, ServerName,
    StreamName, StreamRef, Tail, decode,
};

use crate::table::{Key, Table};
use crate::{HostTables, OriginTables, ReceiptTables, Result, Rows, StoreError};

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

/// At the host: an idempotency key under which a delta committed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UsedKey {
    pub content: Hash,
    pub tail: Tail,
}

/// At the origin: an idempotency key, or a producer's number, whose delta has no outcome yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnsettledKey {
    pub content: Hash,
    pub terms: Hash,
    /// [`Rows::own_deletes`] when it was accepted.
    pub deletes: u64,
    pub id: DeltaId,
}

/// This server asked to create or delete the stream, so its copy may be of another incarnation than
/// the one that its next delta is meant for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unpinned {
    UntilSettled(DeltaId),
    /// Until the copy has reached this index.
    UntilCopied(u64),
}

/// Keyed by the last delta of each batch.
pub(crate) fn receipts() -> Key<(u64, BatchReceipt)> {
    Key::new(Table::Receipts)
}

fn used_key(stream: &StreamRef, incarnation: Incarnation, key: IdempotencyKey) -> Key<UsedKey> {
    Key::new(Table::UsedKeys).stream(stream).number(incarnation.0).bytes(key.as_bytes())
}

fn unsettled_key(stream: &StreamRef, key: IdempotencyKey) -> Key<UnsettledKey> {
    Key::new(Table::UnsettledKeys).stream(stream).bytes(key.as_bytes())
}

fn deletes_key(stream: &StreamRef) -> Key<u64> {
    Key::new(Table::OwnDeletes).stream(stream)
}

fn unpinned_key(stream: &StreamRef) -> Key<Unpinned> {
    Key::new(Table::Unpinned).stream(stream)
}

fn untaken_key(id: DeltaId) -> Key<Rejection> {
    Key::new(Table::Untaken).delta(id)
}

impl Rows {
    /// At the origin: why a delta's records are a dead letter, although its host called it a duplicate.
    pub fn untaken(&self, id: DeltaId) -> Result<Option<Rejection>> {
        self.get(untaken_key(id))
    }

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

    pub fn used_key(&self, stream: &StreamRef, life: Incarnation, key: IdempotencyKey) -> Result<Option<UsedKey>> {
        self.get(used_key(stream, life, key))
    }

    pub fn unsettled_key(&self, stream: &StreamRef, key: IdempotencyKey) -> Result<Option<UnsettledKey>> {
        self.get(unsettled_key(stream, key))
    }

    /// How often this server has asked to delete the stream.
    pub fn own_deletes(&self, stream: &StreamRef) -> Result<u64> {
        Ok(self.get(deletes_key(stream))?.unwrap_or(0))
    }

    pub fn unpinned(&self, stream: &StreamRef) -> Result<Option<Unpinned>> {
        self.get(unpinned_key(stream))
    }
}

impl OriginTables<'_> {
    pub fn set_untaken(&mut self, id: DeltaId, why: &Rejection) {
        self.put(untaken_key(id), why);
    }

    pub fn count_own_delete(&mut self, stream: &StreamRef) -> Result<()> {
        self.put(deletes_key(stream), &(self.own_deletes(stream)? + 1));
        Ok(())
    }

    pub fn set_unsettled_key(&mut self, stream: &StreamRef, key: IdempotencyKey, unsettled: &UnsettledKey) {
        self.put(unsettled_key(stream, key), unsettled);
    }

    /// Stores the receipt of a batch in which deltas have been dropped, and frees their keys so that no
    /// repeat joins them.
    pub fn replace_batch_receipt(&mut self, batch: &Batch, waits: Waits) -> Result<()> {
        let (last, host) = (batch.last(), &batch.header().host);
        let Some(BatchReceipt::Waiting { spans, keys, .. }) = self.batch_receipt(last)? else {
            return Err(StoreError::damaged(format_args!("the receipt of {last}")));
        };
        let dropped: Vec<_> = batch.runs().iter().flat_map(Run::empty_slots).collect();
        for (span, key) in keys {
            let stream = spans.get(span as usize).ok_or_else(|| StoreError::damaged("a receipt"))?.stream.at(host);
            let holder = self.unsettled_key(&stream, key)?.map(|unsettled| unsettled.id);
            if holder.is_some_and(|id| id.lane == last.lane && dropped.binary_search(&id.number).is_ok()) {
                self.delete(unsettled_key(&stream, key));
            }
        }
        self.store.receipts().set_batch_receipt(last, BatchReceipt::submitted(batch, waits));
        Ok(())
    }

    pub fn set_unpinned(&mut self, stream: &StreamRef, unpinned: Option<Unpinned>) {
        match unpinned {
            Some(unpinned) => self.put(unpinned_key(stream), &unpinned),
            None => self.delete(unpinned_key(stream)),
        }
    }
}

impl HostTables<'_> {
    pub fn set_used_key(&mut self, stream: &StreamRef, key: IdempotencyKey, used: &UsedKey) {
        self.put(used_key(stream, used.tail.incarnation, key), used);
    }

    pub(crate) fn clear_used_key(&mut self, stream: &StreamRef, life: Incarnation, key: IdempotencyKey) {
        self.delete(used_key(stream, life, key));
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
            self.delete(unsettled_key(&span.stream.at(host), key));
        }
        self.set_batch_receipt(last, outcomes.map_or(BatchReceipt::Abandoned(spans), BatchReceipt::Settled));
        Ok(())
    }
}
