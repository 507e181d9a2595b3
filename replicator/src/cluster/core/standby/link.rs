//! A standby's end of its connection from the cluster's leader, the coordinator. It does no I/O
//! itself, and only queues frames and disk jobs.
//!
//! The link first syncs a *promise* to take nothing from an older *tenure* (like Raft's term), and
//! only then tells the coordinator what the disk holds. After that it turns the coordinator's
//! frames into disk jobs, in order: replicated entries go to the on-disk *journal*, and a snapshot
//! replaces the *store*, the server's database. An ack covers only what a job has synced. A frame
//! that makes no sense is an error, on which `EntryReceiver` closes the link.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use tidepost_wire::{DiskId, MemberDisk, MemberFrame, MemberName, Tenure};

use crate::api::ClusterEvent;
use crate::cluster::core::base::{
    DiskState, Effects, Env, JobResult, JournalJob, SnapshotPlace, StoreJob,
};
use crate::server::core::ConnectionId;

/// No more entries are taken while this many bytes wait to be applied, so that a takeover is quick.
const BACKLOG_BYTES: u64 = 64 << 20;
/// No more entries are taken while this many cleared (in Raft's terms, committed) ones wait to be
/// applied.
const BACKLOG_ENTRIES: u64 = 8192;

/// The coordinator has sent a frame that does not fit this standby's state.
pub(super) struct ProtocolViolation;

/// The connection from the coordinator that this standby follows.
pub(super) struct CoordinatorLink {
    connection: ConnectionId,
    coordinator: MemberName,
    tenure: Tenure,
    heard_at: Duration,
    /// Whether the coordinator has been told what this disk holds. No frame is acted on before
    /// that. It is false at the start, and again after a snapshot.
    has_reported_disk: bool,
    /// Whether the coordinator has shown that this journal agrees with its own.
    is_aligned: bool,
    /// The frames that wait for the disk. The coordinator's send windows bound their number.
    inbox: VecDeque<MemberFrame>,
    /// The number of the last entry in the journal append that is under way.
    syncing: Option<u64>,
    /// The number of the last entry that came on this connection and is synced, or 0.
    synced: u64,
    /// How many chunks of the present snapshot came on this connection and are in the store.
    stored_chunks: u64,
    /// The coordinator's clock in its last heartbeat, which every ack echoes.
    clock_us: Option<u64>,
    next_ack: Duration,
}

impl CoordinatorLink {
    pub(super) fn new(
        now: Duration,
        connection: ConnectionId,
        coordinator: MemberName,
        tenure: Tenure,
    ) -> Self {
        Self {
            connection,
            coordinator,
            tenure,
            heard_at: now,
            has_reported_disk: false,
            is_aligned: false,
            inbox: VecDeque::new(),
            syncing: None,
            synced: 0,
            stored_chunks: 0,
            clock_us: None,
            next_ack: now,
        }
    }

    pub(super) fn connection(&self) -> ConnectionId {
        self.connection
    }

    pub(super) fn coordinator(&self) -> &MemberName {
        &self.coordinator
    }

    pub(super) fn tenure(&self) -> Tenure {
        self.tenure
    }

    pub(super) fn next_ack(&self) -> Duration {
        self.next_ack
    }

    pub(super) fn silent_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.heard_at)
    }

    pub(super) fn mark_heard(&mut self, now: Duration) {
        self.heard_at = now;
    }

    pub(super) fn is_aligned(&self) -> bool {
        self.is_aligned
    }

    /// Makes later acks echo this heartbeat, which shows that the standby still followed then. A
    /// coordinator calls entries `cleared` only if it shares them with the standby.
    pub(super) fn take_heartbeat(&mut self, clock_us: u64, cleared: u64) {
        self.clock_us = Some(clock_us);
        self.is_aligned |= cleared > 0;
    }

    /// Queues a frame for [`Self::work`].
    pub(super) fn enqueue(&mut self, frame: MemberFrame) {
        self.inbox.push_back(frame);
    }

    /// Whether the link's next step waits until no disk job is under way.
    pub(super) fn needs_idle_disk(&self) -> bool {
        !self.has_reported_disk || matches!(self.inbox.front(), Some(MemberFrame::Rebuild { .. }))
    }

    /// Makes an ack due at once if the job was this link's append or snapshot chunk.
    pub(super) fn job_done(&mut self, now: Duration, result: &JobResult) {
        // The report waits for an idle disk, so a job that ends before it may be an earlier link's.
        if !self.has_reported_disk {
            return;
        }
        match (result, self.syncing) {
            (JobResult::Journal(journal), Some(number)) => {
                assert!(
                    journal.promised >= self.tenure,
                    "entries are acked only under a synced promise"
                );
                self.synced = number;
                self.syncing = None;
            }
            (JobResult::Installed, _) => self.stored_chunks += 1,
            _ => return,
        }
        self.next_ack = now;
    }

    /// Starts the next disk job if it can, and sends an ack if one is due.
    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        out: &mut Effects,
        rng: &mut Rng,
    ) -> Result<(), ProtocolViolation> {
        if !self.has_reported_disk && disk.is_idle() {
            self.promise_and_report(env.now, disk, out);
        }
        if self.has_reported_disk {
            // This follows `Rebuild`, so it waits until the store has been emptied.
            let is_name = |frame: &mut _| matches!(frame, MemberFrame::SnapshotAt { .. });
            if disk.is_idle()
                && let Some(MemberFrame::SnapshotAt { id, .. }) = self.inbox.pop_front_if(is_name)
            {
                disk.begin_snapshot(id);
            }
            match self.inbox.front() {
                Some(MemberFrame::Entries(_)) => self.append_entries(env.now, disk, out)?,
                Some(MemberFrame::Rebuild { .. }) if disk.is_checking() => {}
                Some(_) if disk.is_idle() => self.take_snapshot_frame(disk, out, rng)?,
                Some(_) | None => {}
            }
        }
        if self.next_ack <= env.now {
            self.next_ack = env.now + env.tick();
            let ack = MemberFrame::Ack {
                synced: self.synced,
                chunks: self.stored_chunks,
                clock_us: self.clock_us,
            };
            out.send(self.connection, ack);
        }
        Ok(())
    }

    /// Syncs the promise, or once that is done reports what the disk holds. In this order, no older
    /// coordinator can add entries that the new one has not been told of.
    fn promise_and_report(&mut self, now: Duration, disk: &mut DiskState, out: &mut Effects) {
        if disk.promised() < self.tenure {
            out.report(ClusterEvent::Following {
                coordinator: self.coordinator.clone(),
                epoch: self.tenure.epoch,
            });
            disk.start_journal_job(now, out, JournalJob::Promise(self.tenure));
            return;
        }
        if let Some(SnapshotPlace { id, chunks }) = disk.snapshot() {
            out.send(self.connection, MemberFrame::SnapshotAt { id, chunks });
        }
        let index = disk.index().clone();
        let committed = disk.last_known_cleared();
        out.send(
            self.connection,
            MemberFrame::Follow(MemberDisk { disk: disk.id(), epochs: index, committed }),
        );
        self.has_reported_disk = true;
    }

    /// Starts the job for the first frame in the inbox, which must be a step of a snapshot.
    fn take_snapshot_frame(
        &mut self,
        disk: &mut DiskState,
        out: &mut Effects,
        rng: &mut Rng,
    ) -> Result<(), ProtocolViolation> {
        let is_store_whole = disk.applied().is_some();
        let job = match self.inbox.pop_front() {
            Some(MemberFrame::Rebuild { has_diverged }) => {
                out.report(ClusterEvent::Rebuilding);
                self.synced = 0;
                StoreJob::Erase { disk: DiskId(rng.u64(..)), has_diverged }
            }
            Some(MemberFrame::Chunk(chunk)) if !is_store_whole => StoreJob::Install(chunk),
            Some(MemberFrame::Rebuilt(log_id)) if !is_store_whole => {
                self.has_reported_disk = false;
                self.stored_chunks = 0;
                StoreJob::FinishSnapshot { disk: DiskId(rng.u64(..)), log_id }
            }
            _ => return Err(ProtocolViolation),
        };
        disk.start_store_job(out, job);
        Ok(())
    }

    /// Starts one journal append for all the entries at the front of the inbox, unless the journal
    /// is busy or the store is too far behind.
    fn append_entries(
        &mut self,
        now: Duration,
        disk: &mut DiskState,
        out: &mut Effects,
    ) -> Result<(), ProtocolViolation> {
        let applied = disk.applied().ok_or(ProtocolViolation)?;
        let waiting = disk.cleared().saturating_sub(applied.number);
        // The limit on bytes counts only while there is a cleared entry to apply. Otherwise the
        // backlog could not shrink, and the link would wait for ever.
        let is_backlog_full =
            waiting > BACKLOG_ENTRIES || (waiting > 0 && disk.unapplied_bytes() > BACKLOG_BYTES);
        if disk.is_journal_busy() || is_backlog_full {
            return Ok(());
        }
        let mut batches = Vec::new();
        while let Some(MemberFrame::Entries(entries)) =
            self.inbox.pop_front_if(|frame| matches!(frame, MemberFrame::Entries(_)))
        {
            disk.add_unapplied(entries.bytes());
            batches.push(entries);
        }
        let (Some(first), Some(last)) = (batches.first(), batches.last()) else {
            return Err(ProtocolViolation);
        };
        let is_consecutive = batches.windows(2).all(|pair| pair[0].last() == pair[1].after);
        // An append voids what follows `after`, and a cleared entry must never be voided.
        let extends_journal =
            disk.index().contains(first.after) && first.after.number >= disk.cleared();
        if !is_consecutive || !extends_journal {
            return Err(ProtocolViolation);
        }
        self.syncing = Some(last.last().number);
        disk.start_journal_job(now, out, JournalJob::Append(batches));
        Ok(())
    }
}
