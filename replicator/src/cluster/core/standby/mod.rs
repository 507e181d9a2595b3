//! A standby: a member of a cluster that is not its leader, the coordinator. It keeps a copy of the
//! server's data, and takes over if the coordinator fails.
//!
//! - `receiver` accepts the coordinator's connection, and applies replicated entries to the
//!   database.
//! - `link` syncs that connection's entries to the on-disk journal, or installs a snapshot, and
//!   acks.
//! - `candidate` watches the lease in the *role log*, an external log, and claims it once it is
//!   free.
//! - `twins` detects a second running copy of this member's data directory.
//!
//! This file passes each input to the [`EntryReceiver`] or the [`Candidate`]. Nothing here does
//! I/O: it only queues actions. A standby acks only what it has synced, and claims the lease only
//! if the role log lists its disk as having every acknowledged write.

mod candidate;
mod link;
mod receiver;
mod twins;

use std::time::Duration;

use fastrand::Rng;

pub use self::candidate::Candidacy;
use self::candidate::Candidate;
use self::receiver::EntryReceiver;
use crate::api::{ClusterEvent, ClusterStatus};
use crate::cluster::core::base::{
    Action, DiskState, Effects, EndReason, Env, Input, RoleLogClient, WonClaim,
};
use crate::server::core::ConnectionId;

/// The state that only a standby has.
pub(super) struct Standby {
    receiver: EntryReceiver,
    candidate: Candidate,
    /// The source of new disk ids. The driver seeds it, so that a simulation can be replayed.
    rng: Rng,
}

impl Standby {
    pub(super) fn new(env: Env<'_>, candidacy: Candidacy, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let candidate = Candidate::new(env, candidacy, rng.u64(..));
        Self { receiver: EntryReceiver::default(), candidate, rng }
    }

    /// Takes in one event. If that confirms a claim, the standby closes its connections and returns
    /// the claim, and the member must become the coordinator.
    pub(super) fn handle(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        log: &mut RoleLogClient,
        out: &mut Effects,
        input: Input,
    ) -> Option<WonClaim> {
        match input {
            Input::Connected { connection, .. } => self.receiver.connected(env, connection),
            Input::Received(connection, frames) => {
                self.receiver.received(env, disk, out, connection, frames);
                if let Some(tenure) = self.receiver.tenure_on(connection) {
                    self.candidate.heard(env.now, log, tenure);
                }
            }
            Input::Disconnected { connection, .. } => self.receiver.disconnected(connection),
            Input::JobDone(result) => self.receiver.job_done(env.now, out, &result),
            Input::LogRead(answer) => {
                let hears_coordinator = self.receiver.live_coordinator(env).is_some();
                self.candidate.log_read(env, log, out, answer, hears_coordinator);
                self.check_for_twin(env, disk, log, out);
            }
            Input::LogAppended(answer) => {
                if let Some(claim) = self.candidate.log_appended(env, log, out, answer) {
                    self.receiver.close_all(out);
                    return Some(claim);
                }
                self.check_for_twin(env, disk, log, out);
            }
            Input::Request(ticket, _) => {
                out.push(Action::Reply(ticket, Err(not_the_coordinator(env))))
            }
            Input::Stop => out.end(EndReason::Resigned),
            // `Member::handle` has dealt with this.
            Input::KeySaved(..) => {}
            // Only a coordinator dials or runs a server.
            Input::DialFailed { .. }
            | Input::KeyMade(_)
            | Input::Propose(_)
            | Input::Stored(_)
            | Input::ServerEnded => {}
        }
        None
    }

    /// Replaces the disk id, by which the role log lists this disk as in sync, if the log shows
    /// that a running copy of this directory shares it.
    fn check_for_twin(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
        out: &mut Effects,
    ) {
        if let Some(twin) = self.candidate.detect_twin(env, disk, log) {
            out.report(ClusterEvent::Twin(twin));
            self.receiver.renew_disk_id(out);
        }
    }

    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        log: &mut RoleLogClient,
        out: &mut Effects,
    ) {
        self.receiver.work(env, disk, out, &mut self.rng);
        self.candidate.work(env, disk, log, out, &mut self.rng);
    }

    /// The connection from the coordinator, if there is one.
    pub(super) fn connection(&self) -> Option<ConnectionId> {
        self.receiver.connection()
    }

    /// Whether the connected coordinator has shown that this journal agrees with its own.
    pub(super) fn is_aligned(&self) -> bool {
        self.receiver.is_aligned()
    }

    /// The next time at which a timer gives the standby work.
    pub(super) fn due(
        &self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
    ) -> Option<Duration> {
        let timers = [self.receiver.due(env.now), self.candidate.due(env, disk, log)];
        timers.into_iter().flatten().min()
    }

    /// Adds what only a standby knows to a status that was made from the role log.
    pub(super) fn describe(&self, env: Env<'_>, status: &mut ClusterStatus) {
        if let Some((coordinator, tenure)) = self.receiver.live_coordinator(env)
            && tenure.epoch >= status.epoch
        {
            status.coordinator = Some(coordinator.clone());
            status.epoch = tenure.epoch;
            status.hears_coordinator = true;
        }
        status.twin = self.candidate.twin();
    }
}

/// A standby's answer to a request that only the coordinator can serve.
pub(super) fn not_the_coordinator(env: Env<'_>) -> String {
    format!("{} is not the coordinator; `tidepost cluster status` names the one that is", env.me())
}
