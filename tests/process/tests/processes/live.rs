//! Tests of live reads of real servers over HTTP, by long poll and by server-sent events, and of
//! the feed (one read of many streams) and expiry. A live reader must get each commit, and a slow
//! one must delay nobody.

use std::io::{BufRead, BufReader, Lines, Read};
use std::thread;

use reqwest::Method;
use reqwest::blocking::{RequestBuilder, Response};
use serde_json::{Value, json};
use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::http::{expect, header, post};
use crate::{DRAIN, alone, init, pair};

struct Events(Lines<BufReader<Response>>);

impl Events {
    fn open(request: RequestBuilder) -> Self {
        Self(BufReader::new(expect(request, 200)).lines())
    }

    /// The next event's kind and data.
    fn next(&mut self) -> Option<(String, String)> {
        let lines: Vec<_> =
            self.0.by_ref().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let data: Vec<_> = lines.iter().filter_map(|line| line.strip_prefix("data:")).collect();
        Some((lines.first()?.strip_prefix("event: ").unwrap().into(), data.join("\n")))
    }

    fn next_data(&mut self) -> Option<String> {
        std::iter::from_fn(|| self.next()).find(|(kind, _)| kind == "data").map(|(_, data)| data)
    }
}

fn get(server: &Server, path: &str) -> RequestBuilder {
    server.request(Method::GET, &format!("/v1/stream/{path}"))
}

#[test]
fn live_readers_at_a_follower_get_each_commit_and_then_the_close() {
    let (north, south, _proxy) = pair();
    let tail = header(&expect(post(&south, "a@north?create=true", "1"), 204), "stream-next-offset");
    let mut events = Events::open(get(&south, "a@north?offset=-1&live=sse"));
    assert_eq!(events.next_data().unwrap(), "[1]");
    thread::scope(|scope| {
        let poll = scope
            .spawn(|| expect(get(&south, &format!("a@north?offset={tail}&live=long-poll")), 200));
        north.ok(&["append", "a", "2", "3"]);
        assert_eq!(poll.join().unwrap().text().unwrap(), "[2,3]");
    });
    assert_eq!(events.next_data().unwrap(), "[2,3]");
    north.ok(&["close", "a"]);
    let (_, last) = std::iter::from_fn(|| events.next()).last().unwrap();
    assert_eq!(serde_json::from_str::<Value>(&last).unwrap()["streamClosed"], true);
}

#[test]
fn a_live_read_ends_with_its_token_its_stream_or_its_server() {
    let mut north = alone();
    let token = north.ok(&["token", "add", "app", "--read", "*"]);
    let mut readers = [("a", token.trim().into()), ("b", north.token()), ("c", north.token())].map(
        |(stream, token)| {
            north.ok(&["append", stream, "--create", "1"]);
            let path = format!("/v1/stream/{stream}?offset=-1&live=sse");
            let mut events = Events::open(
                north.anonymous(Method::GET, "api", &path).bearer_auth::<String>(token),
            );
            assert_eq!(events.next_data().unwrap(), "[1]");
            events
        },
    );
    north.ok(&["token", "remove", "app"]);
    north.ok(&["delete", "b"]);
    north.ok(&["append", "a", "2"]);
    north.ok(&["append", "b", "--create", "2", "3"]);
    assert_eq!([readers[0].next_data(), readers[1].next_data()], [None, None]);
    north.stop();
    assert_eq!(readers[2].next_data(), None);
}

#[test]
#[cfg(target_os = "linux")]
fn readers_that_take_nothing_hold_little_memory_and_delay_nobody() {
    const READERS: u64 = 100;
    let north = alone();
    let append = |n| assert_eq!(north.post_bytes("a", random_bytes(n, 100_000), true), 204);
    (0..200).for_each(append);
    let before = north.peak_memory();
    let stalled: Vec<_> =
        (0..READERS).map(|_| expect(get(&north, "a?offset=-1&live=sse"), 200)).collect();
    let mut prompt = Events::open(get(&north, "a?offset=now&live=sse"));
    for n in 200..400 {
        append(n);
        assert!(prompt.next_data().is_some());
    }
    let each = (north.peak_memory() - before) / READERS;
    assert!(each < 3 << 20, "each reader of 40 MB cost {each} bytes");
    let mut start = String::new();
    stalled.into_iter().next().unwrap().take(11).read_to_string(&mut start).unwrap();
    assert_eq!(start, "event: data");
}

#[test]
fn the_feed_misses_no_late_arrival_and_shows_only_what_is_matched_and_granted() {
    let (north, mut south, _proxy) = pair();
    let seen = |page: &Value| -> Value {
        page["records"]
            .as_array()
            .unwrap()
            .iter()
            .map(|record| json!([record["stream"], record["data"]]))
            .collect()
    };
    south.ok(&["peer", "hold", "north"]);
    north.ok(&["append", "early", "--create", "1"]);
    south.ok(&["append", "own", "--create", "2", "3", "4"]);
    let first = south.get("/v1/feed?limit=2");
    assert_eq!(seen(&first), json!([["own@south", 2], ["own@south", 3]]));

    south.kill();
    south.start(&[]);
    south.ok(&["peer", "release", "north"]);
    let after = |page: &Value| format!("/v1/feed?after={}", page["cursor"].as_str().unwrap());
    assert_eq!(
        seen(&south.get(&format!("{}&match=*@north&wait=100s", after(&first)))),
        json!([["early@north", 1]])
    );
    let rest = south.get(&after(&first));
    assert_eq!(
        (seen(&rest), &rest["up_to_date"]),
        (json!([["own@south", 4], ["early@north", 1]]), &json!(true))
    );
    assert_eq!(seen(&south.get(&after(&rest))), json!([]));

    let token = south.ok(&["token", "add", "app", "--read", "early@north"]);
    let granted =
        expect(south.anonymous(Method::GET, "api", "/v1/feed").bearer_auth(token.trim()), 200);
    assert_eq!(seen(&granted.json().unwrap()), json!([["early@north", 1]]));
    expect(north.request(Method::GET, &after(&first)), 410);
    expect(north.request(Method::GET, "/v1/feed?after=x"), 400);
}

#[test]
fn a_stream_expires_at_its_host_and_at_its_follower_also_over_a_restart() {
    let (mut north, south, _proxy) = pair();
    let create = |name| south.request(Method::PUT, &format!("/v1/stream/{name}@north"));
    expect(create("brief").header("stream-ttl", 1), 201);
    expect(create("lasting").header("stream-expires-at", "2999-01-01T00:00:00Z"), 201);
    north.kill();
    north.start(&[]);
    let head =
        |name| south.request(Method::HEAD, &format!("/v1/stream/{name}@north")).send().unwrap();
    wait_until("the expiry", || head("brief").status() == 404);
    south.ok(DRAIN);
    assert!(header(&head("lasting"), "stream-expires-at").starts_with("2999-01-01T00:00:00"));
}

#[test]
fn a_long_poll_that_finds_nothing_says_so_and_a_held_answer_is_not_sent_again() {
    let mut north = init("north");
    north.start(&["api.long_poll=10ms"]);
    let tail = header(&expect(post(&north, "a?create=true", "1"), 204), "stream-next-offset");
    let nothing = expect(get(&north, &format!("a?offset={tail}&live=long-poll")), 204);
    assert_eq!(
        [header(&nothing, "stream-next-offset"), header(&nothing, "stream-up-to-date")],
        [&tail, "true"]
    );
    let tag = header(&expect(get(&north, "a"), 200), "etag");
    expect(get(&north, "a").header("if-none-match", &tag), 304);
    north.ok(&["close", "a"]);
    expect(get(&north, "a").header("if-none-match", &tag), 200);
}

#[test]
fn an_answer_that_no_longer_reaches_the_end_has_another_tag() {
    let north = alone();
    north.post_bytes("a", vec![0; 5 << 20], true);
    let page = || get(&north, "a?max_bytes=1000");
    let tag = header(&expect(page(), 200), "etag");
    north.post_bytes("a", vec![0], true);
    assert_eq!(header(&expect(page().header("if-none-match", &tag), 200), "stream-up-to-date"), "");
}

#[test]
fn events_hold_whole_characters_wherever_appends_and_connections_end() {
    let north = alone();
    let append = |bytes: &[u8]| {
        let request = north
            .request(Method::POST, "/v1/stream/a?create=true")
            .header("content-type", "text/plain");
        header(&expect(request.body(bytes.to_vec()), 204), "stream-next-offset")
    };
    append(b"caf\xc3");
    let mut events = Events::open(get(&north, "a?offset=-1&live=sse"));
    assert_eq!(events.next_data().unwrap(), "caf");
    append(b"\xa9\xf0");
    assert_eq!(events.next_data().unwrap(), "é");
    append(b"\x9f");
    let offset = append(b"\x8c");
    append(b"\x8a\r");
    assert_eq!(events.next_data().unwrap(), "🌊\n");
    assert_eq!(
        Events::open(get(&north, &format!("a?offset={offset}&live=sse"))).next_data().unwrap(),
        "🌊\n"
    );
    append(b"\nend");
    assert_eq!(events.next_data().unwrap(), "end");
}

#[test]
fn large_answers_that_nobody_takes_have_a_limit_and_small_ones_go_on() {
    let north = alone();
    north.post_bytes("large", vec![0; 16 << 20], true);
    (0..20).for_each(|n| assert_eq!(north.post_bytes("small", random_bytes(n, 20_000), true), 204));
    let stalled: Vec<_> = (0..16).map(|_| expect(get(&north, "large"), 200)).collect();
    assert_eq!(header(&expect(get(&north, "large"), 503), "retry-after"), "1");
    assert_eq!(north.run(&["read", "small"]).expect(0, "").stdout.len(), 400_000);
    drop(stalled);
    wait_until("the memory", || get(&north, "large").send().unwrap().status() == 200);
}
