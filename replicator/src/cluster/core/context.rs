//! What a member knows in either of its parts: its disk, the role as last read, and what it has asked to have done.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_queues::JournalState;
use tidepost_wire::{Charter, DiskId, LogId, MemberFrame, MemberName, RolePage};

use super::io::{Action, EndReason};
use super::work::{JobResult, JournalJob, StorageState, StoreJob};
use crate::server::core::ConnectionId;
use crate::{ClusterEvent, LogTail, MemberSettings, Role, RoleLogError};

/// How often the journal is looked over for segments that can go.
const TRIM_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Context {
    pub(super) settings: MemberSettings,
    /// The cluster's public key, as a charter has it.
    pub(super) key: String,
    pub(super) now: Duration,
    pub(super) rng: fastrand::Rng,
    pub(super) actions: VecDeque<Action>,
    pub(super) end: Option<EndReason>,

    pub(super) journal: JournalState,
    pub(super) applied: Option<LogId>,
    /// The journal may be applied through here.
    pub(super) cleared: u64,
    /// Where the journal ended when it was opened.
    head_at_start: u64,
    /// About how much of the journal has not been applied.
    pub(super) unapplied_bytes: u64,
    /// When each kind of job that is under way began.
    pub(super) journal_job: Option<Duration>,
    pub(super) store_job: Option<Duration>,
    /// When the journal was last trimmed, and for what.
    trimmed: (Duration, [u64; 2]),

    pub(super) role: Role,
    /// Where the log ended, unless it has to be read again.
    pub(super) tail: Option<LogTail>,
    pub(super) is_asking_log: bool,
    pub(super) log_error: Option<String>,
}

impl Context {
    pub(super) fn new(settings: MemberSettings, key: String, opened: StorageState, seed: u64, now: Duration) -> Self {
        Self {
            role: Role::fold(settings.role.clone(), []),
            settings,
            key,
            now,
            rng: fastrand::Rng::with_seed(seed),
            actions: VecDeque::new(),
            end: None,
            cleared: opened.applied.map_or(0, |stamp| stamp.number),
            head_at_start: opened.journal.outline.head().number,
            journal: opened.journal,
            applied: opened.applied,
            unapplied_bytes: 0,
            journal_job: None,
            store_job: None,
            trimmed: (now, [0; 2]),
            tail: None,
            is_asking_log: false,
            log_error: None,
        }
    }

    pub(super) fn me(&self) -> &MemberName {
        &self.settings.member
    }

    /// The time between beats, between acks on a quiet link, and between reads of the role log.
    pub(super) fn pulse(&self) -> Duration {
        (self.settings.lease / 10).min(Duration::from_millis(250))
    }

    /// After this long a silent member is given up.
    pub(super) fn patience(&self) -> Duration {
        (self.settings.lease / 2).clamp(Duration::from_secs(1), Duration::from_secs(3))
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(super) fn send(&mut self, connection: ConnectionId, frame: MemberFrame) {
        self.act(Action::Send(connection, frame));
    }

    pub(super) fn report(&mut self, event: ClusterEvent) {
        self.act(Action::Report(event));
    }

    pub(super) fn finish(&mut self, end: EndReason) {
        self.end.get_or_insert(end);
    }

    pub(super) fn new_disk_id(&mut self) -> DiskId {
        DiskId(self.rng.u64(..))
    }

    pub(super) fn applied_number(&self) -> u64 {
        self.applied.map_or(0, |stamp| stamp.number)
    }

    /// Whether its journal may lack its end. A start cannot tell a last write that was torn from one that was
    /// acknowledged and then damaged.
    pub(super) fn may_lack_its_end(&self) -> bool {
        self.cleared <= self.head_at_start
    }

    pub(super) fn is_idle(&self) -> bool {
        self.journal_job.is_none() && self.store_job.is_none()
    }

    pub(super) fn start_journal(&mut self, job: JournalJob) {
        self.journal_job = Some(self.now);
        self.act(Action::Journal(job));
    }

    pub(super) fn start_store(&mut self, job: StoreJob) {
        self.store_job = Some(self.now);
        self.act(Action::Store(job));
    }

    pub(super) fn apply_cleared(&mut self) {
        if let Some(LogId { number: after, .. }) = self.applied
            && after < self.cleared
            && self.store_job.is_none()
        {
            self.start_store(StoreJob::Apply { after, through: self.cleared });
        }
    }

    pub(super) fn trim(&mut self, spare: u64) {
        let (applied, (at, marks)) = (self.applied_number(), self.trimmed);
        if self.journal_job.is_none()
            && self.applied.is_some()
            && marks != [spare, applied]
            && self.now >= at + TRIM_EVERY
        {
            self.trimmed = (self.now, [spare, applied]);
            self.start_journal(JournalJob::Trim { spare, applied, cap_bytes: self.settings.journal_bytes });
        }
    }

    pub(super) fn take_note(&mut self, done: &JobResult) {
        match done {
            JobResult::Journal(state) => (self.journal, self.journal_job) = (state.clone(), None),
            JobResult::Read(..) => self.journal_job = None,
            JobResult::Applied { log_id: stamp, bytes } => {
                (self.applied, self.store_job) = (Some(*stamp), None);
                let is_level = *stamp == self.journal.outline.head();
                self.unapplied_bytes = if is_level { 0 } else { self.unapplied_bytes.saturating_sub(*bytes) };
            }
            JobResult::Installed => self.store_job = None,
            JobResult::Reset(opened) => {
                (self.journal, self.applied, self.store_job) = (opened.journal.clone(), opened.applied, None);
                (self.cleared, self.unapplied_bytes) = (self.applied_number(), 0);
            }
            JobResult::SnapshotChunk(..) => {}
        }
    }

    /// The role's charter, if it is this cluster's.
    pub(super) fn charter(&self) -> Option<&Charter> {
        self.role.charter().filter(|charter| charter.key == self.key)
    }

    /// Whether the role log vouches for this disk.
    pub(super) fn is_in_sync(&self) -> bool {
        let listed = self.charter().and_then(|charter| charter.in_sync.get(self.me()));
        listed == Some(&self.journal.disk) && self.applied.is_some()
    }

    /// Whether the roster has this directory under its name.
    pub(super) fn is_seated(&self) -> bool {
        self.role.entry(self.me()).is_some_and(|entry| entry.seat == self.settings.entry.seat)
    }

    pub(super) fn read_log(&mut self) {
        self.is_asking_log = true;
        self.act(Action::ReadLog);
    }

    /// Asks for `role` to be the next page, if the log's tail is known.
    pub(super) fn append_log(&mut self, role: &Role) {
        if let Some(tail) = self.tail.take() {
            self.is_asking_log = true;
            self.act(Action::AppendLog(tail, role.page()));
        }
    }

    /// Takes note that the log has answered, or has failed to.
    pub(super) fn log_answered<T>(&mut self, answer: Result<T, RoleLogError>) -> Option<T> {
        let error = answer.as_ref().err().map(ToString::to_string);
        if error.is_some() != self.log_error.is_some() {
            self.report(ClusterEvent::RoleLog(error.clone()));
        }
        (self.is_asking_log, self.log_error, self.tail) = (false, error, None);
        answer.ok()
    }

    pub(super) fn role_of(&self, page: RolePage) -> Role {
        Role::of_page(self.settings.role.clone(), page)
    }
}
