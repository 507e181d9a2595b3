//! The "may have been sent" mark, which separates the queued writes that may be sent from those
//! that may still be rewritten.
//!
//! The mark is a byte offset in a *sent log*, the stored queue of batches of writes (*deltas*) for
//! one host. It *covers* the batches that start before it. A batch may be sent only if the mark on
//! disk covers it. A batch may be dropped by an operator or merged with others only if the mark
//! does not cover it. So no host ever sees two versions of one delta, even across a crash. This
//! file moves the mark, which is stored as `OutboxCursors::exposed_bytes`, and its callers obey
//! those two rules.
//!
//! While the link to the host is sending, the mark runs a little ahead of it. A new delta is then
//! covered by the sync that stores it, and the far end of a long backlog can still be dropped.

use tidepost_queues::{OriginTables, SentBatch, Store, Tally};

use super::sent_log::SentLog;
use crate::server::core::base::{Effect, Effects, Milestone, SentLogMarks};

/// The fixed part of the mark's lead over the link, so that no message waits for the mark's sync.
const LEAD_BYTES: u64 = 1 << 20;
/// The part of the lead that grows with the link's speed, in congestion windows.
const LEAD_WINDOWS: u64 = 4;

/// How far a link that is moving has come.
#[derive(Clone, Copy)]
pub(crate) struct SendPosition {
    /// The point in the sent log through which deltas have left on the link.
    pub(crate) sent: Tally,
    /// The size of the link's congestion window.
    pub(crate) window_bytes: u64,
}

/// Moves the mark of one sent log, and knows how much of the log and the mark is on disk.
#[derive(Default)]
pub(super) struct SendMark {
    /// The log's end and its mark as they are on disk. Both are zero until the first sync after a
    /// load, so nothing is sent before that.
    synced: SentLogMarks,
    /// Where the mark should be if the log is long enough. It is zero while no link moves.
    target_bytes: u64,
}

impl SendMark {
    /// Asks for [`SendMark::synced`] to be called once the log, as it is now, is on disk.
    pub(super) fn await_sync(&self, log: &SentLog, store: &Store, out: &mut Effects) {
        let marks =
            SentLogMarks { end: log.cursors.end.deltas, exposed_bytes: log.cursors.exposed_bytes };
        out.after_sync(store, Effect::Reached(Milestone::Queued(log.host.clone(), marks)));
    }

    /// Takes note that the log and its mark are on disk as far as `marks`.
    pub(super) fn synced(&mut self, log: &SentLog, marks: SentLogMarks) {
        // The mark may have been moved back while `marks` was on its way to the disk.
        let exposed_bytes = marks.exposed_bytes.min(log.cursors.exposed_bytes);
        self.synced = SentLogMarks { exposed_bytes, ..marks };
    }

    /// The offset through which the log is known to be on disk.
    pub(super) fn synced_end(&self) -> u64 {
        self.synced.end
    }

    /// Whether the mark on disk covers `batch`, so that a link may send it.
    pub(super) fn covers(&self, batch: &SentBatch) -> bool {
        batch.start().bytes < self.synced.exposed_bytes
    }

    /// Keeps the mark ahead of a link that moves, and stops it if `link` is `None`.
    pub(super) fn lead_link(
        &mut self,
        log: &mut SentLog,
        tables: &mut OriginTables,
        out: &mut Effects,
        link: Option<SendPosition>,
    ) {
        let Some(link) = link else {
            self.target_bytes = 0;
            return;
        };
        let lead = LEAD_BYTES + LEAD_WINDOWS * link.window_bytes;
        self.target_bytes = link.sent.bytes + lead;
        // Each move costs a sync, so the mark waits until half of its lead is used up.
        if log.cursors.exposed_bytes + lead / 2 < self.target_bytes && self.advance(log, tables) {
            self.sync_now(log, tables, out);
        }
    }

    /// Moves the mark towards its target, no further than the log's end. Returns whether it moved.
    pub(super) fn advance(&self, log: &mut SentLog, tables: &mut OriginTables) -> bool {
        let mark = log.cursors.end.bytes.min(self.target_bytes);
        if mark <= log.cursors.exposed_bytes {
            return false;
        }
        log.cursors.exposed_bytes = mark;
        log.save(tables);
        true
    }

    /// Covers the log through `end_bytes`, which is about to leave by relay or bundle. No link can
    /// show that such batches did not arrive, so the mark never moves back past them.
    pub(super) fn cover_export(
        &self,
        log: &mut SentLog,
        tables: &mut OriginTables,
        out: &mut Effects,
        end_bytes: u64,
    ) {
        if end_bytes > log.cursors.relay_exposed_bytes {
            log.cursors.relay_exposed_bytes = end_bytes;
            log.cursors.exposed_bytes = log.cursors.exposed_bytes.max(end_bytes);
            log.save(tables);
            self.sync_now(log, tables, out);
        }
    }

    /// Covers the whole log. `as_exported` says that it may have left by relay or bundle too.
    pub(super) fn cover_all(
        &self,
        log: &mut SentLog,
        tables: &mut OriginTables,
        out: &mut Effects,
        as_exported: bool,
    ) {
        log.cursors.exposed_bytes = log.cursors.end.bytes;
        if as_exported {
            log.cursors.relay_exposed_bytes = log.cursors.end.bytes;
        }
        log.save(tables);
        self.sync_now(log, tables, out);
    }

    /// Moves the mark back to `sent`, where a link has stopped at a damaged batch.
    ///
    /// The host's welcome on that link showed that nothing beyond `sent` arrived on an earlier one.
    /// Only what was exported can reach the host by another way, and that stays covered.
    pub(super) fn move_back(&mut self, log: &mut SentLog, tables: &mut OriginTables, sent: Tally) {
        self.target_bytes = 0;
        self.synced.exposed_bytes = sent.bytes;
        log.cursors.exposed_bytes = sent.bytes.max(log.cursors.relay_exposed_bytes);
        log.save(tables);
    }

    /// Makes a commit due, because a batch waits for the mark to be on disk.
    fn sync_now(&self, log: &SentLog, tables: &mut OriginTables, out: &mut Effects) {
        tables.request_commit();
        self.await_sync(log, tables, out);
    }
}
