//! One *snapshot*, a full copy of the store of a cluster's leader (the coordinator), on its way to
//! one standby. It does no I/O, and only queues actions.
//!
//! The standby is told to empty its store only after the coordinator has checked its own, and has
//! asked for whatever is damaged there. So no sound copy is replaced by a damaged one.
//!
//! A transfer outlives its connection. It keeps the chunks that the standby has not acked, and the
//! driver keeps the snapshot open, so it goes on from the chunk that the standby reports on the
//! next connection. It does not outlive either end's process.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidepost_wire::{LogId, MemberFrame, SnapshotId};

use crate::cluster::core::base::{Action, Effects, SnapshotPlace};
use crate::server::core::ConnectionId;

/// The most chunks that have been read and that the standby has not stored.
const WINDOW_CHUNKS: usize = 8;
/// A transfer is given up after this long without a connection, since its snapshot keeps files from
/// being cleaned.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// A snapshot that waits for a check of the coordinator's store.
#[derive(Clone, Copy)]
struct AwaitedCheck {
    /// The check must begin no earlier than this.
    since: Duration,
    /// Whether the standby must keep its store aside.
    has_diverged: bool,
}

/// The coordinator's side of a snapshot. Chunks are counted from its start.
pub(super) struct Transfer {
    id: SnapshotId,
    /// Set until the standby has been told to empty its store.
    awaited_check: Option<AwaitedCheck>,
    /// The number of chunks that the standby has stored.
    stored: u64,
    /// The chunks after those, as far as they have been read.
    unstored: VecDeque<Bytes>,
    /// The number of chunks that the standby has, or has been sent on this connection.
    sent: u64,
    /// The number of chunks that the standby had when this connection began.
    resumed_at: u64,
    is_reading: bool,
    /// The entry at which the snapshot stands, once all of it has been read.
    end: Option<LogId>,
    /// When the standby was last being sent this snapshot.
    used_at: Duration,
}

impl Transfer {
    pub(super) fn new(now: Duration, id: SnapshotId, has_diverged: bool) -> Self {
        Self {
            id,
            awaited_check: Some(AwaitedCheck { since: now, has_diverged }),
            stored: 0,
            unstored: VecDeque::new(),
            sent: 0,
            resumed_at: 0,
            is_reading: false,
            end: None,
            used_at: now,
        }
    }

    pub(super) fn id(&self) -> SnapshotId {
        self.id
    }

    /// The time since which a check of the store is wanted, if the transfer waits for one.
    pub(super) fn awaits_check_since(&self) -> Option<Duration> {
        self.awaited_check.map(|awaited| awaited.since)
    }

    /// Tells the standby to empty its store, if the transfer has waited for a check that began at
    /// `checked_from`.
    pub(super) fn begin(&mut self, out: &mut Effects, to: ConnectionId, checked_from: Duration) {
        if let Some(AwaitedCheck { has_diverged, .. }) =
            self.awaited_check.take_if(|awaited| awaited.since <= checked_from)
        {
            out.send(to, MemberFrame::Rebuild { has_diverged });
            out.send(to, MemberFrame::SnapshotAt { id: self.id, chunks: 0 });
        }
    }

    /// Goes on after a new handshake, in which the standby has reported `place`. Returns false if
    /// it cannot.
    pub(super) fn resume(&mut self, place: Option<SnapshotPlace>, has_diverged: bool) -> bool {
        if let Some(awaited) = &mut self.awaited_check {
            awaited.has_diverged = has_diverged;
            return true;
        }
        let Some(SnapshotPlace { id, chunks }) = place else { return false };
        let fits = id == self.id && (self.stored..=self.read()).contains(&chunks);
        if fits {
            self.resumed_at = chunks;
            self.sent = chunks;
            self.acked(0);
        }
        fits
    }

    /// The number of chunks that have been read.
    fn read(&self) -> u64 {
        self.stored + self.unstored.len() as u64
    }

    /// Takes in how many of this connection's chunks the standby has stored.
    pub(super) fn acked(&mut self, chunks: u64) {
        let stored = self.resumed_at.saturating_add(chunks).clamp(self.stored, self.sent);
        self.unstored.drain(..(stored - self.stored) as usize);
        self.stored = stored;
    }

    pub(super) fn chunk_read(&mut self, chunk: Bytes) {
        self.is_reading = false;
        self.unstored.push_back(chunk);
    }

    pub(super) fn end_read(&mut self, end: LogId) {
        self.is_reading = false;
        self.end = Some(end);
    }

    /// Sends what has been read, and reads more. Returns whether it has sent the snapshot's end.
    pub(super) fn send(&mut self, now: Duration, out: &mut Effects, to: ConnectionId) -> bool {
        self.used_at = now;
        if self.awaited_check.is_some() {
            return false;
        }
        for chunk in self.unstored.iter().skip((self.sent - self.stored) as usize) {
            out.send(to, MemberFrame::Chunk(chunk.clone()));
        }
        self.sent = self.read();
        if let Some(end) = self.end {
            out.send(to, MemberFrame::Rebuilt(end));
        } else if !self.is_reading && self.unstored.len() < WINDOW_CHUNKS {
            self.is_reading = true;
            out.push(Action::ReadSnapshot(self.id));
        }
        self.end.is_some()
    }

    pub(super) fn has_expired(&self, now: Duration) -> bool {
        now >= self.used_at + KEPT_FOR
    }

    /// Lets the driver close the snapshot.
    pub(super) fn close(self, out: &mut Effects) {
        out.push(Action::DropSnapshot(self.id));
    }
}
