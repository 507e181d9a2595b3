//! Each machine's wall clock and uptime.

use std::time::Duration;

use tidepost_queues::Uptime;
use tidepost_replicator::protocol::Now;
use tidepost_wire::Timestamp;

pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// What a wall clock that is right reads at the start of a simulation.
const TRUE_START: Timestamp = Timestamp(1_700_000_000_000);

#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    /// The wall clock read `wall` at the simulation's time `set_at`.
    wall: Timestamp,
    set_at: Duration,
    boot: u64,
    booted_at: Duration,
}

impl Clocks {
    /// One in four has no battery, and starts in 1970. The others are up to a year off.
    pub(crate) fn new(random: u64) -> Self {
        let error = Duration::from_millis(random % YEAR.as_millis() as u64);
        let wall = if random.is_multiple_of(4) { Timestamp(0) } else { TRUE_START.after(error) };
        Self { wall, set_at: Duration::ZERO, boot: random, booted_at: Duration::ZERO }
    }

    pub(crate) fn read(&self, now: Duration) -> Now {
        let uptime = Uptime { boot: self.boot, millis: (now - self.booted_at).as_millis() as u64 };
        Now { elapsed: now, wall: self.wall.after(now - self.set_at), uptime: Some(uptime) }
    }

    pub(crate) fn set_wall(&mut self, now: Duration, wall: Timestamp) {
        self.wall = wall;
        self.set_at = now;
    }

    pub(crate) fn reboot(&mut self, now: Duration) {
        (self.boot, self.booted_at) = (self.boot.wrapping_add(1), now);
    }
}
