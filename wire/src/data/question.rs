//! The requests and responses with which a server gets lost data back from its peers.
//!
//! A host, the server that orders a stream, may have been restored from a backup. It then asks its
//! followers for their copies of its streams. It also asks origins, the servers that submitted
//! writes, for the batches that they keep in their sent logs. A sent log is an origin's record of
//! the deltas (writes) that it has sent to one host, and an offset in it counts the deltas before
//! that point. The log is divided into lanes, one for each start of the origin. A server has one
//! question open on a connection at a time, and believes only those parts of an answer that carry a
//! host's signature.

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

/// A request for data that the asker may have lost.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Asks how far the receiver has committed each of the asker's streams, for names after
    /// `after`.
    Marks { after: Option<StreamName> },
    /// Asks for the committed runs (groups of consecutive deltas) of each stream that end after the
    /// given place. `host` is the asker or the receiver.
    Runs {
        host: ServerName,
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")]
        after: Vec<(StreamName, Place)>,
    },
    /// Asks which lanes the receiver's sent log for the asker holds, from this offset on.
    Lanes { from: u64 },
    /// Asks for the batches that have their outcomes, between two offsets in the receiver's sent
    /// log.
    Kept { after: u64, through: u64 },
}

/// The response to the [`Question`] of the same name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// One page of streams, each with the end of its copy. An empty page is the last.
    Marks(
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")]
        Vec<(StreamName, Mark)>,
    ),
    /// The runs of as many streams as fit, in the order asked, and at least those of the first.
    Runs(#[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<StreamRuns>),
    /// One page of lanes. `next` is the offset to ask from if there are more.
    Lanes {
        #[serde(deserialize_with = "at_most::<{ limits::HELLO_LANES }, _, _>")]
        lanes: Vec<KeptLane>,
        next: Option<u64>,
    },
    /// Encoded batches with their outcomes, through the offset `reached`. A batch that cannot be
    /// read is left out.
    Kept {
        #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
        batches: Vec<(Bytes, SealedOutcomes)>,
        reached: u64,
    },
}

/// How long the sender of an [`Answer`] has had each run or batch in it, in order and in seconds. It
/// follows the answer on a link with the capability `ages`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ages(
    #[serde(deserialize_with = "at_most::<{ limits::ANSWER_RUNS }, _, _>")] pub Vec<u64>,
);

/// A part of one stream's history.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamRuns {
    #[serde(deserialize_with = "at_most::<{ limits::ANSWER_RUNS }, _, _>")]
    pub runs: Vec<CommittedRun>,
    /// The end of the sender's copy, or the zero place if the asker may not read the stream.
    pub head: Place,
    /// Whether the sender has further runs that it can read.
    pub more: bool,
}

/// A committed run, with everything needed to verify it alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommittedRun {
    pub applied: AppliedRun,
    /// What the stream was before the run.
    pub life: Option<Life>,
    /// The host's signature that the run has committed.
    pub notice: CommitProof,
}

/// The extent of one lane in an origin's sent log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptLane {
    pub lane: LaneId,
    /// The offset in the sent log at which the lane starts.
    pub start: u64,
    /// The last lane number whose outcome the origin has.
    pub settled: u64,
    /// The last lane number that may have been sent.
    pub sent: u64,
}
