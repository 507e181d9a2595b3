//! `tidepost status`.

use anyhow::Result;

use crate::api::shapes::{FormerPeer, PeerStatusBody, StatusBody};
use crate::client::Client;
use crate::output::{self, Listing, age, count};

pub(super) async fn run(client: &mut Client, json: bool) -> Result<()> {
    let status: StatusBody = client.get("/v1/admin/status").await?;
    if json {
        return output::json(&status);
    }
    let since = status.started_at.as_ref().map_or(String::new(), |time| format!(" since {time}"));
    let last_exit = match status.last_exit.as_deref() {
        Some("clean") => "; its last run stopped cleanly",
        Some(_) => "; its last run ended in a crash",
        None => "",
    };
    output::line(format_args!("{} is {}{since}{last_exit}", status.name, status.state))?;
    output::line(format_args!(
        "{} inbound, {}\n",
        count(status.inbound, "delta"),
        count(status.dead_letters, "dead letter")
    ))?;
    let mut listing =
        Listing::new(["PEER", "LINK", "OUTBOUND", "UNSETTLED", "FOLLOWER LAG", "OLDEST", "ACK DELAY"], false);
    listing.page(&status.peers, |peer| {
        let counts = [peer.outbound, peer.unsettled, peer.follower_lag];
        let oldest = if counts == [0; 3] { "-".into() } else { age(peer.oldest_age_s as f64) };
        let delay = peer.ack_delay_ms.map_or("-".into(), |ms| format!("{ms:.1} ms"));
        let [outbound, unsettled, lag] = counts.map(|count| count.to_string());
        [peer.name.to_string(), peer.link.clone(), outbound, unsettled, lag, oldest, delay]
    })?;
    listing.finish("there are no peers; add one with `tidepost peer add`")?;

    let mut notes: Vec<_> =
        status.peers.iter().filter(|_| status.started_at.is_some()).filter_map(link_trouble).collect();
    notes.extend(server_trouble(&status));
    notes.extend(status.former_peers.iter().map(former_peer));
    notes.extend(status.paused.then(|| PAUSED.into()));
    notes.extend(
        (status.dead_letters > 0).then(|| "`tidepost queue list --dead` gives the reason for each dead letter".into()),
    );
    notes.extend(
        status.broken_streams.iter().map(|stream| format!("{stream} is broken; `tidepost verify {stream}` says why")),
    );
    if notes.is_empty() { Ok(()) } else { output::line(format_args!("\n{}", notes.join("\n"))) }
}

pub(super) const PAUSED: &str = "applying is paused; `tidepost queue resume` starts it again";

/// What is wrong with the server itself, if anything is.
pub(super) fn server_trouble(status: &StatusBody) -> Option<String> {
    let stale = if status.current { "" } else { "; the counts are the last that were known" };
    match (status.state.as_str(), &status.error) {
        ("disk_full", _) => {
            Some(format!("the disk is full, so new data is refused; free some space, and it goes on by itself{stale}"))
        }
        (_, Some(error)) => Some(format!("the disk has failed, and is being tried again: {error}{stale}")),
        _ => (!status.current).then(|| "the data is being opened again".into()),
    }
}

pub(super) fn former_peer(FormerPeer { name, queued }: &FormerPeer) -> String {
    let queued = count(*queued, "delta");
    format!(
        "{name} is no longer a peer, and has {queued} queued; add it again, or run `tidepost peer remove {name} --force`"
    )
}

/// Why a link is not up, or does not move.
pub(super) fn link_trouble(peer: &PeerStatusBody) -> Option<String> {
    let cause = match (peer.link.as_str(), &peer.last_error) {
        ("up", error) => return error.clone(),
        ("stalled", _) => "it is connected and does not ack",
        (_, Some(error)) => error,
        (_, None) => "there has been no connection yet",
    };
    let retry = peer.retry_in_s.map_or(String::new(), |seconds| format!("; next try in {}", age(seconds.ceil())));
    Some(format!("the link to {} is {}: {cause}{retry}", peer.name, peer.link))
}
