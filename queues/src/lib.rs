//! What a Tidepost server keeps on disk: its queues, its history and their payloads.
//!
//! Changes gather in a [`Store`], which reads its own writes. They leave it as a [`Commit`], which a
//! [`Writer`] puts on a [`Disk`] whole or not at all. Only that gives a [`Durable`], and only a
//! `Durable` opens the [`Gate`] behind which acks and replies wait.

mod archive;
mod backup;
mod clock;
mod commit;
mod compaction;
mod dead;
mod deadlines;
mod disk;
mod erasing;
mod error;
pub mod filesystem;
mod follower_fifo;
mod forget;
mod format;
mod handle;
mod history;
mod hold;
mod host_fifo;
mod invites;
mod journal;
mod keys;
mod local;
mod loss;
mod mend;
mod missing;
mod outbox;
mod overlay;
mod own_producers;
mod payload;
mod peer_state;
mod quota;
mod receipts;
mod recovery;
mod relay_store;
mod replica;
mod rows;
mod scrub;
mod state;
mod store;
mod streams;
mod table;
mod tally;
mod verify;
mod writers;

pub use archive::Section;
pub use backup::{Backup, BackupError, BackupOutline, BackupReader, BackupSummary, ServerFiles};
pub use clock::{ClockReading, SteadyTime, Uptime};
pub use commit::{Commit, CommitNumber, Durable, Gate, Writer};
pub use dead::{DeadCause, DeadLetter, DeadQueue};
pub use disk::{Disk, Files, RowChanges, SegmentId};
pub use error::{Result, StoreError};
pub use follower_fifo::{Following, InboundRun};
pub use handle::{
    DeadLetterTables, FollowerTables, HistoryTables, HostTables, MeshTables, OriginTables, ReceiptTables,
    RecoveryTables, Tables, TrustTables,
};
pub use history::{FollowerCursor, HistoryEntry, RunSummary, StoredRun};
pub use host_fifo::{HostEntry, Lane};
pub use invites::{Guest, OpenInvite};
pub use journal::{Journal, JournalState};
pub use keys::KnownKeys;
pub use local::{JournalFiles, LocalDisk, Opening, Parts};
pub use loss::Loss;
pub use missing::{Missing, Trim};
pub use outbox::{OutboxCursors, OwnLane, SentBatch};
pub use own_producers::OwnProducer;
pub use payload::{Extent, Owner};
pub use peer_state::{MeshPeerState, Owed};
pub use receipts::{BatchReceipt, Span, Unpinned, UnsettledKey, UsedKey, Waits};
pub use recovery::{PendingPeer, RecoveredRun, RecoveredStream, Staged};
pub use relay_store::{RelayItem, RelayQueue};
pub use replica::{SnapshotChunk, StandbyStore};
pub use rows::Rows;
pub use scrub::{Flaw, ScrubCursor};
pub use state::{LaggingState, StateOf};
pub use store::{LastRun, Store};
pub use streams::{Broken, StreamRow, Until};
pub use tally::Tally;
pub use verify::{Fault, Verified};
pub use writers::LastWrite;
