//! What is under way to get a *link* (a connection) to one peer, and whether the peer refused the
//! last attempt.
//!
//! This server's `Peer` reports here how each dial and connection ends, and this file picks the
//! time of the next dial on the link's [`Dialler`]. It also remembers whether a result is expected
//! soon, because a write, or an operator's wait for the queues to drain, waits for such a result,
//! but not for a link that is known to be down. All times are on the monotonic clock, and nothing
//! here is stored.

use std::time::Duration;

use tidepost_wire::ServerName;

use super::connection::SIMULTANEOUS;
use crate::api::PeerSettings;
use crate::server::core::base::{Effects, Random};
use crate::server::core::link::Dialler;

/// The least time from a refusal to a dial that a write asks for, so that writes cannot flood a
/// peer with dials.
const RECHECK_PAUSE: Duration = Duration::from_millis(250);

/// The attempts to reach one peer.
pub(super) struct DialState {
    dialler: Dialler,
    /// Whether a dial was asked for, by a start, an operator or a write, and has had no result yet.
    /// The dials that follow a failure by themselves do not count.
    is_trying: bool,
    /// Until when the peer is expected to dial in, after a retry of a link that only it can dial.
    inbound_wait_ends: Option<Duration>,
    /// Whether the last attempt ended in a refusal, by either end.
    is_refused: bool,
    /// When the last dial or connection ended.
    failed_at: Duration,
}

/// What is known of a dial that has failed or a connection that has ended.
#[derive(Clone, Copy, Default)]
pub(super) struct LinkFailure {
    /// When the connection began, or `None` if the dial gave none.
    pub(super) began: Option<Duration>,
    /// When the peer was last heard after a handshake, on this connection or an earlier one.
    pub(super) heard_at: Option<Duration>,
    /// Whether the connection finished its handshake, and ended with no fault or refusal.
    pub(super) had_worked: bool,
    pub(super) is_refusal: bool,
    /// Whether the peer is a cluster, in which another member may be about to take over.
    pub(super) may_be_failover: bool,
    /// The earliest time for the next dial, if this is one of many faults in a row.
    pub(super) paused_until: Option<Duration>,
}

impl LinkFailure {
    /// Whether the connection lasted long enough that dialling again at once cannot spin. After a
    /// fault that takes a sign of life late in the connection, and not just its age.
    fn had_lasted(&self, now: Duration) -> bool {
        let Some(began) = self.began else { return false };
        let proven_at = began + SIMULTANEOUS;
        proven_at <= now && (self.had_worked || self.heard_at > Some(proven_at))
    }
}

impl DialState {
    /// The state at a start, in which the first dial is due at once.
    pub(super) fn new(settings: &PeerSettings, now: Duration) -> Self {
        Self {
            dialler: Dialler::new(settings, now),
            is_trying: !settings.addresses.is_empty(),
            inbound_wait_ends: None,
            is_refused: false,
            failed_at: Duration::ZERO,
        }
    }

    /// Forgets the backoff and any refusal, because the settings changed or the link was reopened.
    pub(super) fn restart(&mut self, settings: &PeerSettings, now: Duration) {
        self.dialler.configure(settings, now);
        self.is_trying = !settings.addresses.is_empty();
        self.is_refused = false;
    }

    pub(super) fn is_trying(&self) -> bool {
        self.is_trying
    }

    pub(super) fn is_refused(&self) -> bool {
        self.is_refused
    }

    pub(super) fn inbound_wait_ends(&self) -> Option<Duration> {
        self.inbound_wait_ends
    }

    pub(super) fn expire_inbound_wait(&mut self, now: Duration) {
        if self.inbound_wait_ends.is_some_and(|end| end <= now) {
            self.inbound_wait_ends = None;
        }
    }

    /// When the next dial is due, if the peer has an address and no dial is under way.
    pub(super) fn due(&self, settings: &PeerSettings) -> Option<Duration> {
        self.dialler.due(settings)
    }

    pub(super) fn dial_if_due(
        &mut self,
        now: Duration,
        out: &mut Effects,
        peer: &ServerName,
        settings: &PeerSettings,
    ) {
        self.dialler.dial_if_due(now, out, peer, settings);
    }

    /// Notes that the dial has ended, with a connection or a failure.
    pub(super) fn dial_ended(&mut self) {
        self.dialler.dial_ended();
    }

    /// Notes that a connection has been adopted. The attempt has no result until the handshake
    /// ends.
    pub(super) fn connected(&mut self) {
        self.dialler.connected();
    }

    /// Notes that a handshake has succeeded.
    pub(super) fn linked(&mut self) {
        self.is_trying = false;
        self.is_refused = false;
    }

    /// Schedules the next dial after a failure.
    pub(super) fn failed(&mut self, now: Duration, random: &Random, failure: LinkFailure) {
        if failure.had_lasted(now) {
            self.dialler.hurry(now);
        } else {
            self.dialler.wait(now, random, failure.had_worked);
        }
        if failure.may_be_failover {
            self.dialler.expect_failover(now, failure.heard_at);
        }
        if let Some(until) = failure.paused_until {
            self.dialler.put_off(until);
        }
        self.failed_at = now;
        self.is_trying = false;
        self.is_refused = failure.is_refusal;
    }

    /// Makes a dial due at once. A peer with no address cannot be dialled. If it has not been heard
    /// since it was loaded at `unheard_since`, it is awaited for one round of its own dials
    /// instead.
    pub(super) fn retry(
        &mut self,
        now: Duration,
        settings: &PeerSettings,
        unheard_since: Option<Duration>,
    ) {
        self.is_trying = !settings.addresses.is_empty();
        self.dialler.hurry(now);
        let round_ends = unheard_since.map(|since| since + settings.link.redial_max);
        self.inbound_wait_ends = round_ends.filter(|end| !self.is_trying && now < *end);
    }

    /// Dials soon if the last attempt was refused, to learn whether the refusal still stands.
    pub(super) fn recheck_refusal(&mut self, now: Duration, settings: &PeerSettings) {
        if self.is_refused && !settings.addresses.is_empty() {
            self.is_trying = true;
            self.dialler.hurry(now.max(self.failed_at + RECHECK_PAUSE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::key_of;

    const NOW: Duration = Duration::from_secs(10);

    fn settings() -> PeerSettings {
        PeerSettings {
            addresses: vec!["north.example:7400".into()],
            ..PeerSettings::new(key_of("north").public())
        }
    }

    fn after(failure: LinkFailure) -> DialState {
        let mut dial = DialState::new(&settings(), Duration::ZERO);
        dial.connected();
        dial.failed(NOW, &Random::with_seed(1), failure);
        dial
    }

    #[test]
    fn only_a_connection_that_had_lasted_is_dialled_again_at_once() {
        let is_at_once = |failure| after(failure).due(&settings()) == Some(NOW);
        let old = LinkFailure { began: Some(Duration::ZERO), ..LinkFailure::default() };
        assert!(is_at_once(LinkFailure { had_worked: true, ..old }));
        assert!(is_at_once(LinkFailure { heard_at: Some(NOW), ..old }));
        assert!(!is_at_once(LinkFailure { heard_at: Some(SIMULTANEOUS), ..old }));
        assert!(!is_at_once(LinkFailure { began: Some(NOW), had_worked: true, ..old }));
        assert!(!is_at_once(LinkFailure::default()));
    }

    #[test]
    fn a_refusal_is_rechecked_after_a_pause_and_stands_until_a_handshake_succeeds() {
        let mut dial = after(LinkFailure { is_refusal: true, ..LinkFailure::default() });
        assert!(dial.is_refused() && !dial.is_trying());
        dial.recheck_refusal(NOW, &settings());
        assert_eq!(dial.due(&settings()), Some(NOW + RECHECK_PAUSE));
        dial.connected();
        assert!(dial.is_refused() && dial.is_trying());
        dial.linked();
        assert!(!dial.is_refused() && !dial.is_trying());
    }

    #[test]
    fn a_peer_with_no_address_is_awaited_for_one_round_of_its_dials() {
        let settings = PeerSettings::new(key_of("north").public());
        let round = settings.link.redial_max;
        let mut dial = DialState::new(&settings, Duration::ZERO);
        dial.retry(round / 2, &settings, Some(Duration::ZERO));
        assert_eq!(dial.inbound_wait_ends(), Some(round));
        dial.expire_inbound_wait(round);
        assert_eq!(dial.inbound_wait_ends(), None);
        dial.retry(round, &settings, Some(Duration::ZERO));
        assert_eq!(dial.inbound_wait_ends(), None);
    }
}
