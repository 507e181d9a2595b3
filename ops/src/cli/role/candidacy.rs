//! The requests that a worker, one `tidepost role run` process, sends to the server to win and keep
//! a role, which is a named lock with a lease. The worker sends heartbeats while it stands by and
//! while it holds the role, until that is lost or released. Nothing here starts or ends the
//! worker's command.
//!
//! A lease is timed from when the heartbeat that won or renewed it was sent. So by the worker's
//! clock it ends no later than by the server's, however long the answer took.

use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::http::Method;
use data_encoding::HEXLOWER;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::run::RunArgs;
use crate::base::output::tell;
use crate::base::random::random_bytes;
use crate::client::{Call, Client, NoAnswer, parse_json};
use crate::schema::{HeartbeatBody, RoleBody};

/// A request may take a quarter of the lease, and at least this long.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// A request may take a quarter of the lease, and at most this long.
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a worker that leaves keeps trying to tell the server.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause before a failed request is sent again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The server's confirmation that this worker holds the role.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    /// The number of this claim of the role. Each new claim has a higher one.
    pub(super) epoch: u64,
    /// When the heartbeat that was confirmed was sent. The lease runs from here.
    pub(super) sent_at: Instant,
}

/// One try at a role. A worker that has lost the role makes a new candidacy.
pub(super) struct Candidacy<'a> {
    client: &'a mut Client,
    args: &'a RunArgs,
    /// The worker's URL. It has a random id, which tells this candidacy from any other under the
    /// same member name.
    path: String,
    /// Whether the last heartbeat failed. Only the first failure in a row is reported.
    is_failing: bool,
}

/// The result of a request that the server has not refused.
enum Attempt<T> {
    Answered(T),
    /// The server was away or failed, so the request may succeed later.
    Failed(anyhow::Error),
}

impl<'a> Candidacy<'a> {
    pub(super) fn new(client: &'a mut Client, args: &'a RunArgs) -> Result<Self> {
        let id = HEXLOWER.encode(&random_bytes::<16>()?);
        let path = format!("/v1/roles/{}/members/{}?run={id}", args.role, args.member);
        Ok(Self { client, args, path, is_failing: false })
    }

    /// Sends one request. An error is a refusal that trying again would not change.
    async fn attempt<T: DeserializeOwned>(&mut self, call: Call) -> Result<Attempt<T>> {
        let limit = (self.args.lease / 4).clamp(MIN_REQUEST_TIMEOUT, MAX_REQUEST_TIMEOUT);
        let failure = match timeout(limit, self.client.send(call)).await {
            Ok(Ok(response)) => match parse_json(&response) {
                Ok(body) => return Ok(Attempt::Answered(body)),
                Err(error) if response.status().is_server_error() => error,
                Err(error) => return Err(error),
            },
            Ok(Err(error)) if error.is::<NoAnswer>() => error,
            Ok(Err(error)) => return Err(error),
            Err(_) => anyhow!("the server gave no answer in {limit:?}"),
        };
        // The next request looks for the server anew.
        self.client.release().await?;
        Ok(Attempt::Failed(failure))
    }

    /// Sends heartbeats until one is answered. Gives the answer, and when that one was sent.
    async fn heartbeat(&mut self) -> Result<(HeartbeatBody, Instant)> {
        let path = format!("{}&lease={}ms", self.path, self.args.lease.as_millis());
        loop {
            let sent_at = Instant::now();
            match self.attempt(Call::new(Method::PUT, &path)).await? {
                Attempt::Answered(body) => {
                    self.is_failing = false;
                    return Ok((body, sent_at));
                }
                Attempt::Failed(why) => {
                    if !self.is_failing {
                        tell!("waiting: {why}");
                    }
                    self.is_failing = true;
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Sends heartbeats until this worker holds the role, with at least half of the lease left.
    pub(super) async fn stand_by(&mut self) -> Result<Lease> {
        let RunArgs { role, member, lease, .. } = self.args;
        let mut has_reported = false;
        loop {
            let (answer, sent_at) = self.heartbeat().await?;
            if answer.holds
                && let Some(epoch) = answer.role.epoch
            {
                if sent_at.elapsed() < *lease / 2 {
                    return Ok(Lease { epoch, sent_at });
                }
                // Too little of the lease is left to start on, so it is renewed first.
                continue;
            }
            if !has_reported {
                let holder = answer.role.holder.as_deref().unwrap_or("nobody");
                tell!("{member} stands by for {role}, which {holder} holds");
                has_reported = true;
            }
            sleep(Duration::from_millis(answer.next_in_ms).min(*lease)).await;
        }
    }

    /// Renews the lease once a quarter of it has gone. `None` means that the role has been lost.
    pub(super) async fn renew(&mut self, last: Lease) -> Result<Option<Lease>> {
        sleep_until(last.sent_at + self.args.lease / 4).await;
        let (answer, sent_at) = self.heartbeat().await?;
        let still_holds = answer.holds && answer.role.epoch == Some(last.epoch);
        Ok(still_holds.then_some(Lease { sent_at, ..last }))
    }

    /// Tries briefly to release the role and to leave its list of members. If that fails, the
    /// server does both by itself in time.
    pub(super) async fn leave(mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            match self.attempt::<RoleBody>(Call::new(Method::DELETE, &self.path)).await? {
                Attempt::Answered(_) => return Ok(()),
                // The server may have moved since the last heartbeat.
                Attempt::Failed(_) if began.elapsed() < LEAVE_TIMEOUT => sleep(RETRY_PAUSE).await,
                Attempt::Failed(why) => return Err(why),
            }
        }
    }
}
