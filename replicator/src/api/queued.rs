//! The types with which an operator lists single deltas (atomic writes) in a node's queues, and
//! drops or requeues them.
//!
//! A delta waits at its *origin*, where it was submitted, until it has an outcome from the stream's
//! *host*, the server that orders it. At the host, and at each *follower* that keeps a copy, it
//! waits until it commits there. One that did not commit is kept as a *dead letter*. These types
//! are plain data, and the protocol does the work.

use std::ops::Range;
use std::time::Duration;

use tidepost_queues::{DeadCause, StoreError};
use tidepost_wire::{Delta, DeltaId, Pattern, ServerName, StreamRef, Timestamp};

use super::submission::Refusal;

/// Where a delta waits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Queue {
    /// The delta is at its origin, and its host has not acked it.
    Outbound,
    /// The delta's host has acked it, and has given no outcome yet.
    Unsettled,
    /// The delta is on disk at its host or at a follower, and is not yet committed there.
    Inbound,
    /// The delta was accepted and did not commit, or may not have. It waits for an operator.
    Dead,
}

/// Which deltas a listing shows. The default is all of them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Selection {
    /// Only deltas in these queues.
    pub queues: Vec<Queue>,
    /// Only deltas that are going to this server or came from it.
    pub peer: Option<ServerName>,
    /// Only deltas for streams whose names match.
    pub pattern: Pattern,
    /// Only deltas for streams of this host.
    pub host: Option<ServerName>,
    /// Only deltas of at least this age.
    pub min_age: Duration,
    /// Measures `min_age` at this [`Status::time`](crate::Status::time), and leaves out the deltas
    /// that have come since.
    pub as_of: Option<Timestamp>,
    /// Of the dead letters, only those that were made while
    /// [`Status::dead_letters_made`](crate::Status::dead_letters_made) was in this range.
    pub dead_made: Range<u64>,
    /// Of the dead letters, only those that [`crate::Node::mark_reported`] has not covered.
    pub only_unreported: bool,
}

impl Default for Selection {
    fn default() -> Self {
        let queues = vec![Queue::Outbound, Queue::Unsettled, Queue::Inbound, Queue::Dead];
        Self {
            queues,
            peer: None,
            pattern: Pattern::all(),
            host: None,
            min_age: Duration::ZERO,
            as_of: None,
            dead_made: 0..u64::MAX,
            only_unreported: false,
        }
    }
}

impl Selection {
    pub(crate) fn has_peer(&self, peer: &ServerName) -> bool {
        self.peer.as_ref().is_none_or(|wanted| wanted == peer)
    }

    /// Whether a delta passes the filters that need only its listing. The caller applies the
    /// others.
    pub(crate) fn has(&self, delta: &QueuedDelta) -> bool {
        self.queues.contains(&delta.queue)
            && self.has_peer(&delta.peer)
            && self.host.as_ref().is_none_or(|host| *host == delta.stream.host)
            && self.pattern.matches(&delta.stream.name)
            && delta.age >= self.min_age
    }
}

/// One delta in a queue.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct QueuedDelta {
    /// The delta's id.
    pub id: DeltaId,
    /// The server that the delta is going to or came from.
    pub peer: ServerName,
    /// The stream that the delta is for.
    pub stream: StreamRef,
    /// The queue that the delta is in.
    pub queue: Queue,
    /// How long the delta has waited.
    pub age: Duration,
    /// Why the delta is a dead letter, if it is one.
    pub cause: Option<DeadCause>,
}

/// One delta in a queue, with its contents.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OpenedDelta {
    /// The delta as a listing shows it.
    pub queued: QueuedDelta,
    /// The delta's change and records. An error here is about this delta's bytes alone.
    pub delta: Result<Delta, StoreError>,
    /// Whether the delta can be dropped, because it is a dead letter or was never sent.
    pub may_drop: bool,
}

/// What an operator does with queued deltas.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Amendment {
    /// Deletes dead letters, and turns deltas that were never sent into no-ops.
    Drop,
    /// Submits dead letters again, each as a new delta.
    ///
    /// With `force`, it also submits those that may have committed at their host and would then
    /// commit twice, and those that close or delete. A delta that [rests on a
    /// condition](Obstacle::Conditional) is then submitted without that condition.
    Requeue { force: bool },
}

/// What an [`Amendment`] did, or would do, to one delta.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Amended {
    /// The delta was dropped from this queue.
    Dropped(Queue),
    /// The delta was submitted again under this new id. A dry run gives no id.
    Requeued(Option<DeltaId>),
    /// The delta was left as it is.
    Left(Obstacle),
}

impl Amended {
    /// Whether the deltas after this one are not tried, because they would overtake it or meet the
    /// same obstacle.
    pub fn stops_the_rest(&self) -> bool {
        matches!(
            self,
            Self::Left(
                Obstacle::InDoubt
                    | Obstacle::EndsStream
                    | Obstacle::Conditional
                    | Obstacle::Refused(Refusal::DiskFull { .. } | Refusal::NotWriting)
            )
        )
    }
}

/// Why a delta was left as it is.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// No queue here has the delta.
    #[error("it is in no queue here; `tidepost receipt` tells what became of it")]
    NotQueued,
    /// The delta cannot be dropped, because its host may have it.
    #[error("its host may have it already, so only the host can settle it; wait for its outcome")]
    MayHaveBeenSent,
    /// The delta cannot be dropped, because this server has acked it.
    #[error("it has been acknowledged, so it must be applied")]
    Inbound,
    /// The delta cannot be requeued, because it is still on its way.
    #[error("it is not a dead letter, and is still on its way")]
    NotDead,
    /// The dead letter may have committed at its host. Requeueing it needs `force`.
    #[error(
        "it may have committed at its host, and would then commit twice; look in the stream there, then drop it or give --force"
    )]
    InDoubt,
    /// The dead letter closes or deletes a stream. Requeueing it needs `force`.
    #[error(
        "it would close or delete whichever stream has that name now; see `tidepost queue show`, then drop it or give --force"
    )]
    EndsStream,
    /// The dead letter has a condition. Requeueing it needs `force`, which removes the condition.
    #[error(
        "its condition failed and would again, or its producer may since have used its number; look in the stream, then drop it, or give --force to send it without that"
    )]
    Conditional,
    /// The new submission was refused.
    #[error(transparent)]
    Refused(Refusal),
    /// The delta's bytes cannot be read, for this cause.
    #[error("{0}")]
    Unreadable(String),
}
