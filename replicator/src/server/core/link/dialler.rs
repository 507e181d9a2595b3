//! Deciding when to dial a peer that has no connection.
//!
//! The dialler keeps at most one dial under way, and backs off between failures up to the setting
//! `redial_max`. It opens no socket. It asks the driver, which is the runtime or the simulator that
//! does this server's I/O, to dial. The caller must report the end of each dial with
//! [`Dialler::dial_ended`], or no other will start.

use std::time::Duration;

use tidepost_wire::ServerName;

use super::backoff::RetryTimer;
use crate::api::PeerSettings;
use crate::server::core::base::{Effects, Random};

/// The wait after the first failure.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// The longest wait between dials of a cluster that may be failing over.
const FAILOVER_WAIT: Duration = Duration::from_millis(250);
/// A cluster may be failing over for this long after it was last heard.
const FAILOVER_TIME: Duration = Duration::from_secs(60);

/// The dial timer of one peer.
pub(crate) struct Dialler {
    retry: RetryTimer,
    /// Whether the driver has been asked for a dial and has not answered. No other starts
    /// meanwhile.
    is_dialling: bool,
}

impl Dialler {
    /// A dialler whose first dial is due at once.
    pub(crate) fn new(settings: &PeerSettings, now: Duration) -> Self {
        let mut retry = RetryTimer::new(FIRST_WAIT, settings.link.redial_max);
        retry.hurry(now);
        Self { retry, is_dialling: false }
    }

    /// Starts afresh with other settings. A dial that is under way still has to end first.
    pub(crate) fn configure(&mut self, settings: &PeerSettings, now: Duration) {
        *self = Self { is_dialling: self.is_dialling, ..Self::new(settings, now) };
    }

    /// When the next dial is due. A peer with no address is never dialled: it has to dial us.
    pub(crate) fn due(&self, settings: &PeerSettings) -> Option<Duration> {
        if self.is_dialling || settings.addresses.is_empty() {
            return None;
        }
        self.retry.due()
    }

    pub(crate) fn dial_if_due(
        &mut self,
        now: Duration,
        out: &mut Effects,
        peer: &ServerName,
        settings: &PeerSettings,
    ) {
        if self.due(settings).is_some_and(|due| due <= now) {
            self.is_dialling = true;
            self.retry.clear();
            out.dial(peer, settings);
        }
    }

    /// The driver has answered the dial, with a connection or a failure.
    pub(crate) fn dial_ended(&mut self) {
        self.is_dialling = false;
    }

    /// Schedules the next dial, since there is no connection now. After a connection that `worked`
    /// the waits start again from the shortest. After any other end they go on growing, so that a
    /// lasting fault cannot make the two servers spin.
    pub(crate) fn wait(&mut self, now: Duration, random: &Random, worked: bool) {
        if worked {
            self.retry.reset();
        }
        if self.retry.due().is_none() {
            self.retry.wait(now, random);
        }
    }

    /// Shortens the wait for a peer that is a cluster, since another member is likely to answer
    /// soon. `heard_at` is when the peer was last heard.
    pub(crate) fn expect_failover(&mut self, now: Duration, heard_at: Option<Duration>) {
        let was_heard_lately = heard_at.is_some_and(|at| now < at + FAILOVER_TIME);
        if was_heard_lately && self.retry.due() > Some(now + FAILOVER_WAIT) {
            self.retry.hurry(now + FAILOVER_WAIT);
        }
    }

    /// Puts the next dial off until `at`, if it is due before then.
    pub(crate) fn put_off(&mut self, at: Duration) {
        self.retry.put_off(at);
    }

    /// There is a connection, whichever side dialled. The waits stay long until it has worked.
    pub(crate) fn connected(&mut self) {
        self.retry.clear();
    }

    /// Makes the next dial due at `at`, and starts the waits again from the shortest.
    pub(crate) fn hurry(&mut self, at: Duration) {
        self.retry.hurry(at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::key_of;

    fn settings() -> PeerSettings {
        PeerSettings {
            addresses: vec!["north.example:7400".into()],
            ..PeerSettings::new(key_of("north").public())
        }
    }

    /// Lets the dial that is due fail, and gives the wait until the next.
    fn fail(dialler: &mut Dialler, worked: bool) -> Duration {
        let now = dialler.due(&settings()).unwrap();
        let mut out = Effects::default();
        dialler.dial_if_due(now, &mut out, &"north".parse().unwrap(), &settings());
        assert!(out.next_action().is_some());
        assert_eq!(dialler.due(&settings()), None, "one dial at a time");
        dialler.dial_ended();
        dialler.wait(now, &Random::with_seed(1), worked);
        dialler.due(&settings()).unwrap() - now
    }

    #[test]
    fn waits_grow_until_a_connection_has_worked() {
        let mut dialler = Dialler::new(&settings(), Duration::ZERO);
        let waits = [(); 12].map(|()| fail(&mut dialler, false));
        assert!(waits.is_sorted() && waits[0] <= FIRST_WAIT);
        assert!(
            waits[11] > settings().link.redial_max / 2 && waits[11] <= settings().link.redial_max
        );
        assert!(fail(&mut dialler, true) <= FIRST_WAIT);
    }

    #[test]
    fn a_peer_with_no_address_is_never_dialled() {
        let settings = PeerSettings::new(key_of("north").public());
        assert_eq!(Dialler::new(&settings, Duration::ZERO).due(&settings), None);
    }
}
