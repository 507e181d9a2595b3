//! What became of deltas at their host.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::content_type::ContentType;
use super::proof::CommitProof;
use super::stream::{Expiry, Life, Tail};
use crate::base::codec::at_most;
use crate::base::hash::Hash;
use crate::base::id::{LaneId, Timestamp};
use crate::base::limits;
use crate::base::name::{ApplyName, StreamName};

/// Why a host did not commit a delta. The text gives the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    #[error(
        "the host has not granted this server that change to the stream; ask its operator for --append, or --write to close and delete"
    )]
    NotGranted,
    #[error(
        "its records take {bytes} bytes and the host admits {limit}; send smaller deltas, or raise limits.max_delta at the host"
    )]
    TooLarge { bytes: u64, limit: u64 },
    #[error("its records are not what the delta says they are; submit them again from their source")]
    Malformed,
    #[error("the stream does not exist; create it first, or append with --create")]
    NoStream,
    #[error(
        "the stream was deleted and made again since this server last heard of it; submit again if the new one should have it"
    )]
    Replaced,
    #[error("the stream exists already, as {}; use that one, or delete it first", describe(.0))]
    Exists(Life),
    #[error("the stream holds {content_type}; send that content type")]
    WrongType { content_type: ContentType },
    #[error("the stream is closed at version {}; append to another one", .0.version)]
    Closed(Tail),
    #[error("its idempotency key was used before with other records; send the same records, or use a new key")]
    KeyReused,
    #[error(
        "this server has made {limit} streams at the host, which is its quota; delete some, or raise limits.streams at the host"
    )]
    TooManyStreams { limit: u64 },
    #[error("an operator dropped it before it was sent; submit it again if it is still wanted")]
    Dropped,
    #[error("the stream does not end at the offset that was given; read what is new, and try again from there")]
    NotAtTail(Option<Tail>),
    #[error("its sequence does not sort after that of an earlier append; send a later one")]
    SequenceNotLater,
    #[error(
        "its producer has gone on to epoch {epoch}, so this one is fenced; stop, or start again with a later epoch"
    )]
    StaleEpoch { epoch: u64 },
    #[error("a producer's new epoch must start at number 0")]
    EpochNotFromZero,
    #[error("its producer's next number is {expected}; send the writes before it first")]
    ProducerGap { expected: u64 },
    #[error("the stream's rules do not allow it: {0}")]
    Declined(String),
    #[error("the stream's Apply failed on it, and changed nothing; ask the host's operator, whose log has the cause")]
    ApplyFailed,
    #[error("its host runs no Apply named {0}; check the name, or send it again once the host's program has that one")]
    NoApply(ApplyName),
    #[error("the stream is broken at its host; send it again once the operator there has run `tidepost repair`")]
    Broken,
    #[error(
        "its host lost data, and has later deltas again but not this one; look in the stream, and submit it again if it is still wanted"
    )]
    Overtaken,
    #[error("it was damaged on its host's disk before it was applied; send it again")]
    Damaged,
}

impl Rejection {
    /// The stream's end when the delta was rejected, if the rejection names that.
    pub fn tail(&self) -> Option<Tail> {
        match self {
            Self::Closed(tail) => Some(*tail),
            Self::NotAtTail(tail) => *tail,
            _ => None,
        }
    }
}

fn describe(Life { content_type, closed, expiry, apply, .. }: &Life) -> String {
    let expiry = match expiry {
        None => "that does not expire".into(),
        Some(Expiry::Idle { seconds }) => format!("with a time to live of {seconds} s"),
        Some(Expiry::At(_)) => "with a time to expire".into(),
    };
    let apply = apply.as_ref().map_or(String::new(), |name| format!(", under the Apply {name}"));
    format!("{} {content_type} {expiry}{apply}", if *closed { "closed" } else { "open" })
}

/// What became of one delta.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It is in the history, and this is the stream's end just after it.
    Committed(Tail),
    /// What it asks for was done before, and this was the stream's end then.
    Duplicate(Tail),
    Rejected(Rejection),
    /// Its producer's write of that number has committed before. This is the stream's end now, and
    /// that producer's last number.
    Resent {
        tail: Tail,
        last_seq: u64,
    },
}

impl Outcome {
    /// Whether it did nothing because that had been done.
    pub fn is_duplicate(&self) -> bool {
        matches!(self, Self::Duplicate(_) | Self::Resent { .. })
    }
}

/// The outcomes of one run's deltas.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOutcomes {
    pub stream: StreamName,
    /// The stream's index after the run: a copy that has come this far shows these outcomes.
    pub index: u64,
    #[serde(deserialize_with = "at_most::<{ limits::BATCH_DELTAS }, _, _>")]
    pub outcomes: Vec<Outcome>,
}

/// The outcomes of one batch's deltas.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcomes {
    pub lane: LaneId,
    pub first: u64,
    /// What the host decided on entry, and [`Batch::digest`](crate::Batch::digest). With these, a host that has
    /// lost the batch can take it back from its origin, and commit the same history again.
    pub time: Timestamp,
    pub lamport: u64,
    pub digest: Hash,
    #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
    pub runs: Vec<RunOutcomes>,
}

impl Outcomes {
    /// Each outcome, with its lane number and its run.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &RunOutcomes, &Outcome)> {
        let outcomes = self.runs.iter().flat_map(|run| run.outcomes.iter().map(move |outcome| (run, outcome)));
        (0..).zip(outcomes).map(|(n, (run, outcome))| (self.first.saturating_add(n), run, outcome))
    }

    /// The number after its last.
    fn end(&self) -> u64 {
        self.first.saturating_add(self.runs.iter().map(|run| run.outcomes.len() as u64).sum())
    }

    /// Takes out its first `count` outcomes, or all that it has.
    pub fn take_first(&mut self, count: usize) -> Self {
        let (mut taken, mut left) = (Self { runs: Vec::new(), ..*self }, count);
        while let Some(run) = self.runs.first_mut().filter(|_| left > 0) {
            let part = match run.outcomes.len() {
                length if length <= left => self.runs.remove(0),
                _ => RunOutcomes { stream: run.stream.clone(), outcomes: run.outcomes.drain(..left).collect(), ..*run },
            };
            left -= part.outcomes.len();
            taken.runs.push(part);
        }
        self.first = taken.end();
        taken
    }
}

/// Encoded [`Outcomes`], under their host's seal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedOutcomes {
    pub encoded: Bytes,
    pub word: CommitProof,
}
