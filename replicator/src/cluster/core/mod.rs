//! One member of a cluster, as a state machine that owns no socket, file or clock.
//!
//! It starts as a standby, may become the coordinator, and ends when it ceases to be that. A driver gives
//! [`Member::handle`] what has happened, calls [`Member::work`] and performs each [`Member::next_action`].
//! This module is public for the simulator alone, and may change in any release.

mod candidate;
mod charter;
mod context;
mod io;
mod leader;
mod seat;
mod standby;
mod work;

use std::time::Duration;

use tidepost_wire::{MemberName, PublicKey};

use self::candidate::Candidate;
pub use self::charter::{ForcedRole, forced_role, founding_role};
use self::context::Context;
pub use self::io::{Action, EndReason, Input, Request};
use self::leader::Leader;
use self::standby::Standby;
pub use self::work::{JobResult, JournalJob, MemberStorage, SnapshotRead, StorageState, StoreJob, first_log_id};
use crate::{ClusterStatus, MemberSettings, MemberState, MemberStatus};

/// How eager a new member is for the role.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Candidacy {
    Normal,
    /// It has just failed, so the others get to claim first.
    Deferred,
    /// It only reads the role log.
    Passive,
}

enum Part {
    Standby(Box<Standby>, Box<Candidate>),
    Leader(Box<Leader>),
}

pub struct Member {
    cx: Context,
    part: Part,
}

impl Member {
    /// `key` is the cluster's. `seed` must be different each time.
    pub fn new(
        settings: MemberSettings,
        key: &PublicKey,
        opened: StorageState,
        candidacy: Candidacy,
        seed: u64,
        now: Duration,
    ) -> Self {
        let mut cx = Context::new(settings, key.to_string(), opened, seed, now);
        let candidate = Candidate::new(&mut cx, candidacy != Candidacy::Passive, candidacy == Candidacy::Deferred);
        Self { cx, part: Part::Standby(Box::default(), candidate.into()) }
    }

    /// `now` is on a monotonic clock.
    pub fn handle(&mut self, now: Duration, input: Input) {
        let cx = &mut self.cx;
        cx.now = now;
        if let Input::JobDone(done) = &input {
            cx.take_note(done);
        }
        let (standby, candidate) = match &mut self.part {
            _ if cx.end.is_some() => return,
            Part::Leader(leader) => return leader.handle(cx, input),
            Part::Standby(standby, candidate) => (standby, candidate),
        };
        match input {
            Input::Connected { connection, .. } => standby.connected(cx, connection),
            Input::Received(connection, frames) => standby.received(cx, connection, frames),
            Input::Disconnected { connection, .. } => standby.disconnected(connection),
            Input::JobDone(done) => standby.done(cx, &done),
            Input::LogRead(answer) => {
                candidate.read(cx, answer, standby.hears(cx).is_some());
                if candidate.finds_twin(cx) {
                    standby.renew_disk_id(cx);
                }
            }
            Input::LogAppended(answer) => {
                if let Some(won) = candidate.appended(cx, answer) {
                    standby.close_all(cx);
                    self.part = Part::Leader(Leader::new(cx, won).into());
                } else if candidate.finds_twin(cx) {
                    standby.renew_disk_id(cx);
                }
            }
            Input::Request(ticket, _) => cx.act(Action::Reply(ticket, Err(not_the_coordinator(cx)))),
            Input::Stop => cx.finish(EndReason::Resigned),
            Input::DialFailed { .. } | Input::Propose(_) | Input::Stored(_) | Input::ServerEnded => {}
        }
    }

    /// Does all that can be done now.
    pub fn work(&mut self, now: Duration) {
        let cx = &mut self.cx;
        cx.now = now;
        match &mut self.part {
            _ if cx.end.is_some() => {}
            Part::Standby(standby, candidate) => {
                standby.work(cx);
                candidate.work(cx);
            }
            Part::Leader(leader) => leader.work(cx),
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// When [`Member::work`] must next be called, if nothing happens before.
    pub fn due(&self) -> Duration {
        let cx = &self.cx;
        match &self.part {
            Part::Standby(standby, candidate) => {
                standby.due(cx).into_iter().chain(candidate.due(cx)).fold(cx.now + cx.pulse(), Duration::min)
            }
            Part::Leader(leader) => leader.due(cx),
        }
    }

    pub fn end(&self) -> Option<&EndReason> {
        self.cx.end.as_ref()
    }

    pub fn is_coordinator(&self) -> bool {
        matches!(self.part, Part::Leader(_))
    }

    /// Until when its server may answer, if it has one open.
    pub fn serves_until(&self) -> Option<Duration> {
        let Part::Leader(leader) = &self.part else { return None };
        (self.cx.end.is_none() && leader.is_serving(&self.cx)).then(|| leader.sure_until(&self.cx))
    }

    /// Whether a machine could join under this name now, and if not, why.
    pub fn may_admit(&self, name: &MemberName) -> Result<(), String> {
        let Part::Leader(leader) = &self.part else { return Err(not_the_coordinator(&self.cx)) };
        leader.may_admit(&self.cx, name)
    }

    /// The name and the entry stay.
    pub fn configure(&mut self, settings: &MemberSettings) {
        self.cx.settings.take_limits(settings);
    }

    pub fn storage_state(&self) -> StorageState {
        StorageState { journal: self.cx.journal.clone(), applied: self.cx.applied }
    }

    pub fn status(&self) -> ClusterStatus {
        let (cx, role) = (&self.cx, &self.cx.role);
        let is_named = |name: &MemberName| cx.charter().is_some_and(|charter| charter.in_sync.contains_key(name));
        let member = |name: &MemberName| {
            let in_sync = if name == cx.me() { cx.is_in_sync() } else { is_named(name) };
            Some(MemberStatus::new(name.clone(), role.entry(name)?, in_sync))
        };
        let mut status = ClusterStatus {
            members: role.roster().into_iter().filter_map(member).collect(),
            coordinator: role.holder().cloned(),
            epoch: role.lease().map_or(cx.journal.promised.epoch, |lease| lease.tenure.epoch),
            head: cx.journal.outline.head().number,
            applied: cx.applied_number(),
            journal_bytes: cx.journal.bytes,
            role_log_error: cx.log_error.clone(),
            ..ClusterStatus::unknown(&cx.settings)
        };
        match &self.part {
            _ if cx.end.is_some() => status.coordinator = None,
            Part::Leader(leader) => leader.describe(cx, &mut status),
            Part::Standby(standby, candidate) => {
                if let Some((name, tenure)) = standby.hears(cx).filter(|(_, tenure)| tenure.epoch >= status.epoch) {
                    (status.coordinator, status.epoch, status.hears_coordinator) =
                        (Some(name.clone()), tenure.epoch, true);
                }
                (status.state, status.twin) = (standing(cx), candidate.twin());
            }
        }
        status
    }
}

fn standing(cx: &Context) -> MemberState {
    let is_read = cx.tail.is_some() || cx.role.position() > 0;
    let is_lost = cx.charter().is_none() || cx.role.position() < cx.journal.promised.epoch;
    if cx.role.charter().is_some() && cx.charter().is_none() {
        MemberState::ForeignRoleLog
    } else if is_read && is_lost && cx.log_error.is_none() {
        MemberState::RoleLogLost
    } else if cx.role.has_removed(cx.me()) || (cx.role.entry(cx.me()).is_some() && !cx.is_seated()) {
        MemberState::Removed
    } else if cx.applied.is_none() {
        MemberState::Rebuilding
    } else {
        MemberState::Standby
    }
}

fn not_the_coordinator(cx: &Context) -> String {
    format!("{} is not the coordinator; `tidepost cluster status` names the one that is", cx.me())
}
