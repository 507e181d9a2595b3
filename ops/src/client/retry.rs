//! Sends a request again and again, for as long as its obstacle may pass by itself: a server that
//! restarts, a full queue or disk, or another command that has a stopped server's data open.
//!
//! A request that had no answer may have taken effect, so callers pass only reads and writes with
//! an idempotency key. A stopped server's data is released between tries, so that the server can be
//! started.

use std::time::{Duration, Instant};

use anyhow::Result;
use axum::http::{Response, StatusCode};
use bytes::Bytes;

use super::call::{Call, check_success};
use super::connect::Locked;
use super::http::NoAnswer;
use super::{Client, POLL, RETRY_TIMEOUT};
use crate::base::output::tell;

/// How long a server that has died gets to come back, before the command opens its data itself.
const RESTART_GRACE: Duration = Duration::from_secs(5);
/// The pause between tries is a tenth of the time waited so far, from [`POLL`] up to this.
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// The user is told of a wait once it has lasted this long.
const REPORT_AFTER: Duration = Duration::from_secs(2);

/// What a request waits for, and for how long.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RetryPolicy {
    /// Wait for a server that is away, for up to [`RETRY_TIMEOUT`].
    WhileAway,
    /// Wait without limit for a server that is away, full or locked.
    Endless,
}

impl Client {
    /// Sends a request that is safe to repeat, until `policy` sees no more use in waiting.
    pub(crate) async fn send_with_policy(
        &mut self,
        call: Call,
        policy: RetryPolicy,
    ) -> Result<Response<Bytes>> {
        let request = call.build()?;
        let mut failing_since = None;
        let mut away_since = None;
        let mut has_reported = false;
        loop {
            let result = self.attempt(request.clone()).await;
            let is_away = self.is_away(&result);
            let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
            let waits = match policy {
                RetryPolicy::WhileAway => is_away && waited <= RETRY_TIMEOUT,
                RetryPolicy::Endless => is_away || is_busy(&result),
            };
            if !waits {
                return result;
            }
            if waited >= REPORT_AFTER
                && !has_reported
                && let Err(why) = result.and_then(|response| check_success(&response))
            {
                tell!("waiting: {why}");
                has_reported = true;
            }
            self.release().await?;
            tokio::time::sleep((waited / 10).clamp(POLL, MAX_PAUSE)).await;
            if !is_away {
                away_since = None;
                continue;
            }
            // A server that has just died may be restarting. Opening its data now would get in its
            // way, so it is given `RESTART_GRACE` to come back.
            let away_since = away_since.get_or_insert_with(Instant::now);
            while !self.seems_running() && away_since.elapsed() < RESTART_GRACE {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// Whether the server gave no answer, is not serving, or is behind a proxy that cannot reach
    /// it. A server that this process has opened is never away.
    fn is_away(&self, result: &Result<Response<Bytes>>) -> bool {
        match result.as_ref().map(Response::status) {
            Ok(
                StatusCode::BAD_GATEWAY
                | StatusCode::SERVICE_UNAVAILABLE
                | StatusCode::GATEWAY_TIMEOUT,
            ) => !self.is_offline(),
            Ok(_) => false,
            Err(error) => error.is::<NoAnswer>(),
        }
    }
}

/// Whether the request did nothing, for want of room or because another command has the data open.
fn is_busy(result: &Result<Response<Bytes>>) -> bool {
    match result.as_ref().map(Response::status) {
        Ok(
            StatusCode::TOO_MANY_REQUESTS
            | StatusCode::INSUFFICIENT_STORAGE
            | StatusCode::REQUEST_TIMEOUT,
        ) => true,
        Ok(_) => false,
        Err(error) => error.is::<Locked>(),
    }
}
