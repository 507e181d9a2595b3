//! Gathers all of a server's *findings*: its diagnosed problems, each with a cause and remedies. It
//! also holds the rules about the server as a whole: its disk, the quotas of its queues, its *dead
//! letters* (accepted writes that did not commit), and whether it is paused or stopped.
//!
//! The rules only read a status snapshot and the settings. Their counts are of *deltas*, atomic
//! writes that are queued for a stream's *host*, the server that orders them. Findings of equal
//! severity stay in the order in which they are gathered here, which users see.

use tidepost_wire::ServerName;

use super::cause::Cause;
use super::finding::{Finding, Severity};
use super::remedy::Remedy;
use super::route::Route;
use super::{files, history, links, mesh};
use crate::api::{DeadLetters, Depth, FormerPeer, Health, LinkState, PeerStatus, Settings, Status};

/// All findings about a server, worst first.
///
/// `is_running` is false for a stopped server whose data a command has opened. Such a server has no
/// links, so their being down is not reported.
pub fn of_server(status: &Status, settings: &Settings, is_running: bool) -> Vec<Finding> {
    let mut found = Vec::new();
    found.extend(of_disk(status, settings));
    found.extend(history::of_recovery(status, settings, is_running));
    found.extend(of_pause(status));
    if !is_running {
        found.extend(of_stopped_server(status, settings));
    }
    found.extend(status.former_peers.iter().map(of_former_peer));
    // While the data is closed, every link shows as down and the queues' sizes are old.
    if status.is_current {
        for peer in &status.peers {
            found.extend(links::of_twins(peer));
            found.extend(links::of_claimed_key(peer));
            found.extend(of_path(status, settings, peer, is_running));
            found.extend(of_quota(status, &peer.name, peer.outbound + peer.unsettled));
            found.extend(of_kept(peer, settings));
        }
        // Deltas for the streams hosted here skip the outbound queue, and have the same quota.
        let own = status.inbound_from.get(&status.name).copied().unwrap_or_default();
        found.extend(of_quota(status, &status.name, own));
    }
    found.extend(mesh::unused_relays(settings));
    found.extend(mesh::of_former_keys(status));
    found.extend(mesh::of_relay_store(status));
    found.extend(mesh::of_oversize_item(status));
    found.extend(status.dead.iter().map(of_dead_letters));
    found.extend(history::of_streams(status));
    found.extend(files::of_files(&status.disk));
    found.sort_by_key(|finding| finding.severity);
    found
}

/// Applies the rule that fits the way in which the peer is reached.
fn of_path(
    status: &Status,
    settings: &Settings,
    peer: &PeerStatus,
    is_running: bool,
) -> Option<Finding> {
    let is_refused_twin = peer.twins.iter().any(|twins| twins.refused.is_this_one);
    if peer.link == LinkState::Refused && is_refused_twin {
        // The finding about the twin already says why the link is refused.
        return None;
    }
    if peer.link != LinkState::Refused
        && let Some(finding) = links::of_repeated_fault(peer)
    {
        return Some(finding);
    }
    let is_down = peer.link == LinkState::Down;
    match Route::of(peer, settings) {
        Route::Relay if is_down && is_running => mesh::of_relayed_peer(status, peer),
        Route::Bundle if is_down => mesh::of_bundled_peer(peer),
        _ if is_running || peer.link == LinkState::Held => links::of_link(status, settings, peer),
        _ => None,
    }
}

fn of_disk(status: &Status, settings: &Settings) -> Option<Finding> {
    let is_current = status.is_current;
    let reserve_bytes =
        Settings::chosen(settings.min_free_disk).unwrap_or(0).max(status.reserve_bytes);
    match &status.health {
        Health::DiskFull => {
            let cause =
                Cause::DiskFull { free_bytes: status.free_bytes, reserve_bytes, is_current };
            Some(Finding::blocking(Severity::Error, cause, vec![Remedy::FreeDisk]))
        }
        Health::Failed(error) => {
            let cause = Cause::DiskFailed { error: error.clone(), is_current };
            let remedies = vec![Remedy::CheckDisk, Remedy::RestoreBackup];
            Some(Finding::blocking(Severity::Error, cause, remedies))
        }
        _ if !is_current => {
            Some(Finding::blocking(Severity::Warning, Cause::Reopening, vec![Remedy::Wait]))
        }
        _ => {
            // Kept deltas give way to new data, so their space is as good as free.
            let kept: u64 = status.peers.iter().map(|peer| peer.kept.bytes).sum();
            let is_low = |free: &u64| free.saturating_add(kept) / 2 < status.reserve_bytes;
            let free_bytes = status.free_bytes.filter(is_low)?;
            let cause = Cause::DiskLow { free_bytes, reserve_bytes };
            Some(Finding::advisory(Severity::Warning, cause, vec![Remedy::FreeDisk]))
        }
    }
}

fn of_pause(status: &Status) -> Option<Finding> {
    let cause = Cause::Paused { inbound: status.inbound };
    status.paused.then(|| Finding::blocking(Severity::Warning, cause, vec![Remedy::Resume]))
}

/// Reports the deltas that starting the server would move. A start does not move those that wait
/// for a bundle.
fn of_stopped_server(status: &Status, settings: &Settings) -> Option<Finding> {
    let linked = status.peers.iter().filter(|peer| Route::of(peer, settings) != Route::Bundle);
    let deltas = status.inbound.deltas + linked.map(|peer| peer.waiting().deltas).sum::<u64>();
    if deltas == 0 {
        return None;
    }
    let remedies = vec![Remedy::StartServer, Remedy::Drain];
    Some(Finding::blocking(Severity::Warning, Cause::Stopped { deltas }, remedies))
}

fn of_former_peer(former: &FormerPeer) -> Finding {
    let peer = &former.name;
    let cause = Cause::FormerPeer { peer: peer.clone(), deltas: former.deltas() };
    let remedies =
        vec![Remedy::AddPeer { peer: peer.clone() }, Remedy::RemovePeer { peer: peer.clone() }];
    Finding::blocking(Severity::Warning, cause, remedies).about(peer)
}

/// Reports a host for which `queued` and the dead letters together fill four fifths of the quota.
fn of_quota(status: &Status, host: &ServerName, queued: Depth) -> Option<Finding> {
    let used_bytes = queued.bytes + status.dead_for(host).bytes;
    let limit_bytes = status.outbound_limit_bytes;
    if used_bytes < limit_bytes - limit_bytes / 5 {
        return None;
    }
    let remedies = vec![
        Remedy::Wait,
        Remedy::RaiseOutboundLimit,
        Remedy::ShowQueueShape { host: Some(host.clone()) },
    ];
    let finding = if used_bytes >= limit_bytes {
        let cause = Cause::QueueFull { host: host.clone(), used_bytes, limit_bytes };
        Finding::advisory(Severity::Error, cause, remedies)
    } else {
        let cause = Cause::QueueNearlyFull { host: host.clone(), used_bytes, limit_bytes };
        Finding::advisory(Severity::Warning, cause, remedies)
    };
    Some(finding.about(host))
}

/// Reports a host whose kept deltas, which could restore it, reach back less far than was set.
fn of_kept(host: &PeerStatus, settings: &Settings) -> Option<Finding> {
    if !host.is_kept_cut_short {
        return None;
    }
    let keep_sent = settings.keep_sent;
    let cause = Cause::KeptCutShort { host: host.name.clone(), reach: host.kept.oldest, keep_sent };
    let remedies = vec![Remedy::FreeDisk, Remedy::BackUpHost { host: host.name.clone() }];
    Some(Finding::advisory(Severity::Note, cause, remedies).about(&host.name))
}

fn of_dead_letters(dead: &DeadLetters) -> Finding {
    let remedies = vec![
        Remedy::ListDeadLetters,
        Remedy::ShowDelta { id: dead.oldest },
        Remedy::RequeueDeadLetters { host: dead.host.clone() },
    ];
    Finding::advisory(Severity::Warning, Cause::DeadLetters(dead.clone()), remedies)
        .about(&dead.host)
}
