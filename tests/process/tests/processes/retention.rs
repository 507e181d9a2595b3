//! Tests of removing old records at real servers, by `trim`, by retention rules and by
//! `--follow-from`. A reader of removed records must be told so, the space must come back, and the
//! records must not.
//!
//! A prefix such as `f6_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::{DRAIN, alone, assert_agree, init, numbers, pair, stopped_pair};

const STREAM: &str = "log@north";

fn append(server: &Server, stream: &str, range: std::ops::Range<u64>) {
    server.pipe(&["append", stream, "--create"], numbers(range).as_bytes()).expect(0, "committed");
}

fn status_of(server: &Server, path: &str) -> u16 {
    server.request(Method::GET, path).send().unwrap().status().as_u16()
}

#[test]
fn a_trim_removes_exactly_the_versions_below_and_a_read_from_before_it_is_gone() {
    let mut north = alone();
    append(&north, STREAM, 0..10);
    let answer = north.request(Method::GET, &format!("/v1/stream/{STREAM}")).send().unwrap();
    let offset = answer.headers()["stream-next-offset"].to_str().unwrap().to_owned();
    let cursor = north.get("/v1/feed")["cursor"].as_str().unwrap().to_owned();
    append(&north, STREAM, 10..100);

    north.run(&["trim", STREAM, "--before", "102"]).expect(1, "ends at version 100");
    north.run(&["trim", "missing", "--before", "1"]).expect(1, "does not exist");
    assert!(
        north
            .ok(&["trim", STREAM, "--before", "41", "--dry-run"])
            .starts_with("would trim 40 records")
    );
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..100));
    assert_eq!(north.json(&["trim", STREAM, "--before", "41"])["records"], 40);
    assert_eq!(north.json(&["trim", STREAM, "--before", "41"])["records"], 0);

    north.kill();
    north.start(&[]);
    assert_eq!(north.ok(&["read", STREAM]), numbers(40..100));
    assert_eq!(north.ok(&["read", STREAM, "--after", "40"]), numbers(40..100));
    assert_eq!(
        north.run(&["read", STREAM, "--after", "39"]).expect(1, "read on from after 40").text(),
        ""
    );
    assert_eq!(
        north.get(&format!("/v1/records/{STREAM}?limit=1&wait=1s"))["records"][0]["version"],
        41
    );
    assert_eq!(
        north.get(&format!("/v1/stream/{STREAM}?offset=-1")),
        json!((40..100).collect::<Vec<_>>())
    );
    for path in [
        format!("records/{STREAM}?after=0"),
        format!("stream/{STREAM}?offset={offset}"),
        format!("feed?after={cursor}"),
    ] {
        assert_eq!(status_of(&north, &format!("/v1/{path}")), 410, "{path}");
    }
    assert_eq!(
        (north.ok(&["feed"]).lines().count(), &north.stream(STREAM)["state"]),
        (60, &"open".into())
    );

    north.stop();
    north.run(&["trim", STREAM, "--before", "101"]).expect(0, "trimmed 60 records");
    assert_eq!(north.ok(&["read", STREAM]), "");
    append(&north, STREAM, 100..101);
    assert_eq!(north.json(&["read", STREAM])["version"], 101);
    north.ok(&["verify"]);
}

#[test]
fn events_of_a_text_start_at_the_trim_even_within_a_line_break() {
    let north = alone();
    for (part, closes) in [("one\r", "false"), ("\ntwo", "true")] {
        let request = north
            .request(Method::POST, "/v1/stream/text?create=true")
            .header("content-type", "text/plain");
        assert!(
            request
                .header("stream-closed", closes)
                .body(part)
                .send()
                .unwrap()
                .status()
                .is_success()
        );
    }
    north.ok(&["trim", "text", "--before", "2"]);
    let events = north
        .request(Method::GET, "/v1/stream/text?offset=-1&live=sse")
        .send()
        .unwrap()
        .text()
        .unwrap();
    assert!(events.contains("data:two") && !events.contains("one"), "{events}");
}

#[test]
fn f6_a_trim_past_an_absent_follower_is_refused_and_if_forced_shows_there_as_a_gap() {
    let (north, mut south, _proxy) = pair();
    append(&north, STREAM, 0..100);
    north.ok(DRAIN);
    let feed = format!("/v1/feed?after={}", south.get("/v1/feed")["cursor"].as_str().unwrap());
    south.stop();
    append(&north, STREAM, 100..200);
    north.run(&["trim", STREAM, "--before", "151"]).expect(1, "have yet to reach south");
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..200));
    north.run(&["trim", STREAM, "--before", "101"]).expect(0, "trimmed 100 records");
    north.run(&["trim", STREAM, "--before", "151", "--force"]).expect(0, "leaves a gap at south");

    south.start(&[]);
    append(&north, STREAM, 200..210);
    north.ok(DRAIN);
    south.ok(DRAIN);
    let copy = south.stream(STREAM);
    assert_eq!(
        (&copy["state"], &copy["gaps"]),
        (&"gap".into(), &json!([{"after": 100, "through": 150}]))
    );
    assert_eq!((&copy["version"], &copy["hash"]), (&210.into(), &north.stream(STREAM)["hash"]));
    assert_eq!(
        south.run(&["read", STREAM]).expect(1, "read on from after 150").text(),
        numbers(0..100)
    );
    assert_eq!(south.ok(&["read", STREAM, "--after", "150"]), numbers(150..210));
    assert!(south.ok(&["verify"]).contains("lacks versions 101 to 150"));
    south.wait_for_log("goes on with a gap");
    assert_eq!(south.get(&feed)["records"][0]["gap"], json!({"after": 100, "through": 150}));
}

#[test]
fn what_was_trimmed_or_deleted_does_not_come_back_from_a_peer() {
    let (mut north, mut south, _proxy) = pair();
    append(&south, STREAM, 0..50);
    append(&south, STREAM, 50..100);
    append(&south, "old@north", 0..10);
    north.ok(DRAIN);
    south.stop();
    north.ok(&["trim", STREAM, "--before", "61"]);
    north.ok(&["delete", "old"]);
    let backup = north.file("backup", "");
    north.ok(&["backup", &backup]);
    north.kill();
    // A restored server asks its peers for all that it lacks.
    std::fs::remove_dir_all(north.dir()).unwrap();
    north.ok(&["restore", &backup]);
    north.start(&[]);
    south.start(&[]);
    north.ok(DRAIN);
    assert_eq!(
        (north.ok(&["read", STREAM]), south.ok(&["read", STREAM])),
        (numbers(60..100), numbers(0..100))
    );
    assert_eq!((north.stream("old@north"), south.stream("old@north")), (Value::Null, Value::Null));

    south.ok(&["trim", STREAM, "--before", "81"]);
    south.kill();
    append(&north, STREAM, 100..110);
    south.start(&[]);
    north.ok(DRAIN);
    assert_eq!(
        (south.ok(&["read", STREAM]), &south.stream(STREAM)["state"]),
        (numbers(80..110), &"open".into())
    );
}

#[test]
fn a_trim_and_a_delete_give_back_the_space_in_shared_files() {
    const RECORD: usize = 100_000;
    let mut north = init("north");
    north.start(&["retention.keep_recent=0"]);
    let used = |server: &Server| server.disk_use("log") + server.disk_use("segments");
    let record = |n: u64| random_bytes(n, if n % 4 < 2 { RECORD } else { RECORD / 4 });
    for n in 0..160 {
        assert!(north.post_bytes(["kept", "doomed"][n as usize % 2], record(n), true) < 300);
    }
    north.ok(&["retire"]);
    let whole = used(&north);
    assert!(whole >= 100 * RECORD as u64);

    north.ok(&["delete", "doomed"]);
    wait_until("the deleted stream's space", || used(&north) < whole * 55 / 100);
    north.ok(&["trim", "kept", "--before", "61"]);
    assert!(used(&north) < whole * 16 / 100, "{} of {whole} are left", used(&north));
    north.kill();
    assert!(
        north.run(&["read", "kept"]).expect(0, "").stdout
            == (120..160).step_by(2).flat_map(record).collect::<Vec<_>>()
    );
    north.ok(&["verify"]);
}

#[test]
fn rules_come_with_a_reload_and_the_first_that_matches_limits_a_stream() {
    let north = alone();
    for n in 0..20 {
        for stream in ["logs/audit", "logs/debug", "old", "other"] {
            assert!(north.post_bytes(stream, random_bytes(n, 1000), true) < 300);
        }
    }
    let rules = "[[retention.rules]]\nmatch = 'logs/audit'\n\
                 [[retention.rules]]\nmatch = 'logs/*@north'\nmax_bytes = '6 kB'\n\
                 [[retention.rules]]\nmatch = '*@south'\nmax_bytes = 1\n\
                 [[retention.rules]]\nmatch = 'old'\nmax_age = '1ms'\n";
    north.edit_config(|text| text + rules);
    north.signal(Signal::HUP);
    let kept =
        |stream: &str| 20 - north.stream(&format!("{stream}@north"))["floor"].as_u64().unwrap();
    wait_until("the rules to be applied", || kept("old") == 0);
    north.ok(&["retire"]);
    assert_eq!(["logs/audit", "logs/debug", "other"].map(kept), [20, 5, 20]);
    assert!(
        north.run(&["read", "logs/debug"]).stdout
            == (15..20).flat_map(|n| random_bytes(n, 1000)).collect::<Vec<_>>()
    );
    north.ok(&["verify"]);
}

#[test]
fn a_rule_waits_for_a_follower_and_the_status_names_it() {
    let (mut north, mut south, _proxy) = stopped_pair();
    north.start(&["retention.rules=[{match = '*', max_age = '1ms'}]"]);
    append(&north, STREAM, 0..100);
    north.wait_for_finding(
        "warning",
        &["cannot trim log@north", "south has yet to take", "--force"],
    );
    assert_eq!(north.status()["held_trims"], json!([{"stream": STREAM, "follower": "south"}]));
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..100));

    south.start(&[]);
    wait_until("the trim", || {
        north.stream(STREAM)["floor"] == 100 && north.status()["held_trims"] == json!([])
    });
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..100));
}

#[test]
fn following_from_now_leaves_out_what_was_there_and_misses_nothing_after() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.run(&["peer", "set", "north", "--follow-from", "later"]).expect(2, "start, now");
    south.ok(&["peer", "set", "north", "--follow-from", "now"]);
    assert_eq!(south.json(&["peer", "list"])[0]["follow_from"], "now");
    append(&north, STREAM, 0..100);
    north.start(&[]);
    south.start(&[]);
    south.wait_for_peer("link", "up");
    south.ok(DRAIN);
    north.ok(DRAIN);
    append(&north, STREAM, 100..110);
    north.ok(DRAIN);
    south.kill();
    append(&north, STREAM, 110..120);
    append(&north, "new", 0..5);
    south.start(&[]);
    north.ok(DRAIN);
    assert_eq!(
        (south.ok(&["read", STREAM]), south.ok(&["read", "new@north"])),
        (numbers(100..120), numbers(0..5))
    );
    let copy = south.stream(STREAM);
    assert_eq!((&copy["state"], &copy["hash"]), (&"open".into(), &north.stream(STREAM)["hash"]));

    south.ok(&["peer", "set", "north", "--follow-from", "start"]);
    south.ok(&["forget", STREAM]);
    assert_agree(&[&south, &north]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..120));
}
