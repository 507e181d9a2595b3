//! Finding the oldest write that a host has not acked, whose age the status and the metrics report.
//!
//! A *host* is the server that orders a stream's writes (*deltas*). The deltas for one host are
//! stored in batches in its *sent log*, and the unacked end of that log is the *outbound queue*. A
//! delta that an operator drops stays in the log as a no-op, and a batch of nothing but no-ops is
//! *void*. Void batches must not count for the age, but a partly dropped batch counts like any
//! other. There may be millions of void batches at the front, so the search passes one page of them
//! in each step. It only reads the log, and its progress is not stored.
//!
//! An offset in the log is the number of deltas before that point. So `.deltas` is an offset in a
//! cursor (`acked`, `end`), and a plain count in `outbound()`.

use tidepost_queues::{Result, SteadyTime, Store};

use super::sent_log::{SENT_LOG_PAGE, SentLog};
use crate::server::core::base::Effects;

/// The progress of the search for the first outbound batch that is not void.
#[derive(Default)]
pub(super) struct OldestSearch {
    /// The outbound queue holds only no-ops before this offset.
    no_ops_through: u64,
    /// Whether the search has come to a real delta, or to the end of the log.
    is_done: bool,
}

impl OldestSearch {
    /// Makes the search go on. The caller must call this whenever an ack advances or a batch is
    /// rewritten, because the delta that was found may then have been acked or dropped.
    pub(super) fn resume(&mut self) {
        self.is_done = false;
    }

    /// Passes the next page of void batches, and asks for another turn if there may be more.
    pub(super) fn step(&mut self, log: &SentLog, store: &Store, out: &mut Effects) -> Result<()> {
        let cursors = &log.cursors;
        // `dropped` tallies the unsettled no-ops (those with no outcome yet), and `dropped_acked`
        // the acked ones among them. The difference is in the outbound queue.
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

    /// The time of the oldest outbound batch that is not void, if the search has reached one.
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
