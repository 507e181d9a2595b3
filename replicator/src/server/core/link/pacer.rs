//! Spreads pieces over time, so that a window leaves at the path's own pace and a rate cap holds.

use std::time::Duration;

/// How far the pacer may fall behind and then catch up. It spares the timer on a fast path.
const BURST: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Pacer {
    next_at: Duration,
}

impl Pacer {
    /// When the next piece may leave.
    pub(super) fn next_at(&self) -> Duration {
        self.next_at
    }

    pub(super) fn sent(&mut self, now: Duration, bytes: u64, bytes_per_s: Option<f64>) {
        let takes = bytes_per_s.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(bytes as f64 / rate.max(1.0)));
        self.next_at = self.next_at.max(now.saturating_sub(BURST)) + takes;
    }
}
