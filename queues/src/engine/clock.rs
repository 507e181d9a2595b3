//! The time by which ages and times to live are measured, and the row that carries it from one start to the next.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_wire::Timestamp;

use super::rows::Rows;
use super::store::Store;
use crate::base::error::Result;
use crate::base::table::{Key, Table};

/// Milliseconds on one server's steady clock, which never goes back and takes no notice of steps of the wall clock.
///
/// The clock is set to the wall clock's time when a store is first used. So the wall times in rows of format 1 can be
/// read as steady times. After that only differences mean anything, and only at the same server.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SteadyTime(pub u64);

impl SteadyTime {
    /// This much later, or the end of time.
    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// This much earlier, or the start of time.
    pub fn before(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The time from `earlier` to this, or zero if that is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// How long a machine has been on, including any time for which it was suspended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uptime {
    /// Differs for every boot of every machine.
    #[serde(with = "postcard::fixint::be")]
    pub boot: u64,
    pub millis: u64,
}

/// What each clock read at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    pub steady: SteadyTime,
    pub wall: Timestamp,
    /// `None` on a system that does not tell.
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
    /// To be called for every commit, so that no row has a later time than the stored reading.
    pub fn set_clock_reading(&mut self, reading: &ClockReading) {
        self.put_lazily(reading_key(), reading);
    }
}
