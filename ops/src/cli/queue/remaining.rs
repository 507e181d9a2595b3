//! Works out what `tidepost queue drain` still waits for, why, and whether more waiting could
//! change that. This is a pure function of one status of the server.
//!
//! A drain waits for deltas (writes) that are queued to or from a peer, for copies of streams that
//! are behind, and for a recovery of lost data. Waiting cannot help with deltas for a server that
//! is no longer a peer, or with a *broken* stream, which has two conflicting histories. The reasons
//! are the status's *findings*, its diagnoses of what is stuck.

use tidepost_wire::ServerName;

use crate::base::wording::count;
use crate::schema::{Finding, PeerStatusBody, StatusBody};

/// What a drain waits for, at one moment.
pub(super) struct Remaining<'a> {
    /// The number of deltas that wait. Some things that a drain waits for count as none.
    pub(super) deltas: u64,
    /// A line for each thing that is waited for. It is empty once all has drained.
    pub(super) items: Vec<String>,
    /// The findings that say why those things wait.
    pub(super) reasons: Vec<&'a Finding>,
    /// Whether any of the `items` may yet end by waiting.
    pub(super) may_end: bool,
}

/// Whether one thing that a drain waits for can end without an operator's changing something.
#[derive(PartialEq)]
enum Outlook {
    MayEnd,
    Stuck,
}

impl<'a> Remaining<'a> {
    /// What remains for the peer `only`, or with `None` for the whole server.
    ///
    /// `is_offline` means that the drain has opened a stopped server itself. Nobody is expected to
    /// resume such a server if it is paused, or to reopen a link that an operator has held closed,
    /// so there the drain does not wait for either.
    pub(super) fn of(status: &'a StatusBody, only: Option<&ServerName>, is_offline: bool) -> Self {
        let is_chosen = |name: &ServerName| only.is_none_or(|only| only == name);
        let mut remaining =
            Self { deltas: 0, items: Vec::new(), reasons: Vec::new(), may_end: false };
        if !status.current {
            remaining.add(0, "the queues cannot be read just now".into(), Outlook::MayEnd);
        }
        if let Some(recovery) = &status.recovering
            && only.is_none_or(|only| recovery.awaited.contains(only))
        {
            remaining.add(0, "the recovery has not ended".into(), Outlook::MayEnd);
        }
        let chosen_peers = || status.peers.iter().filter(|peer| is_chosen(&peer.name));
        let inbound = if only.is_some() {
            chosen_peers().map(|peer| peer.inbound).sum()
        } else {
            status.inbound
        };
        if inbound > 0 {
            remaining.add(inbound, format!("{} inbound", count(inbound, "delta")), Outlook::MayEnd);
        }
        let undrained: Vec<_> = chosen_peers().filter(|peer| !peer.drained).collect();
        for peer in &undrained {
            let outlook =
                if is_offline && peer.link == "held" { Outlook::Stuck } else { Outlook::MayEnd };
            remaining.add(peer.waiting(), describe_peer(peer), outlook);
        }
        for former in status.former_peers.iter().filter(|former| is_chosen(&former.name)) {
            let item = format!("{}: {} queued", former.name, former.queued);
            remaining.add(former.queued, item, Outlook::Stuck);
        }
        let broken = status
            .broken_streams
            .iter()
            .filter(|stream| only.is_none_or(|only| is_hosted_at(stream, only)));
        let broken = broken.count() as u64;
        if broken > 0 {
            let item = format!("{} here cannot catch up", count(broken, "broken stream"));
            remaining.add(0, item, Outlook::Stuck);
        }
        if is_offline && status.paused && inbound > 0 {
            remaining.may_end = false;
        }
        if !remaining.items.is_empty() {
            let is_involved = |name: &ServerName| {
                is_relay_to_any(name, &undrained) || (is_chosen(name) && has_work(status, name))
            };
            let explains = |finding: &&Finding| {
                finding.blocks && finding.peer.as_ref().is_none_or(is_involved)
            };
            remaining.reasons = status.findings.iter().filter(explains).collect();
        }
        remaining
    }

    fn add(&mut self, deltas: u64, item: String, outlook: Outlook) {
        self.deltas += deltas;
        self.items.push(item);
        self.may_end |= outlook == Outlook::MayEnd;
    }
}

/// Whether any of `peers` has no link, and is reached through `relay`, a server that forwards its
/// traffic.
fn is_relay_to_any(relay: &ServerName, peers: &[&PeerStatusBody]) -> bool {
    peers.iter().any(|peer| peer.link != "up" && peer.via.contains(relay))
}

/// Whether anything may wait for the server `name` or from it, or one of its streams is broken.
fn has_work(status: &StatusBody, name: &ServerName) -> bool {
    let is_idle =
        status.peers.iter().any(|peer| peer.name == *name && peer.drained && peer.inbound == 0);
    !is_idle || status.broken_streams.iter().any(|stream| is_hosted_at(stream, name))
}

fn is_hosted_at(stream: &str, host: &ServerName) -> bool {
    stream.rsplit_once('@').is_some_and(|(_, at)| at == host.as_str())
}

/// Says what waits for one peer, as in "north: 3 outbound, 2 unsettled".
fn describe_peer(peer: &PeerStatusBody) -> String {
    let mut parts = Vec::new();
    if peer.outbound > 0 && peer.relayed > 0 {
        parts.push(format!("{} outbound ({} on a relay's disk)", peer.outbound, peer.relayed));
    } else if peer.outbound > 0 {
        parts.push(format!("{} outbound", peer.outbound));
    }
    if peer.unsettled > 0 {
        parts.push(format!("{} unsettled", peer.unsettled));
    }
    if peer.follower_lag > 0 {
        parts.push(format!("{} for it to copy", peer.follower_lag));
    }
    if peer.behind {
        parts.push("the copies here have not caught up with it".into());
    }
    if !peer.follower_lag_known {
        parts.push("still counting".into());
    }
    format!("{}: {}", peer.name, parts.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle_server() -> StatusBody {
        StatusBody { current: true, ..StatusBody::starting("north".parse().unwrap()) }
    }

    #[test]
    fn a_pause_ends_the_wait_only_on_a_server_that_the_drain_has_opened() {
        let status = StatusBody { paused: true, inbound: 2, ..idle_server() };
        let running = Remaining::of(&status, None, false);
        assert_eq!(running.items, ["2 deltas inbound"]);
        assert!(running.may_end);
        assert!(!Remaining::of(&status, None, true).may_end);
    }

    #[test]
    fn a_broken_stream_fails_the_drain_of_its_host_and_of_no_other_peer() {
        let status = StatusBody { broken_streams: vec!["orders@south".into()], ..idle_server() };
        let of_host = Remaining::of(&status, Some(&"south".parse().unwrap()), false);
        assert_eq!(of_host.items, ["1 broken stream here cannot catch up"]);
        assert!(!of_host.may_end);
        assert!(Remaining::of(&status, Some(&"east".parse().unwrap()), false).items.is_empty());
    }
}
