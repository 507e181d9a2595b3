//! Telling a host which of its streams have been read here, so that they do not expire as idle.
//!
//! A stream can have a time to live that each write or read renews, and only its *host*, the server
//! that orders its writes, keeps the deadline. Reads of the copy here are collected, and sent to
//! the host in `Renew` frames. Those are not acked, so what was sent shortly before a connection
//! ended is sent again on the next. All of this is in memory, and is lost at a restart.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use tidepost_wire::{StreamName, limits};

use crate::server::core::base::{ConnectionId, Effects, ImmediateFrame};

/// The least time between two frames, so that many reads share one.
const PAUSE: Duration = Duration::from_millis(50);
/// The most streams in each set. A read of a further one is not passed on.
const MOST_STREAMS: usize = 64 * 1024;

/// The reads of one host's streams that are on their way to it.
#[derive(Default)]
pub(crate) struct Renewals {
    /// The streams that have been read since they were last sent.
    unsent: BTreeSet<StreamName>,
    /// The earliest time for the next frame.
    next_at: Duration,
    /// The connection on which the last frames were sent.
    connection: Option<ConnectionId>,
    /// The streams that were sent there in the period that ends at `period_end`.
    sent_in_period: BTreeSet<StreamName>,
    /// The streams that were sent in the period before. Anything older has arrived, because the
    /// connection would otherwise have timed out.
    sent_in_last_period: BTreeSet<StreamName>,
    period_end: Duration,
}

impl Renewals {
    /// Notes a read of the copy of `stream`.
    pub(crate) fn add(&mut self, stream: StreamName) {
        if self.unsent.len() < MOST_STREAMS {
            self.unsent.insert(stream);
        }
    }

    /// When the next frame is to be sent, if there is anything to send.
    pub(crate) fn due(&self) -> Option<Duration> {
        (!self.unsent.is_empty()).then_some(self.next_at)
    }

    /// Sends a frame if one is due. `dead_after` is the connection's timeout.
    pub(crate) fn send(
        &mut self,
        now: Duration,
        out: &mut Effects,
        connection: ConnectionId,
        dead_after: Duration,
    ) {
        // The last frames on the previous connection may have been lost with it.
        if self.connection != Some(connection) {
            self.connection = Some(connection);
            let in_doubt =
                [mem::take(&mut self.sent_in_period), mem::take(&mut self.sent_in_last_period)];
            for stream in in_doubt.into_iter().flatten() {
                self.add(stream);
            }
        }
        if self.period_end <= now {
            self.sent_in_last_period = mem::take(&mut self.sent_in_period);
            self.period_end = now + 2 * dead_after;
        }
        if self.due().is_none_or(|due| due > now) {
            return;
        }
        self.next_at = now + PAUSE;
        let streams: Vec<_> =
            std::iter::from_fn(|| self.unsent.pop_first()).take(limits::PAGE_MARKS).collect();
        let room = MOST_STREAMS.saturating_sub(self.sent_in_period.len());
        self.sent_in_period.extend(streams.iter().take(room).cloned());
        out.send(connection, ImmediateFrame::Renew(streams));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a frame leaves on this connection at this second, with a timeout of ten seconds.
    fn sends(renewals: &mut Renewals, second: u64, connection: u64) -> bool {
        let mut out = Effects::default();
        renewals.send(
            Duration::from_secs(second),
            &mut out,
            ConnectionId(connection),
            Duration::from_secs(10),
        );
        out.next_action().is_some()
    }

    #[test]
    fn a_read_is_sent_again_on_a_new_connection_only_while_it_may_have_been_lost() {
        let mut renewals = Renewals::default();
        renewals.add("notes".parse().unwrap());
        assert!(sends(&mut renewals, 0, 1));
        assert!(!sends(&mut renewals, 1, 1));
        assert!(sends(&mut renewals, 2, 2));
        assert!(!sends(&mut renewals, 21, 2));
        assert!(!sends(&mut renewals, 42, 2));
        assert!(!sends(&mut renewals, 43, 3));
    }
}
