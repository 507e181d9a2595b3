//! Tests of the commands that print records as a real server commits them, `read --follow` and
//! `feed`. They must go on through a restart of the server, and end when their stream or their pipe
//! does.

use std::io::{BufRead, BufReader};

use serde_json::Value;
use tidepost_tests::process::{Ran, Running, wait_for};

use crate::{alone, init, pair};

#[test]
fn read_follows_from_before_the_stream_exists_through_a_restart_to_its_close() {
    let (north, mut south, _proxy) = pair();
    let reader = Running::start(south.command(&["read", "a@north", "--follow"]));
    reader.wait_for_message("waiting: there is no copy of a@north");
    north.ok(&["append", "a", "--create", "1", "2"]);
    assert_eq!([reader.line(), reader.line()], ["1", "2"]);
    south.kill();
    north.ok(&["append", "a", "3"]);
    south.start(&[]);
    assert_eq!(reader.line(), "3");
    north.ok(&["append", "a", "4"]);
    north.ok(&["close", "a"]);
    assert_eq!(reader.finish().expect(0, "").text(), "4\n");
}

#[test]
fn read_follows_a_stopped_server_without_keeping_it_from_starting_and_fails_at_a_delete() {
    let mut north = init("north");
    north.ok(&["append", "a", "--create", "1"]);
    let reader = Running::start(north.command(&["read", "a", "--follow"]));
    assert_eq!(reader.line(), "1");
    reader.wait_for_message("is not running");
    north.start(&[]);
    north.ok(&["append", "a", "2"]);
    assert_eq!(reader.line(), "2");
    north.ok(&["delete", "a"]);
    reader.finish().expect(1, "was deleted");
}

#[test]
fn a_follower_with_nothing_to_print_still_ends_with_its_pipe() {
    let north = alone();
    north.ok(&["append", "a", "--create", "1"]);
    for arguments in [&["read", "a", "--follow"][..], &["feed", "--follow"]] {
        let mut child = north.command(arguments).spawn().unwrap();
        assert!(BufReader::new(child.stdout.take().unwrap()).lines().next().is_some());
        wait_for("its end", || child.try_wait().unwrap());
        assert_eq!(Ran::of(child).expect(0, "").stderr, "");
    }
}

#[test]
fn feed_prints_a_record_on_each_line_and_goes_on_from_any_cursor() {
    let mut north = init("north");
    north.ok(&["append", "a/1", "--create", "{\"n\":\n1.10}", "2"]);
    north.ok(&["append", "b", "--create", "3"]);
    let text = north.ok(&["feed"]);
    let records: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(records.len() == 3 && text.contains(r#""data":{"n":1.10}"#), "{text}");

    north.start(&[]);
    let cursor = records[0]["cursor"].as_str().unwrap();
    let follower =
        Running::start(north.command(&["feed", "--match", "a/*", "--after", cursor, "--follow"]));
    north.ok(&["append", "a/2", "--create", "4"]);
    let data = || serde_json::from_str::<Value>(&follower.line()).unwrap()["data"].clone();
    assert_eq!([data(), data()], [2, 4]);
    north.run(&["feed", "--after", "soon"]).expect(2, "no cursor");
    north.run(&["feed", "--after", "0000000000000001-1"]).expect(1, "start again");
}
