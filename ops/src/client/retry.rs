//! Sending a request again, while what stands in its way may pass by itself.

use std::time::{Duration, Instant};

use anyhow::Result;
use axum::http::{Response, StatusCode};
use bytes::Bytes;

use super::connect::Locked;
use super::{Call, Client, NoAnswer, POLL, RETRY_PATIENCE, succeeded};
use crate::base::output::tell;

/// How long a server that has died gets to come back, before the command opens the directory itself.
const RESTART_PATIENCE: Duration = Duration::from_secs(5);
/// The pause between tries grows from [`POLL`] to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A wait that is shorter than this is not worth a message.
const TELL_AFTER: Duration = Duration::from_secs(2);

/// What a request waits for, and how long.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    /// For a server that is away, up to [`RETRY_PATIENCE`].
    WhileAway,
    /// Also for room in its queue or on its disk, and with no limit.
    Endless,
}

impl Client {
    /// Sends a request that is safe to repeat, until it has an answer that waiting would not change.
    pub(crate) async fn send_insisting(&mut self, call: Call, patience: Patience) -> Result<Response<Bytes>> {
        let request = call.build()?;
        let (mut failing_since, mut away_since, mut has_told) = (None, None, false);
        loop {
            let result = self.attempt(request.clone()).await;
            let (is_away, is_busy) = (self.is_away(&result), is_busy(&result));
            let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
            let waits = match patience {
                Patience::WhileAway => is_away && waited <= RETRY_PATIENCE,
                Patience::Endless => is_away || is_busy,
            };
            if !waits {
                return result;
            }
            if waited >= TELL_AFTER
                && !has_told
                && let Err(why) = result.and_then(|response| succeeded(&response))
            {
                tell!("waiting: {why}");
                has_told = true;
            }
            self.rest().await?;
            tokio::time::sleep((waited / 10).clamp(POLL, LONGEST_PAUSE)).await;
            if !is_away {
                away_since = None;
                continue;
            }
            let away_since = away_since.get_or_insert_with(Instant::now);
            while !self.finds_it_running() && away_since.elapsed() < RESTART_PATIENCE {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// A proxy answers `502` or `504` for a server that is away.
    fn is_away(&self, result: &Result<Response<Bytes>>) -> bool {
        match result.as_ref().map(Response::status) {
            Ok(StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT) => {
                !self.is_offline()
            }
            Ok(_) => false,
            Err(error) => error.is::<NoAnswer>(),
        }
    }
}

/// Whether nothing was done, for want of room or of a turn.
fn is_busy(result: &Result<Response<Bytes>>) -> bool {
    match result.as_ref().map(Response::status) {
        Ok(StatusCode::TOO_MANY_REQUESTS | StatusCode::INSUFFICIENT_STORAGE | StatusCode::REQUEST_TIMEOUT) => true,
        Ok(_) => false,
        Err(error) => error.is::<Locked>(),
    }
}
