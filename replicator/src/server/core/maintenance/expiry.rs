//! Deleting the streams hosted here that have expired.
//!
//! Only a stream's *host*, the one server that orders its writes, decides that it has expired. The
//! host then queues a conditional delete like any other write, so neither a follower nor a replay
//! of the host's inbound queue needs a clock. A time to live runs on the steady clock, which
//! ignores steps of the wall clock. A fixed time of expiry runs on the wall clock.
//!
//! The store keeps a *deadline* for each such stream, which every use moves on, and an *alarm*,
//! which is when [`StreamExpiry`] next checks it. A stream may expire late, but never early.

use std::time::Duration;

use tidepost_queues::{HostTables, Result, SteadyTime, Store};
use tidepost_wire::{Change, Condition, Delta, Expiry, Place, Records, StreamName};

use super::users::wait_for_users;
use crate::server::core::base::{Effects, Env};
use crate::server::core::host::deadline_from_now;
use crate::server::core::mesh::Mesh;
use crate::server::core::peer::{Peers, refused_as_twin};
use crate::server::core::writes::WritePath;

/// The most alarms that are checked, and the most that are reviewed, in one turn.
const ALARMS_PER_TURN: usize = 256;
/// The time after which a stream is checked again once its delete has been queued. A write that was
/// queued first may have saved the stream.
const RECHECK: Duration = Duration::from_secs(1);
/// The soonest that an alarm is set for, so that it does not ring again at the same instant.
const SHORTEST_ALARM: Duration = Duration::from_millis(1);
/// The longest time after a start for which an idle stream is spared.
const LONGEST_GRACE: Duration = Duration::from_secs(60);
/// The time that a peer gets to report its reads once it has a link.
const TIME_TO_REPORT_READS: Duration = Duration::from_secs(2);
/// The longest sleep while any alarm is set, so that a step of the wall clock is noticed.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// The job that expires streams. All that must survive a restart is in the store.
#[derive(Default)]
pub(crate) struct StreamExpiry {
    review: AlarmReview,
    /// When all peers first had a link at the same time, on the monotonic clock.
    all_linked_at: Option<Duration>,
}

impl StreamExpiry {
    /// When [`StreamExpiry::step`] next has something to do.
    pub(crate) fn due(store: &Store, env: &Env, peers: &Peers) -> Option<Duration> {
        let first = store.first_alarm().filter(|_| may_expire(store, env))?;
        let due = env.elapsed() + first.since(env.steady()).min(LONGEST_SLEEP);
        Some(refused_as_twin(&peers.present, env).map_or(due, |twin| due.max(twin.until)))
    }

    /// Checks the streams whose alarms have rung, and queues a delete for each that has expired.
    pub(crate) fn step(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        path: &mut WritePath<'_>,
        mesh: &Mesh,
    ) -> Result<()> {
        // A twin is a second running copy of this server's directory. If this copy is the refused
        // one, its delete would begin a second history, like any other write of its own.
        if !may_expire(store, env) || refused_as_twin(&path.peers.present, env).is_some() {
            return Ok(());
        }
        if self.all_linked_at.is_none()
            && path.peers.present.values().all(|peer| peer.exchange().is_some())
        {
            self.all_linked_at = Some(env.elapsed());
        }
        self.review.step(&mut store.host(), env, out)?;
        for name in store.host().take_due_alarms(env.steady(), ALARMS_PER_TURN)? {
            self.check(store, env, out, path, mesh, &name)?;
        }
        Ok(())
    }

    /// Queues a delete if the stream has expired, and either sets its next alarm or clears it.
    fn check(
        &self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        path: &mut WritePath<'_>,
        mesh: &Mesh,
        name: &StreamName,
    ) -> Result<()> {
        let stream = name.at(env.name());
        let state = store.stream_state(&stream)?;
        let expiry = state.life.and_then(|life| life.expiry);
        let (Some(deadline), Some(expiry)) = (store.deadline(name)?, expiry) else {
            return store.host().clear_deadline(name);
        };
        let time_left = match expiry {
            Expiry::At(time) => time.since(env.now.wall),
            Expiry::Idle { seconds } => {
                let own = self.idle_time_left(env, Duration::from_secs(seconds), deadline);
                if own.is_zero() {
                    wait_for_users(store, env, out, path.peers, mesh, name, deadline)?
                } else {
                    own
                }
            }
        };
        if !time_left.is_zero() {
            return store.host().set_alarm(name, env.steady().after(time_left.max(SHORTEST_ALARM)));
        }
        path.add(store, env, out, &stream, expiring_delete(expiry, state.mark.place))?;
        store.host().set_alarm(name, env.steady().after(RECHECK))
    }

    /// How long a stream with the time to live `ttl` still has, apart from any wait for the peers
    /// that use it to report their reads and writes.
    fn idle_time_left(&self, env: &Env, ttl: Duration, deadline: SteadyTime) -> Duration {
        let until_deadline = deadline.since(env.steady());
        let was_used_since_start = deadline > env.clock.started_at().after(ttl);
        if was_used_since_start {
            return until_deadline;
        }
        until_deadline.max(grace_left(ttl, env.opened_at, self.all_linked_at, env.elapsed()))
    }
}

/// Whether streams may expire now. Without links, no follower could report its reads. A server that
/// is paused, or that orders no writes because it is recovering lost data, could not apply the
/// delete.
fn may_expire(store: &Store, env: &Env) -> bool {
    env.has_links() && !store.paused() && store.is_ordering()
}

/// How much longer an idle stream is spared after a start, because nobody could read it while the
/// server was down. The stream gets its time to live again, and time for all peers to link and
/// report their reads, up to [`LONGEST_GRACE`]. The moments are on the monotonic clock.
fn grace_left(
    ttl: Duration,
    opened_at: Duration,
    all_linked_at: Option<Duration>,
    now: Duration,
) -> Duration {
    let running_for = now - opened_at;
    let for_peers = match all_linked_at {
        Some(linked_at) => (linked_at + TIME_TO_REPORT_READS).saturating_sub(now),
        // The waits double for as long as some peer has no link.
        None => running_for.max(RECHECK),
    };
    let for_local_readers = ttl.saturating_sub(running_for);
    for_local_readers.max(for_peers).min(LONGEST_GRACE.saturating_sub(running_for))
}

/// The delete that expires a stream whose history ends at `head`. It does nothing to a stream that
/// has been recreated meanwhile.
fn expiring_delete(expiry: Expiry, head: Place) -> Delta {
    // A write that is queued ahead of the delete saves an idle stream, but not one whose fixed time
    // has come.
    let through = match expiry {
        Expiry::Idle { .. } => head.index,
        Expiry::At(_) => u64::MAX,
    };
    let condition = Condition::Expired { since: head.since, through };
    Delta::new(Change::Delete, vec![condition], Records::none())
}

/// A pass over all alarms, made at each start and after each step of the wall clock. Alarms are on
/// the steady clock, so the pass brings forward those whose fixed times have come nearer.
#[derive(Default)]
struct AlarmReview {
    /// The clock's count of steps when the pass began, or `None` before the first pass.
    clock_steps: Option<u64>,
    /// The last alarm that the pass has seen.
    after: Option<(SteadyTime, StreamName)>,
    has_ended: bool,
}

impl AlarmReview {
    /// Reviews the next page of alarms, and starts over if the wall clock has been stepped.
    fn step(&mut self, tables: &mut HostTables, env: &Env, out: &mut Effects) -> Result<()> {
        let clock_steps = Some(env.clock.steps());
        if self.clock_steps != clock_steps {
            *self = Self { clock_steps, after: None, has_ended: false };
        }
        if self.has_ended {
            return Ok(());
        }
        let mut alarms = tables.alarms_after(self.after.as_ref(), ALARMS_PER_TURN)?;
        for (alarm, name) in &alarms {
            let life = tables.stream_state(&name.at(env.name()))?.life;
            if let Some(fixed @ Expiry::At(_)) = life.and_then(|life| life.expiry) {
                let deadline = deadline_from_now(env, fixed);
                if deadline.after(RECHECK) < *alarm {
                    tables.set_alarm(name, deadline)?;
                }
            }
        }
        self.has_ended = alarms.len() < ALARMS_PER_TURN;
        self.after = alarms.pop();
        out.work_again_if(!self.has_ended);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::Timestamp;

    use super::*;

    /// The grace in seconds, for a server that opened at second 100.
    fn grace(ttl: u64, all_linked_at: Option<u64>, now: u64) -> u64 {
        let seconds = Duration::from_secs;
        grace_left(seconds(ttl), seconds(100), all_linked_at.map(seconds), seconds(now)).as_secs()
    }

    #[test]
    fn a_stream_gets_its_time_to_live_again_after_a_start() {
        assert_eq!(grace(10, Some(100), 100), 10);
        assert_eq!(grace(10, Some(100), 107), 3);
        assert_eq!(grace(10, Some(100), 110), 0);
    }

    #[test]
    fn the_last_peer_to_link_gets_time_to_report_its_reads() {
        assert_eq!(grace(1, None, 100), 1);
        assert_eq!(grace(1, None, 108), 8);
        assert_eq!(grace(1, Some(120), 120), 2);
        assert_eq!(grace(1, Some(120), 122), 0);
    }

    #[test]
    fn the_grace_ends_a_minute_after_the_start() {
        assert_eq!(grace(3600, Some(100), 100), 60);
        assert_eq!(grace(1, None, 150), 10);
        assert_eq!(grace(3600, None, 160), 0);
    }

    #[test]
    fn a_later_write_saves_only_a_stream_that_expires_when_idle() {
        let head = Place { since: 3, index: 9, version: 5 };
        let idle = expiring_delete(Expiry::Idle { seconds: 1 }, head);
        assert_eq!(idle.conditions(), [Condition::Expired { since: 3, through: 9 }]);
        let fixed = expiring_delete(Expiry::At(Timestamp(1)), head);
        assert_eq!(fixed.conditions(), [Condition::Expired { since: 3, through: u64::MAX }]);
    }
}
