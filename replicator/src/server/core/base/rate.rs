//! An exponentially weighted rate of events per second, for the drain rates in the status.
//!
//! It is only shown to operators, and decides nothing. Times are those of the monotonic clock.

use std::time::Duration;

/// The shortest time constant, in seconds. An event that old counts about a third as much as a new
/// one.
const SHORTEST_MEMORY_S: f64 = 2.0;
/// The longest time constant, in seconds.
const LONGEST_MEMORY_S: f64 = 60.0;
/// The time constant spans this many gaps between events. On a slow link events come in rare
/// bursts, and a shorter memory would make the rate swing between them.
const GAPS_REMEMBERED: f64 = 2.0;

/// A rate that decays towards zero while nothing is added.
#[derive(Debug, Default)]
pub(crate) struct Rate {
    /// The rate just after the last events.
    per_s: f64,
    /// When the last events were added.
    at: Duration,
    /// The time from the events before those to `at`.
    gap: Duration,
}

impl Rate {
    /// Adds `count` events that happened now.
    pub(crate) fn add(&mut self, now: Duration, count: u64) {
        if count > 0 {
            self.gap = now - self.at;
            self.per_s = self.per_s(now) + count as f64 / self.memory_s();
            self.at = now;
        }
    }

    pub(crate) fn per_s(&self, now: Duration) -> f64 {
        let age_s = (now - self.at).as_secs_f64();
        self.per_s * (-age_s / self.memory_s()).exp()
    }

    fn memory_s(&self) -> f64 {
        (self.gap.as_secs_f64() * GAPS_REMEMBERED).clamp(SHORTEST_MEMORY_S, LONGEST_MEMORY_S)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_about_right_whether_things_come_singly_or_in_lumps() {
        for lump in [1, 100, 2000] {
            let (mut rate, gap) = (Rate::default(), Duration::from_millis(10 * lump));
            let mut now = Duration::ZERO;
            while now < Duration::from_secs(200) {
                now += gap;
                rate.add(now, lump);
            }
            for later in [Duration::ZERO, gap] {
                assert!((70.0..135.0).contains(&rate.per_s(now + later)), "{lump}: {rate:?}");
            }
        }
    }
}
