//! The receiving side of a cluster's replication: a standby's connections, and the applying of its
//! *journal* (its log of replicated entries) to its *store* (the server's database). It does no I/O
//! itself, and only queues frames and disk jobs.
//!
//! The cluster's leader, the coordinator, dials in. The standby follows one at a time, and refuses
//! any whose *tenure* (like Raft's term) is older than the one that it follows or has promised. The
//! [`CoordinatorLink`] writes entries to the journal. They are applied here only once the
//! coordinator has said that they are *cleared*, which is Raft's "committed": synced by every
//! in-sync member. So the store never has to be rolled back.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tidepost_queues::Needed;
use tidepost_wire::{DiskId, MemberFrame, MemberName, Tenure};

use super::link::CoordinatorLink;
use crate::api::ClusterEvent;
use crate::cluster::core::base::{
    Action, DiskState, Effects, Env, JobResult, READ_BYTES, StoreJob,
};
use crate::server::core::ConnectionId;

/// How long cleared entries may wait, so that many are applied in one job.
const APPLY_AFTER: Duration = Duration::from_millis(100);
/// This many cleared entries are applied without that wait.
const APPLY_ENTRIES: u64 = 1024;

/// The progress of replacing this member's disk id, the random number by which its disk is listed
/// as in sync, because a running copy of this directory has the same id.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum IdRenewal {
    #[default]
    NotNeeded,
    /// The renewal waits for the disk jobs that are under way.
    Waiting,
    Running,
}

/// A standby's connections, and its timer for applying.
#[derive(Default)]
pub(super) struct EntryReceiver {
    /// The connections that have not sent `Lead` yet, and when each is closed for that.
    unidentified: BTreeMap<ConnectionId, Duration>,
    link: Option<CoordinatorLink>,
    /// No member needs the entries through this number, by the coordinator's last heartbeat.
    spare: u64,
    /// When the cleared entries that wait are applied at the latest.
    apply_at: Option<Duration>,
    renewal: IdRenewal,
}

impl EntryReceiver {
    /// The coordinator and its tenure, if it has been heard within the silence timeout.
    pub(super) fn live_coordinator(&self, env: Env<'_>) -> Option<(&MemberName, Tenure)> {
        let link =
            self.link.as_ref().filter(|link| link.silent_for(env.now) < env.silence_timeout())?;
        Some((link.coordinator(), link.tenure()))
    }

    /// The connection from the coordinator, if there is one.
    pub(super) fn connection(&self) -> Option<ConnectionId> {
        self.link.as_ref().map(CoordinatorLink::connection)
    }

    /// Whether the connected coordinator has shown that this journal agrees with its own.
    pub(super) fn is_aligned(&self) -> bool {
        self.link.as_ref().is_some_and(CoordinatorLink::is_aligned)
    }

    /// The tenure that is followed on this connection, if it is the link.
    pub(super) fn tenure_on(&mut self, connection: ConnectionId) -> Option<Tenure> {
        self.link_on(connection).map(|link| link.tenure())
    }

    pub(super) fn connected(&mut self, env: Env<'_>, connection: ConnectionId) {
        self.unidentified.insert(connection, env.now + env.silence_timeout());
    }

    pub(super) fn disconnected(&mut self, connection: ConnectionId) {
        self.unidentified.remove(&connection);
        if self.link_on(connection).is_some() {
            self.link = None;
        }
    }

    fn link_on(&mut self, connection: ConnectionId) -> Option<&mut CoordinatorLink> {
        self.link.as_mut().filter(|link| link.connection() == connection)
    }

    pub(super) fn close_all(&mut self, out: &mut Effects) {
        if let Some(link) = self.link.take() {
            out.close(link.connection());
        }
        for connection in std::mem::take(&mut self.unidentified).into_keys() {
            out.close(connection);
        }
    }

    /// Begins to replace the disk id. The link is closed, because its acks count for the old id.
    pub(super) fn renew_disk_id(&mut self, out: &mut Effects) {
        self.close_all(out);
        if self.renewal == IdRenewal::NotNeeded {
            self.renewal = IdRenewal::Waiting;
        }
    }

    pub(super) fn received(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        out: &mut Effects,
        connection: ConnectionId,
        frames: Vec<MemberFrame>,
    ) {
        if let Some(link) = self.link_on(connection) {
            link.mark_heard(env.now);
        }
        for frame in frames {
            match (frame, self.link_on(connection)) {
                (MemberFrame::Heartbeat { clock_us, committed, discardable }, Some(link)) => {
                    // A coordinator reports as cleared only entries that this standby has synced.
                    // The bound only guards against a faulty coordinator.
                    disk.clear_through(committed.min(disk.head().number));
                    link.take_heartbeat(clock_us, committed);
                    self.spare = discardable;
                }
                (MemberFrame::NextKey(pem), Some(_)) => out.push(Action::SaveKey(connection, pem)),
                (frame, Some(link)) => link.enqueue(frame),
                (MemberFrame::Lead { from, tenure, to, seat }, None) => {
                    // The connection has already been closed or refused.
                    if self.unidentified.remove(&connection).is_none() {
                        continue;
                    }
                    if let Some(refusal) = self.refusal(env, disk, tenure, &to, seat) {
                        out.send(connection, refusal);
                        out.close(connection);
                    } else {
                        self.follow(out, CoordinatorLink::new(env.now, connection, from, tenure));
                    }
                }
                (_, None) => {}
            }
        }
    }

    /// The frame that refuses a coordinator of `tenure` which has dialled the member `to` with this
    /// `seat` (the random number of a data directory), or `None` if it is to be followed.
    fn refusal(
        &self,
        env: Env<'_>,
        disk: &DiskState,
        tenure: Tenure,
        to: &MemberName,
        seat: u64,
    ) -> Option<MemberFrame> {
        if to != env.me() || seat != env.settings.entry.seat {
            let why = format!("another directory listens there, which joined as {}", env.me());
            return Some(MemberFrame::Refused(why));
        }
        // The link's tenure counts too, because its promise may not be synced yet.
        let newest =
            self.link.as_ref().map_or(disk.promised(), |link| link.tenure().max(disk.promised()));
        // A role log that has been restored may give an epoch out a second time.
        (tenure.epoch <= newest.epoch && tenure != newest).then_some(MemberFrame::Outranked(newest))
    }

    /// Replaces the link, and tells the old coordinator if it has been superseded.
    fn follow(&mut self, out: &mut Effects, link: CoordinatorLink) {
        let tenure = link.tenure();
        let Some(old) = self.link.replace(link) else { return };
        assert!(old.tenure() <= tenure, "a standby never goes back to an older tenure");
        if old.tenure() < tenure {
            out.send(old.connection(), MemberFrame::Outranked(tenure));
        }
        out.close(old.connection());
    }

    pub(super) fn job_done(&mut self, now: Duration, out: &mut Effects, result: &JobResult) {
        if let JobResult::Reset(storage) = result {
            if self.renewal == IdRenewal::Running {
                self.renewal = IdRenewal::NotNeeded;
            } else if storage.applied.is_some() {
                out.report(ClusterEvent::Rebuilt);
            }
        }
        if let Some(link) = &mut self.link {
            link.job_done(now, result);
        }
    }

    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        out: &mut Effects,
        rng: &mut Rng,
    ) {
        // This comes first, so that a new link, which also waits for an idle disk, reports the new
        // id.
        self.start_renewal(disk, out, rng);
        for (connection, _) in self.unidentified.extract_if(.., |_, deadline| *deadline <= env.now)
        {
            out.close(connection);
        }
        if let Some(link) = &mut self.link {
            let is_dead = link.silent_for(env.now) >= env.settings.lease.max(env.silence_timeout());
            if is_dead || link.work(env, disk, out, rng).is_err() {
                out.close(link.connection());
                self.link = None;
            }
        }
        // Applying and trimming must not starve a step that waits for an idle disk.
        let needs_idle_disk = self.renewal != IdRenewal::NotNeeded
            || self.link.as_ref().is_some_and(CoordinatorLink::needs_idle_disk);
        if !needs_idle_disk {
            self.apply(env.now, disk, out);
            disk.trim(env, out, Needed { by_any: self.spare, by_connected: u64::MAX });
        }
    }

    fn start_renewal(&mut self, disk: &mut DiskState, out: &mut Effects, rng: &mut Rng) {
        if self.renewal != IdRenewal::Waiting || !disk.is_idle() {
            return;
        }
        if disk.applied().is_some() {
            disk.start_store_job(out, StoreJob::RenewId { disk: DiskId(rng.u64(..)) });
            self.renewal = IdRenewal::Running;
        } else {
            // A store that is not whole gets a new id with its snapshot.
            self.renewal = IdRenewal::NotNeeded;
        }
    }

    /// Applies the cleared entries, once enough have gathered or they have waited long enough.
    fn apply(&mut self, now: Duration, disk: &mut DiskState, out: &mut Effects) {
        let waiting = disk.cleared().saturating_sub(disk.applied_number());
        if waiting == 0 || disk.applied().is_none() {
            self.apply_at = None;
            return;
        }
        let apply_at = *self.apply_at.get_or_insert(now + APPLY_AFTER);
        let is_due =
            apply_at <= now || waiting >= APPLY_ENTRIES || disk.unapplied_bytes() >= READ_BYTES;
        if is_due && !disk.is_store_busy() {
            self.apply_at = None;
            disk.apply_cleared(out);
        }
    }

    /// The next time at which a connection expires, an ack is due or entries are applied.
    pub(super) fn due(&self, now: Duration) -> Option<Duration> {
        let ack = self.link.as_ref().map(CoordinatorLink::next_ack);
        let apply = self.apply_at.filter(|at| *at > now);
        self.unidentified.values().copied().chain(ack).chain(apply).min()
    }
}
