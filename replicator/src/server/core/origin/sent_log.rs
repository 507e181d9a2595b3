//! The sent log for one host: its cursors, and the queries that need only those and the store.
//!
//! The log holds, in order and in signed batches, every write (*delta*) that this server has
//! accepted for the streams which that *host* orders. An offset counts the deltas before a point in
//! the log. Four cursors divide it, and they never pass each other:
//!
//! ```text
//! floor ---- kept ---- settled ---- unsettled ---- acked ---- outbound ---- end
//! ```
//!
//! Outbound deltas wait for the host's ack, unsettled ones for its outcome (committed, duplicate or
//! rejected), and kept ones stay in case the host loses them. Only the [`Outbox`](super::Outbox)
//! and its parts move the cursors. A delta's id is a number within a *lane*, and each start of this
//! server begins a new lane in the same log.

use bytes::Bytes;
use tidepost_queues::{
    BatchReceipt, OriginTables, OutboxCursors, Result, SentBatch, Span, SteadyTime, Store,
    StoreError, Tally,
};
use tidepost_wire::{
    Batch, BatchHeader, DeltaId, LaneOffer, Run, ServerName, Slot, StreamRef, limits,
};

use crate::server::core::base::Env;

/// The most rows that one scan of the log holds in memory.
pub(super) const SENT_LOG_PAGE: usize = 1024;

/// A lane as this server lists it in the hello that opens a connection.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OfferedLane {
    pub(crate) lane: LaneOffer,
    /// The offset in the sent log at which the lane starts.
    pub(super) start: u64,
}

/// The cursors of one host's sent log. The batches themselves stay in the store.
pub(crate) struct SentLog {
    pub(super) host: ServerName,
    /// The cursors as the open transaction has them, which may be ahead of the disk.
    pub(super) cursors: OutboxCursors,
    /// False only if the stored cursors were damaged. Their order is then not asserted.
    was_loaded_in_order: bool,
}

impl SentLog {
    pub(super) fn load(store: &Store, host: &ServerName) -> Result<Self> {
        let cursors = store.outbox_cursors(host)?;
        Ok(Self { host: host.clone(), cursors, was_loaded_in_order: are_in_order(&cursors) })
    }

    /// Writes the cursors to the open transaction. That alone does not make a commit due.
    pub(super) fn save(&self, tables: &mut OriginTables) {
        self.check_order();
        tables.set_outbox_cursors(&self.host, &self.cursors);
    }

    /// Asserts the cursors' order. It is called after each move that the store saves by itself.
    pub(super) fn check_order(&self) {
        debug_assert!(
            are_in_order(&self.cursors) || !self.was_loaded_in_order,
            "a sent log keeps floor <= settled <= acked <= end: {:?}",
            self.cursors
        );
    }

    pub(crate) fn cursors(&self) -> &OutboxCursors {
        &self.cursors
    }

    /// Notes that all batches so far are signed with an earlier key, if the server's key is new.
    /// The note is stored with the log's next change.
    pub(super) fn note_key(&mut self, env: &Env) {
        let sealer = env.key.public().fingerprint();
        if self.cursors.signing_key != sealer {
            self.cursors.signing_key = sealer;
            self.cursors.reseal_through = self.cursors.end.deltas;
        }
    }

    /// A batch's bytes, signed with the present key.
    ///
    /// A batch from before a key rotation is signed again each time that it is sent. Nothing is
    /// rewritten, so a rotation takes no time however long the backlog is.
    pub(super) fn sealed_bytes(&self, store: &Store, env: &Env, sent: &SentBatch) -> Result<Bytes> {
        if sent.start().deltas >= self.cursors.reseal_through {
            return store.payload(&sent.payload);
        }
        let batch = store.read_batch(&sent.payload)?;
        let resealed = Batch::seal(batch.header().clone(), batch.runs().to_vec(), &env.key);
        Ok(resealed.bytes().clone())
    }

    /// The lanes to list in a hello, from the lane of the last settled delta on.
    pub(crate) fn offers(&self, store: &Store) -> Result<Vec<OfferedLane>> {
        let OutboxCursors { settled, acked, end, lane_start, .. } = self.cursors;
        // One more lane is read than is listed, because its start is the end of the one before.
        let lanes = store.own_lanes(&self.host, lane_start, limits::HELLO_LANES + 1)?;
        let ends = lanes.iter().skip(1).map(|next| next.start).chain([end.deltas]);
        let mut offers = Vec::new();
        for (own, lane_end) in lanes.iter().zip(ends).take(limits::HELLO_LANES) {
            let length = lane_end - own.start;
            let number_at = |cursor: Tally| cursor.deltas.saturating_sub(own.start).min(length);
            let lane = LaneOffer {
                lane: own.lane,
                floor: number_at(settled),
                acked: number_at(acked),
                length,
            };
            offers.push(OfferedLane { lane, start: own.start });
        }
        Ok(offers)
    }

    /// The offset through which deltas may have reached the host, found by a binary search.
    pub(crate) fn may_have_sent_through(&self, store: &Store) -> Result<u64> {
        let mut low = self.cursors.acked.deltas;
        let mut high = self.cursors.end.deltas;
        while low < high {
            let batch = store.sent_batch_after(&self.host, low.midpoint(high))?;
            if self.cursors.may_have_sent(&batch) {
                low = batch.end.deltas;
            } else {
                high = batch.start().deltas;
            }
        }
        Ok(low)
    }

    /// The batch without an outcome that ends at `offset`, if there is one. Another server may have
    /// named the offset, so it can be anything.
    pub(crate) fn batch_ending(&self, store: &Store, offset: u64) -> Result<Option<SentBatch>> {
        if offset <= self.cursors.settled.deltas || offset > self.cursors.end.deltas {
            return Ok(None);
        }
        Ok(store.sent_batches(&self.host, offset - 1, offset, 1)?.pop())
    }

    /// The newest delta that has its outcome, if any has.
    pub(crate) fn last_settled(&self, store: &Store) -> Result<Option<DeltaId>> {
        let start = self.cursors.lane_start;
        let settled = self.cursors.settled.deltas;
        let lane = store.own_lanes(&self.host, start, 1)?.pop().filter(|_| settled > start);
        Ok(lane.map(|own| own.lane.delta(settled - start)))
    }

    /// Whether `id` is a delta of this log that has its outcome, or has been given up.
    pub(crate) fn has_settled(&self, store: &Store, env: &Env, id: DeltaId) -> Result<bool> {
        let lane = store.lane(id.lane)?;
        let is_ours = lane.is_some_and(|lane| lane.host == self.host && lane.origin == *env.name());
        if !is_ours {
            return Ok(false);
        }
        if store.is_retired(id)? {
            return Ok(true);
        }
        let receipt = store.batch_receipts_from(id, 1)?.pop();
        Ok(!matches!(receipt, None | Some((_, BatchReceipt::Waiting { .. }))))
    }

    /// When the oldest unsettled delta was accepted, if there is one. A batch of dropped deltas at
    /// the front counts too, because it is about to be settled.
    pub(crate) fn oldest_unsettled(&self, store: &Store) -> Result<Option<SteadyTime>> {
        if self.cursors.unsettled().deltas == 0 {
            return Ok(None);
        }
        Ok(Some(store.sent_batch_after(&self.host, self.cursors.settled.deltas)?.time))
    }

    /// The total of the deltas that an operator has dropped between two offsets.
    pub(super) fn dropped_between(&self, store: &Store, mut start: u64, end: u64) -> Result<Tally> {
        let mut dropped = Tally::default();
        if self.cursors.dropped.deltas == 0 {
            return Ok(dropped);
        }
        loop {
            let batches = store.sent_batches(&self.host, start, end, SENT_LOG_PAGE)?;
            let Some(last) = batches.last() else { return Ok(dropped) };
            start = last.end.deltas;
            for batch in &batches {
                dropped += batch.dropped();
            }
        }
    }

    /// The stream and the delta numbers of each run (consecutive deltas for one stream) of a batch
    /// that has no outcome. They come from the batch's receipt, a row of its own, so they are known
    /// even if its bytes are damaged.
    pub(super) fn spans(&self, store: &Store, sent: &SentBatch) -> Result<Vec<Span>> {
        match store.batch_receipt(sent.last)? {
            Some(BatchReceipt::Waiting { spans, .. }) => Ok(spans),
            _ => Err(StoreError::Damaged(format!("the receipt of {}", sent.last))),
        }
    }

    /// The id and stream of each delta that was not dropped, in a batch that has no outcome.
    pub(crate) fn deltas_of(
        &self,
        store: &Store,
        sent: &SentBatch,
    ) -> Result<Vec<(DeltaId, StreamRef)>> {
        let mut deltas = Vec::new();
        for span in self.spans(store, sent)? {
            for number in (span.first..=span.last).filter(|number| !span.is_dropped(*number)) {
                deltas.push((sent.last.lane.delta(number), span.stream.at(&self.host)));
            }
        }
        Ok(deltas)
    }

    /// A batch of no-ops with the delta numbers of `sent`, to replace it when its bytes are
    /// damaged.
    pub(crate) fn no_op_batch(&self, store: &Store, env: &Env, sent: &SentBatch) -> Result<Batch> {
        let mut runs = Vec::new();
        for Span { stream, first, last, .. } in self.spans(store, sent)? {
            runs.push(Run {
                stream,
                first,
                slots: vec![Slot::Dropped; (last - first + 1) as usize],
            });
        }
        // A lane's first batch names the end of the lane before. If that lane has left the log, it
        // is settled, and the host need not wait for it.
        let start = sent.start().deltas;
        let starts_lane = sent.last.number == sent.deltas;
        let follows = if starts_lane && start > self.cursors.floor.deltas {
            Some(store.sent_batch_ending(&self.host, start)?.last)
        } else {
            None
        };
        let header = BatchHeader {
            origin: env.name().clone(),
            host: self.host.clone(),
            lane: sent.last.lane,
            follows,
            lamport: 0,
        };
        Ok(Batch::seal(header, runs, &env.key))
    }
}

fn are_in_order(cursors: &OutboxCursors) -> bool {
    [cursors.floor, cursors.settled, cursors.acked, cursors.end]
        .is_sorted_by_key(|cursor| cursor.deltas)
}
