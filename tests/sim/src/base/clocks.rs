//! The wall clock and the uptime of a simulated machine, as functions of virtual time. Wall clocks
//! start wrong and can be stepped, since the protocol must not depend on them. The monotonic time
//! that a server's timers use is the simulation's own.

use std::time::Duration;

use tidepost_queues::Uptime;
use tidepost_replicator::protocol::Now;
use tidepost_wire::Timestamp;

/// A year of 365 days.
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// What a wall clock that is right reads at the start of a simulation.
const TRUE_START: Timestamp = Timestamp(1_700_000_000_000);

/// The clocks of one machine.
#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    /// What the wall clock read at the time `set_at`.
    wall: Timestamp,
    /// The virtual time at which the wall clock was last set.
    set_at: Duration,
    /// An id that changes with every boot.
    boot: u64,
    /// The virtual time of the last boot.
    booted_at: Duration,
}

impl Clocks {
    /// Derives clocks from a random number. One machine in four has no battery, and starts in 1970.
    /// The others are up to a year ahead.
    pub(crate) fn new(random: u64) -> Self {
        let error = Duration::from_millis(random % YEAR.as_millis() as u64);
        let wall = if random.is_multiple_of(4) { Timestamp(0) } else { TRUE_START.after(error) };
        Self { wall, set_at: Duration::ZERO, boot: random, booted_at: Duration::ZERO }
    }

    /// What the clocks show at the virtual time `now`.
    pub(crate) fn read(&self, now: Duration) -> Now {
        let uptime = Uptime { boot: self.boot, millis: (now - self.booted_at).as_millis() as u64 };
        Now { elapsed: now, wall: self.wall.after(now - self.set_at), uptime: Some(uptime) }
    }

    pub(crate) fn set_wall(&mut self, now: Duration, wall: Timestamp) {
        self.wall = wall;
        self.set_at = now;
    }

    pub(crate) fn reboot(&mut self, now: Duration) {
        self.boot = self.boot.wrapping_add(1);
        self.booted_at = now;
    }
}
