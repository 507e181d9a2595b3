//! A host's decision on each delta (write): committed, duplicate or rejected.
//!
//! A stream's host is the server that orders its writes. It makes one outcome for every delta in a
//! batch, signs them, and sends them to the origin, the server that submitted the batch. The origin
//! stores them as receipts. The texts of [`Rejection`] are shown to users. The variants' order is
//! their encoding, so new ones go at the end.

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
    #[error(
        "its records are not what the delta says they are; submit them again from their source"
    )]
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
    #[error(
        "its idempotency key was used before with other records; send the same records, or use a new key"
    )]
    KeyReused,
    #[error(
        "this server has made {limit} streams at the host, which is its quota; delete some, or raise limits.streams at the host"
    )]
    TooManyStreams { limit: u64 },
    #[error("an operator dropped it before it was sent; submit it again if it is still wanted")]
    Dropped,
    #[error(
        "the stream does not end at the offset that was given; read what is new, and try again from there"
    )]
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
    #[error(
        "the stream's Apply failed on it, and changed nothing; ask the host's operator, whose log has the cause"
    )]
    ApplyFailed,
    #[error(
        "its host runs no Apply named {0}; check the name, or send it again once the host's program has that one"
    )]
    NoApply(ApplyName),
    #[error(
        "the stream is broken at its host; send it again once the operator there has run `tidepost repair`"
    )]
    Broken,
    #[error(
        "its host lost data, and has later deltas again but not this one, which may have committed and been trimmed; look in the stream before you submit it again"
    )]
    Overtaken,
    #[error("it was damaged on its host's disk before it was applied; send it again")]
    Damaged,
}

/// The reason of [`Rejection::stream_full`]. It is compared, so it never changes.
const STREAM_FULL: &str = "its host already keeps as much as it may beyond its retention rule; send \
                           it again once `tidepost status` there no longer names the stream";

impl Rejection {
    /// The rejection of records for a stream whose host cannot trim it, and has no more room for
    /// that. It is no variant of its own, so that an origin of any release can decode it.
    pub fn stream_full() -> Self {
        Self::Declined(STREAM_FULL.into())
    }

    /// Whether this is [`Rejection::stream_full`], whose cause may pass.
    pub fn is_stream_full(&self) -> bool {
        matches!(self, Self::Declined(reason) if reason == STREAM_FULL)
    }

    /// The stream's end when the delta was rejected, if the rejection names that.
    pub fn tail(&self) -> Option<Tail> {
        match self {
            Self::Closed(tail) => Some(*tail),
            Self::NotAtTail(tail) => *tail,
            _ => None,
        }
    }
}

/// Describes an existing stream, for the text of [`Rejection::Exists`].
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
    /// The delta is in the history, and this is the stream's end just after it.
    Committed(Tail),
    /// What the delta asks for was done before, and this was the stream's end then.
    Duplicate(Tail),
    /// The delta changed nothing, for this reason.
    Rejected(Rejection),
    /// The producer's write with this number has committed before. `tail` is the stream's end now,
    /// and `last_seq` is the producer's last number.
    Resent { tail: Tail, last_seq: u64 },
}

impl Outcome {
    /// Whether the delta changed nothing because its work had already been done.
    pub fn is_duplicate(&self) -> bool {
        matches!(self, Self::Duplicate(_) | Self::Resent { .. })
    }
}

/// The outcomes of one run: consecutive deltas of a batch for the same stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOutcomes {
    pub stream: StreamName,
    /// The stream's index after the run: a copy that has come this far shows these outcomes.
    pub index: u64,
    /// One outcome for each slot of the run, in order.
    #[serde(deserialize_with = "at_most::<{ limits::BATCH_DELTAS }, _, _>")]
    pub outcomes: Vec<Outcome>,
}

/// The outcomes of one batch's deltas.
///
/// With `time`, `lamport` and `digest`, a host that has lost the batch can take it back from its
/// origin and commit the same history again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcomes {
    pub lane: LaneId,
    /// The first delta's number in its lane, the origin's sequence of deltas for this host.
    pub first: u64,
    /// The time that the host gave the batch when it entered the inbound queue.
    pub time: Timestamp,
    /// The Lamport stamp that the host gave the batch's first delta.
    pub lamport: u64,
    /// The batch's [`digest`](crate::Batch::digest).
    pub digest: Hash,
    #[serde(deserialize_with = "at_most::<{ limits::BATCH_RUNS }, _, _>")]
    pub runs: Vec<RunOutcomes>,
}

impl Outcomes {
    /// Each outcome, with its lane number and its run.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &RunOutcomes, &Outcome)> {
        let outcomes =
            self.runs.iter().flat_map(|run| run.outcomes.iter().map(move |outcome| (run, outcome)));
        (0..).zip(outcomes).map(|(n, (run, outcome))| (self.first.saturating_add(n), run, outcome))
    }

    /// The lane number after that of the last outcome.
    fn end(&self) -> u64 {
        self.first.saturating_add(self.runs.iter().map(|run| run.outcomes.len() as u64).sum())
    }

    /// Splits off the first `count` outcomes, or all if there are fewer. The rest stay in `self`.
    pub fn take_first(&mut self, count: usize) -> Self {
        let mut taken = Self { runs: Vec::new(), ..*self };
        let mut left = count;
        while left > 0
            && let Some(run) = self.runs.first_mut()
        {
            let part = if run.outcomes.len() <= left {
                self.runs.remove(0)
            } else {
                let outcomes = run.outcomes.drain(..left).collect();
                RunOutcomes { stream: run.stream.clone(), outcomes, ..*run }
            };
            left -= part.outcomes.len();
            taken.runs.push(part);
        }
        self.first = taken.end();
        taken
    }
}

/// Outcomes with their host's signature.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedOutcomes {
    /// The encoded [`Outcomes`]. These exact bytes are signed, so they are never encoded again.
    pub encoded: Bytes,
    /// The host's signature over `encoded` and the origin's name.
    pub proof: CommitProof,
}
