//! What a server asks a peer for when it has lost something. It has one question open on a connection
//! at a time, and believes of the answer only what carries a host's signature.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::applied::AppliedRun;
use super::outcome::SealedOutcomes;
use super::proof::CommitProof;
use super::stream::{Life, Mark, Place};
use crate::base::codec::at_most;
use crate::base::id::LaneId;
use crate::base::limits;
use crate::base::name::{ServerName, StreamName};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// How far the receiver has committed the asker's streams, from the name after this one.
    Marks { after: Option<StreamName> },
    /// The committed runs of each stream that end after its place. The host is the asker or the receiver.
    Runs {
        host: ServerName,
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")]
        after: Vec<(StreamName, Place)>,
    },
    /// The lanes of which the receiver has deltas in its sent log, from this offset in its sent log on.
    Lanes { from: u64 },
    /// The settled batches between two offsets in its sent log.
    Kept { after: u64, through: u64 },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// An empty page is the last.
    Marks(#[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<(StreamName, Mark)>),
    /// For as many of the streams as fit, and at least for the first.
    Runs(#[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<StreamRuns>),
    Lanes {
        #[serde(deserialize_with = "at_most::<{ limits::HELLO_LANES }, _, _>")]
        lanes: Vec<KeptLane>,
        next: Option<u64>,
    },
    /// Each batch with its outcomes, and the offset that they reach. One that cannot be read is left out.
    Kept {
        #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
        batches: Vec<(Bytes, SealedOutcomes)>,
        reached: u64,
    },
}

/// Some of one stream's history.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamRuns {
    #[serde(deserialize_with = "at_most::<{ limits::ANSWER_RUNS }, _, _>")]
    pub runs: Vec<NoticedRun>,
    /// The end of the copy. It is the start for a stream that the asker may not read.
    pub head: Place,
    /// Whether there are more that can be read.
    pub more: bool,
}

/// A committed run, with all that it takes to check it alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NoticedRun {
    pub applied: AppliedRun,
    /// What the stream was before it.
    pub life: Option<Life>,
    pub notice: CommitProof,
}

/// A lane, the offset in the sent log at which it starts, and the last of its numbers that is settled
/// and that may have been sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptLane {
    pub lane: LaneId,
    pub start: u64,
    pub settled: u64,
    pub sent: u64,
}
