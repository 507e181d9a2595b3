//! An operator's request to add a member to the cluster's roster or to remove one.
//!
//! The roster is in the *role log*, an external log, beside the *in-sync set* of members that have
//! every acknowledged write. The coordinator (the leader) checks the request here, and then repeats
//! the change in each *page* that it appends to that log, until one is confirmed or time runs out.
//! The operator gets exactly one reply, unless the coordinator ends first.

use std::time::Duration;

use tidepost_wire::{ClusterState, MemberName, RoleChange, RosterEntry};

use super::links::StandbyLinks;
use crate::cluster::core::base::{Action, Effects, Env, RoleLogClient};
use crate::cluster::lease::Role;
use crate::server::core::Ticket;

/// The most members that a cluster may have.
const MAX_MEMBERS: usize = 16;
/// How long a change waits for the role log to confirm it.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Checks that a machine may join as `name`. It may replace a member that is not running.
pub(super) fn may_admit(
    env: Env<'_>,
    role: &Role,
    links: &StandbyLinks,
    name: &MemberName,
) -> Result<(), String> {
    let is_running =
        name == env.me() || links.get(name).is_some_and(|link| link.connection().is_some());
    if is_running {
        Err(format!("{name} is a member, and is running; choose another name, or stop it first"))
    } else if role.entry(name).is_none() && role.roster().len() >= MAX_MEMBERS {
        Err(format!("a cluster has at most {MAX_MEMBERS} members; remove one first"))
    } else {
        Ok(())
    }
}

/// Checks that `name` may be removed. That may take the in-sync set below `min_in_sync` only if too
/// few members remain to reach it.
pub(super) fn may_remove(
    env: Env<'_>,
    log: &RoleLogClient,
    name: &MemberName,
) -> Result<(), String> {
    let least = env.settings.min_in_sync.min(log.role().roster().len().saturating_sub(1));
    let leaves_too_few = log.charter().is_some_and(|charter| {
        charter.in_sync.contains_key(name) && charter.in_sync.len() <= least
    });
    if name == env.me() {
        Err(format!("{name} is the coordinator; run `tidepost cluster handover` first"))
    } else if log.role().entry(name).is_none() {
        Err(format!("there is no member {name}; `tidepost cluster status` lists them"))
    } else if leaves_too_few {
        Err(format!(
            "without {name}, fewer than {least} members would be in sync; first let another catch up, \
             or remove those that are not in sync"
        ))
    } else {
        Ok(())
    }
}

/// A change to the roster that the role log has not confirmed.
pub(super) struct RosterChange {
    ticket: Ticket,
    name: MemberName,
    /// The member's new entry, or `None` to remove it.
    entry: Option<RosterEntry>,
    /// Whether a page has carried the change. Every later page does too.
    is_sent: bool,
    deadline: Duration,
}

impl RosterChange {
    pub(super) fn new(
        now: Duration,
        ticket: Ticket,
        name: MemberName,
        entry: Option<RosterEntry>,
    ) -> Self {
        Self { ticket, name, entry, is_sent: false, deadline: now + TIMEOUT }
    }

    /// Takes a removed member out of the in-sync set, and asks for a key that it lacks. A member
    /// that is replaced stays in the set with its old disk, until it is dropped like any other that
    /// has failed.
    pub(super) fn amend_charter(&self, charter: &mut ClusterState) {
        if self.entry.is_none() {
            charter.in_sync.remove(&self.name);
            charter.needs_new_key = true;
        }
    }

    /// Returns the change for the page that is about to be sent.
    pub(super) fn mark_sent(&mut self) -> RoleChange {
        self.is_sent = true;
        RoleChange::Member { name: self.name.clone(), entry: self.entry.clone() }
    }

    pub(super) fn is_sent(&self) -> bool {
        self.is_sent
    }

    pub(super) fn has_timed_out(&self, now: Duration) -> bool {
        self.deadline <= now
    }

    /// Tells the operator that the log has confirmed the change.
    pub(super) fn succeed(self, out: &mut Effects) {
        out.push(Action::Reply(self.ticket, Ok(None)));
    }

    /// Tells the operator that the outcome is unknown.
    pub(super) fn time_out(self, out: &mut Effects) {
        let why = "the role log did not answer, so it is not known whether this was done; \
                   see `tidepost cluster status`";
        out.push(Action::Reply(self.ticket, Err(why.into())));
    }
}
