//! Waits that double, so that the number of tries grows with the logarithm of an outage.
//!
//! This is the only use of the `backoff` crate, which is unmaintained. Its own jitter cannot be
//! seeded and goes above the cap, so it is turned off and ours is taken from below.

use std::time::Duration;

use backoff::ExponentialBackoff;
use backoff::backoff::Backoff;

use crate::server::core::base::Random;

/// A timer that never gives up.
#[derive(Debug)]
pub(crate) struct Retry {
    waits: ExponentialBackoff,
    due: Option<Duration>,
}

impl Retry {
    /// It starts unset.
    pub(crate) fn new(first: Duration, most: Duration) -> Self {
        let first = first.min(most);
        let waits = ExponentialBackoff {
            current_interval: first,
            initial_interval: first,
            randomization_factor: 0.0,
            multiplier: 2.0,
            max_interval: most,
            max_elapsed_time: None,
            ..ExponentialBackoff::default()
        };
        Self { waits, due: None }
    }

    pub(crate) fn due(&self) -> Option<Duration> {
        self.due
    }

    pub(crate) fn is_due(&self, now: Duration) -> bool {
        self.due.is_some_and(|due| due <= now)
    }

    /// Sets the timer to the next, longer wait.
    pub(crate) fn wait(&mut self, now: Duration, random: &Random) {
        let most = self.waits.max_interval;
        let wait = self.waits.next_backoff().map_or(most, |wait| wait.min(most));
        self.due = Some(now + wait.mul_f64(1.0 - random.fraction() / 4.0));
    }

    /// Makes it due, and starts again from the shortest wait.
    pub(crate) fn hurry(&mut self, now: Duration) {
        self.reset();
        self.due = Some(now);
    }

    /// Unsets it. The next wait is still a longer one.
    pub(crate) fn clear(&mut self) {
        self.due = None;
    }

    /// Unsets it, and starts again from the shortest wait.
    pub(crate) fn reset(&mut self) {
        self.waits.current_interval = self.waits.initial_interval;
        self.due = None;
    }
}
