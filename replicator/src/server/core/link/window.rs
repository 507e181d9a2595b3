//! How many bytes may be in flight. The window follows the delay from send to ack.
//!
//! While the delay stays near the lowest seen lately, nothing is queueing, and the window grows by
//! more than half each round trip. Above that it moves to what the path delivers in the lowest delay
//! plus [`TARGET_S`]: enough to keep the path full, with a short queue in front of it.
//!
//! Only the way out counts as queueing: the line and the peer's disk. Acks also wait behind the
//! peer's own data, and if that counted, the busier direction would starve the other.

use std::time::Duration;

/// The queueing delay that is aimed for.
const TARGET_S: f64 = 0.025;
const FIRST_BYTES: f64 = 16.0 * 1024.0;
const LEAST_BYTES: f64 = 4.0 * 1024.0;
/// In each round trip with no queue. News of a queue takes a round trip, so this much overshoots.
const GROWTH: f64 = 0.6;
/// A piece takes about this long on the line, within these sizes.
const PIECE_S: f64 = 0.01;
const SMALLEST_PIECE: u64 = 1400;
const LARGEST_PIECE: u64 = 64 * 1024;
/// The lowest delay is measured anew after this long, or after this many round trips if that is longer.
const LATELY: Duration = Duration::from_secs(30);
const LATELY_ROUND_TRIPS: u32 = 30;

/// What is remembered of a piece until its ack.
pub(super) struct Piece {
    sent_at: Duration,
    /// The bytes in flight once it had left, and whether those filled the window.
    in_flight: f64,
    filled: bool,
    /// Whether it ended a message, so that its ack waits for the peer's disk.
    pub(super) synced: bool,
}

/// The lowest time on the way out of any piece, and of one whose ack waited for a sync, so that a
/// disk that is late but keeps up is not taken for a queue. Each is a difference of two monotonic
/// clocks, in seconds, and means something only beside another.
#[derive(Clone, Copy, Default)]
struct Lowest {
    any: Option<f64>,
    synced: Option<f64>,
}

impl Lowest {
    /// Gives the lowest of this kind.
    fn note(&mut self, way_out: f64, synced: bool) -> f64 {
        let lower = |lowest: &mut Option<f64>| *lowest.insert(lowest.map_or(way_out, |lowest| lowest.min(way_out)));
        let any = lower(&mut self.any);
        if synced { lower(&mut self.synced) } else { any }
    }
}

pub(super) struct Window {
    bytes: f64,
    most: f64,
    /// The most that it has been since the lowest delay was measured.
    peak: f64,
    smoothed: Option<Duration>,
    /// Whether the last ack showed no queue.
    is_clear: bool,
    lowest: Lowest,
    measured_at: Duration,
    /// While the lowest delay is measured anew: since when, and what has been seen. The window is
    /// halved meanwhile, or our own queue would pass for the path and grow each time.
    probe: Option<(Duration, Lowest)>,
}

impl Window {
    pub(super) fn new(most_bytes: u64, now: Duration) -> Self {
        let (most, lowest) = (most_bytes as f64, Lowest::default());
        Self {
            bytes: FIRST_BYTES.min(most),
            most,
            peak: 0.0,
            smoothed: None,
            is_clear: true,
            lowest,
            measured_at: now,
            probe: None,
        }
    }

    /// After a stall, whose delay says nothing of the path. It starts small, behind what was resent.
    pub(super) fn restart(&mut self, now: Duration) {
        *self = Self { bytes: LEAST_BYTES.min(self.most), ..Self::new(self.most as u64, now) };
    }

    pub(super) fn bytes(&self) -> u64 {
        (if self.probe.is_some() { self.bytes / 2.0 } else { self.bytes }) as u64
    }

    /// The bytes a second at which to send, once a delay is known. That is a little more than the
    /// window's own rate, so that it fills, and more while it grows. Any faster, and pieces bunch
    /// into queues of their own making while the line stands idle between them.
    pub(super) fn rate(&self) -> Option<f64> {
        let gain = if self.is_clear && self.probe.is_none() { 1.4 } else { 1.1 };
        self.smoothed.map(|delay| gain * self.bytes / delay.as_secs_f64().max(1e-6))
    }

    pub(super) fn piece_bytes(&self) -> u64 {
        let timed = self.rate().map_or(0, |rate| (rate * PIECE_S) as u64);
        timed.min(self.bytes() / 4).clamp(SMALLEST_PIECE, LARGEST_PIECE)
    }

    pub(super) fn piece(&self, sent_at: Duration, in_flight: u64, synced: bool) -> Piece {
        let in_flight = in_flight as f64;
        Piece { sent_at, in_flight, filled: in_flight >= self.bytes * 0.6, synced }
    }

    /// Takes an ack of `acked` more bytes, through `piece`, that the peer sent at `acked_at` on its own clock.
    pub(super) fn acked(&mut self, now: Duration, acked: u64, piece: &Piece, acked_at: Duration) {
        let delay = now - piece.sent_at;
        self.smoothed = Some(self.smoothed.map_or(delay, |smoothed| (smoothed * 7 + delay) / 8));
        let (way_out, delay_s) = (acked_at.as_secs_f64() - piece.sent_at.as_secs_f64(), delay.as_secs_f64().max(1e-6));
        let queueing = (way_out - self.lowest.note(way_out, piece.synced)).min(delay_s);
        self.is_clear = queueing <= TARGET_S / 2.0;

        // A window that the sender did not fill has not been tested, and may shrink but not grow.
        let next = if self.is_clear {
            self.bytes + if piece.filled { acked as f64 * GROWTH } else { 0.0 }
        } else {
            // The extra piece covers a piece's own time on a thin line.
            let share = (delay_s - queueing + TARGET_S) / delay_s;
            let ideal = if piece.filled {
                piece.in_flight * share + SMALLEST_PIECE as f64
            } else {
                self.bytes * share.min(1.0)
            };
            self.bytes + (ideal - self.bytes) * (2.0 * acked as f64 / self.bytes).min(1.0)
        };
        self.bytes = next.max(LEAST_BYTES).min(if self.probe.is_some() { self.bytes } else { self.most });
        self.peak = self.peak.max(self.bytes);

        // If far fewer bytes have not cured the delay, they are not its cause: the route or the
        // peer's disk has changed.
        let is_uncured = queueing > TARGET_S && piece.filled && piece.in_flight <= LEAST_BYTES.max(self.peak / 3.0);
        if self.probe.is_some() {
            self.feed_probe(now, way_out, piece);
        } else if is_uncured || now >= self.measured_at + LATELY.max(delay * LATELY_ROUND_TRIPS) {
            self.probe = Some((now, Lowest::default()));
        }
    }

    /// The measuring ends once a whole round trip's pieces have been sent and acked within it.
    fn feed_probe(&mut self, now: Duration, way_out: f64, piece: &Piece) {
        let Some((since, seen)) = self.probe.as_mut().filter(|(since, _)| piece.sent_at >= *since) else { return };
        let any = seen.note(way_out, piece.synced);
        if piece.sent_at - *since >= now - piece.sent_at {
            let sync_s = self.lowest.synced.zip(self.lowest.any).map(|(synced, any)| synced - any);
            let synced = seen.synced.or(sync_s.map(|sync_s| any + sync_s));
            (self.lowest, self.measured_at, self.peak) = (Lowest { any: seen.any, synced }, now, self.bytes);
            self.probe = None;
        }
    }
}
