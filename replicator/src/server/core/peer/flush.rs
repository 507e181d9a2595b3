//! Flush requests, by which a host learns that it has all that a peer had queued for it.
//!
//! A stream's *host* is the one server that orders its writes. Before a host expires an idle
//! stream, it must know that no write or read of that stream is still waiting at a peer. So it
//! sends a request with a token, and the peer returns the token once its queued deltas (writes) are
//! acked and its reads are reported. This file keeps both directions for one connection, and the
//! `Exchange` sends the frames. Any frame may arrive twice.

use tidepost_queues::SteadyTime;

/// The flush requests of one connection. A request's token is the asker's steady clock.
#[derive(Default)]
pub(super) struct Flushes {
    /// When this server made its last request.
    asked_at: SteadyTime,
    /// Whether the answer to that request is still to come. No other is made meanwhile.
    is_unanswered: bool,
    /// The peer's newest request, until it is answered.
    request: Option<Request>,
}

/// A request from the peer.
struct Request {
    token: u64,
    /// Where the sent log, the queue of deltas for the peer, ended when the request came, in
    /// deltas.
    end: u64,
}

impl Flushes {
    /// Starts a request and returns its token, unless one is open or was made at `since` or later.
    pub(super) fn ask(&mut self, now: SteadyTime, since: SteadyTime) -> Option<u64> {
        if self.is_unanswered || self.asked_at >= since {
            return None;
        }
        self.asked_at = now;
        self.is_unanswered = true;
        Some(now.0)
    }

    /// Takes the peer's answer. If it is for the last request, returns when that was made.
    pub(super) fn answered(&mut self, token: u64) -> Option<SteadyTime> {
        if token != self.asked_at.0 {
            return None;
        }
        self.is_unanswered = false;
        Some(self.asked_at)
    }

    /// Takes the peer's request, which came when the sent log ended at `end`. A repeat of the open
    /// request, or an older one, changes nothing.
    pub(super) fn requested(&mut self, token: u64, end: u64) {
        if self.request.as_ref().is_none_or(|request| request.token < token) {
            self.request = Some(Request { token, end });
        }
    }

    /// Closes the peer's request and returns its token, once the sent log is `acked` as far as the
    /// request needs and no read waits to be reported.
    pub(super) fn take_answer(&mut self, acked: u64, has_unreported_reads: bool) -> Option<u64> {
        let request =
            self.request.take_if(|request| request.end <= acked && !has_unreported_reads)?;
        Some(request.token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_request_is_open_at_a_time_and_only_its_own_token_answers_it() {
        let mut flushes = Flushes::default();
        assert_eq!(flushes.ask(SteadyTime(20), SteadyTime(10)), Some(20));
        assert_eq!(flushes.answered(19), None);
        assert_eq!(flushes.ask(SteadyTime(40), SteadyTime(30)), None);
        assert_eq!(flushes.answered(20), Some(SteadyTime(20)));
        assert_eq!(
            flushes.ask(SteadyTime(40), SteadyTime(20)),
            None,
            "the last request covers that time"
        );
        assert_eq!(flushes.ask(SteadyTime(40), SteadyTime(30)), Some(40));
    }

    #[test]
    fn a_request_is_answered_once_after_what_was_queued_before_it() {
        let mut flushes = Flushes::default();
        flushes.requested(7, 100);
        flushes.requested(7, 200);
        flushes.requested(6, 0);
        assert_eq!(flushes.take_answer(99, false), None);
        assert_eq!(flushes.take_answer(100, true), None);
        assert_eq!(flushes.take_answer(100, false), Some(7));
        assert_eq!(flushes.take_answer(100, false), None);
    }
}
