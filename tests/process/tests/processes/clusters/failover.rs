//! Tests of a real cluster whose coordinator (its leader) dies, freezes or loses the role log that
//! records its lease. Another member must take over with every acknowledged write, and the old one
//! must acknowledge nothing more.

use std::io::Write;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidepost_tests::process::{Ran, Running, Server, wait_until};
use tidepost_tests::proxy::Line;
use tidepost_tests::trace::Trace;

use super::{Cluster, LONG, NAMES, NOTES, Roles, SHORT, Witness, probe, view};
use crate::{assert_agree, assert_holds, init, lines, numbers};

/// Destroys the coordinator while a document is being written. `meanwhile` runs just before the
/// loss.
pub(super) fn lose_the_coordinator_in_mid_flow(roles: &Roles, meanwhile: impl FnOnce()) {
    const STREAM: &str = "doc@north";
    let (trace, mut cluster, mut south) =
        (Trace::load("rustcode"), Cluster::of(3, roles, SHORT), init("south"));
    let (proxies, records) = (cluster.peer_with(&south), trace.records());
    let set_lines = |line| proxies.iter().for_each(|proxy| proxy.set(line));
    // A slow line, so that the loss finds deltas on their way.
    set_lines(Line {
        delay: Duration::from_millis(10),
        bits_per_s: Some(500_000),
        ..Line::default()
    });
    south.start(&[]);
    let file = south.file("doc.jsonl", lines(&records));
    south
        .run(&["append", STREAM, "--create", "--id", "doc", "--no-wait", "--file", &file])
        .expect(0, "queued");

    wait_until("the host to commit some", || south.version(STREAM) > 1000);
    meanwhile();
    cluster.wait_for_in_sync(&NAMES[..3]);
    let lost = cluster.coordinator();
    let epoch = view(&cluster[lost])["epoch"].as_u64().unwrap();
    cluster[lost].kill();
    std::fs::remove_dir_all(cluster[lost].dir()).unwrap();
    assert!(
        south.status()["peers"][0]["outbound"].as_u64().unwrap() > 0,
        "the loss came after the flow"
    );

    set_lines(Line::default());
    let north = &cluster[cluster.coordinator()];
    assert!(view(north)["epoch"].as_u64().unwrap() > epoch);
    assert_agree(&[&south, north]);
    assert_holds(north, STREAM, &trace);
    assert_holds(&south, STREAM, &trace);
}

#[test]
fn a_document_survives_the_loss_of_the_coordinator_and_its_disk() {
    lose_the_coordinator_in_mid_flow(&Witness::start().roles, || ());
}

/// The status of an append, or `None` if it got no answer.
fn post(member: &Server, record: &str) -> Option<u16> {
    let request = member
        .request(Method::POST, &format!("/v1/stream/{NOTES}"))
        .header("content-type", "application/json");
    request.body(record.to_owned()).send().ok().map(|answer| answer.status().as_u16())
}

#[test]
fn a_coordinator_that_was_frozen_past_its_lease_acknowledges_nothing() {
    let witness = Witness::start();
    let cluster = Cluster::of(3, &witness.roles, SHORT);
    cluster.append("1");
    cluster.wait_for_in_sync(&NAMES[..3]);
    let frozen = cluster.coordinator();
    let (others, old) = ([(frozen + 1) % 3, (frozen + 2) % 3], &cluster[frozen]);
    old.signal(Signal::STOP);
    thread::scope(|scope| {
        // These writes wait in the frozen coordinator's sockets, and are the first thing that it
        // finds when it thaws.
        let writes: Vec<_> =
            (100..108).map(|n| scope.spawn(move || post(old, &n.to_string()))).collect();
        let read = scope.spawn(|| {
            old.request(Method::GET, &format!("/v1/stream/{NOTES}")).send().unwrap().status()
        });
        cluster[cluster.coordinator_among(&others)].ok(&["append", NOTES, "2"]);
        old.signal(Signal::CONT);
        writes.into_iter().for_each(|write| assert_eq!(write.join().unwrap(), Some(503)));
        assert_eq!(read.join().unwrap(), 503);
    });
    cluster.wait_for_in_sync(&NAMES[..3]);
    assert_eq!(cluster.read_at(frozen), "1\n2\n");
}

#[test]
fn commands_go_on_through_a_coordinator_that_stops_answering() {
    let witness = Witness::start();
    let cluster = Cluster::of(3, &witness.roles, SHORT);
    cluster.append("0");
    let (lost, token) = (cluster.coordinator(), cluster[0].token());
    let (url, standby) =
        (format!("http://{}", cluster[lost].address("api")), &cluster[(lost + 1) % 3]);
    let reader = Running::start(standby.command(&["read", NOTES, "--follow"]));
    let mut append = standby.command(&["append", NOTES, "--url", &url]);
    let mut append = append.env("TIDEPOST_TOKEN", token).stdin(Stdio::piped()).spawn().unwrap();
    let mut pipe = append.stdin.take().unwrap();
    pipe.write_all(numbers(1..500).as_bytes()).unwrap();
    (0..500).for_each(|n| assert_eq!(reader.line(), n.to_string()));

    // A frozen process closes no connection, like a machine that is lost.
    cluster.wait_for_in_sync(&NAMES[..3]);
    cluster[lost].signal(Signal::STOP);
    pipe.write_all(numbers(500..1000).as_bytes()).unwrap();
    drop(pipe);
    Ran::of(append).expect(0, "committed 999 records");
    (500..1000).for_each(|n| assert_eq!(reader.line(), n.to_string()));
    assert_eq!(standby.ok(&["read", NOTES]), numbers(0..1000));
}

#[test]
fn with_the_witness_down_the_coordinator_carries_on_until_a_member_fails_too() {
    let mut witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    let epoch = view(&cluster[0])["epoch"].clone();
    witness.server.kill();
    cluster[1].wait_for_finding("error", &["the role log is out of reach"]);
    assert_eq!(cluster[1].metric("tidepost_cluster_role_log_up"), Some(0.0));
    cluster.append("1");

    cluster[2].kill();
    cluster[0].wait_for_finding("error", &["writes wait for c", "the role log is out of reach"]);
    assert_eq!(post(&cluster[0], "2"), Some(503));
    witness.server.start(&[]);
    cluster.wait_for_in_sync(&["a", "b"]);
    cluster.append("3");
    assert_eq!(
        (cluster[0].ok(&["read", NOTES]), &view(&cluster[0])["epoch"]),
        ("1\n3\n".into(), &epoch)
    );
}

#[test]
fn with_the_witness_down_the_coordinator_outlasts_its_lease() {
    let mut witness = Witness::start();
    let cluster = Cluster::of(2, &witness.roles, SHORT);
    let coordinator = &cluster[cluster.coordinator()];
    let epoch = view(coordinator)["epoch"].clone();
    witness.server.kill();
    cluster.append("1");
    // A read that finds nothing lasts this long, and is answered only by a coordinator that is
    // still sure of its role.
    let held = coordinator.get(&format!("/v1/records/{NOTES}?after=1&wait=5s"));
    assert_eq!((&held["version"], &view(coordinator)["epoch"]), (&json!(1), &epoch));
    assert_eq!(post(coordinator, "2"), Some(204));
}

#[test]
fn writes_wait_for_the_second_copy_and_are_told_why() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    cluster.append("1");
    cluster[1].signal(Signal::STOP);
    cluster[0].wait_for_finding("error", &["writes wait for b", "cluster remove b"]);
    let answer = cluster[0]
        .request(Method::POST, &format!("/v1/stream/{NOTES}"))
        .header("idempotency-key", "k");
    let answer = answer
        .header("content-type", "application/json")
        .header("prefer", "respond-async")
        .body("2");
    let (again, answer) = (answer.try_clone().unwrap(), answer.send().unwrap());
    assert_eq!(answer.status(), 503);
    assert!(
        answer.json::<Value>().unwrap()["detail"].as_str().unwrap().contains("writes wait for b")
    );
    assert_eq!(
        (probe(&cluster[0], "/readyz"), cluster[0].metric("tidepost_cluster_waits_for")),
        (503, Some(1.0))
    );

    // An edit lets them go on, though it cannot be shared until they do.
    cluster[1].kill();
    cluster[0].edit_config(|text| text + "min_in_sync = 1\n");
    cluster[0].signal(Signal::HUP);
    cluster.wait_for_in_sync(&["a"]);
    assert!(again.send().unwrap().status().is_success());
    cluster.append("3");
    assert_eq!(cluster[0].ok(&["read", NOTES]), "1\n2\n3\n");
    cluster[0].wait_for_finding("warning", &["only one copy"]);
}

#[test]
fn a_write_that_has_begun_waits_for_its_outcome_while_both_standbys_are_frozen() {
    let witness = Witness::start();
    let cluster = Cluster::of(3, &witness.roles, LONG);
    cluster.append("1");
    let signal_standbys = |signal| [1, 2].map(|standby| cluster[standby].signal(signal));
    let head = || view(&cluster[0])["head"].as_u64();
    let before = head();
    signal_standbys(Signal::STOP);
    thread::scope(|scope| {
        let begun = scope.spawn(|| post(&cluster[0], "2"));
        wait_until("the write to begin", || head() > before || begun.is_finished());
        cluster[0].wait_for_finding("error", &["writes wait for"]);
        // Each of these has waited as long as any request does, and was never begun.
        let refused = [post(&cluster[0], "98"), post(&cluster[0], "99")];
        signal_standbys(Signal::CONT);
        assert_eq!(refused, [Some(503); 2]);
        // On a very slow machine the first write may not have begun either.
        let expected = match begun.join().unwrap() {
            Some(204) => "1\n2\n3\n",
            Some(503) => "1\n3\n",
            other => panic!("the write got {other:?}"),
        };
        cluster.append("3");
        assert_eq!(cluster[0].ok(&["read", NOTES]), expected);
    });
}

#[test]
fn the_survivor_of_two_serves_once_the_other_is_removed() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, SHORT);
    cluster.append("1");
    let lost = cluster.coordinator();
    cluster[lost].kill();
    let survivor = &cluster[1 - lost];
    survivor.wait_for_finding("error", &["writes wait for", "cluster.min_in_sync"]);
    assert_eq!(
        (view(survivor)["state"].as_str(), probe(survivor, "/readyz")),
        (Some("taking_over"), 503)
    );
    survivor.ok(&["cluster", "remove", NAMES[lost]]);
    survivor.ok(&["append", NOTES, "2"]);
    assert_eq!(survivor.ok(&["read", NOTES]), "1\n2\n");
    cluster[lost].start(&[]);
    wait_until("it to see that", || view(&cluster[lost])["state"] == "removed");
    cluster[lost].run(&["health"]).expect(1, "not ready");
}
