//! Reads a request's whole body, within limits on its size, its pauses, and the memory of all
//! bodies.
//!
//! A client must not be able to tie up the server by sending slowly or by promising much. So memory
//! is reserved only as the bytes arrive, and only so many bodies may be slow at once. A body that
//! is refused has had no effect. The token's permission is checked again once the body is in, since
//! the token may have been removed meanwhile.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use http_body_util::BodyExt;
use tidepost_wire::{RecordsError, limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::access::Access;
use super::parts;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;

/// The longest pause in a body with a `Content-Length`, whose sender has all of it at hand.
const PAUSE: Duration = Duration::from_secs(10);
/// The longest pause in a chunked body, whose sender may still be producing it.
const CHUNKED_PAUSE: Duration = Duration::from_secs(30);
/// A body is slow once it has fallen this far behind a pace of [`BRISK_BYTES_PER_S`].
const SLOW_AFTER: Duration = Duration::from_secs(10);
/// The pace that a body must keep up in order not to count as slow.
const BRISK_BYTES_PER_S: u64 = 1024;
/// A slow body can hold its connection for days, so slow bodies get only a quarter of the API's
/// connections.
const SLOW_BODIES: usize = 1024;
/// A buffer up to this size is not counted against the memory for bodies, so that large uploads
/// cannot shut out an operator's request. The limit on connections bounds such buffers.
const SMALL_BYTES: usize = 16 << 10;
/// A body's buffer grows to at most this many times what has come, so it is seldom copied.
const GROWTH: usize = 4;

/// What is left of [`SLOW_BODIES`] in this process.
static SLOW_PERMITS: Semaphore = Semaphore::const_new(SLOW_BODIES);

/// A whole body, and its share of the memory for bodies. The handler must keep the share until it
/// answers.
pub(crate) struct Body(pub(crate) Bytes, pub(crate) Option<OwnedSemaphorePermit>);

impl FromRequest<Arc<Server>> for Body {
    type Rejection = Problem;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        let body = read(&parts.headers, body, &server.body_memory, &SLOW_PERMITS).await?;
        Access::check_again(&parts)?;
        Ok(body)
    }
}

async fn read(
    headers: &HeaderMap,
    mut body: axum::body::Body,
    body_memory: &Arc<Semaphore>,
    slow_permits: &Semaphore,
) -> Result<Body, Problem> {
    let declared =
        parts::text(headers, "content-length").and_then(|length| length.parse::<u64>().ok());
    if declared.is_some_and(|length| length > limits::BODY_BYTES as u64) {
        return Err(RecordsError::TooLarge.into());
    }
    let longest_pause = if declared.is_some() { PAUSE } else { CHUNKED_PAUSE };
    let began = Instant::now();
    let mut buffer = Buffer { bytes: Vec::new(), memory: None };
    let mut slow_permit = None;
    loop {
        let frame = timeout(longest_pause, body.frame())
            .await
            .map_err(|_| paused_too_long(longest_pause))?;
        let cut_short = |_| {
            Problem::bad_request("the body was cut short, so nothing was accepted; send it again")
        };
        let Some(frame) = frame.transpose().map_err(cut_short)? else {
            return Ok(Body(buffer.bytes.into(), buffer.memory));
        };
        let part = frame.into_data().unwrap_or_default();
        let needed = buffer.bytes.len() + part.len();
        if needed > limits::BODY_BYTES {
            return Err(RecordsError::TooLarge.into());
        }
        let earned = Duration::from_secs(needed as u64 / BRISK_BYTES_PER_S);
        if slow_permit.is_none() && began.elapsed() > earned + SLOW_AFTER {
            slow_permit = Some(slow_permits.try_acquire().map_err(|_| too_many_slow())?);
        }
        buffer.make_room(needed, declared, body_memory)?;
        buffer.bytes.extend_from_slice(&part);
    }
}

/// The part of a body that has arrived.
struct Buffer {
    bytes: Vec<u8>,
    /// One permit for each byte of capacity, once the capacity is over [`SMALL_BYTES`].
    memory: Option<OwnedSemaphorePermit>,
}

impl Buffer {
    /// Grows the buffer to hold `needed` bytes, and never far beyond what has arrived, whatever
    /// length was `declared`.
    fn make_room(
        &mut self,
        needed: usize,
        declared: Option<u64>,
        body_memory: &Arc<Semaphore>,
    ) -> Result<(), Problem> {
        if needed <= self.bytes.capacity() {
            return Ok(());
        }
        let most =
            declared.map_or(limits::BODY_BYTES.min(2 * self.bytes.len()), |length| length as usize);
        let capacity = most.min(needed * GROWTH).max(needed);
        if capacity > SMALL_BYTES {
            let counted = self.memory.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
            let more = body_memory.clone().try_acquire_many_owned((capacity - counted) as u32);
            let more = more.map_err(|_| too_busy())?;
            match &mut self.memory {
                Some(memory) => memory.merge(more),
                None => self.memory = Some(more),
            }
        }
        self.bytes.reserve_exact(capacity - self.bytes.len());
        Ok(())
    }
}

fn paused_too_long(longest_pause: Duration) -> Problem {
    let detail = format!(
        "this body may pause for {longest_pause:?} at most; nothing was accepted, so send it again"
    );
    Problem::new(StatusCode::REQUEST_TIMEOUT, detail).counted("slow_client")
}

fn too_many_slow() -> Problem {
    Problem::too_busy(&format!(
        "{SLOW_BODIES} bodies are arriving at under 1 KiB a second, which is the limit; nothing was accepted, so send it again in one piece"
    ))
}

fn too_busy() -> Problem {
    let detail = "the requests in progress hold 256 MiB, which is the limit; nothing was accepted, so send it again";
    Problem::too_busy(detail)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::response::IntoResponse;
    use futures_util::{StreamExt, stream};

    use super::*;
    use crate::http::state::server::BODIES_BYTES;

    const WORD: &str = "word ";
    const TENTH: Duration = Duration::from_millis(100);

    /// Sends a word after each gap, and returns the length that was read or the status of the
    /// refusal.
    async fn trickle(gaps: Vec<Duration>, slow_permits: &Semaphore) -> Result<usize, StatusCode> {
        let words = stream::iter(gaps).then(async |gap| {
            tokio::time::sleep(gap).await;
            Ok::<_, Infallible>(WORD)
        });
        match read(
            &HeaderMap::new(),
            axum::body::Body::from_stream(words),
            &Arc::new(Semaphore::new(BODIES_BYTES)),
            slow_permits,
        )
        .await
        {
            Ok(Body(bytes, _)) => Ok(bytes.len()),
            Err(problem) => Err(problem.into_response().status()),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_may_trickle_for_an_hour_but_its_pauses_are_limited() {
        let permits = Semaphore::new(1);
        assert_eq!(trickle(vec![TENTH; 36_000], &permits).await, Ok(36_000 * WORD.len()));
        assert_eq!(trickle(vec![TENTH, CHUNKED_PAUSE - TENTH], &permits).await, Ok(2 * WORD.len()));
        assert_eq!(
            trickle(vec![TENTH, CHUNKED_PAUSE + TENTH], &permits).await,
            Err(StatusCode::REQUEST_TIMEOUT)
        );
    }

    #[tokio::test]
    async fn a_small_body_is_taken_while_others_hold_all_the_memory() {
        let no_memory = Arc::new(Semaphore::new(0));
        let permits = Semaphore::new(1);
        let headers = HeaderMap::new();
        let of_length = |length| read(&headers, vec![0_u8; length].into(), &no_memory, &permits);
        assert!(of_length(SMALL_BYTES).await.is_ok());
        assert!(of_length(SMALL_BYTES + 1).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn only_so_many_bodies_may_be_slow_and_short_ones_are_not_held_up() {
        let permits = Semaphore::new(1);
        let slow = || trickle(vec![TENTH; 300], &permits);
        let short = async {
            tokio::time::sleep(SLOW_AFTER + PAUSE).await;
            trickle(vec![TENTH; 50], &permits).await
        };
        let (first, second, short) = tokio::join!(slow(), slow(), short);
        let mut both = [first, second];
        both.sort();
        assert_eq!(both, [Ok(300 * WORD.len()), Err(StatusCode::SERVICE_UNAVAILABLE)]);
        assert_eq!(short, Ok(50 * WORD.len()));
        assert_eq!(permits.available_permits(), 1);
    }
}
