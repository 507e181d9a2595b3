//! The numbers that name deltas, places in a server's commit index, and moments.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::name::NameError;

/// The random id of the deltas that one run of one origin sent to one host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneId(#[serde(with = "postcard::fixint::be")] pub u64);

impl LaneId {
    /// The delta with this number in the lane. Numbers start at 1.
    pub fn delta(self, number: u64) -> DeltaId {
        DeltaId { lane: self, number }
    }
}

impl fmt::Display for LaneId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A delta's lane and number. Its text is the id of its receipt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeltaId {
    pub lane: LaneId,
    pub number: u64,
}

impl fmt::Display for DeltaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.lane, self.number)
    }
}

impl FromStr for DeltaId {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let parse = || {
            let (lane, number) = text.split_once('-').filter(|(lane, _)| lane.len() == 16)?;
            Some(LaneId(u64::from_str_radix(lane, 16).ok()?).delta(number.parse().ok()?))
        };
        parse().ok_or_else(|| NameError::new("receipt id", text, "it looks like 5f0c2a9e41d7b386-1"))
    }
}

/// A place in one server's commit index. The first run that it commits is at 1.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub u64);

/// Milliseconds since 1970 on one server's wall clock. It is shown, and never orders or ages anything.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// This much later, or the end of time.
    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The time from `earlier` to this, or zero if the clock went back.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}
