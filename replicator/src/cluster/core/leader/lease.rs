//! The coordinator's part in the role log. Every page that it writes renews the lease and states the in-sync set.

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_wire::{DiskId, MemberName, RolePage, Tenure};

use crate::cluster::core::context::Context;
use crate::cluster::core::io::EndReason;
use crate::{ClusterEvent, LogTail, Role, RoleLogError};

/// The lease is renewed this often in its own time.
const RENEWALS: u32 = 4;

pub(super) struct Tenancy {
    tenure: Tenure,
    /// When the last page that the log has confirmed was sent.
    pub(super) renewed_at: Duration,
    /// Every disk that the log names as in sync, or may come to name by a page of which nothing was heard.
    pub(super) maybe_in_sync: BTreeSet<(MemberName, DiskId)>,
    /// The page that is on its way, and when it left.
    sent: Option<(Role, Duration)>,
    next_read: Duration,
    /// When the log was found to have lost pages that it had confirmed.
    pub(super) found_lost_at: Option<Duration>,
}

fn in_sync(role: &Role) -> BTreeSet<(MemberName, DiskId)> {
    role.charter().into_iter().flat_map(|charter| charter.in_sync.clone()).collect()
}

impl Tenancy {
    pub(super) fn new(cx: &Context, tenure: Tenure, renewed_at: Duration) -> Self {
        let maybe_in_sync = in_sync(&cx.role);
        Self { tenure, renewed_at, maybe_in_sync, sent: None, next_read: cx.now, found_lost_at: None }
    }

    /// Whether a page is needed even if it changes nothing.
    pub(super) fn is_due(&self, cx: &Context) -> bool {
        cx.now >= self.renew_at(cx) || self.found_lost_at.is_some() || self.maybe_in_sync != in_sync(&cx.role)
    }

    fn renew_at(&self, cx: &Context) -> Duration {
        self.renewed_at + cx.settings.lease / RENEWALS
    }

    /// Reads the log if its tail is not known, and tells whether a page can be sent now.
    pub(super) fn is_ready(&mut self, cx: &mut Context) -> bool {
        if !cx.is_asking_log && cx.tail.is_none() && cx.now >= self.next_read {
            cx.read_log();
        }
        !cx.is_asking_log && cx.tail.is_some()
    }

    pub(super) fn send(&mut self, cx: &mut Context, role: Role) {
        self.maybe_in_sync.extend(in_sync(&role));
        cx.append_log(&role);
        self.sent = Some((role, cx.now));
    }

    /// Tells whether the page was confirmed.
    pub(super) fn appended(&mut self, cx: &mut Context, answer: Result<Option<LogTail>, RoleLogError>) -> bool {
        self.next_read = cx.now + if answer.is_ok() { Duration::ZERO } else { cx.pulse() };
        let (Some(Some(tail)), Some((role, sent_at))) = (cx.log_answered(answer), self.sent.take()) else {
            return false;
        };
        // No earlier page of ours can get in after this one.
        (self.maybe_in_sync, self.renewed_at, self.found_lost_at) = (in_sync(&role), sent_at, None);
        adopt(cx, role);
        cx.tail = Some(tail);
        true
    }

    /// Tells whether the lease has been given up, which this member may have done itself.
    pub(super) fn read(&mut self, cx: &mut Context, answer: Result<(LogTail, RolePage), RoleLogError>) -> bool {
        self.next_read = cx.now + cx.pulse();
        let Some((tail, page)) = cx.log_answered(answer) else { return false };
        let role = cx.role_of(page);
        let is_ours = role.lease().is_some_and(|lease| lease.tenure == self.tenure);
        if role.position() < cx.role.position() && (is_ours || role.position() == 0) {
            // What was written after our claim is known here, so the next page mends it.
            self.maybe_in_sync.extend(in_sync(&role));
            if self.found_lost_at.replace(cx.now).is_none() {
                cx.report(ClusterEvent::RoleLogLost);
            }
        } else if is_ours {
            adopt(cx, role);
        } else if let Some(lease) = role.lease() {
            cx.finish(EndReason::Deposed(format!("{} holds the role, in epoch {}", lease.holder, lease.tenure.epoch)));
        } else {
            return true;
        }
        cx.tail = Some(tail);
        false
    }

    pub(super) fn due(&self, cx: &Context) -> Option<Duration> {
        let due = if cx.tail.is_some() { self.renew_at(cx) } else { self.next_read };
        (!cx.is_asking_log && due > cx.now).then_some(due)
    }
}

fn adopt(cx: &mut Context, role: Role) {
    if in_sync(&role) != in_sync(&cx.role) {
        cx.report(ClusterEvent::InSync(in_sync(&role).into_iter().map(|(name, _)| name).collect()));
    }
    cx.role = role;
}
