//! The relay store: a shelf of items for each subject. Every item here has a copy at its source, so any may be dropped.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{Era, Place, StreamName, Stretches, Subject};

use crate::table::{Key, Table};
use crate::{Extent, Owner, Result, Rows, SteadyTime, Store, Tally};

/// What an item takes of the quota besides its bytes, which bounds the rows too.
const ROW_COST: u64 = 256;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shelf {
    id: u64,
    pub subject: Subject,
    /// For history.
    pub stream: Option<StreamName>,
    /// The fingerprint of the key, and the era, under which its items were checked.
    pub signer: u128,
    pub era: Era,
    pub stretches: Stretches,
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
pub struct Shelved {
    pub from: Place,
    pub to: Place,
    pub deltas: u64,
    is_waiting: bool,
    time: SteadyTime,
    pub payload: Extent,
}

impl Shelf {
    pub fn condemned(self) -> Self {
        Self { is_condemned: true, ..self }
    }

    /// The place after which the item lies that a copy at `place` is next given.
    pub fn serves_from(&self, place: Place) -> Place {
        self.leap.filter(|(from, before)| (*from..*before).contains(&place)).map_or(place, |(_, before)| before)
    }
}

impl Shelved {
    pub fn cost_of(bytes: u64) -> u64 {
        bytes + ROW_COST
    }

    fn tally(&self) -> Tally {
        Tally { deltas: self.deltas, bytes: Self::cost_of(self.payload.length()) }
    }
}

fn shelves() -> Key<Shelf> {
    Key::new(Table::Shelves)
}

/// Keyed by the end of each.
fn items(shelf: &Shelf) -> Key<Shelved> {
    Key::new(Table::Shelved).number(shelf.id)
}

impl Rows {
    pub fn shelves(&self) -> Result<Vec<Shelf>> {
        self.scan(shelves().all(), usize::MAX)
    }

    /// The first `limit` items that end after `place`.
    pub fn shelved_after(&self, shelf: &Shelf, place: Place, limit: usize) -> Result<Vec<Shelved>> {
        self.scan(items(shelf).place(place.max(shelf.swept)).successor()..items(shelf).end(), limit)
    }

    pub fn shelved_ending(&self, shelf: &Shelf, to: Place) -> Result<Option<Shelved>> {
        self.get(items(shelf).place(to))
    }
}

impl Store {
    /// One that is not stored yet.
    pub fn new_shelf(&mut self, subject: Subject, stream: Option<StreamName>, signer: u128, era: Era) -> Shelf {
        self.meta.last_shelf += 1;
        let (stretches, tally, waiting_bytes, swept, floor, leap, spoiled, oldest, newest, is_condemned) =
            Default::default();
        let id = self.meta.last_shelf;
        Shelf {
            id,
            subject,
            stream,
            signer,
            era,
            stretches,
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
    pub fn save_shelf(&mut self, shelf: &Shelf) {
        self.put(shelves().number(shelf.id), shelf);
    }

    /// It must be empty.
    pub fn remove_shelf(&mut self, shelf: &Shelf) {
        self.delete(shelves().number(shelf.id));
    }

    /// Adds an item, in the place of any that has the same end. `among` is the size of all that came with it.
    pub fn shelve(
        &mut self,
        shelf: &mut Shelf,
        (from, to, deltas): (Place, Place, u64),
        (bytes, among): (&Bytes, usize),
        is_waiting: bool,
        time: SteadyTime,
    ) -> Result<()> {
        self.shelved_ending(shelf, to)?.map(|old| self.unshelve(shelf, &old)).transpose()?;
        let payload = self.put_payload_among(Owner::Relay, bytes, among)?;
        let item = Shelved { from, to, deltas, is_waiting, time, payload };
        shelf.oldest = if shelf.tally.bytes == 0 { time } else { shelf.oldest };
        (shelf.newest, shelf.swept, shelf.tally) = (time, shelf.swept.min(from), shelf.tally + item.tally());
        shelf.waiting_bytes += if is_waiting { item.tally().bytes } else { 0 };
        shelf.stretches.add(from, to);
        self.put(items(shelf).place(to), &item);
        Ok(())
    }

    /// It leaves the shelf's stretches to the caller.
    pub fn unshelve(&mut self, shelf: &mut Shelf, item: &Shelved) -> Result<()> {
        shelf.tally -= item.tally();
        shelf.waiting_bytes -= if item.is_waiting { item.tally().bytes } else { 0 };
        self.delete(items(shelf).place(item.to));
        self.release_payload(&item.payload)
    }

    /// Removes up to `limit` of the items that end at or before `through`, and tells whether that was all of them.
    pub fn sweep_shelf(&mut self, shelf: &mut Shelf, through: Place, limit: usize) -> Result<bool> {
        // In small pages, since mostly only a few have to go.
        let (mut page, mut left) = (8, limit);
        while left > 0 {
            let items = self.shelved_after(shelf, Place::default(), page.min(left))?;
            for item in &items {
                if item.to > through {
                    shelf.oldest = item.time;
                    return Ok(true);
                }
                self.unshelve(shelf, item)?;
                shelf.swept = item.to;
            }
            if items.is_empty() || shelf.tally.bytes == 0 {
                return Ok(true);
            }
            (page, left) = (page * 4, left - items.len());
        }
        Ok(false)
    }
}
