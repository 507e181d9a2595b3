//! The rules that diagnose the *link*, the direct connection to one peer: why it is not up, or why
//! its queues of *deltas* (atomic writes) do not drain although it is. *Twins*, which are two
//! running copies of one server's directory, are reported here too, since they compete for a link.
//!
//! The rules only read a status snapshot and the settings, and return findings, each a cause with
//! its remedies. A link that is down or stalled is only a note while the peer has been away for
//! less than its `expect_offline` setting.

use std::time::Duration;

use super::cause::{Cause, Outage};
use super::finding::{Finding, Severity};
use super::remedy::Remedy;
use super::route::is_dialled;
use crate::api::{LinkState, PeerStatus, Settings, Status};

/// A queue whose oldest delta has waited this long is a backlog.
const BACKLOG_AGE: Duration = Duration::from_secs(60);
/// A peer normally says whether a delta committed within one sync of acking it, so an outcome that
/// takes this long is overdue.
const OUTCOME_OVERDUE: Duration = Duration::from_secs(10);
/// A link that has been down for less than this may only be reconnecting.
const RECONNECT_TIME: Duration = Duration::from_secs(5);
/// A backlog that drains by fewer deltas a second than this counts as making no progress.
const MIN_DRAIN_PER_S: f64 = 0.1;

/// One finding for each pair of twins that competes for the link to `peer`.
pub(super) fn of_twins(peer: &PeerStatus) -> impl Iterator<Item = Finding> {
    peer.twins.iter().map(|twins| {
        let cause = Cause::Twin { peer: peer.name.clone(), twins: twins.clone() };
        let remedies = vec![Remedy::StopTwin { server: twins.server.clone() }];
        // The copy that keeps the link goes on draining its queues.
        let finding = if twins.refused.is_this_one {
            Finding::blocking(Severity::Error, cause, remedies)
        } else {
            Finding::advisory(Severity::Error, cause, remedies)
        };
        finding.about(&peer.name)
    })
}

/// The finding that a server with another key says it has replaced `peer`, if one does.
pub(super) fn of_claimed_key(peer: &PeerStatus) -> Option<Finding> {
    let key = peer.claimed_key?.into();
    let cause = Cause::KeyClaimed { peer: peer.name.clone() };
    let remedies = vec![Remedy::SetKeyIfConfirmed { peer: peer.name.clone(), key }];
    Some(Finding::advisory(Severity::Warning, cause, remedies).about(&peer.name))
}

/// The finding that the exchanges with `peer` keep failing, if they do. Waiting does not cure that,
/// so the peer's `expect_offline` does not count.
pub(super) fn of_repeated_fault(peer: &PeerStatus) -> Option<Finding> {
    let name = || peer.name.clone();
    let fault = peer.repeated_fault.clone()?;
    let cause = Cause::RepeatedFault { peer: name(), fault, retry_in: peer.retry_in };
    let remedies = vec![Remedy::AskPeer { peer: name() }, Remedy::RetryPeer { peer: name() }];
    Some(Finding::blocking(Severity::Error, cause, remedies).about(&peer.name))
}

/// The finding about the link to `peer`, unless that link is up and keeps pace.
pub(super) fn of_link(status: &Status, settings: &Settings, peer: &PeerStatus) -> Option<Finding> {
    let name = || peer.name.clone();
    let is_dialled = is_dialled(peer, settings);
    let finding = match peer.link {
        LinkState::Up => of_open_link(status, peer)?,
        LinkState::Held => {
            let waiting = peer.waiting();
            let severity = if waiting.deltas > 0 { Severity::Warning } else { Severity::Note };
            let cause = Cause::LinkHeld { peer: name(), waiting };
            Finding::blocking(severity, cause, vec![Remedy::ReleasePeer { peer: name() }])
        }
        LinkState::Refused => {
            let own_name = status.name.clone();
            let remedies = vec![match status.new_key {
                Some(key) => Remedy::SetKeyAt { peers: vec![name()], own_name, key: key.into() },
                None => Remedy::SendKey { peer: name(), own_name },
            }];
            Finding::blocking(Severity::Error, Cause::LinkRefused(outage(peer)), remedies)
        }
        LinkState::Stalled => {
            let severity = outage_severity(peer, is_dialled);
            let remedies =
                vec![Remedy::AskPeer { peer: name() }, Remedy::RetryPeer { peer: name() }];
            Finding::blocking(severity, Cause::LinkStalled(outage(peer)), remedies)
        }
        LinkState::Down => {
            let severity = outage_severity(peer, is_dialled);
            let remedies = down_link_remedies(peer, is_dialled);
            Finding::blocking(severity, Cause::LinkDown(outage(peer)), remedies)
        }
    };
    Some(finding.about(&peer.name))
}

/// The finding that something for `peer` is damaged on the disk here, if it is.
pub(super) fn of_damage(peer: &PeerStatus) -> Option<Finding> {
    let error = peer.last_error.clone().filter(|_| peer.has_damage)?;
    let remedies = vec![Remedy::Verify, Remedy::RepairDamage, Remedy::DropDamagedDelta];
    Some(Finding::blocking(Severity::Error, Cause::Damage { error }, remedies).about(&peer.name))
}

fn outage(peer: &PeerStatus) -> Outage {
    Outage {
        peer: peer.name.clone(),
        duration: peer.down_for.unwrap_or_default(),
        error: peer.last_error.clone(),
        waiting: peer.waiting(),
        retry_in: peer.retry_in,
        expect_offline: peer.expect_offline,
    }
}

/// How long the peer has been away. A restart resets `down_for`, but not the age of what waits.
fn away_for(peer: &PeerStatus) -> Duration {
    peer.down_for.unwrap_or_default().max(peer.waiting().oldest.unwrap_or_default())
}

fn outage_severity(peer: &PeerStatus, is_dialled: bool) -> Severity {
    let away_for = away_for(peer);
    let is_idle = peer.waiting().deltas == 0;
    // Such a peer may be one that this server only relays for, or one that awaits its first bundle.
    let may_need_no_link = is_idle && !is_dialled && peer.last_error.is_none();
    if away_for < peer.expect_offline || may_need_no_link {
        Severity::Note
    } else if away_for < RECONNECT_TIME || is_idle {
        Severity::Warning
    } else {
        Severity::Error
    }
}

fn down_link_remedies(peer: &PeerStatus, is_dialled: bool) -> Vec<Remedy> {
    let name = || peer.name.clone();
    if away_for(peer) < peer.expect_offline {
        vec![Remedy::Wait]
    } else if is_dialled {
        vec![Remedy::CheckPeer { peer: name() }, Remedy::RetryPeer { peer: name() }]
    } else if peer.last_error.is_none() {
        // The peer has never connected, so it may be meant to have no link at all.
        vec![
            Remedy::LetPeerDial { peer: name() },
            Remedy::SetVia { peer: name() },
            Remedy::ExchangeBundles { peer: name() },
            Remedy::AskPeer { peer: name() },
        ]
    } else {
        vec![Remedy::LetPeerDial { peer: name() }, Remedy::AskPeer { peer: name() }]
    }
}

/// Why the queues of a link that is up do not drain, or drain slowly.
fn of_open_link(status: &Status, peer: &PeerStatus) -> Option<Finding> {
    if let Some(damage) = of_damage(peer) {
        return Some(damage);
    }
    let name = || peer.name.clone();
    let ask_peer = Remedy::AskPeer { peer: name() };
    if let Some(error) = &peer.last_error {
        let cause = Cause::LinkError { error: error.clone() };
        return Some(Finding::blocking(Severity::Warning, cause, vec![ask_peer]));
    }
    if peer.outcome_wait.is_some_and(|wait| wait >= OUTCOME_OVERDUE) {
        let cause = Cause::OutcomesOverdue { peer: name(), unsettled: peer.unsettled };
        return Some(Finding::blocking(Severity::Warning, cause, vec![ask_peer]));
    }
    // A recovering server sends no history, and counts all that comes back as waiting to be sent.
    if status.recovering.is_some() && peer.outbound.deltas == 0 {
        return None;
    }
    let waiting = peer.waiting();
    let oldest = waiting.oldest.filter(|oldest| *oldest >= BACKLOG_AGE)?;
    if peer.drain_per_s < MIN_DRAIN_PER_S {
        let cause = Cause::NoProgress { peer: name(), waiting };
        return Some(Finding::blocking(Severity::Warning, cause, vec![ask_peer, Remedy::Wait]));
    }
    let severity = if oldest >= peer.expect_offline { Severity::Warning } else { Severity::Note };
    let cause = Cause::Backlog { peer: name(), waiting, drain_per_s: peer.drain_per_s };
    let remedies = vec![Remedy::ShowQueueShape { host: None }, Remedy::Drain];
    Some(Finding::blocking(severity, cause, remedies))
}
