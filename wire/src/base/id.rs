//! The small numeric identifiers: of lanes, of deltas, of positions in a server's log of commits,
//! and of times.
//!
//! A delta is one atomic write to a stream. A lane is the sequence of deltas that one server (the
//! origin) sent to another (the host) between a start and a stop. Each start takes a new random
//! lane id, so a delta's id is not reused even after a restore. All of these are plain values that
//! are stored and sent, so their encodings are frozen.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::name::NameError;

/// The random id of a lane: the deltas that one origin sent to one host between a start and a stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneId(#[serde(with = "postcard::fixint::be")] pub u64);

impl LaneId {
    /// The id of the delta with this number in the lane. Numbers start at 1.
    pub fn delta(self, number: u64) -> DeltaId {
        DeltaId { lane: self, number }
    }
}

impl fmt::Display for LaneId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A delta's lane and number. As text, such as `5f0c2a9e41d7b386-1`, it is the id of the delta's
/// receipt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeltaId {
    pub lane: LaneId,
    /// The delta's number in its lane, from 1.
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
        parse()
            .ok_or_else(|| NameError::new("receipt id", text, "it looks like 5f0c2a9e41d7b386-1"))
    }
}

/// A position in one server's commit index, which is not Raft's number of that name, but a log of
/// the runs (consecutive deltas for one stream) that the server has committed, over all its
/// streams. The first run is at 1.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub u64);

/// Milliseconds since 1970 on one server's clock. Timestamps never decide the order of deltas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The timestamp that is `time` later. The sum saturates.
    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// The time from `earlier` to this timestamp, or zero if `earlier` is the later of the two.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}
