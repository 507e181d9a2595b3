//! Computes the `Stream-Cursor` of Durable Streams, the protocol of `/v1/stream`. The cursor keeps
//! an HTTP cache from giving a live (long-polling or SSE) reader the same answer for ever.
//!
//! A live reader sends the cursor back in its next URL. The cursor counts intervals of time, so
//! readers at one offset share a URL and a cache can collapse their requests. It is always higher
//! than the cursor that was sent, so no reader is given its last answer again. It says nothing of a
//! position in the stream.

use std::time::SystemTime;

/// Intervals are counted from 2024-10-09, given here in seconds since 1970.
const CURSOR_EPOCH_S: u64 = 1_728_432_000;
/// The length of an interval.
const CURSOR_INTERVAL_S: u64 = 20;
/// The most intervals by which a cursor jumps, at random, past one that the reader has sent.
const CURSOR_JUMP: u32 = 180;

/// The cursor for an answer, given the one that the request `sent`.
pub(super) fn live_cursor(sent: Option<&str>) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let interval = now.as_secs().saturating_sub(CURSOR_EPOCH_S) / CURSOR_INTERVAL_S;
    let sent = sent.and_then(|sent| sent.parse::<u64>().ok()).filter(|sent| *sent >= interval);
    sent.map_or(interval, |sent| {
        sent.saturating_add(u64::from(1 + now.subsec_micros() % CURSOR_JUMP))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_is_higher_than_the_one_that_was_sent() {
        let current = live_cursor(None);
        for sent in [0, current, current + 1_000_000] {
            assert!(live_cursor(Some(&sent.to_string())) > sent);
        }
    }
}
