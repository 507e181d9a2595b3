//! What a Tidepost server keeps on disk: its queues of writes on their way to or from other
//! servers, and the committed history of its streams. Both are *rows* in a sorted key-value store,
//! with bulk bytes (*payloads*) apart from them. All of it is written to one append-only log.
//!
//! Changes gather in a [`Store`], which reads its own writes. They leave it as a [`Commit`], one
//! transaction, which a [`Writer`] puts on a [`Disk`] whole or not at all. Only a synced write
//! gives a [`Durable`], and only a `Durable` opens the [`Gate`] behind which acks and replies wait.
//! So nothing is acknowledged before it is on disk. The crate has no sockets, and leaves the
//! protocol's decisions to `tidepost-replicator`.
//!
//! | Folder | Holds |
//! |---|---|
//! | `base` | The traits, keys, errors and format numbers |
//! | `log` | The log's records, and how they are written and read |
//! | `storage` | Rows and payloads on that log: recovery, the index, cleaning, a cluster's journal |
//! | `system`, `local` | Real files and fjall, and the data directory that they make up |
//! | `engine` | The open transaction, commits and payloads |
//! | `tables` | The rows of each part of the protocol |
//! | `check` | Finding and mending damage |
//! | `backup` | A copy of a whole store in a file |
//! | `migrate` | Converting a directory or a backup of format 1 |

mod backup;
mod base;
mod check;
mod engine;
mod local;
mod log;
mod migrate;
mod storage;
mod system;
mod tables;

pub use backup::{
    Backup, BackupError, BackupOutline, BackupReader, BackupRest, BackupSummary, ServerFiles,
};
pub use base::address::{Address, Arena, Purpose};
pub use base::disk::{Disk, Suspect};
pub use base::error::{Result, StoreError, unless_damaged};
pub use base::files::{File, FileName, FileSize, Files, PAGE_BYTES};
pub use base::filesystem;
pub use base::index::{Compaction, Index, RowIter};
pub use base::loss::Loss;
pub use base::snapshot::SnapshotChunk;
pub use base::space::DiskSpace;
pub use base::tally::Tally;
pub use base::transaction::{Payload, Released, RowChanges, Transaction};
pub use check::payloads::{PayloadCheck, PayloadCursor, PayloadScan};
pub use check::references::referenced_payloads;
pub use check::scrub::{Flaw, ScrubCursor};
pub use check::verify::{Fault, Verified};
pub use engine::clock::{ClockReading, SteadyTime, Uptime};
pub use engine::commit::{Commit, CommitNumber, Durable, Gate, Writer};
pub use engine::handle::{
    DeadLetterTables, FollowerTables, HistoryTables, HostTables, MeshTables, OriginTables,
    ReceiptTables, RecoveryTables, Tables, TrustTables,
};
pub use engine::meta::{LastShutdown, PendingPeer};
pub use engine::payload::{Extent, PayloadOwner};
pub use engine::rows::Rows;
pub use engine::store::Store;
pub use local::{LocalDisk, Opening, member_mark};
pub use storage::{
    Account, CheckCursor, Effort, Journal, JournalState, Needed, Parts, Rollback, Sizes, Snapshot,
    Storage, StorageReport, decode_everything,
};
pub use tables::dead_letters::{DeadCause, DeadLetter, DeadQueue};
pub use tables::follower::fifo::{Following, InboundRun};
pub use tables::history::apply_state::{LaggingState, StateId};
pub use tables::history::archive::Section;
pub use tables::history::changed_heads::head_key;
pub use tables::history::commit_index::{HistoryEntry, RunSummary, StoredRun};
pub use tables::history::missing::{Missing, MissingVersions, Trim};
pub use tables::history::streams::{Broken, BrokenUntil, StreamRow};
pub use tables::host::fifo::HostEntry;
pub use tables::host::followers::FollowerCursor;
pub use tables::host::key_sweep::{KeyPolicy, KeySweep, Packing};
pub use tables::host::packed_keys::KeySalt;
pub use tables::host::producers::LastWrite;
pub use tables::host::used_keys::UsedKey;
pub use tables::mesh::peer_state::{AdmittedSeries, MeshPeerState, PendingOutcomes, SeriesOffset};
pub use tables::mesh::relay_store::{NewRelayItem, RelayItem, RelayQueue};
pub use tables::origin::kept_index::KeptIndex;
pub use tables::origin::outbox::{OutboxCursors, OwnLane, SentBatch};
pub use tables::origin::producers::OwnProducer;
pub use tables::origin::unsettled::{IncarnationUnknown, UnsettledKey};
pub use tables::receipts::batches::{BatchReceipt, QueuedAt, Span};
pub use tables::receipts::lanes::Lane;
pub use tables::receipts::retire::{LaneFolding, RetiredReceipts};
pub use tables::recovery::progress::{RecoveredRun, RecoveredStream, Staged};
pub use tables::recovery::revocations::{KnownAccess, ReturnedAccess};
pub use tables::trust::invites::{Guest, OpenInvite};
pub use tables::trust::keys::KnownKeys;
