//! Finding a stream's [`Head`]: where its history ends on this server, which is what a reader needs
//! to know before it reads.
//!
//! At a follower the head may include *tentative* runs. A *run* is consecutive writes (*deltas*)
//! for one stream. It is tentative if the stream's *host*, the server that orders it, has given it
//! a place but is not yet known to have it on disk. This file only reads.

use tidepost_queues::{Result, Store};
use tidepost_wire::StreamRef;

use crate::api::{Head, reading};
use crate::server::core::base::{Changed, Env};
use crate::server::core::history::broken;
use crate::server::core::peer::Peers;

/// The largest run that is kept in memory for the readers who wait on its stream.
const LARGEST_CACHED_RUN: u64 = 32 << 10;

/// The head of a stream's committed history. That includes commits which are not on disk yet.
pub(crate) fn committed_head(
    store: &Store,
    env: &Env,
    peers: &Peers,
    stream: &StreamRef,
) -> Result<Head> {
    let (state, bytes) = store.stream_state_and_bytes(stream)?;
    let max_delta = match peers.get(&stream.host) {
        Some(host) => host.queues.inbound.following().max_delta,
        None => (stream.host == *env.name()).then_some(env.settings.max_delta),
    };
    Ok(Head {
        broken: broken(store, stream)?.map(|broken| broken.reason),
        max_delta,
        bytes,
        is_copied: peers.is_copied(stream),
        missing: store.missing(stream)?,
        ..Head::of(stream.clone(), state)
    })
}

/// The head of a stream with its tentative runs. A paused server shows none of those.
pub(crate) fn tentative_head(
    store: &Store,
    env: &Env,
    peers: &Peers,
    stream: &StreamRef,
) -> Result<Head> {
    let mut head = committed_head(store, env, peers, stream)?;
    if let Some(host) = peers.get(&stream.host)
        && !store.paused()
    {
        // A run with a start of its own follows a gap, and does not continue what readers have.
        for inbound in host
            .queues
            .inbound
            .tentative(&stream.name)
            .take_while(|inbound| inbound.start.is_none())
        {
            head.state = inbound.state_after();
            head.tentative.push(inbound.run.clone());
        }
    }
    Ok(head)
}

/// The head of a stream just after a run that is on disk, whatever has been written since. A short
/// run's deltas are included, so that waiting readers need not fetch them.
///
/// The result is `None` if the change was not a run, if the run cannot be read, or if the stream
/// has since been broken (stopped by conflicting history), cut back or recreated. Readers must then
/// ask for the head themselves.
pub(crate) fn head_after_change(
    store: &Store,
    env: &Env,
    peers: &Peers,
    change: &Changed,
) -> Option<Head> {
    let (position, state) = change.newest.as_ref()?;
    let current = committed_head(store, env, peers, &change.stream).ok()?;
    let run = store.history_entry(*position).ok()??.run;
    let is_cached = run.payload.length() <= LARGEST_CACHED_RUN && state.life.is_some();
    let newest = if is_cached { reading::deltas_of(store, &run, true).ok()? } else { Vec::new() };

    let now_at = current.committed.mark.place;
    let was_at = state.mark.place;
    if current.broken.is_some() || now_at.index < was_at.index || now_at.since != was_at.since {
        return None;
    }
    Some(Head { committed: state.clone(), state: state.clone(), newest: newest.into(), ..current })
}
