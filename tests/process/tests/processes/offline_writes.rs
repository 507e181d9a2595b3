//! Tests of writes at a real peer while the stream's host, which alone can commit them, is away.
//! The peer must promise no more than that they are queued, and each must later commit or become a
//! dead letter, which is kept for the operator.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::proxy::Proxy;

use crate::http::{expect, header, post};
use crate::{DRAIN, pair};

const LOG: &str = "log@north";

/// A pair whose host north has the record 0 and has been killed. Also returns the offset after that
/// record.
fn cut_off() -> (Server, Server, Proxy, String) {
    let (mut north, south, proxy) = pair();
    let end = header(
        &expect(post(&south, &format!("{LOG}?create=true"), "0"), 204),
        "stream-next-offset",
    );
    kill(&mut north, &south);
    (north, south, proxy, end)
}

fn kill(north: &mut Server, south: &Server) {
    north.kill();
    south.wait_for_peer("link", "down");
}

fn restart(north: &mut Server, south: &Server) {
    north.start(&[]);
    south.wait_for_peer("link", "up");
    wait_until("the outcomes", || {
        ["outbound", "unsettled"].iter().all(|queue| south.status()["peers"][0][queue] == 0)
    });
}

fn produce(server: &Server, epoch: u64, seq: u64) -> RequestBuilder {
    let request = post(server, LOG, &format!("\"{epoch}.{seq}\"")).header("producer-id", "till");
    request.header("producer-epoch", epoch).header("producer-seq", seq)
}

fn outbound(server: &Server) -> Value {
    server.status()["peers"][0]["outbound"].clone()
}

#[test]
fn the_records_of_a_queued_create_for_a_stream_that_exists_become_a_dead_letter() {
    let (mut north, south, _proxy, _) = cut_off();
    let create = || {
        south
            .request(Method::PUT, &format!("/v1/stream/{LOG}"))
            .header("content-type", "application/json")
    };
    let [with_records, without] =
        [create().body("[1, 2]"), create()].map(|put| header(&expect(put, 202), "location"));
    restart(&mut north, &south);
    assert_eq!(
        [&south.get(&with_records)["state"], &south.get(&without)["state"]],
        ["rejected", "duplicate"]
    );
    expect(create().body("[3]"), 200);
    assert_eq!(south.status()["dead_letters"], 1);
    south.ok(&["queue", "requeue", "--all"]);
    wait_until("the records", || north.version(LOG) == 3);
    assert_eq!(north.ok(&["read", LOG]), "0\n1\n2\n");
}

#[test]
fn a_queued_create_is_answered_with_the_streams_type() {
    let (_north, south, _proxy, _) = cut_off();
    let answer = expect(
        south.request(Method::PUT, "/v1/stream/text@north").header("content-type", "text/plain"),
        202,
    );
    assert_eq!(
        ["content-type", "tidepost-state"].map(|name| header(&answer, name)),
        ["text/plain", "queued"]
    );
}

#[test]
fn a_conditional_write_gets_no_success_before_its_host_has_judged_it() {
    let (mut north, south, _proxy, end) = cut_off();
    let (end, path) = (format!("\"{end}\""), format!("/v1/stream/{LOG}"));
    for request in [
        post(&south, LOG, "1").header("if-match", &end),
        post(&south, LOG, "1").header("if-match", "*"),
        produce(&south, 0, 0).header("if-match", &end),
        south.request(Method::DELETE, &path).header("if-match", &end),
        south.request(Method::PUT, &path).header("if-none-match", "*"),
    ] {
        assert_eq!(header(&expect(request, 503), "retry-after"), "1");
    }
    assert_eq!(outbound(&south), 0);
    expect(post(&south, LOG, "1").header("if-match", &end).header("prefer", "respond-async"), 202);
    restart(&mut north, &south);
    assert_eq!(north.ok(&["read", LOG]), "0\n1\n");

    // A paused host takes a remote's write and gives no outcome, so that one is queued.
    north.ok(&["queue", "pause"]);
    let mut south = south;
    south.stop();
    south.start(&["api.wait=10ms"]);
    south.wait_for_peer("link", "up");
    let states = [&north, &south].map(|server| {
        header(&expect(post(server, LOG, "2").header("if-match", &end), 503), "tidepost-state")
    });
    assert_eq!(states, ["", "queued"]);
}

#[test]
fn a_producer_whose_host_is_away_is_checked_and_answered_here_and_nothing_repeats() {
    let (mut north, mut south, _proxy, _) = cut_off();
    for seq in 0..3 {
        let answer = expect(produce(&south, 1, seq), 200);
        assert_eq!(
            ["tidepost-state", "producer-seq"].map(|name| header(&answer, name)),
            ["queued", &seq.to_string()]
        );
    }
    south.kill();
    south.start(&["api.wait=100s"]);
    assert_eq!(header(&expect(produce(&south, 1, 1), 204), "producer-seq"), "2");
    assert_eq!(header(&expect(produce(&south, 1, 4), 409), "producer-expected-seq"), "3");
    assert_eq!(header(&expect(produce(&south, 0, 0), 403), "producer-epoch"), "1");
    expect(produce(&south, 2, 1), 400);
    expect(produce(&south, 1, 3).header("prefer", "respond-async"), 202);
    assert_eq!(outbound(&south), 4);

    restart(&mut north, &south);
    assert_eq!(header(&expect(produce(&south, 1, 0), 204), "producer-seq"), "3");
    expect(produce(&north, 1, 4), 200);
    assert_eq!(header(&expect(produce(&south, 1, 5), 200), "tidepost-state"), "");
    kill(&mut north, &south);
    expect(produce(&south, 1, 5), 204);
    restart(&mut north, &south);
    assert_eq!(south.get(&format!("/v1/stream/{LOG}?max_bytes=1")), json!([0]));
    assert_eq!(north.get("/v1/stream/log"), json!([0, "1.0", "1.1", "1.2", "1.3", "1.4", "1.5"]));
    south.ok(DRAIN);
}

#[test]
fn a_producers_write_that_is_rejected_later_is_a_dead_letter_and_frees_its_number() {
    let (mut north, mut south, _proxy, _) = cut_off();
    let mut as_text = produce(&south, 0, 1).build().unwrap();
    as_text.headers_mut().insert("content-type", "text/plain".try_into().unwrap());
    let (client, _) = produce(&south, 0, 1).build_split();
    expect(produce(&south, 0, 0), 200);
    expect(RequestBuilder::from_parts(client, as_text), 200);
    expect(produce(&south, 0, 2), 200);
    restart(&mut north, &south);
    assert_eq!(south.status()["dead_letters"], 2);

    south.stop();
    south.start(&["api.wait=100s"]);
    south.wait_for_peer("link", "up");

    // A 409 would make the producer wait for ever for writes that it takes for done.
    let assert_told_of_the_letters = || {
        let answer = expect(produce(&south, 0, 3), 412);
        assert_eq!(header(&answer, "producer-expected-seq"), "1");
        assert!(answer.text().unwrap().contains("dead letters"));
    };
    assert_told_of_the_letters();
    kill(&mut north, &south);
    assert_told_of_the_letters();
    (1..4).for_each(|seq| drop(expect(produce(&south, 0, seq), 200)));
    restart(&mut north, &south);
    assert_eq!(north.get("/v1/stream/log"), json!([0, "0.0", "0.1", "0.2", "0.3"]));
}

#[test]
fn a_producer_that_is_not_known_here_is_taken_at_any_number() {
    let (mut north, south, _proxy) = pair();
    north.ok(&["create", LOG]);
    (0..3).for_each(|seq| drop(expect(produce(&north, 0, seq), 200)));
    kill(&mut north, &south);
    expect(produce(&south, 0, 3), 200);
    restart(&mut north, &south);
    assert_eq!(north.version(LOG), 4);
}

#[test]
fn a_producer_is_refused_with_no_write_for_a_stream_that_is_known_to_be_closed() {
    let (mut north, south, _proxy) = pair();
    south.ok(&["create", LOG]);
    expect(produce(&south, 0, 0).header("stream-closed", "true"), 200);
    let assert_refused = || {
        let answer = expect(produce(&south, 0, 1), 409);
        let names = ["stream-closed", "producer-expected-seq", "tidepost-receipt"];
        assert_eq!(names.map(|name| header(&answer, name)), ["true", "1", ""]);
    };
    assert_refused();
    expect(produce(&south, 0, 0).header("stream-closed", "true"), 204);
    kill(&mut north, &south);
    assert_refused();
    assert_eq!(outbound(&south), 0);

    // After this server's own delete the name stands for a new stream, in which the producer begins
    // again.
    south.ok(&["delete", LOG, "--yes"]);
    south.ok(&["create", LOG]);
    expect(produce(&south, 0, 0), 200);
    restart(&mut north, &south);
    assert_eq!(north.get("/v1/stream/log"), json!(["0.0"]));
}

#[test]
fn a_producer_that_keeps_meeting_one_gap_is_told_to_stop() {
    let (north, _south, _proxy) = pair();
    north.ok(&["create", LOG]);
    let statuses: Vec<_> =
        (0..40).map(|_| produce(&north, 0, 1).send().unwrap().status().as_u16()).collect();
    assert_eq!((statuses[0], statuses[39]), (409, 412));
}

#[test]
fn a_producers_short_write_does_not_overtake_a_long_one_that_is_still_arriving() {
    let (mut north, south, _proxy, _) = cut_off();
    let mut long = TcpStream::connect(south.address("api")).unwrap();
    let head = format!(
        "POST /v1/stream/{LOG} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {}\r\nContent-Type: application/json\r\n\
         Producer-Id: till\r\nProducer-Epoch: 0\r\nProducer-Seq: 0\r\nContent-Length: 5\r\n\r\n",
        south.token()
    );
    long.write_all(head.as_bytes()).unwrap();
    thread::scope(|scope| {
        let short = scope.spawn(|| expect(produce(&south, 0, 1), 200));
        // The body takes longer than any write waits for one that has not begun to arrive.
        for byte in b"\"0.0\"" {
            thread::sleep(Duration::from_millis(500));
            long.write_all(&[*byte]).unwrap();
        }
        short.join().unwrap();
    });
    restart(&mut north, &south);
    assert_eq!(north.get("/v1/stream/log"), json!([0, "0.0", "0.1"]));
}

#[test]
fn a_producer_that_is_known_to_be_out_of_turn_gets_no_success_and_changes_nothing_that_is_known() {
    let (mut north, mut south, _proxy) = pair();
    south.ok(&["create", LOG]);
    expect(produce(&south, 1, 0), 200);
    expect(produce(&south, 5, 3), 400);
    south.stop();
    south.start(&["api.wait=10ms"]);
    south.wait_for_peer("link", "up");
    north.ok(&["queue", "pause"]);
    expect(produce(&south, 0, 0), 403);
    expect(produce(&south, 1, 7), 503);
    kill(&mut north, &south);
    expect(produce(&south, 0, 0), 403);
    expect(produce(&south, 1, 8), 409);
    expect(produce(&south, 1, 1), 200);
}

#[test]
fn append_takes_the_type_of_a_stream_whose_create_is_queued() {
    let (mut north, south, _proxy, _) = cut_off();
    south.ok(&["create", "text@north", "--content-type", "text/plain"]);
    south.pipe(&["append", "text@north"], b"high tide\n").expect(0, "queued");
    restart(&mut north, &south);
    assert_eq!(north.ok(&["read", "text"]), "high tide\n");
}
