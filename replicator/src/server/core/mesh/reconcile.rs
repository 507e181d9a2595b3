//! Brings the data that this server stores as a relay in line with what its destinations still
//! lack.
//!
//! The work is done for each subject: an ordered sequence of signed items, such as a stream's
//! history. A subject is marked dirty when its stored items or a destination's progress change.
//! Reconciling it delivers the stored items that are for this server, drops those that every
//! destination has, and updates the holding: the ranges that this server tells others it has.
//!
//! All of that is written to the open transaction, and nothing is sent. Each step is bounded, so a
//! subject with work left must be marked dirty again.

use std::time::Duration;

use tidepost_queues::{MeshTables, Result, Store, StoreError};
use tidepost_wire::{Holding, Place, Subject};

use super::LocalQueues;
use super::deliver::{Delivery, deliver_item, is_delivery_blocked, lacks_room_to_copy};
use crate::server::core::base::{Effects, Env, PeerError};
use crate::server::core::mesh::endpoint::Endpoint;
use crate::server::core::mesh::source::probe_copy;
use crate::server::core::mesh::state::{MeshState, Need};
use crate::server::core::mesh::storage::{ItemContent, report_refused_input};

/// The most subjects that are reconciled in one step.
const SUBJECTS_PER_STEP: usize = 4096;
/// The most stored items of one subject that are delivered in one step.
const DELIVERIES_PER_STEP: usize = 64;
/// A subject delivers no further item in a step once it has delivered this many bytes.
const DELIVERY_BYTES_PER_STEP: u64 = 4 << 20;
/// How long deltas are kept beyond a gap that their origin will not fill, because it has begun
/// another series (numbering) of its deltas. Another relay may still bring the missing ones. A
/// delete that no follower takes is kept as long.
const ORPHAN_WAIT: Duration = Duration::from_secs(600);

/// Takes one bounded step towards having no dirty subject.
pub(super) fn reconcile_step(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    queues: &mut LocalQueues<'_>,
) -> Result<()> {
    state.review(store, env, out, queues.peers)?;
    for subject in state.dirty.take_ready(env.elapsed(), SUBJECTS_PER_STEP) {
        if let Some(era) = state.routing.required_era(&subject) {
            state.relay_store.discard_other_era(&mut store.mesh(), &subject, era);
        }
        if let Some(copy) = state.copies.get(&subject).filter(|copy| !copy.is_broken) {
            state.relay_store.discard_replaced(&mut store.mesh(), &subject, copy.mark.place.since);
        }
        deliver_stored(state, store, env, out, queues, &subject)?;
        let needs = state.needs(store, queues.peers, &subject)?;
        drop_unneeded(state, &mut store.mesh(), env, &subject, &needs)?;
        drop_unclaimed_delete(state, &mut store.mesh(), env, &subject, &needs)?;
        for need in needs.iter().filter(|need| need.to != *env.name()) {
            probe_copy(state, &mut store.mesh(), env, &subject, need.place)?;
        }
        update_holding(state, subject, &needs);
    }
    out.work_again_if(state.endpoints.values().any(Endpoint::needs_review));
    state.relay_store.delete_discarded(&mut store.mesh())
}

/// Takes steps until no subject is dirty and no endpoint needs a review. Bundles need this, because
/// the server may stop as soon as the command has its answer.
pub(super) fn reconcile_fully(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    queues: &mut LocalQueues<'_>,
) -> Result<()> {
    loop {
        reconcile_step(state, store, env, out, queues)?;
        if !state.dirty.has_ready() && !state.endpoints.values().any(Endpoint::needs_review) {
            return Ok(());
        }
    }
}

/// Delivers a bounded number of the items in the relay store that this server needs next.
fn deliver_stored(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    queues: &mut LocalQueues<'_>,
    subject: &Subject,
) -> Result<()> {
    let mut delivered_bytes = 0;
    for _ in 0..DELIVERIES_PER_STEP {
        let Some(queue) = state.relay_store.get(subject).filter(|queue| !queue.ranges.is_empty())
        else {
            return Ok(());
        };
        let needs = state.needs(store, queues.peers, subject)?;
        let own_place = needs.iter().find(|need| need.to == *env.name()).map(|need| need.place);
        let Some(place) = own_place.filter(|place| queue.ranges.contiguous_end(*place) > *place)
        else {
            return Ok(());
        };
        if is_delivery_blocked(state, store, env, queues.peers, subject)
            || lacks_room_to_copy(store, env, subject)
        {
            state.dirty.insert_delayed(env.elapsed(), subject.clone());
            return Ok(());
        }
        let next = store.relay_items_after(queue, queue.serves_from(place), 1)?.pop();
        let Some(row) = next.filter(|row| row.from <= place) else {
            // The queue's ranges claim an item that it does not have, so none can be trusted.
            state.relay_store.discard(&mut store.mesh(), subject);
            return Ok(());
        };
        // A stored item is verified again, since the disk or the keys may have changed.
        let delivery = match store.payload(&row.payload) {
            Ok(bytes) => match state.verifier.verify(env, &bytes) {
                Ok(item) => deliver_item(state, store, env, out, queues, &item, place)?,
                Err(error) => Delivery::Refused(error),
            },
            Err(error @ StoreError::Damaged(_)) => Delivery::Refused(PeerError::unreadable(error)),
            Err(error) => return Err(error),
        };
        match delivery {
            Delivery::Done => delivered_bytes += row.payload.length(),
            Delivery::Blocked => {
                state.dirty.insert_delayed(env.elapsed(), subject.clone());
                return Ok(());
            }
            Delivery::Refused(error) => {
                report_refused_input(out, subject.signer(), error)?;
                return state.relay_store.remove(&mut store.mesh(), subject, &row);
            }
        }
        if delivered_bytes >= DELIVERY_BYTES_PER_STEP {
            break;
        }
    }
    state.dirty.insert(subject.clone());
    Ok(())
}

/// Drops from the relay store what every destination has, or can never be given.
fn drop_unneeded(
    state: &mut MeshState,
    tables: &mut MeshTables,
    env: &Env,
    subject: &Subject,
    needs: &[Need],
) -> Result<()> {
    let Some(passed) = needs.iter().map(|need| need.place).min() else {
        state.relay_store.discard(tables, subject);
        return Ok(());
    };
    let Some(queue) = state.relay_store.get(subject) else { return Ok(()) };
    let has_later_range = queue.ranges.iter().next_back().is_some_and(|(from, _)| from > passed);
    if has_later_range && state.is_orphaned(subject) {
        let is_at_gap = queue.ranges.contiguous_end(passed) == passed;
        if is_at_gap && env.steady().since(queue.newest) >= ORPHAN_WAIT {
            state.relay_store.discard(tables, subject);
            return Ok(());
        }
        state.dirty.insert_delayed(env.elapsed(), subject.clone());
    }
    let is_done = state.relay_store.prune(tables, subject, passed)?;
    if !is_done {
        state.dirty.insert(subject.clone());
    }
    Ok(())
}

/// Drops a delete that is kept only for followers which have no copy of its stream, and which run
/// but do not take it. Once the host has folded the stream, nothing else would end that wait. A
/// follower that turns out to have a copy is sent the delete again.
fn drop_unclaimed_delete(
    state: &mut MeshState,
    tables: &mut MeshTables,
    env: &Env,
    subject: &Subject,
    needs: &[Need],
) -> Result<()> {
    let Some(queue) = state.relay_store.get(subject) else { return Ok(()) };
    let Some((_, end)) = queue.ranges.iter().next_back() else { return Ok(()) };
    let lacking = || needs.iter().filter(|need| need.place < end);
    let is_create_or_delete = queue.stream.is_some() && end.since == end.index && end.version == 0;
    if !is_create_or_delete || lacking().any(|need| need.place > Place::default()) {
        return Ok(());
    }
    let is_running = |need: &Need| {
        state.heartbeats.age(env.elapsed(), &need.to).is_some_and(|age| age < ORPHAN_WAIT)
    };
    if env.steady().since(queue.newest) < ORPHAN_WAIT || !lacking().all(is_running) {
        state.dirty.insert_for_sweep(env.elapsed(), subject.clone());
        return Ok(());
    }
    let Some(row) = tables.relay_item_ending(queue, end)? else { return Ok(()) };
    let item = match tables.payload(&row.payload) {
        Ok(bytes) => state.verifier.verify(env, &bytes).ok(),
        Err(StoreError::Damaged(_)) => None,
        Err(error) => return Err(error),
    };
    let is_create = item.is_some_and(
        |item| matches!(item.content, ItemContent::Run { run, .. } if run.after.life.is_some()),
    );
    if !is_create {
        state.relay_store.discard(tables, subject);
    }
    Ok(())
}

/// Records what this server now holds of a reconciled subject, and queues that for the channels.
fn update_holding(state: &mut MeshState, subject: Subject, needs: &[Need]) {
    let holding = state.holding(&subject, needs);
    let old = if holding == Holding::default() {
        state.holdings.remove(&subject)
    } else {
        state.holdings.insert(subject.clone(), holding.clone())
    };
    if old.unwrap_or_default() != holding {
        state.updates.holdings.insert(subject.clone());
    }
    // The new holding accounts for this subject's own evictions, but not for those of others.
    let mut evicted = state.relay_store.take_evicted();
    evicted.remove(&subject);
    state.dirty.extend(evicted);
    state.updates.destinations.extend(needs.iter().map(|need| need.to.clone()));
    state.updates.subjects.insert(subject);
}
