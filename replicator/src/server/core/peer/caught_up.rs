//! How far a host is known to have had all of one peer's writes and reads.

use std::time::Duration;

use tidepost_queues::SteadyTime;

/// A sign of life overtakes deltas, and gives them this long to show up.
const SETTLE_TIME: Duration = Duration::from_secs(3);

/// How far the host is known to have had all of one peer's writes and reads.
#[derive(Default)]
pub(crate) struct CaughtUp {
    pub(crate) through: SteadyTime,
    /// Only for a peer that cannot be asked to flush.
    sign_of_life: Option<SignOfLife>,
}

struct SignOfLife {
    given_at: SteadyTime,
    noticed_at: SteadyTime,
}

impl CaughtUp {
    /// The peer has answered a flush that was asked for at this time.
    pub(crate) fn flushed(&mut self, asked_at: SteadyTime) {
        self.through = self.through.max(asked_at);
    }

    /// The peer was alive at `heard_at`. That counts once it has settled, and no backlog of the peer's is known of.
    pub(crate) fn infer(&mut self, now: SteadyTime, heard_at: SteadyTime, has_backlog: bool) {
        let has_settled = |sign: &mut SignOfLife| now.since(sign.noticed_at) >= SETTLE_TIME && !has_backlog;
        if let Some(sign) = self.sign_of_life.take_if(has_settled) {
            self.through = self.through.max(sign.given_at);
        }
        if heard_at > self.through {
            self.sign_of_life.get_or_insert(SignOfLife { given_at: heard_at, noticed_at: now });
        }
    }
}
