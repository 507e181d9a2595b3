//! The JSON that the API answers with and the commands print. Scripts rely on these field names.

mod cluster;
pub(crate) mod contract;
mod mesh;
pub(crate) mod offset;
pub(crate) mod pattern;
mod peer;
mod queue;
mod role;
mod status;
mod token;
mod upkeep;

use serde::{Deserialize, Serialize};
use tidepost_replicator::{Head, Progress, Receipt};
use tidepost_wire::{ContentType, Outcome, Rejection, Timestamp};
use utoipa::ToSchema;

pub(crate) use self::cluster::{
    ClusterBody, Coordinator, ForcedRecovery, HandedOver, MemberInvited, MemberRemoval, holds_role,
};
pub(crate) use self::mesh::{ExportReport, Exported, Imported, Invitation, Invited, JoinRequest, Rotated};
pub(crate) use self::peer::{FollowFrom, PeerChange, PeerChanged, PeerEntry, PeerHold, PeerRemoval, Retried};
pub(crate) use self::queue::{
    AGE_LIMITS_S, AmendedEntry, Content, Ids, Paused, QueueDetail, QueueEntry, QueueState, Reported, ShapeRow,
};
pub(crate) use self::role::{HeartbeatBody, RoleBody};
pub(crate) use self::status::{Finding, Level, PeerStatusBody, Route, State, StatusBody};
pub(crate) use self::token::{Grant, TokenAdded, TokenEntry, TokenGrants, TokenName, TokenRemoval};
pub(crate) use self::upkeep::{Damage, Finished, Gap, Repaired, Retired, Trimmed, VerifyEntry, VerifyPage};

const UNKNOWN: &str =
    "its outcome is unknown, since its host was removed or has lost the receipt: it may have committed there";

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ProblemBody {
    pub(crate) title: String,
    pub(crate) status: u16,
    pub(crate) detail: String,
    /// Whether this is the word of the stream's host.
    pub(crate) rejected: bool,
    /// What an import had taken before it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) imported: Option<Imported>,
    /// From a standby of a cluster, if it knows of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) coordinator: Option<Coordinator>,
}

/// Part of a listing. `next` is the `after` of the next part.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) next: Option<String>,
}

impl<T> FromIterator<T> for Page<T> {
    /// The only page of a listing.
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self { items: items.into_iter().collect(), next: None }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RecordsPage<R> {
    pub(crate) records: Vec<R>,
    /// The place after the last of them, in their history.
    #[schema(value_type = String)]
    pub(crate) offset: Option<String>,
    pub(crate) version: u64,
    /// The first record that is kept here comes after this version.
    pub(crate) floor: u64,
    pub(crate) hash: String,
    #[schema(value_type = String)]
    pub(crate) content_type: ContentType,
    /// Differs between streams that have had the same name.
    pub(crate) incarnation: String,
    pub(crate) closed: bool,
    pub(crate) broken: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct FeedBody<R> {
    pub(crate) records: Vec<R>,
    /// The gaps that this page has passed, whether or not a record has followed them yet.
    #[serde(default)]
    pub(crate) gaps: Vec<FeedGap>,
    /// Null with `order=lamport`.
    pub(crate) cursor: Option<String>,
    /// False if the page was cut short.
    pub(crate) up_to_date: bool,
}

/// Versions of a stream that this server never got, or has lost.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct FeedGap {
    pub(crate) stream: String,
    #[serde(flatten)]
    pub(crate) gap: Gap,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FeedOrder {
    /// As they committed here
    Arrival,
    /// As all servers agree. It cannot be resumed or followed
    Lamport,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct ReceiptBody {
    pub(crate) id: String,
    pub(crate) stream: String,
    pub(crate) state: String,
    pub(crate) version: Option<u64>,
    pub(crate) reason: Option<String>,
}

impl From<&Receipt> for ReceiptBody {
    fn from(receipt: &Receipt) -> Self {
        let (state, version, reason) = match &receipt.progress {
            Progress::Queued => ("queued", None, None),
            Progress::Relayed => ("relayed", None, None),
            Progress::Acked => ("acked", None, None),
            Progress::Unknown => ("unknown", None, Some(UNKNOWN.into())),
            Progress::Settled(Outcome::Committed(tail)) => ("committed", Some(tail.version), None),
            Progress::Settled(Outcome::Duplicate(tail) | Outcome::Resent { tail, .. }) => {
                ("duplicate", Some(tail.version), None)
            }
            Progress::Settled(Outcome::Rejected(why @ Rejection::Dropped)) => ("dropped", None, Some(why.to_string())),
            Progress::Settled(Outcome::Rejected(rejection)) => ("rejected", None, Some(rejection.to_string())),
        };
        Self { id: receipt.id.to_string(), stream: receipt.stream.to_string(), state: state.into(), version, reason }
    }
}

/// Numbers of records, by how far they have come, and the receipt of the last.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Appended {
    pub(crate) committed: u64,
    pub(crate) duplicate: u64,
    pub(crate) queued: u64,
    #[serde(flatten)]
    #[schema(value_type = ReceiptBody)]
    pub(crate) last: Option<ReceiptBody>,
}

/// What a delete would remove.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct DryDelete {
    pub(crate) stream: String,
    pub(crate) dry_run: bool,
    /// Those that are kept here. Null at a remote that has no copy.
    pub(crate) records: Option<u64>,
}

/// The copy that `forget` deleted, or would.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Forgotten {
    pub(crate) stream: String,
    pub(crate) dry_run: bool,
    pub(crate) records: u64,
    /// Why it was broken.
    pub(crate) broken: Option<String>,
    /// Whether it is still followed and granted, so that it is copied anew.
    pub(crate) followed: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct StreamEntry {
    pub(crate) stream: String,
    pub(crate) version: u64,
    pub(crate) hash: String,
    pub(crate) state: String,
    #[schema(value_type = Option<String>)]
    pub(crate) content_type: Option<ContentType>,
    /// Why it is broken.
    pub(crate) reason: Option<String>,
    /// The first record that is kept here comes after this version.
    pub(crate) floor: u64,
    pub(crate) gaps: Vec<Gap>,
}

impl StreamEntry {
    /// A deleted stream has none.
    pub(super) fn new(head: &Head) -> Option<Self> {
        let (mark, life, gaps) = (head.state.mark, head.state.life.as_ref(), Gap::all_of(head));
        let state = match head.broken {
            Some(_) => "broken",
            None if life.is_some() && !gaps.is_empty() => "gap",
            None if life?.closed => "closed",
            None => "open",
        };
        Some(Self {
            stream: head.stream.to_string(),
            version: mark.place.version,
            hash: mark.hash.to_string(),
            state: state.into(),
            content_type: life.map(|life| life.content_type.clone()),
            reason: head.broken.clone(),
            floor: head.floor(),
            gaps,
        })
    }
}

/// RFC 3339, in UTC. Another server's clock may say anything.
pub(crate) fn time_text(Timestamp(ms): Timestamp) -> String {
    let time = i64::try_from(ms).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
}

/// A time before 1970 counts as its start.
pub(super) fn timestamp_of(time: jiff::Timestamp) -> Timestamp {
    Timestamp(time.as_millisecond().max(0) as u64)
}
