//! The commands that make one change, and `receipt`, which tells what became of one.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;
use tidepost_replicator::Mode;
use tidepost_wire::{ContentType, DeltaId};
use tokio::time::Instant;

use super::args::Discarding;
use crate::base::failure::NotDone;
use crate::base::output::{self, count, tell};
use crate::base::url::escaped;
use crate::client::{Call, Client, parsed, succeeded};
use crate::schema::contract::RECEIPT_HEADER;
use crate::schema::{Forgotten, Page, ReceiptBody, StreamEntry};

/// How long after the end of `receipt --wait` its answer may come, and the pause after one that came early.
const LATE_ANSWER: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_millis(500);

pub(super) fn stream_call(method: Method, stream: &str) -> Call {
    Call::new(method, format!("/v1/stream/{}", escaped(stream)))
}

/// The receipt of the write that `response` answers.
pub(super) async fn receipt_of(client: &mut Client, response: &Response<Bytes>) -> Result<ReceiptBody> {
    succeeded(response)?;
    if response.status() == StatusCode::ACCEPTED {
        return parsed(response);
    }
    let id =
        response.headers().get(RECEIPT_HEADER).and_then(|id| id.to_str().ok()).context("the answer has no receipt")?;
    parsed(&client.send_patiently(Call::new(Method::GET, format!("/v1/receipts/{}", escaped(id)))).await?)
}

/// What to say of a delta that is on disk and has no outcome yet.
pub(super) fn queued_advice(client: &Client, receipt: &ReceiptBody) -> String {
    let when =
        if client.is_offline() { "once this server runs and can reach the host" } else { "when the host gets to it" };
    let relay = if receipt.state == "relayed" { " and at a relay" } else { "" };
    format!("it is on disk here{relay}, and is applied {when}; see `tidepost receipt {}`", receipt.id)
}

async fn write(client: &mut Client, call: Call, [done, already, noun]: [&str; 3], json: bool) -> Result<()> {
    client.open_for(Mode::Offline).await?;
    let response = client.send(call).await?;
    let receipt = receipt_of(client, &response).await?;
    let stream = &receipt.stream;
    match receipt.state.as_str() {
        _ if json => output::json(&receipt)?,
        "committed" => tell!("{done} {stream}"),
        "duplicate" => tell!("{stream} {already}"),
        _ => tell!("queued the {noun} of {stream}: {}", queued_advice(client, &receipt)),
    }
    Ok(())
}

pub(super) async fn create(client: &mut Client, stream: &str, content_type: &ContentType, json: bool) -> Result<()> {
    let call = stream_call(Method::PUT, stream).header("content-type", content_type);
    write(client, call, ["created", "exists already", "create"], json).await
}

pub(super) async fn close(client: &mut Client, stream: &str, json: bool) -> Result<()> {
    let call = stream_call(Method::POST, stream).header("stream-closed", true);
    write(client, call, ["closed", "is closed already", "close"], json).await
}

pub(super) async fn delete(client: &mut Client, stream: &str, discarding: Discarding, json: bool) -> Result<()> {
    let dry_run = discarding.dry_run;
    if dry_run || discarding.asks() {
        let response =
            client.send(Call::new(Method::GET, format!("/v1/admin/streams?stream={}", escaped(stream)))).await?;
        let here = match response.status() {
            // Only admin.token may list streams.
            StatusCode::NOT_FOUND | StatusCode::FORBIDDEN => None,
            _ => parsed::<Page<StreamEntry>>(&response)?.items.pop(),
        };
        let what = match &here {
            Some(entry) => format!("{} and its {}", entry.stream, count(entry.version, "record")),
            None if response.status() == StatusCode::FORBIDDEN => format!("{stream} if this token may"),
            None => format!("{stream}, of which there is no copy here"),
        };
        if dry_run && json {
            return output::json(&serde_json::json!({ "stream": stream, "dry_run": true, "copy": here }));
        } else if dry_run {
            return output::line(format_args!("would delete {what}, at its host and at every follower"));
        }
        confirm(client, &format!("delete {what}, at its host and at every follower?")).await?;
    }
    write(client, stream_call(Method::DELETE, stream), ["deleted", "is gone already", "delete"], json).await
}

pub(super) async fn receipt(client: &mut Client, id: DeltaId, wait: Option<Duration>, json: bool) -> Result<()> {
    let mut receipt: ReceiptBody = client.get(format!("/v1/receipts/{id}")).await?;
    if let Some(wait) = wait.filter(|_| !client.is_offline()) {
        let deadline = Instant::now() + wait;
        // A server that stops answers early, or not at all.
        while receipt.version.is_none() && receipt.reason.is_none() && Instant::now() < deadline {
            let left = deadline.saturating_duration_since(Instant::now());
            let asked = client.get_resuming(format!("/v1/receipts/{id}?wait={}ms", left.as_millis() + 1));
            let Ok(answer) = tokio::time::timeout(left + LATE_ANSWER, asked).await else { break };
            receipt = answer?;
            if receipt.version.is_none() && receipt.reason.is_none() {
                client.rest().await?;
                tokio::time::sleep_until(deadline.min(Instant::now() + ASK_AGAIN)).await;
            }
        }
    }
    let ReceiptBody { stream, state, version, reason, .. } = &receipt;
    match (version, reason) {
        _ if json => output::json(&receipt)?,
        (Some(version), _) => output::line(format_args!("{id} for {stream}: {state}, at version {version}"))?,
        (_, Some(reason)) => output::line(format_args!("{id} for {stream}: {state}: {reason}"))?,
        (None, None) => output::line(format_args!("{id} for {stream}: {state}, with no outcome yet"))?,
    }
    match (wait, version) {
        (Some(_), None) if reason.is_some() => Err(NotDone(format!("the delta's outcome is: {state}")).into()),
        (Some(_), None) => Err(NotDone("there was no outcome in time; `tidepost status` shows the link".into()).into()),
        _ => Ok(()),
    }
}

pub(super) async fn forget(client: &mut Client, stream: &str, discarding: Discarding, json: bool) -> Result<()> {
    let path = |dry_run| format!("/v1/admin/forget?stream={}&dry_run={dry_run}", escaped(stream));
    let what = |Forgotten { stream, records, broken, followed, .. }: &Forgotten| {
        let then = match (followed, broken.is_some()) {
            (true, false) => {
                "it is still followed, so it is copied anew unless `tidepost peer set --follow` leaves it out"
            }
            (true, true) => {
                "its host's history takes its place, which may lack these records and give their versions to others, \
                 so its readers here must start again"
            }
            (false, _) => "it is no longer both followed and granted, so it does not come back",
        };
        format!("the copy of {stream}, with {}; {then}", count(*records, "record"))
    };
    let mut forgotten: Forgotten = client.post(path(true)).await?;
    if discarding.asks() {
        confirm(client, &format!("this deletes {}. Go on?", what(&forgotten))).await?;
    }
    if !discarding.dry_run {
        client.open_for(Mode::Offline).await?;
        forgotten = client.post(path(false)).await?;
    }
    match discarding.dry_run {
        _ if json => output::json(&forgotten)?,
        true => output::line(format_args!("would delete {}", what(&forgotten)))?,
        false => tell!("deleted {}", what(&forgotten)),
    }
    Ok(())
}

/// Asks on the terminal, and fails unless the answer is yes.
pub(super) async fn confirm(client: &mut Client, question: &str) -> Result<()> {
    client.rest().await?;
    tell!("{question} [y/N]");
    let answer = tokio::task::block_in_place(|| std::io::stdin().lines().next().transpose())?.unwrap_or_default();
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    Ok(())
}
