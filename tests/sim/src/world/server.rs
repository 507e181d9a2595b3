//! One simulated server: its disk, clocks, key and settings, which outlive a crash, and its `Core`,
//! the real protocol state machine, which does not. The event loop in `mod.rs` drives it, and
//! writes at most one of its commits at a time.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{Commit, CommitNumber, Durable, StoreError, Writer};
use tidepost_replicator::protocol::Core;
use tidepost_replicator::{Applies, Settings};
use tidepost_wire::{Capabilities, Frame, LogId, SecretKey};

use super::machine::Machine;
use crate::base::clocks::Clocks;
use crate::base::disk::{Sabotage, SimDisk};
use crate::base::ledger::with_stock;

/// Gives the frames to send in place of one.
pub(crate) type Meddler = Box<dyn FnMut(Frame) -> Vec<Frame>>;

pub(crate) struct Server {
    pub(crate) key: SecretKey,
    pub(crate) settings: Settings,
    pub(crate) applies: Applies,
    /// What it offers on new connections. With `None` it speaks only `tidepost/1`, as 0.1.0 does.
    pub(crate) offer: Option<Capabilities>,
    pub(crate) disk: SimDisk,
    pub(crate) core: Option<Core>,
    /// Counts its starts, so that nothing meant for one run reaches the next.
    pub(crate) run: u64,
    /// The most time that a commit takes.
    pub(crate) sync_time: Duration,
    /// And besides, its bytes at this pace.
    pub(crate) disk_bytes_per_s: u64,
    /// Changes or drops each frame that it sends, as a faulty or hostile peer would.
    pub(crate) meddler: Option<Meddler>,
    pub(crate) data_bytes_sent: u64,
    pub(crate) clocks: Clocks,
    pub(crate) writing: Writing,
    /// If it is a member of a cluster. Its core then runs only while it is the coordinator.
    pub(crate) machine: Option<Machine>,
    /// Until then nothing happens to it.
    pub(crate) frozen_until: Duration,
}

pub(crate) enum Writing {
    Idle,
    /// It waits for the in-sync members.
    Proposed(Arc<Commit>),
    /// In a cluster, with its place in the journal.
    Due(Arc<Commit>, Option<LogId>),
    /// The commit is on disk, and the core has not heard yet.
    Done,
}

impl Server {
    pub(crate) fn new(key: SecretKey, settings: Settings, clocks: Clocks) -> Self {
        let (disk, sync_time) = (SimDisk::default(), Duration::from_millis(3));
        Self {
            key,
            settings,
            applies: with_stock(),
            offer: Some(Capabilities::all()),
            disk,
            core: None,
            run: 0,
            sync_time,
            disk_bytes_per_s: u64::MAX,
            meddler: None,
            data_bytes_sent: 0,
            clocks,
            writing: Writing::Idle,
            machine: None,
            frozen_until: Duration::ZERO,
        }
    }

    /// The settings that the core is given, which differ from `settings` only by sabotage.
    pub(crate) fn core_settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        if self.disk.has_sabotage(Sabotage::SettledDeltasDiscarded) {
            settings.keep_sent = Duration::ZERO;
        }
        settings
    }

    pub(super) fn write(
        &self,
        commit: &Commit,
        stamp: Option<LogId>,
    ) -> tidepost_queues::Result<Durable<CommitNumber>> {
        let mut writer = Writer::new(Arc::new(self.disk.clone()));
        match self.machine {
            Some(_) => writer.write_entry(commit, || stamp.ok_or(StoreError::Closed)),
            None => writer.write(commit),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.core.is_some() || self.machine.as_ref().is_some_and(|machine| machine.life.is_some())
    }

    pub(super) fn due(&self) -> Option<Duration> {
        let due = self.core.iter().filter_map(Core::due).chain(self.machine.as_ref().and_then(Machine::due)).min();
        Some(due?.max(self.frozen_until))
    }
}
