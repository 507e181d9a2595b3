//! A host's request for all that its peer has queued for it, and the peer's word that it has all arrived.

use tidepost_queues::SteadyTime;

use super::queues::Queues;
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame};

/// Both directions of one connection. A request carries the asker's time, which the answer gives back.
#[derive(Default)]
pub(crate) struct Flushes {
    /// The time of our last request, and whether its answer is still to come.
    asked_at: SteadyTime,
    is_unanswered: bool,
    /// The peer's request that has not been answered yet.
    request: Option<Request>,
}

struct Request {
    token: u64,
    /// Where the sent log ended when the request came, in deltas.
    end: u64,
}

impl Flushes {
    /// Asks, unless a request is under way or one has been made since `time`.
    pub(crate) fn ask(&mut self, env: &Env, out: &mut Effects, connection: ConnectionId, time: SteadyTime) {
        if !self.is_unanswered && self.asked_at < time {
            (self.asked_at, self.is_unanswered) = (env.steady(), true);
            out.send(connection, ImmediateFrame::Flush(self.asked_at.0));
        }
    }

    pub(crate) fn answered(&mut self, queues: &mut Queues, token: u64) {
        if token == self.asked_at.0 {
            self.is_unanswered = false;
            queues.catch_up.flushed(self.asked_at);
        }
    }

    pub(crate) fn requested(&mut self, queues: &Queues, token: u64) {
        // An old request may come again.
        if self.request.as_ref().is_none_or(|request| request.token < token) {
            self.request = Some(Request { token, end: queues.outbox.cursors().end.deltas });
        }
    }

    /// Answers once the host has acked all that was queued at the request, and has been told of every read.
    pub(crate) fn answer_if_done(&mut self, out: &mut Effects, connection: ConnectionId, queues: &Queues) {
        let (acked, has_reads) = (queues.outbox.cursors().acked.deltas, queues.renewals.due().is_some());
        if let Some(request) = self.request.take_if(|request| request.end <= acked && !has_reads) {
            out.send(connection, ImmediateFrame::Flushed(request.token));
        }
    }
}
