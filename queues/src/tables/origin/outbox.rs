//! The sent log for each host. The outbound queue and the unsettled deltas are stretches of it.
//!
//! An offset counts the deltas in the log before some point, through all its lanes. Dropping a delta
//! moves no offset and no cursor: it stays as a no-op, and is only taken off the queues' depths.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, LaneId, Run, ServerName};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::OriginTables;
use crate::engine::payload::{Extent, Owner};
use crate::engine::rows::Rows;
use crate::tables::host::fifo::Lane;
use crate::tables::receipts::batches::{BatchReceipt, Waits};

/// Four points in a sent log, each given as all that lies before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxCursors {
    /// What lies before this is gone. From here to `settled` it is only kept.
    pub floor: Tally,
    pub settled: Tally,
    pub acked: Tally,
    pub end: Tally,
    /// The offset at which the lane of the last settled delta starts.
    pub lane_start: u64,
    /// The last delta in the log.
    pub newest: Option<DeltaId>,
    /// A batch that starts before this many bytes may have been sent. None is sent until this is synced.
    pub exposed_bytes: u64,
    /// The same for what went to a relay or into a bundle, which no link can show not to have arrived.
    pub handed_bytes: u64,
    /// The offset through which a relay has said that it has the log on its disk.
    pub relayed: u64,
    /// The fingerprint of the key that seals new batches, and the offset through which an earlier one did.
    pub sealer: u128,
    pub resealed: u64,
    /// What was dropped of all that is not settled, and of the part of it that is acked.
    pub dropped: Tally,
    pub dropped_acked: Tally,
}

impl OutboxCursors {
    /// What is not acked.
    pub fn outbound(&self) -> Tally {
        self.end - self.acked - (self.dropped - self.dropped_acked)
    }

    /// What is acked and has no outcome.
    pub fn unsettled(&self) -> Tally {
        self.acked - self.settled - self.dropped_acked
    }

    /// Both together.
    pub fn waiting(&self) -> Tally {
        self.end - self.settled - self.dropped
    }

    pub fn may_have_sent(&self, batch: &SentBatch) -> bool {
        batch.start().bytes < self.exposed_bytes.max(self.acked.bytes)
    }
}

/// One sealed batch in a sent log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SentBatch {
    pub last: DeltaId,
    pub deltas: u64,
    /// Its length as it was first sealed, and how many of its deltas have been dropped since.
    bytes: u64,
    dropped_deltas: u64,
    /// The log up to and including this batch.
    pub end: Tally,
    /// When its first delta was accepted.
    pub time: SteadyTime,
    /// If it was gathered from several: each other time, with the first lane number that has it.
    later: Vec<(u64, SteadyTime)>,
    pub settled_at: Option<SteadyTime>,
    pub payload: Extent,
    /// The payload is damaged, and stays on disk when the batch goes.
    pub(crate) keeps_payload: bool,
}

impl SentBatch {
    /// The log before this batch.
    pub fn start(&self) -> Tally {
        self.end - Tally { deltas: self.deltas, bytes: self.bytes }
    }

    /// When the delta with this lane number was accepted.
    pub fn time_of(&self, number: u64) -> SteadyTime {
        self.later[..self.later.partition_point(|(first, _)| *first <= number)]
            .last()
            .map_or(self.time, |(_, time)| *time)
    }

    /// Its lane numbers, in stretches that were accepted at one time.
    pub fn stretches(&self) -> impl Iterator<Item = (RangeInclusive<u64>, SteadyTime)> {
        let starts = [(self.last.number - self.deltas + 1, self.time)].into_iter().chain(self.later.iter().copied());
        let ends = self.later.iter().map(|(next, _)| next - 1).chain([self.last.number]);
        starts.zip(ends).map(|((first, time), last)| (first..=last, time))
    }

    pub fn with_payload_kept(&self) -> Self {
        Self { keeps_payload: true, ..self.clone() }
    }

    pub fn holds(&self, id: DeltaId) -> bool {
        id.lane == self.last.lane && id.number <= self.last.number && self.last.number - id.number < self.deltas
    }

    /// Whether every one of its deltas was dropped.
    pub fn is_void(&self) -> bool {
        self.dropped_deltas == self.deltas
    }

    pub fn dropped(&self) -> Tally {
        let left = if self.is_void() { 0 } else { self.payload.length() };
        Tally { deltas: self.dropped_deltas, bytes: self.bytes.saturating_sub(left) }
    }
}

/// A lane of this server's, and the offset at which it starts.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct OwnLane {
    pub lane: LaneId,
    pub start: u64,
}

fn outboxes() -> Key<(ServerName, OutboxCursors)> {
    Key::new(Table::Outboxes)
}

/// Keyed by the offset after each batch.
fn log(host: &ServerName) -> Key<SentBatch> {
    Key::new(Table::Sent).server(host)
}

fn lanes(host: &ServerName) -> Key<OwnLane> {
    Key::new(Table::OwnLanes).server(host)
}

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
    pub fn sent_batches(&self, host: &ServerName, after: u64, through: u64, limit: usize) -> Result<Vec<SentBatch>> {
        self.scan(log(host).number(after + 1)..log(host).number(through + 1), limit)
    }

    /// The batch that ends at this offset.
    pub fn sent_batch_ending(&self, host: &ServerName, end: u64) -> Result<SentBatch> {
        self.get(log(host).number(end))?.ok_or_else(|| missing(host, end))
    }

    /// The batch that holds the first delta after `offset`, which is short of the log's end.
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
    /// Adds a batch to the log for its host, and moves `cursors` past it.
    pub fn enqueue_outbound(&mut self, batch: &Batch, time: SteadyTime, cursors: &mut OutboxCursors) -> Result<()> {
        let (header, last) = (batch.header(), batch.last());
        let host = &header.host;
        if batch.first().number == 1 {
            let start = cursors.end.deltas;
            self.put(lanes(host).number(start), &OwnLane { lane: last.lane, start });
            self.store
                .host()
                .set_lane(last.lane, &Lane { origin: header.origin.clone(), host: host.clone(), admitted: 0 });
        }
        self.push_outbound(batch, (time, Vec::new()), cursors)
    }

    /// Puts one batch in the place of the last few of the log, which were never sent and have dropped nothing.
    pub fn gather_outbound(&mut self, old: &[SentBatch], batch: &Batch, cursors: &mut OutboxCursors) -> Result<()> {
        for sent in old {
            self.delete(log(&batch.header().host).number(sent.end.deltas));
            self.store.receipts().delete_batch_receipt(sent.last);
            self.release_sent(sent)?;
        }
        let mut times: Vec<_> =
            old.iter().flat_map(SentBatch::stretches).map(|(numbers, time)| (*numbers.start(), time)).collect();
        times.dedup_by_key(|(_, time)| *time);
        cursors.end = old[0].start();
        self.push_outbound(batch, (old[0].time, times.split_off(1)), cursors)
    }

    fn push_outbound(
        &mut self,
        batch: &Batch,
        (time, later): (SteadyTime, Vec<(u64, SteadyTime)>),
        cursors: &mut OutboxCursors,
    ) -> Result<()> {
        let (host, last, deltas) = (&batch.header().host, batch.last(), batch.delta_count());
        let payload = self.put_payload(Owner::Sent(host.clone()), batch.bytes())?;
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
        self.store.receipts().set_batch_receipt(last, BatchReceipt::submitted(batch, Waits::Sent(sent.end.deltas)));
        self.set_outbox_cursors(host, cursors);
        Ok(())
    }

    /// Puts `batch` in the place of `old`, which was never sent and differs only by fewer dropped deltas.
    pub fn replace_outbound(&mut self, old: &SentBatch, batch: &Batch, cursors: &mut OutboxCursors) -> Result<()> {
        let host = &batch.header().host;
        self.release_sent(old)?;
        let payload = self.put_payload(Owner::Sent(host.clone()), batch.bytes())?;
        let dropped_deltas = batch.runs().iter().flat_map(Run::empty_slots).count() as u64;
        let new = SentBatch { dropped_deltas, payload, keeps_payload: false, ..old.clone() };
        cursors.dropped = cursors.dropped + new.dropped() - old.dropped();
        self.put(log(host).number(new.end.deltas), &new);
        self.set_outbox_cursors(host, cursors);
        Ok(())
    }

    /// Moves `cursors` past the oldest unsettled batch, which is acked and is kept.
    pub fn settle_sent(&mut self, host: &ServerName, batch: &SentBatch, time: SteadyTime, cursors: &mut OutboxCursors) {
        self.put(
            log(host).number(batch.end.deltas),
            &SentBatch { settled_at: Some(time), later: Vec::new(), ..batch.clone() },
        );
        (cursors.settled, cursors.lane_start) = (batch.end, batch.end.deltas - batch.last.number);
        self.store.receipts().collected(batch.last, 1);
        cursors.dropped -= batch.dropped();
        cursors.dropped_acked -= batch.dropped();
        self.set_outbox_cursors(host, cursors);
    }

    /// Removes the oldest batch of the log, which is settled, and raises the floor.
    pub fn drop_sent(&mut self, host: &ServerName, batch: &SentBatch, cursors: &mut OutboxCursors) -> Result<()> {
        self.delete(log(host).number(batch.end.deltas));
        cursors.floor = batch.end;
        self.set_outbox_cursors(host, cursors);
        self.release_sent(batch)
    }

    fn release_sent(&mut self, batch: &SentBatch) -> Result<()> {
        if batch.keeps_payload { Ok(()) } else { self.release_payload(&batch.payload) }
    }

    /// A lazy write: an ack that a crash forgets is told again when the link starts.
    pub fn set_outbox_cursors(&mut self, host: &ServerName, cursors: &OutboxCursors) {
        self.put_lazily(outboxes().server(host), &(host.clone(), *cursors));
    }
}
