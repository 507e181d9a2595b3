//! The counters and histograms that add up the replicator's events, such as acks, syncs and
//! refusals, since the process started. `gauges` has the metrics that come from the server's
//! status.
//!
//! Like all metrics here, they may be labelled by peer (another server that this one replicates
//! with) but never by stream, so their number is bounded. Each series exists from its first scrape,
//! at 0, or a rate would miss its first step. Dashboards and alerts rely on the names and labels,
//! which docs/monitoring.md lists.

use std::collections::HashSet;
use std::time::Duration;

use metrics::{counter, describe_counter, describe_histogram, histogram, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tidepost_replicator::{Event, Status};
use tidepost_wire::ServerName;

/// The upper bounds of every histogram's buckets, in seconds: from a fast disk to a day's outage.
const BUCKETS: [f64; 20] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 60.0, 600.0, 3600.0, 86400.0,
];

// The names of the metrics. `Metrics::default` says what each one measures.
const ACK_LATENCY: &str = "tidepost_ack_latency_seconds";
const COMMIT_LATENCY: &str = "tidepost_commit_latency_seconds";
const SYNC_DURATION: &str = "tidepost_sync_duration_seconds";
const COMMITTED: &str = "tidepost_committed_records_total";
const RETRANSMISSIONS: &str = "tidepost_retransmissions_total";
const DUPLICATES: &str = "tidepost_duplicates_total";
const REFUSED: &str = "tidepost_refused_total";
const DROPPED_LINES: &str = "tidepost_log_lines_dropped_total";

/// Every reason for which something can be refused. A new reason must be added here, so that its
/// counter starts at 0.
const REASONS: [&str; 38] = [
    "bad_seal",
    "disk_full",
    "diverged",
    "gap",
    "handshake",
    "handshake_timeout",
    "host_away",
    "invite",
    "key_reused",
    "malformed",
    "misaddressed",
    "needs_upgrade",
    "not_a_peer",
    "not_a_relay",
    "not_carried",
    "not_granted",
    "not_writing",
    "old_epoch",
    "producer",
    "protocol",
    "queue_full",
    "relay_full",
    "removed_key",
    "rotated_key",
    "slow_client",
    "slow_peer",
    "stream_full",
    "too_busy",
    "too_deep",
    "too_large",
    "too_many_connections",
    "too_many_streams",
    "twin",
    "unauthorized",
    "unknown_key",
    "unreadable",
    "version",
    "wrong_name",
];

/// The recorder that lasts as long as the process.
pub(super) struct Metrics(PrometheusRecorder);

impl Default for Metrics {
    fn default() -> Self {
        // Without buckets, the exporter would make summaries.
        let recorder = PrometheusBuilder::new()
            .set_buckets(&BUCKETS)
            .expect("there are buckets")
            .build_recorder();
        with_local_recorder(&recorder, || {
            describe_histogram!(
                ACK_LATENCY,
                "Time from sending a message to its ack, which follows the peer's sync."
            );
            describe_histogram!(
                COMMIT_LATENCY,
                "Time from accepting a batch here to its outcomes, by its host."
            );
            describe_histogram!(SYNC_DURATION, "Time to write and sync one transaction.");
            describe_counter!(COMMITTED, "Records committed here, as host or as follower.");
            describe_counter!(
                RETRANSMISSIONS,
                "Messages and commit notices resent for want of an ack."
            );
            describe_counter!(
                DUPLICATES,
                "Deltas that came again and were not applied again, by their sender."
            );
            describe_counter!(
                REFUSED,
                "Connections, frames, deltas and requests that were turned away."
            );
            describe_counter!(
                DROPPED_LINES,
                "Lines of the log that were dropped because standard error took none."
            );
            // Naming a series registers it at 0.
            let _ = histogram!(SYNC_DURATION);
            let _ = counter!(COMMITTED);
            for reason in REASONS {
                let _ = counter!(REFUSED, "reason" => reason);
            }
        });
        Self(recorder)
    }
}

pub(super) fn peer_label(peer: &ServerName) -> [(&'static str, String); 1] {
    [("peer", peer.to_string())]
}

impl Metrics {
    pub(super) fn record(&self, event: &Event) {
        with_local_recorder(&self.0, || match event {
            Event::Acked { peer, delay } => {
                histogram!(ACK_LATENCY, &peer_label(peer)).record(*delay)
            }
            Event::Settled { host, delay } => {
                histogram!(COMMIT_LATENCY, &peer_label(host)).record(*delay)
            }
            Event::Synced(took) => histogram!(SYNC_DURATION).record(*took),
            Event::Committed { records, .. } => counter!(COMMITTED).increment(*records),
            Event::Retransmitted { peer } => {
                counter!(RETRANSMISSIONS, &peer_label(peer)).increment(1)
            }
            Event::Duplicates { from, deltas } => {
                counter!(DUPLICATES, &peer_label(from)).increment(*deltas)
            }
            Event::Refused { reason, .. } => {
                debug_assert!(REASONS.contains(reason), "{reason} is missing from the reasons");
                counter!(REFUSED, "reason" => *reason).increment(1);
            }
            _ => {}
        });
    }

    /// Folds new samples into the histograms' buckets at intervals, for ever.
    pub(super) async fn upkeep(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            self.0.handle().run_upkeep();
        }
    }

    /// The metrics in Prometheus's text format. If `status` is current, exactly the present peers
    /// have series. It is not current while the data cannot be opened, and its list of peers may
    /// then be empty or out of date, so no series is added or left out.
    pub(super) fn render(&self, status: Option<&Status>) -> String {
        with_local_recorder(&self.0, || {
            counter!(DROPPED_LINES).absolute(crate::base::stderr::dropped_lines())
        });
        let Some(status) = status.filter(|status| status.is_current) else {
            return self.0.handle().render();
        };
        let peers = || status.peers.iter().map(|peer| &peer.name);
        with_local_recorder(&self.0, || {
            for labels in peers().map(peer_label) {
                let _ = histogram!(ACK_LATENCY, &labels);
                let _ = counter!(RETRANSMISSIONS, &labels);
            }
            for labels in peers().chain([&status.name]).map(peer_label) {
                let _ = histogram!(COMMIT_LATENCY, &labels);
                let _ = counter!(DUPLICATES, &labels);
            }
        });
        // The recorder cannot drop a series, so those of a peer that has been removed are left out
        // here.
        let names: HashSet<_> = peers().chain([&status.name]).map(ServerName::as_str).collect();
        let is_current = |line: &&str| {
            let peer = line.split_once("{peer=\"").and_then(|(_, rest)| rest.split_once('"'));
            peer.is_none_or(|(name, _)| names.contains(name))
        };
        self.0.handle().render().split_inclusive('\n').filter(is_current).collect()
    }
}
