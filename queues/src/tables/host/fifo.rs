//! The host's inbound FIFO: all input for the streams hosted here, in the order that it will apply.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Batch, DeltaId, LaneId, Message, Rejection, Run, ServerName, Timestamp, encode};

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::HostTables;
use crate::engine::meta::Share;
use crate::engine::payload::{Extent, Owner};
use crate::engine::rows::{Rows, decode_row};
use crate::engine::store::Store;

/// One batch in the FIFO, with all that was decided about it on entry. Replay decides nothing anew.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostEntry {
    pub origin: ServerName,
    pub last: DeltaId,
    /// Those that were not dropped.
    pub deltas: u64,
    /// The wall clock on entry, which its records show.
    pub time: Timestamp,
    /// The same moment, for its age. In a row it follows all other fields, and a row of format 1 lacks it.
    #[serde(skip)]
    pub arrived: SteadyTime,
    /// The stamp of the first delta. For one that came during a recovery, it counts from [`Store::stamp_base`].
    pub lamport: u64,
    pub came_in_recovery: bool,
    /// By rising lane number.
    pub refused: Vec<(u64, Rejection)>,
    /// How many streams its origin may have made here.
    pub stream_quota: u64,
    pub payload: Extent,
}

impl HostEntry {
    /// Decodes a row of the FIFO.
    pub(crate) fn from_row(key: &[u8], value: &[u8]) -> Result<Self> {
        let (entry, arrived) = decode_row::<(Self, SteadyTime)>(key, value)
            .or_else(|_| decode_row::<Self>(key, value).map(|entry| (entry.clone(), SteadyTime(entry.time.0))))?;
        Ok(Self { arrived, ..entry })
    }

    fn tally(&self) -> Tally {
        Tally { deltas: self.deltas, bytes: self.payload.length() }
    }

    fn cost(&self) -> u64 {
        Message::cost_of_item(self.payload.length() as usize)
    }
}

/// Whose a lane is, and how far it has come here. This mark finds a resend for ever.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lane {
    pub origin: ServerName,
    pub host: ServerName,
    /// At the host, the last number that entered the FIFO.
    pub admitted: u64,
}

fn entry_key(number: u64) -> Key<(HostEntry, SteadyTime)> {
    Key::new(Table::HostFifo).number(number)
}

fn lane_key(lane: LaneId) -> Key<Lane> {
    Key::new(Table::Lanes).number(lane.0)
}

impl Rows {
    pub fn host_entry(&self, number: u64) -> Result<HostEntry> {
        let key = entry_key(number).into_bytes();
        let missing = || StoreError::damaged(format_args!("entry {number} of the inbound FIFO"));
        HostEntry::from_row(&key, &self.get_bytes(&key)?.ok_or_else(missing)?)
    }

    pub fn read_batch(&self, payload: &Extent) -> Result<Batch> {
        self.decoded(payload, Batch::from_bytes)
    }

    pub fn lane(&self, lane: LaneId) -> Result<Option<Lane>> {
        self.get(lane_key(lane))
    }
}

impl Store {
    /// The numbers of the entries in the FIFO.
    pub fn host_fifo(&self) -> Range<u64> {
        self.meta.host_fifo.clone()
    }

    /// The cost, as credit counts it, of what `origin` has in the FIFO.
    pub fn host_fifo_share(&self, origin: &ServerName) -> u64 {
        self.meta.shares.get(origin).map_or(0, |share| share.cost)
    }

    /// What each origin has in the FIFO, and a time before which none of that entered. It is that of
    /// the origin's oldest entry, unless the FIFO is moving and another origin's is at the front.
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
    /// Adds a batch at the back, stamps it, and moves its lane's mark in the same transaction.
    pub fn enqueue_at_host(
        &mut self,
        batch: &Batch,
        time: Timestamp,
        arrived: SteadyTime,
        refused: Vec<(u64, Rejection)>,
        stream_quota: u64,
    ) -> Result<()> {
        let (header, last, deltas) =
            (batch.header(), batch.last(), batch.runs().iter().flat_map(Run::deltas).count() as u64);
        self.observe_lamport(header.lamport);
        let came_in_recovery = self.recovering().is_some();
        let lamport = if came_in_recovery {
            self.store.recovery().reserve_stamps(batch.delta_count())
        } else {
            self.store.take_stamps(batch.delta_count())
        };
        let payload = self.put_payload(Owner::History, batch.bytes())?;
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
        self.set_lane(
            last.lane,
            &Lane { origin: header.origin.clone(), host: header.host.clone(), admitted: last.number },
        );
        self.push_host_entry(&entry);
        Ok(())
    }

    /// Adds an entry at the back, as it is.
    pub fn push_host_entry(&mut self, entry: &HostEntry) {
        self.store.put_bytes(entry_key(self.store.meta.host_fifo.end).into_bytes(), encode(&(entry, entry.arrived)));
        let share = self
            .store
            .meta
            .shares
            .entry(entry.origin.clone())
            .or_insert(Share { since: entry.arrived, ..Share::default() });
        (share.cost, share.tally) = (share.cost + entry.cost(), share.tally + entry.tally());
        self.store.meta.host_fifo.end += 1;
    }

    /// Removes `entry`, which is the front one. Its payload now belongs to whoever applied it.
    pub fn dequeue_at_host(&mut self, entry: &HostEntry) {
        self.delete(entry_key(self.store.meta.host_fifo.start));
        match self.store.meta.shares.get_mut(&entry.origin).filter(|share| share.cost > entry.cost()) {
            Some(share) => (share.cost, share.tally) = (share.cost - entry.cost(), share.tally - entry.tally()),
            None => drop(self.store.meta.shares.remove(&entry.origin)),
        }
        self.store.meta.host_fifo.start += 1;
    }

    pub fn set_lane(&mut self, id: LaneId, lane: &Lane) {
        self.put(lane_key(id), lane);
    }
}
