//! The values that Tidepost servers exchange and store, and their encodings.
//!
//! Each folder of the source imports only from those above it in this list:
//!
//! - `base` has the encoding, hashes, keys, names and size limits.
//! - `data` has the writes to streams, and the signed statements about them.
//! - `mesh` has what travels through relay servers and in files.
//! - `link` has the frames of a direct connection between two servers.
//! - `cluster` has the formats with which several machines act as one server.
//!
//! Nothing here reads a clock, a file or a socket. Every decoder treats its input as untrusted: it
//! checks its limits before it allocates, and answers bad input with an error, never a panic.
//!
//! The documented items are part of the API for embedding. Frames, batches, seals and the like are
//! public only for Tidepost's other crates: docs/wire-format.md fixes their bytes, but their Rust
//! may change in any release.

mod base;
mod cluster;
mod data;
mod link;
mod mesh;

pub use base::hash::Hash;
pub use base::id::{DeltaId, LaneId, Position, Timestamp};
pub use base::key::{KeyError, PublicKey, SecretKey};
pub use base::name::{
    ApplyName, MemberName, NameError, RoleName, ServerName, StreamName, StreamRef,
};
pub use cluster::role::{RolePage, RosterEntry};
pub use data::condition::{Condition, IdempotencyKey, Producer};
pub use data::content_type::ContentType;
pub use data::delta::{Change, Delta};
pub use data::grant::{Grants, Pattern};
pub use data::outcome::{Outcome, Rejection};
pub use data::records::{Framing, Records, RecordsError};
pub use data::stream::{Expiry, Incarnation, Life, Mark, Place, StreamState, Tail};
pub use link::invite::{Invite, InviteError, Joining, MemberInvite, Replacement, Terms};
pub use mesh::bundle::BundleError;
// Only for Tidepost's other crates.
#[doc(hidden)]
pub use {
    base::codec::{Malformed, decode, encode},
    base::key::{BadSignature, Signature},
    base::limits,
    base::lineage::{KeyHistory, Lineage},
    cluster::epoch_index::{EpochIndex, LogId, Tenure},
    cluster::member::{Entries, MEMBER_PROTOCOLS, MemberDisk, MemberFrame, SnapshotId},
    cluster::role::{ClusterState, DiskId, Lease, RoleChange, RoleRecord},
    data::applied::{AppliedRun, Placement, ResumePoint},
    data::batch::{Authorship, Batch, BatchHeader},
    data::erasure::Erasure,
    data::message::Message,
    data::outcome::{Outcomes, RunOutcomes, SealedOutcomes},
    data::proof::{CommitProof, ProofVerifier, Statement},
    data::question::{Ages, Answer, CommittedRun, KeptLane, Question, StreamRuns},
    data::revocation::{Access, Grantee, Revocation, RevocationPage, Revoked, TrimmedPart},
    data::run::{Run, Slot},
    link::capability::{Capabilities, Instance, Introduction, Twin, Twins},
    link::deposit::{Deposit, DepositTag},
    link::frame::{
        Ack, BranchPosition, Cursor, Frame, Goodbye, Hello, JOIN_PROTOCOL, LaneOffer, PROTOCOLS,
        PartialMessage, StreamMark,
    },
    link::invite::JoinRequest,
    mesh::announcement::{
        Announcement, AnnouncementBody, CopyMark, CopyStarts, Era, Heartbeat, MarkPage,
        PairSettings, PairStatus, RouteCard, Serial, SeriesProgress, StreamId, Topic,
    },
    mesh::bundle::{BundleHead, BundleId, BundlePart, BundleSplitter, SealedPart},
    mesh::gossip::{Gossip, GossipSummary, Holding, Room},
    mesh::item::{
        CarriedRun, Envelope, EnvelopeHeader, EnvelopeKind, EnvelopeOutcomes, Item, Route, Skip,
        Subject,
    },
    mesh::ranges::RangeSet,
};
