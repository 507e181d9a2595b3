//! Tests of the commands by which an operator works on queued writes and dead letters (rejected
//! writes): listing, dropping and requeueing them, holding a link closed, and forgetting (deleting)
//! a copy of a stream. They run against real servers, and a drop must take only writes that were
//! chosen and never sent.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Ran, Server, wait_until};

use crate::{DRAIN, numbers, pair, stopped_pair};

fn ids(server: &Server, filters: &[&str]) -> Vec<String> {
    let listed = server.json(&[&["queue", "list"], filters].concat());
    listed.as_array().unwrap().iter().map(|entry| entry["id"].as_str().unwrap().into()).collect()
}

fn findings(server: &Server) -> Vec<(String, String)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let finding = |finding: &Value| {
        (text(&finding["level"]), text(&finding["what"]) + "; " + &text(&finding["next"]))
    };
    server.json(&["status"])["findings"].as_array().unwrap().iter().map(finding).collect()
}

#[test]
fn a_dead_letter_can_be_read_and_is_requeued_once_its_cause_is_mended() {
    let (mut north, mut south, _proxy) = stopped_pair();
    north.ok(&["peer", "set", "south", "--clear", "write"]);
    south.ok(&["append", "a@north", "--create", "{\"n\": 1.10}", "null"]);
    south
        .pipe(&["append", "b@north", "--create", "--content-type", "image/png"], b"\xff\x00\x1b")
        .expect(0, "queued");
    north.start(&[]);
    south.run(DRAIN).expect(3, "the drain produced 2 dead letters");
    south.start(&[]);
    let dead = ids(&south, &["--dead"]);
    south.wait_for_finding(
        "warning",
        &["2 dead letters for north", "has not granted", &format!("queue show {}", dead[0])],
    );
    assert_eq!(south.metric(r#"tidepost_queue_depth{peer="north",queue="dead"}"#), Some(2.0));

    let shown = south.ok(&["queue", "show", &dead[0]]);
    assert!(
        ["a@north", "2 records of application/json", "has not granted"]
            .iter()
            .all(|part| shown.contains(part)),
        "{shown}"
    );
    assert_eq!(south.ok(&["queue", "show", &dead[0], "--payload"]), "{\"n\": 1.10}\nnull\n");
    assert_eq!(south.run(&["queue", "show", &dead[1], "--payload"]).stdout, b"\xff\x00\x1b");
    assert_eq!(
        south.json(&["queue", "show", &dead[1], "--payload"])["payload"],
        json!([{"data_base64": "/wAb"}])
    );

    north.run(&["peer", "set", "south", "--append", "*"]).expect(0, "changed");
    assert_eq!(
        south.ok(&["queue", "requeue", "--all", "--dry-run"]),
        "would requeue 2 dead letters\n"
    );
    let new = south.json(&["queue", "requeue", &dead[0]])["first_taken"][0]["new_id"].clone();
    south.run(&["queue", "requeue", &dead[0]]).expect(1, "in no queue");
    south
        .run(&["queue", "requeue", "--all", "--stream", "b@north"])
        .expect(0, "requeued 1 dead letter");
    south.ok(DRAIN);
    assert_eq!(south.json(&["receipt", new.as_str().unwrap()])["state"], "committed");
    assert_eq!(
        (north.ok(&["read", "a"]), north.run(&["read", "b"]).stdout),
        ("{\"n\": 1.10}\nnull\n".into(), b"\xff\x00\x1b".into())
    );
    south.run(&["queue", "show", &dead[0]]).expect(1, "its receipt says: rejected");
    assert!(south.ok(&["status"]).ends_with("nothing is stuck\n"));
}

#[test]
fn drop_takes_only_what_was_chosen_and_never_sent_on_a_stopped_server_too() {
    let (mut north, south, _proxy) = stopped_pair();
    Backlog { deltas: 30_000, streams: 3, ..Backlog::default() }.queue(&south, "north");
    let first = ids(&south, &["--limit", "1"]).remove(0);
    south.run(&["queue", "drop"]).expect(2, "required");
    south.run(&["queue", "drop", "--stream", "s1"]).expect(2, "required");
    south.run(&["queue", "drop", &first, "--stream", "s1"]).expect(2, "cannot be used with");
    south.run(&["queue", "drop", "--all", "--dead"]).expect(0, "dropped nothing");
    south.run(&["queue", "drop", "--all", "--peer", "west"]).expect(1, "west is not a peer");
    assert_eq!(
        south.ok(&["queue", "drop", "--all", "--stream", "s1", "--dry-run"]),
        "would drop 10000 unsent deltas\n"
    );
    assert_eq!(south.json(&["status"])["peers"][0]["outbound"], 30_000);
    south
        .run(&["queue", "drop", "--all", "--stream", "s1"])
        .expect(0, "dropped 10000 unsent deltas");
    south.run(&["queue", "drop", &first]).expect(0, "dropped 1 unsent delta");
    assert_eq!(south.json(&["receipt", &first])["state"], "dropped");
    let status = south.json(&["status"]);
    assert_eq!(
        (&status["peers"][0]["outbound"], &status["last_exit"]),
        (&json!(19_999), &Value::Null)
    );

    north.ok(&["queue", "pause"]);
    north.start(&[]);
    // Each drain must make its link anew, which on a busy machine takes longer than any fixed time.
    let mut timeout_ms = 100;
    wait_until("the acks", || {
        timeout_ms += timeout_ms / 2;
        south
            .run(&["queue", "drain", "--timeout", &format!("{timeout_ms}ms")])
            .stderr
            .contains("north: 19999 unsettled")
    });
    let acked = ids(&south, &["--state", "unsettled", "--limit", "1"]).remove(0);
    south.run(&["queue", "drop", &acked]).expect(1, "its host may have it already");
    north.run(&["queue", "drop", &acked]).expect(1, "it has been acknowledged");
    assert_eq!(
        (north.ok(&["queue", "show", &acked, "--payload"]), &north.status()["inbound"]),
        ("2\n".into(), &json!(19_999))
    );
    north.ok(&["queue", "resume"]);
    south.ok(DRAIN);
    assert_eq!(["s0", "s1", "s2"].map(|stream| north.version(stream)), [9999, 0, 10_000]);
    south.ok(&["verify"]);
}

#[test]
fn shape_counts_by_age_and_by_stream() {
    let (_north, south, _proxy) = stopped_pair();
    let (day, hours) = (Duration::from_secs(90_000), Duration::from_secs(7200));
    Backlog { deltas: 20_000, in_batch: 3, streams: 2, age: day, ..Backlog::default() }
        .queue(&south, "north");
    Backlog { deltas: 5, age: hours, ..Backlog::default() }.queue(&south, "north");
    let rows = south.json(&["queue", "shape"])["rows"].clone();
    assert_eq!(
        (&rows[0]["total"], &rows[0]["ages"], &rows[1]),
        (&json!(20_005), &json!([0, 0, 0, 0, 5, 0, 20_000, 0]), &Value::Null)
    );
    let table = south.ok(&["queue", "shape", "--by-stream"]);
    let cells: Vec<Vec<_>> =
        table.lines().map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(cells[1..], [["s0@north", "outbound", "10005"], ["s1@north", "outbound", "10000"]]);
    assert_eq!(ids(&south, &["--older-than", "1d", "--stream", "*0@NORTH"]).len(), 10_000);
    south.run(&["queue", "drop", "--all", "--older-than", "1d"]).expect(0, "20000 unsent");
    assert!(
        (7200..80_000)
            .contains(&south.json(&["status"])["peers"][0]["oldest_age_s"].as_u64().unwrap())
    );
}

#[test]
fn status_names_what_is_stuck_and_the_command_that_frees_it() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.ok(&["append", "a@north", "--create", "1"]);
    south.wait_for_finding("warning", &["stopped, with 1 delta waiting", "`tidepost queue drain`"]);
    south.start(&["limits.outbound_bytes=1"]);
    south.wait_for_finding(
        "error",
        &["north has been down", "1 delta waiting", "`tidepost peer retry north`"],
    );
    south.wait_for_finding("error", &["is full", "limits.outbound_bytes"]);
    south.ok(&["peer", "set", "north", "--expect-offline", "3 Days"]);
    south.wait_for_finding("note", &["north has been down", "may be away for 3d"]);
    assert_eq!(south.metric(r#"tidepost_expect_offline_seconds{peer="north"}"#), Some(259_200.0));

    north.ok(&["queue", "pause"]);
    north.start(&["limits.min_free_disk=1000 TB"]);
    north.wait_for_finding("error", &["the disk is full"]);
    north.run(&["health"]).expect(1, "not ready");
    south.wait_for_finding("warning", &["north takes no more", "`tidepost status` at north"]);
    north.stop();
    north.start(&[]);
    north.wait_for_finding("warning", &["paused, with 1 delta", "`tidepost queue resume`"]);
    south.wait_for_finding("warning", &["north has acked and not applied"]);
    north.ok(&["queue", "resume"]);
    wait_until("all to be well", || findings(&south).is_empty() && findings(&north).is_empty());
}

#[test]
fn a_hold_outlasts_a_restart_and_a_release_lets_the_queue_go() {
    let (north, mut south, _proxy) = pair();
    south.run(&["peer", "hold", "west"]).expect(1, "not a peer");
    south.ok(&["peer", "hold", "north"]);
    south.run(&["append", "a@north", "--create", "1"]).expect(0, "queued");
    south.run(&["peer", "retry", "north"]).expect(1, "is held");
    south.kill();
    south.run(&["queue", "drain"]).expect(3, "`tidepost peer release north`");
    south.start(&[]);
    assert_eq!((&south.status()["peers"][0]["link"], north.version("a")), (&json!("held"), 0));
    assert_eq!(south.metric(r#"tidepost_link_held{peer="north"}"#), Some(1.0));
    south.ok(&["peer", "release", "north"]);
    south.ok(DRAIN);
    assert_eq!(north.version("a"), 1);
}

#[test]
fn forget_deletes_a_copy_and_nothing_at_its_host() {
    let (north, mut south, _proxy) = pair();
    north.pipe(&["append", "a", "--create"], numbers(0..100).as_bytes()).expect(0, "");
    north.ok(DRAIN);
    north.run(&["forget", "a"]).expect(1, "is hosted here");
    south.run(&["forget", "b@north"]).expect(1, "no copy");
    assert!(south.ok(&["forget", "a@north", "--dry-run"]).contains("100 records"));
    south.run(&["forget", "a@north"]).expect(0, "copied anew");
    south.ok(DRAIN);
    assert_eq!(south.ok(&["read", "a@north"]), numbers(0..100));

    north.ok(&["peer", "set", "south", "--read", "b"]);
    wait_until("the new grants", || {
        south.ok(&["forget", "a@north", "--dry-run"]).contains("does not come back")
    });
    south.stop();
    south.run(&["forget", "a@north"]).expect(0, "does not come back");
    south.ok(DRAIN);
    assert_eq!((south.json(&["streams"]), north.version("a")), (json!([]), 100));
}

#[test]
fn an_interrupted_drain_closes_a_stopped_server_cleanly() {
    let (_north, south, proxy) = stopped_pair();
    south.ok(&["append", "a@north", "1"]);
    let drain = south.command(&["queue", "drain"]).spawn().unwrap();
    wait_until("its dial", || proxy.connections() > 0);
    kill_process(Pid::from_child(&drain), Signal::INT).unwrap();
    Ran::of(drain).expect(3, "interrupted");
    assert_eq!(south.json(&["status"])["last_exit"], "clean");
}

#[test]
fn a_drop_request_must_say_what_it_means_and_needs_the_token() {
    let (_north, mut south, _proxy) = stopped_pair();
    south.start(&[]);
    let id =
        json!({ "ids": [south.json(&["append", "a@north", "--no-wait", "1"])["id"]] }).to_string();
    for (query, body) in [
        ("stream=b", id.as_str()),
        ("all=true&force=true", ""),
        ("", ""),
        ("", &id.replace("]}", r#"], "dry_run": true}"#)),
        ("all=true", r#"{"ids": []}"#),
        ("", r#"{"ids": ["x"]}"#),
        ("all=true&after=x", ""),
        ("all=true&straem=b", ""),
    ] {
        let response = south
            .request(Method::POST, &format!("/v1/admin/queue/drop?{query}"))
            .body(body.to_owned())
            .send()
            .unwrap();
        assert_eq!(response.status(), 400, "{query} {body}");
    }
    assert_eq!(
        south
            .anonymous(Method::POST, "api", "/v1/admin/queue/drop?all=true")
            .send()
            .unwrap()
            .status(),
        401
    );
    assert_eq!(south.status()["peers"][0]["outbound"], 1);
}

#[test]
fn a_streams_name_cannot_reorder_what_a_terminal_shows() {
    let (_north, south, _proxy) = stopped_pair();
    let told = south.run(&["append", "a\u{202e}b@north", "1"]).expect(0, "queued").stderr;
    for text in [told, south.ok(&["queue", "list"]), south.ok(&["queue", "shape", "--by-stream"])] {
        assert!(text.contains("a\\u{202e}b@north"), "{text}");
    }
    assert_eq!(south.json(&["queue", "list"])[0]["stream"], "a\u{202e}b@north");
}

#[test]
fn a_drain_does_not_call_a_broken_copy_drained() {
    let (mut north, south, _proxy) = pair();
    south.ok(&["append", "a@north", "--create", "1"]);
    north.stop();
    std::fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.ok(&["restore", "--finish"]);
    north.run(&["append", "a", "--create", "2"]).expect(0, "committed");
    north.start(&[]);
    north.wait_for_finding("error", &["a@north is broken", "--accept-loss"]);
    north.ok(&["repair", "a", "--accept-loss"]);
    south.wait_for_finding("error", &["a@north is broken", "--from south` at north"]);
    south.run(DRAIN).expect(3, "a@north is broken");
    south.run(&["forget", "a@north"]).expect(0, "readers here must start again");
    south.ok(DRAIN);
    assert_eq!(south.ok(&["read", "a@north"]), "2\n");
}

#[test]
fn dead_letters_that_fill_the_servers_own_quota_are_a_finding() {
    let mut north = crate::init("north");
    north.start(&["limits.outbound_bytes=1"]);
    north.ok(&["append", "a", "--no-wait", "1"]);
    north.wait_for_finding("error", &["the queue for north is full"]);
    north.run(&["create", "a"]).expect(1, "dead letters");
    north.ok(&["queue", "drop", "--all", "--dead"]);
    north.ok(&["create", "a"]);
}

#[test]
fn a_watch_does_not_take_turns_with_the_drain_of_a_stopped_server() {
    let (_north, south, proxy) = stopped_pair();
    south.ok(&["append", "a@north", "1"]);
    let mut watch = south.command(&["status", "--watch"]).spawn().unwrap();
    BufReader::new(watch.stdout.as_mut().unwrap()).lines().nth(1);
    let mut drain = south.command(&["queue", "drain"]).spawn().unwrap();
    wait_until("its dial", || proxy.connections() > 0);
    let told = BufReader::new(watch.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    [&mut watch, &mut drain]
        .into_iter()
        .for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    assert!(told.contains("another tidepost command has"), "{told}");
}
