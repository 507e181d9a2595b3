//! Liveness through relays: the age of each server's newest heartbeat, and when ours is next due.
//!
//! A heartbeat is a signed announcement that its author is running. The relay that delivers one
//! says how old it is, and could lie. So a heartbeat also carries its author's monotonic clock. The
//! fastest heartbeat so far gives the offset between that clock and ours, and a slower one is older
//! by at least the difference, whatever the relay says. No two servers' wall clocks are compared.
//! This state is only in memory. The caller passes in the time, verifies each heartbeat that
//! arrives, and signs and sends our own.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Heartbeat, Serial, ServerName, Timestamp};

/// The heartbeats that are sent within the shortest time after which any server takes this one for
/// dead.
const HEARTBEATS_PER_EXPIRY: u32 = 4;
/// The shortest interval between heartbeats, however short an expiry a peer announces.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// Two monotonic clocks may drift apart by one part in this many.
const DRIFT_DIVISOR: i128 = 1000;
/// If the wall clock moves this far against the monotonic clock, the monotonic clock may have stood
/// still, as during a suspend. Receivers must then measure its offset afresh.
const CLOCK_JUMP_MS: u128 = 2000;

/// What is known of one server from its newest heartbeat.
struct LastHeartbeat {
    /// Identifies the author's monotonic clock. An offset is valid only for one clock.
    clock_id: Serial,
    /// The least by which our clock has been ahead of the author's when a heartbeat arrived.
    min_offset_ms: i128,
    /// Our monotonic clock when the heartbeat arrived.
    received_at: Duration,
    /// The time since the author was known to run, as of `received_at`. It is `None` if no sender
    /// has given an age, as in a bundle.
    age: Option<Duration>,
}

/// The clock that this server's own heartbeats carry.
#[derive(Clone, Copy)]
struct OwnClock {
    id: Serial,
    /// The wall clock less the monotonic clock when `id` was chosen.
    wall_offset_ms: i128,
}

/// The heartbeats received since this server started, and the timer for its own.
#[derive(Default)]
pub(crate) struct Heartbeats {
    last: BTreeMap<ServerName, LastHeartbeat>,
    /// `None` until this server's first heartbeat.
    own_clock: Option<OwnClock>,
    /// The monotonic time at which this server's next heartbeat is due.
    next_at: Duration,
}

impl Heartbeats {
    /// Records a heartbeat that is newer than any before it from `author`. `claimed_age_ms` is the
    /// neighbour's unsigned claim of its age.
    pub(crate) fn record(
        &mut self,
        now: Duration,
        author: &ServerName,
        heartbeat: &Heartbeat,
        claimed_age_ms: Option<u64>,
    ) {
        let offset_ms = now.as_millis() as i128 - i128::from(heartbeat.clock_ms);
        let min_offset_ms =
            match self.last.get(author).filter(|last| last.clock_id == heartbeat.instance) {
                Some(last) => {
                    let drift_ms = (now - last.received_at).as_millis() as i128 / DRIFT_DIVISOR;
                    offset_ms.min(last.min_offset_ms + drift_ms)
                }
                None => {
                    // The author may have just started, and then knows of nobody that is alive.
                    self.next_at = self.next_at.min(now);
                    offset_ms
                }
            };
        let delay_ms = u64::try_from(offset_ms - min_offset_ms).unwrap_or(u64::MAX);
        let new_age = claimed_age_ms.map(|claimed| Duration::from_millis(claimed.max(delay_ms)));
        let age = new_age.into_iter().chain(self.age(now, author)).min();
        let last =
            LastHeartbeat { clock_id: heartbeat.instance, min_offset_ms, received_at: now, age };
        self.last.insert(author.clone(), last);
    }

    /// Records a second copy of the newest heartbeat, if the first came without an age. A copy of
    /// one that was received before this server started proves nothing, and is ignored.
    pub(crate) fn record_duplicate(
        &mut self,
        now: Duration,
        author: &ServerName,
        heartbeat: &Heartbeat,
        claimed_age_ms: Option<u64>,
    ) {
        if self
            .last
            .get(author)
            .is_some_and(|last| last.clock_id == heartbeat.instance && last.age.is_none())
        {
            self.record(now, author, heartbeat, claimed_age_ms);
        }
    }

    /// The time since `server` was last known to run.
    pub(crate) fn age(&self, now: Duration, server: &ServerName) -> Option<Duration> {
        let last = self.last.get(server)?;
        Some(last.age?.saturating_add(now - last.received_at))
    }

    /// The monotonic time at which this server's next heartbeat is due.
    pub(crate) fn next_at(&self) -> Duration {
        self.next_at
    }

    /// Makes this server's heartbeat due at once, because another server may now have a shorter
    /// time after which it takes this one for dead.
    pub(crate) fn make_due(&mut self) {
        self.next_at = Duration::ZERO;
    }

    /// Makes this server's next heartbeat. `new_clock_id` is called for the first, and after a jump
    /// of the wall clock.
    pub(crate) fn next_own(
        &mut self,
        now: Duration,
        wall: Timestamp,
        new_clock_id: impl FnOnce() -> Serial,
    ) -> Heartbeat {
        let wall_offset_ms = i128::from(wall.0) - now.as_millis() as i128;
        let clock = match self.own_clock {
            Some(clock) if clock.wall_offset_ms.abs_diff(wall_offset_ms) < CLOCK_JUMP_MS => clock,
            _ => OwnClock { id: new_clock_id(), wall_offset_ms },
        };
        self.own_clock = Some(clock);
        Heartbeat { instance: clock.id, clock_ms: now.as_millis() as u64 }
    }

    /// Sets the timer, given the shortest time after which any server takes this one for expired.
    pub(crate) fn schedule(&mut self, now: Duration, shortest_expiry: Duration) {
        self.next_at =
            now.saturating_add((shortest_expiry / HEARTBEATS_PER_EXPIRY).max(MIN_INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ship() -> ServerName {
        "ship".parse().unwrap()
    }

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn signed_at(seconds: u64) -> Heartbeat {
        Heartbeat { instance: Serial(1), clock_ms: seconds * 1000 }
    }

    #[test]
    fn the_age_starts_from_the_claim_and_grows() {
        let mut heartbeats = Heartbeats::default();
        heartbeats.record(at(100), &ship(), &signed_at(7), Some(2000));
        assert_eq!(heartbeats.age(at(103), &ship()), Some(at(5)));
    }

    #[test]
    fn a_withheld_heartbeat_shows_its_true_age() {
        let mut heartbeats = Heartbeats::default();
        heartbeats.record(at(100), &ship(), &signed_at(0), Some(0));
        heartbeats.record(at(200), &ship(), &signed_at(10), Some(0));
        // It was withheld for 90 s, of which 100 ms could be drift.
        assert_eq!(heartbeats.age(at(200), &ship()), Some(Duration::from_millis(89_900)));
    }

    #[test]
    fn a_duplicate_only_supplies_a_missing_age() {
        let mut heartbeats = Heartbeats::default();
        heartbeats.record_duplicate(at(1), &ship(), &signed_at(0), Some(0));
        assert_eq!(heartbeats.age(at(1), &ship()), None);
        heartbeats.record(at(2), &ship(), &signed_at(1), None);
        assert_eq!(heartbeats.age(at(2), &ship()), None);
        heartbeats.record_duplicate(at(2), &ship(), &signed_at(1), Some(3000));
        heartbeats.record_duplicate(at(2), &ship(), &signed_at(1), Some(0));
        assert_eq!(heartbeats.age(at(2), &ship()), Some(at(3)));
    }

    #[test]
    fn a_suspend_begins_a_new_clock() {
        let mut heartbeats = Heartbeats::default();
        assert_eq!(heartbeats.next_own(at(1), Timestamp(1000), || Serial(1)).instance, Serial(1));
        assert_eq!(heartbeats.next_own(at(2), Timestamp(2500), || Serial(2)).instance, Serial(1));
        assert_eq!(heartbeats.next_own(at(3), Timestamp(60_000), || Serial(3)).instance, Serial(3));
    }

    #[test]
    fn a_tiny_expiry_does_not_cause_a_flood() {
        let mut heartbeats = Heartbeats::default();
        heartbeats.schedule(at(10), at(60));
        assert_eq!(heartbeats.next_at(), at(25));
        heartbeats.schedule(at(10), Duration::ZERO);
        assert_eq!(heartbeats.next_at(), at(10) + MIN_INTERVAL);
    }
}
