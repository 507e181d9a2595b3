//! The time through which this server has received all of one peer's writes and reads of the
//! streams that this server *hosts* (orders the writes of).
//!
//! Expiry consults it: a stream is idle only if no peer can still deliver a use of it from before
//! its deadline. A *flush request* asks the peer to answer once it has sent all that it had queued,
//! so an answer proves such a time. A peer that cannot be asked, because it runs an older release
//! or is reached by relay, gives only signs of life, from which the time is inferred. The time is
//! only in memory. It never falls, and starts from zero at each start.

use std::time::Duration;

use tidepost_queues::SteadyTime;

/// How long a sign of life waits before it counts, because it may have overtaken earlier writes.
const GRACE: Duration = Duration::from_secs(3);

/// How far this server has caught up with one peer.
#[derive(Default)]
pub(crate) struct CaughtUp {
    /// All that the peer did before this time is taken to have arrived.
    pub(crate) through: SteadyTime,
    /// The oldest sign of life that does not count yet. Newer ones do not replace it, or a peer
    /// that is heard all the time would never be caught up with.
    sign_of_life: Option<SignOfLife>,
}

/// Evidence that the peer was running and could reach this server.
struct SignOfLife {
    given_at: SteadyTime,
    /// When the grace period began.
    noticed_at: SteadyTime,
}

impl CaughtUp {
    /// Notes that the peer has answered a flush request that was made at `asked_at`.
    pub(super) fn flushed(&mut self, asked_at: SteadyTime) {
        self.through = self.through.max(asked_at);
    }

    /// Notes that the peer was alive at `heard_at`. That counts at a later call, once the grace
    /// period is over and the peer is not known to have a backlog for this server.
    pub(crate) fn infer(&mut self, now: SteadyTime, heard_at: SteadyTime, has_backlog: bool) {
        if let Some(sign) = &self.sign_of_life
            && now.since(sign.noticed_at) >= GRACE
            && !has_backlog
        {
            self.through = self.through.max(sign.given_at);
            self.sign_of_life = None;
        }
        if heard_at > self.through && self.sign_of_life.is_none() {
            self.sign_of_life = Some(SignOfLife { given_at: heard_at, noticed_at: now });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hear_at(caught_up: &mut CaughtUp, ms: u64, has_backlog: bool) -> u64 {
        caught_up.infer(SteadyTime(ms), SteadyTime(ms), has_backlog);
        caught_up.through.0
    }

    #[test]
    fn a_sign_of_life_counts_after_the_grace_period_and_not_during_a_backlog() {
        let mut caught_up = CaughtUp::default();
        assert_eq!(hear_at(&mut caught_up, 1000, false), 0);
        assert_eq!(hear_at(&mut caught_up, 3999, false), 0);
        assert_eq!(hear_at(&mut caught_up, 4000, false), 1000);
        assert_eq!(hear_at(&mut caught_up, 8000, true), 1000);
        assert_eq!(hear_at(&mut caught_up, 9000, false), 4000);
    }

    #[test]
    fn the_time_never_falls() {
        let mut caught_up = CaughtUp::default();
        hear_at(&mut caught_up, 1000, false);
        caught_up.flushed(SteadyTime(2000));
        caught_up.flushed(SteadyTime(1500));
        assert_eq!(hear_at(&mut caught_up, 5000, false), 2000);
    }
}
