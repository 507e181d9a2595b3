//! The public types that an embedding program gives to a node and gets from it.
//!
//! Their doc comments are the embedder's reference, and their names stay the same in later
//! releases. The protocol, the runtime and the cluster all import from here, so this folder imports
//! from none of them. Most files are plain data. `reading`, `feed` and `apply` also hold the code
//! that builds their types from the store.

pub(crate) mod apply;
mod bundle;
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
pub use self::error::Error;
pub use self::event::{Event, Observer, Step};
pub use self::feed::{BadCursor, FeedCursor, FeedPage, FeedRecord, FeedRun, LamportPage};
pub use self::membership::{
    ClusterEvent, ClusterStatus, Forced, MemberLink, MemberSettings, MemberState, MemberStatus, MemberTwin,
};
pub use self::queued::{Amended, Amendment, Obstacle, OpenedDelta, Queue, QueuedDelta, Selection};
pub use self::reading::{Enough, Head, StoredDelta};
pub use self::settings::{LinkSettings, PeerSettings, RetentionRule, Settings};
pub use self::status::{
    DeadLetters, Depth, Exit, FormerPeer, Health, LinkState, PeerStatus, Recovering, Refusals, Status, TwinCopy,
    TwinStatus,
};
pub use self::submission::{Progress, Receipt, Refusal, Submission};
pub use self::upkeep::{HeldTrim, RepairError, Retired, Trimmed};
