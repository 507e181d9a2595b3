//! Prometheus metrics. They are labelled by peer and never by stream, so their number is bounded.
//!
//! Counters and histograms follow the node's events. Gauges are made anew from its status at each
//! scrape, so none is stale, and one that is not known is left out.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tidepost_replicator::{Depth, Event, LinkState, Status};
use tidepost_wire::ServerName;

/// From a fast disk to a day's outage, in seconds.
const BUCKETS: [f64; 20] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0, 600.0,
    3600.0, 86400.0,
];

const ACK_LATENCY: &str = "tidepost_ack_latency_seconds";
const COMMIT_LATENCY: &str = "tidepost_commit_latency_seconds";
const SYNC_DURATION: &str = "tidepost_sync_duration_seconds";
const COMMITTED: &str = "tidepost_committed_records_total";
const RETRANSMISSIONS: &str = "tidepost_retransmissions_total";
const DUPLICATES: &str = "tidepost_duplicates_total";
const REFUSED: &str = "tidepost_refused_total";

pub(super) struct Metrics(PrometheusRecorder);

impl Default for Metrics {
    fn default() -> Self {
        // Without buckets, the exporter would make summaries.
        let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS).expect("there are buckets").build_recorder();
        with_local_recorder(&recorder, || {
            describe_histogram!(ACK_LATENCY, "Time from sending a message to its ack, which follows the peer's sync.");
            describe_histogram!(COMMIT_LATENCY, "Time from accepting a batch here to its outcomes, by its host.");
            describe_histogram!(SYNC_DURATION, "Time to write and sync one transaction.");
            describe_counter!(COMMITTED, "Records committed here, as host or as follower.");
            describe_counter!(RETRANSMISSIONS, "Messages and commit notices resent for want of an ack.");
            describe_counter!(DUPLICATES, "Deltas that came again and were not applied again, by their sender.");
            describe_counter!(REFUSED, "Connections, frames, deltas and requests that were turned away.");
            let _ = (histogram!(SYNC_DURATION), counter!(COMMITTED));
        });
        Self(recorder)
    }
}

fn of(peer: &ServerName) -> [(&'static str, String); 1] {
    [("peer", peer.to_string())]
}

impl Metrics {
    pub(super) fn record(&self, event: &Event) {
        with_local_recorder(&self.0, || match event {
            Event::Acked { peer, delay } => histogram!(ACK_LATENCY, &of(peer)).record(*delay),
            Event::Settled { host, delay } => histogram!(COMMIT_LATENCY, &of(host)).record(*delay),
            Event::Synced(took) => histogram!(SYNC_DURATION).record(*took),
            Event::Committed { records, .. } => counter!(COMMITTED).increment(*records),
            Event::Retransmitted { peer } => counter!(RETRANSMISSIONS, &of(peer)).increment(1),
            Event::Duplicates { from, deltas } => counter!(DUPLICATES, &of(from)).increment(*deltas),
            Event::Refused { reason, .. } => counter!(REFUSED, "reason" => *reason).increment(1),
            _ => {}
        });
    }

    pub(super) async fn upkeep(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            self.0.handle().run_upkeep();
        }
    }

    pub(super) fn render(&self, status: Option<&Status>, free_bytes: Option<u64>) -> String {
        with_local_recorder(&self.0, || {
            // So that a rate has a zero to start from.
            for peer in status.iter().flat_map(|status| &status.peers).map(|peer| of(&peer.name)) {
                let _ = (histogram!(ACK_LATENCY, &peer), counter!(RETRANSMISSIONS, &peer), counter!(DUPLICATES, &peer));
            }
        });
        let gauges = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&gauges, || {
            if let Some(status) = status {
                set_gauges(status);
            }
            if let Some(bytes) = free_bytes {
                set("tidepost_disk_free_bytes", "Free bytes where the data is.", &[], bytes as f64);
            }
        });
        gauges.handle().render() + &self.0.handle().render()
    }
}

fn set(name: &'static str, help: &'static str, labels: &[(&'static str, String)], value: f64) {
    describe_gauge!(name, help);
    gauge!(name, labels).set(value);
}

fn set_gauges(status: &Status) {
    set_queue("inbound", None, status.inbound);
    set_queue("dead", None, status.dead);
    set("tidepost_broken_streams", "Streams that have stopped on a fork.", &[], status.broken_count as f64);
    status.former_peers.iter().for_each(|(name, depth)| set_queue("outbound", Some(name), *depth));
    for peer in &status.peers {
        set_queue("outbound", Some(&peer.name), peer.outbound);
        set_queue("unsettled", Some(&peer.name), peer.unsettled);
        if peer.lag_known {
            set_queue("follower", Some(&peer.name), peer.follower_lag);
        }
        let (labels, is_stalled) = (of(&peer.name), peer.link == LinkState::Stalled);
        let is_connected = is_stalled || peer.link == LinkState::Up;
        set("tidepost_link_up", "1 while there is a connection to the peer.", &labels, is_connected.into());
        set("tidepost_link_stalled", "1 while the oldest message is overdue for its ack.", &labels, is_stalled.into());
        set("tidepost_in_flight", "Messages sent and not yet acked.", &labels, peer.in_flight as f64);
        if is_connected {
            set("tidepost_window", "Messages that may be in flight.", &labels, peer.window as f64);
            set("tidepost_window_bytes", "Bytes that may be in flight.", &labels, peer.window_bytes as f64);
        }
    }
}

fn set_queue(queue: &'static str, peer: Option<&ServerName>, depth: Depth) {
    let labels: Vec<_> = peer.into_iter().flat_map(of).chain([("queue", queue.to_owned())]).collect();
    set("tidepost_queue_depth", "Deltas in a queue.", &labels, depth.deltas as f64);
    set("tidepost_queue_bytes", "Bytes in a queue.", &labels, depth.bytes as f64);
    if let Some(age) = depth.oldest.or((depth.deltas == 0).then_some(Duration::ZERO)) {
        set("tidepost_queue_oldest_age_seconds", "The age of the oldest delta in a queue.", &labels, age.as_secs_f64());
    }
}
