//! `tidepost status` and `health`.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::cluster::print_members;
use crate::base::output::{self, Listing, age, count, listed, size, tell};
use crate::client::Client;
use crate::cluster::files::{NoCopy, kept_aside};
use crate::config::Config;
use crate::findings;
use crate::schema::{PeerStatusBody, Route, State, StatusBody};

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// Moves to the top of the terminal, and erases all below.
const CLEAR: &[u8] = b"\x1b[H\x1b[J";
/// The API answers once the data is open. After this long, the metrics listener is asked whether that is why.
const START_PATIENCE: Duration = Duration::from_secs(3);
pub(super) const ANSWER_PATIENCE: Duration = Duration::from_secs(10);

async fn fetch(client: &mut Client) -> Result<StatusBody> {
    client.follows = false;
    let starting = client.status_while_starting(START_PATIENCE);
    let status = tokio::select! {
        status = client.get("/v1/admin/status") => status,
        Some(status) = starting => Ok(status),
    };
    match (status, client.home()) {
        (Err(error), Some(home)) if error.is::<NoCopy>() => {
            let (name, findings) =
                (Config::load(home, &[])?.node.name, findings::of_stopped_member(kept_aside(home)).collect());
            Ok(StatusBody { state: State::Stopped, findings, ..StatusBody::starting(name) })
        }
        (status, _) => status,
    }
}

/// For those who must not hang with a frozen server.
pub(super) async fn fetch_promptly(client: &mut Client) -> Result<StatusBody> {
    let patience = if client.finds_it_running() { ANSWER_PATIENCE } else { Duration::MAX };
    let status = tokio::time::timeout(patience, fetch(client)).await;
    status.map_err(|_| anyhow::anyhow!("the server gave no answer in {patience:?}; it may be frozen or overloaded"))?
}

pub(super) async fn run(client: &mut Client, json: bool) -> Result<()> {
    print(&fetch_promptly(client).await?, json)
}

/// It outlasts a restart of the server, and lets go of a stopped one between looks so that it can start.
pub(super) async fn watch(client: &mut Client, json: bool) -> Result<()> {
    let mut status = Ok(fetch_promptly(client).await?);
    // A turn every second would keep cutting the links of a drain that has the data open.
    client.asks_for_turns = false;
    loop {
        client.rest().await?;
        if !json {
            output::bytes(if std::io::stdout().is_terminal() { CLEAR } else { b"\n" })?;
        }
        match &status {
            Ok(status) => print(status, json)?,
            Err(error) => tell!("{error:#}"),
        }
        tokio::select! {
            () = tokio::time::sleep(WATCH_EVERY) => {}
            () = output::closed() => return Ok(()),
        }
        status = fetch_promptly(client).await;
    }
}

/// It opens no data, and a peer's trouble is not this server's. A standby is doing all that it should.
pub(super) async fn health(client: &mut Client, json: bool) -> Result<()> {
    client.check_exists()?;
    let status = if client.finds_it_running() { Some(fetch_promptly(client).await?) } else { None };
    let (state, cluster) = status.map_or((State::Stopped, None), |status| (status.state, status.cluster));
    let is_removed = cluster.is_some_and(|cluster| cluster.state == "removed");
    let is_healthy = matches!(state, State::Ready | State::Standby) && !is_removed;
    match json {
        true => output::json(&serde_json::json!({ "healthy": is_healthy, "state": state }))?,
        false => output::line(state.word())?,
    }
    ensure!(is_healthy, "the server is not ready; `tidepost status` says more");
    Ok(())
}

fn print(status: &StatusBody, json: bool) -> Result<()> {
    if json {
        return output::json(status);
    }
    let since = status.started_at.as_ref().map_or(String::new(), |time| format!(", and was started at {time}"));
    let last_exit = match status.last_exit.as_deref() {
        Some("clean") => "; its last run stopped cleanly",
        Some(_) => "; its last run ended in a crash",
        None => "",
    };
    output::line(format_args!("{} is {}{since}{last_exit}", status.name, status.state.word()))?;
    if let Some(cluster) = &status.cluster {
        print_members(cluster)?;
    } else if status.state == State::Starting {
        return output::line("it is opening its data");
    }
    // A member with no server open has no queues to show.
    if status.time.is_some() {
        status.cluster.iter().try_for_each(|_| output::line(""))?;
        print_queues(status)?;
    }
    if status.findings.is_empty() {
        return output::line("\nnothing is stuck");
    }
    status.findings.iter().try_for_each(|finding| output::line(format_args!("\n{finding}")))
}

fn print_queues(status: &StatusBody) -> Result<()> {
    let free = status.free_bytes.map_or(String::new(), |bytes| format!(", {} free", size(bytes)));
    let (inbound, dead) = (count(status.inbound, "delta"), count(status.dead_letters, "dead letter"));
    let relay = match status.relay_deltas {
        0 => String::new(),
        held => {
            let (bytes, limit) = (size(status.relay_bytes), size(status.relay_limit_bytes));
            format!(", {} kept as a relay ({bytes} of {limit})", count(held, "delta"))
        }
    };
    output::line(format_args!("{inbound} inbound, {dead}{relay}{free}\n"))?;
    let header =
        ["PEER", "LINK", "OUTBOUND", "UNSETTLED", "FOLLOWER LAG", "OLDEST", "PER SECOND", "ACK DELAY", "LIVENESS"];
    let mut listing = Listing::new(header, false);
    listing.page(&status.peers, |peer| {
        let oldest = if peer.waiting() == 0 { "-".into() } else { age(Duration::from_secs(peer.oldest_age_s)) };
        let delay = peer.ack_delay_ms.map_or("-".into(), |ms| format!("{ms:.1} ms"));
        let [unsettled, rate] = [peer.unsettled, peer.drain_per_s].map(|n| n.to_string());
        let relayed = if peer.relayed > 0 { format!(" ({} relayed)", peer.relayed) } else { String::new() };
        let outbound = format!("{}{relayed}", peer.outbound);
        let lag = format!("{}{}", peer.follower_lag, if peer.follower_lag_known { "" } else { "+" });
        [peer.name.to_string(), link(peer), outbound, unsettled, lag, oldest, rate, delay, liveness(peer)]
    })?;
    listing.finish("there are no peers; add one with `tidepost peer add`")?;
    if !status.refused.is_empty() {
        output::line("")?;
        Listing::new(["REFUSED", "COUNT", "THE LAST"], false).page(&status.refused, |refused| {
            [refused.reason.clone(), refused.count.to_string(), refused.last.clone()]
        })?;
    }
    Ok(())
}

/// Where having no link is normal, it says what there is instead.
fn link(peer: &PeerStatusBody) -> String {
    match peer.route {
        Route::Relay if peer.link == "down" && peer.via.is_empty() => "by relay".into(),
        Route::Relay if peer.link == "down" => format!("via {}", listed(&peer.via)),
        Route::Bundle if peer.link == "down" => "by bundle".into(),
        _ => peer.link.clone(),
    }
}

fn liveness(peer: &PeerStatusBody) -> String {
    match peer.heard_s.map(|seconds| age(Duration::from_secs(seconds))) {
        Some(age) if peer.liveness == "live" => format!("live, heard {age} ago"),
        Some(age) => format!("expired, not heard for {age} or more"),
        None => format!("{}, not heard yet", peer.liveness),
    }
}
