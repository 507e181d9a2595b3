//! The congestion window of one connection: how many bytes may be sent and not yet acked.
//!
//! The control is delay-based. While the delay stays near the lowest seen lately, nothing is
//! queueing, and the window grows by more than half each round trip. Above that it moves to what
//! the path delivers in the lowest delay plus [`TARGET_QUEUE_S`]: enough to keep the path full,
//! with a short queue in front of it.
//!
//! Only the forward delay counts as queueing: the line to the peer, and the peer's disk. Acks also
//! wait behind the peer's own data, and if that counted, the busier direction would starve the
//! other. The window is pure arithmetic on the times that the sender gives it.

use std::time::Duration;

/// The queueing delay that is aimed for, in seconds.
const TARGET_QUEUE_S: f64 = 0.025;
/// The window of a new connection.
const INITIAL_BYTES: f64 = 16.0 * 1024.0;
/// The window never shrinks below this, unless the operator's limit is lower.
const LEAST_BYTES: f64 = 4.0 * 1024.0;
/// The growth in a round trip with no queue. News of a queue takes a round trip to arrive, so this
/// is also how far the window overshoots.
const GROWTH: f64 = 0.6;
/// A piece that left with this fraction of the window in flight has tested the window.
const FILLED: f64 = 0.6;
/// A piece is sized to take about this many seconds on the line.
const PIECE_S: f64 = 0.01;
/// About one TCP segment.
const SMALLEST_PIECE: u64 = 1400;
/// A control frame waits behind at most one piece, so pieces stay short on any line.
const LARGEST_PIECE: u64 = 64 * 1024;
/// The lowest delay is measured anew after this long.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
/// On a very slow path, the lowest delay is measured anew only after this many round trips.
const PROBE_INTERVAL_ROUND_TRIPS: u32 = 30;

/// What is remembered of a piece of a message until its ack.
pub(super) struct SentPiece {
    sent_at: Duration,
    /// The bytes in flight once the piece had left.
    in_flight: f64,
    /// Whether those bytes were enough to test the window.
    filled_window: bool,
    /// Whether the piece ended a message, so that its ack waits for the peer's disk.
    pub(super) waits_for_sync: bool,
}

/// The lowest forward delays that have been seen, in seconds.
///
/// Each is a difference between two servers' monotonic clocks, so it may be negative, and means
/// something only beside another one from the same connection.
#[derive(Clone, Copy, Default)]
struct MinDelay {
    /// Of any piece.
    any: Option<f64>,
    /// Of a piece whose ack waited for a sync. It is kept apart so that a disk which is slow, but
    /// keeps up, is not taken for a queue.
    synced: Option<f64>,
}

impl MinDelay {
    /// Takes a sample, and gives the lowest delay of pieces of its kind.
    fn sample(&mut self, forward_s: f64, waited_for_sync: bool) -> f64 {
        let any = self.any.map_or(forward_s, |lowest| lowest.min(forward_s));
        self.any = Some(any);
        if !waited_for_sync {
            return any;
        }
        let synced = self.synced.map_or(forward_s, |lowest| lowest.min(forward_s));
        self.synced = Some(synced);
        synced
    }
}

/// A new measurement of the lowest delay. The window is halved meanwhile, or our own queue would
/// pass for part of the path, and grow with each measurement.
struct Probe {
    since: Duration,
    /// Of the pieces that were sent since then.
    seen: MinDelay,
}

/// The window, and the measurements that size it.
pub(super) struct Window {
    /// Never above `limit`.
    bytes: f64,
    /// The operator's `max_in_flight_bytes`.
    limit: f64,
    /// The largest that `bytes` has been since the lowest delay was measured.
    peak: f64,
    /// A moving average of the time from a piece to its ack. It is `None` before the first ack.
    round_trip: Option<Duration>,
    /// Whether the last ack showed no queue.
    is_path_clear: bool,
    min_delay: MinDelay,
    /// When the last measurement of `min_delay` ended.
    measured_at: Duration,
    probe: Option<Probe>,
}

impl Window {
    pub(super) fn new(limit_bytes: u64, now: Duration) -> Self {
        let limit = limit_bytes as f64;
        Self {
            bytes: INITIAL_BYTES.min(limit),
            limit,
            peak: 0.0,
            round_trip: None,
            is_path_clear: true,
            min_delay: MinDelay::default(),
            measured_at: now,
            probe: None,
        }
    }

    /// Forgets all measurements after a stall, whose delay says nothing of the path. The window
    /// starts at its smallest, because the resent bytes may still be on the line.
    pub(super) fn restart(&mut self, now: Duration) {
        *self = Self { bytes: LEAST_BYTES.min(self.limit), ..Self::new(self.limit as u64, now) };
    }

    /// The bytes that may be in flight now.
    pub(super) fn bytes(&self) -> u64 {
        let bytes = if self.probe.is_some() { self.bytes / 2.0 } else { self.bytes };
        bytes as u64
    }

    /// The bytes a second at which to send, once a round trip is known.
    ///
    /// That is a little more than one window in each round trip, so that the window fills, and more
    /// while it grows. Any faster, and pieces bunch into queues with an idle line between them.
    pub(super) fn rate(&self) -> Option<f64> {
        let gain = if self.is_path_clear && self.probe.is_none() { 1.4 } else { 1.1 };
        Some(gain * self.bytes / self.round_trip?.as_secs_f64().max(1e-6))
    }

    /// The length of the next piece.
    pub(super) fn piece_bytes(&self) -> u64 {
        let by_rate = self.rate().map_or(0, |rate| (rate * PIECE_S) as u64);
        by_rate.min(self.bytes() / 4).clamp(SMALLEST_PIECE, LARGEST_PIECE)
    }

    /// Describes a piece that leaves now, after which `in_flight` bytes are unacked.
    pub(super) fn sent(&self, now: Duration, in_flight: u64, ends_message: bool) -> SentPiece {
        let in_flight = in_flight as f64;
        SentPiece {
            sent_at: now,
            in_flight,
            filled_window: in_flight >= self.bytes * FILLED,
            waits_for_sync: ends_message,
        }
    }

    /// Takes an ack of `acked_bytes` more, which end with `piece`. The peer sent the ack at
    /// `peer_clock` on its own monotonic clock.
    pub(super) fn acked(
        &mut self,
        now: Duration,
        acked_bytes: u64,
        piece: &SentPiece,
        peer_clock: Duration,
    ) {
        let round_trip = now - piece.sent_at;
        self.round_trip =
            Some(self.round_trip.map_or(round_trip, |mean| (mean * 7 + round_trip) / 8));
        let round_trip_s = round_trip.as_secs_f64().max(1e-6);
        let forward_s = peer_clock.as_secs_f64() - piece.sent_at.as_secs_f64();
        let lowest_s = self.min_delay.sample(forward_s, piece.waits_for_sync);
        // The peer's clock is its own claim. No queue can be longer than the whole round trip.
        let queueing_s = (forward_s - lowest_s).min(round_trip_s);
        self.is_path_clear = queueing_s <= TARGET_QUEUE_S / 2.0;

        let next = self.next_size(acked_bytes as f64, piece, round_trip_s, queueing_s);
        let most = if self.probe.is_some() { self.bytes } else { self.limit };
        self.bytes = next.max(LEAST_BYTES).min(most);
        assert!(self.bytes <= self.limit, "the window stays within the operator's limit");
        self.peak = self.peak.max(self.bytes);

        // If far fewer bytes have not cured the delay, they are not its cause: the route or the
        // peer's disk has changed.
        let has_path_changed = queueing_s > TARGET_QUEUE_S
            && piece.filled_window
            && piece.in_flight <= LEAST_BYTES.max(self.peak / 3.0);
        let next_probe =
            self.measured_at + PROBE_INTERVAL.max(round_trip * PROBE_INTERVAL_ROUND_TRIPS);
        if self.probe.is_some() {
            self.continue_probe(now, forward_s, piece);
        } else if has_path_changed || now >= next_probe {
            self.probe = Some(Probe { since: now, seen: MinDelay::default() });
        }
    }

    /// The window after an ack, before its bounds. One that the sender did not fill has not been
    /// tested, so it may shrink but not grow.
    fn next_size(
        &self,
        acked_bytes: f64,
        piece: &SentPiece,
        round_trip_s: f64,
        queueing_s: f64,
    ) -> f64 {
        if self.is_path_clear {
            let growth = if piece.filled_window { acked_bytes * GROWTH } else { 0.0 };
            return self.bytes + growth;
        }
        // The round trip that is aimed for, as a fraction of the one that this piece had.
        let share = (round_trip_s - queueing_s + TARGET_QUEUE_S) / round_trip_s;
        let ideal = if piece.filled_window {
            // The extra piece covers a piece's own time on a thin line.
            piece.in_flight * share + SMALLEST_PIECE as f64
        } else {
            self.bytes * share.min(1.0)
        };
        // Acks for half a window move it all the way there.
        self.bytes + (ideal - self.bytes) * (2.0 * acked_bytes / self.bytes).min(1.0)
    }

    /// Adds a sample to the probe, which ends once a whole round trip's pieces lie within it.
    fn continue_probe(&mut self, now: Duration, forward_s: f64, piece: &SentPiece) {
        let Some(probe) = &mut self.probe else { return };
        if piece.sent_at < probe.since {
            return;
        }
        let lowest_s = probe.seen.sample(forward_s, piece.waits_for_sync);
        if piece.sent_at - probe.since < now - piece.sent_at {
            return;
        }
        // If no message ended during the probe, a sync is taken to last as long as it did before.
        let sync_s =
            self.min_delay.synced.zip(self.min_delay.any).map(|(synced, any)| synced - any);
        let synced = probe.seen.synced.or(sync_s.map(|sync_s| lowest_s + sync_s));
        self.min_delay = MinDelay { any: probe.seen.any, synced };
        self.measured_at = now;
        self.peak = self.bytes;
        self.probe = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// A sender that always has data, on a line with one queue in front of it.
    struct Path {
        window: Window,
        bytes_per_s: f64,
        forward: Duration,
        back: Duration,
        now: Duration,
        line_free_at: Duration,
        /// Each with its length, and when it reaches the peer.
        pieces: VecDeque<(SentPiece, u64, Duration)>,
    }

    impl Path {
        fn new(bytes_per_s: f64, limit_bytes: u64) -> Self {
            Self {
                window: Window::new(limit_bytes, Duration::ZERO),
                bytes_per_s,
                forward: Duration::from_millis(50),
                back: Duration::from_millis(50),
                now: Duration::ZERO,
                line_free_at: Duration::ZERO,
                pieces: VecDeque::new(),
            }
        }

        /// Runs for some seconds, and gives the share of the line that was used in the last five.
        fn run(&mut self, seconds: u64) -> f64 {
            let end = self.now + Duration::from_secs(seconds);
            let mut delivered = 0;
            while self.now < end {
                let mut in_flight: u64 = self.pieces.iter().map(|(_, length, _)| length).sum();
                while in_flight < self.window.bytes() {
                    let length = self.window.piece_bytes();
                    in_flight += length;
                    let on_line = Duration::from_secs_f64(length as f64 / self.bytes_per_s);
                    self.line_free_at = self.line_free_at.max(self.now) + on_line;
                    let piece = self.window.sent(self.now, in_flight, false);
                    self.pieces.push_back((piece, length, self.line_free_at + self.forward));
                }
                let (piece, length, arrives_at) = self.pieces.pop_front().unwrap();
                self.now = self.now.max(arrives_at + self.back);
                self.window.acked(self.now, length, &piece, arrives_at);
                if self.now + Duration::from_secs(5) > end {
                    delivered += length;
                }
            }
            delivered as f64 / 5.0 / self.bytes_per_s
        }

        fn queue(&self) -> Duration {
            self.line_free_at.saturating_sub(self.now)
        }
    }

    #[test]
    fn it_fills_thin_and_fat_lines_and_keeps_their_queues_short() {
        for bytes_per_s in [100e3, 1e6, 20e6] {
            let mut path = Path::new(bytes_per_s, 32 << 20);
            let used = path.run(20);
            assert!(used > 0.95, "{used} of {bytes_per_s}");
            assert!(
                path.queue() < Duration::from_millis(80),
                "{:?} at {bytes_per_s}",
                path.queue()
            );
        }
    }

    #[test]
    fn it_follows_a_line_that_slows_down_and_recovers() {
        let mut path = Path::new(2e6, 32 << 20);
        path.run(10);
        path.bytes_per_s = 200e3;
        path.run(10);
        assert!(path.queue() < Duration::from_millis(80), "{:?}", path.queue());
        path.bytes_per_s = 2e6;
        assert!(path.run(9) > 0.9);
    }

    #[test]
    fn a_longer_route_is_not_taken_for_a_queue_for_ever() {
        let mut path = Path::new(1e6, 32 << 20);
        path.run(10);
        path.forward = Duration::from_millis(300);
        assert!(path.run(20) > 0.9);
    }

    #[test]
    fn slow_acks_do_not_shrink_it() {
        let mut path = Path::new(1e6, 32 << 20);
        path.run(10);
        let before = path.window.bytes();
        path.back = Duration::from_millis(500);
        path.run(10);
        assert!(path.window.bytes() > 3 * before);
    }

    #[test]
    fn it_grows_only_when_filled_and_never_past_the_limit() {
        let mut window = Window::new(1 << 20, Duration::ZERO);
        let barely_used = window.sent(Duration::ZERO, 100, false);
        window.acked(Duration::from_millis(10), 100, &barely_used, Duration::ZERO);
        assert_eq!(window.bytes(), 16 * 1024);

        let mut path = Path::new(20e6, 50_000);
        path.run(10);
        assert_eq!(path.window.bytes(), 50_000);
    }
}
