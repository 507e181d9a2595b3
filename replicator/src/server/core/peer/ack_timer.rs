//! The heartbeat of a connection.
//!
//! There is no heartbeat frame: the connection's `Exchange` repeats its last ack when this timer is
//! due. Each end drops a connection that is silent for its own `dead_after` setting, so the
//! interval suits the shorter of the two. This file only keeps the time.

use std::time::Duration;

/// The heartbeats within one `dead_after`, so that a few may be late without ending the connection.
const HEARTBEATS_PER_TIMEOUT: u32 = 4;
/// The shortest interval, whatever `dead_after` a peer states.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// Tells when an ack must be sent even though it has no news.
pub(super) struct AckTimer {
    interval: Duration,
    /// When the last ack left, or else when the exchange began, on the monotonic clock.
    sent_at: Duration,
}

impl AckTimer {
    pub(super) fn new(now: Duration, our_dead_after: Duration, their_dead_after: Duration) -> Self {
        let interval = our_dead_after.min(their_dead_after) / HEARTBEATS_PER_TIMEOUT;
        Self { interval: interval.max(SHORTEST_INTERVAL), sent_at: now }
    }

    pub(super) fn due(&self) -> Duration {
        self.sent_at + self.interval
    }

    pub(super) fn ack_sent(&mut self, now: Duration) {
        self.sent_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stricter_end_sets_the_interval_down_to_a_floor() {
        let due = |ours, theirs| {
            AckTimer::new(Duration::ZERO, Duration::from_secs(ours), Duration::from_secs(theirs))
                .due()
        };
        assert_eq!(due(8, 40), Duration::from_secs(2));
        assert_eq!(due(40, 8), Duration::from_secs(2));
        assert_eq!(due(40, 0), SHORTEST_INTERVAL);
    }
}
