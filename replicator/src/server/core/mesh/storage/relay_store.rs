//! The relay store: signed items of replicated data, kept on disk until their destinations have
//! them.
//!
//! There is one queue for each subject, which is a stream's history or the envelopes (writes or
//! replies) from one server to another. A queue holds items for other servers, and items for this
//! server that cannot be delivered yet. [`RelayStore`] keeps each queue's header in memory, and
//! writes every change to the mesh tables in the open transaction. The quota's usage always equals
//! the sum over the live queues. Any item may be dropped at any time, because its signer keeps the
//! data and resends it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use tidepost_queues::{MeshTables, NewRelayItem, RelayItem, RelayQueue, Result, Store};
use tidepost_wire::{Era, Place, StreamName, Subject, limits};

use super::copies::{LocalCopy, MAX_MESH_STREAMS};
use super::eviction::{DestinationProgress, Newcomer, evict_for};
use super::quota::{Quota, QuotaUsage, RelayRoom};
use super::verify::VerifiedItem;
use crate::server::core::base::{Effects, Env};

/// The most bytes of items that no destination can be given yet. Such items evict nothing.
const MAX_WAITING_BYTES: u64 = 64 << 20;
/// The most items that one step deletes from one queue, which bounds the time that a step takes.
const DELETES_PER_STEP: usize = 1024;
/// How long an item that exceeds the quota is reported after its last offer. With the default
/// settings a sender offers it again sooner than that.
const OVERSIZE_REPORTED_FOR: Duration = Duration::from_secs(15 * 60);

/// An item that was declined because it is larger than the whole quota.
#[derive(Clone, Copy)]
struct Oversize {
    cost: u64,
    /// When it was offered, on the monotonic clock.
    offered_at: Duration,
}

/// Why an item is stored, which decides whether it may evict others.
#[derive(Clone, Copy)]
pub(crate) enum RelayPriority {
    /// Some destination can be given the item without a gap.
    Deliverable(DestinationProgress),
    /// The item lies beyond a gap, or is for this server, which cannot take it yet.
    Waiting,
}

/// The queues of the relay store, and their use of the quota.
#[derive(Default)]
pub(crate) struct RelayStore {
    /// The live queues. Each is changed only through [`Self::update`], which keeps `usage` right.
    queues: BTreeMap<Subject, RelayQueue>,
    /// The queues that have been given up, and whose rows have yet to be deleted.
    discarded: Vec<RelayQueue>,
    /// The sum over `queues`.
    usage: QuotaUsage,
    /// Whether an item has been declined since `times_freed` last rose.
    has_declined: bool,
    /// How often room has been freed after an item was declined.
    times_freed: u64,
    /// The subjects that have lost items which may still be needed, and have to be reconciled.
    evicted: BTreeSet<Subject>,
    /// The last item that could not be relayed however much was evicted.
    oversize: Option<Oversize>,
}

/// Lookups.
impl RelayStore {
    pub(crate) fn get(&self, subject: &Subject) -> Option<&RelayQueue> {
        self.queues.get(subject)
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = &RelayQueue> {
        self.queues.values()
    }

    /// The subjects that have a queue, in order: all envelopes come before all history.
    pub(crate) fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.queues.keys()
    }

    /// What the queue of `subject` takes of the quota.
    pub(super) fn bytes_of(&self, subject: &Subject) -> u64 {
        self.get(subject).map_or(0, |queue| queue.tally.bytes)
    }

    pub(super) fn has_history(&self) -> bool {
        self.usage.history > 0
    }

    fn quota(&self, store: &Store, env: &Env) -> Quota {
        Quota::new(env.settings.relay_bytes, env.space(store), &self.usage)
    }

    /// The most bytes that the store may hold now.
    pub(crate) fn limit(&self, store: &Store, env: &Env) -> u64 {
        self.quota(store, env).total
    }

    pub(crate) fn room(&self, store: &Store, env: &Env) -> RelayRoom {
        self.room_within(self.quota(store, env))
    }

    pub(super) fn room_within(&self, quota: Quota) -> RelayRoom {
        self.usage.room(quota)
    }

    /// The size of an item that has lately been offered, and that is larger than the limit.
    pub(crate) fn oversize(&self, store: &Store, env: &Env) -> Option<u64> {
        let Oversize { cost, offered_at } = self.oversize?;
        let is_recent = env.elapsed() < offered_at + OVERSIZE_REPORTED_FOR;
        (is_recent && cost > self.limit(store, env)).then_some(cost)
    }

    /// A counter that rises when room is freed after an item was declined. Neighbours watch it to
    /// know when to resend.
    pub(crate) fn times_freed(&self) -> u64 {
        self.times_freed
    }

    /// Whether [`Self::delete_discarded`] has work left.
    pub(crate) fn has_discarded(&self) -> bool {
        !self.discarded.is_empty()
    }
}

/// Loading and adding.
impl RelayStore {
    pub(crate) fn load(store: &Store) -> Result<Self> {
        let mut relay_store = Self::default();
        for queue in store.relay_queues()? {
            if queue.is_discarded {
                relay_store.discarded.push(queue);
            } else {
                relay_store.attach(queue);
            }
        }
        Ok(relay_store)
    }

    fn attach(&mut self, queue: RelayQueue) {
        assert!(!queue.is_discarded, "a discarded queue never becomes live again");
        self.usage.add(&queue);
        self.queues.insert(queue.subject.clone(), queue);
    }

    fn detach(&mut self, subject: &Subject) -> Option<RelayQueue> {
        let queue = self.queues.remove(subject)?;
        self.usage.subtract(&queue);
        Some(queue)
    }

    fn note_room_freed(&mut self) {
        if self.has_declined {
            self.has_declined = false;
            self.times_freed += 1;
        }
    }

    /// Changes the queue of `subject` and stores its header, or deletes the header if it no longer
    /// records anything. Returns `None` if there is no such queue.
    fn update<T>(
        &mut self,
        tables: &mut MeshTables,
        subject: &Subject,
        change: impl FnOnce(&mut MeshTables, &mut RelayQueue) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(mut queue) = self.detach(subject) else { return Ok(None) };
        let bytes_before = queue.tally.bytes;
        let result = change(tables, &mut queue)?;
        if queue.tally.bytes < bytes_before {
            self.note_room_freed();
        }
        if queue.tally.bytes == 0 && queue.unservable_through == Place::default() {
            tables.remove_relay_queue(&queue);
        } else {
            tables.save_relay_queue(&queue);
            self.attach(queue);
        }
        Ok(Some(result))
    }

    /// Makes an empty queue for `subject` if it has none. The next [`Self::update`] stores it.
    fn ensure_queue(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        subject: &Subject,
        stream: Option<&StreamName>,
        era: Era,
    ) {
        if !self.queues.contains_key(subject) {
            let signer = env.present_key(subject.signer()).map_or(0, |key| key.fingerprint());
            self.attach(tables.new_relay_queue(subject.clone(), stream.cloned(), signer, era));
        }
    }

    /// Stores an item, evicting others if its priority allows. Returns whether there was room.
    pub(crate) fn insert(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        item: &VerifiedItem,
        encoded: &Bytes,
        priority: RelayPriority,
    ) -> Result<bool> {
        let subject = &item.subject;
        let cost = RelayItem::cost_of(encoded.len() as u64);
        let may_have_queue =
            self.queues.len() < MAX_MESH_STREAMS || self.queues.contains_key(subject);
        let quota = self.quota(tables, env);
        let has_room = match priority {
            _ if !may_have_queue => false,
            RelayPriority::Deliverable(_) if cost > quota.total => {
                self.oversize = Some(Oversize { cost, offered_at: env.elapsed() });
                false
            }
            RelayPriority::Deliverable(progress) => {
                evict_for(self, tables, env, Newcomer { item, cost, progress }, quota)?
            }
            RelayPriority::Waiting => self.has_room_to_wait(quota, subject, cost),
        };
        if !has_room {
            self.has_declined = true;
            return Ok(false);
        }
        self.ensure_queue(tables, env, subject, item.stream(), item.era);
        let stored = self.update(tables, subject, |tables, queue| {
            queue.floor = queue.floor.max(item.settled_floor());
            queue.skip = item.skipped_range().or(queue.skip.take());
            let new = NewRelayItem {
                from: item.from,
                to: item.to,
                deltas: item.deltas,
                bytes: encoded,
                is_waiting: matches!(priority, RelayPriority::Waiting),
                time: env.steady(),
            };
            tables.add_relay_item(queue, new)
        })?;
        assert!(stored.is_some(), "an item that is reported as stored has a queue");
        assert!(self.usage.total() <= quota.total, "no item takes the store beyond its quota");
        Ok(true)
    }

    /// Whether an item that cannot be delivered yet may be stored. It may open a new range, so the
    /// queue must stay well below the number of ranges that gossip can report.
    fn has_room_to_wait(&self, quota: Quota, subject: &Subject, cost: u64) -> bool {
        let ranges = self.get(subject).map_or(0, |queue| queue.ranges.iter().len());
        let room = self.room_within(quota);
        ranges < limits::RANGES / 2
            && self.usage.waiting + cost <= MAX_WAITING_BYTES
            && cost <= room.envelopes.min(room.history)
    }

    /// Records that this server's own copy of a stream cannot be passed on, as far as it goes now.
    /// Neighbours then send that history again, for the relay store.
    pub(crate) fn mark_copy_unservable(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        subject: &Subject,
        copy: &LocalCopy,
        era: Era,
    ) -> Result<()> {
        self.ensure_queue(tables, env, subject, Some(&copy.name), era);
        self.update(tables, subject, |_, queue| {
            queue.unservable_through = copy.mark.place;
            Ok(())
        })?;
        Ok(())
    }
}

/// Removing.
impl RelayStore {
    /// Removes one item that may still be needed, so that a neighbour can send it again.
    pub(crate) fn remove(
        &mut self,
        tables: &mut MeshTables,
        subject: &Subject,
        item: &RelayItem,
    ) -> Result<()> {
        self.evicted.insert(subject.clone());
        // The room is for another item, so it must not prompt neighbours to resend declined ones.
        let has_declined = mem::take(&mut self.has_declined);
        self.update(tables, subject, |tables, queue| {
            queue.ranges.remove(item.from, item.to);
            if queue.skip.as_ref().is_some_and(|skip| (item.from..item.to).contains(&skip.end)) {
                queue.skip = None;
            }
            tables.remove_relay_item(queue, item)
        })?;
        self.has_declined = has_declined;
        Ok(())
    }

    /// Deletes a bounded number of the items before `passed`, the place that every destination has
    /// reached. Returns whether none are left.
    pub(crate) fn prune(
        &mut self,
        tables: &mut MeshTables,
        subject: &Subject,
        passed: Place,
    ) -> Result<bool> {
        let Some(queue) = self.get(subject) else { return Ok(true) };
        let through = queue.serves_from(passed);
        let is_past_unservable =
            Place::default() < queue.unservable_through && queue.unservable_through <= passed;
        let has_passed_items = match queue.ranges.iter().next() {
            Some((from, _)) => from < passed,
            None => queue.tally.bytes > 0,
        };
        if through == passed && !is_past_unservable && !has_passed_items {
            return Ok(true);
        }
        let is_done = self.update(tables, subject, |tables, queue| {
            let is_done = tables.sweep_relay_queue(queue, through, DELETES_PER_STEP)?;
            // Until then the ranges show that there is more to delete. They claim some items that
            // are gone, but no destination asks for those.
            if is_done {
                // A create or a delete still serves a destination that goes back, as after a loss.
                let first = tables.relay_items_after(queue, through, 1)?.pop();
                if first.is_none_or(|item| item.from > Place::default()) {
                    queue.ranges.remove(Place::default(), passed);
                }
            }
            queue.floor = passed;
            if is_past_unservable {
                queue.unservable_through = Place::default();
            }
            Ok(is_done)
        })?;
        Ok(is_done.unwrap_or(true))
    }

    /// Gives up the whole queue of `subject` at once. [`Self::delete_discarded`] deletes its rows.
    pub(crate) fn discard(&mut self, tables: &mut MeshTables, subject: &Subject) {
        let Some(queue) = self.detach(subject) else { return };
        let queue = queue.discarded();
        tables.save_relay_queue(&queue);
        self.discarded.push(queue);
        self.note_room_freed();
        self.evicted.insert(subject.clone());
    }

    /// Discards the queue of `subject` if its items are from another era of their host than `era`.
    /// A host changes its era when it loses data, which voids such items.
    pub(crate) fn discard_other_era(
        &mut self,
        tables: &mut MeshTables,
        subject: &Subject,
        era: Era,
    ) {
        if self.get(subject).is_some_and(|queue| queue.era != era) {
            self.discard(tables, subject);
        }
    }

    /// Discards the queue of a stream if all its items are from before the create or the delete at
    /// the index `since`, which has replaced them.
    pub(crate) fn discard_replaced(
        &mut self,
        tables: &mut MeshTables,
        subject: &Subject,
        since: u64,
    ) {
        let last = self.get(subject).and_then(|queue| queue.ranges.iter().next_back());
        if last.is_some_and(|(_, end)| end.since < since) {
            self.discard(tables, subject);
        }
    }

    /// Discards every queue whose items are not under their signer's present key. That is reported
    /// unless the key was rotated, in which case the signer resends them.
    pub(crate) fn discard_untrusted(
        &mut self,
        tables: &mut MeshTables,
        env: &Env,
        out: &mut Effects,
    ) {
        let is_untrusted = |queue: &&RelayQueue| {
            env.present_key(queue.subject.signer())
                .is_none_or(|key| key.fingerprint() != queue.signer)
        };
        let untrusted: Vec<_> = self.queues().filter(is_untrusted).cloned().collect();
        for queue in untrusted {
            let signer = queue.subject.signer();
            let deltas = queue.tally.deltas;
            let mut keys = env.keys.of(signer).iter();
            let was_rotated = keys.any(|key| {
                key.fingerprint() == queue.signer && env.keys.is_superseded(signer, key)
            });
            if !was_rotated && deltas > 0 {
                let detail = format!(
                    "{deltas} deltas in the relay store from {signer}, whose key is no longer a peer's"
                );
                out.report_refusal(Some(signer), "removed_key", detail);
            }
            self.discard(tables, &queue.subject);
        }
    }

    /// Deletes a bounded number of rows from one discarded queue.
    pub(crate) fn delete_discarded(&mut self, tables: &mut MeshTables) -> Result<()> {
        let Some(mut queue) = self.discarded.pop() else { return Ok(()) };
        assert!(queue.is_discarded, "only a discarded queue is deleted whole");
        let is_empty = tables.sweep_relay_queue(&mut queue, Place::END, DELETES_PER_STEP)?;
        if is_empty {
            tables.remove_relay_queue(&queue);
        } else {
            tables.save_relay_queue(&queue);
            self.discarded.push(queue);
        }
        Ok(())
    }

    /// Takes the subjects that have lost items since the last call, for the caller to reconcile.
    pub(crate) fn take_evicted(&mut self) -> BTreeSet<Subject> {
        mem::take(&mut self.evicted)
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{
        CommitProof, Envelope, EnvelopeHeader, EnvelopeKind, Route, Serial, Statement,
    };

    use super::super::verify::ItemContent;
    use super::*;
    use crate::server::core::base::testing::Fixture;

    /// What each test envelope takes of the quota.
    const COST: u64 = 1000;

    struct Relay {
        fixture: Fixture,
        relay_store: RelayStore,
    }

    fn route_to(host: &str) -> Route {
        Route {
            from: "ship".parse().unwrap(),
            to: host.parse().unwrap(),
            kind: EnvelopeKind::Deltas,
            series: Serial(1),
        }
    }

    fn subject(host: &str) -> Subject {
        Subject::Envelopes(route_to(host))
    }

    impl Relay {
        fn with_quota(bytes: u64) -> Self {
            let mut fixture = Fixture::new("port");
            fixture.env.settings.relay_bytes = bytes;
            Self { fixture, relay_store: RelayStore::default() }
        }

        /// Offers the envelope for `host` that has the one delta after `start`.
        fn offer_with(&mut self, host: &str, start: u64, priority: RelayPriority) -> bool {
            let Fixture { store, env, .. } = &mut self.fixture;
            let bytes = Bytes::from(vec![0; (COST - RelayItem::cost_of(0)) as usize]);
            let header = EnvelopeHeader {
                route: route_to(host),
                era: Era(0),
                floor: 0,
                start,
                end: start + 1,
            };
            let statement = Statement::envelope(&header, &bytes);
            let proof = CommitProof::seal(env.name(), &env.key, &[statement]).swap_remove(0);
            let item = VerifiedItem {
                subject: subject(host),
                era: Era(0),
                from: Place::after(start),
                to: Place::after(start + 1),
                deltas: 1,
                content: ItemContent::Envelope(
                    Envelope { header, body: bytes.clone(), proof }.into(),
                ),
            };
            self.relay_store.insert(&mut store.mesh(), env, &item, &bytes, priority).unwrap()
        }

        fn offer(&mut self, host: &str, start: u64) -> bool {
            let progress = DestinationProgress {
                needed_at: Place::default(),
                deliverable_through: Place::after(start),
            };
            self.offer_with(host, start, RelayPriority::Deliverable(progress))
        }

        /// A relay whose share for envelopes is filled by seven for "gone".
        fn full() -> Self {
            let mut relay = Self::with_quota(8 * COST);
            for start in 0..7 {
                assert!(relay.offer("gone", start));
            }
            relay
        }

        fn prune(&mut self, host: &str, passed: u64) {
            let tables = &mut self.fixture.store.mesh();
            assert!(self.relay_store.prune(tables, &subject(host), Place::after(passed)).unwrap());
        }
    }

    #[test]
    fn the_usage_follows_each_change_and_survives_a_restart() {
        let mut relay = Relay::with_quota(100 * COST);
        for start in 0..3 {
            assert!(relay.offer("hq", start));
        }
        assert!(relay.offer_with("hq", 10, RelayPriority::Waiting));
        assert!(relay.offer("gone", 0));
        relay.prune("hq", 2);
        relay.relay_store.discard(&mut relay.fixture.store.mesh(), &subject("gone"));
        let expected = QuotaUsage { envelopes: 2 * COST, history: 0, waiting: COST };
        assert_eq!(relay.relay_store.usage, expected);

        relay.fixture.sync();
        let mut loaded = RelayStore::load(&relay.fixture.store).unwrap();
        assert_eq!(loaded.usage, expected);
        assert!(loaded.has_discarded());
        loaded.delete_discarded(&mut relay.fixture.store.mesh()).unwrap();
        assert_eq!(relay.fixture.store.relay_queues().unwrap().len(), 1);
    }

    #[test]
    fn the_largest_queue_gives_up_its_last_items_to_a_smaller_one() {
        let mut relay = Relay::full();
        let stored = [0, 1, 2, 3].map(|start| relay.offer("hq", start));
        assert_eq!(stored, [true, true, true, false]);
        let gone = relay.relay_store.get(&subject("gone")).unwrap();
        assert_eq!(gone.ranges.contiguous_end(Place::default()), Place::after(4));
        assert_eq!(relay.relay_store.take_evicted(), BTreeSet::from([subject("gone")]));
    }

    #[test]
    fn an_item_that_must_wait_evicts_nothing() {
        let mut relay = Relay::full();
        assert!(!relay.offer_with("hq", 5, RelayPriority::Waiting));
        assert_eq!(relay.relay_store.bytes_of(&subject("gone")), 7 * COST);
    }

    #[test]
    fn routes_take_turns_in_a_quota_that_has_no_room_for_an_envelope_of_each() {
        let mut relay = Relay::with_quota(2 * COST);
        let stored = ["gone", "away", "hq"].map(|host| relay.offer(host, 0));
        assert_eq!(stored, [true, true, false]);
        relay.fixture.advance(Duration::from_secs(60));
        assert!(relay.offer("hq", 0));
        assert_eq!(relay.relay_store.usage.envelopes, 2 * COST);
    }

    #[test]
    fn an_item_larger_than_the_quota_evicts_nothing_and_is_reported() {
        let mut relay = Relay::full();
        relay.fixture.env.settings.relay_bytes = COST - 1;
        assert!(!relay.offer("hq", 0));
        assert_eq!(relay.relay_store.usage.envelopes, 7 * COST);
        let Fixture { store, env, .. } = &mut relay.fixture;
        assert_eq!(relay.relay_store.oversize(store, env), Some(COST));
        env.settings.relay_bytes = COST;
        assert_eq!(relay.relay_store.oversize(store, env), None);
    }

    #[test]
    fn the_default_quota_evicts_only_what_a_new_item_needs_when_other_data_fills_the_disk() {
        let mut relay = Relay::full();
        relay.fixture.env.settings.relay_bytes = crate::api::Settings::SHARE_OF_DISK;
        relay.fixture.env.disk.free = 0;
        assert!(!relay.offer("gone", 7));
        assert!(relay.offer("hq", 0));
        assert_eq!(relay.relay_store.bytes_of(&subject("gone")), 6 * COST);
    }

    #[test]
    fn neighbours_are_told_of_freed_room_but_not_of_evictions() {
        let mut relay = Relay::full();
        assert!(!relay.offer("gone", 7));
        assert!(relay.offer("hq", 0));
        assert_eq!(relay.relay_store.times_freed(), 0);
        relay.prune("gone", 1);
        assert_eq!(relay.relay_store.times_freed(), 1);
        relay.prune("gone", 2);
        assert_eq!(relay.relay_store.times_freed(), 1);
    }
}
