//! Findings about relays and bundles. A peer that is reached by those has no link, and that is no fault.

use std::time::Duration;

use tidepost_replicator::{LinkState, PeerStatus, Settings};
use tidepost_wire::ServerName;

use super::{Findings, ON_DAMAGE, waiting};
use crate::base::output::{age, listed, size};
use crate::schema::Level;

/// With no link, waiting is normal. It is worth a warning when the shipped alert fires.
const OVERDUE: Duration = Duration::from_secs(15 * 60);

/// A `via` that names no relay. It is accepted, since commands may come in any order.
pub(crate) struct UnusedRelay<'a> {
    pub(crate) peer: &'a ServerName,
    pub(crate) relay: &'a ServerName,
    is_peer: bool,
}

pub(crate) fn unused_relays(settings: &Settings) -> impl Iterator<Item = UnusedRelay<'_>> {
    let named = settings.peers.iter().flat_map(|(peer, its)| its.via.iter().map(move |relay| (peer, relay)));
    named.filter_map(|(peer, relay)| match settings.peers.get(relay) {
        Some(known) if known.relay => None,
        known => Some(UnusedRelay { peer, relay, is_peer: known.is_some() }),
    })
}

impl UnusedRelay<'_> {
    pub(crate) fn what(&self) -> String {
        let Self { peer, relay, is_peer } = self;
        format!("nothing goes to {peer} via {relay}, which is not a {}", if *is_peer { "relay" } else { "peer" })
    }

    pub(crate) fn next(&self) -> String {
        let (peer, relay) = (self.peer, self.relay);
        let command = if self.is_peer { format!("set {relay}") } else { format!("add {relay} --key KEY") };
        format!("run `tidepost peer {command} --relay`, or give {peer} another --via")
    }
}

impl Findings<'_> {
    pub(super) fn of_relaying(&mut self) {
        for unused in unused_relays(self.settings) {
            self.add(Level::Warning, Some(unused.peer), unused.what(), unused.next());
        }
        // A peer that only had a mistyped key at first says the same, so it is shown once it may be the cause of something.
        let is_in_trouble =
            self.status.broken_count > 0 || self.status.refused.iter().any(|each| each.reason == "bad_seal");
        for peer in self.status.peers.iter().filter(|peer| is_in_trouble && !peer.forgotten_keys.is_empty()) {
            let keys: Vec<_> = peer.forgotten_keys.iter().map(|key| format!("\"{key}\"")).collect();
            self.add(
                Level::Error,
                Some(&peer.name),
                format!(
                    "{} knows this server by a former key that is not known here, so history under that is refused",
                    peer.name
                ),
                format!(
                    "if it was this server's, put former_keys = [{}] at the top of tidepost.toml and reload",
                    keys.join(", ")
                ),
            );
        }
        let (used, limit) = (self.status.relay.bytes, self.status.relay_limit_bytes);
        if used > 0 && used >= limit - limit / 5 {
            self.mention(
                Level::Warning,
                None,
                format!(
                    "the relay store holds {} of {}; beyond that, what is to be carried waits at its origin",
                    size(used),
                    size(limit)
                ),
                "bring up the links to the servers that it is kept for, or raise limits.relay_bytes",
            );
        }
    }

    pub(super) fn of_relayed(&mut self, peer: &PeerStatus) {
        let (name, all) = (&peer.name, &self.status.peers);
        let relays = if peer.via.is_empty() { "a relay".into() } else { listed(&peer.via) };
        let is_linked = all.iter().any(|relay| peer.via.contains(&relay.name) && relay.link == LinkState::Up);
        let (path, next) = match is_linked {
            _ if peer.via.is_empty() => (
                "",
                format!(
                    "name the first hop to it: `tidepost peer set {name} --via RELAY`, and the same for this server there"
                ),
            ),
            _ if let Some(stream) = &peer.uncarried => (
                ", which may not read all that it follows",
                format!(
                    "let a relay read {stream} and the like, with `tidepost peer set {} --read PATTERN`, or narrow the --read of {name}",
                    peer.via[0]
                ),
            ),
            _ if peer.is_near => (
                "",
                format!(
                    "it is on its way; if it stays, run `tidepost status` at {name}, which must have this server as a peer, by its present key and with --via"
                ),
            ),
            true => (
                ", which has no path to it now",
                format!(
                    "it goes on once {name} meets its relay; if that has happened, run `tidepost status` at {relays}, which needs both ends as peers"
                ),
            ),
            false => (
                ", to which there is no link now",
                format!("it goes on with the next link to {relays}, or the next bundle"),
            ),
        };
        let relayed =
            if peer.relayed > 0 { format!(", {} of them on a relay's disk", peer.relayed) } else { String::new() };
        self.of_indirect(peer, format!("{name} is reached through {relays}{path}"), &relayed, next);
    }

    pub(super) fn of_bundled(&mut self, peer: &PeerStatus) {
        let name = &peer.name;
        let next =
            format!("carry `tidepost bundle export --for {name} FILE` there, and import the bundle that comes back");
        self.of_indirect(peer, format!("{name} is reached by bundle"), "", next);
    }

    fn of_indirect(&mut self, peer: &PeerStatus, route: String, relayed: &str, next: String) {
        if let Some(cause) = peer.last_error.as_ref().filter(|_| peer.has_damage) {
            return self.add(Level::Error, Some(&peer.name), cause, ON_DAMAGE);
        }
        let depth = peer.waiting();
        if depth.deltas == 0 && !peer.behind {
            // One that is dialled too might be thought to have a link.
            if let Some(cause) = peer.last_error.as_ref().filter(|_| peer.retry_in.is_some()) {
                let what = format!("{route}; the direct link is down: {cause}");
                self.mention(Level::Note, Some(&peer.name), what, "nothing, unless that link should be up");
            }
            return;
        }
        let heard = match peer.heard {
            Some(time) if peer.live => format!("; it was heard {} ago", age(time)),
            Some(time) => format!("; it has not been heard for {} or more", age(time)),
            None => String::new(),
        };
        let left = if depth.deltas > 0 { waiting(depth) + relayed } else { "the copies here may be behind".into() };
        let error = peer.last_error.as_ref().map_or(String::new(), |cause| format!(" (the last error: {cause})"));
        let is_overdue = depth.oldest.is_some_and(|oldest| oldest > OVERDUE.max(peer.expect_offline));
        let (level, next) = match is_overdue {
            true => (Level::Warning, format!("{next}; if such waits are normal, give it --expect-offline")),
            false => (Level::Note, next),
        };
        self.add(level, Some(&peer.name), format!("{route}{heard}; {left}{error}"), next);
    }
}
