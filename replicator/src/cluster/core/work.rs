//! The work that a member has done on its disk. Both drivers do it with this code, each where it sees fit.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_queues::{Disk, Files, Journal, JournalState, Result, StandbyStore, StoreError};
use tidepost_wire::{DiskId, Entries, LogId, Tenure, decode};

use crate::server::core::ConnectionId;

/// About how much of the journal is read at a time.
pub(super) const READ_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub enum JournalJob {
    Promise(Tenure),
    Append(Vec<Entries>),
    /// For the member on this connection.
    Read {
        connection: ConnectionId,
        after: u64,
    },
    Trim {
        spare: u64,
        applied: u64,
        cap_bytes: u64,
    },
}

#[derive(Debug)]
pub enum StoreJob {
    /// Applies some of these entries.
    Apply {
        after: u64,
        through: u64,
    },
    /// Empties the journal and the store. If the member has diverged, the driver first keeps a copy of the store.
    Erase {
        disk: DiskId,
        has_diverged: bool,
    },
    Install(Bytes),
    /// The snapshot is whole.
    Finish {
        disk: DiskId,
        stamp: LogId,
    },
    /// Starts the journal again under a new id, with the entries that the store lacks. No other job may run beside it.
    RenewId {
        disk: DiskId,
        applied: LogId,
    },
}

/// What a job gave.
#[derive(Debug)]
pub enum JobResult {
    Journal(JournalState),
    Read(ConnectionId, Entries),
    Applied {
        log_id: LogId,
        bytes: u64,
    },
    Installed,
    /// After an erasure, a snapshot or a new disk id.
    Reset(StorageState),
    SnapshotChunk(ConnectionId, SnapshotRead),
}

#[derive(Debug)]
pub enum SnapshotRead {
    Chunk(Bytes),
    /// There is no more, and the snapshot stands at this entry.
    End(LogId),
    Unreadable(String),
}

/// How a member's disk stands.
#[derive(Debug, Clone)]
pub struct StorageState {
    pub journal: JournalState,
    /// The last entry in the store, if that is whole. The journal holds it, or starts after it.
    pub applied: Option<LogId>,
}

/// A member's store and journal.
pub struct MemberStorage {
    store: Arc<dyn Disk>,
    journal: Journal,
}

impl MemberStorage {
    /// Clears away what a crash left. Unless the journal goes on from where the store stands, the disk gets a new id,
    /// and so is in no in-sync set. With `needs_new_disk_id` it gets one in any case. `random` must differ at each call.
    pub fn open(
        store: Arc<dyn Disk>,
        files: Arc<dyn Files>,
        random: u64,
        needs_new_disk_id: bool,
    ) -> Result<(Self, StorageState)> {
        let (replica, disk) = (StandbyStore(&*store), DiskId(random));
        let mut applied = replica.applied()?;
        if applied.is_some() && files.segments()?.is_empty() {
            // It may have run as a server of its own since, so its stamp says nothing of what it holds.
            replica.stand_at(*applied.insert(first_log_id(random)))?;
        }
        let journal = Journal::open(files, disk)?;
        if needs_new_disk_id || !applied.is_some_and(|applied| journal.state().outline.holds(applied)) {
            journal.reset(disk, applied.unwrap_or_default())?;
        }
        replica.cut_tails()?;
        let opened = StorageState { journal: journal.state(), applied };
        Ok((Self { store, journal }, opened))
    }

    pub fn journal_job(&self, job: JournalJob) -> Result<JobResult> {
        let journal = &self.journal;
        match job {
            JournalJob::Promise(tenure) => journal.promise(tenure)?,
            JournalJob::Append(batches) => journal.append(&batches)?,
            JournalJob::Read { connection, after } => {
                return Ok(JobResult::Read(connection, journal.read(after, u64::MAX, READ_BYTES)?));
            }
            JournalJob::Trim { spare, applied, cap_bytes } => journal.trim(spare, applied, cap_bytes)?,
        }
        Ok(JobResult::Journal(journal.state()))
    }

    pub fn store_job(&self, job: StoreJob) -> Result<JobResult> {
        let (journal, replica) = (&self.journal, StandbyStore(&*self.store));
        match job {
            StoreJob::Apply { after, through } => {
                let entries = journal.read(after, through, READ_BYTES)?;
                replica.apply(&entries)?;
                Ok(JobResult::Applied { log_id: entries.last(), bytes: entries.bytes() })
            }
            StoreJob::Erase { disk, .. } => {
                // The id goes first, so that no crash leaves an in-sync disk that lacks anything.
                journal.reset(disk, LogId::default())?;
                replica.erase()?;
                Ok(JobResult::Reset(StorageState { journal: journal.state(), applied: None }))
            }
            StoreJob::Install(part) => {
                let part = decode(&part).map_err(|error| StoreError::io("read the coordinator's snapshot", error))?;
                replica.install(&part).map(|()| JobResult::Installed)
            }
            StoreJob::Finish { disk, stamp } => {
                journal.reset(disk, stamp)?;
                replica.stand_at(stamp)?;
                Ok(JobResult::Reset(StorageState { journal: journal.state(), applied: Some(stamp) }))
            }
            StoreJob::RenewId { disk, applied } => {
                let (head, mut after, mut unapplied) =
                    (journal.state().outline.head().number, applied.number, Vec::new());
                while after < head {
                    let entries = journal.read(after, head, READ_BYTES)?;
                    after = entries.last().number;
                    unapplied.push(entries);
                }
                // A crash between these two loses the entries, from a disk that no in-sync set names.
                journal.reset(disk, applied)?;
                journal.append(&unapplied)?;
                Ok(JobResult::Reset(StorageState { journal: journal.state(), applied: Some(applied) }))
            }
        }
    }
}

/// Where a store stands that shares no entry with any other.
pub fn first_log_id(random: u64) -> LogId {
    LogId { tenure: Tenure { epoch: 0, run: random }, number: 0 }
}
