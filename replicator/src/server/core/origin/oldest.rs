//! Finding the oldest write that a host has not acked, whose age the status and the metrics report.
//!
//! The writes (*deltas*) for one host are stored in its *sent log*, and the unacked end of that log
//! is the *outbound queue*. A delta that an operator drops stays in the log as a no-op, and must
//! not count for the age. There may be millions of no-ops at the front, so the search passes one
//! page of them in each step. It only reads the log, and its progress is not stored.

use tidepost_queues::{Result, SteadyTime, Store};

use super::sent_log::{SENT_LOG_PAGE, SentLog};
use crate::server::core::base::Effects;

/// The progress of the search for the first outbound batch that is not all no-ops.
#[derive(Default)]
pub(super) struct OldestSearch {
    /// The outbound queue holds only no-ops before this offset.
    no_ops_through: u64,
    /// Whether the search has come to a real delta, or to the end of the log.
    is_done: bool,
}

impl OldestSearch {
    /// Makes the search go on, because the delta that it found may have been acked or dropped.
    pub(super) fn resume(&mut self) {
        self.is_done = false;
    }

    /// Passes the next page of no-op batches, and asks for another turn if there may be more.
    pub(super) fn step(&mut self, log: &SentLog, store: &Store, out: &mut Effects) -> Result<()> {
        let cursors = &log.cursors;
        let has_no_ops = cursors.dropped != cursors.dropped_acked;
        if self.is_done || !has_no_ops || cursors.outbound().deltas == 0 {
            return Ok(());
        }
        let start = self.offset(log);
        let batches = store.sent_batches(&log.host, start, cursors.end.deltas, SENT_LOG_PAGE)?;
        let no_ops = batches.iter().take_while(|batch| batch.is_void()).count();
        self.no_ops_through = batches[..no_ops].last().map_or(start, |last| last.end.deltas);
        self.is_done = no_ops < SENT_LOG_PAGE;
        out.work_again_if(!self.is_done);
        Ok(())
    }

    /// When the oldest outbound delta was accepted, if there is one and it has been found.
    pub(super) fn accepted_at(&self, log: &SentLog, store: &Store) -> Result<Option<SteadyTime>> {
        if log.cursors.outbound().deltas == 0 {
            return Ok(None);
        }
        let oldest = store.sent_batch_after(&log.host, self.offset(log))?;
        Ok((!oldest.is_void()).then_some(oldest.time))
    }

    /// The first offset at which a real outbound delta may lie.
    fn offset(&self, log: &SentLog) -> u64 {
        self.no_ops_through.max(log.cursors.acked.deltas)
    }
}
