//! The JSON of `/v1/admin/queue` and of `tidepost queue`.
//!
//! Queues hold deltas, each one atomic write to a stream. A delta is `outbound` until the stream's
//! host (the server that orders its writes) acks it, `unsettled` until the host reports whether it
//! committed, and `inbound` while it waits to be committed here. A delta that did not commit is
//! `dead`: a dead letter, kept for an operator.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepost_replicator::{Amended, Queue, QueuedDelta};
use tidepost_wire::{ContentType, DeltaId, ServerName};
use utoipa::ToSchema;

/// The upper limits, in seconds, of the age columns of `queue shape`. A delta counts in the first
/// column whose limit it is under. One more column, with no limit, follows these.
pub(crate) const AGE_LIMITS_S: [u64; 7] = [10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400];

/// The queue that a delta is in.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum QueueState {
    Outbound,
    Unsettled,
    Inbound,
    Dead,
}

impl QueueState {
    /// The name of the queue in JSON and on the command line.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Outbound => "outbound",
            Self::Unsettled => "unsettled",
            Self::Inbound => "inbound",
            Self::Dead => "dead",
        }
    }
}

impl From<Queue> for QueueState {
    fn from(queue: Queue) -> Self {
        match queue {
            Queue::Outbound => Self::Outbound,
            Queue::Unsettled => Self::Unsettled,
            Queue::Dead => Self::Dead,
            _ => Self::Inbound,
        }
    }
}

/// One delta in a queue.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct QueueEntry {
    pub(crate) id: String,
    /// The server that the delta is for, or for an inbound delta the server that it came from.
    #[schema(value_type = String)]
    pub(crate) peer: ServerName,
    pub(crate) stream: String,
    pub(crate) state: QueueState,
    pub(crate) age_s: u64,
    /// Why a dead letter did not commit.
    pub(crate) reason: Option<String>,
}

impl From<&QueuedDelta> for QueueEntry {
    fn from(delta: &QueuedDelta) -> Self {
        Self {
            id: delta.id.to_string(),
            peer: delta.peer.clone(),
            stream: delta.stream.to_string(),
            state: delta.queue.into(),
            age_s: delta.age.as_secs(),
            reason: delta.cause.as_ref().map(ToString::to_string),
        }
    }
}

/// Whether the applying of deltas is paused.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Paused {
    pub(crate) paused: bool,
}

/// Confirms that dead letters have been marked as reported.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Reported {
    /// The `dead_letters_made` below which they are marked.
    pub(crate) dead_until: u64,
}

/// One queued delta in detail, for `queue show`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct QueueDetail {
    #[serde(flatten)]
    pub(crate) entry: QueueEntry,
    /// Whether `queue drop` would take the delta.
    pub(crate) may_drop: bool,
    /// Null if the delta cannot be read.
    pub(crate) content: Option<Content>,
    /// Why the delta cannot be read.
    pub(crate) damage: Option<String>,
    /// Each record, as `{"data"}` or `{"data_base64"}`, if they were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Object>>)]
    pub(crate) payload: Option<Vec<Box<RawValue>>>,
}

/// What a delta does, without its records.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Content {
    /// The change in words, such as `append`, or `create, close`.
    pub(crate) change: String,
    #[schema(value_type = Option<String>)]
    pub(crate) content_type: Option<ContentType>,
    /// The number of records.
    pub(crate) records: u32,
    /// The size of the records.
    pub(crate) bytes: u64,
    pub(crate) has_idempotency_key: bool,
    /// Each condition in words, such as `only at version 7`.
    pub(crate) conditions: Vec<String>,
}

/// The deltas of one queue, or of one stream in it, by age.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ShapeRow {
    #[schema(value_type = String)]
    pub(crate) peer: ServerName,
    pub(crate) state: QueueState,
    /// Null unless `by_stream` was asked for.
    pub(crate) stream: Option<String>,
    pub(crate) total: u64,
    pub(crate) oldest_age_s: u64,
    /// The numbers of deltas under 10 s, 1 min, 10 min, 1 h, 6 h, 1 d and 7 d old, and of the rest.
    #[schema(value_type = Vec<u64>)]
    pub(crate) ages: [u64; AGE_LIMITS_S.len() + 1],
}

/// The deltas to drop or requeue.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ids {
    pub(crate) ids: Vec<String>,
}

/// What `queue drop` or `queue requeue` did, or would do, to one delta.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct AmendedEntry {
    pub(crate) id: String,
    /// The queue that the delta was taken from. Null if it was left where it is.
    pub(crate) from: Option<QueueState>,
    /// The id under which a dead letter was submitted again.
    pub(crate) new_id: Option<String>,
    /// Why the delta was left where it is.
    pub(crate) reason: Option<String>,
    /// Whether the deltas after this one were not tried.
    pub(crate) stops: bool,
}

impl AmendedEntry {
    pub(crate) fn new(id: &DeltaId, amended: &Amended) -> Self {
        let (from, new_id, reason) = match amended {
            Amended::Dropped(queue) => (Some((*queue).into()), None, None),
            Amended::Requeued(new_id) => {
                (Some(QueueState::Dead), new_id.map(|id| id.to_string()), None)
            }
            Amended::Left(obstacle) => (None, None, Some(obstacle.to_string())),
        };
        Self { id: id.to_string(), from, new_id, reason, stops: amended.stops_the_rest() }
    }
}
