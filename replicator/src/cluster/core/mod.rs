//! One member of a cluster, as a state machine that owns no socket, file or clock.
//!
//! A cluster is one server on several machines. A [`Member`] starts as a standby (`standby`), which
//! copies the leader's journal of transactions and watches its lease in the *role log*, an external
//! log that orders claims to lead. If it wins the lease it becomes the leader, called the
//! coordinator (`coordinator`), which runs the server and replicates its transactions. It never
//! goes back: when it loses the role it ends, and a new one is made from the disk. `base` has the
//! state that both phases use, `scrub` finds and mends damage in both, and `bootstrap` starts a
//! cluster that has no coordinator.
//!
//! A *driver*, which is `cluster::runtime` or the simulator, passes each event to
//! [`Member::handle`], calls [`Member::work`], and performs each [`Member::next_action`]. A write
//! is acknowledged only once every member that could take over has synced it.
//! `docs/cluster-protocol.md` gives the rules and why they are safe. This module is public only for
//! the simulator, and may change in any release.

mod base;
mod bootstrap;
mod coordinator;
mod scrub;
mod standby;

use std::time::Duration;

use tidepost_wire::{MemberFrame, MemberName};

pub use self::base::{
    Action, CheckJob, CheckResult, EndReason, Input, JobResult, JournalJob, KnownKeys,
    MemberStorage, NewKey, Request, SnapshotRead, StorageState, StoreJob, first_log_id,
};
use self::base::{DiskState, Effects, Env, RoleLogClient};
pub use self::bootstrap::{ForcedRole, forced_role, founding_role};
use self::coordinator::Coordinator;
use self::scrub::{Others, Scrub};
pub use self::standby::Candidacy;
use self::standby::Standby;
use crate::api::{ClusterStatus, MemberSettings, MemberState, MemberStatus};

/// What a member is now. The only transition is from standby to coordinator.
enum Phase {
    Standby(Box<Standby>),
    Coordinator(Box<Coordinator>),
}

/// One member, from its start until it [ends](Member::end).
pub struct Member {
    settings: MemberSettings,
    /// The time that the driver last gave.
    now: Duration,
    disk: DiskState,
    log: RoleLogClient,
    out: Effects,
    scrub: Scrub,
    phase: Phase,
}

impl Member {
    /// Makes a standby. `keys` are the cluster's. `seed` must differ for every member that
    /// is ever made, because disk ids and claims draw their random numbers from it.
    pub fn new(
        settings: MemberSettings,
        keys: KnownKeys,
        storage: StorageState,
        candidacy: Candidacy,
        seed: u64,
        now: Duration,
    ) -> Self {
        let standby = Standby::new(Env { now, settings: &settings }, candidacy, seed);
        Self {
            log: RoleLogClient::new(settings.role.clone(), keys),
            settings,
            now,
            disk: DiskState::new(storage, now),
            out: Effects::default(),
            scrub: Scrub::new(now),
            phase: Phase::Standby(Box::new(standby)),
        }
    }

    fn env(&self) -> Env<'_> {
        Env { now: self.now, settings: &self.settings }
    }

    /// Takes in one event. `now` is on a monotonic clock. A member that has ended only keeps track
    /// of the disk jobs that finish.
    pub fn handle(&mut self, now: Duration, mut input: Input) {
        self.now = now;
        // This comes before the test for the end, so that `storage_state` stays true to the disk.
        if let Input::JobDone(result) = &input {
            self.disk.finish_job(result);
        }
        if self.end().is_some() {
            return;
        }
        let Self { settings, disk, log, out, scrub, phase, .. } = self;
        let env = Env { now, settings };
        match input {
            Input::JobDone(JobResult::Checked(result)) => return scrub.job_done(now, out, result),
            Input::Received(from, ref mut frames) => scrub.take_frames(now, from, frames),
            Input::KeyMade(Some(ref key)) => log.key_saved(key.public.clone()),
            Input::KeySaved(connection, ref key) => {
                log.key_saved(key.clone());
                out.send(connection, MemberFrame::HasKey(key.clone()));
            }
            _ => {}
        }
        match phase {
            Phase::Coordinator(coordinator) => coordinator.handle(env, disk, log, out, input),
            Phase::Standby(standby) => {
                if let Some(claim) = standby.handle(env, disk, log, out, input) {
                    let coordinator = Coordinator::new(env, log, out, claim);
                    *phase = Phase::Coordinator(Box::new(coordinator));
                }
            }
        }
    }

    /// Does all that can be done at this time.
    pub fn work(&mut self, now: Duration) {
        self.now = now;
        if self.end().is_some() {
            return;
        }
        let Self { settings, disk, log, out, scrub, phase, .. } = self;
        let env = Env { now, settings };
        log.follow_key(out);
        match phase {
            Phase::Standby(standby) => {
                standby.work(env, disk, log, out);
                let all = Vec::from_iter(standby.connection());
                let aligned = if standby.is_aligned() { all.clone() } else { Vec::new() };
                scrub.work(env, disk, out, &Others { all, aligned }, None);
            }
            Phase::Coordinator(coordinator) => {
                let all = coordinator.connections();
                if let Some(checked_from) = scrub.checked_from(&all) {
                    coordinator.store_checked(out, checked_from);
                }
                coordinator.work(env, disk, log, out);
                let others = Others { all, aligned: coordinator.aligned_connections() };
                scrub.work(env, disk, out, &others, coordinator.awaits_check_since());
            }
        }
    }

    /// Takes the oldest action that the driver has yet to perform.
    pub fn next_action(&mut self) -> Option<Action> {
        self.out.next_action()
    }

    /// When [`Member::work`] must next be called, if nothing happens before.
    pub fn due(&self) -> Duration {
        let env = self.env();
        let due = match &self.phase {
            Phase::Standby(standby) => standby.due(env, &self.disk, &self.log),
            Phase::Coordinator(coordinator) => Some(coordinator.due(env, &self.log)),
        };
        let next_tick = env.now + env.tick();
        due.map_or(next_tick, |due| due.min(next_tick))
    }

    /// Why the member has ended, if it has.
    pub fn end(&self) -> Option<&EndReason> {
        self.out.end_reason()
    }

    fn coordinator(&self) -> Option<&Coordinator> {
        match &self.phase {
            Phase::Coordinator(coordinator) => Some(coordinator),
            Phase::Standby(_) => None,
        }
    }

    /// Whether the member has won the role. This stays true after it has ended.
    pub fn is_coordinator(&self) -> bool {
        self.coordinator().is_some()
    }

    /// The time until which this member's server may answer reads, if it has a server open.
    pub fn serves_until(&self) -> Option<Duration> {
        if self.end().is_some() {
            return None;
        }
        self.coordinator()?.serves_until(self.env())
    }

    /// Checks that a machine could join under `name` now. The error is a message for the operator.
    pub fn may_admit(&self, name: &MemberName) -> Result<(), String> {
        match self.coordinator() {
            Some(coordinator) => coordinator.may_admit(self.env(), &self.log, name),
            None => Err(standby::not_the_coordinator(self.env())),
        }
    }

    /// Takes the lease length and the limits from `settings`. The name and the roster entry stay.
    pub fn configure(&mut self, settings: &MemberSettings) {
        self.settings.take_limits(settings);
    }

    /// What the member's disk held when its last job finished.
    pub fn storage_state(&self) -> StorageState {
        StorageState { journal: self.disk.journal().clone(), applied: self.disk.applied() }
    }

    /// The cluster as this member sees it.
    pub fn status(&self) -> ClusterStatus {
        let env = self.env();
        let role = self.log.role();
        let mut status = ClusterStatus {
            members: role
                .roster()
                .into_iter()
                .filter_map(|name| self.member_status(name))
                .collect(),
            coordinator: role.holder().cloned(),
            epoch: role.lease().map_or(self.disk.promised().epoch, |lease| lease.tenure.epoch),
            head: self.disk.head().number,
            applied: self.disk.applied_number(),
            journal_bytes: self.disk.journal().bytes,
            damaged_payloads: self.scrub.damaged(),
            role_log_error: self.log.error().map(String::from),
            ..ClusterStatus::unknown(&self.settings)
        };
        match &self.phase {
            _ if self.end().is_some() => status.coordinator = None,
            Phase::Coordinator(coordinator) => coordinator.describe(env, &self.log, &mut status),
            Phase::Standby(standby) => {
                status.state = self.standby_state();
                standby.describe(env, &mut status);
            }
        }
        status
    }

    /// What the role log says of one member. This member counts itself as in sync only if the
    /// in-sync set names its present disk id, and its store is whole.
    fn member_status(&self, name: &MemberName) -> Option<MemberStatus> {
        let in_sync = if *name == self.settings.member {
            self.log.vouches_for(name, &self.disk)
        } else {
            self.log.in_sync_disk(name).is_some()
        };
        Some(MemberStatus::new(name.clone(), self.log.role().entry(name)?, in_sync))
    }

    fn standby_state(&self) -> MemberState {
        let me = &self.settings.member;
        let log = &self.log;
        let role = log.role();
        let has_read_log = log.knows_tail() || role.position() > 0;
        // An epoch is a position in the log, so a log that ends before the promise has lost pages.
        let is_log_lost = log.charter().is_none() || role.position() < self.disk.promised().epoch;
        let is_replaced = role.entry(me).is_some() && !log.has_seat(&self.settings);
        if log.is_locked_out() {
            MemberState::Removed
        } else if role.charter().is_some() && log.charter().is_none() {
            MemberState::ForeignRoleLog
        } else if has_read_log && is_log_lost && log.error().is_none() {
            MemberState::RoleLogLost
        } else if role.has_removed(me) || is_replaced {
            MemberState::Removed
        } else if self.disk.applied().is_none() {
            MemberState::Rebuilding
        } else {
            MemberState::Standby
        }
    }
}
