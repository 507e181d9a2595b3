//! The relay store: a shelf of items for each subject. Every item here has a copy at its source, so any may be dropped.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Era, Place, RangeSet, StreamName, Subject};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::MeshTables;
use crate::engine::payload::{Extent, Owner};
use crate::engine::rows::Rows;

/// What an item takes of the quota besides its bytes, which bounds the rows too.
const ROW_COST: u64 = 256;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayQueue {
    id: u64,
    pub subject: Subject,
    /// For history.
    pub stream: Option<StreamName>,
    /// The fingerprint of the key, and the era, under which its items were checked.
    pub signer: u128,
    pub era: Era,
    pub ranges: RangeSet,
    /// Its bytes are what it takes of the quota, and `waiting_bytes` the part that came ahead of its turn.
    pub tally: Tally,
    pub waiting_bytes: u64,
    /// Nothing at or before this is left, so a scan need not wade through deletions.
    swept: Place,
    /// For parcels: how far they are known not to be needed.
    pub floor: Place,
    /// For history: the last item that passes over what lies between these two places.
    pub leap: Option<(Place, Place)>,
    /// For history: the server's own copy cannot be passed on through here.
    pub spoiled: Place,
    /// When its first item came, and its last.
    pub oldest: SteadyTime,
    pub newest: SteadyTime,
    /// It is given up, and only waits to be emptied.
    pub is_condemned: bool,
}

/// One item, which covers what lies after `from` and through `to`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayItem {
    pub from: Place,
    pub to: Place,
    pub deltas: u64,
    is_waiting: bool,
    time: SteadyTime,
    pub payload: Extent,
}

impl RelayQueue {
    pub fn condemned(self) -> Self {
        Self { is_condemned: true, ..self }
    }

    /// The place after which the item lies that a copy at `place` is next given.
    pub fn serves_from(&self, place: Place) -> Place {
        self.leap.filter(|(from, before)| (*from..*before).contains(&place)).map_or(place, |(_, before)| before)
    }
}

impl RelayItem {
    pub fn cost_of(bytes: u64) -> u64 {
        bytes + ROW_COST
    }

    fn tally(&self) -> Tally {
        Tally { deltas: self.deltas, bytes: Self::cost_of(self.payload.length()) }
    }
}

fn relay_store() -> Key<RelayQueue> {
    Key::new(Table::RelayQueues)
}

/// Keyed by the end of each.
fn items(relay_queue: &RelayQueue) -> Key<RelayItem> {
    Key::new(Table::RelayItems).number(relay_queue.id)
}

impl Rows {
    pub fn relay_queues(&self) -> Result<Vec<RelayQueue>> {
        self.scan(relay_store().all(), usize::MAX)
    }

    /// The first `limit` items that end after `place`.
    pub fn relay_items_after(&self, relay_queue: &RelayQueue, place: Place, limit: usize) -> Result<Vec<RelayItem>> {
        self.scan(items(relay_queue).place(place.max(relay_queue.swept)).successor()..items(relay_queue).end(), limit)
    }

    pub fn relay_item_ending(&self, relay_queue: &RelayQueue, to: Place) -> Result<Option<RelayItem>> {
        self.get(items(relay_queue).place(to))
    }
}

impl MeshTables<'_> {
    /// One that is not stored yet.
    pub fn new_relay_queue(
        &mut self,
        subject: Subject,
        stream: Option<StreamName>,
        signer: u128,
        era: Era,
    ) -> RelayQueue {
        self.store.meta.last_relay_queue += 1;
        let (ranges, tally, waiting_bytes, swept, floor, leap, spoiled, oldest, newest, is_condemned) =
            Default::default();
        let id = self.store.meta.last_relay_queue;
        RelayQueue {
            id,
            subject,
            stream,
            signer,
            era,
            ranges,
            tally,
            waiting_bytes,
            swept,
            floor,
            leap,
            spoiled,
            oldest,
            newest,
            is_condemned,
        }
    }

    /// To be called after any change, for the same transaction.
    pub fn save_relay_queue(&mut self, relay_queue: &RelayQueue) {
        self.put(relay_store().number(relay_queue.id), relay_queue);
    }

    /// It must be empty.
    pub fn remove_relay_queue(&mut self, relay_queue: &RelayQueue) {
        self.delete(relay_store().number(relay_queue.id));
    }

    /// Adds an item, in the place of any that has the same end. `among` is the size of all that came with it.
    pub fn add_relay_item(
        &mut self,
        relay_queue: &mut RelayQueue,
        (from, to, deltas): (Place, Place, u64),
        (bytes, among): (&Bytes, usize),
        is_waiting: bool,
        time: SteadyTime,
    ) -> Result<()> {
        self.relay_item_ending(relay_queue, to)?.map(|old| self.remove_relay_item(relay_queue, &old)).transpose()?;
        let payload = self.put_payload_among(Owner::Relay, bytes, among)?;
        let item = RelayItem { from, to, deltas, is_waiting, time, payload };
        relay_queue.oldest = if relay_queue.tally.bytes == 0 { time } else { relay_queue.oldest };
        (relay_queue.newest, relay_queue.swept, relay_queue.tally) =
            (time, relay_queue.swept.min(from), relay_queue.tally + item.tally());
        relay_queue.waiting_bytes += if is_waiting { item.tally().bytes } else { 0 };
        relay_queue.ranges.add(from, to);
        self.put(items(relay_queue).place(to), &item);
        Ok(())
    }

    /// It leaves the shelf's stretches to the caller.
    pub fn remove_relay_item(&mut self, relay_queue: &mut RelayQueue, item: &RelayItem) -> Result<()> {
        relay_queue.tally -= item.tally();
        relay_queue.waiting_bytes -= if item.is_waiting { item.tally().bytes } else { 0 };
        self.delete(items(relay_queue).place(item.to));
        self.release_payload(&item.payload)
    }

    /// Removes up to `limit` of the items that end at or before `through`, and tells whether that was all of them.
    pub fn sweep_relay_queue(&mut self, relay_queue: &mut RelayQueue, through: Place, limit: usize) -> Result<bool> {
        // In small pages, since mostly only a few have to go.
        let (mut page, mut left) = (8, limit);
        while left > 0 {
            let items = self.relay_items_after(relay_queue, Place::default(), page.min(left))?;
            for item in &items {
                if item.to > through {
                    relay_queue.oldest = item.time;
                    return Ok(true);
                }
                self.remove_relay_item(relay_queue, item)?;
                relay_queue.swept = item.to;
            }
            if items.is_empty() || relay_queue.tally.bytes == 0 {
                return Ok(true);
            }
            (page, left) = (page * 4, left - items.len());
        }
        Ok(false)
    }
}
