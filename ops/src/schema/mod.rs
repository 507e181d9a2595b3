//! The JSON shapes, headers and text formats that the HTTP API and its clients share. The commands
//! print the same JSON with `--json`.
//!
//! Most files have the bodies of one group of routes, and are named after it. `mesh` has those of
//! invites, key rotation and bundles (files that carry replication traffic), and `upkeep` those of
//! `verify`, `repair` and `trim`. `contract` has the names of headers, `offset` a read position,
//! `pattern` a pattern of stream names, `page` the envelope of a listing, and `problem` the body of
//! an error.
//!
//! Scripts rely on every field name, so a field may be added but never renamed or removed. The doc
//! comments of the types that derive `ToSchema` are published in `/v1/openapi.json`. This folder
//! converts from the replicator's types, does no I/O, and imports nothing else of this crate.

mod cluster;
pub(crate) mod contract;
mod disk;
mod finding;
mod mesh;
pub(crate) mod offset;
mod page;
pub(crate) mod pattern;
mod peer;
mod peer_status;
mod problem;
mod queue;
mod receipt;
mod records;
mod role;
mod status;
mod stream;
mod time;
mod token;
mod upkeep;

pub(crate) use self::cluster::{
    ClusterBody, Coordinator, ForcedRecovery, HandedOver, MemberInvited, MemberRemoval, holds_role,
};
pub(crate) use self::disk::DiskBody;
pub(crate) use self::finding::{Finding, Level};
pub(crate) use self::mesh::{
    ExportReport, Exported, Imported, Invitation, Invited, JoinRequest, Rotated,
};
pub(crate) use self::page::Page;
pub(crate) use self::peer::{
    FollowFrom, PeerChange, PeerChanged, PeerEntry, PeerHold, PeerRemoval, Retried,
};
pub(crate) use self::peer_status::{PeerStatusBody, Route};
pub(crate) use self::problem::ProblemBody;
pub(crate) use self::queue::{
    AGE_LIMITS_S, AmendedEntry, Content, Ids, Paused, QueueDetail, QueueEntry, QueueState,
    Reported, ShapeRow,
};
pub(crate) use self::receipt::{Appended, ReceiptBody};
pub(crate) use self::records::{FeedBody, FeedGap, FeedOrder, RecordsPage};
pub(crate) use self::role::{HeartbeatBody, RoleBody};
pub(crate) use self::status::{State, StatusBody};
pub(crate) use self::stream::{DryDelete, Forgotten, StreamEntry};
pub(crate) use self::time::{time_text, timestamp_of};
pub(crate) use self::token::{Grant, TokenAdded, TokenEntry, TokenGrants, TokenName, TokenRemoval};
pub(crate) use self::upkeep::{
    Damage, Finished, Gap, Repaired, Retired, Trimmed, VerifyEntry, VerifyPage,
};
