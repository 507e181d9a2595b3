//! Streams that expire. Only the host decides that, and it then queues a delete like any other, so a replay needs no
//! clock and followers need none at all. A time to live runs on the steady clock, and a fixed time on the wall clock.

use std::time::Duration;

use tidepost_queues::{Result, SteadyTime};
use tidepost_wire::{Change, Condition, Delta, Expiry, Place, Records, StreamName, StreamRef};

use crate::server::core::host::{deadline_from_now, note_read};
use crate::server::core::peer::refused_as_twin;
use crate::server::core::{Core, Mode};

/// Alarms that are dealt with in one turn.
const ALARMS: usize = 256;
/// An alarm rings again this long after its delete was queued, in case a write came first.
const AGAIN: Duration = Duration::from_secs(1);
/// After a start, a stream that expires when idle gets up to this long for its readers to be heard.
const GRACE: Duration = Duration::from_secs(60);
/// Of that, the time from the last peer's link to its word of reads.
const FIRST_WORDS: Duration = Duration::from_secs(2);
/// So that a change of the wall clock is noticed.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A pass over all alarms, which brings forward those for fixed times that the wall clock has come nearer to.
/// One is made at each start and after each step of the wall clock.
#[derive(Default)]
pub(crate) struct AlarmReview {
    /// The clock's count of steps when the pass began.
    steps: Option<u64>,
    /// The last alarm that it has seen.
    after: Option<(SteadyTime, StreamName)>,
    has_ended: bool,
}

impl Core {
    pub(crate) fn renew(&mut self, stream: StreamRef) -> Result<()> {
        match self.peers.get_mut(&stream.host) {
            Some(host) if host.queues.is_meshed && host.exchange().is_none() => self.mesh.renew(&self.env, &stream),
            Some(host) => host.queues.renewals.add(stream.name),
            None if stream.host == *self.env.name() && self.mode != Mode::Inspect => {
                note_read(&mut self.store.host(), &self.env, &stream.name, &stream.host)?
            }
            None => {}
        }
        Ok(())
    }

    /// With no links, no follower could tell of its reads.
    fn may_expire(&self) -> bool {
        self.has_links() && !self.store.paused() && self.store.is_ordering()
    }

    /// How much longer a stream is spared whose readers could not be heard before this start.
    fn grace(&self, idle: Duration, deadline: SteadyTime) -> Duration {
        let running_for = self.env.elapsed() - self.started.elapsed;
        if deadline > self.env.clock.started_at().after(idle) {
            return Duration::ZERO;
        }
        let for_followers = match self.all_linked_at {
            Some(linked) => (linked + FIRST_WORDS).saturating_sub(self.env.elapsed()),
            None => running_for.max(AGAIN),
        };
        idle.saturating_sub(running_for).max(for_followers).min(GRACE.saturating_sub(running_for))
    }

    /// How long until a stream that expires when idle is looked at again. With zero it has expired.
    fn idle_time_left(&mut self, stream: &StreamName, idle: Duration, deadline: SteadyTime) -> Result<Duration> {
        let left = deadline.since(self.env.steady()).max(self.grace(idle, deadline));
        if left.is_zero() { self.wait_for_users(stream, deadline) } else { Ok(left) }
    }

    fn review_alarms(&mut self) -> Result<()> {
        let review = &mut self.alarm_review;
        if review.steps != Some(self.env.clock.steps()) {
            *review = AlarmReview { steps: Some(self.env.clock.steps()), after: None, has_ended: false };
        }
        if review.has_ended {
            return Ok(());
        }
        let mut alarms = self.store.alarms_after(review.after.as_ref(), ALARMS)?;
        for (alarm, name) in &alarms {
            let expiry = self.store.stream_state(&name.at(self.env.name()))?.life.and_then(|life| life.expiry);
            if let Some(fixed @ Expiry::At(_)) = expiry
                && deadline_from_now(&self.env, fixed).after(AGAIN) < *alarm
            {
                self.store.host().set_alarm(name, deadline_from_now(&self.env, fixed))?;
            }
        }
        review.has_ended = alarms.len() < ALARMS;
        review.after = alarms.pop();
        self.out.work_again_if(!review.has_ended);
        Ok(())
    }

    pub(crate) fn expiry_due(&self) -> Option<Duration> {
        let first = self.store.first_alarm().filter(|_| self.may_expire())?;
        let due = self.env.elapsed() + first.since(self.env.steady()).min(LONGEST_WAIT);
        Some(refused_as_twin(&self.peers, &self.env).map_or(due, |twin| due.max(twin.until)))
    }

    pub(crate) fn expire_streams(&mut self) -> Result<()> {
        // A refused twin's delete would begin a second history, like any other write of its own.
        if !self.may_expire() || refused_as_twin(&self.peers, &self.env).is_some() {
            return Ok(());
        }
        if self.all_linked_at.is_none() && self.peers.values().all(|peer| peer.exchange().is_some()) {
            self.all_linked_at = Some(self.env.elapsed());
        }
        self.review_alarms()?;
        let now = self.env.steady();
        for name in self.store.host().rung_alarms(now, ALARMS)? {
            let stream = name.at(self.env.name());
            let state = self.store.stream_state(&stream)?;
            let (Some(deadline), Some(expiry)) = (self.store.deadline(&name)?, state.life.and_then(|life| life.expiry))
            else {
                self.store.host().clear_deadline(&name)?;
                continue;
            };
            let Place { since, index, .. } = state.mark.place;
            // A write that is queued ahead of the delete saves an idle stream, and no other.
            let (left, through) = match expiry {
                Expiry::Idle { seconds } => {
                    (self.idle_time_left(&name, Duration::from_secs(seconds), deadline)?, index)
                }
                Expiry::At(time) => (time.since(self.env.now.wall), u64::MAX),
            };
            if left.is_zero() {
                let expired = vec![Condition::Expired { since, through }];
                self.add_to_lane(&stream, Delta::new(Change::Delete, expired, Records::none()))?;
            }
            self.store
                .host()
                .set_alarm(&name, now.after(if left.is_zero() { AGAIN } else { left.max(Duration::from_millis(1)) }))?;
        }
        Ok(())
    }
}
