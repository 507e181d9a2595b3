//! The reads here of streams that expire when idle, on their way to the host.

use std::collections::BTreeSet;
use std::time::Duration;

use tidepost_wire::{Frame, StreamName, limits};

use crate::protocol::ConnectionId;
use crate::protocol::context::Context;

/// The least time between two frames.
const PAUSE: Duration = Duration::from_millis(50);
/// The streams that are remembered while the link is down.
const STREAMS: usize = 64 * 1024;

#[derive(Default)]
pub(crate) struct Renewals {
    streams: BTreeSet<StreamName>,
    next_at: Duration,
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

    pub(crate) fn send(&mut self, cx: &mut Context, connection: ConnectionId) {
        if self.due().is_some_and(|due| due <= cx.elapsed()) {
            self.next_at = cx.elapsed() + PAUSE;
            let streams = std::iter::from_fn(|| self.streams.pop_first()).take(limits::PAGE_MARKS);
            cx.send(connection, Frame::Renew(streams.collect()));
        }
    }
}
