//! The sent log: the batches of deltas (writes) that clients have submitted here, in order. There
//! is one log for each other *host*, a server that orders a stream's writes. A batch is consecutive
//! deltas under one signature.
//!
//! Cursors divide each log into three parts: batches that are settled (have outcomes) and are only
//! kept in case the host loses them, batches that the host has acked but not settled, and the
//! outbound queue of those that it has not acked. The caller keeps the cursors in memory, and the
//! methods here update both them and their row.
//!
//! An offset counts the deltas in the log before some point, across restarts. Each start of this
//! server also numbers its deltas from 1, in a new *lane*. A delta that an operator drops moves no
//! offset and no cursor: it stays as a no-op, and is only subtracted from the queue's depth.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, LaneId, Run, ServerName};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::OriginTables;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::Rows;
use crate::tables::receipts::batches::{BatchReceipt, QueuedAt};
use crate::tables::receipts::lanes::Lane;

/// The cursors of one sent log. Each `Tally` cursor is the total of all that lies before it, and
/// `floor <= settled <= acked <= end`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxCursors {
    /// The batches before this point have been removed.
    pub floor: Tally,
    /// The batches before this point have their outcomes.
    pub settled: Tally,
    /// The host has acked the batches before this point. The cursor moves back, though never below
    /// `settled`, if the host turns out to have lost some.
    pub acked: Tally,
    /// The end of the log.
    pub end: Tally,
    /// The offset at which the lane of the last settled delta starts.
    pub lane_start: u64,
    /// The last delta in the log.
    pub newest: Option<DeltaId>,
    /// A batch that starts before this many bytes may have been sent, so it can no longer be
    /// changed. No batch is sent until a value that covers it is synced.
    pub exposed_bytes: u64,
    /// A batch that starts before this many bytes may have gone to a relay or into a bundle. No
    /// link can show that such a batch will not arrive, so `exposed_bytes` is never taken back
    /// below this.
    pub relay_exposed_bytes: u64,
    /// The offset through which a relay has reported that it has the log on its disk.
    pub relayed: u64,
    /// The fingerprint of the key that signs new batches.
    pub signing_key: u128,
    /// The batches before this offset were signed with an earlier key, and are signed again when
    /// they are sent.
    pub reseal_through: u64,
    /// What has been dropped from the batches between `settled` and `end`.
    pub dropped: Tally,
    /// The part of `dropped` that lies before `acked`.
    pub dropped_acked: Tally,
    /// By how much the batches between `floor` and `settled` have shrunk since they were stored.
    pub erased_bytes: u64,
}

impl OutboxCursors {
    /// The depth of the outbound queue: what is not acked, less what was dropped.
    pub fn outbound(&self) -> Tally {
        self.end - self.acked - (self.dropped - self.dropped_acked)
    }

    /// What is acked and has no outcome, less what was dropped.
    pub fn unsettled(&self) -> Tally {
        self.acked - self.settled - self.dropped_acked
    }

    /// All that has no outcome, whether acked or not, less what was dropped.
    pub fn waiting(&self) -> Tally {
        self.end - self.settled - self.dropped
    }

    /// What has its outcome and is still kept, at the size that it has now.
    pub fn kept(&self) -> Tally {
        let kept = self.settled - self.floor;
        Tally { bytes: kept.bytes.saturating_sub(self.erased_bytes), ..kept }
    }

    /// Whether the host may have, or may yet get, this batch as it is now.
    pub fn may_have_sent(&self, batch: &SentBatch) -> bool {
        batch.start().bytes < self.exposed_bytes.max(self.acked.bytes)
    }
}

/// One signed batch in a sent log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SentBatch {
    pub last: DeltaId,
    /// The number of deltas in the batch, including dropped ones.
    pub deltas: u64,
    /// The batch's length as it was first stored. The cursors count this, whatever is dropped
    /// later.
    bytes: u64,
    /// The number of the batch's deltas that have been dropped.
    dropped_deltas: u64,
    /// The log up to and including this batch.
    pub end: Tally,
    /// When the batch's first delta was accepted.
    pub time: SteadyTime,
    /// For a batch that was merged from several, each later time of acceptance with the first lane
    /// number that has it. Emptied when the batch is settled.
    later: Vec<(u64, SteadyTime)>,
    /// When the batch got its outcomes, if it has.
    pub settled_at: Option<SteadyTime>,
    pub payload: Extent,
    /// Whether the payload is damaged, and so stays on disk when the batch is removed.
    pub(crate) keeps_payload: bool,
}

impl SentBatch {
    /// The log before this batch.
    pub fn start(&self) -> Tally {
        self.end - Tally { deltas: self.deltas, bytes: self.bytes }
    }

    /// By how much the batch has shrunk since it was first stored.
    fn erased_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.payload.length())
    }

    /// When the delta with this lane number was accepted.
    pub fn time_of(&self, number: u64) -> SteadyTime {
        self.later[..self.later.partition_point(|(first, _)| *first <= number)]
            .last()
            .map_or(self.time, |(_, time)| *time)
    }

    /// The numbers of the batch's deltas within their lane, in ranges that were each accepted at
    /// one time.
    pub fn accepted_ranges(&self) -> impl Iterator<Item = (RangeInclusive<u64>, SteadyTime)> {
        let starts = [(self.last.number - self.deltas + 1, self.time)]
            .into_iter()
            .chain(self.later.iter().copied());
        let ends = self.later.iter().map(|(next, _)| next - 1).chain([self.last.number]);
        starts.zip(ends).map(|((first, time), last)| (first..=last, time))
    }

    /// This batch, marked as having a damaged payload that must not be freed.
    pub fn with_payload_kept(&self) -> Self {
        Self { keeps_payload: true, ..self.clone() }
    }

    /// Whether the delta `id` is in this batch.
    pub fn contains(&self, id: DeltaId) -> bool {
        id.lane == self.last.lane
            && id.number <= self.last.number
            && self.last.number - id.number < self.deltas
    }

    /// Whether every delta of the batch was dropped.
    pub fn is_void(&self) -> bool {
        self.dropped_deltas == self.deltas
    }

    /// The deltas that were dropped from the batch, and the bytes that this saved.
    pub fn dropped(&self) -> Tally {
        let left = if self.is_void() { 0 } else { self.payload.length() };
        Tally { deltas: self.dropped_deltas, bytes: self.bytes.saturating_sub(left) }
    }
}

/// A lane in a sent log: the deltas that were accepted between one start of this server and its
/// stop.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct OwnLane {
    pub lane: LaneId,
    /// The offset just before the lane's first delta.
    pub start: u64,
}

fn outboxes() -> Key<(ServerName, OutboxCursors)> {
    Key::new(Table::Outboxes)
}

/// The prefix of a host's batches, each keyed by the offset after it.
fn log(host: &ServerName) -> Key<SentBatch> {
    Key::new(Table::Sent).server(host)
}

/// The prefix of the lanes to a host, each keyed by the offset at which it starts.
pub(super) fn lanes(host: &ServerName) -> Key<OwnLane> {
    Key::new(Table::OwnLanes).server(host)
}

/// The error for a batch that the cursors say should be in the log.
fn missing(host: &ServerName, offset: u64) -> StoreError {
    StoreError::damaged(format_args!("the outbound queue for {host}, at delta {offset},"))
}

impl Rows {
    pub fn outbox_cursors(&self, host: &ServerName) -> Result<OutboxCursors> {
        Ok(self.get(outboxes().server(host))?.map(|(_, cursors)| cursors).unwrap_or_default())
    }

    /// Every server that has ever had a sent log here, whether or not it is still a peer.
    pub fn outboxes(&self) -> Result<Vec<(ServerName, OutboxCursors)>> {
        self.scan(outboxes().all(), usize::MAX)
    }

    /// The first `limit` batches that end after offset `after` and at or before `through`.
    pub fn sent_batches(
        &self,
        host: &ServerName,
        after: u64,
        through: u64,
        limit: usize,
    ) -> Result<Vec<SentBatch>> {
        self.scan(log(host).number(after + 1)..log(host).number(through + 1), limit)
    }

    /// The batch that ends at this offset.
    pub fn sent_batch_ending(&self, host: &ServerName, end: u64) -> Result<SentBatch> {
        self.get(log(host).number(end))?.ok_or_else(|| missing(host, end))
    }

    /// The batch that holds the first delta after `offset`, which must be before the log's end.
    pub fn sent_batch_after(&self, host: &ServerName, offset: u64) -> Result<SentBatch> {
        let batch = self.first(log(host).number(offset + 1)..log(host).end())?;
        batch.filter(|batch| batch.start().deltas <= offset).ok_or_else(|| missing(host, offset))
    }

    /// The first `limit` lanes to `host` that start at or after `offset`.
    pub fn own_lanes(&self, host: &ServerName, offset: u64, limit: usize) -> Result<Vec<OwnLane>> {
        self.scan(lanes(host).number(offset)..lanes(host).end(), limit)
    }
}

impl OriginTables<'_> {
    /// Adds a batch to the log for its host, with a waiting receipt, and moves `cursors` past it.
    pub fn enqueue_outbound(
        &mut self,
        batch: &Batch,
        time: SteadyTime,
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        let header = batch.header();
        let last = batch.last();
        let host = &header.host;
        if batch.first().number == 1 {
            let start = cursors.end.deltas;
            self.put(lanes(host).number(start), &OwnLane { lane: last.lane, start });
            self.receipts().set_lane(
                last.lane,
                &Lane { origin: header.origin.clone(), host: host.clone(), admitted: 0 },
            );
            self.receipts().begin_lane(last.lane);
        }
        self.push_outbound(batch, time, Vec::new(), cursors)
    }

    /// Replaces the last batches of the log with `batch`, which has the same deltas. The `old`
    /// batches must never have been sent, and have dropped nothing.
    pub fn merge_outbound(
        &mut self,
        old: &[SentBatch],
        batch: &Batch,
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        assert!(!old.is_empty(), "there are batches to gather");
        for sent in old {
            self.delete(log(&batch.header().host).number(sent.end.deltas));
            self.store.receipts().delete_batch_receipt(sent.last);
            self.release_sent(sent)?;
        }
        let mut times: Vec<_> = old
            .iter()
            .flat_map(SentBatch::accepted_ranges)
            .map(|(numbers, time)| (*numbers.start(), time))
            .collect();
        times.dedup_by_key(|(_, time)| *time);
        cursors.end = old[0].start();
        self.push_outbound(batch, old[0].time, times.split_off(1), cursors)
    }

    /// Stores a batch and its receipt at the end of the log. `time` and `later` are as in
    /// [`SentBatch`].
    fn push_outbound(
        &mut self,
        batch: &Batch,
        time: SteadyTime,
        later: Vec<(u64, SteadyTime)>,
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        let host = &batch.header().host;
        let last = batch.last();
        let deltas = batch.delta_count();
        let payload = self.put_payload(PayloadOwner::Sent(host.clone()), batch.bytes())?;
        let bytes = payload.length();
        cursors.end += Tally { deltas, bytes };
        cursors.newest = Some(last);
        let sent = SentBatch {
            last,
            deltas,
            bytes,
            dropped_deltas: 0,
            end: cursors.end,
            time,
            later,
            settled_at: None,
            payload,
            keeps_payload: false,
        };
        self.put(log(host).number(sent.end.deltas), &sent);
        self.store.receipts().set_batch_receipt(
            last,
            BatchReceipt::submitted(batch, QueuedAt::Sent(sent.end.deltas)),
        );
        self.set_outbox_cursors(host, cursors);
        Ok(())
    }

    /// Replaces `old`, which was never sent, with `batch`, which differs only in having more deltas
    /// dropped.
    pub fn replace_outbound(
        &mut self,
        old: &SentBatch,
        batch: &Batch,
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        let host = &batch.header().host;
        self.release_sent(old)?;
        self.request_erasure();
        let payload = self.put_payload(PayloadOwner::Sent(host.clone()), batch.bytes())?;
        let dropped_deltas = batch.runs().iter().flat_map(Run::empty_slots).count() as u64;
        let new = SentBatch { dropped_deltas, payload, keeps_payload: false, ..old.clone() };
        cursors.dropped = cursors.dropped + new.dropped() - old.dropped();
        self.put(log(host).number(new.end.deltas), &new);
        self.set_outbox_cursors(host, cursors);
        Ok(())
    }

    /// Moves `cursors` past the oldest unsettled batch, which must be acked. The batch stays in the
    /// log as a kept copy.
    pub fn settle_sent(
        &mut self,
        host: &ServerName,
        batch: &SentBatch,
        time: SteadyTime,
        cursors: &mut OutboxCursors,
    ) {
        assert!(batch.end.deltas <= cursors.acked.deltas, "a batch is acked before it is settled");
        self.put(
            log(host).number(batch.end.deltas),
            &SentBatch { settled_at: Some(time), later: Vec::new(), ..batch.clone() },
        );
        cursors.settled = batch.end;
        cursors.lane_start = batch.end.deltas - batch.last.number;
        self.store.receipts().mark_retirable(batch.last, 1);
        cursors.dropped -= batch.dropped();
        cursors.dropped_acked -= batch.dropped();
        cursors.erased_bytes += batch.erased_bytes();
        self.set_outbox_cursors(host, cursors);
    }

    /// Replaces the bytes of `old`, which is settled, with those of the same batch after some of
    /// its deltas have been erased.
    pub(super) fn replace_kept(
        &mut self,
        host: &ServerName,
        old: &SentBatch,
        erased: &Batch,
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        self.release_sent(old)?;
        self.store.rewritten_kept_bytes += old.payload.length();
        let payload = self.put_payload(PayloadOwner::Sent(host.clone()), erased.bytes())?;
        let new = SentBatch { payload, ..old.clone() };
        cursors.erased_bytes =
            (cursors.erased_bytes + new.erased_bytes()).saturating_sub(old.erased_bytes());
        self.put(log(host).number(new.end.deltas), &new);
        self.set_outbox_cursors(host, cursors);
        Ok(())
    }

    /// Removes the oldest batch of the log, which is settled, and raises the floor.
    pub fn drop_sent(
        &mut self,
        host: &ServerName,
        batch: &SentBatch,
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        self.delete(log(host).number(batch.end.deltas));
        cursors.floor = batch.end;
        // A batch that release 0.1.0 settled was never counted.
        cursors.erased_bytes = cursors.erased_bytes.saturating_sub(batch.erased_bytes());
        self.set_outbox_cursors(host, cursors);
        self.release_sent(batch)
    }

    /// Frees a batch's payload, unless that is damaged.
    fn release_sent(&mut self, batch: &SentBatch) -> Result<()> {
        if batch.keeps_payload { Ok(()) } else { self.release_payload(&batch.payload) }
    }

    /// Stores the cursors with the next commit, without making one due. If a crash loses an ack,
    /// the host repeats it when the link starts.
    pub fn set_outbox_cursors(&mut self, host: &ServerName, cursors: &OutboxCursors) {
        self.put_lazily(outboxes().server(host), &(host.clone(), *cursors));
    }
}
