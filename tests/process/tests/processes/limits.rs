//! Tests that a real server stays within its limits: on strangers' connections, slow clients,
//! memory and the size of its log. They also cover a clean stop, and disk space that is given back.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use reqwest::Method;
use rustix::process::Signal;
use tidepost_tests::process::{Ran, Server, random_bytes, wait_until};
use tidepost_tests::proxy::Line;

use crate::{DRAIN, alone, init, numbers, pair, stopped_pair};

fn connect(server: &Server, listener: &str, start: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.address(listener)).unwrap();
    // The server may refuse before it has read all.
    let _ = socket.write_all(start.as_bytes());
    socket
}

/// All that the server says before it closes.
fn answer(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = socket.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into()
}

fn post_head(server: &Server, length: usize) -> String {
    let token = server.token();
    format!(
        "POST /v1/stream/a?create=true HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\ncontent-type: text/plain\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
    )
}

#[test]
fn strangers_who_connect_and_wait_keep_no_peer_out_and_fill_no_log() {
    let (mut north, mut south, _proxy) = stopped_pair();
    north.start(&[]);
    let _strangers: Vec<_> = (0..400).map(|_| connect(&north, "link", "")).collect();
    wait_until("the count", || {
        north.refusals("too_many_connections") + north.refusals("handshake_timeout") >= 400 - 256
    });
    south.start(&["api.wait=100s"]);
    south.run(&["append", "a@north", "--create", "1"]).expect(0, "committed");
    north.wait_for_log("at most 256 may wait");
    assert!(north.log().lines().count() < 25, "{}", north.log());
}

#[test]
fn a_handshake_that_stalls_or_is_not_tls_is_ended_and_counted() {
    let mut north = init("north");
    north.start(&["link.dead_after=300ms"]);
    answer(connect(&north, "link", ""));
    answer(connect(&north, "link", "GET / HTTP/1.1\r\n\r\n"));
    wait_until("the counts", || {
        north.refusals("handshake_timeout") + north.refusals("handshake") == 2
    });
    north.wait_for_log("a handshake gets 300ms");
}

#[test]
fn slow_clients_are_dropped_and_accepted_nothing() {
    let north = alone();
    let (no_head, half_body) = (
        connect(&north, "api", "POST /v1/str"),
        connect(&north, "api", &(post_head(&north, 100) + "half")),
    );
    assert_eq!(north.post_bytes("other", vec![1], true), 204);
    assert!(answer(half_body).contains("408 Request Timeout"));
    answer(no_head);
    wait_until("the counts", || north.refusals("slow_client") == 2);
    assert_eq!(north.version("a"), 0);
}

#[test]
fn a_request_that_is_too_large_or_too_deep_is_refused_by_name_and_counted() {
    let north = alone();
    assert!(
        answer(connect(&north, "api", &post_head(&north, 1 << 40))).contains("at most 16 MiB"),
        "before any of it is sent"
    );
    answer(connect(&north, "api", &format!("GET / HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(66_000))));
    wait_until("the counts", || north.refusals("too_large") == 2);
    let deep = north
        .request(Method::POST, "/v1/stream/a")
        .header("content-type", "application/json")
        .body("[".repeat(200) + &"]".repeat(200));
    assert!(
        deep.send().unwrap().text().unwrap().contains("128 deep")
            && north.refusals("too_deep") == 1
    );
}

#[test]
fn a_refusal_that_comes_before_the_body_is_read_reaches_a_client_that_is_still_sending() {
    let north = alone();
    let head = "POST /v1/stream/a HTTP/1.1\r\nhost: x\r\ncontent-length: 2000000\r\n\r\n";
    let said = answer(connect(&north, "api", &(head.to_owned() + &"x".repeat(2_000_000))));
    assert!(said.contains("401 Unauthorized") && said.contains("connection: close"), "{said}");
    for _ in 0..20 {
        assert_eq!(
            north
                .anonymous(Method::POST, "api", "/v1/stream/a")
                .body(vec![0; 1 << 20])
                .send()
                .unwrap()
                .status(),
            401
        );
    }
}

#[test]
fn bodies_together_hold_bounded_memory() {
    let north = alone();
    // Each client's buffer holds at least the bytes that it sent, and a shorter body's buffer holds
    // more.
    for (clients, sent) in [(17, (16 << 20) - 1), (36, 7 << 20)] {
        let (start, refusals) =
            (post_head(&north, 16 << 20) + &"x".repeat(sent), north.refusals("too_busy"));
        let unfinished: Vec<_> = (0..clients).map(|_| connect(&north, "api", &start)).collect();
        wait_until("the refusal", || north.refusals("too_busy") > refusals);
        drop(unfinished);
        wait_until("room again", || north.post_bytes("b", vec![1; 1 << 20], true) == 204);
    }
}

#[test]
fn clients_cannot_take_the_descriptors_that_the_disk_needs() {
    let mut north = init("north");
    north.start_after("ulimit -n 200");
    let unfinished: Vec<_> =
        (0..300).map(|_| connect(&north, "api", &post_head(&north, 100))).collect();
    assert!(
        answer(connect(&north, "api", "GET / HTTP/1.1\r\n\r\n")).contains("at most 66 connections")
    );
    assert!(north.refusals("too_many_connections") > 0);
    north.ok(&["append", "c", "--create", "--content-type", "text/plain", &"x".repeat(100_000)]);
    drop(unfinished);
    north.run(&["append", "a", "--create", "--content-type", "text/plain", &"x".repeat(100_000)]);
    wait_until("room again", || north.run(&["append", "b", "--create", "1"]).code == Some(0));
    assert_eq!(north.status()["state"], "ready");
}

#[test]
fn no_payload_and_no_secret_reaches_a_log() {
    let (north, south, _proxy) = pair();
    let post = |path: &str, body: &'static str| {
        south.request(Method::POST, path).header("content-type", "application/json").body(body)
    };
    post("/v1/stream/missing@north", "\"PRIVATE\"")
        .header("prefer", "respond-async")
        .send()
        .unwrap();
    post("/v1/stream/a?create=true", "{PRIVATE").send().unwrap();
    post("/v1/stream/a?create=PRIVATE", "1").header("idempotency-key", "PRIVATE").send().unwrap();
    post("/v1/admin/peers", "{\"name\": \"PRIVATE PRIVATE\"}").send().unwrap();
    south.anonymous(Method::GET, "api", "/v1/stream/a").bearer_auth("PRIVATE").send().unwrap();
    wait_until("the lines", || south.log().contains("dead letter") && south.log().contains("401"));
    let logs = north.log() + &south.log();
    let key = std::fs::read_to_string(south.dir().join("server.key")).unwrap();
    assert!(
        ["PRIVATE", &south.token(), key.lines().nth(1).unwrap()]
            .iter()
            .all(|secret| !logs.contains(secret)),
        "{logs}"
    );
}

#[test]
fn sigterm_answers_waiting_writes_and_stops_cleanly_whatever_the_link_and_clients_do() {
    let (mut north, mut south, proxy) = pair();
    proxy.set(Line { swallows: true, ..Line::default() });
    let waiting = south.command(&["append", "a@north", "--create", "1"]).spawn().unwrap();
    south.wait_for_peer("outbound", 1);
    let _stuck = connect(&south, "api", &post_head(&south, 100));
    south.stop();
    Ran::of(waiting).expect(0, "queued");
    assert_eq!(south.json(&["status"])["last_exit"], "clean");
    proxy.set(Line::default());
    south.ok(DRAIN);
    north.stop();
    assert_eq!(north.ok(&["read", "a"]), "1\n");
}

#[test]
fn a_drain_gives_up_on_a_frozen_server() {
    let north = alone();
    north.signal(Signal::STOP);
    north.run(&["queue", "drain", "--timeout", "100ms"]).expect(3, "no answer in time");
}

#[test]
fn a_busy_pipe_into_a_stopped_server_lets_it_start() {
    let mut north = init("north");
    let mut append =
        north.command(&["append", "a", "--create"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut pipe, (stop, stopped)) =
        (append.stdin.take().unwrap(), std::sync::mpsc::channel::<()>());
    let writer = std::thread::spawn(move || {
        let ticks = std::iter::from_fn(|| {
            stopped.recv_timeout(std::time::Duration::from_millis(2)).is_err().then_some(())
        });
        (0..).zip(ticks).map(|(n, ())| writeln!(pipe, "{n}").unwrap()).count() as u64
    });
    wait_until("some records", || !north.run(&["read", "a"]).stdout.is_empty());
    north.start(&[]);
    stop.send(()).unwrap();
    let written = writer.join().unwrap();
    Ran::of(append).expect(0, "committed");
    assert_eq!(north.ok(&["read", "a"]), numbers(0..written));
}

#[test]
fn other_input_under_a_used_id_appends_nothing_and_a_part_that_is_rejected_is_named() {
    let (north, south, _proxy) = pair();
    south.ok(&["append", "a@north", "--create", "--id", "x", "1", "2", "3"]);
    south.run(&["append", "a@north", "--id", "x", "7", "8", "9", "10"]).expect(3, "other records");
    assert_eq!(north.version("a"), 3);
    south
        .run(&["append", "a@north", "--id", "x", "1", "8", "9", "4"])
        .expect(3, "rejected records: 2-3; others in the request: 1 committed");
}

#[test]
fn with_keep_sent_at_zero_the_space_comes_back_after_a_drain() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.start(&["retention.keep_sent=0", "peers.north.follow=[]"]);
    for (n, length) in (0..).zip([[1_000_000; 20].as_slice(), &[50_000; 480]].concat()) {
        assert_eq!(south.post_bytes("a@north", random_bytes(n, length), false), 202);
    }
    assert!(south.disk_use("") >= 44_000_000);
    north.start(&[]);
    south.ok(DRAIN);
    // The reserve file takes 4 MiB.
    wait_until("the space", || south.disk_use("") < 6_000_000);
    assert_eq!(north.version("a"), 500);
}
