//! When to dial a peer that has no connection.

use std::time::Duration;

use tidepost_wire::ServerName;

use super::retry::Retry;
use crate::api::PeerSettings;
use crate::server::core::base::{Effects, Env};

const FIRST_WAIT: Duration = Duration::from_millis(100);
/// A cluster that has gone silent is dialled this often, for this long.
const FAILOVER_WAIT: Duration = Duration::from_millis(250);
const FAILOVER_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Dialler {
    retry: Retry,
    dialling: bool,
}

impl Dialler {
    /// Its first dial is due at once.
    pub(crate) fn new(settings: &PeerSettings, now: Duration) -> Self {
        let mut retry = Retry::new(FIRST_WAIT, settings.link.redial_max);
        retry.hurry(now);
        Self { retry, dialling: false }
    }

    /// Starts afresh with other settings. A dial that is under way still has to end.
    pub(crate) fn configure(&mut self, settings: &PeerSettings, now: Duration) {
        *self = Self { dialling: self.dialling, ..Self::new(settings, now) };
    }

    /// When the next dial is due, while there is no connection.
    pub(crate) fn due(&self, settings: &PeerSettings) -> Option<Duration> {
        self.retry.due().filter(|_| !self.dialling && !settings.addresses.is_empty())
    }

    pub(crate) fn dial_if_due(&mut self, env: &Env, out: &mut Effects, peer: &ServerName, settings: &PeerSettings) {
        if self.due(settings).is_some_and(|due| due <= env.elapsed()) {
            self.dialling = true;
            self.retry.clear();
            out.dial(peer, settings);
        }
    }

    pub(crate) fn dial_ended(&mut self) {
        self.dialling = false;
    }

    /// There is no connection now. After one that worked the waits start again from the shortest;
    /// after any other end they go on growing, so that a lasting fault cannot spin.
    pub(crate) fn wait(&mut self, env: &Env, worked: bool) {
        if worked {
            self.retry.reset();
        }
        if self.retry.due().is_none() {
            self.retry.wait(env.elapsed(), &env.random);
        }
    }

    /// The peer is a cluster, so another of its members is likely to answer soon.
    pub(crate) fn expect_failover(&mut self, now: Duration, heard_at: Option<Duration>) {
        if heard_at.is_some_and(|at| now < at + FAILOVER_TIME) && self.retry.due() > Some(now + FAILOVER_WAIT) {
            self.retry.hurry(now + FAILOVER_WAIT);
        }
    }

    pub(crate) fn connected(&mut self) {
        self.retry.clear();
    }

    pub(crate) fn hurry(&mut self, now: Duration) {
        self.retry.hurry(now);
    }
}
