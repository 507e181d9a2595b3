//! Streams that expire. Only the host's clock decides that, and it then queues a delete like any
//! other, so a replay needs no clock and followers need none at all.

use std::time::Duration;

use tidepost_queues::Result;
use tidepost_wire::{Change, Condition, Delta, Expiry, Life, Place, Records, StreamName, StreamRef, Timestamp};

use super::context::Context;
use super::{Core, Mode};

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

/// Takes note that a stream hosted here is written or read now. No verdict depends on it, so it may use the clock.
pub(super) fn used(cx: &mut Context, stream: &StreamName, life: &Life) -> Result<()> {
    life.expiry.map_or(Ok(()), |expiry| cx.store.extend_deadline(stream, expiry.deadline(cx.now.wall)))
}

/// Takes note of a read.
pub(super) fn renew(cx: &mut Context, stream: &StreamName) -> Result<()> {
    let life = cx.store.stream_state(&stream.at(cx.name()))?.life;
    life.map_or(Ok(()), |life| used(cx, stream, &life))
}

impl Core {
    pub(super) fn renew(&mut self, stream: StreamRef) -> Result<()> {
        match self.peers.get_mut(&stream.host) {
            Some(host) if host.queues.is_meshed && host.exchange().is_none() => self.mesh.renew(&self.cx, &stream),
            Some(host) => host.queues.renewals.add(stream.name),
            None if stream.host == *self.cx.name() && self.mode != Mode::Inspect => renew(&mut self.cx, &stream.name)?,
            None => {}
        }
        Ok(())
    }

    /// With no links, no follower could tell of its reads.
    fn may_expire(&self) -> bool {
        self.has_links() && !self.cx.store.paused() && self.cx.is_ordering
    }

    /// How much longer a stream is spared whose readers could not be heard before this start.
    fn grace(&self, idle: Duration, deadline: Timestamp) -> Duration {
        let running_for = self.cx.elapsed() - self.started.elapsed;
        if deadline > self.started.wall.after(idle) {
            return Duration::ZERO;
        }
        let for_followers = match self.all_linked_at {
            Some(linked) => (linked + FIRST_WORDS).saturating_sub(self.cx.elapsed()),
            None => running_for.max(AGAIN),
        };
        idle.saturating_sub(running_for).max(for_followers).min(GRACE.saturating_sub(running_for))
    }

    pub(super) fn expiry_due(&self) -> Option<Duration> {
        let first = self.cx.store.first_alarm().filter(|_| self.may_expire())?;
        Some(self.cx.elapsed() + first.since(self.cx.now.wall).min(LONGEST_WAIT))
    }

    pub(super) fn expire_streams(&mut self) -> Result<()> {
        if !self.may_expire() {
            return Ok(());
        }
        if self.all_linked_at.is_none() && self.peers.values().all(|peer| peer.exchange().is_some()) {
            self.all_linked_at = Some(self.cx.elapsed());
        }
        let now = self.cx.now.wall;
        for name in self.cx.store.rung_alarms(now, ALARMS)? {
            let stream = name.at(self.cx.name());
            let state = self.cx.store.stream_state(&stream)?;
            let (Some(deadline), Some(expiry)) =
                (self.cx.store.deadline(&name)?, state.life.and_then(|life| life.expiry))
            else {
                self.cx.store.clear_deadline(&name)?;
                continue;
            };
            let Place { since, index, .. } = state.mark.place;
            // A write that is queued ahead of the delete saves an idle stream, and no other.
            let (grace, through) = match expiry {
                Expiry::Idle { seconds } => (self.grace(Duration::from_secs(seconds), deadline), index),
                Expiry::At(_) => (Duration::ZERO, u64::MAX),
            };
            let left = deadline.since(now).max(grace);
            if left.is_zero() {
                let expired = vec![Condition::Expired { since, through }];
                self.add_to_lane(&stream, Delta::new(Change::Delete, expired, Records::none()))?;
            }
            self.cx
                .store
                .set_alarm(&name, now.after(if left.is_zero() { AGAIN } else { left.max(Duration::from_millis(1)) }))?;
        }
        Ok(())
    }
}
