//! Works out whether an origin was allowed to discard a delta before its host could ask for it
//! again.
//!
//! The origin is the server that accepted a delta (one write), and the host is the server that
//! orders its stream. After a delta has committed, its origin keeps it for `keep_sent`, or until
//! its disk runs short, so that a host that loses data can take it back. The answer rests on the
//! settings, disk limits and times that the simulator set, and not on what the origin says that it
//! kept. This file asserts nothing itself: `outcomes.rs` asks it whether a missing delta is
//! excused.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::Store;
use tidepost_wire::ServerName;

/// How much older than its true age a server may take something to be. A small step of the wall
/// clock across a restart cannot be told from time that has passed.
pub(crate) const AGE_ERROR: Duration = Duration::from_secs(10);

/// A span of time through which an origin had one duty to keep its deltas. It ends where the next
/// one begins.
struct Period {
    from: Duration,
    /// The age at which a delta may be discarded.
    keeps_for: Duration,
}

/// Where a host that has lost data stands with its latest recovery.
#[derive(Clone, Copy)]
enum Recovery {
    Running,
    EndedAt(Duration),
}

/// How long each origin had to keep its deltas at each time, and when each host that lost data
/// finished asking for them.
#[derive(Default)]
pub(super) struct Retention {
    /// Each origin's periods, oldest first.
    periods: BTreeMap<ServerName, Vec<Period>>,
    /// An entry for each host that has lost data.
    recoveries: BTreeMap<ServerName, Recovery>,
}

impl Retention {
    /// Notes that from `now` on the origin must keep each delta until it is `keeps_for` old.
    pub(super) fn set(&mut self, origin: &ServerName, now: Duration, keeps_for: Duration) {
        let periods = self.periods.entry(origin.clone()).or_default();
        if periods.last().is_none_or(|last| last.keeps_for != keeps_for) {
            periods.push(Period { from: now, keeps_for });
        }
    }

    /// Notes that the host has lost data, and so has yet to recover: to ask its peers for what it
    /// lost.
    pub(super) fn lost(&mut self, host: &ServerName) {
        self.recoveries.insert(host.clone(), Recovery::Running);
    }

    /// Notes when the host's synced store first shows that it waits for no peer any more.
    pub(super) fn audit(&mut self, host: &ServerName, store: &Store, now: Duration) {
        let Some(recovery) = self.recoveries.get_mut(host) else { return };
        let is_running = store.recovering().is_some()
            || store.new_loss().unwrap().is_some()
            || !store.pending_peers().is_empty();
        if is_running {
            *recovery = Recovery::Running;
        } else if let Recovery::Running = recovery {
            *recovery = Recovery::EndedAt(now);
        }
    }

    pub(super) fn is_recovering(&self, host: &ServerName) -> bool {
        matches!(self.recoveries.get(host), Some(Recovery::Running))
    }

    /// Whether the origin was allowed to discard a delta at some time between its submission and
    /// the end of the host's latest recovery.
    pub(super) fn allowed_discarding(
        &self,
        origin: &ServerName,
        host: &ServerName,
        submitted_at: Duration,
    ) -> bool {
        let asked_by = match self.recoveries.get(host) {
            None => return false,
            Some(Recovery::Running) => Duration::MAX,
            Some(Recovery::EndedAt(end)) => *end,
        };
        let periods = self.periods.get(origin).map_or(&[][..], Vec::as_slice);
        let ends = periods.iter().skip(1).map(|next| next.from).chain([Duration::MAX]);
        periods.iter().zip(ends).any(|(period, end)| {
            let expires_at =
                submitted_at.saturating_add(period.keeps_for.saturating_sub(AGE_ERROR));
            expires_at.max(period.from) <= end.min(asked_by)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether south might discard a delta that was submitted at second 100, given its periods as
    /// `(from, keeps_for)` and the end of north's recovery, all in seconds.
    fn allowed(periods: &[(u64, u64)], recovered_at: u64) -> bool {
        let north: ServerName = "north".parse().unwrap();
        let south: ServerName = "south".parse().unwrap();
        let mut retention = Retention::default();
        for &(from, keeps_for) in periods {
            retention.set(&south, Duration::from_secs(from), Duration::from_secs(keeps_for));
        }
        retention
            .recoveries
            .insert(north.clone(), Recovery::EndedAt(Duration::from_secs(recovered_at)));
        retention.allowed_discarding(&south, &north, Duration::from_secs(100))
    }

    #[test]
    fn a_delta_may_go_only_if_it_expired_before_the_recovery_ended() {
        assert!(allowed(&[(0, 60)], 200));
        assert!(!allowed(&[(0, 60)], 120));
    }

    #[test]
    fn a_short_retention_counts_only_between_the_submission_and_the_end_of_the_recovery() {
        assert!(allowed(&[(0, 1000), (150, 0), (151, 1000)], 200));
        assert!(!allowed(&[(0, 0), (50, 1000)], 200));
        assert!(!allowed(&[(0, 1000), (250, 0)], 200));
    }
}
