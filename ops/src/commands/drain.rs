//! `tidepost queue drain`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::http::Method;
use tidepost_replicator::Mode;
use tidepost_wire::ServerName;

use super::status::{PAUSED, former_peer, link_trouble, server_trouble};
use crate::api::shapes::{QueueEntry, StatusBody};
use crate::client::{Call, Client, parsed};
use crate::failure::NotDone;
use crate::output::{self, count, tell};

const POLL: Duration = Duration::from_millis(25);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// The time beyond the timeout for opening the data and for saying what is left.
const GRACE: Duration = Duration::from_secs(5);
/// The new dead letters that are named.
const NAMED: usize = 10;

pub(super) async fn run(
    client: &mut Client,
    peer: Option<ServerName>,
    timeout: Option<Duration>,
    json: bool,
) -> Result<()> {
    let limit = timeout.map_or(Duration::MAX, |timeout| timeout + GRACE);
    let result = tokio::time::timeout(limit, drain(client, peer, timeout, json)).await;
    result.map_err(|_| {
        NotDone("the server gave no answer in time, so what is left is not known; check that it runs".into())
    })?
}

async fn drain(client: &mut Client, peer: Option<ServerName>, timeout: Option<Duration>, json: bool) -> Result<()> {
    let filter = peer.as_ref().map_or(String::new(), |peer| format!("peer={peer}&"));
    let dead_path = format!("/v1/admin/queue?dead=true&{filter}");
    let mut dead_before = BTreeSet::new();
    let remember = |page: Vec<QueueEntry>| {
        dead_before.extend(page.into_iter().map(|letter| letter.id));
        Ok(())
    };
    client.pages(&dead_path, remember).await?;
    client.open_for(Mode::Serve).await?;
    client.post::<()>(format!("/v1/admin/retry?{filter}")).await?;

    let (status, left) = wait(client, peer.as_ref(), timeout).await?;
    let (mut dead, mut named) = (0, Vec::new());
    let name = |page: Vec<QueueEntry>| {
        for QueueEntry { id, stream, reason, .. } in page.into_iter().filter(|letter| !dead_before.contains(&letter.id))
        {
            dead += 1;
            named.extend((named.len() < NAMED).then(|| format!("{id} for {stream}: {}", reason.unwrap_or_default())));
        }
        Ok(())
    };
    client.pages(&dead_path, name).await?;
    if json {
        output::json(
            &serde_json::json!({ "drained": left.is_empty(), "left": left, "new_dead_letters": dead, "status": status }),
        )?;
    }
    let mut failures = Vec::new();
    if !left.is_empty() {
        failures.push(format!("the queues have not drained:\n  {}", left.join("\n  ")));
    }
    if dead > 0 {
        let letters = count(dead, "dead letter");
        failures
            .push(format!("the drain produced {letters}; see `tidepost queue list --dead`:\n  {}", named.join("\n  ")));
    }
    if !failures.is_empty() {
        return Err(NotDone(failures.join("\n")).into());
    }
    tell!("drained");
    if status.dead_letters > 0 {
        tell!("{} from before; see `tidepost queue list --dead`", count(status.dead_letters, "dead letter"));
    }
    status.broken_streams.iter().for_each(|stream| tell!("{stream} is broken; `tidepost verify {stream}` says why"));
    Ok(())
}

/// Gives the last status, and what was left then.
async fn wait(
    client: &mut Client,
    peer: Option<&ServerName>,
    timeout: Option<Duration>,
) -> Result<(StatusBody, Vec<String>)> {
    let (began, mut told_at) = (Instant::now(), Instant::now());
    loop {
        let status: StatusBody = parsed(&client.send_patiently(Call::new(Method::GET, "/v1/admin/status")).await?)?;
        let left = left(&status, peer);
        // Neither of these will change by waiting.
        let is_stuck = (client.is_offline() && status.paused && status.inbound > 0)
            || (peer.is_none() && left.len() == status.former_peers.len());
        if left.is_empty() || is_stuck || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            return Ok((status, left));
        }
        if told_at.elapsed() >= PROGRESS_EVERY {
            told_at = Instant::now();
            tell!("waiting: {}", left.join("; "));
        }
        tokio::time::sleep(POLL).await;
    }
}

/// What is left, and why.
fn left(status: &StatusBody, only: Option<&ServerName>) -> Vec<String> {
    let mut left = Vec::new();
    if status.inbound > 0 && only.is_none() {
        left.push(format!("{} inbound", count(status.inbound, "delta")));
    }
    for peer in status.peers.iter().filter(|peer| !peer.drained && only.is_none_or(|only| *only == peer.name)) {
        let counts =
            [(peer.outbound, "outbound"), (peer.unsettled, "unsettled"), (peer.follower_lag, "for it to copy")];
        let mut parts: Vec<_> = counts.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("{n} {what}")).collect();
        parts.extend(peer.behind.then(|| "the copies here have not caught up with it".into()));
        left.push(format!(
            "{}: {}",
            peer.name,
            if parts.is_empty() { "still counting".into() } else { parts.join(", ") }
        ));
        left.extend(link_trouble(peer));
    }
    left.extend(status.former_peers.iter().filter(|_| only.is_none()).map(former_peer));
    left.extend(server_trouble(status).filter(|_| !left.is_empty() || !status.current));
    left.extend((status.paused && !left.is_empty()).then(|| PAUSED.into()));
    left
}
