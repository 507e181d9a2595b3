//! One run for a role: the heartbeats from standing by until the role is lost or released.

use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::http::Method;
use data_encoding::HEXLOWER;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::base::output::tell;
use crate::base::random::random_bytes;
use crate::cli::args::RoleRun;
use crate::client::{Call, Client, NoAnswer, parsed};
use crate::schema::{HeartbeatBody, RoleBody};

/// A request is given a quarter of the lease, within these bounds.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);
const MOST_PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(100);

/// The server's word that this run holds the role.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub(super) epoch: u64,
    /// The lease is timed from here, so it ends no later than the server thinks.
    pub(super) sent_at: Instant,
}

pub(super) struct Candidacy<'a> {
    client: &'a mut Client,
    options: &'a RoleRun,
    /// With its run, which no other process has.
    path: String,
    is_in_trouble: bool,
}

impl<'a> Candidacy<'a> {
    pub(super) fn new(client: &'a mut Client, options: &'a RoleRun) -> Result<Self> {
        let (RoleRun { role, member, .. }, run) = (options, HEXLOWER.encode(&random_bytes::<16>()?));
        Ok(Self { client, options, path: format!("/v1/roles/{role}/members/{member}?run={run}"), is_in_trouble: false })
    }

    /// The inner error is one that may pass.
    async fn ask<T: DeserializeOwned>(&mut self, call: Call) -> Result<Result<T>> {
        let patience = (self.options.lease / 4).clamp(LEAST_PATIENCE, MOST_PATIENCE);
        let trouble = match timeout(patience, self.client.send(call)).await {
            Ok(Ok(answer)) if answer.status().is_server_error() => parsed(&answer),
            Ok(Err(error)) if error.is::<NoAnswer>() => Err(error),
            Ok(answer) => return parsed(&answer?).map(Ok),
            Err(_) => Err(anyhow!("the server gave no answer in {patience:?}")),
        };
        self.client.rest().await?;
        Ok(trouble)
    }

    /// Sends heartbeats until one is answered, and gives when that one was sent.
    async fn heartbeat(&mut self) -> Result<(Instant, HeartbeatBody)> {
        let path = format!("{}&lease={}ms", self.path, self.options.lease.as_millis());
        loop {
            let sent_at = Instant::now();
            let answer = self.ask(Call::new(Method::PUT, &path)).await?;
            match (std::mem::replace(&mut self.is_in_trouble, answer.is_err()), answer) {
                (_, Ok(body)) => return Ok((sent_at, body)),
                (false, Err(why)) => tell!("waiting: {why}"),
                (true, Err(_)) => {}
            }
            sleep(RETRY).await;
        }
    }

    pub(super) async fn stand_by(&mut self) -> Result<Grant> {
        let (RoleRun { role, member, lease, .. }, mut has_told) = (self.options, false);
        loop {
            let (sent_at, HeartbeatBody { holds, next_in_ms, role: RoleBody { holder, epoch, .. } }) =
                self.heartbeat().await?;
            match epoch.filter(|_| holds) {
                Some(epoch) if sent_at.elapsed() < *lease / 2 => return Ok(Grant { epoch, sent_at }),
                // Too little of it is left to start on, so it is renewed first.
                Some(_) => continue,
                None if std::mem::replace(&mut has_told, true) => {}
                None => tell!("{member} stands by for {role}, which {} holds", holder.as_deref().unwrap_or("nobody")),
            }
            sleep(Duration::from_millis(next_in_ms).min(*lease)).await;
        }
    }

    /// Renews once a quarter of the lease has gone. `None` means that the role has passed to another.
    pub(super) async fn renew(&mut self, last: Grant) -> Result<Option<Grant>> {
        sleep_until(last.sent_at + self.options.lease / 4).await;
        let (sent_at, body) = self.heartbeat().await?;
        Ok((body.holds && body.role.epoch == Some(last.epoch)).then_some(Grant { sent_at, ..last }))
    }

    /// Tries for a moment to release the role and to leave the roster. The server sees to both in time anyway.
    pub(super) async fn leave(mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            match self.ask::<RoleBody>(Call::new(Method::DELETE, &self.path)).await? {
                // The server may have moved since the last heartbeat.
                Err(_) if began.elapsed() < LEAST_PATIENCE => sleep(RETRY).await,
                left => return left.map(drop),
            }
        }
    }
}
