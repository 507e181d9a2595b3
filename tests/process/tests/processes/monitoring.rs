//! Tests of what an operator's tools see of a real server: the health probes, the metrics, the log
//! and systemd's notify socket, also with a million queued writes or 100,000 streams. Probes must
//! answer at once, and the number of metric series must not grow with the streams.
//!
//! A prefix such as `f15_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Ran, Server};

use crate::{alone, init, pair, stopped_pair};

fn probe(server: &Server, path: &str) -> (u16, String) {
    let response = server.anonymous(Method::GET, "metrics", path).send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

fn series(server: &Server) -> BTreeSet<String> {
    let scrape = probe(server, "/metrics").1;
    scrape
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| Some(line.rsplit_once(' ')?.0.into()))
        .collect()
}

/// The drain command for backlogs that take many seconds of processor time, of which a busy machine
/// gives a small share.
const LONG_DRAIN: &[&str] = &["queue", "drain", "--timeout", "20m"];
const OUTBOUND: &str = r#"tidepost_queue_depth{peer="north",queue="outbound"}"#;

#[test]
#[cfg(target_os = "linux")]
fn f15_a_restart_with_a_million_deltas_answers_at_once_keeps_its_memory_bounded_and_shows_progress()
{
    let (mut north, mut south, _proxy) = stopped_pair();
    Backlog { deltas: 1_000_000, ..Backlog::default() }.queue(&south, "north");
    let gate = south.block_opening();
    // The rate makes the drain outlast the wait for a line of progress.
    south.launch(&["peers.north.rate=4 MB/s", "link.compress=false"]);
    gate.open_after(|| {
        assert_eq!(
            (probe(&south, "/healthz").0, probe(&south, "/readyz")),
            (200, (503, "starting\n".into()))
        );
        assert_eq!(
            (south.metric(OUTBOUND), south.metric(r#"tidepost_state{state="starting"}"#)),
            (None, Some(1.0))
        );
        assert_eq!(south.json(&["status"])["state"], "starting");
    });

    assert_eq!(south.status()["peers"][0]["outbound"], 1_000_000);
    assert_eq!(south.metric(OUTBOUND), Some(1e6));
    assert_eq!(south.json(&["queue", "shape"])["rows"][0]["total"], 1_000_000);
    north.start(&[]);
    let told = south.run(LONG_DRAIN).expect(0, "drained").stderr;
    assert!(
        told.lines().any(|line| line.starts_with("waiting: ") && line.contains(" to go; ")),
        "{told}"
    );
    south.wait_for_log("all that was queued at the start has drained");
    for line in [
        "found 1000000 deltas outbound for north",
        "the queue for north is draining",
        "the queue for north has drained",
    ] {
        south.wait_for_log(line);
    }
    for server in [&north, &south] {
        assert_eq!(server.version("s0@north"), 1_000_000);
        assert!(
            server.peak_memory() < 256 << 20,
            "{} took {} MiB",
            server.name,
            server.peak_memory() >> 20
        );
    }
}

#[test]
fn f16_a_hundred_thousand_streams_add_no_series() {
    let (north, mut south, _proxy) = pair();
    let before = [series(&north), series(&south)];
    south.stop();
    Backlog { deltas: 100_000, streams: 100_000, ..Backlog::default() }.queue(&south, "north");
    south.start(&[]);
    south.ok(LONG_DRAIN);
    assert_eq!(
        (south.version("s99999@north"), north.metric("tidepost_committed_records_total")),
        (1, Some(1e5))
    );
    assert_eq!([series(&north), series(&south)], before);
}

#[test]
fn the_first_scrape_after_a_restart_has_every_metric_and_true_depths() {
    let (mut north, mut south, _proxy) = pair();
    south.stop();
    north.ok(&["append", "a", "--create", "1"]);
    north.kill();
    south.ok(&["append", "a@north", "2"]);
    south.start(&[]);
    let (scrape, outbound) = (probe(&south, "/metrics").1, format!("{OUTBOUND} 1\n"));
    let kinds = [
        (
            "gauge",
            "queue_depth queue_bytes queue_oldest_age_seconds link_up link_stalled in_flight broken_streams disk_free_bytes build_info",
        ),
        ("histogram", "ack_latency_seconds commit_latency_seconds sync_duration_seconds"),
        ("counter", "committed_records_total retransmissions_total duplicates_total refused_total"),
    ];
    for (kind, name) in
        kinds.iter().flat_map(|(kind, names)| names.split(' ').map(move |name| (kind, name)))
    {
        let has = |start: String| scrape.lines().any(|line| line.starts_with(&start));
        assert!(
            has(format!("# HELP tidepost_{name} "))
                && has(format!("# TYPE tidepost_{name} {kind}"))
                && has(format!("tidepost_{name}")),
            "{name}"
        );
    }
    assert!(
        scrape.contains(&outbound) && !scrape.contains("tidepost_window"),
        "there is no window without a link"
    );
    south.stop();
    north.start(&[]);
    assert_eq!(north.metric(r#"tidepost_queue_depth{peer="south",queue="follower"}"#), Some(1.0));
    north.wait_for_log("found 1 delta for south to copy");
    north.wait_for_log("the last run ended in a crash");
}

#[test]
fn a_removed_peers_series_go_with_it() {
    let (_north, south, _proxy) = pair();
    south.ok(&["append", "a@north", "--create", "1"]);
    assert!(series(&south).contains(r#"tidepost_ack_latency_seconds_count{peer="north"}"#));
    south.ok(&["peer", "remove", "north"]);
    assert_eq!(series(&south).iter().find(|series| series.contains("north")), None);
}

#[test]
fn a_json_log_is_json_to_its_last_line() {
    let (_north, mut south, _proxy) = stopped_pair();
    south.ok(&["append", "a@north", "1"]);
    south.start(&["log.format=JSON"]);
    south.wait_for_log("is down");
    let refused = south.run(&["serve", "--set", "log.format=json"]).expect(1, "is running").stderr;
    south.stop();
    let lines: Vec<Value> =
        (south.log() + &refused).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().all(|line| ["timestamp", "level", "message"]
            .iter()
            .all(|field| line[field].is_string()))
    );
    assert!(lines.iter().any(|line| [&line["queue"], &line["peer"], &line["deltas"]]
        == [&json!("outbound"), &json!("north"), &json!(1)]));
}

#[test]
fn systemd_is_told_when_the_server_is_ready_reloading_and_stopping() {
    let mut north = init("north");
    let path = north.dir().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let next = || {
        let mut message = [0; 1024];
        let length = socket.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    north.start_after(&format!("export NOTIFY_SOCKET='{}'", path.display()));
    assert!(next().starts_with("READY=1\nSTATUS=links on"));
    north.edit_config(|text| text + "nonsense = 1\n");
    north.signal(Signal::HUP);
    assert!(
        next().starts_with("RELOADING=1\nMONOTONIC_USEC=")
            && next().starts_with("READY=1\nSTATUS=the last reload was refused")
    );
    north.stop();
    assert_eq!(next(), "STOPPING=1\n");
}

#[test]
fn health_is_about_this_server_alone_and_opens_no_data() {
    let (_north, mut south, _proxy) = stopped_pair();
    std::fs::remove_dir_all(south.dir().join("data")).unwrap();
    assert_eq!(south.run(&["health"]).expect(1, "not ready").text(), "stopped\n");
    assert!(!south.dir().join("data").exists());
    south.start(&[]);
    assert_eq!(south.run(&["health"]).expect(1, "not ready").text(), "recovering\n");
    south.ok(&["restore", "--finish"]);
    assert_eq!(south.json(&["health"]), json!({"healthy": true, "state": "ready"}));
}

#[test]
fn status_watch_outlasts_a_restart_and_ends_with_its_reader() {
    let mut north = alone();
    let mut watch = north.command(&["status", "--watch", "--json"]).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut wait_for =
        |state: &str| {
            assert!(lines.any(
                |line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["state"] == state
            ));
        };
    wait_for("ready");
    north.kill();
    wait_for("stopped");
    north.start(&[]);
    wait_for("ready");
    drop(lines);
    Ran::of(watch).expect(0, "");
}

#[test]
fn every_alert_leads_to_an_entry_of_the_runbook() {
    let (rules, runbook) = (
        include_str!("../../../../ops/prometheus/alerts.yml"),
        include_str!("../../../../docs/runbook.md"),
    );
    let anchors: Vec<_> = runbook
        .lines()
        .filter_map(|line| Some(line.strip_prefix("## ")?.to_lowercase().replace(' ', "-")))
        .collect();
    let alerts: Vec<_> = rules.split("- alert:").skip(1).collect();
    assert!(alerts.len() >= 6);
    for alert in alerts {
        let link = alert.split_once("runbook.md#").map_or("", |(_, rest)| rest);
        let anchor: String =
            link.chars().take_while(|c| c.is_ascii_lowercase() || *c == '-').collect();
        assert!(anchors.contains(&anchor), "{alert}");
    }
}
