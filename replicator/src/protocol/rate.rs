//! How many things have lately happened in a second.

use std::time::Duration;

/// What happened this many seconds ago counts about a third as much as what happens now.
const MEMORY_S: f64 = 2.0;

#[derive(Debug, Default)]
pub(super) struct Rate {
    per_s: f64,
    at: Duration,
}

impl Rate {
    pub(super) fn add(&mut self, now: Duration, count: u64) {
        (self.per_s, self.at) = (self.per_s(now) + count as f64 / MEMORY_S, now);
    }

    pub(super) fn per_s(&self, now: Duration) -> f64 {
        self.per_s * (-(now - self.at).as_secs_f64() / MEMORY_S).exp()
    }
}
