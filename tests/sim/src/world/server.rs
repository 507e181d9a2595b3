//! One simulated server: its disk, clocks, key and settings, which outlive a crash, and its `Core`,
//! the real protocol state machine, which does not. The event loop in `mod.rs` drives it, and
//! writes at most one of its commits (disk transactions) at a time.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{Commit, CommitNumber, Durable, StoreError, Writer};
use tidepost_replicator::protocol::Core;
use tidepost_replicator::{Applies, Settings};
use tidepost_wire::{Capabilities, Frame, LogId, SecretKey};

use super::machine::Machine;
use crate::base::clocks::Clocks;
use crate::base::disk::SimDisk;
use crate::base::ledger::with_stock;
use crate::base::sabotage::Sabotage;

/// A filter on what a server sends, which returns the frames to send in place of each one.
pub(crate) type Meddler = Box<dyn FnMut(Frame) -> Vec<Frame>>;

/// One machine, and the server that runs on it.
pub(crate) struct Server {
    pub(crate) key: SecretKey,
    pub(crate) settings: Settings,
    /// The application rules with which the core next starts.
    pub(crate) applies: Applies,
    /// The protocol extensions that it offers on new connections. With `None` it speaks only
    /// `tidepost/1`, as 0.1.0 does.
    pub(crate) offer: Option<Capabilities>,
    pub(crate) disk: SimDisk,
    /// The protocol state machine, or `None` while the server does not run.
    pub(crate) core: Option<Core>,
    /// How often its core has ended. Tasks carry this number, so that none for one core reaches the
    /// next.
    pub(crate) instance: u64,
    /// The most time that the fsync of a commit takes.
    pub(crate) sync_time: Duration,
    /// The speed at which a commit's bytes are written, on top of `sync_time`.
    pub(crate) disk_bytes_per_s: u64,
    /// Changes or drops each frame that the server sends, as a faulty or hostile peer would.
    pub(crate) meddler: Option<Meddler>,
    /// The bytes of all data frames sent, resends included.
    pub(crate) data_bytes_sent: u64,
    pub(crate) clocks: Clocks,
    pub(crate) writing: Writing,
    /// When the storage's next step of background work is scheduled, if one is.
    pub(super) maintain_at: Option<Duration>,
    /// The cluster member on this machine, if there is one. The core then runs only while that
    /// member is the coordinator (the leader).
    pub(crate) machine: Option<Machine>,
    /// The time until which no task or timer of this server runs, as after SIGSTOP.
    pub(crate) frozen_until: Duration,
}

/// How far the server's one pending commit has come.
pub(crate) enum Writing {
    /// No commit is pending.
    Idle,
    /// The commit waits until the cluster's in-sync members have it.
    Proposed(Arc<Commit>),
    /// The commit is on its way to the disk. In a cluster it has its id in the members' journal.
    Due(Arc<Commit>, Option<LogId>),
    /// The write of the commit has failed, so it may or may not be on disk.
    Failed(Arc<Commit>),
    /// The commit is on disk, and the core has not heard yet.
    Done,
}

impl Server {
    pub(crate) fn new(key: SecretKey, settings: Settings, clocks: Clocks) -> Self {
        let disk = SimDisk::default();
        let sync_time = Duration::from_millis(3);
        Self {
            key,
            settings,
            applies: with_stock(),
            offer: Some(Capabilities::all()),
            disk,
            core: None,
            instance: 0,
            sync_time,
            disk_bytes_per_s: u64::MAX,
            meddler: None,
            data_bytes_sent: 0,
            clocks,
            writing: Writing::Idle,
            maintain_at: None,
            machine: None,
            frozen_until: Duration::ZERO,
        }
    }

    /// The settings that the core is given, which differ from `settings` only if a test has planted
    /// a bug.
    pub(crate) fn core_settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        if self.disk.has_sabotage(Sabotage::SettledDeltasDiscarded) {
            settings.keep_sent = Duration::ZERO;
        }
        settings
    }

    /// Writes a commit to the disk with the real writer. In a cluster, a `log_id` of `None` means
    /// that the in-sync members do not all have the commit yet, so readers never see it.
    pub(super) fn write(
        &self,
        commit: &Commit,
        log_id: Option<LogId>,
    ) -> tidepost_queues::Result<Durable<CommitNumber>> {
        let mut writer = Writer::new(Arc::new(self.disk.clone()));
        match self.machine {
            Some(_) => writer.apply_entry(commit, || log_id.ok_or(StoreError::Closed)),
            None => writer.write(commit),
        }
    }

    /// Whether a test has limited the disk's space.
    pub(super) fn is_limited(&self) -> bool {
        self.disk.files().capacity().is_some()
    }

    /// Whether any process runs on the machine.
    pub(super) fn is_up(&self) -> bool {
        self.core.is_some()
            || self.machine.as_ref().is_some_and(|machine| machine.instance.is_some())
    }

    /// When the next timer of the core or of the member is due.
    pub(super) fn due(&self) -> Option<Duration> {
        let due = self
            .core
            .iter()
            .filter_map(Core::due)
            .chain(self.machine.as_ref().and_then(Machine::due))
            .min();
        Some(due?.max(self.frozen_until))
    }
}
