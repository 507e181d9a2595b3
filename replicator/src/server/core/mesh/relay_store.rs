//! The relay store, and its quota.
//!
//! Parcels push out history, which still keeps an eighth. Within each kind the largest shelf gives way to a smaller one,
//! so that a destination that is gone cannot keep the others out. Whatever is evicted is sent again by its source.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{MeshTables, RelayItem, RelayQueue, Result, Store};
use tidepost_wire::{Era, Place, StreamName, Subject, limits};

use super::check::Checked;
use super::copies::STREAMS;
use crate::server::core::base::{Effects, Env};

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
pub(super) struct RelayStore {
    all: BTreeMap<Subject, RelayQueue>,
    condemned: Vec<RelayQueue>,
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

fn limit(env: &Env, kind: usize) -> u64 {
    let all = env.settings.relay_bytes;
    [all - all / 8, all][kind]
}

/// A route keeps its only parcel. Those that would push it out, each time that it is sent, may be waiting for it, as
/// deltas do for a recovery's answer.
fn largest_to_give_way<'a>(
    store: &Store,
    relay_store: impl Iterator<Item = &'a RelayQueue>,
) -> Result<Option<&'a RelayQueue>> {
    let mut largest: Option<&RelayQueue> = None;
    for relay_queue in relay_store {
        if largest.is_none_or(|largest| largest.tally.bytes <= relay_queue.tally.bytes)
            && !has_one_envelope(store, relay_queue)?
        {
            largest = Some(relay_queue);
        }
    }
    Ok(largest)
}

fn has_one_envelope(store: &Store, relay_queue: &RelayQueue) -> Result<bool> {
    let (Subject::Envelopes(_), Some((_, end))) = (&relay_queue.subject, relay_queue.ranges.iter().next_back()) else {
        return Ok(false);
    };
    let last = store.relay_item_ending(relay_queue, end)?;
    Ok(last.is_some_and(|last| RelayItem::cost_of(last.payload.length()) == relay_queue.tally.bytes))
}

impl RelayStore {
    pub(super) fn load(store: &Store) -> Result<Self> {
        let mut relay_store = Self::default();
        for relay_queue in store.relay_queues()? {
            if relay_queue.is_condemned {
                relay_store.condemned.push(relay_queue)
            } else {
                relay_store.put_back(relay_queue)
            }
        }
        Ok(relay_store)
    }

    fn put_back(&mut self, relay_queue: RelayQueue) {
        self.used[kind(&relay_queue.subject)] += relay_queue.tally.bytes;
        self.waiting += relay_queue.waiting_bytes;
        self.all.insert(relay_queue.subject.clone(), relay_queue);
    }

    fn take_out(&mut self, subject: &Subject) -> Option<RelayQueue> {
        let relay_queue = self.all.remove(subject)?;
        self.used[kind(subject)] -= relay_queue.tally.bytes;
        self.waiting -= relay_queue.waiting_bytes;
        Some(relay_queue)
    }

    pub(super) fn get(&self, subject: &Subject) -> Option<&RelayQueue> {
        self.all.get(subject)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &RelayQueue> {
        self.all.values()
    }

    pub(super) fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.all.keys()
    }

    /// Changes a shelf, if there is one, in the open transaction.
    pub(super) fn change<T>(
        &mut self,
        tables: &mut MeshTables,
        subject: &Subject,
        change: impl FnOnce(&mut MeshTables, &mut RelayQueue) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(mut relay_queue) = self.take_out(subject) else { return Ok(None) };
        let (before, result) = (relay_queue.tally.bytes, change(tables, &mut relay_queue)?);
        if relay_queue.tally.bytes < before && mem::take(&mut self.has_declined) {
            self.freed += 1;
        }
        if relay_queue.tally.bytes == 0 && relay_queue.spoiled == Place::default() {
            tables.remove_relay_queue(&relay_queue);
        } else {
            tables.save_relay_queue(&relay_queue);
            self.put_back(relay_queue);
        }
        Ok(Some(result))
    }

    /// Makes one if there is none. It is stored by the next change.
    pub(super) fn open(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        subject: &Subject,
        stream: Option<&StreamName>,
        era: Era,
    ) {
        if !self.all.contains_key(subject) {
            let signer = env.present_key(subject.signer()).map_or(0, |key| key.fingerprint());
            self.put_back(tables.new_relay_queue(subject.clone(), stream.cloned(), signer, era));
        }
    }

    /// Gives up all of a shelf at once. It is emptied afterwards.
    pub(super) fn condemn(&mut self, tables: &mut MeshTables, subject: &Subject) {
        if let Some(relay_queue) = self.take_out(subject).map(|relay_queue| relay_queue.condemned()) {
            tables.save_relay_queue(&relay_queue);
            self.condemned.push(relay_queue);
            self.freed += u64::from(mem::take(&mut self.has_declined));
            self.evicted.insert(subject.clone());
        }
    }

    /// Gives up all that is not under its signer's present key.
    pub(super) fn purge(&mut self, tables: &mut MeshTables, env: &Env, out: &mut Effects) {
        let is_stale = |relay_queue: &&RelayQueue| {
            env.present_key(relay_queue.subject.signer()).is_none_or(|key| key.fingerprint() != relay_queue.signer)
        };
        let stale: Vec<_> = self
            .iter()
            .filter(is_stale)
            .map(|relay_queue| (relay_queue.subject.clone(), relay_queue.signer, relay_queue.tally.deltas))
            .collect();
        for (subject, fingerprint, deltas) in stale {
            let signer = subject.signer();
            let has_rotated = env
                .keys
                .of(signer)
                .iter()
                .any(|key| key.fingerprint() == fingerprint && env.keys.is_superseded(signer, key));
            if !has_rotated && deltas > 0 {
                let detail =
                    format!("{deltas} deltas in the relay store from {signer}, whose key is no longer a peer's");
                out.report_refusal(Some(signer), "removed_key", detail);
            }
            self.condemn(tables, &subject);
        }
    }

    pub(super) fn has_condemned(&self) -> bool {
        !self.condemned.is_empty()
    }

    pub(super) fn empty_condemned(&mut self, tables: &mut MeshTables) -> Result<()> {
        if let Some(mut relay_queue) = self.condemned.pop() {
            if tables.sweep_relay_queue(&mut relay_queue, Place::END, SWEEP)? {
                tables.remove_relay_queue(&relay_queue);
            } else {
                tables.save_relay_queue(&relay_queue);
                self.condemned.push(relay_queue);
            }
        }
        Ok(())
    }

    /// What may come, of parcels and of history, before something has to give way to its own kind.
    pub(super) fn room(&self, env: &Env) -> [u64; 2] {
        [limit(env, 0).saturating_sub(self.used[0]), limit(env, 1).saturating_sub(self.used[0] + self.used[1])]
    }

    /// Tells whether there was room. `among` is the size of all that came with it.
    pub(super) fn put(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        item: &Checked,
        (bytes, among): (&Bytes, usize),
        turn: Turn,
    ) -> Result<bool> {
        let (subject, cost) = (&item.subject, RelayItem::cost_of(bytes.len() as u64));
        let has_room = match turn {
            _ if self.all.len() >= STREAMS && self.get(subject).is_none() => false,
            Turn::Next { place, useful } => self.make_room(tables, env, item, cost, (place, useful))?,
            Turn::Waiting => {
                let ranges = self.get(subject).map_or(0, |relay_queue| relay_queue.ranges.iter().len());
                ranges < limits::RANGES / 2
                    && self.waiting + cost <= WAITING_BYTES
                    && cost <= self.room(env)[0].min(self.room(env)[1])
            }
        };
        self.has_declined |= !has_room;
        if has_room {
            self.open(tables, env, subject, item.stream(), item.era);
            self.change(tables, subject, |tables, relay_queue| {
                relay_queue.floor = relay_queue.floor.max(item.floor());
                relay_queue.leap = item.leap().or(relay_queue.leap);
                let (span, is_waiting) = ((item.from, item.to, item.deltas), matches!(turn, Turn::Waiting));
                tables.add_relay_item(relay_queue, span, (bytes, among), is_waiting, env.steady())
            })?;
        }
        Ok(has_room)
    }

    fn make_room(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        item: &Checked,
        cost: u64,
        (place, useful): (Place, Place),
    ) -> Result<bool> {
        let (subject, own_kind) = (&item.subject, kind(&item.subject));
        loop {
            let (room, own) = (self.room(env), self.get(subject).map_or(0, |relay_queue| relay_queue.tally.bytes));
            if cost <= room[own_kind] && cost <= room[1] {
                return Ok(true);
            }
            let of_kind = if cost <= room[own_kind] { 1 } else { own_kind };
            let others = self
                .iter()
                .filter(|relay_queue| kind(&relay_queue.subject) == of_kind && relay_queue.subject != *subject);
            let least = if of_kind == own_kind { own + cost } else { 0 };
            let is_stuck = |relay_queue: &RelayQueue| {
                relay_queue.tally.bytes > 0 && env.steady().since(relay_queue.oldest) >= STUCK
            };
            let larger = others.filter(|relay_queue| {
                relay_queue.tally.bytes > least || (own_kind == 1 && own == 0 && is_stuck(relay_queue))
            });
            let largest = largest_to_give_way(tables, larger)?;
            // What lies beyond the gap that this item is for.
            let is_in_the_way = self.get(subject).is_some_and(|relay_queue| {
                relay_queue
                    .ranges
                    .iter()
                    .next_back()
                    .is_some_and(|(from, _)| from > item.from && (from > useful || is_stuck(relay_queue)))
            });
            let has_evicted = match largest.map(|relay_queue| relay_queue.subject.clone()) {
                _ if is_in_the_way => self.evict(tables, subject, Place::END)?,
                Some(largest) => self.evict(tables, &largest, Place::END)?,
                // What only a destination further behind still needs.
                None => own_kind == 1 && self.evict(tables, subject, place)?,
            };
            if !has_evicted {
                // However small the quota, one item at a time gets through.
                return Ok(if own_kind == 0 { own == 0 } else { self.used[1] == 0 });
            }
        }
    }

    /// Removes the last item that ends at or before `through`, and tells whether there was one.
    fn evict(&mut self, tables: &mut MeshTables, subject: &Subject, through: Place) -> Result<bool> {
        let Some(relay_queue) = self.get(subject) else { return Ok(false) };
        let last = relay_queue.ranges.iter().rfind(|(from, _)| *from < through).map(|(_, to)| to.min(through));
        match last.map(|to| tables.relay_item_ending(relay_queue, to)).transpose()?.flatten() {
            Some(item) => self.remove(tables, subject, &item)?,
            None if through == Place::END => self.condemn(tables, subject),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Removes one item, which can then be sent here again.
    pub(super) fn remove(&mut self, tables: &mut MeshTables, subject: &Subject, item: &RelayItem) -> Result<()> {
        self.evicted.insert(subject.clone());
        let remove = |tables: &mut MeshTables, relay_queue: &mut RelayQueue| {
            relay_queue.ranges.remove(item.from, item.to);
            relay_queue.leap.take_if(|(_, before)| (item.from..item.to).contains(before));
            tables.remove_relay_item(relay_queue, item)
        };
        // It is no news to whoever was declined, since the room is for another.
        let has_declined = mem::take(&mut self.has_declined);
        self.change(tables, subject, remove)?;
        self.has_declined = has_declined;
        Ok(())
    }
}
