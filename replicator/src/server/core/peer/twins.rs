//! Remembering the twins that have been seen lately on the *link*, the one connection, to one peer.
//!
//! Twins are two running copies of one server's directory, which could commit two histories under
//! one key. This server may find twins of the peer, and the peer may report a twin of this server.
//! The status shows both, and the copy that a peer refuses takes no writes for that peer, and none
//! at all if it has no other link. An *instance* identifies one running copy.
//!
//! A peer's report cannot be verified. So it is kept in memory only, lapses unless the peer repeats
//! it, and is forgotten when the refused copy gets the link.

use std::time::Duration;

use tidepost_wire::{Instance, ServerName, Twin, Twins};

use super::quote::quote;
use crate::api::{Refusal, TwinCopy, TwinStatus};
use crate::server::core::base::{ConnectionId, Env};

/// A twin is reported until it has missed its next dial by this much.
pub(super) const DIAL_MARGIN: Duration = Duration::from_secs(5);
/// The longest that a twin is reported without being seen again, whatever a peer says.
const LONGEST_REPORT: Duration = Duration::from_secs(3600);

/// One observation of two copies of a server.
struct Sighting {
    twins: Twins,
    /// When the observation lapses, on the monotonic clock.
    until: Duration,
}

impl Sighting {
    fn new(now: Duration, twins: Twins) -> Self {
        let valid_for = Duration::from_millis(twins.valid_for_ms).min(LONGEST_REPORT);
        Self { twins, until: now + valid_for }
    }

    fn refuses(&self, instance: Instance) -> bool {
        self.twins.refused.instance == instance
    }
}

/// The latest sightings on one peer's link. One that has lapsed stays until it is replaced.
#[derive(Default)]
pub(super) struct KnownTwins {
    /// Two copies of the peer, which this server has found.
    of_peer: Option<Sighting>,
    /// This server and a copy of it, which the peer has reported.
    of_this_server: Option<Sighting>,
    /// The connection that brought the peer's last report.
    reported_on: Option<ConnectionId>,
}

/// A peer's report that this server is the refused one of two twins.
pub(crate) struct RefusedAsTwin {
    /// The answer to a write.
    pub(crate) refusal: Refusal,
    /// When the report lapses unless the peer repeats it, on the monotonic clock.
    pub(crate) until: Duration,
}

impl KnownTwins {
    /// Records two copies of the peer that this server has found.
    pub(super) fn found(&mut self, now: Duration, twins: Twins) {
        assert!(twins.linked.instance != twins.refused.instance, "twins are two instances");
        self.of_peer = Some(Sighting::new(now, twins));
    }

    /// Whether these two instances of the peer were the last twins found, however long ago.
    pub(super) fn has_found(&self, linked: Instance, refused: Instance) -> bool {
        self.of_peer
            .as_ref()
            .is_some_and(|seen| seen.refuses(refused) && seen.twins.linked.instance == linked)
    }

    /// Records the peer's report that this server, whose instance is `ours`, has a twin. A report
    /// against this copy lasts only until its next dial, which is at most `redial_max` away.
    pub(super) fn reported_by_peer(
        &mut self,
        now: Duration,
        ours: Instance,
        connection: ConnectionId,
        mut twins: Twins,
        redial_max: Duration,
    ) {
        if twins.refused.instance == ours {
            let longest_ms = redial_max.saturating_add(DIAL_MARGIN).as_millis() as u64;
            twins.valid_for_ms = twins.valid_for_ms.min(longest_ms);
        }
        for twin in [&mut twins.linked, &mut twins.refused] {
            twin.address = quote(&twin.address);
        }
        self.of_this_server = Some(Sighting::new(now, twins));
        self.reported_on = Some(connection);
    }

    /// Notes that a connection has ended in a refusal. Unless the peer reported a twin on that
    /// connection, the refusal has another cause, and the earlier report is forgotten.
    pub(super) fn connection_refused(&mut self, connection: ConnectionId) {
        if self.reported_on != Some(connection) {
            self.of_this_server = None;
        }
    }

    /// Notes that a link is up between two instances. If either had been refused, its twin has lost
    /// the link, and the sighting is forgotten.
    pub(super) fn linked(&mut self, ours: Instance, theirs: Option<Instance>) {
        if self.of_this_server.as_ref().is_some_and(|seen| seen.refuses(ours)) {
            self.of_this_server = None;
        }
        if self.of_peer.as_ref().zip(theirs).is_some_and(|(seen, theirs)| seen.refuses(theirs)) {
            self.of_peer = None;
        }
    }

    /// The peer's last report, if it refuses the instance `ours`. The report may have lapsed.
    pub(super) fn report_against(
        &self,
        ours: Instance,
        peer: &ServerName,
    ) -> Option<RefusedAsTwin> {
        let seen = self.of_this_server.as_ref().filter(|seen| seen.refuses(ours))?;
        let refusal =
            Refusal::Twin { peer: peer.clone(), address: seen.twins.linked.address.clone() };
        Some(RefusedAsTwin { refusal, until: seen.until })
    }

    /// The sightings that have not lapsed, for the status: the peer's twins, then this server's.
    pub(super) fn statuses(&self, env: &Env, peer: &ServerName) -> Vec<TwinStatus> {
        let describe = |twin: &Twin| TwinCopy {
            address: twin.address.clone(),
            started_at: twin.instance.started_at,
            is_this_one: twin.instance == env.instance,
        };
        let mut statuses = Vec::new();
        for (server, seen) in [(peer, &self.of_peer), (env.name(), &self.of_this_server)] {
            if let Some(Sighting { twins, until }) = seen
                && env.elapsed() < *until
            {
                statuses.push(TwinStatus {
                    server: server.clone(),
                    linked: describe(&twins.linked),
                    refused: describe(&twins.refused),
                });
            }
        }
        statuses
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::Timestamp;

    use super::*;

    const OURS: Instance = Instance { id: 1, started_at: Timestamp(0) };
    const REDIAL_MAX: Duration = Duration::from_secs(10);

    /// The state after connection 7 has brought a report, valid for ever, against this instance.
    fn reported() -> KnownTwins {
        let linked = Twin { instance: Instance { id: 2, ..OURS }, address: "other".into() };
        let refused = Twin { instance: OURS, address: "here".into() };
        let twins = Twins { linked, refused, valid_for_ms: u64::MAX };
        let mut known = KnownTwins::default();
        known.reported_by_peer(Duration::ZERO, OURS, ConnectionId(7), twins, REDIAL_MAX);
        known
    }

    fn refused_until(known: &KnownTwins) -> Option<Duration> {
        known.report_against(OURS, &"north".parse().unwrap()).map(|report| report.until)
    }

    #[test]
    fn a_peer_cannot_make_its_report_outlast_the_next_dial() {
        assert_eq!(refused_until(&reported()), Some(REDIAL_MAX + DIAL_MARGIN));
    }

    #[test]
    fn a_link_or_a_refusal_for_another_cause_ends_the_report() {
        let mut known = reported();
        known.connection_refused(ConnectionId(7));
        assert!(refused_until(&known).is_some());
        known.connection_refused(ConnectionId(8));
        assert_eq!(refused_until(&known), None);

        let mut known = reported();
        known.linked(OURS, None);
        assert_eq!(refused_until(&known), None);
    }
}
