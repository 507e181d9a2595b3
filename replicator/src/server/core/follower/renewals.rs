//! The reads here of streams that expire when idle, on their way to the host.
//!
//! They are not acked. So what was sent shortly before a connection ended is sent again on the next one.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use tidepost_wire::{StreamName, limits};

use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame};

/// The least time between two frames.
const PAUSE: Duration = Duration::from_millis(50);
/// The streams that are remembered in each set.
const STREAMS: usize = 64 * 1024;

#[derive(Default)]
pub(crate) struct Renewals {
    streams: BTreeSet<StreamName>,
    next_at: Duration,
    /// What was sent on `connection` in the period that ends at `period_end`, and in the one before.
    sent: [BTreeSet<StreamName>; 2],
    connection: Option<ConnectionId>,
    period_end: Duration,
}

impl Renewals {
    pub(crate) fn add(&mut self, stream: StreamName) {
        if self.streams.len() < STREAMS {
            self.streams.insert(stream);
        }
    }

    pub(crate) fn due(&self) -> Option<Duration> {
        (!self.streams.is_empty()).then_some(self.next_at)
    }

    /// A connection that has carried nothing for `dead_after` ends.
    pub(crate) fn send(&mut self, env: &Env, out: &mut Effects, connection: ConnectionId, dead_after: Duration) {
        if self.connection.replace(connection) != Some(connection) {
            mem::take(&mut self.sent).into_iter().flatten().for_each(|stream| self.add(stream));
        }
        if self.period_end <= env.elapsed() {
            self.sent[1] = mem::take(&mut self.sent[0]);
            self.period_end = env.elapsed() + 2 * dead_after;
        }
        if self.due().is_some_and(|due| due <= env.elapsed()) {
            self.next_at = env.elapsed() + PAUSE;
            let streams: Vec<_> = std::iter::from_fn(|| self.streams.pop_first()).take(limits::PAGE_MARKS).collect();
            let room = STREAMS.saturating_sub(self.sent[0].len());
            self.sent[0].extend(streams.iter().take(room).cloned());
            out.send(connection, ImmediateFrame::Renew(streams));
        }
    }
}
