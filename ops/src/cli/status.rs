//! `tidepost status` and `tidepost health`, which report on one server and change nothing.
//!
//! `status` prints the server's state, its queues of deltas (writes), its links to peers, and its
//! findings, which say what is stuck and what to do about it. It exits 0 whatever it finds.
//! `health` is for probes: its exit status says whether this server itself is working.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::cluster::print_members;
use super::common::status::fetch_status;
use crate::base::listing::Listing;
use crate::base::output::{self, tell};
use crate::base::wording::{age, count, listed, size};
use crate::client::Client;
use crate::schema::{DiskBody, PeerStatusBody, Route, State, StatusBody};

/// The time between two reports of `status --watch`.
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// The escape codes that move to the top of the terminal and erase all below.
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[J";

/// The arguments of `tidepost status`.
#[derive(Debug, Args)]
pub(super) struct StatusArgs {
    /// Show the status again every second
    #[arg(long)]
    watch: bool,
}

pub(super) async fn run(client: &mut Client, args: StatusArgs, json: bool) -> Result<()> {
    let status = fetch_status(client).await?;
    if args.watch { watch(client, status, json).await } else { print(&status, json) }
}

/// Prints the status again and again, through restarts of the server, until nobody reads it. If the
/// server is stopped, the command opens its data for each report and closes it in between, so that
/// the server can start.
async fn watch(client: &mut Client, first: StatusBody, json: bool) -> Result<()> {
    // Asking for the data every second would make a `queue drain` that has it open close it, and
    // its links, each time.
    client.waits_for_lock = false;
    let mut status = Ok(first);
    loop {
        client.release().await?;
        if !json {
            output::bytes(if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { b"\n" })?;
        }
        match &status {
            Ok(status) => print(status, json)?,
            Err(error) => tell!("{error:#}"),
        }
        tokio::select! {
            () = tokio::time::sleep(WATCH_EVERY) => {}
            () = output::closed() => return Ok(()),
        }
        status = fetch_status(client).await;
    }
}

/// Fails unless the server runs and is ready, or is a standby of its cluster. Trouble with a peer
/// does not count, and a stopped server's data is not opened.
pub(super) async fn health(client: &mut Client, json: bool) -> Result<()> {
    client.check_exists()?;
    let status = if client.seems_running() { Some(fetch_status(client).await?) } else { None };
    let state = status.as_ref().map_or(State::Stopped, |status| status.state);
    let cluster = status.and_then(|status| status.cluster);
    let is_removed = cluster.is_some_and(|cluster| cluster.state == "removed");
    let is_healthy = matches!(state, State::Ready | State::Standby) && !is_removed;
    if json {
        output::json(&serde_json::json!({ "healthy": is_healthy, "state": state }))?;
    } else {
        output::line(state.word())?;
    }
    ensure!(is_healthy, "the server is not ready; `tidepost status` says more");
    Ok(())
}

fn print(status: &StatusBody, json: bool) -> Result<()> {
    if json {
        return output::json(status);
    }
    let since = status
        .started_at
        .as_ref()
        .map_or(String::new(), |time| format!(", and was started at {time}"));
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
    // `time` is when the counts were taken. A member of a cluster that has no server open, such as
    // a standby, has neither.
    if status.time.is_some() {
        if status.cluster.is_some() {
            output::line("")?;
        }
        print_totals(status)?;
        print_peers(status)?;
        print_kept(status)?;
        print_refusals(status)?;
    }
    if status.findings.is_empty() {
        return output::line("\nnothing is stuck");
    }
    for finding in &status.findings {
        output::line(format_args!("\n{finding}"))?;
    }
    Ok(())
}

fn print_totals(status: &StatusBody) -> Result<()> {
    let inbound = count(status.inbound, "delta");
    let dead = count(status.dead_letters, "dead letter");
    let relay = match status.relay_deltas {
        0 => String::new(),
        deltas => format!(
            ", {} kept as a relay ({} of {})",
            count(deltas, "delta"),
            size(status.relay_bytes),
            size(status.relay_limit_bytes)
        ),
    };
    let free = status.free_bytes.map_or(String::new(), |bytes| format!(", {} free", size(bytes)));
    output::line(format_args!("{inbound} inbound, {dead}{relay}{free}"))?;
    if let Some(disk) = &status.disk {
        output::line(describe_disk(disk))?;
    }
    output::line("")
}

/// Says what the data directory holds. A purpose that takes no space is left out.
fn describe_disk(disk: &DiskBody) -> String {
    let parts = [
        (disk.queued_bytes, "queued"),
        (disk.kept_bytes, "kept"),
        (disk.relayed_bytes, "relayed"),
        (disk.history_bytes, "history"),
        (disk.index_bytes + disk.reserve_file_bytes, "index and reserve"),
        (disk.cleanable_bytes, "free to clean"),
    ];
    let used = parts.iter().filter(|(bytes, _)| *bytes > 0);
    let used: Vec<_> = used.map(|(bytes, purpose)| format!("{} {purpose}", size(*bytes))).collect();
    format!("{} on disk: {}", size(disk.used_bytes), used.join(", "))
}

fn print_peers(status: &StatusBody) -> Result<()> {
    let header = [
        "PEER",
        "LINK",
        "OUTBOUND",
        "UNSETTLED",
        "FOLLOWER LAG",
        "OLDEST",
        "PER SECOND",
        "ACK DELAY",
        "LIVENESS",
    ];
    let json = false;
    let mut listing = Listing::new(header, json);
    listing.page(&status.peers, |peer| {
        let relayed =
            if peer.relayed > 0 { format!(" ({} relayed)", peer.relayed) } else { String::new() };
        let still_counting = if peer.follower_lag_known { "" } else { "+" };
        let oldest = if peer.waiting() == 0 {
            "-".into()
        } else {
            age(Duration::from_secs(peer.oldest_age_s))
        };
        [
            peer.name.to_string(),
            link_cell(peer),
            format!("{}{relayed}", peer.outbound),
            peer.unsettled.to_string(),
            format!("{}{still_counting}", peer.follower_lag),
            oldest,
            peer.drain_per_s.to_string(),
            peer.ack_delay_ms.map_or("-".into(), |ms| format!("{ms:.1} ms")),
            liveness_cell(peer),
        ]
    })?;
    listing.finish("there are no peers; add one with `tidepost peer add`")
}

/// Prints how far back the deltas reach that could restore each host, if any are kept.
fn print_kept(status: &StatusBody) -> Result<()> {
    let describe = |peer: &PeerStatusBody| {
        let reach = age(Duration::from_secs(peer.kept_age_s?));
        Some(format!("the last {reach} for {} ({})", peer.name, size(peer.kept_bytes)))
    };
    let hosts: Vec<_> = status.peers.iter().filter_map(describe).collect();
    if hosts.is_empty() {
        return Ok(());
    }
    output::line(format_args!("\nkept in case a host loses data: {}", listed(&hosts)))
}

/// Prints what other servers have sent and this one has turned away, if there is any.
fn print_refusals(status: &StatusBody) -> Result<()> {
    if status.refused.is_empty() {
        return Ok(());
    }
    output::line("")?;
    let json = false;
    let mut listing = Listing::new(["REFUSED", "COUNT", "THE LAST"], json);
    listing.page(&status.refused, |refused| {
        [refused.reason.clone(), refused.count.to_string(), refused.last.clone()]
    })
}

/// The state of the link. For a peer that normally has none, it is how that peer is reached.
fn link_cell(peer: &PeerStatusBody) -> String {
    match peer.route {
        Route::Relay if peer.link == "down" && peer.via.is_empty() => "by relay".into(),
        Route::Relay if peer.link == "down" => format!("via {}", listed(&peer.via)),
        Route::Bundle if peer.link == "down" => "by bundle".into(),
        _ => peer.link.clone(),
    }
}

/// Whether the peer has been heard from lately, and how long ago.
fn liveness_cell(peer: &PeerStatusBody) -> String {
    match peer.heard_s.map(|seconds| age(Duration::from_secs(seconds))) {
        Some(age) if peer.liveness == "live" => format!("live, heard {age} ago"),
        Some(age) => format!("expired, not heard for {age} or more"),
        None => format!("{}, not heard yet", peer.liveness),
    }
}
