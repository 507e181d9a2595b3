//! Reads the machine's clocks for the protocol's state machine. That has no clock of its own, so
//! that it can be simulated, and is given the time with every input.
//!
//! The monotonic clock drives timers. The wall clock and the machine's uptime let the protocol
//! measure the ages of stored things across restarts, suspends and steps of the wall clock.

use std::cell::Cell;
use std::fs;
use std::time::{Instant, SystemTime};

use tidepost_queues::Uptime;
use tidepost_wire::Timestamp;

use crate::server::core::{Now, UPTIME_AGE};

/// The source of every [`Now`] of one node.
#[derive(Clone)]
pub(super) struct Clock {
    /// The zero of the monotonic time.
    began: Instant,
    /// The uptime takes far longer to read than the other clocks, so it is cached.
    uptime: Cell<CachedUptime>,
}

/// One reading of the machine's uptime.
#[derive(Clone, Copy)]
struct CachedUptime {
    /// The wall time of the reading. A suspend or a step of the clock moves the wall time away from
    /// this, so the uptime is then read again at once.
    read_at: Timestamp,
    uptime: Option<Uptime>,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self {
            began: Instant::now(),
            uptime: Cell::new(CachedUptime { read_at: wall_time(), uptime: read_uptime() }),
        }
    }

    pub(super) fn now(&self) -> Now {
        let wall = wall_time();
        let read_at = self.uptime.get().read_at;
        if wall < read_at || wall.since(read_at) >= UPTIME_AGE {
            self.uptime.set(CachedUptime { read_at: wall, uptime: read_uptime() });
        }
        Now { elapsed: self.began.elapsed(), wall, uptime: self.uptime.get().uptime }
    }
}

pub(super) fn wall_time() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}

/// Reads the boot's id and the time since the boot. It returns `None` except on Linux.
fn read_uptime() -> Option<Uptime> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.replace('-', "");
    let boot = u64::from_str_radix(boot_id.get(..16)?, 16).ok()?;
    let seconds: f64 =
        fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
    Some(Uptime { boot, millis: (seconds * 1000.0) as u64 })
}
