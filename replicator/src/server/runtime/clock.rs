//! The machine's clocks, as the protocol is given them.

use std::cell::Cell;
use std::fs;
use std::time::{Instant, SystemTime};

use tidepost_queues::Uptime;
use tidepost_wire::Timestamp;

use crate::server::core::{Now, UPTIME_AGE};

#[derive(Clone)]
pub(super) struct Clock {
    began: Instant,
    /// The uptime takes far longer to read than the other clocks, so it is kept with the wall time of its reading.
    /// After a suspend or a step the wall clock has moved, and it is read again at once.
    uptime: Cell<(Timestamp, Option<Uptime>)>,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self { began: Instant::now(), uptime: Cell::new((wall_time(), read_uptime())) }
    }

    pub(super) fn now(&self) -> Now {
        let (wall, (read_at, _)) = (wall_time(), self.uptime.get());
        if wall < read_at || wall.since(read_at) >= UPTIME_AGE {
            self.uptime.set((wall, read_uptime()));
        }
        Now { elapsed: self.began.elapsed(), wall, uptime: self.uptime.get().1 }
    }
}

fn wall_time() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}

/// Only Linux has these files.
fn read_uptime() -> Option<Uptime> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.replace('-', "");
    let boot = u64::from_str_radix(boot_id.get(..16)?, 16).ok()?;
    let seconds: f64 = fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
    Some(Uptime { boot, millis: (seconds * 1000.0) as u64 })
}
