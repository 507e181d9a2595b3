//! The ages of the history and the kept batches that a peer gives back after a loss.
//!
//! A retention rule may limit the age of records. If that age began again at a recovery, a host
//! would keep all that it got back for a whole term of its rule, however old. The wall clock cannot
//! be trusted to give the age, and neither can a peer, so each only bounds the other. An age may
//! thus end late, but it ends early only if both are wrong.

use std::time::Duration;

use tidepost_queues::SteadyTime;
use tidepost_wire::{Ages, Timestamp};

use crate::server::core::base::Env;

/// The ages in one answer that have yet to be used, in seconds.
pub(super) struct ReturnedAges(std::vec::IntoIter<u64>);

impl ReturnedAges {
    pub(super) fn new(ages: Ages) -> Self {
        Self(ages.0.into_iter())
    }

    /// Splits off the ages of the next `count` runs.
    pub(super) fn take(&mut self, count: usize) -> Self {
        Self::new(Ages(self.0.by_ref().take(count).collect()))
    }

    /// When the next run or batch committed at the latest. `signed` is the time that this host gave
    /// it. It counts as new if the peer has sent no age.
    pub(super) fn next_commit_time(&mut self, env: &Env, signed: Timestamp) -> SteadyTime {
        let by_peer = Duration::from_secs(self.0.next().unwrap_or(0));
        let by_wall_clock = env.now.wall.since(signed);
        env.steady().before(by_peer.min(by_wall_clock))
    }
}
