//! The orderly resignation of a cluster's leader, the coordinator, so that no lease has to run out.
//!
//! The coordinator first stops its server. It then appends a *page* to the *role log*, the external
//! log that holds the lease. That page releases the lease and names a successor, which may claim at
//! once. A successor must be *in sync*, and so hold every acknowledged write. The member ends when
//! that page is confirmed, or after a timeout, in which case the lease runs out as it would after a
//! crash. This file chooses the successor and tracks the request, and the coordinator sends the
//! page.

use std::time::Duration;

use tidepost_wire::{ClusterState, DiskId, MemberName};

use super::links::StandbyLinks;
use crate::cluster::core::base::{Action, Effects, EndReason, Env, RoleLogClient};
use crate::server::core::Ticket;

/// The time for the server to stop and for the role log to confirm the release, together.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Chooses the `wanted` standby, or else the first in the roster, among those that are in sync and
/// taking entries. The error is a message for the operator.
pub(super) fn choose_successor(
    now: Duration,
    log: &RoleLogClient,
    links: &StandbyLinks,
    wanted: Option<MemberName>,
) -> Result<MemberName, String> {
    if let Some(error) = log.error() {
        return Err(format!("the role cannot pass while the role log is out of reach: {error}"));
    }
    let is_fit = |name: &MemberName| {
        let progress = links.get(name).and_then(|link| link.live_progress(now));
        progress.is_some_and(|progress| log.in_sync_disk(name) == Some(progress.disk))
    };
    let mut fit = log.role().roster().into_iter().filter(|name| is_fit(name));
    match wanted {
        Some(wanted) => fit.find(|name| **name == wanted).cloned().ok_or_else(|| {
            format!("{wanted} is not a standby that is running and in sync; `tidepost cluster status` lists those")
        }),
        None => fit.next().cloned().ok_or_else(|| {
            "no other member is running and in sync; start one, and wait until `tidepost cluster status` lists it"
                .into()
        }),
    }
}

/// A resignation that is under way.
pub(super) struct Resignation {
    /// The operator's request, if there was one.
    ticket: Option<Ticket>,
    successor: Option<MemberName>,
    /// The successor's disk, if the in-sync set may not name it yet.
    successors_disk: Option<DiskId>,
    /// Whether this member leaves the in-sync set, so that the successor's writes do not wait for
    /// it.
    leaves_in_sync_set: bool,
    /// The reason with which the member ends.
    reason: EndReason,
    deadline: Duration,
}

impl Resignation {
    /// A handover that an operator has asked for. This member goes on as an in-sync standby.
    pub(super) fn requested(now: Duration, ticket: Ticket, successor: MemberName) -> Self {
        Self { ticket: Some(ticket), ..Self::outclassed(now, successor, EndReason::Resigned) }
    }

    /// A handover to a standby whose `disk` holds entries that this member lacks.
    pub(super) fn overtaken(
        now: Duration,
        successor: MemberName,
        disk: DiskId,
        reason: EndReason,
    ) -> Self {
        Self { successors_disk: Some(disk), ..Self::outclassed(now, successor, reason) }
    }

    /// A handover to an in-sync standby that is better placed.
    pub(super) fn outclassed(now: Duration, successor: MemberName, reason: EndReason) -> Self {
        Self { leaves_in_sync_set: false, ..Self::departing(now, Some(successor), reason) }
    }

    /// The resignation of a member that is stopping or has failed, and so may not follow the
    /// successor.
    pub(super) fn departing(
        now: Duration,
        successor: Option<MemberName>,
        reason: EndReason,
    ) -> Self {
        let leaves_in_sync_set = successor.is_some();
        Self {
            ticket: None,
            successor,
            successors_disk: None,
            leaves_in_sync_set,
            reason,
            deadline: now + TIMEOUT,
        }
    }

    /// Writes the handover into the page that releases the lease. `charter` is the part of that
    /// page with the successor and the in-sync set.
    pub(super) fn amend_charter(&self, env: Env<'_>, charter: &mut ClusterState) {
        charter.successor = self.successor.clone();
        charter.in_sync.extend(self.successor.clone().zip(self.successors_disk));
        if self.leaves_in_sync_set && charter.in_sync.len() > env.settings.min_in_sync {
            charter.in_sync.remove(env.me());
        }
    }

    /// Whether the server cannot stop, since its last write waits for a member that is out of
    /// reach. The lease is then released at once, and the server may answer no more reads.
    pub(super) fn abandons_server(&self) -> bool {
        matches!(self.reason, EndReason::CutOff(_))
    }

    pub(super) fn has_timed_out(&self, now: Duration) -> bool {
        self.deadline <= now
    }

    /// Ends the member now that the lease is released, and tells the operator who succeeds it.
    pub(super) fn succeed(self, out: &mut Effects) {
        if let Some(ticket) = self.ticket {
            out.push(Action::Reply(ticket, Ok(self.successor)));
        }
        out.end(self.reason);
    }

    /// Ends the member without knowing whether the lease is released.
    pub(super) fn time_out(self, out: &mut Effects) {
        if let Some(ticket) = self.ticket {
            let why = "the server or the role log did not answer, so it is not known whether this was done; \
                       see `tidepost cluster status`";
            out.push(Action::Reply(ticket, Err(why.into())));
        }
        out.end(self.reason);
    }
}

#[cfg(test)]
mod tests {
    use super::super::links::testing::{entry_log, links_synced_to};
    use super::*;
    use crate::cluster::core::base::testing::*;
    use crate::cluster::lease::RoleLogError;

    fn amended(resignation: &Resignation, in_sync: &[&str]) -> ClusterState {
        let mut charter = charter(in_sync);
        resignation.amend_charter(at(0, &settings("a")), &mut charter);
        charter
    }

    #[test]
    fn the_successor_is_in_sync_and_taking_entries() {
        let links = links_synced_to(&entry_log(6), &[("b", 6), ("c", 6)]);
        let choose = |now, in_sync: &[&str], wanted: Option<&str>| {
            choose_successor(ms(now), &log_at(role(in_sync)), &links, wanted.map(name)).ok()
        };
        assert_eq!(choose(0, &["a", "b", "c"], None), Some(name("b")));
        assert_eq!(choose(0, &["a", "b", "c"], Some("c")), Some(name("c")));
        assert_eq!(choose(0, &["a", "c"], None), Some(name("c")));
        assert_eq!(choose(0, &["a", "c"], Some("b")), None);
        assert_eq!(
            choose(3000, &["a", "b", "c"], None),
            None,
            "both have been silent for too long"
        );
    }

    #[test]
    fn there_is_no_handover_while_the_role_log_is_down() {
        let links = links_synced_to(&entry_log(6), &[("b", 6)]);
        let mut log = log_at(role(&["a", "b"]));
        log.finish_read(&mut Effects::default(), Err(RoleLogError("refused".into())));
        assert!(
            choose_successor(ms(0), &log, &links, None)
                .unwrap_err()
                .ends_with("out of reach: refused")
        );
    }

    #[test]
    fn a_departing_coordinator_leaves_the_set_unless_it_would_be_too_small() {
        let departing = Resignation::departing(ms(0), Some(name("b")), EndReason::Resigned);
        assert_eq!(amended(&departing, &["a", "b", "c"]).in_sync, charter(&["b", "c"]).in_sync);
        assert_eq!(amended(&departing, &["a", "b"]).in_sync, charter(&["a", "b"]).in_sync);
    }

    #[test]
    fn a_requested_handover_keeps_the_set_and_replies_with_the_successor() {
        let requested = Resignation::requested(ms(0), Ticket(4), name("c"));
        let all = ["a", "b", "c"];
        assert_eq!(
            amended(&requested, &all),
            ClusterState { successor: Some(name("c")), ..charter(&all) }
        );

        let mut out = Effects::default();
        requested.succeed(&mut out);
        let actions = take_actions(&mut out);
        assert!(
            matches!(&actions[..], [Action::Reply(Ticket(4), Ok(Some(to)))] if *to == name("c"))
        );
        assert_eq!(out.end_reason(), Some(&EndReason::Resigned));
    }
}
