//! Tests of rotating and losing a real server's signing key. History that was signed before a
//! rotation must still verify, and an old key must never come back into use.
//!
//! A prefix such as `f20_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;
use tidepost_tests::process::{Ran, Server, wait_until};

use crate::{DRAIN, assert_agree, init, numbers, pair, peered, stopped_pair};

const STREAM: &str = "log@north";

fn rotate(server: &Server) -> String {
    let (old, printed) =
        (server.key(), server.run(&["key", "rotate"]).expect(0, "take a new backup").text());
    assert!(printed.trim() == server.key() && server.key() != old);
    assert_eq!(
        fs::metadata(server.dir().join("server.key")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    server.key()
}

#[test]
fn f20_history_from_before_and_after_rotations_with_a_backlog_verifies_at_a_new_follower() {
    let (mut north, south, _proxy) = pair();
    south.pipe(&["append", STREAM, "--create"], numbers(0..100).as_bytes()).expect(0, "committed");
    north.stop();
    south.queue(STREAM, &numbers(100..200));
    rotate(&south);
    south.queue(STREAM, &numbers(200..300));
    north.start(&[]);
    south.ok(DRAIN);
    rotate(&north);
    south.queue(STREAM, &numbers(300..400));
    south.ok(DRAIN);

    let (north, mut east, _to_east) = peered(north, init("east"));
    // east is made a peer of the author, so that it checks the author's signatures too. It is told
    // only the newest key.
    east.add_peer(&south, &[]);
    east.start(&[]);
    wait_until("the copy", || east.version(STREAM) == 400);
    assert_agree(&[&north, &south, &east]);
    assert_eq!(east.ok(&["read", STREAM]), numbers(0..400));
}

#[test]
fn both_sides_rotate_while_apart_and_no_reload_or_restart_brings_back_an_old_key() {
    let (mut north, mut south, _proxy) = stopped_pair();
    let (old_key, mut thief) = (south.key(), init("south"));
    thief.roll_back(&south.snapshot());
    south.queue(STREAM, &numbers(0..100));
    rotate(&south);
    let (new_key, _) = (rotate(&south), rotate(&north));
    north.start(&[]);
    south.start(&[]);
    south.ok(DRAIN);
    assert_eq!(
        (north.version(STREAM), &south.listed_peer("north")["key"]),
        (100, &json!(north.key()))
    );
    north.wait_for_log("south has rotated its key");
    assert!(north.config_text().contains(&old_key));
    south.stop();

    north.signal(Signal::HUP);
    north.wait_for_log("reloaded");
    assert_eq!(north.listed_peer("south")["key"], new_key);
    for key in [&old_key, &new_key] {
        north
            .run(&["peer", "add", "south", "--key", key, "--read", "*", "--write", "*"])
            .expect(0, "a peer already");
    }
    north
        .run(&["peer", "set", "south", "--key", &old_key])
        .expect(0, "has rotated away from that key");
    north.kill();
    north.start(&[]);
    thief.queue(STREAM, "666");
    thief.start(&[]);
    thief.wait_for_peer("link", "refused");
    assert_eq!((north.version(STREAM), &north.listed_peer("south")["key"]), (100, &json!(new_key)));
}

#[test]
fn a_key_that_was_rotated_away_stays_out_after_the_peer_has_lost_its_data() {
    for is_by_bundle in [false, true] {
        let (mut north, mut south, _proxy) = stopped_pair();
        let mut thief = init("south");
        thief.roll_back(&south.snapshot());
        rotate(&south);
        if is_by_bundle {
            south.carry_to(&north);
        } else {
            north.start(&[]);
            south.start(&[]);
            south.wait_for_peer("link", "up");
            wait_until("the key to be written", || north.dir().join("peer-keys.json").exists());
            north.stop();
            south.stop();
        }
        fs::remove_dir_all(north.dir().join("data")).unwrap();
        north.start(&[]);
        assert_eq!(north.listed_peer("south")["key"], south.key());
        thief.queue(STREAM, "666");
        thief.start(&[]);
        thief.wait_for_peer("link", "refused");
        thief.stop();
        south.queue(STREAM, "1");
        south.ok(DRAIN);
        assert_eq!(north.ok(&["read", STREAM]), "1\n");
    }
}

#[test]
fn rotations_at_once_take_turns_and_a_backup_holds_the_last() {
    let (north, south, _proxy) = pair();
    north.ok(&["append", STREAM, "--create", "1"]);
    let rotations: Vec<_> =
        (0..4).map(|_| north.command(&["key", "rotate"]).spawn().unwrap()).collect();
    rotations.into_iter().for_each(|child| drop(Ran::of(child).expect(0, "rotated")));
    south.wait_for_peer("key", north.key());
    south.queue(STREAM, "2");
    assert_agree(&[&north, &south]);

    let (file, copy) = (north.file("backup", ""), init("north"));
    north.ok(&["backup", &file]);
    fs::remove_dir_all(copy.dir()).unwrap();
    copy.ok(&["restore", &file]);
    assert_eq!(
        fs::read(copy.dir().join("server.key")).unwrap(),
        fs::read(north.dir().join("server.key")).unwrap()
    );
    assert_eq!(copy.ok(&["read", STREAM]), "1\n2\n");
}

#[test]
fn a_lost_key_is_replaced_and_each_peer_is_told_the_new_one() {
    let (mut north, mut south, _proxy) = pair();
    south.run(&["append", STREAM, "--create", "0"]).expect(0, "committed");
    north.stop();
    south.queue(STREAM, &numbers(1..100));
    south.stop();
    fs::remove_file(north.dir().join("server.key")).unwrap();
    fs::write(south.dir().join("server.key"), "half a key").unwrap();
    for server in [&north, &south] {
        server.run(&["serve"]).expect(1, "tidepost key rotate");
        server
            .run(&["key", "rotate"])
            .expect(0, &format!("tidepost peer set {} --key tp1", server.name));
        server.ok(&["backup", &server.file("backup", "")]);
    }
    assert_eq!(
        fs::read_to_string(south.dir().join("server.key.unreadable-1")).unwrap(),
        "half a key"
    );

    north.start(&[]);
    south.start(&[]);
    south.ok(&["peer", "set", "north", "--key", &north.key()]);
    south.wait_for_peer("link", "refused");
    north.ok(&["peer", "set", "south", "--key", &south.key()]);
    assert_agree(&[&north, &south]);
    assert_eq!(south.ok(&["read", STREAM]), numbers(0..100));

    // The lost key has signed the first record, which must come back with no `former_keys`.
    north.stop();
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.start(&[]);
    wait_until("the recovery", || north.version(STREAM) == 100);
}

#[test]
fn a_running_server_whose_key_file_is_gone_still_rotates_by_its_old_key() {
    let (north, south, _proxy) = pair();
    fs::remove_file(north.dir().join("server.key")).unwrap();
    north.run(&["key", "rotate"]).expect(0, "by themselves");
    south.wait_for_peer("key", north.key());
}

#[test]
fn rotations_travel_by_bundle_and_through_a_relay() {
    let (ship, port) = crate::bundles::apart();
    let id = ship.queue("log@port", &numbers(0..10));
    rotate(&ship);
    rotate(&port);
    ship.carry_to(&port);
    port.carry_to(&ship);
    assert_eq!(
        (ship.receipt_state(&id), ship.ok(&["read", "log@port"])),
        ("committed".into(), numbers(0..10))
    );

    let ([mut a, mut b, mut c], _proxy) = crate::relays::line();
    a.start(&[]);
    b.start(&[]);
    let id = a.queue("log@c", &numbers(0..10));
    wait_until("the relay to have it", || a.receipt_state(&id) == "relayed");
    rotate(&a);
    rotate(&c);
    c.start(&[]);
    a.ok(&["receipt", &id, "--wait", "100s"]);
    wait_until("the history", || a.version("log@c") == 10);
    c.wait_for_named_peer("a", "key", a.key());
}
