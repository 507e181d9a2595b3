//! Settled deltas stay in the sent log for `keep_sent`, or until space is short. Then the log's floor rises.

use std::time::Duration;

use tidepost_queues::{OriginTables, Result, SentBatch, Store};

use super::outbox::Outbox;
use crate::server::core::base::Env;

/// Batches dropped at a time, and the bytes after which no more are.
const BATCHES: usize = 256;
const BYTES: u64 = 16 << 20;
/// The wait for the next to expire lies between these: so that they go in groups, and so that a
/// suspend is noticed.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

impl Outbox {
    fn oldest_kept(&self, store: &Store) -> Result<Vec<SentBatch>> {
        store.sent_batches(&self.host, self.cursors.floor.deltas, self.cursors.settled.deltas, BATCHES)
    }

    /// When [`Outbox::drop_expired`] next has something to do.
    pub(crate) fn due(&self) -> Option<Duration> {
        (self.cursors.floor != self.cursors.settled).then_some(self.expire_at)
    }

    /// Makes it look again, since the settings have changed.
    pub(crate) fn reconsider_kept(&mut self) {
        self.expire_at = Duration::ZERO;
    }

    pub(crate) fn drop_expired(&mut self, tables: &mut OriginTables, env: &Env) -> Result<()> {
        if self.due().is_none_or(|due| due > env.elapsed()) {
            return Ok(());
        }
        for batch in self.oldest_kept(tables)? {
            let left =
                env.settings.keep_sent.saturating_sub(env.steady().since(batch.settled_at.unwrap_or(batch.time)));
            if !left.is_zero() {
                self.expire_at = env.elapsed() + left.clamp(SHORTEST_WAIT, LONGEST_WAIT);
                break;
            }
            tables.drop_sent(&self.host, &batch, &mut self.cursors)?;
        }
        Ok(())
    }

    /// Drops the oldest, whatever their age, and tells whether there were any.
    pub(crate) fn drop_oldest_kept(&mut self, tables: &mut OriginTables) -> Result<bool> {
        let (floor, kept) = (self.cursors.floor, self.oldest_kept(tables)?);
        for batch in kept.iter().take_while(|batch| (batch.start() - floor).bytes < BYTES) {
            tables.drop_sent(&self.host, batch, &mut self.cursors)?;
        }
        Ok(!kept.is_empty())
    }
}
