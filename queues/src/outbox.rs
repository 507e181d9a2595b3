//! The sent log for each host. The outbound queue and the unsettled deltas are stretches of it.
//!
//! An offset counts the deltas in the log before some point, through all its lanes.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, LaneId, ServerName, Timestamp};

use crate::table::{Key, Table};
use crate::{Extent, Lane, Owner, Result, Rows, Store, StoreError, Tally};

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
}

/// One sealed batch in a sent log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SentBatch {
    pub last: DeltaId,
    pub deltas: u64,
    /// The log up to and including this batch.
    pub end: Tally,
    pub time: Timestamp,
    pub settled_at: Option<Timestamp>,
    pub payload: Extent,
}

impl SentBatch {
    /// The log before this batch.
    pub fn start(&self) -> Tally {
        self.end - Tally { deltas: self.deltas, bytes: self.payload.length() }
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

    /// The batch that holds the first delta after `offset`, which is short of the log's end.
    pub fn sent_batch_after(&self, host: &ServerName, offset: u64) -> Result<SentBatch> {
        let batch = self.first(log(host).number(offset + 1)..log(host).end())?;
        batch
            .filter(|batch| batch.start().deltas <= offset)
            .ok_or_else(|| StoreError::damaged(format_args!("the outbound queue for {host}, at delta {offset},")))
    }

    /// The first `limit` lanes to `host` that start at or after `offset`.
    pub fn own_lanes(&self, host: &ServerName, offset: u64, limit: usize) -> Result<Vec<OwnLane>> {
        self.scan(lanes(host).number(offset)..lanes(host).end(), limit)
    }
}

impl Store {
    /// Adds a batch to the log for its host, and moves `cursors` past it.
    pub fn enqueue_outbound(&mut self, batch: &Batch, time: Timestamp, cursors: &mut OutboxCursors) -> Result<()> {
        let (header, last, deltas) = (batch.header(), batch.last(), batch.delta_count());
        let host = &header.host;
        if batch.first().number == 1 {
            let start = cursors.end.deltas;
            self.put(lanes(host).number(start), &OwnLane { lane: last.lane, start });
            self.set_lane(last.lane, &Lane { origin: header.origin.clone(), host: host.clone(), admitted: 0 });
        }
        let payload = self.put_payload(Owner::Sent(host.clone()), batch.bytes())?;
        cursors.end += Tally { deltas, bytes: payload.length() };
        cursors.newest = Some(last);
        let sent = SentBatch { last, deltas, end: cursors.end, time, settled_at: None, payload };
        self.put(log(host).number(sent.end.deltas), &sent);
        self.set_outbox_cursors(host, cursors);
        Ok(())
    }

    /// Moves `cursors` past the oldest unsettled batch, which is kept.
    pub fn settle_sent(&mut self, host: &ServerName, batch: &SentBatch, time: Timestamp, cursors: &mut OutboxCursors) {
        self.put(log(host).number(batch.end.deltas), &SentBatch { settled_at: Some(time), ..batch.clone() });
        (cursors.settled, cursors.lane_start) = (batch.end, batch.end.deltas - batch.last.number);
        if cursors.acked.deltas < batch.end.deltas {
            cursors.acked = batch.end;
        }
        self.set_outbox_cursors(host, cursors);
    }

    /// Removes the oldest batch of the log, which is settled, and raises the floor.
    pub fn drop_sent(&mut self, host: &ServerName, batch: &SentBatch, cursors: &mut OutboxCursors) -> Result<()> {
        self.delete(log(host).number(batch.end.deltas));
        cursors.floor = batch.end;
        self.set_outbox_cursors(host, cursors);
        self.release_payload(&batch.payload)
    }

    /// A lazy write: an ack that a crash forgets is told again when the link starts.
    pub fn set_outbox_cursors(&mut self, host: &ServerName, cursors: &OutboxCursors) {
        self.put_lazily(outboxes().server(host), &(host.clone(), *cursors));
    }
}
