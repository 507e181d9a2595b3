//! The relay store: the *items* that this server carries between other servers, until their
//! destinations have them.
//!
//! An item is either an *envelope*, a signed message between two servers with deltas (writes),
//! their outcomes or recovered data, or a piece of one stream's committed history. There is one
//! queue for each *subject*: one route of envelopes, or one stream. Each item covers a range of
//! *places* (points) in its subject. Every item has a copy at its source, so any may be dropped.
//!
//! The caller verifies each item, and keeps each [`RelayQueue`] in memory. The methods here update
//! the queue along with its items, and the caller must save it in the same transaction.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Era, Place, RangeSet, StreamName, Subject};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::base::tally::Tally;
use crate::engine::clock::SteadyTime;
use crate::engine::handle::MeshTables;
use crate::engine::payload::{Extent, PayloadOwner};
use crate::engine::rows::Rows;

/// The bytes that each item is charged against the quota besides its own, so that the quota bounds
/// the number of rows too.
const ROW_COST: u64 = 256;

/// The row that describes the stored items of one subject.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayQueue {
    /// The number that prefixes the keys of the queue's items.
    id: u64,
    pub subject: Subject,
    /// The stream's name, if the subject is a history.
    pub stream: Option<StreamName>,
    /// The fingerprint of the key under which the items were verified.
    pub signer: u128,
    /// The era of the stream's host when the items were accepted. A server's era changes when it
    /// loses data.
    pub era: Era,
    /// The ranges of the subject that the items cover.
    pub ranges: RangeSet,
    /// The items' deltas, and the bytes that they are charged against the quota.
    pub tally: Tally,
    /// The part of the charged bytes that is for items which arrived ahead of a gap.
    pub waiting_bytes: u64,
    /// No item ends at or before this place, so a scan need not pass the tombstones there.
    swept: Place,
    /// For envelopes, the place through which they are known not to be needed.
    pub floor: Place,
    /// For history, the two places between which the latest item that skips some history lets a
    /// copy jump.
    pub skip: Option<Range<Place>>,
    /// For history, the place through which this server's own copy cannot be passed on.
    pub unservable_through: Place,
    /// When the queue's first remaining item arrived.
    pub oldest: SteadyTime,
    /// When the latest item arrived.
    pub newest: SteadyTime,
    /// Whether the queue has been discarded, and only waits to be emptied.
    pub is_discarded: bool,
}

/// The row for one item, which covers what lies after `from` and through `to`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayItem {
    pub from: Place,
    pub to: Place,
    pub deltas: u64,
    /// Whether the item arrived ahead of a gap, and so counts in the queue's `waiting_bytes`.
    is_waiting: bool,
    /// When the item arrived.
    time: SteadyTime,
    pub payload: Extent,
}

/// An item to be added to a queue. It covers what lies after `from` and through `to`.
pub struct NewRelayItem<'a> {
    pub from: Place,
    pub to: Place,
    /// The number of deltas in the item.
    pub deltas: u64,
    /// The encoded item.
    pub bytes: &'a Bytes,
    /// Whether the item arrived ahead of a gap.
    pub is_waiting: bool,
    /// When the item arrived.
    pub time: SteadyTime,
}

impl RelayQueue {
    /// This queue, marked as discarded.
    pub fn discarded(self) -> Self {
        Self { is_discarded: true, ..self }
    }

    /// The place after which to look for the next item for a copy that stands at `place`. That is
    /// later than `place` if an item lets the copy jump.
    pub fn serves_from(&self, place: Place) -> Place {
        self.skip.as_ref().filter(|skip| skip.contains(&place)).map_or(place, |skip| skip.end)
    }
}

impl RelayItem {
    /// The bytes that an item of this size is charged against the quota.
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

/// The prefix of a queue's items, each keyed by the place at which it ends.
fn items(relay_queue: &RelayQueue) -> Key<RelayItem> {
    Key::new(Table::RelayItems).number(relay_queue.id)
}

impl Rows {
    pub fn relay_queues(&self) -> Result<Vec<RelayQueue>> {
        self.scan(relay_store().all(), usize::MAX)
    }

    /// The first `limit` items that end after `place`.
    pub fn relay_items_after(
        &self,
        relay_queue: &RelayQueue,
        place: Place,
        limit: usize,
    ) -> Result<Vec<RelayItem>> {
        self.scan(
            items(relay_queue).place(place.max(relay_queue.swept)).successor()
                ..items(relay_queue).end(),
            limit,
        )
    }

    /// The item that ends exactly at `to`, if there is one.
    pub fn relay_item_ending(
        &self,
        relay_queue: &RelayQueue,
        to: Place,
    ) -> Result<Option<RelayItem>> {
        self.get(items(relay_queue).place(to))
    }
}

impl MeshTables<'_> {
    /// Makes an empty queue with a new id. Nothing is stored until the queue is saved.
    pub fn new_relay_queue(
        &mut self,
        subject: Subject,
        stream: Option<StreamName>,
        signer: u128,
        era: Era,
    ) -> RelayQueue {
        self.store.meta.last_relay_queue += 1;
        RelayQueue {
            id: self.store.meta.last_relay_queue,
            subject,
            stream,
            signer,
            era,
            ranges: RangeSet::default(),
            tally: Tally::default(),
            waiting_bytes: 0,
            swept: Place::default(),
            floor: Place::default(),
            skip: None,
            unservable_through: Place::default(),
            oldest: SteadyTime::default(),
            newest: SteadyTime::default(),
            is_discarded: false,
        }
    }

    /// Stores a queue's row. Call this in every transaction that changes the queue or its items.
    pub fn save_relay_queue(&mut self, relay_queue: &RelayQueue) {
        self.put(relay_store().number(relay_queue.id), relay_queue);
    }

    /// Deletes the row of a queue, which must have no items.
    pub fn remove_relay_queue(&mut self, relay_queue: &RelayQueue) {
        self.delete(relay_store().number(relay_queue.id));
    }

    /// Adds an item, in place of any that has the same end.
    pub fn add_relay_item(
        &mut self,
        relay_queue: &mut RelayQueue,
        new: NewRelayItem,
    ) -> Result<()> {
        let NewRelayItem { from, to, deltas, bytes, is_waiting, time } = new;
        if let Some(old) = self.relay_item_ending(relay_queue, to)? {
            self.remove_relay_item(relay_queue, &old)?;
        }
        let payload = self.put_payload(PayloadOwner::Relay, bytes)?;
        let item = RelayItem { from, to, deltas, is_waiting, time, payload };
        if relay_queue.tally.bytes == 0 {
            relay_queue.oldest = time;
        }
        relay_queue.newest = time;
        relay_queue.swept = relay_queue.swept.min(from);
        relay_queue.tally += item.tally();
        if is_waiting {
            relay_queue.waiting_bytes += item.tally().bytes;
        }
        relay_queue.ranges.add(from, to);
        self.put(items(relay_queue).place(to), &item);
        Ok(())
    }

    /// Deletes an item and has its payload wiped, since a relay may never hear that the records
    /// are deleted. The caller updates the queue's `ranges`.
    pub fn remove_relay_item(
        &mut self,
        relay_queue: &mut RelayQueue,
        item: &RelayItem,
    ) -> Result<()> {
        relay_queue.tally -= item.tally();
        if item.is_waiting {
            relay_queue.waiting_bytes -= item.tally().bytes;
        }
        self.delete(items(relay_queue).place(item.to));
        self.request_erasure();
        self.release_payload(&item.payload)
    }

    /// Removes up to `limit` of the items that end at or before `through`. Returns whether none of
    /// those is left.
    pub fn sweep_relay_queue(
        &mut self,
        relay_queue: &mut RelayQueue,
        through: Place,
        limit: usize,
    ) -> Result<bool> {
        // The pages start small and grow, since usually only a few items have to go.
        let mut page = 8;
        let mut left = limit;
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
            page *= 4;
            left -= items.len();
        }
        Ok(false)
    }
}
