//! The relay store, and its quota.
//!
//! Parcels push out history, which still keeps an eighth. Within each kind the largest shelf gives way to a smaller one,
//! so that a destination that is gone cannot keep the others out. Whatever is evicted is sent again by its source.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{Result, Shelf, Shelved};
use tidepost_wire::{Era, Place, StreamName, Subject, limits};

use super::check::Checked;
use super::copies::STREAMS;
use crate::protocol::context::Context;

/// For all that has come ahead of a gap, or that is for this server and cannot be taken yet.
const WAITING_BYTES: u64 = 64 << 20;
/// History that has waited this long gives way even to a larger item of a stream that has none here.
const STUCK: Duration = Duration::from_secs(60);
/// Items that are removed from one shelf at a time.
pub(super) const SWEEP: usize = 1024;

/// Why an item is shelved.
#[derive(Clone, Copy)]
pub(super) enum Turn {
    /// A destination that is at `place` can be given it. None can yet be given what lies beyond `useful`.
    Next {
        place: Place,
        useful: Place,
    },
    Waiting,
}

#[derive(Default)]
pub(super) struct Shelves {
    all: BTreeMap<Subject, Shelf>,
    condemned: Vec<Shelf>,
    /// What parcels take, and history.
    used: [u64; 2],
    waiting: u64,
    /// It rises when there is more room than when an item was last declined.
    pub(super) freed: u64,
    has_declined: bool,
    /// The subjects that have lost items to make room.
    pub(super) evicted: BTreeSet<Subject>,
}

pub(super) fn kind(subject: &Subject) -> usize {
    usize::from(matches!(subject, Subject::History(..)))
}

fn limit(cx: &Context, kind: usize) -> u64 {
    let all = cx.settings.relay_bytes;
    [all - all / 8, all][kind]
}

/// A route keeps its only parcel. Those that would push it out, each time that it is sent, may be waiting for it, as
/// deltas do for a recovery's answer.
fn largest_to_give_way<'a>(cx: &Context, shelves: impl Iterator<Item = &'a Shelf>) -> Result<Option<&'a Shelf>> {
    let mut largest: Option<&Shelf> = None;
    for shelf in shelves {
        if largest.is_none_or(|largest| largest.tally.bytes <= shelf.tally.bytes) && !has_one_parcel(cx, shelf)? {
            largest = Some(shelf);
        }
    }
    Ok(largest)
}

fn has_one_parcel(cx: &Context, shelf: &Shelf) -> Result<bool> {
    let (Subject::Parcels(_), Some((_, end))) = (&shelf.subject, shelf.stretches.iter().next_back()) else {
        return Ok(false);
    };
    let last = cx.store.shelved_ending(shelf, end)?;
    Ok(last.is_some_and(|last| Shelved::cost_of(last.payload.length()) == shelf.tally.bytes))
}

impl Shelves {
    pub(super) fn load(cx: &Context) -> Result<Self> {
        let mut shelves = Self::default();
        for shelf in cx.store.shelves()? {
            if shelf.is_condemned { shelves.condemned.push(shelf) } else { shelves.put_back(shelf) }
        }
        Ok(shelves)
    }

    fn put_back(&mut self, shelf: Shelf) {
        self.used[kind(&shelf.subject)] += shelf.tally.bytes;
        self.waiting += shelf.waiting_bytes;
        self.all.insert(shelf.subject.clone(), shelf);
    }

    fn take_out(&mut self, subject: &Subject) -> Option<Shelf> {
        let shelf = self.all.remove(subject)?;
        self.used[kind(subject)] -= shelf.tally.bytes;
        self.waiting -= shelf.waiting_bytes;
        Some(shelf)
    }

    pub(super) fn get(&self, subject: &Subject) -> Option<&Shelf> {
        self.all.get(subject)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Shelf> {
        self.all.values()
    }

    pub(super) fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.all.keys()
    }

    /// Changes a shelf, if there is one, in the open transaction.
    pub(super) fn change<T>(
        &mut self,
        cx: &mut Context,
        subject: &Subject,
        change: impl FnOnce(&mut Context, &mut Shelf) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(mut shelf) = self.take_out(subject) else { return Ok(None) };
        let (before, result) = (shelf.tally.bytes, change(cx, &mut shelf)?);
        if shelf.tally.bytes < before && mem::take(&mut self.has_declined) {
            self.freed += 1;
        }
        if shelf.tally.bytes == 0 && shelf.spoiled == Place::default() {
            cx.store.remove_shelf(&shelf);
        } else {
            cx.store.save_shelf(&shelf);
            self.put_back(shelf);
        }
        Ok(Some(result))
    }

    /// Makes one if there is none. It is stored by the next change.
    pub(super) fn open(&mut self, cx: &mut Context, subject: &Subject, stream: Option<&StreamName>, era: Era) {
        if !self.all.contains_key(subject) {
            let signer = cx.present_key(subject.signer()).map_or(0, |key| key.fingerprint());
            self.put_back(cx.store.new_shelf(subject.clone(), stream.cloned(), signer, era));
        }
    }

    /// Gives up all of a shelf at once. It is emptied afterwards.
    pub(super) fn condemn(&mut self, cx: &mut Context, subject: &Subject) {
        if let Some(shelf) = self.take_out(subject).map(|shelf| shelf.condemned()) {
            cx.store.save_shelf(&shelf);
            self.condemned.push(shelf);
            self.freed += u64::from(mem::take(&mut self.has_declined));
            self.evicted.insert(subject.clone());
        }
    }

    /// Gives up all that is not under its signer's present key.
    pub(super) fn purge(&mut self, cx: &mut Context) {
        let is_stale =
            |shelf: &&Shelf| cx.present_key(shelf.subject.signer()).is_none_or(|key| key.fingerprint() != shelf.signer);
        let stale: Vec<_> = self
            .iter()
            .filter(is_stale)
            .map(|shelf| (shelf.subject.clone(), shelf.signer, shelf.tally.deltas))
            .collect();
        for (subject, fingerprint, deltas) in stale {
            let signer = subject.signer();
            let has_rotated = cx
                .keys
                .of(signer)
                .iter()
                .any(|key| key.fingerprint() == fingerprint && cx.keys.is_superseded(signer, key));
            if !has_rotated && deltas > 0 {
                let detail =
                    format!("{deltas} deltas in the relay store from {signer}, whose key is no longer a peer's");
                cx.refuse(Some(signer), "removed_key", detail);
            }
            self.condemn(cx, &subject);
        }
    }

    pub(super) fn has_condemned(&self) -> bool {
        !self.condemned.is_empty()
    }

    pub(super) fn empty_condemned(&mut self, cx: &mut Context) -> Result<()> {
        if let Some(mut shelf) = self.condemned.pop() {
            if cx.store.sweep_shelf(&mut shelf, Place::END, SWEEP)? {
                cx.store.remove_shelf(&shelf);
            } else {
                cx.store.save_shelf(&shelf);
                self.condemned.push(shelf);
            }
        }
        Ok(())
    }

    /// What may come, of parcels and of history, before something has to give way to its own kind.
    pub(super) fn room(&self, cx: &Context) -> [u64; 2] {
        [limit(cx, 0).saturating_sub(self.used[0]), limit(cx, 1).saturating_sub(self.used[0] + self.used[1])]
    }

    /// Tells whether there was room. `among` is the size of all that came with it.
    pub(super) fn put(
        &mut self,
        cx: &mut Context,
        item: &Checked,
        (bytes, among): (&Bytes, usize),
        turn: Turn,
    ) -> Result<bool> {
        let (subject, cost) = (&item.subject, Shelved::cost_of(bytes.len() as u64));
        let has_room = match turn {
            _ if self.all.len() >= STREAMS && self.get(subject).is_none() => false,
            Turn::Next { place, useful } => self.make_room(cx, item, cost, (place, useful))?,
            Turn::Waiting => {
                let stretches = self.get(subject).map_or(0, |shelf| shelf.stretches.iter().len());
                stretches < limits::STRETCHES / 2
                    && self.waiting + cost <= WAITING_BYTES
                    && cost <= self.room(cx)[0].min(self.room(cx)[1])
            }
        };
        self.has_declined |= !has_room;
        if has_room {
            self.open(cx, subject, item.stream(), item.era);
            self.change(cx, subject, |cx, shelf| {
                shelf.floor = shelf.floor.max(item.floor());
                shelf.leap = item.leap().or(shelf.leap);
                let (span, is_waiting) = ((item.from, item.to, item.deltas), matches!(turn, Turn::Waiting));
                cx.store.shelve(shelf, span, (bytes, among), is_waiting, cx.steady())
            })?;
        }
        Ok(has_room)
    }

    fn make_room(
        &mut self,
        cx: &mut Context,
        item: &Checked,
        cost: u64,
        (place, useful): (Place, Place),
    ) -> Result<bool> {
        let (subject, own_kind) = (&item.subject, kind(&item.subject));
        loop {
            let (room, own) = (self.room(cx), self.get(subject).map_or(0, |shelf| shelf.tally.bytes));
            if cost <= room[own_kind] && cost <= room[1] {
                return Ok(true);
            }
            let of_kind = if cost <= room[own_kind] { 1 } else { own_kind };
            let others = self.iter().filter(|shelf| kind(&shelf.subject) == of_kind && shelf.subject != *subject);
            let least = if of_kind == own_kind { own + cost } else { 0 };
            let is_stuck = |shelf: &Shelf| shelf.tally.bytes > 0 && cx.steady().since(shelf.oldest) >= STUCK;
            let larger =
                others.filter(|shelf| shelf.tally.bytes > least || (own_kind == 1 && own == 0 && is_stuck(shelf)));
            let largest = largest_to_give_way(cx, larger)?;
            // What lies beyond the gap that this item is for.
            let is_in_the_way = self.get(subject).is_some_and(|shelf| {
                shelf
                    .stretches
                    .iter()
                    .next_back()
                    .is_some_and(|(from, _)| from > item.from && (from > useful || is_stuck(shelf)))
            });
            let has_evicted = match largest.map(|shelf| shelf.subject.clone()) {
                _ if is_in_the_way => self.evict(cx, subject, Place::END)?,
                Some(largest) => self.evict(cx, &largest, Place::END)?,
                // What only a destination further behind still needs.
                None => own_kind == 1 && self.evict(cx, subject, place)?,
            };
            if !has_evicted {
                // However small the quota, one item at a time gets through.
                return Ok(if own_kind == 0 { own == 0 } else { self.used[1] == 0 });
            }
        }
    }

    /// Removes the last item that ends at or before `through`, and tells whether there was one.
    fn evict(&mut self, cx: &mut Context, subject: &Subject, through: Place) -> Result<bool> {
        let Some(shelf) = self.get(subject) else { return Ok(false) };
        let last = shelf.stretches.iter().rfind(|(from, _)| *from < through).map(|(_, to)| to.min(through));
        match last.map(|to| cx.store.shelved_ending(shelf, to)).transpose()?.flatten() {
            Some(item) => self.remove(cx, subject, &item)?,
            None if through == Place::END => self.condemn(cx, subject),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Removes one item, which can then be sent here again.
    pub(super) fn remove(&mut self, cx: &mut Context, subject: &Subject, item: &Shelved) -> Result<()> {
        self.evicted.insert(subject.clone());
        let remove = |cx: &mut Context, shelf: &mut Shelf| {
            shelf.stretches.remove(item.from, item.to);
            shelf.leap.take_if(|(_, before)| (item.from..item.to).contains(before));
            cx.store.unshelve(shelf, item)
        };
        // It is no news to whoever was declined, since the room is for another.
        let has_declined = mem::take(&mut self.has_declined);
        self.change(cx, subject, remove)?;
        self.has_declined = has_declined;
        Ok(())
    }
}
