//! A standby's part in electing a cluster's leader, the coordinator. The lease and the roster are
//! in the *role log*, an external log in which each append, a *page*, restates them. The standby
//! polls that log, times the lease, corrects its own addresses in the roster, and claims the lease
//! when its turn has come. Nothing here does I/O: calls to the log are queued as actions.
//!
//! A standby times a lease on its own clock, from when it first saw the lease's newest renewal or
//! last heard its holder. That is later than the holder sent either, so the lease ends first for
//! the holder. Only a disk in the *in-sync set*, those that every write has waited for, may claim,
//! by an append that is conditional on the page it read. So the winner holds every acknowledged
//! write, whatever the clocks do.
//!
//! A holder whose heartbeats are echoed appends no page. So a standby that hears nothing first
//! appends a *probe*, a page that changes nothing, which a live holder answers with a renewal. It
//! claims only after a probe has gone unanswered, since the silence may have been its own. If the
//! holder goes on renewing and must be waiting for this very standby, the standby *challenges* it,
//! by naming itself as the successor.

use std::time::Duration;

use fastrand::Rng;
use tidepost_wire::{ClusterState, Lease, RoleChange, Tenure};

use super::twins::TwinDetector;
use crate::api::MemberTwin;
use crate::cluster::core::base::{
    AppendAnswer, DiskState, Effects, Env, ReadAnswer, RoleLogClient, SentPage, WonClaim,
};
use crate::cluster::lease::Role;

/// A holder is challenged after this many renewals with no heartbeat between, which take about one
/// lease. They are counted and not timed, so that a standby which was frozen challenges nobody.
const CHALLENGE_AFTER: u32 = 4;

/// Whether and when a new member may claim the role.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Candidacy {
    /// The member claims as soon as its turn has come.
    Normal,
    /// The member has just failed as coordinator, so it leaves the role to others for two leases.
    Deferred,
    /// The member only reads the role log, and never writes to it.
    Passive,
}

/// A standby's timers and pending page in the election.
pub(super) struct Candidate {
    /// The random number in this process's claims, which tells them from those of any other.
    nonce: u64,
    is_passive: bool,
    twins: TwinDetector,
    /// No claim is made before this time.
    not_before: Duration,
    /// When the lease was first seen at its present position, or its holder was last heard. It runs
    /// from here.
    lease_seen_at: Duration,
    /// How many renewals have been read since the holder was last heard or challenged.
    unheard_renewals: u32,
    /// When the first page of this process since `lease_seen_at` was confirmed, if one has been.
    probed_at: Option<Duration>,
    /// Whether the last change to the lease that was read was a step forward.
    has_lease_advanced: bool,
    next_read: Duration,
    /// The page that the log has not answered.
    sent: Option<SentPage>,
}

impl Candidate {
    pub(super) fn new(env: Env<'_>, candidacy: Candidacy, nonce: u64) -> Self {
        let delay =
            if candidacy == Candidacy::Deferred { 2 * env.settings.lease } else { Duration::ZERO };
        Self {
            nonce,
            is_passive: candidacy == Candidacy::Passive,
            twins: TwinDetector::new(nonce),
            not_before: env.now + delay,
            lease_seen_at: env.now,
            unheard_renewals: 0,
            probed_at: None,
            has_lease_advanced: false,
            next_read: env.now,
            sent: None,
        }
    }

    /// Takes in the answer to a read. `hears_coordinator` tells whether the link from the
    /// coordinator is alive.
    pub(super) fn log_read(
        &mut self,
        env: Env<'_>,
        log: &mut RoleLogClient,
        out: &mut Effects,
        answer: ReadAnswer,
        hears_coordinator: bool,
    ) {
        self.next_read = env.now + env.tick();
        if let Some((tail, role)) = log.finish_read(out, answer) {
            if role.lease_position() != log.role().lease_position() {
                self.restart_lease(env.now);
                self.unheard_renewals = self.unheard_renewals.saturating_add(1);
                self.has_lease_advanced = log.charter().is_some() && !log.has_gone_back_to(&role);
            }
            if role.holder() != log.role().holder() {
                self.unheard_renewals = 0;
            }
            log.set_role(role);
            log.set_tail(tail);
        } else if hears_coordinator {
            // The coordinator is alive, and most likely cannot reach the log to renew either.
            self.restart_lease(env.now);
        }
    }

    /// Notes that frames have come from the coordinator of `tenure`. It takes their echo for a
    /// renewal, and serves reads for a lease from then.
    pub(super) fn heard(&mut self, now: Duration, log: &RoleLogClient, tenure: Tenure) {
        if log.role().lease().is_some_and(|lease| lease.tenure <= tenure) {
            self.restart_lease(now);
            self.unheard_renewals = 0;
        }
    }

    fn restart_lease(&mut self, now: Duration) {
        self.lease_seen_at = now;
        self.probed_at = None;
    }

    /// Takes in the answer to an append. Returns the claim if the page was one, and is confirmed.
    pub(super) fn log_appended(
        &mut self,
        env: Env<'_>,
        log: &mut RoleLogClient,
        out: &mut Effects,
        answer: AppendAnswer,
    ) -> Option<WonClaim> {
        let tail = log.finish_append(out, answer);
        let sent = self.sent.take()?;
        self.next_read = env.now + env.tick();
        log.set_tail(tail?);
        log.set_role(sent.role);
        self.probed_at.get_or_insert(env.now);
        self.unheard_renewals = 0;
        let tenure = Tenure { epoch: log.role().position(), run: self.nonce };
        let is_claim = log.role().lease().is_some_and(|lease| lease.tenure == tenure);
        is_claim.then_some(WonClaim { tenure, sent_at: sent.at })
    }

    /// When this member may claim the lease, or `None` if it is not eligible.
    fn turn(&self, env: Env<'_>, disk: &DiskState, log: &RoleLogClient) -> Option<Duration> {
        let role = log.role();
        // An epoch is a position in the log. So a log that ends before the epoch which this disk
        // has promised to follow has been restored, and its in-sync set may be wrong.
        let is_log_current = role.position() >= disk.promised().epoch;
        let is_eligible = !self.is_passive
            && log.vouches_for(env.me(), disk)
            && log.has_seat(env.settings)
            && !self.twins.is_seat_disputed()
            && is_log_current;
        if !is_eligible {
            return None;
        }
        // Members take turns in the order of the roster, so that claims seldom collide.
        let stagger = env.tick() * role.rank(env.me())? as u32;
        let wait = match (role.lease(), &log.charter()?.successor) {
            (Some(lease), _) if self.is_own(env, disk, lease) => Duration::ZERO,
            (Some(lease), _) => Duration::from_millis(lease.millis).saturating_add(stagger),
            (None, Some(successor)) if successor == env.me() => Duration::ZERO,
            // The lease was released to another member, which gets time to claim it first.
            (None, Some(_)) => env.silence_timeout() + stagger,
            (None, None) => stagger,
        };
        Some(self.lease_seen_at.saturating_add(wait).max(self.not_before))
    }

    /// Whether the lease is this disk's from before a restart, and so is over, or is this process's
    /// own claim, whose answer was lost.
    fn is_own(&self, env: Env<'_>, disk: &DiskState, lease: &Lease) -> bool {
        (lease.tenure == disk.promised() && lease.holder == *env.me())
            || lease.tenure.run == self.nonce
    }

    /// When this member claims: in its turn, once the holder has had a quarter of the lease to
    /// answer a probe. It is `None` until there has been a probe.
    fn claim_at(&self, env: Env<'_>, disk: &DiskState, log: &RoleLogClient) -> Option<Duration> {
        let turn = self.turn(env, disk, log)?;
        match log.role().lease().filter(|lease| !self.is_own(env, disk, lease)) {
            Some(lease) => {
                Some(turn.max(self.probed_at? + Duration::from_millis(lease.millis / 4)))
            }
            None => Some(turn),
        }
    }

    /// The page that claims the lease. Its position is the new epoch.
    fn claim(&self, env: Env<'_>, log: &RoleLogClient) -> Option<Role> {
        let role = log.role();
        let mut charter = ClusterState { successor: None, ..log.charter()?.clone() };
        // The holder is most likely gone, and every write would wait for it. If it is alive, the
        // new coordinator adds it again.
        if let Some(holder) = role.holder()
            && holder != env.me()
            && charter.in_sync.len() > env.settings.min_in_sync
        {
            charter.in_sync.remove(holder);
        }
        assert!(charter.in_sync.contains_key(env.me()), "only an in-sync member claims the role");
        let lease = env.lease(Tenure { epoch: role.next_position(), run: self.nonce });
        Some(role.amended([RoleChange::Lease(Some(lease)), RoleChange::Charter(charter)]))
    }

    /// The page that moves a restored log past the epoch that this disk has promised, so that no
    /// epoch is given out twice.
    ///
    /// That lets members claim from a set which may be wrong. It is safe if every takeover must
    /// hear a majority, and there is nothing left to protect if the log is being claimed from
    /// already.
    fn leap(&self, env: Env<'_>, disk: &DiskState, log: &RoleLogClient) -> Option<Role> {
        let role = log.role();
        let promised = disk.promised().epoch;
        let voters = env.settings.min_in_sync.min(log.charter()?.in_sync.len());
        let hears_majority = voters >= 2 && 2 * voters > role.roster().len();
        let is_due = role.position() < promised && (hears_majority || self.has_lease_advanced);
        (is_due && !self.is_passive).then(|| role.clone().advanced_to(promised).amended([]))
    }

    /// A probe or a challenge, if one is due. `is_eligible` says whether this member could claim.
    fn probe_or_challenge(
        &self,
        env: Env<'_>,
        log: &RoleLogClient,
        is_eligible: bool,
    ) -> Option<Role> {
        let role = log.role();
        let lease = role.lease()?;
        let length = Duration::from_millis(lease.millis);
        let charter = log.charter()?;
        // The set cannot shrink, and the members other than the holder are enough to fill it.
        let least = env.settings.min_in_sync;
        let could_unblock = charter.in_sync.len() <= least && role.roster().len() > least;
        let is_cut_off = self.unheard_renewals >= CHALLENGE_AFTER && env.now >= self.not_before;
        if is_eligible && could_unblock && is_cut_off && charter.successor.is_none() {
            let charter = ClusterState { successor: Some(env.me().clone()), ..charter.clone() };
            return Some(role.amended([RoleChange::Charter(charter)]));
        }
        // Renewals of a lease in this member's own name show it a twin.
        let may_be_twin =
            lease.holder == *env.me() && !self.is_passive && !self.twins.is_seat_disputed();
        let is_in_doubt = self.probed_at.is_none() && env.now >= self.lease_seen_at + length / 2;
        ((is_eligible || may_be_twin) && is_in_doubt).then(|| role.amended([]))
    }

    /// Returns a twin (another running copy of this directory) that the newest page has revealed.
    pub(super) fn detect_twin(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
    ) -> Option<MemberTwin> {
        if self.is_passive { None } else { self.twins.observe(env, disk, log) }
    }

    /// The last twin that was seen.
    pub(super) fn twin(&self) -> Option<MemberTwin> {
        self.twins.twin()
    }

    /// Starts the next call to the log, if one is due: a registration, else a claim, else a leap,
    /// a probe or a challenge, else a read.
    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &mut RoleLogClient,
        out: &mut Effects,
        rng: &mut Rng,
    ) {
        if log.is_busy() {
            return;
        }
        let is_eligible = self.turn(env, disk, log).is_some();
        let is_our_turn = self.claim_at(env, disk, log).is_some_and(|at| at <= env.now);
        // The roster keeps the addresses of a twin that may be the coordinator, until its lease
        // ends.
        let may_register = !self.is_passive
            && (is_our_turn || !self.twins.may_twin_hold_lease(env, disk, log.role()));
        let mut page = if may_register { self.twins.registration(env, log, rng) } else { None };
        if page.is_none() && is_our_turn {
            page = self.claim(env, log);
        } else if page.is_none() {
            page = self
                .leap(env, disk, log)
                .or_else(|| self.probe_or_challenge(env, log, is_eligible));
        }
        if let Some(page) = page
            && log.knows_tail()
        {
            self.sent = Some(log.start_append(env.now, out, page));
        } else if env.now >= self.next_read {
            log.start_read(out);
        }
    }

    /// When the next read or claim is due, unless a call is under way.
    pub(super) fn due(
        &self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
    ) -> Option<Duration> {
        if log.is_busy() {
            return None;
        }
        match self.claim_at(env, disk, log) {
            Some(at) if log.knows_tail() => Some(self.next_read.min(at)),
            _ => Some(self.next_read),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::MemberSettings;
    use crate::cluster::core::base::testing::*;
    use crate::cluster::lease::RoleLogError;

    const ALL: [&str; 3] = ["a", "b", "c"];

    /// One standby that has promised epoch 2, in which `a` holds the lease.
    struct Watcher {
        settings: MemberSettings,
        disk: DiskState,
        log: RoleLogClient,
        candidate: Candidate,
    }

    impl Watcher {
        fn new(member: &str, candidacy: Candidacy) -> Self {
            let settings = settings(member);
            let candidate = Candidate::new(at(0, &settings), candidacy, 99);
            Self { settings, disk: disk(member, tenure(2)), log: unread_log(), candidate }
        }

        /// A standby that has read `role` at 1 s.
        fn after_reading(member: &str, role: &Role) -> Self {
            let mut watcher = Self::new(member, Candidacy::Normal);
            watcher.read(1000, read_answer(role), false);
            watcher
        }

        /// A standby that has read `role` at 1 s, and probed it at 6 s.
        fn after_probing(member: &str, role: &Role) -> Self {
            let mut watcher = Self::after_reading(member, role);
            let probe = watcher.work(6000).unwrap();
            watcher.appended(6100, Ok(Some(tail(&probe))));
            watcher
        }

        fn read(&mut self, now: u64, answer: ReadAnswer, hears_coordinator: bool) {
            let env = at(now, &self.settings);
            self.candidate.log_read(
                env,
                &mut self.log,
                &mut Effects::default(),
                answer,
                hears_coordinator,
            );
        }

        fn turn(&self) -> Option<Duration> {
            self.candidate.turn(at(0, &self.settings), &self.disk, &self.log)
        }

        /// Returns the page that the standby appends at this time.
        fn work(&mut self, now: u64) -> Option<Role> {
            let mut out = Effects::default();
            let env = at(now, &self.settings);
            self.candidate.work(env, &self.disk, &mut self.log, &mut out, &mut Rng::with_seed(1));
            take_appended(&mut out)
        }

        fn appended(&mut self, now: u64, answer: AppendAnswer) -> Option<WonClaim> {
            let env = at(now, &self.settings);
            self.candidate.log_appended(env, &mut self.log, &mut Effects::default(), answer)
        }
    }

    #[test]
    fn a_lease_runs_from_when_its_newest_renewal_was_first_seen() {
        let first = role(&ALL);
        let mut watcher = Watcher::after_reading("b", &first);
        watcher.read(5000, read_answer(&first), false);
        assert_eq!(watcher.turn(), Some(ms(11_000)));

        watcher.read(6000, read_answer(&first.amended([lease("a", 2)])), false);
        assert_eq!(watcher.turn(), Some(ms(16_000)));
    }

    #[test]
    fn a_lease_also_runs_from_when_its_holder_was_last_heard() {
        let mut watcher = Watcher::after_reading("b", &role(&ALL));
        watcher.candidate.heard(ms(2000), &watcher.log, tenure(1));
        assert_eq!(watcher.turn(), Some(ms(11_000)));
        watcher.candidate.heard(ms(3000), &watcher.log, tenure(2));
        assert_eq!(watcher.turn(), Some(ms(13_000)));
    }

    #[test]
    fn a_holder_that_renews_unheard_is_challenged_but_not_by_a_standby_that_was_frozen() {
        let mut role = role(&["a", "b"]);
        let mut watcher = Watcher::after_reading("b", &role);
        for renewal in 1..=CHALLENGE_AFTER {
            role = role.amended([lease("a", 2)]);
            watcher.read(60_000, read_answer(&role), false);
            let successor = watcher.work(60_000).and_then(|page| page.charter()?.successor.clone());
            assert_eq!(successor, (renewal == CHALLENGE_AFTER).then(|| name("b")));
        }
    }

    #[test]
    fn each_rank_waits_one_more_tick() {
        assert_eq!(Watcher::after_reading("c", &role(&ALL)).turn(), Some(ms(11_250)));
    }

    #[test]
    fn a_claim_is_sent_at_expiry_and_drops_the_old_holder() {
        let role = role(&ALL);
        let mut watcher = Watcher::after_reading("b", &role);
        let role = watcher.work(6000).unwrap();
        assert_eq!(role.lease_position(), 2, "a probe leaves the lease as it is");
        assert!(watcher.appended(6100, Ok(Some(tail(&role)))).is_none());
        assert_eq!(watcher.work(10_999), None);
        watcher.read(10_999, read_answer(&role), false);

        let page = watcher.work(11_000).unwrap();
        assert_eq!(page.holder(), Some(&name("b")));
        assert_eq!(page.charter(), Some(&charter(&["b", "c"])));
        let claim = watcher.appended(11_400, Ok(Some(tail(&page)))).unwrap();
        assert_eq!(claim.tenure, Tenure { epoch: 4, run: 99 });
        assert_eq!(claim.sent_at, ms(11_000));
    }

    #[test]
    fn a_claim_keeps_the_old_holder_if_the_set_would_be_too_small() {
        let page = Watcher::after_probing("b", &role(&["a", "b"])).work(11_000).unwrap();
        assert_eq!(page.charter(), Some(&charter(&["a", "b"])));
    }

    #[test]
    fn a_claim_that_lost_the_race_wins_nothing_and_is_not_repeated_before_a_read() {
        let mut watcher = Watcher::after_probing("b", &role(&ALL));
        watcher.work(11_000).unwrap();
        assert!(watcher.appended(11_100, Ok(None)).is_none());
        assert_eq!(watcher.work(12_000), None);
    }

    #[test]
    fn a_disk_outside_the_set_never_claims() {
        assert_eq!(Watcher::after_reading("c", &role(&["a", "b"])).turn(), None);

        let mut replaced = Watcher::after_reading("b", &role(&ALL));
        replaced.disk = disk("other", tenure(2));
        assert_eq!(replaced.turn(), None);
    }

    #[test]
    fn nobody_claims_from_a_log_that_stands_before_its_promise() {
        let mut watcher = Watcher::after_reading("b", &role(&ALL));
        watcher.disk = disk("b", tenure(3));
        assert_eq!(watcher.turn(), None);
    }

    #[test]
    fn a_released_lease_goes_to_the_successor_at_once_and_to_others_later() {
        let handed = ClusterState { successor: Some(name("c")), ..charter(&ALL) };
        let released = role(&ALL).amended([RoleChange::Lease(None), RoleChange::Charter(handed)]);
        assert_eq!(Watcher::after_reading("c", &released).turn(), Some(ms(1000)));
        assert_eq!(Watcher::after_reading("b", &released).turn(), Some(ms(4250)));
    }

    #[test]
    fn a_restarted_holder_claims_at_once_unless_it_is_deferred_or_passive() {
        for (candidacy, turn) in [
            (Candidacy::Normal, Some(ms(1000))),
            (Candidacy::Deferred, Some(ms(20_000))),
            (Candidacy::Passive, None),
        ] {
            let mut watcher = Watcher::new("a", candidacy);
            watcher.read(1000, read_answer(&role(&ALL)), false);
            assert_eq!(watcher.turn(), turn, "{candidacy:?}");
        }
    }

    #[test]
    fn the_lease_does_not_run_while_the_log_is_down_and_the_coordinator_is_heard() {
        let mut watcher = Watcher::after_reading("b", &role(&ALL));
        watcher.read(8000, Err(RoleLogError("down".into())), true);
        assert_eq!(watcher.turn(), Some(ms(18_000)));
        watcher.read(9000, Err(RoleLogError("down".into())), false);
        assert_eq!(watcher.turn(), Some(ms(18_000)));
    }
}
