//! Renews the lease of a cluster's leader, the coordinator, and notices when it is lost. The lease
//! is in the *role log*, an external log with conditional appends, each of which is called a
//! *page*. A *tenure* identifies one claim of the lease, like a term in Raft.
//!
//! Every page that the coordinator appends renews the lease. The lease counts from when the last
//! confirmed page was *sent*, and a standby counts from when it *saw* that page, so the lease ends
//! here first. A heartbeat that every in-sync standby has echoed renews it in the same way, so a
//! steady cluster appends nothing. The log is read once a tick. If another member holds the lease,
//! this one ends, and if anyone has appended a page, this one answers with a renewal.

use std::time::Duration;

use tidepost_wire::Tenure;

use super::in_sync::listed_disks;
use crate::api::ClusterEvent;
use crate::cluster::core::base::{
    AppendAnswer, Effects, EndReason, Env, ReadAnswer, RoleLogClient, SentPage, WonClaim,
};
use crate::cluster::lease::Role;

/// How many times the lease is renewed within its own length.
const RENEWALS_PER_LEASE: u32 = 4;
/// A page is due once the standbys' echoes are older than one part in this many of the lease. An
/// echo is up to two ticks old on a sound link.
const ECHO_AGE_IN_LEASE: u32 = 3;

/// What a read of the role log has shown that the coordinator must act on.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum ReadFinding {
    /// The log has lost confirmed pages, and now ends with this one. The next page mends it.
    OlderPage(Box<Role>),
    /// Nobody holds the lease. This member has released it, or a recovery by force has removed it.
    Released,
}

/// The timers of the coordinator's lease, and its page in flight.
pub(super) struct LeaseKeeper {
    tenure: Tenure,
    /// When the last page that the log has confirmed was sent.
    renewed_at: Duration,
    /// The latest time at which all standbys that were then in sync followed this tenure.
    echoed_at: Duration,
    /// The page that the log has not answered.
    sent: Option<SentPage>,
    /// The earliest time for the next read.
    next_read: Duration,
    /// Whether another process has appended a page since the last that was confirmed. It may be
    /// waiting to see whether the lease is still renewed.
    is_probed: bool,
    /// When the log was last found to have lost confirmed pages, until a new page is confirmed.
    found_lost_at: Option<Duration>,
}

impl LeaseKeeper {
    pub(super) fn new(now: Duration, claim: &WonClaim) -> Self {
        Self {
            tenure: claim.tenure,
            renewed_at: claim.sent_at,
            echoed_at: Duration::ZERO,
            sent: None,
            next_read: now,
            is_probed: false,
            found_lost_at: None,
        }
    }

    /// When the lease ends on this member's clock. `followed_at` is the last time at which every
    /// in-sync standby is known to have followed this tenure. That counts as a renewal, so that the
    /// cluster goes on while the role log is down.
    pub(super) fn expires_at(&self, env: Env<'_>, followed_at: Option<Duration>) -> Duration {
        self.renewed_at.max(self.echoed_at).max(followed_at.unwrap_or_default())
            + env.settings.lease
    }

    /// Keeps a renewal by echoes, which still counts after a standby's link has been replaced.
    pub(super) fn note_echoes(&mut self, followed_at: Option<Duration>) {
        self.echoed_at = self.echoed_at.max(followed_at.unwrap_or_default());
    }

    fn renew_at(&self, env: Env<'_>, followed_at: Option<Duration>) -> Duration {
        let lease = env.settings.lease;
        let echoes_are_old_at = followed_at.map(|at| at + lease / ECHO_AGE_IN_LEASE);
        (self.renewed_at + lease / RENEWALS_PER_LEASE).max(echoes_are_old_at.unwrap_or_default())
    }

    /// Whether a page is needed even if it changes nothing.
    pub(super) fn is_renewal_due(&self, env: Env<'_>, followed_at: Option<Duration>) -> bool {
        env.now >= self.renew_at(env, followed_at) || self.is_probed || self.found_lost_at.is_some()
    }

    /// Starts a read of the log, if one is due.
    pub(super) fn poll(&self, now: Duration, log: &mut RoleLogClient, out: &mut Effects) {
        if !log.is_busy() && self.read_at(log).is_some_and(|at| now >= at) {
            log.start_read(out);
        }
    }

    /// When the log is next read. One that has lost pages is left alone until it is written again,
    /// since each read would begin the wait for the standbys anew.
    fn read_at(&self, log: &RoleLogClient) -> Option<Duration> {
        (self.found_lost_at.is_none() || !log.knows_tail()).then_some(self.next_read)
    }

    /// Whether a page can be sent now.
    ///
    /// A log that has lost pages may have lost another member's claim. So it is written again only
    /// if every in-sync standby has followed this tenure since then, as `followed_at` tells.
    pub(super) fn may_append(&self, log: &RoleLogClient, followed_at: Option<Duration>) -> bool {
        let is_unchallenged =
            self.found_lost_at.is_none_or(|found_at| followed_at >= Some(found_at));
        is_unchallenged && !log.is_busy() && log.knows_tail()
    }

    /// Sends a page that renews or releases this tenure's lease.
    pub(super) fn append(
        &mut self,
        now: Duration,
        log: &mut RoleLogClient,
        out: &mut Effects,
        page: Role,
    ) {
        let is_own = page.lease().is_none_or(|lease| lease.tenure == self.tenure);
        assert!(is_own, "a coordinator writes no lease but its own");
        self.sent = Some(log.start_append(now, out, page));
    }

    /// Takes in the answer to an append, and returns whether the page was confirmed.
    pub(super) fn log_appended(
        &mut self,
        env: Env<'_>,
        log: &mut RoleLogClient,
        out: &mut Effects,
        answer: AppendAnswer,
    ) -> bool {
        let is_conflict = matches!(answer, Ok(None));
        self.next_read = if is_conflict { env.now } else { env.now + env.tick() };
        let tail = log.finish_append(out, answer);
        let (Some(tail), Some(sent)) = (tail, self.sent.take()) else { return false };
        self.renewed_at = sent.at;
        self.is_probed = false;
        self.found_lost_at = None;
        accept_page(log, out, sent.role);
        log.set_tail(tail);
        true
    }

    /// Takes in the answer to a read. If another member holds the lease, this member is ended.
    pub(super) fn log_read(
        &mut self,
        env: Env<'_>,
        log: &mut RoleLogClient,
        out: &mut Effects,
        answer: ReadAnswer,
    ) -> Option<ReadFinding> {
        self.next_read = env.now + env.tick();
        let (tail, role) = log.finish_read(out, answer)?;
        let is_ours = role.lease().is_some_and(|lease| lease.tenure == self.tenure);
        // Every page that counts is known here, so a log that has gone back can be written again.
        let has_lost_pages = log.has_gone_back_to(&role);
        let mut finding = None;
        if has_lost_pages {
            if self.found_lost_at.is_none() {
                out.report(ClusterEvent::RoleLogLost);
            }
            self.found_lost_at = Some(env.now);
            finding = Some(ReadFinding::OlderPage(role.into()));
        } else if is_ours {
            self.is_probed |= role.position() > log.role().position();
            accept_page(log, out, role);
        } else if let Some(lease) = role.lease() {
            out.end(EndReason::Deposed(format!(
                "{} holds the role, in epoch {}",
                lease.holder, lease.tenure.epoch
            )));
        } else {
            return Some(ReadFinding::Released);
        }
        log.set_tail(tail);
        finding
    }

    /// When the next renewal or read is due, if that lies ahead and no call is under way.
    pub(super) fn due(
        &self,
        env: Env<'_>,
        log: &RoleLogClient,
        followed_at: Option<Duration>,
    ) -> Option<Duration> {
        let renew_at = log.knows_tail().then(|| self.renew_at(env, followed_at));
        let ahead = renew_at.into_iter().chain(self.read_at(log)).filter(|due| *due > env.now);
        ahead.min().filter(|_| !log.is_busy())
    }
}

/// Makes `role` the newest known page, and reports it if its in-sync set differs from the last.
fn accept_page(log: &mut RoleLogClient, out: &mut Effects, role: Role) {
    let in_sync = listed_disks(&role);
    if in_sync != listed_disks(log.role()) {
        out.report(ClusterEvent::InSync(in_sync.into_iter().map(|(name, _)| name).collect()));
    }
    log.set_role(role);
}

#[cfg(test)]
mod tests {
    use tidepost_wire::RoleChange;

    use super::*;
    use crate::api::MemberSettings;
    use crate::cluster::core::base::Action;
    use crate::cluster::core::base::testing::*;
    use crate::cluster::lease::RoleLogError;

    /// The member `a`, whose claim of epoch 2 was sent at 1 s and confirmed at 1.5 s.
    struct Holder {
        settings: MemberSettings,
        log: RoleLogClient,
        out: Effects,
        keeper: LeaseKeeper,
    }

    impl Holder {
        fn new() -> Self {
            let keeper =
                LeaseKeeper::new(ms(1500), &WonClaim { tenure: tenure(2), sent_at: ms(1000) });
            Self {
                settings: settings("a"),
                log: log_at(role(&["a", "b"])),
                out: Effects::default(),
                keeper,
            }
        }

        fn expires_at(&self, followed_at: Option<u64>) -> Duration {
            self.keeper.expires_at(at(0, &self.settings), followed_at.map(ms))
        }

        /// Sends a renewal, and gives the answer 2 s later. Returns whether it was confirmed.
        fn renew(&mut self, now: u64, answer: AppendAnswer) -> bool {
            let page = self.log.role().amended([lease("a", 2)]);
            self.keeper.append(ms(now), &mut self.log, &mut self.out, page);
            assert!(take_appended(&mut self.out).is_some());
            self.keeper.log_appended(
                at(now + 2000, &self.settings),
                &mut self.log,
                &mut self.out,
                answer,
            )
        }

        fn read(&mut self, now: u64, role: &Role) -> Option<ReadFinding> {
            self.keeper.log_read(
                at(now, &self.settings),
                &mut self.log,
                &mut self.out,
                read_answer(role),
            )
        }
    }

    #[test]
    fn the_lease_counts_from_when_the_confirmed_page_was_sent() {
        let mut holder = Holder::new();
        assert_eq!(holder.expires_at(None), ms(11_000));
        assert!(holder.renew(4000, Ok(Some(Default::default()))));
        assert_eq!(holder.expires_at(None), ms(14_000));
    }

    #[test]
    fn a_renewal_is_due_after_a_quarter_of_the_lease_unless_the_standbys_echo() {
        let Holder { keeper, settings, log, .. } = Holder::new();
        assert!(!keeper.is_renewal_due(at(3499, &settings), None));
        assert!(keeper.is_renewal_due(at(3500, &settings), None));
        assert_eq!(keeper.due(at(2000, &settings), &log, None), Some(ms(3500)));
        assert!(!keeper.is_renewal_due(at(9000, &settings), Some(ms(6000))));
        assert!(keeper.is_renewal_due(at(9500, &settings), Some(ms(6000))));
    }

    #[test]
    fn a_page_from_another_process_is_answered_with_a_renewal() {
        let mut holder = Holder::new();
        let probe = holder.log.role().amended([]);
        holder.read(2000, &probe);
        assert!(holder.keeper.is_renewal_due(at(2000, &holder.settings), Some(ms(2000))));
    }

    #[test]
    fn a_renewal_with_no_answer_does_not_count_even_if_a_read_finds_it() {
        let mut holder = Holder::new();
        assert!(!holder.renew(4000, Err(RoleLogError("no answer".into()))));
        assert!(!holder.keeper.may_append(&holder.log, None));

        let got_in = holder.log.role().amended([lease("a", 2)]);
        assert_eq!(holder.read(7000, &got_in), None);
        assert!(holder.keeper.may_append(&holder.log, None));
        assert_eq!(holder.expires_at(None), ms(11_000));
    }

    #[test]
    fn heartbeats_that_every_standby_echoed_extend_the_lease() {
        let holder = Holder::new();
        assert_eq!(holder.expires_at(Some(9000)), ms(19_000));
        assert_eq!(holder.expires_at(Some(500)), ms(11_000));
    }

    #[test]
    fn a_conflict_leads_to_a_read_and_another_holder_deposes() {
        let mut holder = Holder::new();
        assert!(!holder.renew(4000, Ok(None)));
        holder.keeper.poll(ms(6000), &mut holder.log, &mut holder.out);
        assert!(matches!(take_actions(&mut holder.out)[..], [Action::ReadLog]));

        let claimed = holder.log.role().amended([lease("b", 3)]);
        holder.read(6100, &claimed);
        let deposed = EndReason::Deposed("b holds the role, in epoch 3".into());
        assert_eq!(holder.out.end_reason(), Some(&deposed));
    }

    #[test]
    fn a_page_with_no_lease_is_a_release() {
        let mut holder = Holder::new();
        let released = holder.log.role().amended([RoleChange::Lease(None)]);
        assert_eq!(holder.read(2000, &released), Some(ReadFinding::Released));
    }

    #[test]
    fn an_emptied_log_is_written_again_only_after_every_standby_has_followed_since() {
        let mut holder = Holder::new();
        let empty = unread_log().role().clone();
        assert_eq!(holder.read(2000, &empty), Some(ReadFinding::OlderPage(empty.into())));
        assert_eq!(holder.log.role().position(), 2, "the lost pages are remembered");
        assert!(holder.keeper.is_renewal_due(at(2000, &holder.settings), None));
        assert!(!holder.keeper.may_append(&holder.log, None));
        assert!(!holder.keeper.may_append(&holder.log, Some(ms(1999))));
        assert!(holder.keeper.may_append(&holder.log, Some(ms(2000))));
    }
}
