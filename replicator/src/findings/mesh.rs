//! The rules for findings about peers that are reached through relays, which are servers that store
//! and forward, or by bundles, which are files that an operator carries.
//!
//! Such a peer has no *link* (direct connection), and that is no fault. What waits for it is only a
//! note, until it has waited for longer than both [`OVERDUE`] and the peer's `expect_offline`. The
//! rules only read a status snapshot and the settings, and return findings, each a cause with its
//! remedies.

use std::time::Duration;

use super::cause::{Cause, IndirectBacklog, IndirectPath, RelayPath};
use super::finding::{Finding, Severity};
use super::links::of_damage;
use super::remedy::Remedy;
use crate::api::{LinkState, PeerStatus, Settings, Status};

/// A wait for a peer with no link becomes a warning after this long, when the shipped alert fires.
const OVERDUE: Duration = Duration::from_secs(15 * 60);

/// One finding for each name in a peer's `via` (its list of first hops) that is not a relay. Such
/// settings are accepted, since the commands that make them may come in any order.
pub fn unused_relays(settings: &Settings) -> Vec<Finding> {
    let mut found = Vec::new();
    for (peer, configured) in &settings.peers {
        for relay in &configured.via {
            let remedy = match settings.peers.get(relay) {
                Some(known) if known.relay => continue,
                Some(_) => Remedy::MakeRelay { relay: relay.clone() },
                None => Remedy::AddRelay { relay: relay.clone() },
            };
            let is_peer = settings.peers.contains_key(relay);
            let cause = Cause::UnusedRelay { peer: peer.clone(), relay: relay.clone(), is_peer };
            let remedies = vec![remedy, Remedy::SetVia { peer: peer.clone() }];
            found.push(Finding::blocking(Severity::Warning, cause, remedies).about(peer));
        }
    }
    found
}

/// One finding for each peer that knows this server by a former key that is not known here.
///
/// A peer at which the key was once mistyped reports the same thing. So this is raised only while
/// there is a broken stream (one with two conflicting histories) or a refused signature that the
/// key could explain.
pub(super) fn of_former_keys(status: &Status) -> Vec<Finding> {
    let has_bad_seals = status.refused.iter().any(|refusals| refusals.reason == "bad_seal");
    if status.broken_count == 0 && !has_bad_seals {
        return Vec::new();
    }
    let finding = |peer: &PeerStatus| {
        let cause = Cause::UnknownFormerKey { peer: peer.name.clone() };
        let remedies = vec![
            Remedy::JoinAsReplacement {
                inviters: vec![peer.name.clone()],
                own_name: status.name.clone(),
            },
            Remedy::AddFormerKeys { keys: peer.forgotten_keys.clone() },
        ];
        Finding::blocking(Severity::Error, cause, remedies).about(&peer.name)
    };
    status.peers.iter().filter(|peer| !peer.forgotten_keys.is_empty()).map(finding).collect()
}

/// Reports a relay store that is four fifths full or more.
pub(super) fn of_relay_store(status: &Status) -> Option<Finding> {
    let used_bytes = status.relay.bytes;
    let limit_bytes = status.relay_limit_bytes;
    if used_bytes == 0 || used_bytes < limit_bytes - limit_bytes / 5 {
        return None;
    }
    let kept_for = status.peers.iter().filter(|peer| peer.relay.deltas > 0);
    let peers = kept_for.map(|peer| peer.name.clone()).collect();
    let cause = Cause::RelayStoreNearlyFull { used_bytes, limit_bytes };
    let remedies = vec![Remedy::RestoreLinks { peers }, Remedy::RaiseRelayLimit];
    Some(Finding::advisory(Severity::Warning, cause, remedies))
}

/// Reports an item that cannot pass through this relay, because it is larger than the whole limit.
pub(super) fn of_oversize_item(status: &Status) -> Option<Finding> {
    let bytes = status.relay_oversize_bytes?;
    let cause = Cause::TooLargeToRelay { bytes, limit_bytes: status.relay_limit_bytes };
    Some(Finding::advisory(Severity::Error, cause, vec![Remedy::RaiseRelayLimit]))
}

/// The finding about a peer that is reached through relays and has no link now.
pub(super) fn of_relayed_peer(status: &Status, peer: &PeerStatus) -> Option<Finding> {
    let (state, remedies) = diagnose_relay_path(status, peer);
    of_indirect_peer(peer, IndirectPath::Relay { via: peer.via.clone(), state }, remedies)
}

/// The finding about a peer that is reached by bundle and has no link now.
pub(super) fn of_bundled_peer(peer: &PeerStatus) -> Option<Finding> {
    let remedies = vec![Remedy::ExchangeBundles { peer: peer.name.clone() }];
    of_indirect_peer(peer, IndirectPath::Bundle, remedies)
}

/// Finds the first obstacle on the path through relays to `peer`, and the remedies for it.
fn diagnose_relay_path(status: &Status, peer: &PeerStatus) -> (RelayPath, Vec<Remedy>) {
    let name = || peer.name.clone();
    let Some(first_relay) = peer.via.first() else {
        return (RelayPath::NoFirstHop, vec![Remedy::SetVia { peer: name() }]);
    };
    if let Some(stream) = &peer.uncarried {
        let grant = Remedy::GrantRead { relay: first_relay.clone(), stream: stream.clone() };
        return (RelayPath::LacksGrant, vec![grant, Remedy::NarrowRead { peer: name() }]);
    }
    if peer.is_near {
        return (RelayPath::Open, vec![Remedy::Wait, Remedy::AskPeer { peer: name() }]);
    }
    let mut relays = status.peers.iter().filter(|relay| peer.via.contains(&relay.name));
    if relays.any(|relay| relay.link == LinkState::Up) {
        let ask_relays = Remedy::AskRelays { relays: peer.via.clone() };
        return (RelayPath::NoOnwardPath, vec![Remedy::Wait, ask_relays]);
    }
    (RelayPath::NoLink, vec![Remedy::Wait])
}

/// The finding about a peer with no link. `remedies` are those for a backlog on `path`.
fn of_indirect_peer(
    peer: &PeerStatus,
    path: IndirectPath,
    mut remedies: Vec<Remedy>,
) -> Option<Finding> {
    if let Some(damage) = of_damage(peer) {
        return Some(damage);
    }
    let waiting = peer.waiting();
    if waiting.deltas == 0 && !peer.behind {
        // An operator who gave the peer an address as well may believe that it has a link.
        let error = peer.last_error.clone().filter(|_| peer.retry_in.is_some())?;
        let cause = Cause::DirectLinkDown { peer: peer.name.clone(), path, error };
        return Some(
            Finding::advisory(Severity::Note, cause, vec![Remedy::Wait]).about(&peer.name),
        );
    }
    let mut severity = Severity::Note;
    if waiting.oldest.is_some_and(|oldest| oldest > OVERDUE.max(peer.expect_offline)) {
        severity = Severity::Warning;
        remedies.push(Remedy::ExpectOffline { peer: peer.name.clone() });
    }
    let backlog = IndirectBacklog {
        peer: peer.name.clone(),
        path,
        heard: peer.heard,
        is_live: peer.live,
        waiting,
        relayed: peer.relayed,
        error: peer.last_error.clone(),
    };
    Some(Finding::blocking(severity, Cause::IndirectBacklog(backlog), remedies).about(&peer.name))
}
