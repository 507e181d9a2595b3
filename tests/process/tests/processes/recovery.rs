//! Tests of a real host, the server that orders a stream, after it has lost data. It must take its
//! history back from its peers. If it has written meanwhile, the stream has forked, and must be
//! marked broken, which stops its commits. The two histories must never be joined.
//!
//! A prefix such as `f5_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::Method;
use serde_json::json;
use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::proxy::Proxy;

use crate::{DRAIN, assert_agree, numbers, pair, trio};

const STREAM: &str = "log@north";

fn append(server: &Server, range: std::ops::Range<u64>) {
    server.pipe(&["append", STREAM, "--create"], numbers(range).as_bytes()).expect(0, "committed");
}

/// Two stopped servers. south has 200 records, and north's directory is a copy from version 100.
fn rolled_back() -> (Server, Server, Proxy) {
    let (mut north, mut south, proxy) = pair();
    append(&north, 0..100);
    north.ok(DRAIN);
    north.stop();
    let snapshot = north.snapshot();
    north.start(&[]);
    // `append` may divide its input anywhere, while a request is always one delta.
    for records in [100..150, 150..200] {
        assert_eq!(north.post_json(STREAM, &json!(Vec::from_iter(records)).to_string()), 204);
    }
    north.ok(DRAIN);
    north.stop();
    south.stop();
    north.roll_back(&snapshot);
    (north, south, proxy)
}

/// The servers of [`rolled_back`], both running, after north has written three other records.
fn forked() -> (Server, Server, Proxy) {
    let (mut north, mut south, proxy) = rolled_back();
    append(&north, 900..903);
    north.start(&[]);
    south.start(&[]);
    north.wait_for_finding("error", &["log@north is broken", "tidepost repair"]);
    north.wait_for_state("ready");
    assert_eq!(north.stream(STREAM)["state"], "broken");
    north.run(&["verify"]).expect(1, "south holds another history").expect(1, "--from PEER");
    north.run(&["append", STREAM, "903"]).expect(3, "broken");
    assert_eq!(
        north.run(&["read", STREAM]).expect(1, "is broken").text(),
        numbers(0..100) + &numbers(900..903)
    );
    assert_eq!(south.run(&["read", STREAM]).expect(1, "is broken").text(), numbers(0..200));
    (north, south, proxy)
}

fn dead_records(server: &Server) -> String {
    let letters = server.json(&["queue", "list", "--dead"]);
    let show = |letter: &serde_json::Value| {
        server.ok(&["queue", "show", letter["id"].as_str().unwrap(), "--payload"])
    };
    letters.as_array().unwrap().iter().map(show).collect()
}

#[test]
fn f5_a_host_that_was_put_back_takes_its_history_from_a_follower() {
    let (mut north, mut south, _proxy) = rolled_back();
    north.start(&["api.wait=100s"]);
    south.start(&[]);
    wait_until("the history to come back", || north.version(STREAM) == 200);
    north.wait_for_log("recovering, because a peer holds");
    north.wait_for_log("the recovery has ended");
    append(&north, 200..210);
    assert_agree(&[&north, &south]);
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..210));
}

#[test]
fn f5_if_it_wrote_first_the_stream_is_broken_until_it_takes_the_followers_history() {
    let (north, south, _proxy) = forked();
    north.run(&["repair", STREAM]).expect(2, "--accept-loss");
    north.run(&["repair", STREAM, "--from", "west"]).expect(1, "west is not a peer");
    assert!(
        north
            .ok(&["repair", STREAM, "--from", "south", "--dry-run"])
            .starts_with("would take the history")
    );
    assert_eq!(north.stream(STREAM)["state"], "broken");

    north
        .run(&["repair", STREAM, "--from", "south"])
        .expect(0, "1 dead letter")
        .expect(0, "at version 200");
    assert_eq!(
        (north.ok(&["read", STREAM]), dead_records(&north)),
        (numbers(0..200), numbers(900..903))
    );
    north.ok(&["queue", "requeue", "--all"]);
    assert_agree(&[&north, &south]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..200) + &numbers(900..903));
}

#[test]
fn a_repair_is_refused_on_a_full_disk_and_brings_back_nothing_that_was_trimmed() {
    let (mut north, _south, _proxy) = forked();
    north.ok(&["trim", STREAM, "--before", "103", "--force"]);
    north.stop();
    north.start(&["limits.min_free_disk=1000000GiB"]);
    north.run(&["repair", STREAM, "--from", "south"]).expect(1, "the disk is full");
    north.stop();
    north.start(&[]);
    north.run(&["repair", STREAM, "--from", "south"]).expect(0, "at version 200");
    assert_eq!(north.ok(&["read", STREAM]), numbers(102..200));
}

#[test]
fn f5_or_the_host_keeps_its_branch_and_a_stopped_follower_takes_that() {
    let (north, mut south, _proxy) = forked();
    north.ok(&["repair", STREAM, "--accept-loss"]);
    append(&north, 903..905);
    south.wait_for_finding("error", &["log@north is broken"]);
    south.run(&["repair", STREAM, "--accept-loss"]).expect(1, "--from its host");
    south.stop();
    south.run(&["repair", STREAM, "--from", "north"]).expect(0, "readers here must start again");
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..100) + &numbers(900..905));
    assert_eq!(dead_records(&south), numbers(100..200));
    south.start(&[]);
    south.run(DRAIN).expect(3, "2 dead letters");
    assert_agree(&[&north, &south]);
}

#[test]
fn a_recovering_server_says_whom_it_awaits_and_only_queues_until_it_is_told_to_finish() {
    let ([mut north, south, mut east], _proxies) = trio();
    append(&north, 0..100);
    north.ok(DRAIN);
    east.stop();
    north.kill();
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    assert_eq!(
        north.json(&["status"])["recovering"],
        json!({"cause": "missing", "awaited": ["east", "south"], "deltas_back": 0, "bytes_back": 0, "deltas_left": 0})
    );
    north.start(&["api.wait=0"]);
    wait_until("south to be met", || north.status()["recovering"]["awaited"] == json!(["east"]));
    north.kill();
    north.start(&["api.wait=0"]);

    let ready =
        || north.anonymous(Method::GET, "metrics", "/readyz").send().unwrap().status().as_u16();
    assert_eq!((ready(), north.metric("tidepost_state{state=\"recovering\"}")), (503, Some(1.0)));
    assert!(north.ok(&["status"]).starts_with("north is recovering"));
    north.wait_for_finding(
        "error",
        &["data/ was missing", "compared with east", "restore --finish"],
    );
    assert_eq!(north.post_json(STREAM, "100"), 202);
    north.run(&["queue", "drain", "--timeout", "200ms"]).expect(3, "the recovery has not ended");
    assert!(north.ok(&["restore", "--finish", "--dry-run"]).contains("east") && ready() == 503);
    assert_eq!(north.ok(&["read", STREAM]), numbers(0..100));

    south.wait_for_peer("link", "up");
    north.run(&["restore", "--finish"]).expect(0, "has ended without east");
    assert_eq!(ready(), 200);
    north.run(&["restore", "--finish"]).expect(0, "not recovering");
    east.start(&[]);
    assert_agree(&[&north, &south, &east]);
    assert_eq!(east.ok(&["read", STREAM]), numbers(0..101));
}

/// Writes records one by one until `is_done`, and gives how many were acknowledged.
fn write_until(is_done: &AtomicBool, server: &Server, stream: &str) -> u64 {
    let turns = (0..).take_while(|_| !is_done.load(Ordering::Relaxed));
    turns.inspect(|n| assert!(server.post_json(stream, &record(server, *n)) < 300)).count() as u64
}

fn record(origin: &Server, n: u64) -> String {
    format!("\"{} {n}{}\"", origin.name, "x".repeat(if n % 31 == 30 { 70_000 } else { 0 }))
}

#[test]
fn a_host_that_is_destroyed_after_a_backup_under_load_gets_back_all_that_survived_once() {
    // east follows the shared stream. south follows nothing, so only its kept deltas can refill the
    // private one.
    const PRIVATE: &str = "private@north";
    let ([mut north, south, mut east], _proxies) = trio();
    north.ok(&["peer", "set", "south", "--clear", "read"]);
    north.ok(&["peer", "set", "east", "--read", "log"]);
    north.edit_config(|text| text + "\n[retention]\nkeep_recent = 20\n");
    north.stop();
    north.start(&["api.wait=100s"]);
    south.wait_for_peer("link", "up");
    let (backup, is_done) = (north.file("backup", ""), AtomicBool::new(false));
    let [by_north, by_south, private] = std::thread::scope(|scope| {
        let writers = [(&north, STREAM), (&south, STREAM), (&south, PRIVATE)];
        let writers = writers.map(|(server, stream)| {
            scope.spawn({
                let is_done = &is_done;
                move || write_until(is_done, server, stream)
            })
        });
        let load = || {
            let before = [STREAM, PRIVATE].map(|stream| north.version(stream));
            wait_until("some load", || {
                north.version(STREAM) > before[0] + 100 && north.version(PRIVATE) > before[1] + 50
            });
        };
        load();
        let ran = north.run(&["backup", &backup]);
        load();
        is_done.store(true, Ordering::Relaxed);
        ran.expect(0, "");
        writers.map(|writer| writer.join().unwrap())
    });
    north.ok(DRAIN);
    east.stop();
    // No other server has these records, and the last two are only queued.
    let write = |n| assert!(south.post_json(STREAM, &record(&south, n)) < 300);
    (by_south..by_south + 20).for_each(write);
    let before = north.ok(&["read", STREAM]);
    north.kill();
    south.wait_for_peer("link", "down");
    (by_south + 20..by_south + 22).for_each(write);

    fs::remove_dir_all(north.dir()).unwrap();
    north.ok(&["restore", &backup]);
    assert!(north.ok(&["read", STREAM]).len() < before.len());
    north.start(&[]);
    assert_eq!(north.status()["recovering"]["cause"], "restored");
    east.start(&[]);
    north.wait_for_state("ready");
    for server in [&south, &north, &east] {
        server.ok(DRAIN);
        server.ok(&["verify"]);
        assert_eq!(
            (&server.status()["broken_streams"], server.json(&["queue", "list"])),
            (&json!([]), json!([]))
        );
    }

    let after = north.ok(&["read", STREAM]);
    assert!(after.starts_with(&before) && east.ok(&["read", STREAM]) == after);
    assert_eq!(north.stream(STREAM), east.stream(STREAM));
    for (origin, count) in [(&north, by_north), (&south, by_south + 22)] {
        let own = after.lines().filter(|line| line[1..].starts_with(&origin.name));
        assert!(
            own.eq((0..count).map(|n| record(origin, n))),
            "a record of {} is missing, repeated or moved",
            origin.name
        );
    }
    assert!(north.ok(&["read", PRIVATE]).lines().eq((0..private).map(|n| record(&south, n))));
}
