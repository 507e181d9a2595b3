//! Spreading the pieces of one connection over time.
//!
//! Without pacing a whole window would leave at once and queue up in the path. The sender asks
//! here when its next piece may leave, and the same timer enforces an operator's rate cap. The
//! pacer holds one time and touches nothing else.

use std::time::Duration;

/// How far the pacer may fall behind and then catch up in a burst. On a fast path this lets many
/// pieces leave for each firing of the timer.
const BURST: Duration = Duration::from_millis(10);

/// The earliest time at which the next piece may leave.
#[derive(Default)]
pub(super) struct Pacer {
    /// On the monotonic clock. It never goes back.
    next_at: Duration,
}

impl Pacer {
    pub(super) fn next_at(&self) -> Duration {
        self.next_at
    }

    /// Accounts for a piece that has just left. With no rate, the next may follow at once.
    pub(super) fn sent(&mut self, now: Duration, bytes: u64, bytes_per_s: Option<f64>) {
        let takes = match bytes_per_s {
            Some(rate) => Duration::from_secs_f64(bytes as f64 / rate.max(1.0)),
            None => Duration::ZERO,
        };
        self.next_at = self.next_at.max(now.saturating_sub(BURST)) + takes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_earns_only_a_short_burst() {
        let now = Duration::from_secs(60);
        let mut pacer = Pacer::default();
        let mut burst = 0;
        while pacer.next_at() <= now {
            pacer.sent(now, 1000, Some(1e6));
            burst += 1;
        }
        assert_eq!(burst, 11);
        assert_eq!(pacer.next_at(), now + Duration::from_millis(1));
    }
}
