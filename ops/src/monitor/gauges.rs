//! Turns the server's status into Prometheus metrics: its state, its queues, and its link to each
//! peer (another server that it replicates with). Most are gauges, and a few are counters whose
//! totals are in the status. Nothing here changes the server.
//!
//! The metrics are made anew at each scrape, so none is stale, and one whose value is not known is
//! left out rather than given as 0. Queues are counted in deltas, each one atomic write. Dashboards
//! and alerts rely on the names and labels, which docs/monitoring.md lists.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, gauge, with_local_recorder};
use metrics_exporter_prometheus::PrometheusBuilder;
use tidepost_replicator::{Depth, DiskStatus, LinkState, PeerStatus, Settings, Status};
use tidepost_wire::ServerName;

use super::metrics::peer_label;
use crate::schema::{Route, State};

/// Runs `record` against an empty recorder, and returns what it set in Prometheus's text format.
pub(super) fn scrape_of(record: impl FnOnce()) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    with_local_recorder(&recorder, record);
    recorder.handle().render()
}

/// Sets a gauge. Call this only inside [`scrape_of`].
pub(super) fn set(
    name: &'static str,
    help: &'static str,
    labels: &[(&'static str, String)],
    value: f64,
) {
    describe_gauge!(name, help);
    gauge!(name, labels).set(value);
}

/// Sets a counter to a total from the status. Call this only inside [`scrape_of`].
fn count(name: &'static str, help: &'static str, value: u64) {
    describe_counter!(name, help);
    counter!(name).absolute(value);
}

/// The metrics in Prometheus's text format. `seen` is `None` while there is no open server.
pub(super) fn render(state: State, seen: Option<(&Status, &Settings)>) -> String {
    scrape_of(|| {
        let version = [("version", env!("CARGO_PKG_VERSION").into())];
        set("tidepost_build_info", "Always 1, with the release in its label.", &version, 1.0);
        for each in [
            State::Starting,
            State::Ready,
            State::Recovering,
            State::DiskFull,
            State::Failed,
            State::Standby,
            State::Twin,
        ] {
            let labels = [("state", each.word().into())];
            set(
                "tidepost_state",
                "1 for the state that the server is in.",
                &labels,
                (each == state).into(),
            );
        }
        // The free space is given even if the status is not current, because a full disk may be why
        // the data cannot be opened.
        if let Some(bytes) = seen.and_then(|(status, _)| status.free_bytes) {
            set("tidepost_disk_free_bytes", "Free bytes where the data is.", &[], bytes as f64);
        }
        // While the data cannot be opened, the status is not current: its counts are the last that
        // were known, or empty. They would pass for present values, so they are left out.
        if let Some((status, settings)) = seen.filter(|(status, _)| status.is_current) {
            set_server(status);
            set_disk(&status.disk);
            for peer in &status.peers {
                set_peer(peer, Route::of(peer, settings));
            }
        }
    })
}

/// Sets the metrics of the whole server, and the queues that [`set_peer`] does not.
fn set_server(status: &Status) {
    let reserve = status.reserve_bytes as f64;
    let limit = status.outbound_limit_bytes as f64;
    set(
        "tidepost_disk_reserve_bytes",
        "The free bytes at which new data is refused.",
        &[],
        reserve,
    );
    set(
        "tidepost_outbound_limit_bytes",
        "The most bytes that may wait for one host, with its dead letters.",
        &[],
        limit,
    );
    set(
        "tidepost_relay_bytes",
        "Bytes that are kept for other servers.",
        &[],
        status.relay.bytes as f64,
    );
    set(
        "tidepost_relay_limit_bytes",
        "The most bytes that are kept for other servers.",
        &[],
        status.relay_limit_bytes as f64,
    );
    count(
        "tidepost_signatures_total",
        "Seals signed, over deltas or over notices and outcomes.",
        status.signatures,
    );
    count(
        "tidepost_syncs_total",
        "Syncs of files and directories that transactions have taken.",
        status.syncs,
    );
    count(
        "tidepost_archive_batch_reads_total",
        "Batches read from the archive.",
        status.archive_reads,
    );
    set(
        "tidepost_recent_records",
        "Records whose history has not been retired.",
        &[],
        status.recent_records as f64,
    );
    set(
        "tidepost_held_trims",
        "Streams over a retention limit that are kept for a follower, up to 100.",
        &[],
        status.held_trims.len() as f64,
    );
    set("tidepost_paused", "1 while an operator has paused applying.", &[], status.paused.into());
    set(
        "tidepost_broken_streams",
        "Streams that have stopped on a fork.",
        &[],
        status.broken_count as f64,
    );
    // The status leaves out these queues while they are empty, but their gauges must then be 0.
    for name in status.peers.iter().map(|peer| &peer.name).chain([&status.name]) {
        set_queue("inbound", name, Depth::default());
        set_queue("dead", name, Depth::default());
    }
    for (from, depth) in &status.inbound_from {
        set_queue("inbound", from, *depth);
    }
    for dead in &status.dead {
        set_queue("dead", &dead.host, dead.depth);
    }
    for former in &status.former_peers {
        set_queue("outbound", &former.name, former.outbound);
        set_queue("unsettled", &former.name, former.unsettled);
    }
}

/// Sets the metrics of the data directory.
fn set_disk(disk: &DiskStatus) {
    for (purpose, bytes) in disk.used.parts() {
        let help = "Bytes that the data directory takes, by what they are there for.";
        set("tidepost_disk_used_bytes", help, &[("purpose", purpose.into())], bytes as f64);
    }
    count(
        "tidepost_cleaned_bytes_total",
        "Bytes that cleaning has written again.",
        disk.cleaned_bytes,
    );
    count("tidepost_damage_mended_total", "Times that damage was found and mended.", disk.mended);
    set(
        "tidepost_damaged_places",
        "Streams, up to 100, and other stored items in which the scrub has found damage.",
        &[],
        (disk.damaged_streams.len() as u64 + disk.damaged_others) as f64,
    );
    if let Some(time) = disk.scrubbed_at {
        set(
            "tidepost_scrubbed_timestamp_seconds",
            "When a scrub last read everything.",
            &[],
            time.0 as f64 / 1000.0,
        );
    }
}

/// Sets the gauges of one peer's link, and of the queues that wait for it.
fn set_peer(peer: &PeerStatus, route: Route) {
    set_queue("outbound", &peer.name, peer.outbound);
    set_queue("unsettled", &peer.name, peer.unsettled);
    set_queue("relay", &peer.name, peer.relay);
    // A follower's lag is too low while it is still being counted.
    if peer.lag_known {
        set_queue("follower", &peer.name, peer.follower_lag);
    }
    let set_for_peer = |name, help, value| set(name, help, &peer_label(&peer.name), value);
    let is_stalled = peer.link == LinkState::Stalled;
    let down_for = peer.down_for.unwrap_or_default();
    let is_connected = is_stalled || peer.link == LinkState::Up;
    set_for_peer(
        "tidepost_link_up",
        "1 while there is a connection to the peer.",
        is_connected.into(),
    );
    set_for_peer(
        "tidepost_link_stalled",
        "1 while the oldest message is overdue for its ack.",
        is_stalled.into(),
    );
    set_for_peer(
        "tidepost_link_held",
        "1 while an operator keeps the link closed.",
        (peer.link == LinkState::Held).into(),
    );
    set_for_peer(
        "tidepost_link_down_seconds",
        "Time since the link was last up and not stalled, within this run.",
        down_for.as_secs_f64(),
    );
    set_for_peer(
        "tidepost_expect_offline_seconds",
        "How long the peer may be away with no alert.",
        peer.expect_offline.as_secs_f64(),
    );
    set_for_peer(
        "tidepost_link_optional",
        "1 for a peer that is reached by relay or bundle, so that having no link is normal.",
        (route != Route::Direct).into(),
    );
    set_for_peer(
        "tidepost_peer_live",
        "1 while the peer has been heard lately, directly or not.",
        peer.live.into(),
    );
    if let Some(age) = peer.heard {
        set_for_peer(
            "tidepost_peer_heard_seconds",
            "Time since the peer was heard, up to link.expire_after.",
            age.as_secs_f64(),
        );
    }
    set_for_peer(
        "tidepost_relayed_deltas",
        "Outbound deltas that are on a relay's disk.",
        peer.relayed as f64,
    );
    set_for_peer("tidepost_in_flight", "Messages sent and not yet acked.", peer.in_flight as f64);
    if is_connected {
        set_for_peer("tidepost_window", "Messages that may be in flight.", peer.window as f64);
        set_for_peer(
            "tidepost_window_bytes",
            "Bytes that may be in flight.",
            peer.window_bytes as f64,
        );
    }
}

/// Sets the depth, size and age of one queue. The age of an empty queue is 0.
///
/// A delta is `outbound` until the peer acks it, and then `unsettled` until the peer reports its
/// outcome. `inbound` deltas are on disk here and not yet committed, `dead` ones did not commit and
/// are kept for an operator, `relay` ones are stored here on their way between other servers, and
/// `follower` ones are those of this server's streams that the peer has yet to copy.
fn set_queue(queue: &'static str, peer: &ServerName, depth: Depth) {
    let labels: Vec<_> =
        peer_label(peer).into_iter().chain([("queue", queue.to_owned())]).collect();
    set("tidepost_queue_depth", "Deltas in a queue.", &labels, depth.deltas as f64);
    set("tidepost_queue_bytes", "Bytes in a queue.", &labels, depth.bytes as f64);
    if let Some(age) = depth.oldest.or((depth.deltas == 0).then_some(Duration::ZERO)) {
        set(
            "tidepost_queue_oldest_age_seconds",
            "The age of the oldest delta in a queue.",
            &labels,
            age.as_secs_f64(),
        );
    }
}
