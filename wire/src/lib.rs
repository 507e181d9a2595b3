//! What Tidepost servers say to each other, and its bytes.
//!
//! Nothing here reads a clock, a file or a socket. Every decoder takes bytes from a stranger: it
//! checks its limits before it spends memory, and answers bad input with an error, never a panic.
//!
//! What is documented here is part of the API for embedding. Frames, batches, seals and the like are public only for
//! Tidepost's other crates: their bytes are fixed, by docs/wire-format.md, but their Rust may change in any release.

mod announcement;
mod applied;
mod batch;
mod bundle;
mod capability;
mod codec;
mod condition;
mod delta;
mod frame;
mod gossip;
mod grant;
mod hash;
mod id;
mod invite;
mod item;
mod key;
#[doc(hidden)]
pub mod limits;
mod lineage;
mod member;
mod merkle;
mod message;
mod name;
mod outcome;
mod outline;
mod question;
mod ranges;
mod records;
mod role;
mod run;
mod spelling;
mod stream;
mod word;

pub use bundle::BundleError;
pub use condition::{Condition, IdempotencyKey, Producer};
pub use delta::{Change, ContentType, Delta};
pub use grant::{Grants, Pattern};
pub use hash::Hash;
pub use id::{DeltaId, LaneId, Position, Timestamp};
pub use invite::{Invite, InviteError, Joining, MemberInvite};
pub use key::{KeyError, PublicKey, SecretKey};
pub use name::{ApplyName, NameError, ServerName, StreamName, StreamRef};
pub use outcome::{Outcome, Rejection};
pub use records::{Framing, Records, RecordsError};
pub use role::{MemberName, RoleName, RolePage, RosterEntry};
pub use stream::{Expiry, Incarnation, Life, Mark, Place, StreamState, Tail};
// Only for Tidepost's other crates.
#[doc(hidden)]
pub use {
    announcement::{
        Announcement, Body, Era, Heartbeat, MarkPage, PairSettings, PairStatus, RouteCard, Serial, StreamId, Taken,
        Topic,
    },
    applied::{AppliedRun, Placement, Start},
    batch::{Authorship, Batch, BatchHeader},
    bundle::{BundleHead, BundleSplitter, Label, Part, SealedPart},
    capability::{Capabilities, Instance, Introduction, Twin, Twins},
    codec::{Malformed, decode, encode},
    frame::{Ack, BranchPosition, Cursor, Frame, Goodbye, Hello, JOIN_PROTOCOL, LaneOffer, PROTOCOLS, Partial},
    gossip::{Gossip, Holding, Summary},
    invite::JoinRequest,
    item::{CarriedRun, Envelope, EnvelopeHeader, EnvelopeKind, EnvelopeOutcomes, Item, Route, Skip, Subject},
    key::{BadSignature, Signature},
    lineage::{Descent, Lineage},
    member::{Entries, MEMBER_PROTOCOLS, MemberDisk, MemberFrame},
    message::Message,
    outcome::{Outcomes, RunOutcomes, SealedOutcomes},
    outline::{EpochIndex, LogId},
    question::{Answer, KeptLane, NoticedRun, Question, StreamRuns},
    ranges::RangeSet,
    role::{Charter, DiskId, Lease, RoleChange, RoleRecord, Tenure},
    run::{Run, Slot},
    word::{CommitProof, ProofVerifier, Statement},
};
