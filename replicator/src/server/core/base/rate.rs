//! How many things have lately happened in a second.

use std::time::Duration;

/// What happened this many seconds ago counts about a third as much as what happens now. It is longer
/// when things come in rare lumps, as on a thin line, or the rate would swing between them.
const LEAST_MEMORY_S: f64 = 2.0;
const MOST_MEMORY_S: f64 = 60.0;
const GAPS_REMEMBERED: f64 = 2.0;

#[derive(Debug, Default)]
pub(crate) struct Rate {
    per_s: f64,
    at: Duration,
    gap: Duration,
}

impl Rate {
    pub(crate) fn add(&mut self, now: Duration, count: u64) {
        if count > 0 {
            self.gap = now - self.at;
            (self.per_s, self.at) = (self.per_s(now) + count as f64 / self.memory_s(), now);
        }
    }

    pub(crate) fn per_s(&self, now: Duration) -> f64 {
        self.per_s * (-(now - self.at).as_secs_f64() / self.memory_s()).exp()
    }

    fn memory_s(&self) -> f64 {
        (self.gap.as_secs_f64() * GAPS_REMEMBERED).clamp(LEAST_MEMORY_S, MOST_MEMORY_S)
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
