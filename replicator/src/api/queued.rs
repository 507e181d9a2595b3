//! Single deltas in a node's queues: choosing them, looking at them, dropping and requeueing them.

use std::ops::Range;
use std::time::Duration;

use tidepost_queues::{DeadCause, StoreError};
use tidepost_wire::{Delta, DeltaId, Pattern, ServerName, StreamRef, Timestamp};

use crate::Refusal;

/// Where a delta waits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Queue {
    /// Not yet acked by its host.
    Outbound,
    /// Acked, with no outcome yet.
    Unsettled,
    /// On disk here, and not yet committed.
    Inbound,
    Dead,
}

/// Which deltas a listing shows. The default is all of them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Selection {
    pub queues: Vec<Queue>,
    pub peer: Option<ServerName>,
    /// The stream's name, and its host.
    pub pattern: Pattern,
    pub host: Option<ServerName>,
    pub min_age: Duration,
    /// Only those that had that age at this [`crate::Status::time`], and none that have come since.
    pub as_of: Option<Timestamp>,
    /// Only the dead letters that were made while [`crate::Status::dead_letters_made`] was in this range.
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
    pub id: DeltaId,
    /// The server that it is going to or came from.
    pub peer: ServerName,
    pub stream: StreamRef,
    pub queue: Queue,
    pub age: Duration,
    /// Why it is a dead letter, if it is one.
    pub cause: Option<DeadCause>,
}

/// The same, with what it holds.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OpenedDelta {
    pub queued: QueuedDelta,
    /// An error here is about this delta's bytes alone.
    pub delta: Result<Delta, StoreError>,
    /// Whether it is a dead letter, or was never sent.
    pub may_drop: bool,
}

/// What an operator does with queued deltas.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Amendment {
    /// Deletes dead letters, and turns deltas that were never sent into no-ops.
    Drop,
    /// Submits dead letters again, each as a new delta. With `force`, also those that may have
    /// committed at their host and would then commit twice, and those that close or delete. One that
    /// [rests on a condition](Obstacle::Conditional) then goes without it.
    Requeue { force: bool },
}

/// What that did, or would do, to one delta.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Amended {
    /// From this queue.
    Dropped(Queue),
    /// With its new id, unless it was a dry run.
    Requeued(Option<DeltaId>),
    /// Nothing was done to it.
    Left(Obstacle),
}

impl Amended {
    /// Whether the deltas after this one are not tried. They would overtake it, or meet the same.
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
    #[error("it is in no queue here; `tidepost receipt` tells what became of it")]
    NotQueued,
    #[error("its host may have it already, so only the host can settle it; wait for its outcome")]
    MayHaveBeenSent,
    #[error("it has been acknowledged, so it must be applied")]
    Inbound,
    #[error("it is not a dead letter, and is still on its way")]
    NotDead,
    #[error(
        "it may have committed at its host, and would then commit twice; look in the stream there, then drop it or give --force"
    )]
    InDoubt,
    #[error(
        "it would close or delete whichever stream has that name now; see `tidepost queue show`, then drop it or give --force"
    )]
    EndsStream,
    #[error(
        "its condition failed and would again, or its producer may since have used its number; look in the stream, then drop it, or give --force to send it without that"
    )]
    Conditional,
    #[error(transparent)]
    Refused(Refusal),
    #[error("{0}")]
    Unreadable(String),
}
