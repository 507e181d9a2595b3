//! Folds what an *origin*, the server where deltas (writes) were submitted, no longer needs in
//! full once those deltas have left its sent log.
//!
//! While the origin keeps a delta, it keeps its host's signed outcome too, to give both back if the
//! host loses data. Below the log's floor the receipts are folded into runs of numbers. A *lane*,
//! the deltas from one start of this server, is folded as a whole once it lies below the floor and
//! a later lane has a settled delta.

use tidepost_wire::ServerName;

use super::outbox::lanes;
use crate::base::error::Result;
use crate::engine::handle::OriginTables;
use crate::tables::receipts::retire::LaneFolding;

/// The most lanes that one step folds.
const STEP_LANES: usize = 16;

impl OriginTables<'_> {
    /// Takes one step in folding the receipts and lanes below the floor of the sent log for `host`.
    /// Returns whether there may be more to do.
    pub fn fold_below_floor(&mut self, host: &ServerName) -> Result<bool> {
        let cursors = self.outbox_cursors(host)?;
        let floor = cursors.floor.deltas;
        let own_lanes = self.own_lanes(host, 0, STEP_LANES + 1)?;
        for (at, own) in own_lanes.iter().enumerate().take(STEP_LANES) {
            let is_below_floor = own_lanes.get(at + 1).is_some_and(|next| next.start <= floor);
            // A hello lists the lanes from `lane_start` on.
            if !is_below_floor || own.start >= cursors.lane_start {
                let dropped = own.lane.delta(floor.saturating_sub(own.start));
                return self.receipts().fold_signed_range(dropped);
            }
            match self.receipts().fold_lane(own.lane)? {
                LaneFolding::Folded => self.delete(lanes(host).number(own.start)),
                LaneFolding::Partly => return Ok(true),
                LaneFolding::Waiting => return Ok(false),
            }
        }
        Ok(!own_lanes.is_empty())
    }
}
