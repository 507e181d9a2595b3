//! The jobs that a cluster member runs on its disk, and the code that runs them.
//!
//! A member has a *journal* of replicated entries, and a *store*, which is the server's database
//! with the entries applied. Its *disk id* is a random number for one unbroken journal. The
//! cluster's *in-sync set* lists, by disk id, the disks that have every acknowledged write and so
//! may take over. The id must therefore change before the disk can lose anything.
//!
//! This is the only file of the member's core that does I/O, and the state machine never calls it.
//! The runtime runs [`MemberStorage`] on worker threads, and the simulator on simulated disks.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_queues::{Disk, Files, Journal, JournalState, Result, StandbyStore, StoreError};
use tidepost_wire::{DiskId, Entries, LogId, Tenure, decode};

use crate::server::core::ConnectionId;

/// About how much of the journal one job reads, and so how much one store transaction applies.
pub(crate) const READ_BYTES: u64 = 4 << 20;

/// A job that touches only the journal.
#[derive(Debug)]
pub enum JournalJob {
    /// Syncs the promise to take no entries from a tenure (one coordinator's time in office) older
    /// than this one.
    Promise(Tenure),
    /// Syncs these batches. The first voids whatever the journal holds beyond the entry it follows.
    Append(Vec<Entries>),
    /// Reads some of the entries after number `after`, for the standby on `connection`.
    Read { connection: ConnectionId, after: u64 },
    /// Removes old segments.
    Trim {
        /// No other member needs the entries through this number.
        spare: u64,
        /// The store has the entries through this number. No later one is ever removed.
        applied: u64,
        /// Beyond this size, applied entries are removed even if another member needs them.
        cap_bytes: u64,
    },
}

/// A job that writes to the store, or starts the journal again.
#[derive(Debug)]
pub enum StoreJob {
    /// Applies a prefix of the entries after number `after` and through number `through`.
    Apply { after: u64, through: u64 },
    /// Empties the journal and the store, to make way for a snapshot. If the member has diverged
    /// (it may hold acknowledged entries that the coordinator lacks), the runtime first writes a
    /// backup of the store.
    Erase { disk: DiskId, has_diverged: bool },
    /// Writes one chunk of a snapshot to the store.
    Install(Bytes),
    /// Marks the snapshot as whole and standing at `log_id`, and starts the journal from there.
    FinishSnapshot { disk: DiskId, log_id: LogId },
    /// Starts the journal again under a new disk id, and keeps the entries that the store lacks. No
    /// other job may run beside it.
    RenewId { disk: DiskId, applied: LogId },
}

/// The result of a job that succeeded.
#[derive(Debug)]
pub enum JobResult {
    /// The journal's state after a promise, an append or a trim.
    Journal(JournalState),
    /// The entries that [`JournalJob::Read`] asked for.
    Read(ConnectionId, Entries),
    /// The store now stands at `log_id`, after entries of this many bytes were applied.
    Applied { log_id: LogId, bytes: u64 },
    /// A chunk of a snapshot is in the store.
    Installed,
    /// The disk's state after an erasure, a finished snapshot or a new disk id.
    Reset(StorageState),
    /// What was read of the snapshot for the standby on this connection.
    SnapshotChunk(ConnectionId, SnapshotRead),
}

/// One step of reading a snapshot of the coordinator's store.
#[derive(Debug)]
pub enum SnapshotRead {
    /// The next chunk, encoded for the wire.
    Chunk(Bytes),
    /// There are no more chunks, and the snapshot stands at this entry.
    End(LogId),
    /// The snapshot cannot be read, for this cause.
    Unreadable(String),
}

/// What a member's disk holds.
#[derive(Debug, Clone)]
pub struct StorageState {
    pub journal: JournalState,
    /// The last entry in the store, or `None` if the store is not a whole copy. The journal holds
    /// this entry, or starts right after it.
    pub applied: Option<LogId>,
}

/// A member's store and journal. One journal job and one store job may run on it at once.
pub struct MemberStorage {
    store: Arc<dyn Disk>,
    journal: Journal,
}

impl MemberStorage {
    /// Opens the journal, and clears away what a crash left.
    ///
    /// The disk gets a new id, and so is in no in-sync set, if the journal does not go on from
    /// where the store stands, or if `needs_new_disk_id` is set. `random` must differ at each call.
    pub fn open(
        store: Arc<dyn Disk>,
        files: Arc<dyn Files>,
        random: u64,
        needs_new_disk_id: bool,
    ) -> Result<(Self, StorageState)> {
        let standby_store = StandbyStore(&*store);
        let mut applied = standby_store.applied()?;
        if applied.is_some() && files.segments()?.is_empty() {
            // With no journal it may have run as a single server since, so its log id proves
            // nothing.
            let unrelated = first_log_id(random);
            standby_store.mark_applied(unrelated)?;
            applied = Some(unrelated);
        }
        let journal = Journal::open(files, DiskId(random))?;
        let continues_store =
            applied.is_some_and(|applied| journal.state().outline.contains(applied));
        if needs_new_disk_id || !continues_store {
            journal.reset(DiskId(random), applied.unwrap_or_default())?;
        }
        standby_store.cut_tails()?;
        let state = StorageState { journal: journal.state(), applied };
        Ok((Self { store, journal }, state))
    }

    /// Runs a journal job. After an error the storage must be opened again.
    pub fn journal_job(&self, job: JournalJob) -> Result<JobResult> {
        match job {
            JournalJob::Promise(tenure) => self.journal.promise(tenure)?,
            JournalJob::Append(batches) => self.journal.append(&batches)?,
            JournalJob::Read { connection, after } => {
                let entries = self.journal.read(after, u64::MAX, READ_BYTES)?;
                return Ok(JobResult::Read(connection, entries));
            }
            JournalJob::Trim { spare, applied, cap_bytes } => {
                self.journal.trim(spare, applied, cap_bytes)?
            }
        }
        Ok(JobResult::Journal(self.journal.state()))
    }

    /// Runs a store job. After an error the storage must be opened again.
    pub fn store_job(&self, job: StoreJob) -> Result<JobResult> {
        let store = StandbyStore(&*self.store);
        match job {
            StoreJob::Apply { after, through } => {
                let entries = self.journal.read(after, through, READ_BYTES)?;
                store.apply(&entries)?;
                Ok(JobResult::Applied { log_id: entries.last(), bytes: entries.bytes() })
            }
            StoreJob::Erase { disk, .. } => {
                // The id changes first, so that no crash leaves an in-sync disk that lacks
                // anything.
                self.journal.reset(disk, LogId::default())?;
                store.erase()?;
                Ok(self.reset_result(None))
            }
            StoreJob::Install(bytes) => {
                let chunk = decode(&bytes)
                    .map_err(|error| StoreError::io("read the coordinator's snapshot", error))?;
                store.install(&chunk)?;
                Ok(JobResult::Installed)
            }
            StoreJob::FinishSnapshot { disk, log_id } => {
                self.journal.reset(disk, log_id)?;
                store.mark_applied(log_id)?;
                Ok(self.reset_result(Some(log_id)))
            }
            StoreJob::RenewId { disk, applied } => {
                let unapplied = self.read_all_after(applied.number)?;
                // A crash between these two loses the entries, from a disk that no in-sync set
                // names.
                self.journal.reset(disk, applied)?;
                self.journal.append(&unapplied)?;
                Ok(self.reset_result(Some(applied)))
            }
        }
    }

    fn read_all_after(&self, mut after: u64) -> Result<Vec<Entries>> {
        let head = self.journal.state().outline.head().number;
        let mut batches = Vec::new();
        while after < head {
            let entries = self.journal.read(after, head, READ_BYTES)?;
            after = entries.last().number;
            batches.push(entries);
        }
        Ok(batches)
    }

    fn reset_result(&self, applied: Option<LogId>) -> JobResult {
        JobResult::Reset(StorageState { journal: self.journal.state(), applied })
    }
}

/// The log id of a store that shares no entry with any other, such as that of a new cluster.
pub fn first_log_id(random: u64) -> LogId {
    LogId { tenure: Tenure { epoch: 0, run: random }, number: 0 }
}
