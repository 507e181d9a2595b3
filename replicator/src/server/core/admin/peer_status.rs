//! Building the part of the status that describes one peer: its link, and the queues to it.
//!
//! A peer may be reached over its *link* (a direct connection), through the *mesh* of relays and
//! bundle files, or both, so the figures combine what the [`Peer`] and the [`Mesh`] know. This file
//! only reads.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{Result, Store};
use tidepost_wire::{PublicKey, ServerName};

use super::depth::{SentLogDepths, depth_of};
use super::trust::Trust;
use crate::api::{Depth, PeerStatus};
use crate::server::core::base::Env;
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::{Peer, Peers};

/// The status of `peer`. `relay` is what this server stores as a relay, by destination.
pub(super) fn status_of_peer(
    store: &Store,
    env: &Env,
    peers: &Peers,
    mesh: &Mesh,
    trust: &Trust,
    peer: &Peer,
    relay: &BTreeMap<ServerName, Depth>,
) -> Result<PeerStatus> {
    let now = env.elapsed();
    let queues = &peer.queues;
    let name = &queues.peer;
    let SentLogDepths { outbound, unsettled } =
        SentLogDepths::of(store, &queues.outbox, env.steady())?;
    let cursors = queues.outbox.cursors();
    let oldest_kept = queues.outbox.oldest_kept(store)?;
    let (lag, lag_since) = queues.lag.waiting();
    let sender = peer.exchange().map(|exchange| exchange.sender());
    let expire_after = queues.settings.link.expire_after;
    let silence = silence_of(env, mesh, peer);
    let is_behind =
        || peer.is_behind(now - env.opened_at) || mesh.is_behind(env, &peers.present, name);
    let lags_without_link = lag.deltas > 0 && sender.is_none();
    // A peer that has been heard under its present key since the claim has not been lost.
    let claim = trust.claim_to(name);
    let claim = claim.filter(|claim| silence.is_none_or(|age| age >= now - claim.heard_at));
    Ok(PeerStatus {
        name: name.clone(),
        link: peer.state(),
        key: queues.settings.key,
        claimed_key: claim.map(|claim| claim.key),
        forgotten_keys: forgotten_keys(env, peer),
        uncarried: if lags_without_link { mesh.uncarried(env, name) } else { None },
        live: silence.is_some_and(|age| age < expire_after),
        heard: silence.map(|age| age.min(expire_after)),
        via: env.settings.via(name).cloned().collect(),
        is_near: queues.is_near_by_relay,
        is_bundled: mesh.is_bundled(name),
        relayed: cursors.relayed.saturating_sub(cursors.acked.deltas).min(outbound.deltas),
        relay: relay.get(name).copied().unwrap_or_default(),
        down_for: peer.down_for(now),
        expect_offline: queues.settings.expect_offline,
        outbound,
        unsettled,
        outcome_wait: queues.outbox.outcome_wait(now),
        kept: depth_of(cursors.kept(), oldest_kept, env.steady()),
        is_kept_cut_short: queues.outbox.is_kept_cut_short(env),
        follower_lag: depth_of(lag, lag_since, env.steady()),
        lag_known: queues.lag.goal(store).is_some(),
        behind: env.has_links() && is_behind(),
        drain_per_s: queues.drained.per_s(now),
        in_flight: sender.map_or(0, |sender| sender.in_flight()),
        window: sender.map_or(0, |sender| sender.window()),
        window_bytes: sender.map_or(0, |sender| sender.window_bytes()),
        ack_delay: sender.and_then(|sender| sender.ack_delay()),
        retry_in: peer.retry_at().filter(|_| env.has_links()).map(|due| due.saturating_sub(now)),
        lacks: peer.capabilities().map(|on_link| on_link.complement().names()),
        twins: peer.twin_statuses(env),
        full_streams: peer.exchange().map_or_else(Vec::new, |link| link.full_streams().to_vec()),
        is_erasing: !store.owed_erasures(name, None, 1)?.is_empty(),
        has_damage: peer.exchange().is_some_and(|exchange| exchange.damage().is_some())
            || mesh.damage(name).is_some(),
        repairs: mesh.repairs_from(name),
        repeated_fault: peer.repeated_fault(now).or_else(|| mesh.repeated_fault(now, name)),
        last_error: mesh.damage(name).cloned().or_else(|| peer.last_error(store, env)),
    })
}

/// The time since the peer was last heard, on its link or by a relayed heartbeat.
fn silence_of(env: &Env, mesh: &Mesh, peer: &Peer) -> Option<Duration> {
    let on_link = peer.heard_at().map(|heard_at| env.elapsed() - heard_at);
    let by_relay = mesh.heartbeat_age(env, &peer.queues.peer);
    on_link.into_iter().chain(by_relay).min()
}

/// The keys that the peer says this server once had, and of which this server has no record.
fn forgotten_keys(env: &Env, peer: &Peer) -> Vec<PublicKey> {
    let known = env.keys.of(env.name());
    peer.queues.our_former_keys.iter().filter(|key| !known.contains(key)).copied().collect()
}
