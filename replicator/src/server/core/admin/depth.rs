//! The depth of a queue as the status shows it: its writes (*deltas*), its bytes and its oldest
//! delta's age.
//!
//! Ages are measured on the steady clock, which ignores steps of the wall clock. This file only
//! reads.

use tidepost_queues::{Result, SteadyTime, Store, Tally};

use crate::api::Depth;
use crate::server::core::origin::Outbox;

/// The depth at `now` of a queue whose oldest delta was queued at `oldest`. An empty queue has no
/// age.
pub(super) fn depth_of(tally: Tally, oldest: Option<SteadyTime>, now: SteadyTime) -> Depth {
    let Tally { deltas, bytes } = tally;
    let oldest = oldest.filter(|_| deltas > 0).map(|time| now.since(time));
    Depth { deltas, bytes, oldest }
}

/// The depths of the two queues in a sent log, which holds the deltas accepted here for the streams
/// of one other server, their host.
pub(super) struct SentLogDepths {
    /// The deltas that the host has not acked.
    pub(super) outbound: Depth,
    /// The deltas that the host has acked, and that have no outcome yet.
    pub(super) unsettled: Depth,
}

impl SentLogDepths {
    pub(super) fn of(store: &Store, outbox: &Outbox, now: SteadyTime) -> Result<Self> {
        let cursors = outbox.cursors();
        Ok(Self {
            outbound: depth_of(cursors.outbound(), outbox.oldest_outbound(store)?, now),
            unsettled: depth_of(cursors.unsettled(), outbox.oldest_unsettled(store)?, now),
        })
    }
}
