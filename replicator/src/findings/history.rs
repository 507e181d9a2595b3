//! The rules that diagnose problems with a server's stored records. They only read a status
//! snapshot and the settings, and return findings, each a cause with its remedies.
//!
//! - A *recovery*: the server may have lost data, and waits to take it back from its peers.
//! - A *broken* stream: it has two conflicting histories, and commits nothing until it is repaired.
//! - A *gap*: a range of records that this server's copy lacks and will never get.
//! - A blocked *trim*: a retention rule calls for deleting old records, and they cannot go yet.
//!
//! The remedies depend on whether this server is the stream's *host*, which orders its writes, or a
//! *follower*, which keeps a copy.

use std::collections::BTreeMap;

use tidepost_queues::Loss;
use tidepost_wire::{ServerName, StreamRef};

use super::cause::Cause;
use super::finding::{Finding, Severity};
use super::remedy::Remedy;
use super::route::Route;
use crate::api::{FullStreams, LinkState, PeerStatus, Settings, Status};

/// The most broken streams, and the most awaited peers, that get a finding of their own. The limit
/// keeps a status readable when thousands of streams are affected.
pub const MAX_NAMED: usize = 5;

/// The finding about a recovery, followed by notes on the awaited peers that have no direct link.
pub(super) fn of_recovery(status: &Status, settings: &Settings, is_running: bool) -> Vec<Finding> {
    let Some(recovery) = &status.recovering else { return Vec::new() };
    let awaited = &recovery.awaited;
    let cause = Cause::Recovering {
        loss: recovery.cause,
        awaited: awaited.clone(),
        progress: recovery.progress,
        is_running,
    };
    if awaited.is_empty() {
        return vec![Finding::blocking(Severity::Warning, cause, vec![Remedy::Wait])];
    }
    let meet_peers = if is_running {
        Remedy::RestoreLinks { peers: awaited.clone() }
    } else {
        Remedy::StartServer
    };
    let remedies = vec![meet_peers, Remedy::FinishRecovery];
    let mut found = vec![Finding::blocking(Severity::Error, cause, remedies)];
    found.extend(of_awaited_strangers(status, settings, awaited));
    if recovery.cause == Some(Loss::Replaced) {
        found.extend(of_unheard_peers(status, awaited));
    }
    let named = status.peers.iter().filter(|peer| awaited.contains(&peer.name)).take(MAX_NAMED);
    found.extend(named.filter_map(|peer| of_awaited_peer(peer, settings)));
    found
}

/// The finding about the awaited servers that are not peers, which an invite has named.
fn of_awaited_strangers(
    status: &Status,
    settings: &Settings,
    awaited: &[ServerName],
) -> Option<Finding> {
    let is_stranger = |name: &&ServerName| {
        !settings.peers.contains_key(name) && status.peers.iter().all(|peer| peer.name != **name)
    };
    let servers: Vec<_> = awaited.iter().filter(is_stranger).cloned().collect();
    if servers.is_empty() {
        return None;
    }
    let join =
        Remedy::JoinAsReplacement { inviters: servers.clone(), own_name: status.name.clone() };
    Some(Finding::blocking(Severity::Error, Cause::RecoveryAwaitsStrangers { servers }, vec![join]))
}

/// The finding about the awaited peers that have not been heard since this server got a new key.
fn of_unheard_peers(status: &Status, awaited: &[ServerName]) -> Option<Finding> {
    let key = status.new_key?.into();
    let unheard = status.peers.iter().filter(|peer| peer.heard.is_none());
    let peers: Vec<_> =
        unheard.map(|peer| peer.name.clone()).filter(|name| awaited.contains(name)).collect();
    if peers.is_empty() {
        return None;
    }
    let set_key = Remedy::SetKeyAt { peers: peers.clone(), own_name: status.name.clone(), key };
    Some(Finding::blocking(Severity::Warning, Cause::PeersMayLackKey { peers }, vec![set_key]))
}

/// A note on an awaited peer for which bringing up a link is not the remedy.
fn of_awaited_peer(peer: &PeerStatus, settings: &Settings) -> Option<Finding> {
    let name = || peer.name.clone();
    let configured = settings.peers.get(&peer.name);
    let (route, remedies) = if !peer.via.is_empty() {
        let grant = Remedy::GrantReadLike { relays: peer.via.clone(), follower: name() };
        (Route::Relay, vec![grant, Remedy::ExchangeBundles { peer: name() }])
    } else if peer.is_bundled {
        (Route::Bundle, vec![Remedy::ExchangeBundles { peer: name() }])
    } else if configured
        .is_some_and(|configured| configured.relay && configured.addresses.is_empty())
    {
        // A relay that is several hops away never connects, and holds nothing to take back.
        (Route::Direct, vec![Remedy::FinishRecovery])
    } else {
        return None;
    };
    let cause = Cause::RecoveryAwaitsDistantPeer { peer: name(), route };
    Some(Finding::advisory(Severity::Note, cause, remedies).about(&peer.name))
}

/// The findings about broken streams, repairs, gaps, blocked trims and full streams, in that order.
pub(super) fn of_streams(status: &Status) -> Vec<Finding> {
    let named = status.broken.iter().take(MAX_NAMED);
    let mut found: Vec<_> = named.map(|stream| of_broken_stream(status, stream)).collect();
    let unnamed = status.broken_count.saturating_sub(MAX_NAMED as u64);
    if unnamed > 0 {
        let cause = Cause::MoreBrokenStreams { count: unnamed };
        found.push(Finding::advisory(Severity::Error, cause, vec![Remedy::ListStreams]));
    }
    found.extend(status.peers.iter().flat_map(of_repairs));
    if !status.streams_with_gaps.is_empty() {
        let streams = status.streams_with_gaps.clone();
        let remedies = vec![Remedy::ListGaps, Remedy::TrimPastGaps { streams: streams.clone() }];
        found.push(Finding::advisory(Severity::Warning, Cause::Gaps { streams }, remedies));
    }
    let mut blocked = BTreeMap::<Option<&ServerName>, Vec<StreamRef>>::new();
    for trim in &status.held_trims {
        blocked.entry(trim.follower.as_ref()).or_default().push(trim.stream.clone());
    }
    // The finding about full streams says all that this one would.
    blocked.retain(|follower, _| {
        !status.full_streams.iter().any(|full| full.follower.as_ref() == *follower)
    });
    found
        .extend(blocked.into_iter().map(|(follower, streams)| of_blocked_trims(follower, streams)));
    found.extend(status.full_streams.iter().map(of_full_streams));
    found.extend(status.peers.iter().filter_map(of_full_streams_at));
    found
}

fn of_broken_stream(status: &Status, broken: &StreamRef) -> Finding {
    let stream = || broken.clone();
    let unlinked = status.peers.iter().filter(|peer| peer.link != LinkState::Up);
    let mut repairs = unlinked.flat_map(|peer| &peer.repairs);
    let is_being_repaired = repairs.any(|it| it.stream == *broken && it.failure.is_none());
    let remedies = if is_being_repaired {
        vec![Remedy::Wait]
    } else if broken.host == status.name {
        vec![
            Remedy::Verify,
            Remedy::RepairFromFollower { stream: stream() },
            Remedy::AcceptLoss { stream: stream() },
        ]
    } else {
        vec![
            Remedy::Verify,
            Remedy::RepairHostFrom { stream: stream(), follower: status.name.clone() },
            Remedy::RepairFromHost { stream: stream() },
        ]
    };
    let cause = Cause::BrokenStream { stream: stream() };
    Finding::blocking(Severity::Error, cause, remedies).about(&broken.host)
}

/// The findings about the repairs from `peer` through relays or bundles.
fn of_repairs(peer: &PeerStatus) -> Vec<Finding> {
    let mut found = Vec::new();
    let mut streams = Vec::new();
    for repair in &peer.repairs {
        let stream = repair.stream.clone();
        match repair.failure.clone() {
            None => streams.push(stream),
            Some(error) if found.len() < MAX_NAMED => {
                let remedies = vec![Remedy::Verify, Remedy::RepairDamage];
                let cause = Cause::RepairFailed { stream, error };
                found.push(Finding::advisory(Severity::Warning, cause, remedies).about(&peer.name));
            }
            Some(_) => {}
        }
    }
    if !streams.is_empty() {
        let remedies = match peer.via[..] {
            _ if peer.link == LinkState::Up => vec![Remedy::Verify, Remedy::RepairDamage],
            [] => vec![Remedy::ExchangeBundles { peer: peer.name.clone() }],
            _ => vec![Remedy::Wait],
        };
        let cause = Cause::RepairsAwaitPeer { peer: peer.name.clone(), streams };
        found.push(Finding::advisory(Severity::Note, cause, remedies).about(&peer.name));
    }
    found
}

/// The finding about streams hosted here whose blocked trims have used up their room.
fn of_full_streams(full: &FullStreams) -> Finding {
    let mut finding = of_blocked_trims(full.follower.as_ref(), full.streams.clone());
    finding.severity = Severity::Error;
    finding.cause = Cause::StreamsFull(full.clone());
    finding.remedies.push(Remedy::RaiseUntrimmedLimit);
    finding
}

/// The finding about the streams for which `host` has told this server to refuse writes.
fn of_full_streams_at(host: &PeerStatus) -> Option<Finding> {
    if host.full_streams.is_empty() {
        return None;
    }
    let streams = host.full_streams.iter().map(|name| name.at(&host.name)).collect();
    let remedies = vec![Remedy::AskPeer { peer: host.name.clone() }];
    let finding =
        Finding::advisory(Severity::Error, Cause::StreamsFullAtHost { streams }, remedies);
    Some(finding.about(&host.name))
}

/// The finding about the streams whose trim waits for `follower`, or with `None` for a repair.
fn of_blocked_trims(follower: Option<&ServerName>, streams: Vec<StreamRef>) -> Finding {
    let Some(follower) = follower else {
        let remedies = vec![Remedy::Verify, Remedy::RepairDamage];
        return Finding::advisory(
            Severity::Warning,
            Cause::TrimBlockedByDamage { streams },
            remedies,
        );
    };
    let remedies = vec![Remedy::Wait, Remedy::ForceTrim { streams: streams.clone() }];
    let cause = Cause::TrimBlockedByFollower { follower: follower.clone(), streams };
    Finding::advisory(Severity::Warning, cause, remedies).about(follower)
}
