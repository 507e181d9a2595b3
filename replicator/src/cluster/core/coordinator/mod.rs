//! The coordinator: the leader of a cluster, which holds the lease and runs the server.
//!
//! It numbers each of the server's transactions as an *entry*, sends it to the standbys, and
//! *clears* it (Raft's "commits") once every in-sync member has synced it. Only then may the server
//! store and acknowledge it. Its time in office is a *tenure*. It first syncs a promise to follow
//! no older tenure, and clears an entry of its own. So its server never shows anything that the
//! next coordinator might lack. It does no I/O, and only queues actions.
//!
//! - `entry_log`, `server`: the newest entries in memory, and the server's transaction in flight.
//! - `links`, `link`, `alignment`: the connection to each standby, and where its journal resumes.
//! - `transfer`: the full copy for a standby whose journal cannot resume.
//! - `in_sync`: which standbys a write waits for.
//! - `lease`, `resignation`, `roster`: keeping the lease, giving it up, and changing the members.
//! - `rekey`: replacing the cluster's key after a member has been removed.
//!
//! This file routes inputs to those parts, and fixes the order in which they work. It also composes
//! each *page*, an append to the external *role log* that restates lease, roster and in-sync set.

mod alignment;
mod entry_log;
mod in_sync;
mod lease;
mod link;
mod links;
mod rekey;
mod resignation;
mod roster;
mod server;
mod transfer;

use std::time::Duration;

use tidepost_queues::{Loss, Transaction};
use tidepost_wire::{ClusterState, LogId, MemberName, RoleChange, Tenure};

use self::entry_log::EntryLog;
use self::in_sync::InSyncTracker;
use self::lease::{LeaseKeeper, ReadFinding};
use self::link::{StandbyLink, Yield};
use self::links::StandbyLinks;
use self::rekey::KeyChange;
use self::resignation::Resignation;
use self::roster::RosterChange;
use self::server::LocalServer;
use crate::api::{ClusterEvent, ClusterStatus, MemberState};
use crate::cluster::core::base::{
    Action, AppendAnswer, DiskState, Effects, EndReason, Env, Input, JobResult, JournalJob,
    ReadAnswer, Request, RoleLogClient, WonClaim,
};
use crate::server::core::{ConnectionId, Ticket};

/// A coordinator whose own disk takes this long over one write lets another member have the role.
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

/// A coordinator whose lease has run out pauses for this long before it steps down. Load may only
/// have delayed its renewals, and it goes on if one is confirmed before anyone claims the role.
const LAPSE_GRACE: Duration = Duration::from_secs(5);

/// The most landmarks in a page. Each takeover adds two.
const LANDMARKS: usize = 32;

/// The state that only the coordinator has. It lasts for one tenure.
pub(super) struct Coordinator {
    tenure: Tenure,
    lease: LeaseKeeper,
    /// The entries of this tenure. It is `None` until the coordinator's own promise is synced.
    entries: Option<EntryLog>,
    /// The links to the other members. There are none until `entries` is set.
    links: StandbyLinks,
    in_sync: InSyncTracker,
    server: LocalServer,
    roster_change: Option<RosterChange>,
    key_change: KeyChange,
    resignation: Option<Resignation>,
}

impl Coordinator {
    pub(super) fn new(
        env: Env<'_>,
        log: &RoleLogClient,
        out: &mut Effects,
        claim: WonClaim,
    ) -> Self {
        out.report(ClusterEvent::Claimed { epoch: claim.tenure.epoch });
        Self {
            tenure: claim.tenure,
            lease: LeaseKeeper::new(env.now, &claim),
            entries: None,
            links: StandbyLinks::default(),
            in_sync: InSyncTracker::new(log.role()),
            server: LocalServer::default(),
            roster_change: None,
            key_change: KeyChange::default(),
            resignation: None,
        }
    }

    /// The time at which this member can no longer be sure that it is the coordinator. This time
    /// keeps reads from being stale. The safety of writes depends on no clock.
    fn expires_at(&self, env: Env<'_>) -> Duration {
        self.lease.expires_at(env, self.in_sync.followed_at(env, &self.links))
    }

    /// The time until which the server may answer reads, if it is open and that time has not come.
    pub(super) fn serves_until(&self, env: Env<'_>) -> Option<Duration> {
        let is_abandoned = self.resignation.as_ref().is_some_and(Resignation::abandons_server);
        let may_serve = self.server.is_open() && !is_abandoned;
        Some(self.expires_at(env)).filter(|until| may_serve && env.now < *until)
    }

    /// Checks that a machine could join under `name` now.
    pub(super) fn may_admit(
        &self,
        env: Env<'_>,
        log: &RoleLogClient,
        name: &MemberName,
    ) -> Result<(), String> {
        roster::may_admit(env, log.role(), &self.links, name)
    }

    /// The open connections to the standbys.
    pub(super) fn connections(&self) -> Vec<ConnectionId> {
        self.links.iter().filter_map(|(_, link)| link.connection()).collect()
    }

    /// The open connections to the standbys whose journals agree with this one.
    pub(super) fn aligned_connections(&self) -> Vec<ConnectionId> {
        let aligned = self.links.iter().filter(|(_, link)| link.is_taking_entries());
        aligned.filter_map(|(_, link)| link.connection()).collect()
    }

    /// The latest time since which a snapshot waits for a check of the store.
    pub(super) fn awaits_check_since(&self) -> Option<Duration> {
        self.links.iter().filter_map(|(_, link)| link.awaits_check_since()).max()
    }

    /// Begins the snapshots that have waited for a check of the store which began at this time.
    pub(super) fn store_checked(&mut self, out: &mut Effects, checked_from: Duration) {
        self.links.store_checked(out, checked_from);
    }

    pub(super) fn handle(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        log: &mut RoleLogClient,
        out: &mut Effects,
        input: Input,
    ) {
        match input {
            Input::Connected { connection, dialled } => {
                match dialled.and_then(|name| self.links.dialling(&name)) {
                    Some(link) => link.connected(env, out, connection, self.tenure),
                    // A member that dials in also takes itself for the coordinator. The role log
                    // and the standbys will show which of the two has lost.
                    None => out.close(connection),
                }
            }
            Input::DialFailed { member, cause } => {
                if let Some(link) = self.links.dialling(&member) {
                    link.disconnect(env, out, cause);
                }
            }
            Input::Received(connection, mut frames) => {
                let is_sender = |link: &StandbyLink| link.connection() == Some(connection);
                if let Some((name, link)) = self.links.iter().find(|(_, link)| is_sender(link)) {
                    self.key_change.take_frames(name, link, &mut frames);
                }
                if let (Some(link), Some(entries)) = (self.links.on(connection), &self.entries) {
                    link.received(env, disk, log, entries, out, frames);
                }
            }
            Input::Disconnected { connection, cause } => {
                if let Some(link) = self.links.on(connection) {
                    link.disconnect(env, out, cause);
                }
            }
            Input::JobDone(JobResult::Read(connection, entries)) => {
                if let Some(link) = self.links.on(connection) {
                    link.entries_read(env.now, out, entries);
                }
            }
            Input::JobDone(JobResult::Unreadable(connection, _)) => {
                if let Some(link) = self.links.on(connection) {
                    link.disconnect(env, out, "the entries that it needs are damaged here".into());
                }
            }
            Input::JobDone(JobResult::SnapshotChunk(snapshot, read)) => {
                if let Some(link) = self.links.sending(snapshot) {
                    link.snapshot_read(env, out, read);
                }
            }
            // `Member::handle` has already recorded the other results in `disk`.
            Input::JobDone(_) | Input::KeySaved(..) => {}
            Input::KeyMade(key) => self.key_change.key_made(env.now, key),
            Input::LogRead(answer) => self.log_read(env, log, out, answer),
            Input::LogAppended(answer) => self.log_appended(env, log, out, answer),
            Input::Propose(body) => {
                if let Some(entries) = &mut self.entries {
                    self.server.propose(entries, body);
                }
            }
            Input::Stored(number) => {
                if let Some(entries) = &self.entries {
                    disk.set_applied(entries.log_id(number));
                    self.server.stored();
                }
            }
            Input::ServerEnded => {
                self.server.ended();
                // This does nothing if the server was asked to stop, since a resignation is then
                // under way.
                self.resign(env, log, out, EndReason::ServerFailed);
            }
            Input::Request(ticket, request) => {
                if let Err(why) = self.accept_request(env, log, out, ticket, request) {
                    out.push(Action::Reply(ticket, Err(why)));
                }
            }
            Input::Stop => self.resign(env, log, out, EndReason::Resigned),
        }
    }

    fn log_read(
        &mut self,
        env: Env<'_>,
        log: &mut RoleLogClient,
        out: &mut Effects,
        answer: ReadAnswer,
    ) {
        match self.lease.log_read(env, log, out, answer) {
            Some(ReadFinding::OlderPage(role)) => self.in_sync.page_may_be_in_log(&role),
            Some(ReadFinding::Released) => self.lease_released(out),
            None => {}
        }
    }

    fn log_appended(
        &mut self,
        env: Env<'_>,
        log: &mut RoleLogClient,
        out: &mut Effects,
        answer: AppendAnswer,
    ) {
        let is_confirmed = self.lease.log_appended(env, log, out, answer);
        if !is_confirmed {
            return;
        }
        // A standby's journal shows every entry but the last to be cleared. So with one more entry
        // before the next write, any standby that has the write can prove that the dropped member
        // is behind, even if the role log is restored and says otherwise.
        if self.in_sync.page_confirmed(log.role()) && self.server.is_open() {
            out.push(Action::CommitNow);
        }
        if let Some(change) = self.roster_change.take_if(|change| change.is_sent()) {
            change.succeed(out);
        }
        if log.role().lease().is_none() {
            self.lease_released(out);
        }
    }

    /// Ends the member, because the role log has no lease any more.
    fn lease_released(&mut self, out: &mut Effects) {
        match self.resignation.take() {
            Some(resignation) => resignation.succeed(out),
            None => {
                out.end(EndReason::Deposed("its lease was taken away by a forced recovery".into()))
            }
        }
    }

    /// Begins what an operator asks for. The reply follows once the role log has confirmed it.
    fn accept_request(
        &mut self,
        env: Env<'_>,
        log: &RoleLogClient,
        out: &mut Effects,
        ticket: Ticket,
        request: Request,
    ) -> Result<(), String> {
        if self.roster_change.is_some() || self.resignation.is_some() {
            return Err(
                "the cluster is in the midst of another change; try again in a moment".into()
            );
        }
        match request {
            Request::Admit(name, entry) => {
                self.may_admit(env, log, &name)?;
                self.roster_change = Some(RosterChange::new(env.now, ticket, name, Some(entry)));
            }
            Request::Remove(name) => {
                roster::may_remove(env, log, &name)?;
                self.roster_change = Some(RosterChange::new(env.now, ticket, name, None));
            }
            Request::HandOver(wanted) => {
                let successor = resignation::choose_successor(env.now, log, &self.links, wanted)?;
                self.begin_resignation(out, Resignation::requested(env.now, ticket, successor));
            }
        }
        Ok(())
    }

    /// Gives the role up because this member is stopping, or its server has failed.
    fn resign(&mut self, env: Env<'_>, log: &RoleLogClient, out: &mut Effects, reason: EndReason) {
        if self.resignation.is_none() {
            let successor = resignation::choose_successor(env.now, log, &self.links, None).ok();
            self.begin_resignation(out, Resignation::departing(env.now, successor, reason));
        }
    }

    fn begin_resignation(&mut self, out: &mut Effects, resignation: Resignation) {
        assert!(self.resignation.is_none(), "a coordinator resigns once");
        self.resignation = Some(resignation);
        self.server.stop(out);
    }

    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        log: &mut RoleLogClient,
        out: &mut Effects,
    ) {
        if env.now >= self.expires_at(env) + LAPSE_GRACE {
            out.end(EndReason::Deposed(
                "its lease ran out, and not every in-sync member has answered".into(),
            ));
            return;
        }
        let writes_began = [disk.journal_busy_since(), self.server.storing_since()];
        if writes_began.into_iter().flatten().any(|since| env.now >= since + DISK_TIMEOUT) {
            out.end(EndReason::ServerFailed);
            return;
        }
        self.lease.note_echoes(self.in_sync.followed_at(env, &self.links));
        self.expire_requests(env.now, out);
        if self.resignation.is_none()
            && let Some((successor, Yield { disk, reason })) = self.links.better_claimant()
        {
            let resignation =
                Resignation::overtaken(env.now, successor.clone(), *disk, reason.clone());
            self.begin_resignation(out, resignation);
        }
        if self.resignation.is_none()
            && let Some(challenger) = self.blocking_challenger(env, log)
        {
            let reason = EndReason::CutOff(challenger.clone());
            self.begin_resignation(out, Resignation::outclassed(env.now, challenger, reason));
        }
        if self.entries.is_none() && disk.is_idle() {
            self.take_over(env, disk, log, out);
        }
        self.finish_election(env, log);
        self.replicate(env, disk, log, out);
        self.write_role_log(env, disk, log, out);
        self.lease.poll(env.now, log, out);
    }

    /// The standby that has asked for the role through the role log, if every write waits for it
    /// and too few others answer to take its place. It runs and cannot be reached from here, but it
    /// may be able to reach the other members.
    fn blocking_challenger(&self, env: Env<'_>, log: &RoleLogClient) -> Option<MemberName> {
        let challenger = log.charter()?.successor.as_ref()?;
        let is_blocking = self.in_sync.failed_members(env, &self.links).contains(challenger);
        let answering = self.links.iter().filter(|(_, link)| link.answers(env)).count();
        (is_blocking && answering + 1 < env.settings.min_in_sync).then(|| challenger.clone())
    }

    fn expire_requests(&mut self, now: Duration, out: &mut Effects) {
        if let Some(change) = self.roster_change.take_if(|change| change.has_timed_out(now)) {
            change.time_out(out);
        }
        if let Some(resignation) =
            self.resignation.take_if(|resignation| resignation.has_timed_out(now))
        {
            resignation.time_out(out);
        }
    }

    /// Syncs the promise to this tenure, and at the next call lets the links begin. The jobs that
    /// the member began as a standby must have finished.
    fn take_over(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        log: &RoleLogClient,
        out: &mut Effects,
    ) {
        if !log.vouches_for(env.me(), disk) || disk.promised() > self.tenure {
            out.end(EndReason::Deposed(
                "another coordinator reached it while its claim was on the way".into(),
            ));
        } else if disk.promised() < self.tenure {
            disk.start_journal_job(env.now, out, JournalJob::Promise(self.tenure));
        } else {
            self.entries = Some(EntryLog::new(self.tenure, disk.head()));
        }
    }

    /// Numbers the tenure's first entry, once as many members have been compared as a write needs.
    /// If those are a majority, one of them has every cleared entry, whatever the role log says.
    fn finish_election(&mut self, env: Env<'_>, log: &RoleLogClient) {
        let Some(entries) = self.entries.as_mut().filter(|entries| !entries.has_begun()) else {
            return;
        };
        let Some(charter) = log.charter() else { return };
        let needed = env.settings.min_in_sync.min(charter.in_sync.len());
        if self.resignation.is_none() && self.links.votes() + 1 >= needed {
            // The entry is empty, unless it must tell the server that a forced recovery lost data.
            let rows =
                if charter.has_untold_loss { Loss::Forced.as_rows() } else { Default::default() };
            entries.push(Transaction::of_rows(rows).to_entry());
        }
    }

    /// Clears the entries that every disk which writes wait for has synced, and passes new entries
    /// to the journal and the links.
    fn replicate(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        log: &RoleLogClient,
        out: &mut Effects,
    ) {
        // A process that was frozen must not act on the acks that it finds waiting. Nor may one
        // that gives way clear anything that its successor lacks.
        let may_clear = env.now < self.expires_at(env) && self.links.better_claimant().is_none();
        let Some(entries) = &mut self.entries else { return };
        self.links.match_roster(env, log.role(), out);
        self.key_change.work(env.now, log, &self.links, out);
        self.in_sync.choose_joiners(env.now, log, &self.links, entries);
        // As in Raft, an earlier tenure's entries are cleared only together with one of this
        // tenure.
        let synced_everywhere =
            self.in_sync.synced_everywhere(env.me(), &self.links, disk.head().number);
        if may_clear && synced_everywhere >= entries.first() {
            disk.clear_through(synced_everywhere);
        }
        self.server.work(env.now, entries, disk, out);

        let needed = self.links.needed(disk.applied_number());
        entries.write_to_journal(env.now, disk, out);
        self.links.work(env, disk, entries, out, needed.by_any);
        disk.trim(env, out, needed);
    }

    /// Sends the next page, if the lease needs renewing or anything else in the role should change.
    fn write_role_log(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &mut RoleLogClient,
        out: &mut Effects,
    ) {
        let followed_at = self.in_sync.followed_at(env, &self.links);
        if !self.lease.may_append(log, followed_at) {
            return;
        }
        let Some(old) = log.charter() else { return };
        let established = self.entries.as_ref().filter(|entries| disk.cleared() >= entries.first());
        let mut charter = ClusterState {
            in_sync: self.in_sync.next_set(env, &self.links, &old.in_sync, disk.cleared()),
            successor: None,
            // A log that has been restored may name an earlier one.
            key: log.keys().active().clone(),
            has_untold_loss: old.has_untold_loss && established.is_none(),
            ..old.clone()
        };
        if let Some(entries) = established {
            add_landmarks(&mut charter.landmarks, entries);
        }
        // A member that joins by this page would be given the old key.
        match &self.roster_change {
            Some(change) => change.amend_charter(&mut charter),
            None => self.key_change.amend_charter(&self.links, &mut charter),
        }
        // The lease is released only once the server is silent, so that two never serve at once.
        let mut lease = Some(env.lease(self.tenure));
        if let Some(resignation) = &self.resignation
            && (self.server.has_ended() || resignation.abandons_server())
        {
            resignation.amend_charter(env, &mut charter);
            lease = None;
        }
        let has_change =
            charter != *old || lease.as_ref() != log.role().lease() || self.roster_change.is_some();
        // An unconfirmed page may have named other disks. Writes wait for those until a later page
        // is confirmed, so one is then sent even if it changes nothing.
        if !has_change
            && !self.lease.is_renewal_due(env, followed_at)
            && self.in_sync.is_settled(log.role())
        {
            return;
        }
        let mut changes = vec![RoleChange::Lease(lease), RoleChange::Charter(charter)];
        if let Some(change) = &mut self.roster_change {
            changes.push(change.mark_sent());
        }
        let page = log.role().amended(changes);
        self.in_sync.page_may_be_in_log(&page);
        self.lease.append(env.now, log, out, page);
    }

    /// The next time at which a timer gives the coordinator work.
    pub(super) fn due(&self, env: Env<'_>, log: &RoleLogClient) -> Duration {
        let followed_at = self.in_sync.followed_at(env, &self.links);
        let timers = [self.links.due(env.now), self.lease.due(env, log, followed_at)];
        timers.into_iter().flatten().fold(self.expires_at(env) + LAPSE_GRACE, Duration::min)
    }

    /// Adds what only the coordinator knows to a status that was made from the role log.
    pub(super) fn describe(&self, env: Env<'_>, log: &RoleLogClient, status: &mut ClusterStatus) {
        status.state =
            if self.server.is_open() { MemberState::Coordinator } else { MemberState::TakingOver };
        status.coordinator = Some(env.me().clone());
        status.epoch = self.tenure.epoch;
        let Some(entries) = &self.entries else { return };
        let needs_new_key = log.charter().is_some_and(|charter| charter.needs_new_key);
        status.new_key_waits_for = needs_new_key.then(|| self.key_change.lacking(&self.links));
        status.waits_for = self.in_sync.failed_members(env, &self.links);
        for member in &mut status.members {
            if let Some(link) = self.links.get(&member.name) {
                link.describe(env.now, entries.head(), member);
            } else if member.name == *env.me() {
                member.lag = Some(0);
            }
        }
    }
}

/// Records the entries on either side of this takeover, unless that has been done.
fn add_landmarks(landmarks: &mut Vec<LogId>, entries: &EntryLog) {
    let first = LogId { tenure: entries.tenure(), number: entries.first() };
    if landmarks.last() != Some(&first) {
        // A history that has been given up leaves no landmarks.
        landmarks
            .retain(|each| each.number < first.number && !each.contradicts(entries.inherited()));
        landmarks.extend([entries.inherited(), first]);
        landmarks.drain(..landmarks.len().saturating_sub(LANDMARKS));
    }
}
