//! The JSON of the `queue` commands.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidepost_replicator::{Amended, Queue, QueuedDelta};
use tidepost_wire::{ContentType, DeltaId, ServerName};
use utoipa::ToSchema;

/// A delta is in the first column of a shape whose limit its age is under. The last has no limit.
pub(crate) const AGE_LIMITS_S: [u64; 7] = [10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum QueueState {
    Outbound,
    Unsettled,
    Inbound,
    Dead,
}

impl QueueState {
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

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct QueueEntry {
    pub(crate) id: String,
    #[schema(value_type = String)]
    pub(crate) peer: ServerName,
    pub(crate) stream: String,
    pub(crate) state: QueueState,
    pub(crate) age_s: u64,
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

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Paused {
    pub(crate) paused: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Reported {
    pub(crate) dead_until: u64,
}

/// `queue show`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct QueueDetail {
    #[serde(flatten)]
    pub(crate) entry: QueueEntry,
    pub(crate) may_drop: bool,
    /// `None` if the delta cannot be read, and then `damage` says why.
    pub(crate) content: Option<Content>,
    pub(crate) damage: Option<String>,
    /// Each record, as `{"data"}` or `{"data_base64"}`, if they were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Object>>)]
    pub(crate) payload: Option<Vec<Box<RawValue>>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Content {
    /// In words, such as `append`, or `create, close`.
    pub(crate) change: String,
    #[schema(value_type = Option<String>)]
    pub(crate) content_type: Option<ContentType>,
    pub(crate) records: u32,
    pub(crate) bytes: u64,
    pub(crate) has_idempotency_key: bool,
    /// In words, such as `only at version 7`.
    pub(crate) conditions: Vec<String>,
}

/// The deltas of one queue, or of one stream in it, by age.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ShapeRow {
    #[schema(value_type = String)]
    pub(crate) peer: ServerName,
    pub(crate) state: QueueState,
    pub(crate) stream: Option<String>,
    pub(crate) total: u64,
    pub(crate) oldest_age_s: u64,
    /// Those under 10 s, 1 min, 10 min, 1 h, 6 h, 1 d and 7 d old, and the rest.
    #[schema(value_type = Vec<u64>)]
    pub(crate) ages: [u64; AGE_LIMITS_S.len() + 1],
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ids {
    pub(crate) ids: Vec<String>,
}

/// What `queue drop` or `queue requeue` did, or would do, to one delta.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct AmendedEntry {
    pub(crate) id: String,
    /// The queue that it was taken from. `None` if it was left, and then `reason` says why.
    pub(crate) from: Option<QueueState>,
    pub(crate) new_id: Option<String>,
    pub(crate) reason: Option<String>,
    /// Whether the deltas after it were not tried.
    pub(crate) stops: bool,
}

impl AmendedEntry {
    pub(crate) fn new(id: &DeltaId, amended: &Amended) -> Self {
        let (from, new_id, reason) = match amended {
            Amended::Dropped(queue) => (Some((*queue).into()), None, None),
            Amended::Requeued(new_id) => (Some(QueueState::Dead), new_id.map(|id| id.to_string()), None),
            Amended::Left(obstacle) => (None, None, Some(obstacle.to_string())),
        };
        Self { id: id.to_string(), from, new_id, reason, stops: amended.stops_the_rest() }
    }
}
