//! Tidepost's replication protocol, and the [`Node`] that runs it over TLS and a data directory.
//!
//! Each *stream* has one *host*, the server that orders its writes. A write, called a *delta*, may
//! be submitted at the host or at any of its *peers*, the servers whose keys it trusts. Once the
//! caller has a [`Receipt`], the delta is on the disk of the server that accepted it, even if the
//! host is out of reach. The delta is then committed exactly once at the host, in the order in
//! which it was accepted, or it is visibly rejected.
//!
//! [`Node::open`] starts a server. [`Node::submit`] writes, [`Node::head`] and [`Node::read`] read,
//! and [`Node::changes`] waits for more. An [`Apply`] gives a stream rules and state of your own.
//! The example `ledger` shows them together. A [`Cluster`] runs one server on several machines.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//!
//! use tidepost_replicator::wire::{ContentType, Records, SecretKey, StreamRef};
//! use tidepost_replicator::{Enough, Node, Options, Settings, Submission};
//!
//! # let dir = tempfile::tempdir()?;
//! # let key = SecretKey::from_seed([7; 32]);
//! # let data = dir.path().join("data");
//! let node = Node::open(Options::new(data, key, Settings::new("north".parse()?))).await?;
//! let notes: StreamRef = "notes@north".parse()?;
//! let json = ContentType::json();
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

// `api` has the public types, `transport` the TLS, `server` one server, `cluster` the layer that
// runs a server on several machines, and `findings` the diagnosis of a status. Hidden items are
// public only for Tidepost's own crates and its simulator.
mod api;
mod cluster;
#[doc(hidden)]
pub mod findings;
mod server;
mod transport;

#[doc(hidden)]
pub use api::reading;
pub use api::{
    Amended, Amendment, Applies, Apply, BadCursor, ClusterEvent, ClusterStatus, DeadLetters, Depth,
    DiskStatus, DiskUse, Enough, Error, Event, Exit, Exported, FeedCursor, FeedPage, FeedRecord,
    FeedRun, Forced, FormerPeer, FullStreams, Head, Health, HeldTrim, Imported, LamportPage,
    LinkSettings, LinkState, MemberLink, MemberSettings, MemberState, MemberStatus, MemberTwin,
    Observer, Obstacle, OpenedDelta, PeerKeys, PeerSettings, PeerStatus, PendingRepair, Progress,
    Queue, QueuedDelta, Receipt, Recovering, RecoveryProgress, Refusal, Refusals, RepairError,
    RepeatedFault, RetentionRule, Retired, Selection, Settings, State, StatePage, Status, Step,
    StoredDelta, Submission, Trimmed, TwinCopy, TwinStatus,
};
#[doc(hidden)]
pub use cluster::core as member;
#[doc(hidden)]
pub use cluster::lease::{Election, Role, RosterFull, Worker};
pub use cluster::lease::{LogTail, Pending, RoleLog, RoleLogError};
pub use cluster::runtime::{Cluster, ClusterOptions, Welcome, join_cluster};
#[doc(hidden)]
pub use server::core as protocol;
pub use server::core::{Mode, QueueCursor};
pub use server::runtime::{
    BackupStream, BundleExport, BundleImport, Changes, LamportMerge, Node, Options, Term, join,
};
pub use tidepost_queues::{
    BackupError, BackupOutline, BackupReader, BackupRest, BackupSummary, ServerFiles,
};
pub use tidepost_queues::{DeadCause, Fault, Flaw, Loss, ScrubCursor, StoreError, Verified};
pub use tidepost_wire as wire;
