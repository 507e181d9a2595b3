//! Tidepost's replication protocol, and the [`Node`] that runs it over TLS and a data directory.
//!
//! A delta that has a [`Receipt`] is on disk. It is then committed exactly once at its stream's
//! host, in the order in which it was accepted, or it is visibly rejected.
//!
//! [`Node::open`] starts a server. [`Node::submit`] writes, [`Node::head`] and [`Node::read`] read, and
//! [`Node::changes`] waits for more. An [`Apply`] gives a stream rules and state of your own. The example
//! `ledger` shows them together.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//!
//! use tidepost_replicator::wire::{ContentType, Records, SecretKey, StreamRef};
//! use tidepost_replicator::{Enough, Node, Options, Settings, Submission};
//!
//! # let (dir, key) = (tempfile::tempdir()?, SecretKey::from_seed([7; 32]));
//! # let data = dir.path().join("data");
//! let node = Node::open(Options::new(data, key, Settings::new("north".parse()?))).await?;
//! let (notes, json): (StreamRef, _) = ("notes@north".parse()?, ContentType::json());
//! node.submit(Submission::create(notes.clone(), json.clone(), None)).await??.unless_rejected()?;
//! let records = Records::json(r#"["high tide", "low tide"]"#.into())?;
//! let append = Submission::append(notes.clone(), json, records).waiting(Duration::from_secs(60));
//! node.submit(append).await??.unless_rejected()?;
//!
//! let head = node.head(notes, false).await?;
//! let deltas = node.read(&head, 0, Enough { records: 100, bytes: 1 << 20 }).await?;
//! assert_eq!(deltas[0].records.split()?[1], br#""low tide""#);
//! node.stop().await?;
//! # Ok(()) }
//! ```

mod apply;
mod bundle;
mod cluster;
mod event;
mod feed;
#[doc(hidden)]
pub mod member;
mod membership;
mod node;
#[doc(hidden)]
pub mod protocol;
mod queued;
#[doc(hidden)]
pub mod reading;
mod role;
mod settings;
mod status;
mod submission;
mod transport;
mod upkeep;

pub use apply::{Applies, Apply, State, StatePage};
pub use bundle::{Exported, Imported};
pub use cluster::{Cluster, ClusterOptions, Term, Welcome, join_cluster};
pub use event::{Event, Step};
pub use feed::lamport::{LamportMerge, LamportPage};
pub use feed::{BadCursor, FeedCursor, FeedPage, FeedRecord, FeedRun};
pub use membership::{
    ClusterEvent, ClusterStatus, Forced, MemberLink, MemberSettings, MemberState, MemberStatus, MemberTwin,
};
pub use node::{BackupStream, BundleExport, BundleImport, Changes, Error, Node, Observer, Options, join};
pub use protocol::{Mode, QueueCursor};
pub use queued::{Amended, Amendment, Obstacle, OpenedDelta, Queue, QueuedDelta, Selection};
pub use reading::{Enough, Head, StoredDelta};
#[doc(hidden)]
pub use role::{Election, Role, RosterFull, Worker};
pub use role::{LogTail, Pending, RoleLog, RoleLogError};
pub use settings::{LinkSettings, PeerSettings, RetentionRule, Settings};
pub use status::{
    DeadLetters, Depth, Exit, FormerPeer, Health, LinkState, PeerStatus, Recovering, Refusals, Status, TwinCopy,
    TwinStatus,
};
pub use submission::{Progress, Receipt, Refusal, Submission};
pub use tidepost_queues::{BackupError, BackupOutline, BackupReader, BackupSummary, ServerFiles};
pub use tidepost_queues::{DeadCause, Fault, Flaw, Loss, ScrubCursor, StoreError, Verified};
pub use tidepost_wire as wire;
pub use upkeep::{HeldTrim, RepairError, Retired, Trimmed};
