//! Asking for the next page of something that is followed, through restarts of the server.

use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;

use crate::base::failure::PipeClosed;
use crate::base::output::{self, tell};
use crate::client::{Call, Client, NoAnswer, succeeded};

/// How long the server holds a request, and after how long no answer means a dead connection.
const WAIT: &str = "20s";
const SILENCE: Duration = Duration::from_secs(90);
const RETRY: Duration = Duration::from_millis(200);

pub(crate) struct Pages {
    follows: bool,
    /// Whether the last page reached the end, so that the next one is to be waited for.
    pub(crate) is_up_to_date: bool,
    /// Whether a 404 is waited out too.
    pub(crate) may_be_missing: bool,
}

impl Pages {
    pub(crate) fn new(follows: bool) -> Self {
        Self { follows, is_up_to_date: false, may_be_missing: false }
    }

    /// `path` has a query already.
    pub(crate) async fn next(&self, client: &mut Client, path: &str) -> Result<Response<Bytes>> {
        if !self.follows {
            return client.send_resuming(Call::new(Method::GET, path)).await;
        }
        tokio::select! {
            response = self.insist(client, path) => response,
            () = output::closed() => Err(PipeClosed.into()),
        }
    }

    async fn insist(&self, client: &mut Client, path: &str) -> Result<Response<Bytes>> {
        let (path, mut has_told) =
            (if self.is_up_to_date { format!("{path}&wait={WAIT}") } else { path.into() }, false);
        // Holding a stopped server's data would keep it from starting.
        if self.is_up_to_date && std::mem::take(&mut client.may_open) {
            client.rest().await?;
        }
        let is_passing =
            |status| [502, 503, 504].contains(&StatusCode::as_u16(&status)) || (self.may_be_missing && status == 404);
        loop {
            let trouble = match tokio::time::timeout(SILENCE, client.send(Call::new(Method::GET, &path))).await {
                Ok(Ok(response)) if is_passing(response.status()) => succeeded(&response),
                Ok(Err(error)) if error.is::<NoAnswer>() => Err(error),
                Ok(answer) => return answer,
                Err(_) => Err(anyhow!("the server gave no answer in {SILENCE:?}")),
            };
            if let (Err(why), false) = (trouble, std::mem::replace(&mut has_told, true)) {
                tell!("waiting: {why}");
            }
            client.may_open = false;
            client.rest().await?;
            tokio::time::sleep(RETRY).await;
        }
    }
}
