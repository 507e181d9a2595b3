//! The *steady* time, a clock that runs on across restarts and never steps, in which all stored
//! ages and deadlines are measured, and the row that carries it from one start to the next.
//!
//! Retention and expiry must not jump when the wall clock is set. So each commit stores a reading
//! of the steady clock beside the wall clock and the machine's uptime, from which the next start
//! works out how long the server was down. The replicator runs the clock; this module has only the
//! values and the row.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_wire::Timestamp;

use super::rows::Rows;
use super::store::Store;
use crate::base::error::Result;
use crate::base::table::{Key, Table};

/// Milliseconds on one server's steady clock, which never goes back and takes no notice of steps of
/// the wall clock.
///
/// The clock is set to the wall clock's time when a store is first used. So the wall times in rows
/// of format 1 can be read as steady times. After that only differences mean anything, and only at
/// the same server.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SteadyTime(pub u64);

impl SteadyTime {
    /// The time that is `time` later. The sum saturates.
    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The time that is `time` earlier, or zero.
    pub fn before(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The time from `earlier` to this one, or zero if `earlier` is the later of the two.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// How long a machine has been on, including any time for which it was suspended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uptime {
    /// An id that differs for every boot of every machine. Two uptimes are comparable only if their
    /// ids are equal.
    #[serde(with = "postcard::fixint::be")]
    pub boot: u64,
    pub millis: u64,
}

/// What each clock read at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    pub steady: SteadyTime,
    pub wall: Timestamp,
    /// The machine's uptime, or `None` on a system that does not report it.
    pub uptime: Option<Uptime>,
}

fn reading_key() -> Key<ClockReading> {
    Key::new(Table::Clock)
}

impl Rows {
    /// The reading of the last commit. A store that is new, or still in format 1, has none.
    pub fn clock_reading(&self) -> Result<Option<ClockReading>> {
        self.get(reading_key())
    }
}

impl Store {
    /// Stores the clocks with the next commit. Call this for every commit, so that no row has a
    /// later time than the stored reading.
    pub fn set_clock_reading(&mut self, reading: &ClockReading) {
        self.put_lazily(reading_key(), reading);
    }
}
