//! The expiry of *kept* deltas: writes that were accepted here, have their outcome from the
//! stream's host, and are still in the *sent log*, the stored queue for that host.
//!
//! This server keeps them so that it can give them back to a host that loses data. They are removed
//! when the setting `keep_sent` has passed since their outcome, or earlier when new data needs
//! their space. They lie between the log's `floor` and `settled` cursors. This file raises `floor`,
//! always from the oldest batch on and never past `settled`, so a delta without an outcome is never
//! removed.

use std::time::Duration;

use tidepost_queues::{OriginTables, Result, SentBatch, SteadyTime, Store};

use super::sent_log::SentLog;
use crate::server::core::base::Env;

/// The most batches that one step removes, which bounds its transaction.
const STEP_BATCHES: usize = 256;
/// A step that frees space removes no more batches once it has freed this much.
const STEP_BYTES: u64 = 16 << 20;
/// The shortest wait between two checks, so that batches expire in groups.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
/// The longest wait between two checks, because timers do not run while the machine is suspended.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// The timer for the kept deltas of one sent log.
#[derive(Default)]
pub(super) struct KeptExpiry {
    /// When the oldest kept batch is next checked, on the monotonic clock. Zero means at once.
    check_at: Duration,
    /// When the last batch that gave way to new data had got its outcome. A restart forgets this.
    given_up_through: Option<SteadyTime>,
}

impl KeptExpiry {
    /// When [`KeptExpiry::drop_expired`] next has work, or `None` if nothing is kept.
    pub(super) fn due(&self, log: &SentLog) -> Option<Duration> {
        (log.cursors.floor != log.cursors.settled).then_some(self.check_at)
    }

    /// Has the oldest batch checked at once.
    pub(super) fn hurry(&mut self) {
        self.check_at = Duration::ZERO;
    }

    /// Removes the oldest kept batch, which must exist, because its space is needed. Returns its
    /// size.
    pub(super) fn give_up_oldest(
        &mut self,
        log: &mut SentLog,
        tables: &mut OriginTables,
    ) -> Result<u64> {
        let floor = log.cursors.floor;
        assert!(floor.deltas < log.cursors.settled.deltas, "only a settled batch gives way");
        let batch = tables.sent_batch_after(&log.host, floor.deltas)?;
        tables.drop_sent(&log.host, &batch, &mut log.cursors)?;
        self.given_up_through = batch.settled_at;
        Ok(batch.payload.length())
    }

    /// Whether a batch that would still be kept has given way to new data.
    pub(super) fn is_cut_short(&self, env: &Env) -> bool {
        self.given_up_through.is_some_and(|time| env.steady().since(time) < env.settings.keep_sent)
    }

    /// Removes the batches whose time is up, if a check is due, and sets the next check.
    pub(super) fn drop_expired(
        &mut self,
        log: &mut SentLog,
        tables: &mut OriginTables,
        env: &Env,
    ) -> Result<()> {
        if self.due(log).is_none_or(|due| due > env.elapsed()) {
            return Ok(());
        }
        for batch in oldest_kept(log, tables)? {
            let age = env.steady().since(batch.settled_at.unwrap_or(batch.time));
            let time_left = env.settings.keep_sent.saturating_sub(age);
            if !time_left.is_zero() {
                self.check_at = env.elapsed() + time_left.clamp(SHORTEST_WAIT, LONGEST_WAIT);
                break;
            }
            tables.drop_sent(&log.host, &batch, &mut log.cursors)?;
        }
        log.check_order();
        Ok(())
    }
}

/// Removes the oldest kept batches, whatever their age. Returns whether there were any.
pub(super) fn drop_kept_early(log: &mut SentLog, tables: &mut OriginTables) -> Result<bool> {
    let floor = log.cursors.floor;
    let kept = oldest_kept(log, tables)?;
    for batch in kept.iter().take_while(|batch| (batch.start() - floor).bytes < STEP_BYTES) {
        tables.drop_sent(&log.host, batch, &mut log.cursors)?;
    }
    log.check_order();
    Ok(!kept.is_empty())
}

fn oldest_kept(log: &SentLog, store: &Store) -> Result<Vec<SentBatch>> {
    store.sent_batches(
        &log.host,
        log.cursors.floor.deltas,
        log.cursors.settled.deltas,
        STEP_BATCHES,
    )
}
