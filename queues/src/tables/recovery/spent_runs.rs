//! Deletes the records of recovered runs that can no longer be asked for.
//!
//! A host that has lost data records each run of deltas (writes) that comes back as history, so
//! that those deltas do not commit again if their origin resends them. Applying a resend deletes
//! the record, but most deltas are never resent. Their records are *spent* once the high-water mark
//! of their lane, the numbered deltas from one start of the origin, has passed them all: the mark
//! then keeps a resend out by itself.

use tidepost_wire::LaneId;

use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::RecoveryTables;
use crate::engine::rows::decode_row;

/// The most lanes that one step looks at.
const STEP_LANES: usize = 64;
/// The most rows that one step deletes.
const STEP_ROWS: usize = 2048;

impl RecoveryTables<'_> {
    /// Takes one step of deleting spent records, from the lane `from` on. Returns the lane from
    /// which to go on, if there may be more. No batch may be staged.
    pub fn clear_spent_runs(&mut self, mut from: LaneId) -> Result<Option<LaneId>> {
        assert!(self.staged_count() == 0, "a staged batch may still need its recovered runs");
        let table = || Key::<u64>::new(Table::RecoveredRuns);
        for _ in 0..STEP_LANES {
            // A lane's first row holds the highest number that has come back.
            let first = self.scan_with(table().number(from.0)..table().end(), 1, |key, value| {
                let id =
                    key[1..].try_into().map_err(|_| StoreError::damaged("a recovered lane"))?;
                Ok(LaneId(u64::from_be_bytes(id)).delta(decode_row(key, value)?))
            });
            let Some(highest) = first?.pop() else { return Ok(None) };
            let is_spent = self.lane(highest.lane)?.is_some_and(|lane| {
                lane.admitted >= highest.number && self.host_fifo_share(&lane.origin) == 0
            });
            if is_spent {
                let lane_key = || table().number(highest.lane.0);
                let runs = lane_key().successor()..lane_key().end();
                let keys = self.scan_with(runs, STEP_ROWS, |key, _| Ok(key.to_vec()))?;
                if keys.len() < STEP_ROWS {
                    self.delete(lane_key());
                }
                for key in keys {
                    self.delete(Key::<()>::raw(key));
                }
                return Ok(Some(highest.lane));
            }
            let Some(next) = highest.lane.0.checked_add(1) else { return Ok(None) };
            from = LaneId(next);
        }
        Ok(Some(from))
    }
}
