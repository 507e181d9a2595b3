//! Chooses where to read the items that are to be sent through a relay or in a bundle file, and
//! handles damage on this server's disk.
//!
//! Items are signed units of data in an ordered sequence, called a subject: a stream's history, or
//! the envelopes (writes or replies) from one server to another. This server builds its own items.
//! Those of others come from its copy of the stream, or from the relay store, where they wait to be
//! forwarded.
//!
//! Damage never stops other subjects. A relay records in the open transaction that it no longer has
//! what it cannot read, so that it is sent that again. Nobody can resend what originates here, so
//! such damage is reported to the operator.

use tidepost_queues::{MeshTables, Result, Store, StoreError};
use tidepost_wire::{Place, ServerName, Subject};

use super::chunk::{ChunkBudget, ItemChunk, ROWS_PER_CHUNK};
use super::envelopes::EnvelopeSource;
use super::history::HistorySource;
use crate::api::Event;
use crate::server::core::base::{Effects, Env};
use crate::server::core::mesh::endpoint::Endpoint;
use crate::server::core::mesh::state::{DirtySubjects, MeshState};
use crate::server::core::mesh::storage::RelayStore;
use crate::server::core::peer::PresentPeers;

/// Which items a channel asks for.
#[derive(Clone, Copy)]
pub(crate) struct FetchRequest<'a> {
    pub(crate) subject: &'a Subject,
    /// The server that the items are bound for, under whose name any damage is reported.
    pub(crate) destination: &'a ServerName,
}

/// Adds the items that follow the end of `chunk`, as far as they fit and have no gap.
pub(crate) fn fetch_items(
    state: &mut MeshState,
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    peers: &mut PresentPeers,
    request: FetchRequest<'_>,
    chunk: &mut ItemChunk,
) -> Result<()> {
    let FetchRequest { subject, destination } = request;
    if subject.signer() != env.name() {
        return fetch_relayed(state, &mut store.mesh(), env, out, subject, chunk);
    }
    let result = match subject {
        Subject::Envelopes(route) => {
            let Some(peer) = peers.get_mut(&route.to) else { return Ok(()) };
            let Some(endpoint) = state.endpoints.get(&route.to) else { return Ok(()) };
            let announcements = &state.routing.announcements;
            let source =
                EnvelopeSource { route, peer, endpoint, announcements, dirty: &mut state.dirty };
            source.fetch(store, env, out, chunk)
        }
        // A recovering host may yet learn that its history is incomplete, so it sends none.
        Subject::History(..) if !store.is_ordering() => {
            state.dirty.insert_delayed(env.elapsed(), subject.clone());
            Ok(())
        }
        Subject::History(..) => fetch_from_copy(state, store, env, subject, chunk),
    };
    match result {
        // The items before the damage are sent. It is met again at the start of a later chunk.
        Err(StoreError::Damaged(_)) if !chunk.items.is_empty() => Ok(()),
        Err(error @ StoreError::Damaged(_)) => {
            chunk.met_damage = true;
            if let Some(endpoint) = state.endpoints.get_mut(destination) {
                report_unsendable(out, endpoint, destination, &error);
            }
            Ok(())
        }
        result => result,
    }
}

/// Reports damaged data for an endpoint, unless the last report said the same.
fn report_unsendable(
    out: &mut Effects,
    endpoint: &mut Endpoint,
    to: &ServerName,
    error: &StoreError,
) {
    let detail = format!("something for {to} cannot be given to a relay or a bundle: {error}");
    if endpoint.damage.as_ref() != Some(&detail) {
        endpoint.damage = Some(detail.clone());
        out.report(Event::Unsendable { peer: to.clone(), detail });
    }
}

/// Fetches another server's items from this server's copy if it has them, and otherwise from the
/// relay store.
fn fetch_relayed(
    state: &mut MeshState,
    tables: &mut MeshTables,
    env: &Env,
    out: &mut Effects,
    subject: &Subject,
    chunk: &mut ItemChunk,
) -> Result<()> {
    let servable_end = state.servable_from_copy(subject).contiguous_end(chunk.end);
    if servable_end == chunk.end {
        return fetch_from_relay_store(
            &mut state.relay_store,
            &mut state.dirty,
            tables,
            out,
            subject,
            chunk,
        );
    }
    chunk.until = chunk.until.min(servable_end);
    match fetch_from_copy(state, tables, env, subject, chunk) {
        Err(StoreError::Damaged(_)) if !chunk.items.is_empty() => Ok(()),
        Err(StoreError::Damaged(_)) => stop_serving_copy(state, tables, env, subject),
        result => result,
    }
}

fn fetch_from_copy(
    state: &mut MeshState,
    store: &Store,
    env: &Env,
    subject: &Subject,
    chunk: &mut ItemChunk,
) -> Result<()> {
    let Some(copy) = state.copies.get(subject).filter(|copy| chunk.end < copy.mark.place) else {
        return Ok(());
    };
    let stream = copy.name.at(subject.signer());
    let era = state.routing.required_era(subject).unwrap_or_default();
    HistorySource { store, env, verifier: &mut state.verifier, stream, era }.fetch(chunk)
}

fn fetch_from_relay_store(
    relay_store: &mut RelayStore,
    dirty: &mut DirtySubjects,
    tables: &mut MeshTables,
    out: &mut Effects,
    subject: &Subject,
    chunk: &mut ItemChunk,
) -> Result<()> {
    let Some(queue) =
        relay_store.get(subject).filter(|queue| queue.ranges.contiguous_end(chunk.end) > chunk.end)
    else {
        return Ok(());
    };
    let rows = tables.relay_items_after(queue, queue.serves_from(chunk.end), ROWS_PER_CHUNK)?;
    if rows.first().is_none_or(|row| row.from > chunk.end) {
        // The queue's ranges claim an item that it does not have, so none of them can be trusted.
        relay_store.discard(tables, subject);
        dirty.insert(subject.clone());
        return Ok(());
    }
    for row in rows {
        if row.from > chunk.end || !chunk.reserve(row.payload.length()) {
            break;
        }
        match tables.payload(&row.payload) {
            Ok(bytes) => chunk.push(bytes, row.from, row.to, row.deltas),
            Err(error @ StoreError::Damaged(_)) => {
                let detail =
                    format!("an item in the relay store, which is asked for again: {error}");
                out.report_refusal(None, "unreadable", detail);
                dirty.insert(subject.clone());
                return relay_store.remove(tables, subject, &row);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// If a stream's host has changed its key, tests whether this relay's copy can serve a follower at
/// `place`. That is done ahead of time, because the host may be gone when the follower connects.
pub(crate) fn probe_copy(
    state: &mut MeshState,
    tables: &mut MeshTables,
    env: &Env,
    subject: &Subject,
    place: Place,
) -> Result<()> {
    let host = subject.signer();
    let place =
        state.relay_store.get(subject).map_or(place, |queue| place.max(queue.unservable_through));
    let needs_probe = state.copies.get(subject).is_some_and(|copy| place < copy.verified_from)
        && host != env.name()
        && env.keys.of(host).len() > 1
        && state.servable_from_copy(subject).contiguous_end(place) > place;
    if !needs_probe {
        return Ok(());
    }
    let mut chunk = ItemChunk::new(place, Place::END, ChunkBudget::ONE_ITEM);
    match fetch_from_copy(state, tables, env, subject, &mut chunk) {
        Ok(()) => {
            state.copies.set_verified_from(subject, place);
            Ok(())
        }
        Err(StoreError::Damaged(_)) => stop_serving_copy(state, tables, env, subject),
        Err(error) => Err(error),
    }
}

/// Stops claiming what this server's copy has so far, so that neighbours send that again.
fn stop_serving_copy(
    state: &mut MeshState,
    tables: &mut MeshTables,
    env: &Env,
    subject: &Subject,
) -> Result<()> {
    let Some(copy) = state.copies.get(subject) else { return Ok(()) };
    let era = state.routing.required_era(subject).unwrap_or_default();
    state.dirty.insert(subject.clone());
    state.relay_store.mark_copy_unservable(tables, env, subject, copy, era)
}
