//! Streams that expire. Only the host's clock decides that, and it then queues a delete like any
//! other, so a replay needs no clock and followers need none at all.

use std::time::Duration;

use tidepost_queues::Result;
use tidepost_wire::{Change, Condition, Delta, Expiry, Life, Records, StreamName, StreamRef, Timestamp};

use super::context::Context;
use super::{Core, Mode};

/// Alarms that are dealt with in one turn.
const ALARMS: usize = 256;
/// An alarm rings again this long after its delete was queued, in case a write came first.
const AGAIN: Duration = Duration::from_secs(1);
/// After a start, a stream that expires when idle gets up to this long for readers at remotes to be heard.
const GRACE: Duration = Duration::from_secs(60);
/// So that a change of the wall clock is noticed.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Takes note that a stream hosted here was written or read at `time`.
pub(super) fn used(cx: &mut Context, stream: &StreamName, life: &Life, time: Timestamp) -> Result<()> {
    life.expiry.map_or(Ok(()), |expiry| cx.store.extend_deadline(stream, expiry.deadline(time)))
}

/// Takes note of a read.
pub(super) fn renew(cx: &mut Context, stream: &StreamName) -> Result<()> {
    let life = cx.store.stream_state(&stream.at(cx.name()))?.life;
    life.map_or(Ok(()), |life| used(cx, stream, &life, cx.now.wall))
}

impl Core {
    pub(super) fn renew(&mut self, stream: StreamRef) -> Result<()> {
        match self.peers.get_mut(&stream.host) {
            Some(host) => host.queues.renewals.add(stream.name),
            None if stream.host == *self.cx.name() && self.mode != Mode::Inspect => renew(&mut self.cx, &stream.name)?,
            None => {}
        }
        Ok(())
    }

    fn may_expire(&self) -> bool {
        self.mode != Mode::Inspect && !self.stopping && !self.cx.store.paused()
    }

    pub(super) fn expiry_due(&self) -> Option<Duration> {
        let first = self.cx.store.first_alarm().filter(|_| self.may_expire())?;
        Some(self.cx.elapsed() + first.since(self.cx.now.wall).min(LONGEST_WAIT))
    }

    pub(super) fn expire_streams(&mut self) -> Result<()> {
        if !self.may_expire() {
            return Ok(());
        }
        let (now, running_for) = (self.cx.now.wall, self.cx.elapsed() - self.started.elapsed);
        for name in self.cx.store.rung_alarms(now, ALARMS)? {
            let stream = name.at(self.cx.name());
            let state = self.cx.store.stream_state(&stream)?;
            let (Some(deadline), Some(expiry)) =
                (self.cx.store.deadline(&name)?, state.life.and_then(|life| life.expiry))
            else {
                self.cx.store.clear_deadline(&name)?;
                continue;
            };
            let grace = if let Expiry::Idle { seconds } = expiry {
                GRACE.min(Duration::from_secs(seconds))
            } else {
                Duration::ZERO
            };
            let left = deadline.since(now).max(grace.saturating_sub(running_for));
            if left.is_zero() {
                let unchanged = vec![Condition::Unchanged(state.mark.place.index)];
                self.add_to_lane(&stream, Delta::new(Change::Delete, unchanged, Records::none()))?;
            }
            self.cx
                .store
                .set_alarm(&name, now.after(if left.is_zero() { AGAIN } else { left.max(Duration::from_millis(1)) }))?;
        }
        Ok(())
    }
}
