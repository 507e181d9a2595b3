//! Tests of links between real servers over a proxy that delays, throttles, cuts and silently
//! discards. Queues must keep moving, in order, and one bad peer must not delay another.
//!
//! A prefix such as `f7_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use std::net::TcpListener;
use std::time::Duration;

use tidepost_tests::process::{Server, random_bytes, wait_until};
use tidepost_tests::proxy::Line;

use crate::{DRAIN, alone, init, numbers, pair, program, stopped_pair};

#[test]
fn f7_a_peer_that_dials_in_gets_its_queue_however_long_the_wait_to_dial_it_is() {
    let (mut north, mut south, proxy) = stopped_pair();
    // north's own dials can never succeed, so only south's can move the queue.
    let dead_end = south.proxy();
    dead_end.set(Line { refuses: true, ..Line::default() });
    north.edit_config(|text| {
        text.replace("address = []", &format!("address = [\"{}\"]", dead_end.address()))
    });
    south.edit_config(|text| text.replace("append = []", "append = [\"*\"]"));
    north.start(&["link.redial_max=24h"]);
    north
        .pipe(&["append", "a@south", "--create", "--id", "x"], numbers(0..100).as_bytes())
        .expect(0, "queued");
    wait_until("a few dials", || dead_end.connections() >= 4);
    south.start(&[]);
    wait_until("the queue", || south.version("a") == 100);
    assert_eq!(proxy.connections(), 1);
}

#[test]
fn f8_twenty_peers_that_accept_and_never_answer_hold_up_nothing() {
    let (north, south, _proxy) = pair();
    let silent: Vec<_> = (0..20).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    for (n, listener) in silent.iter().enumerate() {
        let (peer, address) =
            (init(&format!("unheard{n}")), listener.local_addr().unwrap().to_string());
        north.add_peer(&peer, &["--read", "*", "--address", &address]);
        north.run(&["append", &format!("a@{}", peer.name), "--no-wait", "1"]).expect(0, "queued");
    }
    let _held: Vec<_> = silent.iter().map(|listener| listener.accept().unwrap()).collect();
    for server in [&north, &south].repeat(50) {
        assert_eq!(server.post_bytes("a@north", vec![1], true), 204);
    }
    wait_until("a dial to time out", || {
        north.status()["peers"][1]["last_error"].to_string().contains("no answer within 10s")
    });
    assert_eq!(north.status()["peers"][0]["link"], "up");
}

#[test]
fn f9_ten_thousand_separate_deltas_cross_a_long_link_in_order_and_in_few_messages() {
    let (north, south, proxy) = pair();
    proxy.set(Line { delay: Duration::from_millis(150), ..Line::default() });
    south
        .pipe(
            &["append", "a@north", "--create", "--no-wait", "--id", "x"],
            numbers(0..10_000).as_bytes(),
        )
        .expect(0, "queued");
    south.ok(DRAIN);
    assert_eq!(north.ok(&["read", "a"]), numbers(0..10_000));
    assert!(south.metric(r#"tidepost_ack_latency_seconds_count{peer="north"}"#) < Some(500.0));
}

#[test]
fn f10_a_full_outbound_queue_answers_429_and_recovers() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.start(&["limits.outbound_bytes=100 kB"]);
    let accepted = (0..100)
        .take_while(|n| south.post_bytes("a@north", random_bytes(*n, 9000), false) == 202)
        .count() as u64;
    assert_eq!((accepted, south.post_bytes("a@north", vec![1], false)), (11, 429));
    let input = south.file("input", numbers(0..1000));
    south
        .run(&["append", "b@north", "--id", "x", "--file", &input])
        .expect(1, "raise limits.outbound_bytes");
    assert_eq!(
        (south.refusals("queue_full"), &south.status()["peers"][0]["outbound"]),
        (3, &accepted.into())
    );
    north.start(&[]);
    south.ok(DRAIN);
    assert_eq!(
        north.run(&["read", "a"]).stdout,
        (0..accepted).flat_map(|n| random_bytes(n, 9000)).collect::<Vec<_>>()
    );
    assert_eq!(south.post_bytes("a@north", vec![1], false), 202);
}

#[test]
fn f13_a_path_that_discards_everything_is_found_dead_and_dialled_again() {
    let (mut north, mut south, proxy) = stopped_pair();
    // Only south has a short timeout, so north has to learn from south's hello how often to send
    // heartbeats.
    north.start(&[]);
    south.start(&["link.dead_after=2s"]);
    south.wait_for_peer("link", "up");
    let connections = proxy.connections();
    proxy.set(Line { swallows: true, ..Line::default() });
    let mut written = 0;
    wait_until("a new dial", || {
        south.ok(&["append", "a@north", "--create", "--no-wait", &written.to_string()]);
        written += 1;
        proxy.connections() > connections
    });
    south.wait_for_log("north was silent for 2s");
    proxy.set(Line::default());
    south.ok(DRAIN);
    assert_eq!(north.ok(&["read", "a"]), numbers(0..written));
}

#[test]
fn f14_a_delta_that_takes_longer_than_every_timeout_is_sent_once() {
    const LENGTH: usize = 130_000;
    let (mut north, mut south, proxy) = stopped_pair();
    proxy.set(Line {
        delay: Duration::from_millis(500),
        bits_per_s: Some(64_000),
        ..Line::default()
    });
    let timeouts = ["link.dead_after=8s", "flow.stall_after=8s", "peers.north.follow=[]"];
    north.start(&timeouts[..2]);
    south.start(&timeouts);
    assert_eq!(south.post_bytes("a@north", random_bytes(1, LENGTH), false), 202);
    south.ok(DRAIN);
    assert!(north.run(&["read", "a"]).stdout == random_bytes(1, LENGTH));
    assert_eq!(
        (proxy.connections(), south.metric(r#"tidepost_retransmissions_total{peer="north"}"#)),
        (1, Some(0.0))
    );
    assert!(proxy.bytes()[0] < LENGTH as u64 * 11 / 10, "{:?}", proxy.bytes());
}

#[test]
fn a_large_delta_gets_through_a_link_that_keeps_being_cut() {
    const LENGTH: usize = 2_000_000;
    let (north, south, proxy) = pair();
    proxy.set(Line { bits_per_s: Some(8_000_000), ..Line::default() });
    south.post_bytes("a@north", random_bytes(1, LENGTH), false);
    let mut cut_at = 0;
    wait_until("the delta", || {
        if proxy.bytes()[0] > cut_at + LENGTH as u64 / 5 {
            proxy.cut();
            cut_at = proxy.bytes()[0];
        }
        north.version("a") == 1
    });
    assert!(proxy.connections() > 1 && north.run(&["read", "a"]).stdout == random_bytes(1, LENGTH));
}

#[test]
fn addresses_are_tried_in_turn_and_names_are_resolved() {
    let (north, mut south) = (alone(), Server::init(&program(), "south", &[]));
    south.edit_config(|text| text.replacen("127.0.0.1:0", "none", 1));
    let (dead_end, port) = (north.proxy(), north.address("link").port());
    dead_end.set(Line { refuses: true, ..Line::default() });
    north.add_peer(&south, &["--read", "*"]);
    south.add_peer(
        &north,
        &["--address", &dead_end.address(), "--address", &format!("localhost:{port}")],
    );
    south.start(&[]);
    // One connection serves both directions, so south needs no port of its own.
    north.ok(&["append", "a", "--create", "1"]);
    wait_until("the copy", || south.version("a@north") == 1);
    assert_eq!(dead_end.connections(), 1);
}

#[test]
fn links_work_over_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("this machine has no IPv6 loopback");
    }
    let (mut north, mut south) = (init("north"), init("south"));
    north.add_peer(&south, &["--append", "*"]);
    north.start(&["link.listen=[::1]:0"]);
    south.add_peer(&north, &["--address", &north.address("link").to_string()]);
    south.start(&["api.wait=100s"]);
    south.run(&["append", "a@north", "--create", "1"]).expect(0, "committed");
}

#[test]
fn text_crosses_the_link_compressed() {
    let (north, south, proxy) = pair();
    // The rate is low enough for compression to pay.
    south.edit_config(|text| text + "rate = \"8 Mbit/s\"\n");
    south.signal(rustix::process::Signal::HUP);
    south.wait_for_log("reloaded");
    let text = "{\"sensor\":\"bilge pump\",\"state\":\"running\"}\n".repeat(20_000);
    south.pipe(&["append", "a@north", "--create"], text.as_bytes()).expect(0, "");
    south.ok(DRAIN);
    assert!(north.ok(&["read", "a"]) == text && proxy.bytes()[0] < text.len() as u64 / 20);
}

#[test]
fn f14_a_line_too_thin_for_a_whole_tls_record_within_the_timeouts_is_neither_dead_nor_stalled() {
    let (mut north, mut south, proxy) = stopped_pair();
    // 16 KiB take over 8 s, and a piece takes under one.
    proxy.set(Line { bits_per_s: Some(16_000), ..Line::default() });
    let timeouts = ["link.dead_after=6s", "flow.stall_after=6s", "peers.north.follow=[]"];
    north.start(&timeouts[..2]);
    south.start(&timeouts);
    assert_eq!(south.post_bytes("a@north", random_bytes(1, 20_000), false), 202);
    south.ok(DRAIN);
    assert_eq!(
        (proxy.connections(), south.metric(r#"tidepost_retransmissions_total{peer="north"}"#)),
        (1, Some(0.0))
    );
}
