//! Tests of the real `append` command with inputs that are flawed or endless, and with servers that
//! are away, full or not Tidepost at all. Its exit status must say what became of the records.

use std::io::{PipeWriter, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use reqwest::Method;
use serde_json::Value;
use tidepost_tests::process::{Running, Server, wait_until};

use super::Mock;
use crate::{DRAIN, alone, init, numbers, stopped_pair};

fn start_pipe(server: &Server, arguments: &[&str]) -> (Running, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut command = server.command(arguments);
    command.stdin(reader);
    if arguments.contains(&"--url") {
        command.env("TIDEPOST_TOKEN", server.token());
    }
    (Running::start(command), writer)
}

#[test]
fn a_redirect_is_not_followed_and_a_strangers_success_counts_for_nothing() {
    let north = init("north");
    let proxy = Mock::start(|request| {
        if request.contains("/login") { "200 OK" } else { "302 Found\r\nlocation: /login" }
    });
    let said = north
        .run(&["append", "a", "1", "--url", &proxy.url])
        .expect(1, "redirect to /login")
        .stderr;
    assert!(
        !said.contains("was appended") && !proxy.requests().concat().contains("/login"),
        "{said}"
    );

    let portal = Mock::start(|_| "200 OK");
    let said =
        north.run(&["append", "a", "1", "--url", &portal.url]).expect(1, "not Tidepost's").stderr;
    assert!(!said.contains("was appended") && !said.contains("stopped after"), "{said}");
}

#[test]
fn a_pipe_outlasts_a_proxys_502_and_a_lost_receipt_is_no_failure() {
    let posts = AtomicUsize::new(0);
    let proxy = Mock::start(move |request| match request.starts_with("POST") {
        true if posts.fetch_add(1, Ordering::Relaxed) < 3 => "502 Bad Gateway",
        true => "204 No Content\r\ntidepost-receipt: 0000000000000001-1",
        false => "404 Not Found",
    });
    init("north")
        .pipe(&["append", "a", "--url", &proxy.url], b"1\n")
        .expect(0, "committed 1 record");
}

#[test]
fn a_pipe_into_a_text_stream_keeps_the_bytes_of_a_line_that_is_not_utf8() {
    let (north, input) = (alone(), b"one\ncaf\xe9\ntorn \xe2\x82\n\0\0\0four\nfive\n");
    north.ok(&["create", "log", "--content-type", "text/plain"]);
    north.pipe(&["append", "log"], input).expect(0, "committed 5 records");
    assert_eq!(north.run(&["read", "log"]).stdout, input);
    north
        .run(&["append", "log", "--file", &north.file("in", input)])
        .expect(1, "line 2")
        .expect(1, "--encoding");
    assert_eq!(north.version("log"), 5);
    north.pipe(&["append", "log"], b"one\rtwo\r").expect(0, "a carriage return alone ends no line");
}

#[test]
fn a_pipe_into_a_json_stream_shows_its_bad_lines_and_goes_on() {
    let north = alone();
    let (append, mut pipe) = start_pipe(&north, &["append", "a", "--create"]);
    pipe.write_all(b"{\"n\":1}\n\"caf\xe9\"\n{\"torn\":\n{\"n\":2}\n{\"n\":3}\n").unwrap();
    append.wait_for_message("\"caf\\xe9\"");
    wait_until("the lines after them", || north.version("a") == 3);
    pipe.write_all(b"404 not found\n{\"n\":4}\n{\"cut").unwrap();
    drop(pipe);
    append.finish().expect(3, "{\"torn\":").expect(3, "404 not found").expect(3, "4 lines");
    assert_eq!(north.ok(&["read", "a"]), "{\"n\":1}\n{\"n\":2}\n{\"n\":3}\n{\"n\":4}\n");
}

#[test]
fn a_pipe_goes_on_after_a_record_that_the_host_finds_too_large() {
    let mut north = init("north");
    north.start(&["limits.max_delta=10"]);
    for (stream, flags) in [("plain", &[][..]), ("keyed", &["--id", "log"])] {
        let append = [&["append", stream, "--create"], flags].concat();
        north.pipe(&append, b"1\n2\n\"far too long\"\n3\n").expect(3, "\"far too long\"");
        assert_eq!(north.ok(&["read", stream]), numbers(1..4));
    }
}

#[test]
fn an_encoding_can_be_named_and_a_byte_order_mark_overrides_it() {
    let north = alone();
    north.ok(&[
        "append",
        "a",
        "--create",
        "--encoding",
        "latin1",
        "--file",
        &north.file("in", b"\"caf\xe9\"\n"),
    ]);
    north
        .pipe(&["append", "a", "--encoding", "latin1"], "\u{feff}\"café\"".as_bytes())
        .expect(0, "");
    let unmarked: Vec<u8> = "\"café\"\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    north.pipe(&["append", "a", "--encoding", "UTF-16LE"], &unmarked).expect(0, "");
    assert_eq!(north.ok(&["read", "a"]), "\"café\"\n".repeat(3));
    north.pipe(&["append", "a", "--encoding", "runic"], b"1").expect(2, "latin1");
    north
        .pipe(&["append", "b", "--content-type", "image/png", "--encoding", "latin1"], b"1")
        .expect(2, "for text");
}

#[test]
fn json_lines_are_appended_a_line_at_a_time_as_they_arrive() {
    let north = alone();
    for (n, kind) in
        ["application/x-ndjson", "application/jsonl; charset=utf-8", "application/fhir+NDJSON"]
            .iter()
            .enumerate()
    {
        let stream = format!("lines-{n}");
        let (append, mut pipe) =
            start_pipe(&north, &["append", &stream, "--create", "--content-type", kind]);
        pipe.write_all(b"{\"n\":1}\r\n{\"n\":2}\n").unwrap();
        wait_until("both records", || north.version(&stream) == 2);
        drop(pipe);
        append.finish().expect(0, "committed 2 records");
        assert_eq!(north.ok(&["read", &stream]), "{\"n\":1}\n{\"n\":2}\n");
    }
}

#[test]
fn split_lines_keeps_every_byte_of_a_binary_record() {
    let north = alone();
    let post = north.request(Method::POST, "/v1/stream/a?create=true&split=lines");
    let post = post.header("content-type", "application/octet-stream").body("\u{feff}a\r\nb\r");
    assert_eq!(post.send().unwrap().status(), 204);
    let read = north.request(Method::GET, "/v1/stream/a").send().unwrap();
    assert_eq!(read.bytes().unwrap(), "\u{feff}a\r\nb\r\n");
}

#[test]
fn append_and_split_lines_give_the_same_records() {
    let (north, mut rng) = (alone(), fastrand::Rng::with_seed(1));
    let records = |stream: &str| -> Vec<Value> {
        let page = north.get(&format!("/v1/records/{stream}"));
        let data = |record: &Value| [record["data"].clone(), record["data_base64"].clone()].into();
        page["records"].as_array().unwrap().iter().map(data).collect()
    };
    let mut inputs: Vec<Vec<u8>> =
        ["\n", "\r", "\r\n", "a\r\r\n\n\nb\r", "a\rb\n \n"].map(Vec::from).into();
    inputs.extend((0..8).map(|_| (0..40).map(|_| b"\r\r\n\n a\xe9\0"[rng.usize(..8)]).collect()));
    for (n, input) in inputs.iter().enumerate() {
        let kind = ["application/x-ndjson", "text/plain"][n % 2];
        let [posted, piped, keyed] = ["posted", "piped", "keyed"].map(|way| format!("{way}-{n}"));
        let post =
            north.request(Method::POST, &format!("/v1/stream/{posted}?create=true&split=lines"));
        assert!(
            post.header("content-type", kind)
                .body(input.clone())
                .send()
                .unwrap()
                .status()
                .is_success()
        );
        north.pipe(&["append", &piped, "--create", "--content-type", kind], input).expect(0, "");
        north
            .pipe(&["append", &keyed, "--create", "--content-type", kind, "--id", "x"], input)
            .expect(0, "");
        assert_eq!(records(&piped), records(&posted), "{}", input.escape_ascii());
        assert_eq!(records(&keyed), records(&posted), "with --id: {}", input.escape_ascii());
    }
}

#[test]
fn a_pipe_and_a_file_that_is_under_way_wait_for_room_in_the_queue() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.start(&["limits.outbound_bytes=1000"]);
    let input = numbers(0..25_000);
    let file = Running::start(south.command(&[
        "append",
        "file@north",
        "--create",
        "--file",
        &south.file("in", &input),
    ]));
    file.wait_for_message("is full");
    let (piped, mut pipe) = start_pipe(&south, &["append", "pipe@north", "--create"]);
    pipe.write_all(numbers(0..100).as_bytes()).unwrap();
    drop(pipe);
    piped.wait_for_message("is full");
    south.run(&["append", "typed@north", "--create", "1"]).expect(1, "is full");
    north.start(&[]);
    file.finish().expect(0, "");
    piped.finish().expect(0, "");
    south.ok(DRAIN);
    assert_eq!(
        (north.ok(&["read", "file"]), north.ok(&["read", "pipe"])),
        (input, numbers(0..100))
    );
}

fn a_pipe_outlasts_an_absence_of(absence: Duration) {
    let mut north = init("north");
    let proxy = north.proxy_to("api");
    let (append, mut pipe) = start_pipe(
        &north,
        &["append", "a", "--create", "--url", &format!("http://{}", proxy.address())],
    );
    pipe.write_all(b"1\n").unwrap();
    append.wait_for_message("did not answer");
    north.start(&[]);
    wait_until("the first record", || north.version("a") == 1);
    north.kill();
    pipe.write_all(b"2\n3\n").unwrap();
    std::thread::sleep(absence);
    north.start(&[]);
    drop(pipe);
    append.finish().expect(0, "committed 3 records");
    assert_eq!(north.ok(&["read", "a"]), numbers(1..4));
}

#[test]
fn a_pipe_waits_for_a_server_that_has_not_started() {
    a_pipe_outlasts_an_absence_of(Duration::ZERO);
}

#[test]
#[ignore = "sits out 35 s"]
fn slow_a_pipe_waits_for_a_server_that_is_away_for_long() {
    a_pipe_outlasts_an_absence_of(Duration::from_secs(35));
}
