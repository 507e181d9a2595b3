//! Fetches the pages of records for `tidepost read` and `tidepost feed`.
//!
//! With `--follow` the pages go on for ever: the request for the next one is a long poll, and is
//! repeated through any restart of the server. If the server is stopped, the command reads what is
//! there by opening the server's data itself. It closes that data before it waits, since the server
//! could not start meanwhile.

use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;

use crate::base::failure::PipeClosed;
use crate::base::output::{self, tell};
use crate::client::{Call, Client, NoAnswer, check_success};

/// The most records that are asked for in one page.
pub(crate) const PAGE_RECORDS: u64 = 20_000;

/// How long the server is asked to hold a long poll.
const LONG_POLL: &str = "20s";
/// A request that has had no answer for this long is taken to be on a dead connection.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
/// The pause before a failed request is sent again.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// How the next page is to be asked for. The caller updates the fields after each page.
pub(crate) struct Pager {
    /// Whether the command was given `--follow`.
    follows: bool,
    /// Whether the last page reached the end, so that the next one has to be waited for.
    pub(crate) is_up_to_date: bool,
    /// Whether a command that follows waits for a stream that does not exist yet.
    pub(crate) may_be_missing: bool,
}

impl Pager {
    pub(crate) fn new(follows: bool) -> Self {
        Self { follows, is_up_to_date: false, may_be_missing: false }
    }

    /// Gets the page at `path`, which must have a query already.
    pub(crate) async fn next(&self, client: &mut Client, path: &str) -> Result<Response<Bytes>> {
        if !self.follows {
            return client.send_resuming(Call::new(Method::GET, path)).await;
        }
        tokio::select! {
            response = self.poll(client, path) => response,
            () = output::closed() => Err(PipeClosed.into()),
        }
    }

    /// Asks until there is an answer that waiting would not change.
    async fn poll(&self, client: &mut Client, path: &str) -> Result<Response<Bytes>> {
        let path =
            if self.is_up_to_date { format!("{path}&wait={LONG_POLL}") } else { path.into() };
        if self.is_up_to_date && client.may_open_data {
            // A stopped server gets no new records, so from here on only a running one is asked.
            client.may_open_data = false;
            client.release().await?;
        }
        let mut has_reported = false;
        loop {
            let answer =
                tokio::time::timeout(ANSWER_TIMEOUT, client.send(Call::new(Method::GET, &path)))
                    .await;
            let failure = match answer {
                Ok(Ok(response)) if self.is_transient(response.status()) => {
                    check_success(&response).err()
                }
                Ok(Err(error)) if error.is::<NoAnswer>() => Some(error),
                Ok(answer) => return answer,
                Err(_) => Some(anyhow!("the server gave no answer in {ANSWER_TIMEOUT:?}")),
            };
            if !has_reported && let Some(why) = failure {
                tell!("waiting: {why}");
                has_reported = true;
            }
            client.may_open_data = false;
            client.release().await?;
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn is_transient(&self, status: StatusCode) -> bool {
        match status {
            StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT => true,
            StatusCode::NOT_FOUND => self.may_be_missing,
            _ => false,
        }
    }
}
