//! The eviction policy of the relay store, where items wait to be forwarded: what is dropped so
//! that a new item fits the quota.
//!
//! The store has one queue for each subject. A subject is a stream's history, or a route: the
//! envelopes (signed writes or replies) from one server to another. Envelopes evict history. Within
//! a kind, the largest queue gives way to a smaller one, so a destination that is gone cannot keep
//! the others out. Queues lose their last item first, which keeps the rest deliverable. Evicted
//! items are deleted in the open transaction. That is safe because an item's signer keeps the data
//! and resends it.
//!
//! The quota is never exceeded. If it cannot hold one item of every route, the routes take turns:
//! each keeps its place until it is delivered or has been stuck for a minute.

use std::time::Duration;

use tidepost_queues::{MeshTables, RelayItem, RelayQueue, Result, Store};
use tidepost_wire::{Place, Subject};

use super::quota::{ItemKind, Quota};
use super::relay_store::RelayStore;
use super::verify::VerifiedItem;
use crate::server::core::base::Env;

/// A queue whose oldest item has waited this long loses some of its protection from eviction.
const STUCK_AFTER: Duration = Duration::from_secs(60);

/// How far the destinations of an arriving item have come.
#[derive(Clone, Copy)]
pub(crate) struct DestinationProgress {
    /// The place of the furthest destination that can be given the item without a gap.
    pub(crate) needed_at: Place,
    /// The furthest place to which this server could bring any destination before the item came.
    pub(crate) deliverable_through: Place,
}

/// An item that some destination can be given, and that is to be stored.
#[derive(Clone, Copy)]
pub(super) struct Newcomer<'a> {
    pub(super) item: &'a VerifiedItem,
    /// What the item takes of the quota.
    pub(super) cost: u64,
    pub(super) progress: DestinationProgress,
}

/// Evicts items until the newcomer fits `quota`. Returns whether it may be stored.
pub(super) fn evict_for(
    relay_store: &mut RelayStore,
    tables: &mut MeshTables,
    env: &Env,
    newcomer: Newcomer<'_>,
    quota: Quota,
) -> Result<bool> {
    let Newcomer { item, cost, progress } = newcomer;
    let subject = &item.subject;
    let kind = ItemKind::of(subject);
    while !relay_store.room_within(quota).fits(kind, cost) {
        let victim = choose_victim(relay_store, tables, env, newcomer, quota)?;
        let has_evicted = if has_items_beyond_gap(relay_store, env, item, progress) {
            evict_last(relay_store, tables, subject, Place::END)?
        } else if let Some(victim) = victim {
            evict_last(relay_store, tables, &victim, Place::END)?
        } else if kind == ItemKind::History {
            // The last resort is history that only a destination further behind still needs.
            evict_last(relay_store, tables, subject, progress.needed_at)?
        } else {
            false
        };
        if !has_evicted {
            let is_first = match kind {
                ItemKind::Envelopes => relay_store.bytes_of(subject) == 0,
                ItemKind::History => !relay_store.has_history(),
            };
            return Ok(is_first && evict_for_first(relay_store, tables, env, cost, quota)?);
        }
    }
    Ok(true)
}

/// Makes room for a route's only envelope, or for the store's only run. Such an item may use any
/// part of the quota, and a queue of either kind gives way to it if that is stuck or is larger.
fn evict_for_first(
    relay_store: &mut RelayStore,
    tables: &mut MeshTables,
    env: &Env,
    cost: u64,
    quota: Quota,
) -> Result<bool> {
    while cost > relay_store.room_within(quota).history {
        let victim = largest_queue(relay_store, |queue| {
            let is_larger = queue.tally.bytes > cost;
            Ok(is_stuck(env, queue) || (is_larger && !is_single_envelope(tables, queue)?))
        })?;
        let Some(victim) = victim else { return Ok(false) };
        evict_last(relay_store, tables, &victim, Place::END)?;
    }
    Ok(true)
}

fn is_stuck(env: &Env, queue: &RelayQueue) -> bool {
    queue.tally.bytes > 0 && env.steady().since(queue.oldest) >= STUCK_AFTER
}

/// Whether the item's own queue ends in a later range that is of no use yet, or is stuck. Such a
/// range must not keep out the item that would fill the gap before it.
fn has_items_beyond_gap(
    relay_store: &RelayStore,
    env: &Env,
    item: &VerifiedItem,
    progress: DestinationProgress,
) -> bool {
    let Some(queue) = relay_store.get(&item.subject) else { return false };
    let Some((start, _)) = queue.ranges.iter().next_back() else { return false };
    start > item.from && (start > progress.deliverable_through || is_stuck(env, queue))
}

/// The largest other queue that has to give way to the newcomer, if there is one.
fn choose_victim(
    relay_store: &RelayStore,
    store: &Store,
    env: &Env,
    newcomer: Newcomer<'_>,
    quota: Quota,
) -> Result<Option<Subject>> {
    let subject = &newcomer.item.subject;
    let cost = newcomer.cost;
    let kind = ItemKind::of(subject);
    let own_bytes = relay_store.bytes_of(subject);
    let is_within_share = cost <= relay_store.room_within(quota).for_kind(kind);
    let victim_kind = if is_within_share { ItemKind::History } else { kind };
    // A queue of the same kind gives way only if it is larger than this one would become.
    let protected_bytes = if victim_kind == kind { own_bytes + cost } else { 0 };
    // A stream with nothing stored may also evict smaller history that is stuck.
    let may_evict_stuck = kind == ItemKind::History && own_bytes == 0;

    largest_queue(relay_store, |queue| {
        let is_candidate = ItemKind::of(&queue.subject) == victim_kind
            && queue.subject != *subject
            && (queue.tally.bytes > protected_bytes || (may_evict_stuck && is_stuck(env, queue)));
        Ok(is_candidate && !is_single_envelope(store, queue)?)
    })
}

/// The subject of the largest queue that `may_evict` accepts.
fn largest_queue(
    relay_store: &RelayStore,
    may_evict: impl Fn(&RelayQueue) -> Result<bool>,
) -> Result<Option<Subject>> {
    let mut largest: Option<&RelayQueue> = None;
    for queue in relay_store.queues() {
        if largest.is_none_or(|largest| largest.tally.bytes <= queue.tally.bytes)
            && may_evict(queue)?
        {
            largest = Some(queue);
        }
    }
    Ok(largest.map(|queue| queue.subject.clone()))
}

/// Whether a queue holds exactly one envelope, which is not evicted until it is stuck. The items
/// that would evict it on every resend may be waiting for it, as deltas do for a recovery's answer.
fn is_single_envelope(store: &Store, queue: &RelayQueue) -> Result<bool> {
    if ItemKind::of(&queue.subject) != ItemKind::Envelopes {
        return Ok(false);
    }
    let Some((_, end)) = queue.ranges.iter().next_back() else { return Ok(false) };
    let last = store.relay_item_ending(queue, end)?;
    Ok(last.is_some_and(|last| RelayItem::cost_of(last.payload.length()) == queue.tally.bytes))
}

/// Evicts the last item of `subject` that ends at or before `through`, and returns whether anything
/// was evicted. With [`Place::END`], a queue whose last item cannot be found is discarded whole.
fn evict_last(
    relay_store: &mut RelayStore,
    tables: &mut MeshTables,
    subject: &Subject,
    through: Place,
) -> Result<bool> {
    let Some(queue) = relay_store.get(subject) else { return Ok(false) };
    let last_range = queue.ranges.iter().rfind(|(from, _)| *from < through);
    let last_item = match last_range {
        Some((_, to)) => tables.relay_item_ending(queue, to.min(through))?,
        None => None,
    };
    match last_item {
        Some(item) => relay_store.remove(tables, subject, &item)?,
        None if through == Place::END => relay_store.discard(tables, subject),
        None => return Ok(false),
    }
    Ok(true)
}
