//! A retry timer with exponential backoff, for dials and for resends.
//!
//! Each wait is twice the one before, up to a cap, so the number of tries grows with the logarithm
//! of an outage. The timer only computes times: its owner asks whether it is due, and acts.
//!
//! This is the only use of the `backoff` crate, which is unmaintained. That crate's jitter cannot
//! be seeded and can pass the cap, so it is turned off, and ours only ever shortens a wait.

use std::time::Duration;

use ::backoff::ExponentialBackoff;
use ::backoff::backoff::Backoff as _;

use crate::server::core::base::Random;

/// Jitter takes up to this fraction off each wait, so that peers do not all retry at once.
const JITTER: f64 = 0.25;

/// A timer that is either unset or due at some time, and that never gives up.
#[derive(Debug)]
pub(crate) struct RetryTimer {
    waits: ExponentialBackoff,
    /// On the monotonic clock. It is `None` while the timer is unset.
    due: Option<Duration>,
}

impl RetryTimer {
    /// An unset timer whose waits double from `first` up to `most`.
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

    /// Sets the timer to the next wait, and doubles the one after that.
    pub(crate) fn wait(&mut self, now: Duration, random: &Random) {
        let most = self.waits.max_interval;
        let wait = self.waits.next_backoff().map_or(most, |wait| wait.min(most));
        self.due = Some(now + wait.mul_f64(1.0 - random.fraction() * JITTER));
    }

    /// Makes the timer due at `at`, and starts the waits again from the shortest.
    pub(crate) fn hurry(&mut self, at: Duration) {
        self.reset();
        self.due = Some(at);
    }

    /// Moves a timer that is set to `at`, if that is later.
    pub(crate) fn put_off(&mut self, at: Duration) {
        self.due = self.due.map(|due| due.max(at));
    }

    /// Unsets the timer because a try is under way. If that fails, the next wait is a longer one.
    pub(crate) fn clear(&mut self) {
        self.due = None;
    }

    /// Unsets the timer after a success, and starts the waits again from the shortest.
    pub(crate) fn reset(&mut self) {
        self.waits.current_interval = self.waits.initial_interval;
        self.due = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn next_wait(timer: &mut RetryTimer, random: &Random) -> f64 {
        timer.wait(Duration::ZERO, random);
        timer.due().unwrap().as_secs_f64()
    }

    #[test]
    fn waits_double_up_to_the_cap_and_jitter_only_shortens_them() {
        for seed in 0..50 {
            let random = Random::with_seed(seed);
            let mut timer = RetryTimer::new(SECOND, 10 * SECOND);
            for nominal in [1.0, 2.0, 4.0, 8.0, 10.0, 10.0] {
                let wait = next_wait(&mut timer, &random);
                assert!(wait <= nominal + 1e-6 && wait >= nominal * 0.75, "{wait} for {nominal}");
            }
        }
    }

    #[test]
    fn a_month_of_outage_takes_a_number_of_tries_that_grows_with_its_logarithm() {
        let random = Random::with_seed(1);
        let month = 30 * 86_400 * SECOND;
        let mut timer = RetryTimer::new(10 * SECOND, month);
        let mut now = Duration::ZERO;
        let mut tries = 0;
        while now < month {
            timer.wait(now, &random);
            now = timer.due().unwrap();
            tries += 1;
        }
        assert!((18..=19).contains(&tries), "{tries}");
    }

    #[test]
    fn clearing_keeps_the_wait_long_and_a_success_or_an_operator_makes_it_short() {
        let random = Random::with_seed(1);
        let mut timer = RetryTimer::new(SECOND, 100 * SECOND);
        next_wait(&mut timer, &random);
        timer.clear();
        assert!(!timer.is_due(Duration::MAX));
        assert!(next_wait(&mut timer, &random) > 1.4);
        timer.reset();
        assert!(next_wait(&mut timer, &random) <= 1.0);
        timer.hurry(5 * SECOND);
        assert!(timer.is_due(5 * SECOND) && !timer.is_due(4 * SECOND));
        assert!(next_wait(&mut timer, &random) <= 1.0);
    }
}
