//! The link from a cluster's leader, the coordinator, to one standby. It dials the standby, finds
//! where their journals agree, sends it *entries* (the server's transactions) or a snapshot within
//! a window, and tracks how far it has synced. It does no I/O, and only queues actions.
//!
//! The link also judges when the standby has *failed*, so that it should leave the *in-sync set*,
//! the members that every write waits for. A standby's progress belongs to its disk id, a random
//! number that changes whenever the disk may have lost something. Progress outlives a connection,
//! and never passes what was sent.

use std::collections::VecDeque;
use std::time::Duration;

use tidepost_wire::{
    DiskId, Entries, MemberDisk, MemberFrame, MemberName, RosterEntry, SnapshotId, Tenure,
};

use super::alignment::{Alignment, Facts, Takeover, align};
use super::entry_log::EntryLog;
use super::transfer::Transfer;
use crate::api::{ClusterEvent, MemberLink, MemberStatus};
use crate::cluster::core::base::{
    Action, DiskState, Effects, EndReason, Env, JournalJob, RoleLogClient, SnapshotPlace,
    SnapshotRead,
};
use crate::server::core::ConnectionId;

/// No more entries are sent to a standby while this many bytes are unacked.
const WINDOW_BYTES: u64 = 32 << 20;
/// No more entries are sent to a standby while this many batches are unacked.
const WINDOW_BATCHES: usize = 1024;
/// A standby whose connection has ended gets this long to come back, before it counts as failed.
const RECONNECT_GRACE: Duration = Duration::from_millis(300);
/// A standby that answers, but syncs none of what it was sent, counts as failed after this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// How far one disk of a standby holds the coordinator's journal.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub(super) disk: DiskId,
    /// The number of the last entry that the disk has synced.
    pub(super) synced: u64,
}

/// Why the coordinator must hand the role to a standby.
pub(super) struct Yield {
    /// The disk that holds the entries which the coordinator lacks.
    pub(super) disk: DiskId,
    /// The reason with which the coordinator then ends.
    pub(super) reason: EndReason,
}

/// The link's connection.
enum Connection {
    Down { dial_at: Duration },
    Dialling,
    Up { id: ConnectionId, stage: Stage, heartbeat_at: Duration },
}

/// What is being sent on an open connection.
enum Stage {
    /// The coordinator waits to hear what the standby's disk holds.
    Handshake,
    /// The link's transfer is being sent.
    Snapshot,
    Entries(EntryWindow),
}

/// The flow control of entries.
struct EntryWindow {
    /// The last entry that has been sent, or that the standby had already.
    sent: u64,
    /// The batches that the standby has not acked, oldest first.
    unacked: VecDeque<SentBatch>,
    /// Whether the next entries are being read from the journal.
    is_reading: bool,
}

/// One `Entries` frame in flight.
struct SentBatch {
    /// The number of the batch's last entry.
    last: u64,
    bytes: u64,
}

impl EntryWindow {
    /// Whether there are unsent entries up to `head`, and room to send some now.
    fn may_send(&self, head: u64) -> bool {
        !self.is_reading
            && self.sent < head
            && self.unacked.len() < WINDOW_BATCHES
            && self.unacked.iter().map(|batch| batch.bytes).sum::<u64>() < WINDOW_BYTES
    }
}

/// The coordinator's state for one other member, during one tenure and for one roster entry.
pub(super) struct StandbyLink {
    name: MemberName,
    entry: RosterEntry,
    connection: Connection,
    /// How far the standby has synced. It is `None` until the standby's journal is in line, and
    /// again during a snapshot.
    progress: Option<Progress>,
    /// The snapshot that the standby has yet to report as whole.
    transfer: Option<Transfer>,
    /// How much of a snapshot the standby has said that it holds, in this handshake.
    reported_place: Option<SnapshotPlace>,
    /// The journal keeps the entries after this number for the standby, as far as its cap allows.
    needs_after: u64,
    /// When the standby counts as failed, unless it acks before.
    silent_at: Duration,
    /// When the standby counts as failed, unless it syncs more before. It is `None` if it owes no
    /// ack.
    stalled_at: Option<Duration>,
    /// When the standby last connected, or any bytes came from it.
    heard_at: Option<Duration>,
    /// When the newest heartbeat that the standby has echoed was sent. The standby had followed no
    /// newer coordinator by then.
    followed_at: Option<Duration>,
    /// Why the last connection or dial ended, for the status.
    last_error: Option<String>,
    /// Set if the standby holds entries that may have been acknowledged, and the coordinator lacks.
    must_yield: Option<Yield>,
    /// Whether the standby has been brought into line in this tenure, or that has begun.
    has_voted: bool,
    /// Whether the standby has had to give up cleared entries, and no operator had forced that.
    has_diverged: bool,
}

impl StandbyLink {
    pub(super) fn new(env: Env<'_>, name: MemberName, entry: RosterEntry) -> Self {
        Self {
            name,
            entry,
            connection: Connection::Down { dial_at: env.now },
            progress: None,
            transfer: None,
            reported_place: None,
            needs_after: 0,
            silent_at: env.now + env.silence_timeout(),
            stalled_at: None,
            heard_at: None,
            followed_at: None,
            last_error: None,
            must_yield: None,
            has_voted: false,
            has_diverged: false,
        }
    }

    pub(super) fn entry(&self) -> &RosterEntry {
        &self.entry
    }

    pub(super) fn needs_after(&self) -> u64 {
        self.needs_after
    }

    /// Whether the standby is being sent what it lacks: it is connected, or a snapshot waits for
    /// it.
    pub(super) fn is_receiving(&self) -> bool {
        self.stage().is_some() || self.transfer.is_some()
    }

    /// The snapshot that is being sent.
    pub(super) fn snapshot(&self) -> Option<SnapshotId> {
        self.transfer.as_ref().map(Transfer::id)
    }

    /// The time since which a snapshot waits for a check of the store, if one does.
    pub(super) fn awaits_check_since(&self) -> Option<Duration> {
        self.transfer.as_ref()?.awaits_check_since()
    }

    /// Begins the snapshot, if it has waited for a check that began at `checked_from`.
    pub(super) fn store_checked(&mut self, out: &mut Effects, checked_from: Duration) {
        if let Connection::Up { id, stage: Stage::Snapshot, .. } = self.connection
            && let Some(transfer) = &mut self.transfer
        {
            transfer.begin(out, id, checked_from);
        }
    }

    fn drop_transfer(&mut self, out: &mut Effects) {
        if let Some(transfer) = self.transfer.take() {
            transfer.close(out);
        }
    }

    /// Ends the link for good.
    pub(super) fn close(mut self, out: &mut Effects) {
        self.drop_transfer(out);
        if let Some(connection) = self.connection() {
            out.close(connection);
        }
    }

    /// Whether the standby is connected, and has been heard within the silence timeout.
    pub(super) fn answers(&self, env: Env<'_>) -> bool {
        let is_recent = |heard_at| env.now < heard_at + env.silence_timeout();
        self.connection().is_some() && self.heard_at.is_some_and(is_recent)
    }

    pub(super) fn heard_at(&self) -> Option<Duration> {
        self.heard_at
    }

    pub(super) fn followed_at(&self) -> Option<Duration> {
        self.followed_at
    }

    pub(super) fn must_yield(&self) -> Option<&Yield> {
        self.must_yield.as_ref()
    }

    pub(super) fn has_voted(&self) -> bool {
        self.has_voted
    }

    pub(super) fn is_dialling(&self) -> bool {
        matches!(self.connection, Connection::Dialling)
    }

    pub(super) fn connection(&self) -> Option<ConnectionId> {
        match self.connection {
            Connection::Up { id, .. } => Some(id),
            Connection::Down { .. } | Connection::Dialling => None,
        }
    }

    fn stage(&self) -> Option<&Stage> {
        match &self.connection {
            Connection::Up { stage, .. } => Some(stage),
            Connection::Down { .. } | Connection::Dialling => None,
        }
    }

    /// The standby's last known progress, even if it has failed since.
    pub(super) fn progress(&self) -> Option<Progress> {
        self.progress
    }

    /// Whether the standby is connected, and its journal has been found to agree with this one.
    pub(super) fn is_taking_entries(&self) -> bool {
        matches!(self.stage(), Some(Stage::Entries(_)))
    }

    /// The standby's progress, if it is taking entries and has not failed.
    pub(super) fn live_progress(&self, now: Duration) -> Option<Progress> {
        self.progress
            .filter(|progress| self.is_taking_entries() && !self.has_failed(now, progress.disk))
    }

    /// Whether no acks can be expected soon from this disk of the standby.
    pub(super) fn has_failed(&self, now: Duration, disk: DiskId) -> bool {
        now >= self.silent_at
            || self.stalled_at.is_some_and(|stalled_at| now >= stalled_at)
            || matches!(self.stage(), Some(Stage::Snapshot))
            || self.progress.is_some_and(|progress| progress.disk != disk)
    }

    /// Opens the handshake on the connection that this link's dial has made.
    pub(super) fn connected(
        &mut self,
        env: Env<'_>,
        out: &mut Effects,
        id: ConnectionId,
        tenure: Tenure,
    ) {
        assert!(self.is_dialling(), "a link takes only a connection that it has dialled");
        out.send(
            id,
            MemberFrame::Lead {
                from: env.me().clone(),
                tenure,
                to: self.name.clone(),
                seat: self.entry.seat,
            },
        );
        self.connection = Connection::Up { id, stage: Stage::Handshake, heartbeat_at: env.now };
        self.heard_at = Some(env.now);
        self.reported_place = None;
    }

    /// Ends the connection or the dial, and dials again after a tick.
    pub(super) fn disconnect(&mut self, env: Env<'_>, out: &mut Effects, cause: String) {
        if let Some(id) = self.connection() {
            out.close(id);
        }
        self.connection = Connection::Down { dial_at: env.now + env.tick() };
        self.last_error = Some(cause);
        self.silent_at = self.silent_at.min(env.now + RECONNECT_GRACE);
    }

    /// Takes in the standby's frames. One that is out of turn ends the connection.
    pub(super) fn received(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
        entries: &EntryLog,
        out: &mut Effects,
        frames: Vec<MemberFrame>,
    ) {
        // There may be no whole frame yet. A large payload for mending holds up the acks behind it.
        self.heard_at = Some(env.now);
        for frame in frames {
            match (frame, self.stage()) {
                (MemberFrame::SnapshotAt { id, chunks }, Some(Stage::Handshake)) => {
                    self.reported_place = Some(SnapshotPlace { id, chunks });
                }
                (MemberFrame::Follow(theirs), Some(Stage::Handshake)) => {
                    self.realign(env, disk, log, entries, out, &theirs);
                }
                (MemberFrame::Ack { synced, chunks, clock_us }, _) => {
                    self.acked(env, synced, chunks, clock_us)
                }
                (MemberFrame::Outranked(newer), _) => {
                    return out.end(EndReason::Deposed(format!(
                        "{} follows epoch {}",
                        self.name, newer.epoch
                    )));
                }
                (MemberFrame::Refused(why), _) => return self.disconnect(env, out, why),
                _ => return self.disconnect(env, out, "it said something out of turn".into()),
            }
        }
    }

    /// Ends the handshake, now that the standby has reported what its disk holds.
    fn realign(
        &mut self,
        env: Env<'_>,
        disk: &DiskState,
        log: &RoleLogClient,
        entries: &EntryLog,
        out: &mut Effects,
        theirs: &MemberDisk,
    ) {
        let Some(id) = self.connection() else { return };
        let takeover = if disk.cleared() >= entries.first() {
            Takeover::Done
        } else if entries.has_begun() {
            Takeover::Clearing
        } else {
            Takeover::Electing
        };
        let facts = Facts {
            is_standby_in_sync: log.in_sync_disk(&self.name) == Some(theirs.disk),
            forced_at: log.charter().map_or(0, |charter| charter.forced_at),
            landmarks: log.charter().map_or(&[], |charter| &charter.landmarks),
            cleared: disk.last_known_cleared().unwrap_or_default(),
            takeover,
            may_have_lost_tail: disk.may_have_lost_tail(),
        };
        self.silent_at = env.now + env.silence_timeout();
        let stage = match align(&entries.index(disk), theirs, &facts) {
            Alignment::StandbyIsAhead => {
                self.must_yield = Some(Yield { disk: theirs.disk, reason: EndReason::Resigned });
                return;
            }
            Alignment::CoordinatorRolledBack => {
                let reason = EndReason::RolledBack(self.name.clone());
                self.must_yield = Some(Yield { disk: theirs.disk, reason });
                return;
            }
            Alignment::Resume { after } => {
                assert!(
                    after <= entries.head(),
                    "a standby resumes from an entry that the coordinator has"
                );
                self.drop_transfer(out);
                self.progress = Some(Progress { disk: theirs.disk, synced: after });
                self.needs_after = after;
                Stage::Entries(EntryWindow {
                    sent: after,
                    unacked: VecDeque::new(),
                    is_reading: false,
                })
            }
            Alignment::Snapshot { has_diverged } => {
                if has_diverged && theirs.epochs.head().tenure.epoch > facts.forced_at {
                    self.has_diverged = true;
                    out.report(ClusterEvent::Diverged(self.name.clone()));
                }
                self.progress = None;
                let place = self.reported_place.take();
                if !self.transfer.as_mut().is_some_and(|each| each.resume(place, has_diverged)) {
                    self.drop_transfer(out);
                    self.needs_after = disk.applied_number();
                    let snapshot = snapshot_id(entries.tenure(), id);
                    self.transfer = Some(Transfer::new(env.now, snapshot, has_diverged));
                }
                Stage::Snapshot
            }
        };
        self.connection = Connection::Up { id, stage, heartbeat_at: env.now };
        self.has_voted = true;
        self.stalled_at = None;
        self.last_error = None;
    }

    /// Takes in an ack. A number that is not beyond the last, or was never sent, is ignored.
    fn acked(&mut self, env: Env<'_>, synced: u64, stored_chunks: u64, clock_us: Option<u64>) {
        self.followed_at = self.followed_at.max(clock_us.map(Duration::from_micros));
        let Connection::Up { stage, .. } = &mut self.connection else { return };
        match stage {
            Stage::Snapshot => {
                if let Some(transfer) = &mut self.transfer {
                    transfer.acked(stored_chunks);
                }
            }
            Stage::Entries(window) => {
                self.silent_at = env.now + env.silence_timeout();
                if let Some(progress) = &mut self.progress
                    && progress.synced < synced
                    && synced <= window.sent
                {
                    progress.synced = synced;
                    self.needs_after = synced;
                    window.unacked.retain(|batch| batch.last > synced);
                    self.stalled_at =
                        (!window.unacked.is_empty()).then_some(env.now + STALL_TIMEOUT);
                }
            }
            Stage::Handshake => {}
        }
    }

    /// Sends the entries that were read from the journal for this link.
    pub(super) fn entries_read(&mut self, now: Duration, out: &mut Effects, entries: Entries) {
        if let Connection::Up { stage: Stage::Entries(window), .. } = &mut self.connection {
            window.is_reading = false;
            self.send_entries(now, out, entries);
        }
    }

    /// Takes in what was read of the link's snapshot.
    pub(super) fn snapshot_read(&mut self, env: Env<'_>, out: &mut Effects, read: SnapshotRead) {
        let Some(transfer) = &mut self.transfer else { return };
        match read {
            SnapshotRead::Chunk(bytes) => transfer.chunk_read(bytes),
            SnapshotRead::End(log_id) => transfer.end_read(log_id),
            SnapshotRead::Unreadable(why) => {
                self.drop_transfer(out);
                if !self.is_dialling() {
                    self.disconnect(
                        env,
                        out,
                        format!("its snapshot could not be read here: {why}"),
                    );
                }
            }
        }
    }

    fn send_entries(&mut self, now: Duration, out: &mut Effects, entries: Entries) {
        let Connection::Up { id, stage: Stage::Entries(window), .. } = &mut self.connection else {
            return;
        };
        assert!(entries.after.number == window.sent, "entries are sent in order, with no gap");
        window.sent = entries.last().number;
        window.unacked.push_back(SentBatch { last: window.sent, bytes: entries.bytes() });
        self.stalled_at.get_or_insert(now + STALL_TIMEOUT);
        out.send(*id, MemberFrame::Entries(entries));
    }

    /// Dials, gives up on a silent connection, or sends what is due. No member needs the entries
    /// through `spare`, which the heartbeat passes on.
    pub(super) fn work(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        entries: &EntryLog,
        out: &mut Effects,
        spare: u64,
    ) {
        let is_unused = self.connection().is_none();
        if is_unused && self.transfer.as_ref().is_some_and(|each| each.has_expired(env.now)) {
            self.drop_transfer(out);
        }
        let dead_after = 2 * env.silence_timeout();
        let is_dead = self.heard_at.is_some_and(|heard_at| env.now >= heard_at + dead_after);
        match &mut self.connection {
            Connection::Down { dial_at } if *dial_at <= env.now => {
                self.connection = Connection::Dialling;
                out.push(Action::Dial(self.name.clone(), self.entry.address.clone()));
            }
            Connection::Up { .. } if is_dead => {
                self.disconnect(env, out, format!("it was silent for {dead_after:?}"))
            }
            Connection::Up { id, stage, heartbeat_at } => {
                let id = *id;
                let is_heartbeat_due = *heartbeat_at <= env.now;
                if is_heartbeat_due {
                    *heartbeat_at = env.now + env.tick();
                }
                // `cleared` is the commit index that the heartbeat carries. A standby may apply
                // only entries that it is known to share with the coordinator.
                let cleared = match (&stage, self.progress) {
                    (Stage::Entries(_), Some(progress)) => progress.synced.min(disk.cleared()),
                    _ => 0,
                };
                // After the snapshot's end, the standby reports its disk again.
                if let (Stage::Snapshot, Some(transfer)) = (&stage, &mut self.transfer)
                    && transfer.send(env.now, out, id)
                {
                    *stage = Stage::Handshake;
                }
                let has_sent_entries = self.fill_entry_window(env, disk, entries, out);
                if has_sent_entries || is_heartbeat_due {
                    out.send(
                        id,
                        MemberFrame::Heartbeat {
                            clock_us: env.now.as_micros() as u64,
                            committed: cleared,
                            discardable: spare,
                        },
                    );
                }
            }
            Connection::Down { .. } | Connection::Dialling => {}
        }
    }

    /// Sends the entries that the standby lacks from memory, or starts to read them from the
    /// journal. Returns whether it sent any.
    fn fill_entry_window(
        &mut self,
        env: Env<'_>,
        disk: &mut DiskState,
        entries: &EntryLog,
        out: &mut Effects,
    ) -> bool {
        let Connection::Up { id, stage: Stage::Entries(window), .. } = &mut self.connection else {
            return false;
        };
        if !window.may_send(entries.head()) {
            return false;
        }
        if let Some(batch) = entries.after(window.sent) {
            self.send_entries(env.now, out, batch);
            return true;
        }
        if disk.is_journal_busy() {
            return false;
        }
        if window.sent < disk.index().base().number {
            self.disconnect(env, out, "it needs entries that are no longer kept".into());
        } else {
            window.is_reading = true;
            disk.start_journal_job(
                env.now,
                out,
                JournalJob::Read { connection: *id, after: window.sent },
            );
        }
        false
    }

    /// When the next dial or heartbeat is due, or the standby will count as silent.
    pub(super) fn due(&self, now: Duration) -> Option<Duration> {
        let next_send = match self.connection {
            Connection::Down { dial_at } => Some(dial_at),
            Connection::Up { heartbeat_at, .. } => Some(heartbeat_at),
            Connection::Dialling => None,
        };
        let silent_at = Some(self.silent_at).filter(|silent_at| *silent_at > now);
        next_send.into_iter().chain(silent_at).min()
    }

    /// Fills in the standby's line of the status. `head` is the coordinator's last entry.
    pub(super) fn describe(&self, now: Duration, head: u64, status: &mut MemberStatus) {
        status.link = Some(match self.stage() {
            None => MemberLink::Down,
            Some(Stage::Snapshot) => MemberLink::Rebuilding,
            Some(_) if self.live_progress(now).is_some() => MemberLink::Up,
            Some(_) => MemberLink::Stalled,
        });
        status.lag = self.progress.map(|progress| head - progress.synced);
        status.silent_for = self.heard_at.map(|heard_at| now - heard_at);
        status.has_diverged = self.has_diverged;
        status.last_error = self.last_error.clone();
    }
}

/// The id of a snapshot that begins on this connection. The tenure's random number sets it apart
/// from other coordinators', and a connection begins another only after the standby has all of one.
fn snapshot_id(tenure: Tenure, connection: ConnectionId) -> SnapshotId {
    SnapshotId(tenure.run.wrapping_add(connection.0))
}
