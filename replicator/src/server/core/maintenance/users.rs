//! Keeping a stream that expires when idle alive while other servers use it.
//!
//! Only the stream's *host*, the server that orders its writes, keeps its deadline. Its *users* are
//! the peers that have written or read it. [`report_read`] passes a read on any server to the host,
//! and [`wait_for_users`] runs at the host.
//!
//! A stream is idle only if its users have been idle too, and their writes and reads may be waiting
//! behind a cut link. So a stream whose deadline has passed lives on until each user is *caught
//! up*: the host has received all that the peer did up to the deadline. The host stops waiting for
//! a peer that has been away for longer than it is expected to be.

use std::time::Duration;

use tidepost_queues::{HostTables, Result, SteadyTime, Store};
use tidepost_wire::{Capabilities, StreamName, StreamRef};

use crate::server::core::base::{Effects, Env};
use crate::server::core::host::{note_read, users_of};
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::{Peer, Peers};

/// How long a peer with no `expect_offline` setting is waited for.
const DEFAULT_ABSENCE: Duration = Duration::from_secs(7 * 24 * 3600);
/// The time to a waiting stream's next check is the time that it has waited, divided by this.
const RECHECK_DIVISOR: u32 = 8;
/// The shortest time between two checks of a waiting stream.
const SHORTEST_RECHECK: Duration = Duration::from_millis(20);
/// The longest time between two checks of a waiting stream.
const LONGEST_RECHECK: Duration = Duration::from_secs(600);

/// Passes a read on this server to the stream's host, where it extends the stream's life.
pub(crate) fn report_read(
    tables: &mut HostTables,
    env: &Env,
    peers: &mut Peers,
    mesh: &mut Mesh,
    stream: StreamRef,
) -> Result<()> {
    match peers.get_mut(&stream.host) {
        Some(host) if host.queues.is_meshed && host.exchange().is_none() => {
            mesh.renew(env, &stream)
        }
        Some(host) => host.queues.renewals.add(stream.name),
        None if stream.host == *env.name() && !env.is_read_only() => {
            note_read(tables, env, &stream.name, &stream.host)?;
        }
        None => {}
    }
    Ok(())
}

/// Asks the users of a stream whose deadline has passed to catch up, and gives the time until the
/// stream's next check. Zero means that no user is waited for, so the stream has expired.
pub(super) fn wait_for_users(
    store: &Store,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
    mesh: &Mesh,
    stream: &StreamName,
    deadline: SteadyTime,
) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    for (user, used_at) in users_of(store, env, stream)? {
        if let Some(peer) = peers.get_mut(&user) {
            longest = longest.max(wait_for_user(store, env, out, peer, mesh, used_at, deadline)?);
        }
    }
    let recheck = env.steady().since(deadline) / RECHECK_DIVISOR;
    Ok(longest.min(recheck.clamp(SHORTEST_RECHECK, LONGEST_RECHECK)))
}

/// Moves one user towards being caught up, and gives the longest that it is still waited for.
fn wait_for_user(
    store: &Store,
    env: &Env,
    out: &mut Effects,
    peer: &mut Peer,
    mesh: &Mesh,
    used_at: SteadyTime,
    deadline: SteadyTime,
) -> Result<Duration> {
    let now = env.steady();
    let heard_on_link = peer.heard_at().map(|at| now.before(env.elapsed() - at));
    let heard_by_relay = mesh.heartbeat_age(env, &peer.queues.peer).map(|age| now.before(age));
    let can_flush = peer.capabilities().is_some_and(|link| link.contains(Capabilities::FLUSH));
    // To flush is to send all that is queued and then say so. A peer that cannot be asked to flush
    // is judged by its signs of life and its known backlog.
    match peer.exchange_mut() {
        Some(exchange) if can_flush => exchange.ask_to_flush(env, out, deadline),
        Some(exchange) => {
            let has_backlog = exchange.has_backlog(store)?;
            peer.queues.catch_up.infer(now, heard_on_link.unwrap_or_default(), has_backlog);
        }
        None => {
            let has_backlog = mesh.has_backlog(env, &peer.queues.peer);
            peer.queues.catch_up.infer(now, heard_by_relay.unwrap_or_default(), has_backlog);
        }
    }
    if peer.queues.catch_up.through >= deadline {
        return Ok(Duration::ZERO);
    }
    // A peer with a link is not away, so the wait for it has no limit.
    if peer.exchange().is_some() {
        return Ok(Duration::MAX);
    }
    // A peer that has not been heard since this server started may have been there until that
    // start, or until the deadline.
    let heard_at =
        heard_on_link.max(heard_by_relay).unwrap_or(deadline.min(env.clock.started_at()));
    let expected = peer.queues.settings.expect_offline;
    let may_be_away = if expected.is_zero() { DEFAULT_ABSENCE } else { expected };
    Ok(heard_at.max(used_at).after(may_be_away).since(now))
}
