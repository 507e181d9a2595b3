//! Tests of real servers that reach each other only through a relay, a server that stores and
//! forwards for them. A document must cross even if the two ends are never up together.

use serde_json::json;
use tidepost_tests::process::{Server, random_bytes, wait_until};
use tidepost_tests::proxy::Proxy;
use tidepost_tests::trace::Trace;

use crate::{DRAIN, assert_holds, init, lines, numbers};

const STREAM: &str = "doc@c";

/// Three stopped servers, a, b and c. The ends dial the relay b, and have no address for each
/// other. c grants a everything.
pub(crate) fn line() -> ([Server; 3], Proxy) {
    line_of(["a", "b", "c"].map(init))
}

pub(crate) fn line_of([a, b, c]: [Server; 3]) -> ([Server; 3], Proxy) {
    let proxy = b.proxy();
    a.add_peer(&b, &["--relay", "--address", &proxy.address()]);
    a.add_peer(&c, &["--via", "b"]);
    b.add_peer(&a, &[]);
    b.add_peer(&c, &[]);
    c.add_peer(&b, &["--relay", "--address", &proxy.address(), "--read", "*"]);
    c.add_peer(&a, &["--via", "b", "--read", "*", "--write", "*"]);
    ([a, b, c], proxy)
}

fn troubles(server: &Server, peer: &str) -> Vec<serde_json::Value> {
    let findings = server.status()["findings"].as_array().unwrap().clone();
    findings
        .into_iter()
        .filter(|finding| finding["peer"] == peer && finding["level"] != "note")
        .collect()
}

/// With `relay_follows`, b serves the history from a copy of its own, and otherwise from its relay
/// store.
fn a_trace_crosses(trace: &str, relay_follows: bool) {
    let (trace, ([mut a, mut b, mut c], _proxy)) = (Trace::load(trace), line());
    if !relay_follows {
        b.ok(&["peer", "set", "c", "--clear", "follow"]);
    }
    let (records, file) =
        (trace.records().len() as u64, a.file("trace.jsonl", lines(&trace.records())));
    b.start(&[]);
    a.start(&[]);
    let appended = a.json(&["append", STREAM, "--create", "--id", "trace", "--file", &file]);
    let id = appended["id"].as_str().unwrap();
    wait_until("the relay to have it", || a.receipt_state(id) == "relayed");
    a.wait_for_named_peer("c", "relayed", a.peer("c")["outbound"].clone());
    assert!(a.peer("c")["outbound"].as_u64() >= Some(records) && troubles(&a, "c").is_empty());
    a.run(&["receipt", id, "--wait", "10ms"]).expect(3, "no outcome in time");
    a.stop();
    b.kill();
    b.start(&[]);
    assert!(b.metric(r#"tidepost_queue_depth{peer="c",queue="relay"}"#) >= Some(records as f64));

    c.start(&[]);
    wait_until("the host to commit", || c.version(STREAM) == records);
    // An operator who is about to stop the host can see at the relay that the answer has been
    // handed over.
    wait_until("the relay to hold the answer", || {
        let has_history =
            b.version(STREAM) == records || b.peer("c")["relay_deltas"].as_u64() >= Some(records);
        has_history && b.peer("a")["relay_deltas"].as_u64() >= Some(records)
    });
    c.wait_for_named_peer("a", "behind", false);
    c.stop();
    assert_holds(&c, STREAM, &trace);

    a.start(&[]);
    wait_until("the history to come back", || a.version(STREAM) == records);
    a.ok(DRAIN);
    assert_eq!(
        (a.receipt_state(id), &a.json(&["receipt", id])["version"]),
        ("committed".into(), &json!(records))
    );
    assert_holds(&a, STREAM, &trace);
    assert_eq!(a.json(&["streams"]), c.json(&["streams"]));
    assert!(!a.log().contains("the link to c is up") && !c.log().contains("the link to a is up"));
    wait_until("the relay to let go", || b.status()["relay_deltas"] == 0);
}

#[test]
fn a_trace_crosses_a_relay_between_ends_that_are_never_up_together() {
    a_trace_crosses("rustcode", true);
}

#[test]
fn so_it_does_where_the_relay_keeps_no_copy() {
    a_trace_crosses("json-crdt-blog-post", false);
}

#[test]
fn a_peer_behind_a_relay_is_live_by_its_beats_and_having_no_link_to_it_is_no_fault() {
    let ([mut a, mut b, mut c], _proxy) = line();
    a.start(&["link.expire_after=4s", "link.dead_after=4s", "api.wait=100s"]);
    assert_eq!(
        (&a.peer("c")["liveness"], &a.peer("c")["heard_s"]),
        (&json!("expired"), &json!(null))
    );
    b.start(&[]);
    c.start(&["link.expire_after=4s"]);
    a.wait_for_named_peer("c", "near", true);
    a.wait_for_named_peer("c", "liveness", "live");
    a.run(&["append", STREAM, "--create", "1"]).expect(0, "committed");
    let seen = a.peer("c");
    assert_eq!(
        ["link", "route", "via"].map(|field| &seen[field]),
        [&json!("down"), &json!("relay"), &json!(["b"])]
    );
    assert!(seen["heard_s"].is_u64() && a.ok(&["status"]).contains("via b"));
    assert_eq!(a.metric(r#"tidepost_link_optional{peer="c"}"#), Some(1.0));
    assert_eq!(a.metric(r#"tidepost_link_optional{peer="b"}"#), Some(0.0));

    c.kill();
    a.wait_for_named_peer("c", "liveness", "expired");
    assert_eq!((&a.peer("c")["heard_s"], troubles(&a, "c")), (&json!(4), vec![]));
}

#[test]
fn a_stopped_server_drains_through_its_relay_and_says_what_holds_it_up() {
    let ([a, mut b, mut c], _proxy) = line();
    let id = a.queue(STREAM, &numbers(0..100));
    let drain = |timeout| a.run(&["queue", "drain", "--peer", "c", "--timeout", timeout]);
    let said = drain("1s")
        .expect(3, "c is reached through b")
        .expect(3, "the link to b has been down")
        .stderr;
    assert!(!said.contains("link to c"), "{said}");
    b.start(&[]);
    wait_until("the relay to have it", || {
        drain("1s").expect(3, "").stderr.contains("on a relay's disk")
    });
    c.start(&[]);
    drain("100s").expect(0, "drained");
    assert_eq!(
        (a.receipt_state(&id), a.ok(&["read", STREAM])),
        ("committed".into(), numbers(0..100))
    );
}

#[test]
fn two_relays_in_a_row_carry_both_ways_and_a_wiped_one_loses_nothing() {
    let [mut a, mut b, mut c, mut d] = ["a", "b", "c", "d"].map(init);
    let (to_b, to_c) = (b.proxy(), c.proxy());
    a.add_peer(&b, &["--relay", "--address", &to_b.address()]);
    a.add_peer(&c, &["--relay"]);
    a.add_peer(&d, &["--via", "b"]);
    b.add_peer(&c, &["--address", &to_c.address()]);
    c.add_peer(&b, &[]);
    for relay in [&b, &c] {
        [&a, &d].into_iter().for_each(|end| relay.add_peer(end, &[]));
    }
    d.add_peer(&c, &["--relay", "--read", "*", "--address", &to_c.address()]);
    d.add_peer(&b, &["--relay", "--read", "*"]);
    d.add_peer(&a, &["--via", "c", "--read", "*", "--write", "*"]);
    a.start(&[]);
    b.start(&[]);
    let id = a.queue("doc@d", &numbers(0..100));
    wait_until("the relay to have it", || a.receipt_state(&id) == "relayed");
    b.kill();
    std::fs::remove_dir_all(b.dir().join("data")).unwrap();
    [&mut b, &mut c, &mut d].into_iter().for_each(|server| server.start(&[]));
    a.ok(&["receipt", &id, "--wait", "100s"]);
    wait_until("the history", || a.version("doc@d") == 100);
    d.ok(DRAIN);
    wait_until("no far server to be called trouble", || {
        troubles(&a, "c").is_empty() && troubles(&c, "a").is_empty()
    });
}

#[test]
fn a_write_with_no_grant_comes_back_through_the_relay_as_a_dead_letter() {
    let ([mut a, mut b, mut c], _proxy) = line();
    c.ok(&["peer", "set", "a", "--write", "other"]);
    let id = a.queue(STREAM, "1");
    [&mut a, &mut b, &mut c].into_iter().for_each(|server| server.start(&[]));
    a.run(&["receipt", &id, "--wait", "100s"]).expect(3, "rejected");
    assert_eq!(c.version(STREAM), 0);
    assert!(
        c.status()["refused"]
            .as_array()
            .unwrap()
            .iter()
            .any(|refused| refused["reason"] == "not_granted")
    );
    assert!(c.ok(&["status"]).contains("not_granted"));
}

#[test]
fn a_full_relay_takes_no_more_and_all_arrives_in_the_end() {
    let ([mut a, mut b, mut c], _proxy) = line();
    b.start(&["limits.relay_bytes=300 kB"]);
    a.start(&[]);
    (0..20).for_each(|n| assert_eq!(a.post_bytes(STREAM, random_bytes(n, 50_000), false), 202));
    wait_until("the relay to fill", || b.status()["relay_bytes"].as_u64() > Some(0));
    assert_eq!(b.status()["relay_limit_bytes"], 300_000);
    c.start(&[]);
    wait_until("all of it", || a.version(STREAM) == 20);
    a.ok(DRAIN);
    assert!(
        a.run(&["read", STREAM]).stdout
            == (0..20).flat_map(|n| random_bytes(n, 50_000)).collect::<Vec<_>>()
    );
}

#[test]
fn a_via_that_names_no_relay_is_accepted_and_pointed_out() {
    let [a, b, c] = ["a", "b", "c"].map(init);
    let add_c = ["peer", "add", "c", "--key", &c.key(), "--via", "b"];
    a.run(&add_c).expect(0, "nothing goes to c via b, which is not a peer");
    a.run(&add_c).expect(0, "c is a peer already");
    a.run(&["peer", "add", "b", "--key", &b.key()]).expect(0, "run `tidepost peer set b --relay`");
    a.wait_for_finding("warning", &["via b, which is not a relay"]);
    a.run(&["config", "check"]).expect(0, "which is not a relay");
    assert_eq!((&a.listed_peer("c")["via"], &a.peer("c")["via"]), (&json!(["b"]), &json!([])));

    assert!(
        !a.run(&["peer", "set", "b", "--relay"]).expect(0, "changed").stderr.contains("warning")
    );
    assert_eq!((&a.listed_peer("b")["relay"], &a.peer("c")["via"]), (&json!(true), &json!(["b"])));
    a.run(&["peer", "set", "c", "--via", "c"]).expect(1, "cannot be reached via itself");
    a.run(&["peer", "set", "b", "--no-relay"]).expect(0, "which is not a relay");
    a.ok(&["peer", "set", "c", "--clear", "via"]);
    assert_eq!(a.json(&["status"])["findings"], json!([]));
}

#[test]
fn a_fork_is_repaired_through_a_relay_while_the_command_waits() {
    let ([mut a, mut b, mut c], _proxy) = line();
    b.ok(&["peer", "set", "c", "--clear", "follow"]);
    c.queue(STREAM, &numbers(0..10));
    let before = c.snapshot();
    c.queue(STREAM, &numbers(10..20));
    for server in [&mut b, &mut a, &mut c] {
        server.start(&[]);
    }
    wait_until("the copy", || a.version(STREAM) == 20);
    c.stop();
    c.roll_back(&before);
    c.queue(STREAM, "100");
    c.start(&[]);
    wait_until("the fork to show", || a.status()["broken_streams"] != json!([]));

    c.run(&["repair", STREAM, "--from", "a"]).expect(0, "1 dead letter made");
    a.run(&["repair", STREAM, "--from", "c"]).expect(0, "is sound, at version 20");
    c.ok(&["queue", "requeue", "--all"]);
    wait_until("the requeued record", || a.version(STREAM) == 21);
    assert_eq!(a.ok(&["read", STREAM]), numbers(0..20) + "100\n");
}
