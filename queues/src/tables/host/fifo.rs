//! The inbound FIFO of a *host*, the server that orders a stream's writes. It holds every batch of
//! *deltas* (atomic writes) for the streams hosted here, in the order in which they will be
//! applied.
//!
//! A batch is acked once its entry is on disk. The entry records everything that was decided on
//! arrival, so replaying the FIFO after a crash gives the same history.
//!
//! A delta's *origin* is the server where it was submitted, and a *lane* is the numbered sequence
//! of deltas from one origin to one host since the origin started. Each lane has a high-water mark
//! that moves in the transaction that queues a batch, so the caller can always recognise a resend.
//! The FIFO's bounds and each origin's share of it are kept in the store's counters.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, Message, Rejection, Run, ServerName, Timestamp, encode};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HostTables;
use crate::engine::meta::FifoShare;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::{Rows, decode_row};
use crate::engine::store::Store;
use crate::tables::receipts::lanes::Lane;

/// One batch in the FIFO, with all that was decided about it on arrival. A replay decides nothing
/// anew.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostEntry {
    pub origin: ServerName,
    /// The batch's last delta.
    pub last: DeltaId,
    /// The number of the batch's deltas that its origin did not drop.
    pub deltas: u64,
    /// The wall clock's time on arrival, which becomes the timestamp of the records.
    pub time: Timestamp,
    /// The steady clock's time on arrival, for the entry's age. In a row it follows all other
    /// fields, and a row of format 1 lacks it.
    #[serde(skip)]
    pub arrived: SteadyTime,
    /// The Lamport stamp of the first delta. If `came_in_recovery`, it is an offset from
    /// [`Store::stamp_base`].
    pub lamport: u64,
    /// Whether the batch arrived while the server was recovering, before its stamps could be fixed.
    pub came_in_recovery: bool,
    /// The deltas that were rejected on arrival, by rising lane number.
    pub refused: Vec<(u64, Rejection)>,
    /// The most streams that the origin may have created here, as the limit stood on arrival.
    pub stream_quota: u64,
    /// The location of the encoded batch.
    pub payload: Extent,
}

impl HostEntry {
    /// Decodes a row of the FIFO.
    pub(crate) fn from_row(key: &[u8], value: &[u8]) -> Result<Self> {
        if let Ok((entry, arrived)) = decode_row::<(Self, SteadyTime)>(key, value) {
            return Ok(Self { arrived, ..entry });
        }
        // A row of format 1 has only the wall clock's time, from which the steady clock started.
        let entry: Self = decode_row(key, value)?;
        Ok(Self { arrived: SteadyTime(entry.time.0), ..entry })
    }

    fn tally(&self) -> Tally {
        Tally { deltas: self.deltas, bytes: self.payload.length() }
    }

    /// The flow-control credit that the entry uses.
    fn cost(&self) -> u64 {
        Message::cost_of_item(self.payload.length() as usize)
    }
}

fn entry_key(number: u64) -> Key<(HostEntry, SteadyTime)> {
    Key::new(Table::HostFifo).number(number)
}

impl Rows {
    /// The entry with this number, which must be in the FIFO.
    pub fn host_entry(&self, number: u64) -> Result<HostEntry> {
        let key = entry_key(number).into_bytes();
        let missing = || StoreError::damaged(format_args!("entry {number} of the inbound FIFO"));
        HostEntry::from_row(&key, &self.get_bytes(&key)?.ok_or_else(missing)?)
    }

    /// Reads and decodes the batch that is stored at `payload`.
    pub fn read_batch(&self, payload: &Extent) -> Result<Batch> {
        self.decoded(payload, Batch::from_bytes)
    }
}

impl Store {
    /// The numbers of the entries in the FIFO.
    pub fn host_fifo(&self) -> Range<u64> {
        self.meta.host_fifo.clone()
    }

    /// The flow-control credit that the entries of `origin` use.
    pub fn host_fifo_share(&self, origin: &ServerName) -> u64 {
        self.meta.shares.get(origin).map_or(0, |share| share.cost)
    }

    /// What each origin has in the FIFO, with a time before which none of that arrived. The time is
    /// exact if the origin's oldest entry is at the front or is the first that it queued, and may
    /// otherwise be too early.
    pub fn host_fifo_by_origin(&self) -> Result<Vec<(ServerName, Tally, SteadyTime)>> {
        let front = self.host_fifo().next().map(|number| self.host_entry(number)).transpose()?;
        let front = front.map(|entry| entry.arrived).unwrap_or_default();
        Ok(self
            .meta
            .shares
            .iter()
            .map(|(origin, share)| (origin.clone(), share.tally, share.since.max(front)))
            .collect())
    }
}

impl HostTables<'_> {
    /// Adds a batch at the back, gives it Lamport stamps, and moves its lane's mark in the same
    /// transaction. The other arguments become the [`HostEntry`] fields of the same names.
    pub fn enqueue_at_host(
        &mut self,
        batch: &Batch,
        time: Timestamp,
        arrived: SteadyTime,
        refused: Vec<(u64, Rejection)>,
        stream_quota: u64,
    ) -> Result<()> {
        let header = batch.header();
        let last = batch.last();
        let deltas = batch.runs().iter().flat_map(Run::deltas).count() as u64;
        self.observe_lamport(header.lamport);
        let came_in_recovery = self.recovering().is_some();
        let lamport = if came_in_recovery {
            self.store.recovery().reserve_stamps(batch.delta_count())
        } else {
            self.store.take_stamps(batch.delta_count())
        };
        let payload = self.put_payload(PayloadOwner::History, batch.bytes())?;
        let entry = HostEntry {
            origin: header.origin.clone(),
            last,
            deltas,
            time,
            arrived,
            lamport,
            came_in_recovery,
            refused,
            stream_quota,
            payload,
        };
        self.receipts().set_lane(
            last.lane,
            &Lane {
                origin: header.origin.clone(),
                host: header.host.clone(),
                admitted: last.number,
            },
        );
        if batch.first().number == 1 {
            self.receipts().begin_lane(last.lane);
        }
        self.push_host_entry(&entry);
        Ok(())
    }

    /// Adds a finished entry at the back. No stamp is given and no mark moves.
    pub fn push_host_entry(&mut self, entry: &HostEntry) {
        let number = self.store.meta.host_fifo.end;
        self.store.put_bytes(entry_key(number).into_bytes(), encode(&(entry, entry.arrived)));
        let meta = &mut self.store.meta;
        let empty = FifoShare { since: entry.arrived, ..FifoShare::default() };
        let share = meta.shares.entry(entry.origin.clone()).or_insert(empty);
        share.cost += entry.cost();
        share.tally += entry.tally();
        meta.host_fifo.end += 1;
    }

    /// Removes `entry`, which must be at the front. Its payload now belongs to the caller.
    pub fn dequeue_at_host(&mut self, entry: &HostEntry) {
        assert!(!self.host_fifo().is_empty(), "the FIFO has an entry to remove");
        self.delete(entry_key(self.store.meta.host_fifo.start));
        let meta = &mut self.store.meta;
        if let Some(share) = meta.shares.get_mut(&entry.origin)
            && share.cost > entry.cost()
        {
            share.cost -= entry.cost();
            share.tally -= entry.tally();
        } else {
            meta.shares.remove(&entry.origin);
        }
        meta.host_fifo.start += 1;
    }
}
