//! A cluster member's view of its own disk: what the *journal* (its log of replicated entries) has
//! synced, what the *store* (the server's database) has applied, and which jobs are under way. It
//! asks for every journal and store job, and takes in their results, but does no I/O.
//!
//! An entry is *cleared* once every in-sync member has synced it, which is Raft's "committed". Only
//! cleared entries are applied, so a store never has to be rolled back. By entry number, `applied
//! <= cleared` always holds. The journal's *promise* (to take nothing from an older *tenure*, one
//! coordinator's time in office) never goes back.

use std::time::Duration;

use tidepost_queues::{JournalState, Needed};
use tidepost_wire::{DiskId, EpochIndex, LogId, SnapshotId, Tenure};

use super::effects::Effects;
use super::env::Env;
use super::io::Action;
use super::storage::{CheckJob, JobResult, JournalJob, StorageState, StoreJob};

/// The least time between two trims of the journal.
const TRIM_EVERY: Duration = Duration::from_millis(250);

/// How much of one snapshot a store holds.
#[derive(Clone, Copy)]
pub(crate) struct SnapshotPlace {
    pub(crate) id: SnapshotId,
    pub(crate) chunks: u64,
}

/// The member's disk, as of the last job that finished.
pub(crate) struct DiskState {
    journal: JournalState,
    /// The last entry in the store, or `None` while the store is not a whole copy.
    applied: Option<LogId>,
    /// The part of a snapshot that this process has put into the store, while that is not whole.
    snapshot: Option<SnapshotPlace>,
    /// The entries through this number are known to be cleared, and the journal has synced them.
    cleared: u64,
    /// The number of the journal's last entry when this member started.
    head_at_start: u64,
    /// Roughly the bytes that were received from a coordinator and have not been applied.
    unapplied_bytes: u64,
    /// When the journal job that is under way began.
    journal_busy_since: Option<Duration>,
    is_store_busy: bool,
    /// Whether a check of the payloads is under way. Only an erasure waits for that.
    is_checking: bool,
    /// When the journal was last trimmed.
    trimmed_at: Duration,
}

impl DiskState {
    pub(crate) fn new(storage: StorageState, now: Duration) -> Self {
        Self {
            cleared: storage.applied.map_or(0, |applied| applied.number),
            head_at_start: storage.journal.outline.head().number,
            journal: storage.journal,
            applied: storage.applied,
            snapshot: None,
            unapplied_bytes: 0,
            journal_busy_since: None,
            is_store_busy: false,
            is_checking: false,
            trimmed_at: now,
        }
    }

    pub(crate) fn journal(&self) -> &JournalState {
        &self.journal
    }

    pub(crate) fn id(&self) -> DiskId {
        self.journal.disk
    }

    /// The newest tenure that this disk has promised to follow.
    pub(crate) fn promised(&self) -> Tenure {
        self.journal.promised
    }

    /// The log ids of the entries that the journal has synced.
    pub(crate) fn index(&self) -> &EpochIndex {
        &self.journal.outline
    }

    /// The last entry that the journal has synced.
    pub(crate) fn head(&self) -> LogId {
        self.index().head()
    }

    /// The last entry in the store, or `None` while the store is not a whole copy.
    pub(crate) fn applied(&self) -> Option<LogId> {
        self.applied
    }

    /// The number of the last entry in the store, or 0 while the store is not a whole copy.
    pub(crate) fn applied_number(&self) -> u64 {
        self.applied.map_or(0, |applied| applied.number)
    }

    pub(crate) fn snapshot(&self) -> Option<SnapshotPlace> {
        self.snapshot
    }

    /// Records which snapshot the store has just been emptied for.
    pub(crate) fn begin_snapshot(&mut self, id: SnapshotId) {
        self.snapshot = Some(SnapshotPlace { id, chunks: 0 });
    }

    /// The number of the last entry that is known to be cleared.
    pub(crate) fn cleared(&self) -> u64 {
        self.cleared
    }

    /// The last entry that is cleared, by the coordinator's word or because the journal shows it.
    /// It is `None` while the store is not a whole copy.
    pub(crate) fn last_known_cleared(&self) -> Option<LogId> {
        let told = self.index().log_id(self.cleared).unwrap_or(self.applied?);
        Some(told.max(self.index().last_shown_committed()))
    }

    pub(crate) fn unapplied_bytes(&self) -> u64 {
        self.unapplied_bytes
    }

    /// Whether the journal may have lost its last write. A start cannot tell a write that was torn
    /// from one that was acknowledged and then damaged. The doubt ends once a later entry is
    /// cleared.
    pub(crate) fn may_have_lost_tail(&self) -> bool {
        self.cleared <= self.head_at_start
    }

    pub(crate) fn journal_busy_since(&self) -> Option<Duration> {
        self.journal_busy_since
    }

    pub(crate) fn is_journal_busy(&self) -> bool {
        self.journal_busy_since.is_some()
    }

    pub(crate) fn is_store_busy(&self) -> bool {
        self.is_store_busy
    }

    pub(crate) fn is_checking(&self) -> bool {
        self.is_checking
    }

    /// Starts a check. None may be under way, and the store must be whole.
    pub(crate) fn start_check(&mut self, out: &mut Effects, job: CheckJob) {
        assert!(!self.is_checking && self.applied.is_some(), "one check runs, on a whole store");
        self.is_checking = true;
        out.push(Action::Check(job));
    }

    /// Whether no job on the journal or the store is under way.
    pub(crate) fn is_idle(&self) -> bool {
        !self.is_journal_busy() && !self.is_store_busy
    }

    /// Records that the entries through `number` are cleared. A lower number than before is
    /// ignored.
    pub(crate) fn clear_through(&mut self, number: u64) {
        assert!(
            number <= self.head().number,
            "an entry counts as cleared only once it is synced here"
        );
        self.cleared = self.cleared.max(number);
    }

    /// Records that the store now stands at `log_id`.
    pub(crate) fn set_applied(&mut self, log_id: LogId) {
        assert!(log_id.number <= self.cleared, "only cleared entries reach the store");
        self.applied = Some(log_id);
    }

    /// Counts entries that have arrived from the coordinator towards `unapplied_bytes`.
    pub(crate) fn add_unapplied(&mut self, bytes: u64) {
        self.unapplied_bytes += bytes;
    }

    /// Starts a journal job. The journal must be free.
    pub(crate) fn start_journal_job(&mut self, now: Duration, out: &mut Effects, job: JournalJob) {
        assert!(!self.is_journal_busy(), "one journal job runs at a time");
        if let JournalJob::Promise(tenure) = &job {
            assert!(*tenure > self.promised(), "a promise is to a newer tenure than the last");
        }
        self.journal_busy_since = Some(now);
        out.push(Action::Journal(job));
    }

    /// Starts a store job. The store must be free, and for any job but `Apply` the journal too.
    pub(crate) fn start_store_job(&mut self, out: &mut Effects, job: StoreJob) {
        assert!(!self.is_store_busy, "one store job runs at a time");
        let is_apply = matches!(job, StoreJob::Apply { .. });
        assert!(
            is_apply || !self.is_journal_busy(),
            "a rebuild or a new disk id waits for the journal"
        );
        if matches!(job, StoreJob::Erase { .. }) {
            assert!(!self.is_checking, "no payload is mended into another history");
            self.applied = None;
        }
        self.is_store_busy = true;
        out.push(Action::Store(job));
    }

    /// Starts to apply the cleared entries that the store lacks, if there are any and it is free.
    pub(crate) fn apply_cleared(&mut self, out: &mut Effects) {
        if let Some(applied) = self.applied
            && applied.number < self.cleared
            && !self.is_store_busy
        {
            self.start_store_job(out, StoreJob::Apply { through: self.cleared });
        }
    }

    /// Starts a trim of the journal, if one is due. Trims go on while the same entries are `needed`,
    /// because the storage may come to want the space of those that are kept.
    pub(crate) fn trim(&mut self, env: Env<'_>, out: &mut Effects, needed: Needed) {
        let is_due = self.applied.is_some() && env.now >= self.trimmed_at + TRIM_EVERY;
        if is_due && !self.is_journal_busy() {
            self.trimmed_at = env.now;
            let cap_bytes = env.settings.journal_bytes;
            self.start_journal_job(env.now, out, JournalJob::Trim { needed, cap_bytes });
        }
    }

    /// Takes in the result of a job, which frees the journal or the store for the next.
    pub(crate) fn finish_job(&mut self, result: &JobResult) {
        match result {
            JobResult::Journal(journal) | JobResult::Unreadable(_, journal) => {
                assert!(journal.promised >= self.promised(), "a promise is never taken back");
                self.journal = journal.clone();
                self.journal_busy_since = None;
            }
            JobResult::Read(..) => self.journal_busy_since = None,
            JobResult::Applied { log_id, bytes } => {
                self.set_applied(*log_id);
                self.is_store_busy = false;
                // The count is inexact after a start or a rewind, so it restarts when nothing is
                // left.
                let is_level = *log_id == self.head();
                self.unapplied_bytes =
                    if is_level { 0 } else { self.unapplied_bytes.saturating_sub(*bytes) };
            }
            JobResult::Installed => {
                self.is_store_busy = false;
                if let Some(snapshot) = &mut self.snapshot {
                    snapshot.chunks += 1;
                }
            }
            JobResult::Reset(storage) => {
                self.snapshot = None;
                self.journal = storage.journal.clone();
                self.applied = storage.applied;
                self.cleared = self.applied_number();
                self.unapplied_bytes = 0;
                self.is_store_busy = false;
            }
            JobResult::Checked(_) => self.is_checking = false,
            JobResult::SnapshotChunk(..) => {}
        }
    }
}
