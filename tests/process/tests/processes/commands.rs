//! Tests of the everyday commands of the real program as a user meets them, from `demo` and `init`
//! on: what they print, their exit statuses, and the remedies in their errors.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;
use tidepost_tests::process::{Ran, wait_until};

use crate::{DRAIN, alone, init, pair, stopped_pair};

#[test]
fn the_demo_checks_its_own_result() {
    let told = init("unused").ok(&["demo", "--exit"]);
    assert!(told.contains("north finds 500 deltas") && told.contains("Nothing was lost"), "{told}");
}

#[test]
fn init_keeps_secrets_private_and_overwrites_nothing() {
    let north = init("North");
    let key = north.key();
    for secret in ["server.key", "admin.token"] {
        assert_eq!(
            north.dir().join(secret).metadata().unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    north.run(&["init", "--name", "north"]).expect(1, "holds a server already");
    north.run(&["init", "--name", "north", "--if-missing"]).expect(0, "kept");
    assert_eq!((north.key(), &north.json(&["status"])["name"]), (key, &json!("north")));
}

#[test]
fn wrong_usage_exits_2_and_a_failure_exits_1_with_the_remedy() {
    let north = init("north");
    north.run(&["init", "--name", "a b"]).expect(2, "use only ASCII letters");
    north.run(&["create", "a/../b"]).expect(2, "not a valid stream name");
    north.run(&["peer", "add", "south", "--key", "tp1abc"]).expect(2, "cut or mistyped");
    north.run(&["queue", "drain", "--timeout", "5"]).expect(2, "with its unit");
    north.run(&["peer", "add", "south", "--key", &north.key()]).expect(1, "own key");
    north.run(&["status", "--dir", "/nonexistent"]).expect(1, "tidepost init");
    north.run(&["create", "notes@nowhere"]).expect(1, "tidepost peer add");
    north.run(&["read", "missing"]).expect(1, "does not exist");
    north.run(&["receipt", "0000000000000000-1"]).expect(1, "no receipt");
    north.run(&["serve", "--set", "api.listen=0.0.0.0:0"]).expect(1, "off loopback");
    north.edit_config(|text| text + "\n[flow]\nstall_afer = \"1s\"\n");
    north.run(&["serve"]).expect(1, "did you mean flow.stall_after?");
}

#[test]
fn a_second_server_in_one_directory_is_refused() {
    alone().run(&["serve"]).expect(1, "is running in");
}

#[test]
fn peer_add_keeps_comments_repeats_harmlessly_and_is_in_force_at_once() {
    let (north, mut south) = (alone(), init("south.example"));
    north.edit_config(|text| format!("# Ask the night shift first.\n{text}"));
    south.add_peer(&north, &["--address", &north.address("link").to_string()]);
    south.start(&["api.wait=100s"]);
    south.wait_for_peer("link", "refused");
    north.add_peer(&south, &["--append", "in/*"]);
    north.add_peer(&south, &["--append", "in/*"]);
    north
        .run(&["peer", "add", "south.example", "--key", &south.key()])
        .expect(1, "with other settings");
    south.wait_for_peer("link", "up");
    south.run(&["append", "in/a@north", "--create", "1"]).expect(0, "committed");
    south.run(&["append", "out@north", "--create", "1"]).expect(3, "has not granted");
    south.run(&["read", "in/a@north"]).expect(1, "--read");
    assert_eq!(north.json(&["peer", "list"])[0]["append"], json!(["in/*"]));
    assert!(
        std::fs::read_to_string(north.dir().join("tidepost.toml"))
            .unwrap()
            .starts_with("# Ask the night shift")
    );
}

#[test]
fn sighup_reloads_a_good_configuration_and_keeps_the_old_one_over_a_bad() {
    let north = alone();
    north.edit_config(|text| text + "[limits]\nmax_delta = 4\n");
    north.signal(Signal::HUP);
    north.wait_for_log("reloaded");
    north.edit_config(|text| text.replace("max_delta = 4", "max_delta = 'much'"));
    north.signal(Signal::HUP);
    north.wait_for_log("kept the old configuration");
    north.run(&["append", "a", "--create", "12345"]).expect(3, "admits 4");
    north.run(&["append", "a", "--create", "123", "456", "789"]).expect(0, "committed 3 records");
}

#[test]
fn a_streams_life_at_a_remote() {
    let (north, south, _proxy) = pair();
    south.run(&["create", "notes@north"]).expect(0, "created notes@north");
    south.run(&["create", "notes@north"]).expect(0, "exists already");
    south
        .run(&["create", "notes@north", "--content-type", "text/plain"])
        .expect(3, "exists already, as open application/json");
    let appended =
        south.json(&["append", "notes@north", "{\"b\": 1.10,\n\"a\": 1e400}", "null", "-1"]);
    assert_eq!(south.json(&["receipt", appended["id"].as_str().unwrap()])["version"], 3);
    assert_eq!(south.ok(&["read", "notes@north"]), "{\"b\": 1.10,\"a\": 1e400}\nnull\n-1\n");
    let last: serde_json::Value =
        serde_json::from_str(&north.ok(&["read", "notes", "--after", "2", "--meta"])).unwrap();
    assert_eq!(
        (&last["version"], &last["origin"], &last["id"]),
        (&json!(3), &json!("south"), &appended["id"])
    );

    south.run(&["close", "notes@north"]).expect(0, "closed");
    south.run(&["append", "notes@north", "4"]).expect(3, "closed at version 3");
    assert!(south.ok(&["delete", "notes@north", "--dry-run"]).contains("3 records"));
    assert_eq!(south.json(&["streams"])[0]["state"], "closed");
    south.run(&["delete", "notes@north"]).expect(0, "deleted");
    assert_eq!((north.json(&["streams"]), south.json(&["streams"])), (json!([]), json!([])));
    assert_eq!(south.status()["dead_letters"], 0, "each rejection was handed to its command");
}

#[test]
fn text_and_binary_streams_give_back_what_went_in() {
    let north = alone();
    north.ok(&["create", "log", "--content-type", "text/plain"]);
    north.pipe(&["append", "log"], "één\r\n\r\nlast".as_bytes()).expect(0, "3 records");
    assert_eq!(north.ok(&["read", "log"]), "één\n\nlast\n");
    let bytes: Vec<u8> = (0..=255).rev().collect();
    north
        .pipe(&["append", "blob", "--create", "--content-type", "image/png"], &bytes)
        .expect(0, "1 record");
    assert_eq!(north.run(&["read", "blob"]).stdout, bytes);
}

#[test]
fn a_file_with_a_bad_line_appends_nothing() {
    let north = alone();
    north.ok(&["create", "a"]);
    let file = north.file("bad.jsonl", "1\n".repeat(30_000) + "{oops}\n2\n");
    north.run(&["append", "a", "--file", &file]).expect(1, "line 30001");
    assert_eq!(north.version("a"), 0);
}

#[test]
fn a_pipe_is_appended_as_it_arrives_and_does_not_keep_the_server_from_starting() {
    let mut north = init("north");
    let mut append =
        north.command(&["append", "a", "--create"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut pipe = append.stdin.take().unwrap();
    pipe.write_all(b"1\n").unwrap();
    wait_until("the first record", || north.run(&["read", "a"]).stdout == b"1\n");
    north.start(&[]);
    pipe.write_all(b"2\n").unwrap();
    wait_until("the second record", || north.version("a") == 2);
    drop(pipe);
    Ran::of(append).expect(0, "committed 2 records");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let north = alone();
    north
        .pipe(&["append", "a", "--create"], "\"a record\"\n".repeat(50_000).as_bytes())
        .expect(0, "");
    let mut read = north.command(&["read", "a"]).spawn().unwrap();
    assert_eq!(
        BufReader::new(read.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
        "\"a record\""
    );
    assert_eq!(Ran::of(read).expect(0, "").stderr, "");
}

#[test]
fn a_stopped_server_queues_reports_and_drains() {
    let (mut north, mut south, _proxy) = stopped_pair();
    south.start(&[]);
    south.kill();
    south.run(&["append", "missing@north", "0"]).expect(0, "queued");
    south.run(&["append", "notes@north", "--create", "1", "2"]).expect(0, "queued");
    let status = south.json(&["status"]);
    assert_eq!(
        [&status["state"], &status["last_exit"], &status["peers"][0]["outbound"]],
        [&json!("stopped"), &json!("crash"), &json!(2)]
    );
    let queued = south.json(&["queue", "list", "--stream", "n*"]);
    assert_eq!((queued.as_array().unwrap().len(), &queued[0]["state"]), (1, &json!("outbound")));
    south.run(&["queue", "drain", "--timeout", "200ms"]).expect(3, "north: 2 outbound");

    north.start(&[]);
    south.run(DRAIN).expect(3, "the drain produced 1 dead letter");
    south.run(DRAIN).expect(0, "drained");
    south.run(&[DRAIN, &["--fail-on-dead"]].concat()).expect(3, "the drain found 1 dead letter");
    assert_eq!(south.ok(&["read", "notes@north"]), "1\n2\n");
    assert!(
        south.json(&["queue", "list", "--dead"])[0]["reason"]
            .as_str()
            .unwrap()
            .contains("does not exist")
    );
    south.ok(&["queue", "drop", "--all"]);
    south.ok(&[DRAIN, &["--fail-on-dead"]].concat());
    north.stop();
    assert_eq!(north.json(&["status"])["last_exit"], "clean");
}

#[test]
fn a_paused_host_acks_and_drains_after_a_restart_only_when_resumed() {
    let (mut north, south, _proxy) = pair();
    north.ok(&["queue", "pause"]);
    let id = south.json(&["append", "notes@north", "--create", "--no-wait", "1"])["id"].clone();
    south.wait_for_peer("unsettled", 1);
    assert_eq!(south.json(&["receipt", id.as_str().unwrap()])["state"], "acked");
    north.kill();
    north.run(&["queue", "drain"]).expect(3, "tidepost queue resume");
    north.start(&[]);
    assert_eq!((&north.status()["paused"], &north.status()["inbound"]), (&json!(true), &json!(1)));
    north.ok(&["queue", "resume"]);
    assert_eq!(
        south.json(&["receipt", id.as_str().unwrap(), "--wait", "100s"])["state"],
        "committed"
    );
}

#[test]
fn a_url_and_a_token_need_no_directory() {
    let north = alone();
    let url = format!("http://{}", north.address("api"));
    let run = |token: &str| {
        let mut append = north.command(&[
            "--dir",
            "/nonexistent",
            "--url",
            &url,
            "append",
            "a",
            "--create",
            "1",
        ]);
        Ran::of(append.env("TIDEPOST_TOKEN", token).spawn().unwrap())
    };
    run("wrong").expect(1, "token");
    run(&north.token()).expect(0, "committed");
}

#[test]
fn input_as_people_save_it_gives_the_same_records_and_a_lone_array_gets_a_note() {
    let (north, clean) = (alone(), "{\"b\":1.10,\"a\":\"é🌊\"}\n1e400\n");
    let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n").trim_end());
    let inputs =
        [marked.clone().into_bytes(), marked.encode_utf16().flat_map(u16::to_le_bytes).collect()];
    for (stream, input) in ["utf8", "utf16"].into_iter().zip(inputs) {
        north.ok(&["append", stream, "--create", "--file", &north.file("in", &input)]);
        north.pipe(&["append", stream], &input).expect(0, "committed 2 records");
        assert_eq!(north.ok(&["read", stream]), clean.repeat(2));
    }
    north.pipe(&["append", "array", "--create"], b"[1, 2]").expect(0, "--split-array");
    north
        .run(&["append", "array", "--file", &north.file("in", "[1, 2]")])
        .expect(0, "--split-array");
    assert!(!north.pipe(&["append", "array"], b"[1]\n[2]").expect(0, "").stderr.contains("note"));
}
