//! The public types that an embedding program gives to a node (one running server) and gets from
//! it.
//!
//! - `settings`, `submission`, `error`: a node's configuration, a write, and why a call failed.
//! - `reading`, `feed`: reading the records of one stream, and of all streams together.
//! - `apply`: the program's own validation and key-value state for a stream.
//! - `status`, `disk`, `event`, `membership`: what a node or a cluster's member reports of itself.
//! - `queued`, `upkeep`, `bundle`: an operator's work on queues, history and replication by file.
//!
//! These doc comments are the embedder's reference, and the names must stay the same in later
//! releases. `server`, `cluster` and `findings` import this folder, and it imports none of them.
//! Most files are plain data. `reading` and `feed` also read the store, and only `apply` writes it.

pub(crate) mod apply;
mod bundle;
mod disk;
mod error;
mod event;
pub(crate) mod feed;
mod membership;
mod queued;
pub mod reading;
mod settings;
mod status;
mod submission;
mod upkeep;

pub(crate) use self::apply::Objection;
pub use self::apply::{Applies, Apply, State, StatePage};
pub use self::bundle::{Exported, Imported};
pub(crate) use self::disk::QueueBytes;
pub use self::disk::{DiskStatus, DiskUse};
pub use self::error::Error;
pub use self::event::{Event, Observer, Step};
pub use self::feed::{BadCursor, FeedCursor, FeedPage, FeedRecord, FeedRun, LamportPage};
pub use self::membership::{
    ClusterEvent, ClusterStatus, Forced, MemberLink, MemberSettings, MemberState, MemberStatus,
    MemberTwin,
};
pub use self::queued::{Amended, Amendment, Obstacle, OpenedDelta, Queue, QueuedDelta, Selection};
pub use self::reading::{Enough, Head, StoredDelta};
pub use self::settings::{LinkSettings, PeerSettings, RetentionRule, Settings};
pub use self::status::{
    DeadLetters, Depth, Exit, FormerPeer, Health, LinkState, PeerKeys, PeerStatus, PendingRepair,
    Recovering, RecoveryProgress, Refusals, RepeatedFault, Status, TwinCopy, TwinStatus,
};
pub use self::submission::{Progress, Receipt, Refusal, Submission};
pub use self::upkeep::{FullStreams, HeldTrim, RepairError, Retired, Trimmed};
