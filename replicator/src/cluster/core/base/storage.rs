//! The jobs that a cluster member runs on its disk, and the code that runs them.
//!
//! A member's log is its *journal* of replicated entries, and its *store* is the server's data
//! with the entries applied. Its *disk id* is a random number for one unbroken journal. The
//! cluster's *in-sync set* lists, by disk id, the disks that have every acknowledged write and so
//! may take over. The id must therefore change before the disk can lose anything.
//!
//! This is the only file of the member's core that does I/O, and the state machine never calls it.
//! The runtime runs [`MemberStorage`] on worker threads, and the simulator on simulated disks.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_queues::{
    Extent, Journal, JournalState, Needed, PayloadCheck, PayloadCursor, PayloadScan, Result,
    ServerFiles, Storage, StoreError,
};
use tidepost_wire::{DiskId, Entries, LogId, SnapshotId, Tenure, decode};

use crate::server::core::ConnectionId;

/// About how much of the journal one job reads.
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
    /// Lets cleaning have old entries. One that has not been applied always stays.
    Trim {
        needed: Needed,
        /// Beyond this size, applied entries go even if another member needs them.
        cap_bytes: u64,
    },
}

/// A job that writes to the store, or starts the journal again.
#[derive(Debug)]
pub enum StoreJob {
    /// Applies the entries through this number.
    Apply { through: u64 },
    /// Empties the journal and the store, to make way for a snapshot. If the member has diverged
    /// (it may hold acknowledged entries that the coordinator lacks), the runtime first writes a
    /// backup of the store.
    Erase { disk: DiskId, has_diverged: bool },
    /// Writes one chunk of a snapshot to the store.
    Install(Bytes),
    /// Marks the snapshot as whole and standing at `log_id`, and starts the journal from there.
    FinishSnapshot { disk: DiskId, log_id: LogId },
    /// Takes a new disk id, and keeps the journal's entries. No other job may run beside it.
    RenewId { disk: DiskId },
}

/// A job that finds or mends damaged payloads (the bulk bytes to which rows refer). It may run
/// beside any other job but [`StoreJob::Erase`], and beside the server.
#[derive(Debug)]
pub enum CheckJob {
    /// Takes one step in reading the whole store.
    Scan(PayloadCursor),
    /// Reads the payloads on which a reader has failed.
    Recheck,
    /// Reads those, and also these.
    Retry(Vec<Extent>),
    /// Reads a payload for the member on the connection `to`.
    Fetch {
        to: ConnectionId,
        extent: Extent,
        /// Whether that member is known to have this store's history. Another history has other
        /// bytes at the same addresses, so its checksums show no damage here.
        shares_history: bool,
    },
    /// Replaces a payload with the copy that came on this connection.
    Mend(ConnectionId, Extent, Bytes),
}

/// The result of a [`CheckJob`].
#[derive(Debug)]
pub enum CheckResult {
    Scanned(PayloadScan),
    /// The payloads that a recheck has found damaged.
    Rechecked(Vec<Extent>),
    /// The payloads that a retry has found damaged.
    Retried(Vec<Extent>),
    Fetched {
        to: ConnectionId,
        extent: Extent,
        /// The payload's bytes, if they are sound here.
        bytes: Option<Bytes>,
        /// The payloads of this store that were found damaged meanwhile.
        damaged: Vec<Extent>,
    },
    Mended(Extent),
    /// The copy that came on this connection does not match its checksum.
    BadCopy(ConnectionId, Extent),
    /// The disk has failed the job, for this cause.
    Failed(String),
}

/// The result of a job that succeeded.
#[derive(Debug)]
pub enum JobResult {
    /// The journal's state after a promise, an append or a trim.
    Journal(JournalState),
    /// The entries that [`JournalJob::Read`] asked for.
    Read(ConnectionId, Entries),
    /// Those entries are damaged, and have been given up. This is the journal's state without them.
    Unreadable(ConnectionId, JournalState),
    /// The store now stands at `log_id`, after entries of this many bytes were applied.
    Applied {
        log_id: LogId,
        bytes: u64,
    },
    /// A chunk of a snapshot is in the store.
    Installed,
    /// The disk's state after an erasure, a finished snapshot or a new disk id.
    Reset(StorageState),
    Checked(CheckResult),
    /// What was read of this snapshot.
    SnapshotChunk(SnapshotId, SnapshotRead),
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

/// A member's store and journal. One job of each kind may run on it at once.
pub struct MemberStorage {
    journal: Journal,
    payloads: PayloadCheck,
}

impl MemberStorage {
    /// Opens the journal of a storage, and makes that a member's if it is not.
    ///
    /// The disk gets a new id, and so is in no in-sync set, if it was not a member's or if
    /// `needs_new_disk_id` is set. `random` must differ at each call.
    pub fn open(
        storage: Arc<Storage>,
        random: u64,
        needs_new_disk_id: bool,
    ) -> Result<(Self, StorageState)> {
        // Data that was once a cluster's may have run as a single server since, so it is whole but
        // shares no entry with any other member. Any other data waits for a snapshot.
        let whole_at = ServerFiles::shared_in(&*storage)?.map(|_| first_log_id(random));
        let payloads = PayloadCheck(storage.clone());
        let journal = Journal::open(storage, DiskId(random), whole_at)?;
        if needs_new_disk_id {
            journal.renew(DiskId(random))?;
        }
        let member = Self { journal, payloads };
        let state = member.state();
        Ok((member, state))
    }

    fn state(&self) -> StorageState {
        StorageState { journal: self.journal.state(), applied: self.journal.applied() }
    }

    /// Runs a journal job. After an error the storage must be opened again.
    pub fn journal_job(&self, job: JournalJob) -> Result<JobResult> {
        match job {
            JournalJob::Promise(tenure) => self.journal.promise(tenure)?,
            JournalJob::Append(batches) => self.journal.append(&batches)?,
            JournalJob::Read { connection, after } => {
                return Ok(match self.journal.read(after, READ_BYTES)? {
                    Some(entries) => JobResult::Read(connection, entries),
                    None => JobResult::Unreadable(connection, self.journal.state()),
                });
            }
            JournalJob::Trim { needed, cap_bytes } => self.journal.trim(needed, cap_bytes),
        }
        Ok(JobResult::Journal(self.journal.state()))
    }

    /// Runs a check. Its failure leaves the storage as it was.
    pub fn check_job(&self, job: CheckJob) -> JobResult {
        let payloads = &self.payloads;
        let result = match job {
            CheckJob::Scan(cursor) => payloads.scan(cursor).map(CheckResult::Scanned),
            CheckJob::Recheck => payloads.recheck(Vec::new()).map(CheckResult::Rechecked),
            CheckJob::Retry(extents) => payloads.recheck(extents).map(CheckResult::Retried),
            CheckJob::Fetch { to, extent, shares_history } => {
                let bytes = payloads.read(&extent);
                // A failed read is noted as a suspect, which no later recheck may take for ours.
                let mut damaged = payloads.recheck(Vec::new()).unwrap_or_default();
                damaged.retain(|each| shares_history || *each != extent);
                Ok(CheckResult::Fetched { to, extent, bytes, damaged })
            }
            CheckJob::Mend(from, extent, copy) => payloads.mend(&extent, &copy).map(|is_sound| {
                if is_sound {
                    CheckResult::Mended(extent)
                } else {
                    CheckResult::BadCopy(from, extent)
                }
            }),
        };
        JobResult::Checked(result.unwrap_or_else(|error| CheckResult::Failed(error.to_string())))
    }

    /// Applies all of the journal to a store that is about to be backed up and erased. The disk
    /// first takes the id `disk`, since the last entry may never have been cleared.
    pub fn apply_everything(&self, disk: DiskId) -> Result<()> {
        self.journal.renew(disk)?;
        self.journal.apply(u64::MAX)?;
        Ok(())
    }

    /// Runs a store job. After an error the storage must be opened again.
    pub fn store_job(&self, job: StoreJob) -> Result<JobResult> {
        match job {
            StoreJob::Apply { through } => {
                let (log_id, bytes) = self.journal.apply(through)?;
                return Ok(JobResult::Applied { log_id, bytes });
            }
            StoreJob::Install(bytes) => {
                let chunk = decode(&bytes)
                    .map_err(|error| StoreError::io("read the coordinator's snapshot", error))?;
                self.journal.install(chunk)?;
                return Ok(JobResult::Installed);
            }
            StoreJob::Erase { disk, .. } => {
                self.journal.erase(disk)?;
                // This drops the suspects, whose addresses the snapshot may fill with other bytes.
                self.payloads.recheck(Vec::new())?;
            }
            StoreJob::FinishSnapshot { disk, log_id } => {
                self.journal.finish_snapshot(disk, log_id)?
            }
            StoreJob::RenewId { disk } => self.journal.renew(disk)?,
        }
        Ok(JobResult::Reset(self.state()))
    }
}

/// The log id of a store that shares no entry with any other, such as that of a new cluster.
pub fn first_log_id(random: u64) -> LogId {
    LogId { tenure: Tenure { epoch: 0, run: random }, number: 0 }
}
