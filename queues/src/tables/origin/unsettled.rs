//! What a server remembers about the *deltas* (writes) that clients have submitted to it, while
//! they are *unsettled*: their *host*, the server that orders their stream, has yet to decide on
//! them.
//!
//! A client may repeat a write, or delete and create a stream again, while the host is out of
//! reach. These rows let this server, the *origin*, answer a repeat with the delta that is already
//! queued, and tell which *incarnation* (lifetime) of a stream a new delta is meant for. An
//! idempotency key is reserved in the transaction that queues its delta, and freed in the one that
//! settles or drops it. One further table records why the records of a create did not commit, when
//! the host found that the stream already existed.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, Hash, IdempotencyKey, Rejection, Run, StreamRef};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::OriginTables;
use crate::engine::rows::Rows;
use crate::tables::receipts::batches::{BatchReceipt, QueuedAt, ignored_create_key};

/// An idempotency key, or a producer's number, whose delta has no outcome yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnsettledKey {
    /// The delta's `content_hash`, which a repeat must share.
    pub content_hash: Hash,
    /// The hash of the delta's change and conditions.
    pub conditions_hash: Hash,
    /// The value of [`Rows::own_deletes`] when the delta was accepted.
    pub deletes: u64,
    /// The delta that holds the key.
    pub id: DeltaId,
}

/// How long new deltas for a stream name no incarnation.
///
/// A delta is normally tied to the incarnation of its origin's copy. After this server has asked to
/// create or delete the stream, that copy may be of another incarnation than the one that the next
/// delta is meant for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum IncarnationUnknown {
    /// Until this create or delete has its outcome.
    UntilSettled(DeltaId),
    /// Until the copy has reached this index.
    UntilCopied(u64),
}

fn unsettled_key(stream: &StreamRef, key: IdempotencyKey) -> Key<UnsettledKey> {
    Key::new(Table::UnsettledKeys).stream(stream).bytes(key.as_bytes())
}

fn deletes_key(stream: &StreamRef) -> Key<u64> {
    Key::new(Table::OwnDeletes).stream(stream)
}

fn incarnation_unknown_key(stream: &StreamRef) -> Key<IncarnationUnknown> {
    Key::new(Table::IncarnationUnknown).stream(stream)
}

impl Rows {
    /// The queued delta that holds `key` on this stream, if there is one.
    pub fn unsettled_key(
        &self,
        stream: &StreamRef,
        key: IdempotencyKey,
    ) -> Result<Option<UnsettledKey>> {
        self.get(unsettled_key(stream, key))
    }

    /// How often this server has asked to delete the stream.
    pub fn own_deletes(&self, stream: &StreamRef) -> Result<u64> {
        Ok(self.get(deletes_key(stream))?.unwrap_or(0))
    }

    /// How long new deltas for the stream name no incarnation, or `None` if they name the copy's.
    pub fn incarnation_unknown(&self, stream: &StreamRef) -> Result<Option<IncarnationUnknown>> {
        self.get(incarnation_unknown_key(stream))
    }
}

impl OriginTables<'_> {
    /// Records why the records of the duplicate create `id` became a dead letter.
    pub fn set_ignored_create(&mut self, id: DeltaId, why: &Rejection) {
        self.put(ignored_create_key(id), why);
    }

    /// Counts one more request by this server to delete the stream.
    pub fn count_own_delete(&mut self, stream: &StreamRef) -> Result<()> {
        self.put(deletes_key(stream), &(self.own_deletes(stream)? + 1));
        Ok(())
    }

    /// Deletes the count of this server's deletes of a stream, unless a row still compares with it.
    pub(crate) fn forget_own_deletes(&mut self, stream: &StreamRef) -> Result<()> {
        for table in [Table::UnsettledKeys, Table::OwnProducers] {
            let rows = Key::<()>::new(table).stream(stream).all();
            if !self.scan_with(rows, 1, |_, _| Ok(()))?.is_empty() {
                return Ok(());
            }
        }
        self.delete(deletes_key(stream));
        Ok(())
    }

    pub fn set_unsettled_key(
        &mut self,
        stream: &StreamRef,
        key: IdempotencyKey,
        unsettled: &UnsettledKey,
    ) {
        self.put(unsettled_key(stream, key), unsettled);
    }

    /// Stores the receipt of a batch in which deltas have been dropped, and frees their keys so
    /// that no repeat joins them.
    pub fn replace_batch_receipt(&mut self, batch: &Batch, queued_at: QueuedAt) -> Result<()> {
        let last = batch.last();
        let host = &batch.header().host;
        let Some(BatchReceipt::Waiting { spans, keys, .. }) = self.batch_receipt(last)? else {
            return Err(StoreError::damaged(format_args!("the receipt of {last}")));
        };
        let dropped: Vec<_> = batch.runs().iter().flat_map(Run::empty_slots).collect();
        for (span, key) in keys {
            let stream = spans
                .get(span as usize)
                .ok_or_else(|| StoreError::damaged("a receipt"))?
                .stream
                .at(host);
            let holder = self.unsettled_key(&stream, key)?.map(|unsettled| unsettled.id);
            if holder
                .is_some_and(|id| id.lane == last.lane && dropped.binary_search(&id.number).is_ok())
            {
                self.delete(unsettled_key(&stream, key));
            }
        }
        self.store.receipts().set_batch_receipt(last, BatchReceipt::submitted(batch, queued_at));
        Ok(())
    }

    pub fn set_incarnation_unknown(
        &mut self,
        stream: &StreamRef,
        unknown: Option<IncarnationUnknown>,
    ) {
        match unknown {
            Some(unknown) => self.put(incarnation_unknown_key(stream), &unknown),
            None => self.delete(incarnation_unknown_key(stream)),
        }
    }

    pub(crate) fn clear_unsettled_key(&mut self, stream: &StreamRef, key: IdempotencyKey) {
        self.delete(unsettled_key(stream, key));
    }
}
