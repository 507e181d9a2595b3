//! Tests of today's program beside a real 0.1.0, with the old program in each part in turn:
//! ordering a stream, writing to it from another server, forwarding between two servers, and as a
//! member of a cluster. Data must pass between the two versions whole.
//!
//! `TIDEPOST_OLD_BIN` names the old program. The tests run only with `--ignored`, and
//! `.ci/last-release` builds one and runs them.

use std::path::PathBuf;

use serde_json::json;
use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::trace::Trace;

use crate::clusters::{Cluster, NAMES, SHORT, Witness};
use crate::{DRAIN, assert_holds, lines, numbers, peered, program, relays};

const NOTES: &str = "notes@north";

fn old_program() -> PathBuf {
    std::env::var_os("TIDEPOST_OLD_BIN")
        .expect("TIDEPOST_OLD_BIN names the program of 0.1.0")
        .into()
}

/// Makes the server `name`, with the old program if that name is `old`.
fn init(name: &str, old: &str) -> Server {
    Server::init(&if name == old { old_program() } else { program() }, name, &[])
}

/// Sends a trace from south to its host north, and kills each on the way.
fn a_trace_crosses_a_link(old: &str) {
    let (mut north, mut south, _proxy) = peered(init("north", old), init("south", old));
    let trace = Trace::load("sveltecomponent");
    let records = trace.records();
    north.start(&[]);
    south.start(&[]);
    for (n, part) in records.chunks(records.len().div_ceil(4)).enumerate() {
        south.queue(NOTES, &lines(part));
        let victim = if n % 2 == 0 { &mut north } else { &mut south };
        victim.kill();
        victim.start(&[]);
    }
    south.ok(DRAIN);
    for server in [&north, &south] {
        assert_holds(server, NOTES, &trace);
        // A kill may cut a handshake short.
        let refused = server.status()["refused"].clone();
        assert!(
            refused.as_array().unwrap().iter().all(|each| each["reason"] == "handshake"),
            "{refused}"
        );
    }
    south.run(&["append", "missing@north", "1"]).expect(3, "the stream does not exist");

    let new = if old == "north" { &south } else { &north };
    assert!(new.peer(old)["lacks"].as_array().unwrap().contains(&json!("twins")));
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn as_host() {
    a_trace_crosses_a_link("north");
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn as_remote() {
    a_trace_crosses_a_link("south");
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn as_either_end_of_an_invite() {
    for old in ["north", "south"] {
        let (mut north, mut south) = (init("north", old), init("south", old));
        north.start(&[]);
        let address = north.address("link").to_string();
        south.ok(&["join", north.ok(&["invite", "south", "--address", &address]).trim()]);
        south.start(&[]);
        south.wait_for_peer("link", "up");
    }
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn as_origin_relay_or_host_of_a_mesh() {
    for old in ["a", "b", "c"] {
        let (mut servers, _proxy) = relays::line_of(["a", "b", "c"].map(|name| init(name, old)));
        servers.iter_mut().for_each(|server| server.start(&[]));
        let origin = &servers[0];
        origin.queue("doc@c", &numbers(0..100));
        wait_until("the history to come back", || origin.version("doc@c") == 100);
        origin.ok(DRAIN);
        assert_eq!(origin.ok(&["read", "doc@c"]), numbers(0..100));
    }
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn at_either_end_of_a_bundle() {
    for old in ["north", "south"] {
        let (north, south) = (init("north", old), init("south", old));
        north.add_peer(&south, &["--read", "*", "--write", "*"]);
        south.add_peer(&north, &[]);
        let id = south.queue(NOTES, &numbers(0..10));
        south.carry_to(&north);
        north.carry_to(&south);
        assert_eq!(
            (south.receipt_state(&id), south.ok(&["read", NOTES])),
            ("committed".into(), numbers(0..10))
        );
    }
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn it_opens_a_directory_that_was_only_checked_and_refuses_one_that_was_opened() {
    let mut north = init("north", "north");
    let (old_backup, new_backup) = (north.file("old", ""), north.file("new", ""));
    north.ok(&["append", NOTES, "--create", "0"]);
    north.ok(&["backup", &old_backup]);
    north.set_program(&program());
    north.ok(&["config", "check"]);
    north.ok(&["restore", "--check", &old_backup]);
    north.set_program(&old_program());
    north.ok(&["append", NOTES, "1"]);

    north.set_program(&program());
    north.ok(&["append", NOTES, "2"]);
    north.ok(&["backup", &new_backup]);
    north.set_program(&old_program());
    north.run(&["serve"]).expect(1, "has format 2, and this release reads format 1");
    north.run(&["restore", "--check", &new_backup]).expect(1, "has backup format 2");
    north.set_program(&program());
    assert_eq!(north.ok(&["read", NOTES]), numbers(0..3));
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn a_cluster_is_upgraded_with_all_its_members_stopped() {
    for (size, is_killed) in [(2, false), (3, false), (3, true)] {
        let witness = Witness::start();
        let mut cluster = Cluster::from(init("north", "north"), size, &witness.roles, SHORT);
        cluster.append("0");
        for member in (0..size).rev() {
            if is_killed {
                cluster[member].kill()
            } else {
                cluster[member].stop()
            }
            cluster[member].set_program(&program());
        }
        (0..size).for_each(|member| cluster[member].start(&[]));
        cluster.wait_for_in_sync(&NAMES[..size]);
        cluster.append("1");
        for member in 0..size {
            assert_eq!(cluster.read_at(member), numbers(0..2));
            assert!(!cluster[member].log().contains("has diverged"));
        }
    }
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn a_member_that_is_upgraded_alone_says_so_and_loses_nothing() {
    let witness = Witness::start();
    let mut cluster = Cluster::from(init("north", "north"), 3, &witness.roles, SHORT);
    cluster.append("0");
    let upgrade = |member: &mut Server| {
        member.stop();
        member.set_program(&program());
        member.start(&[]);
    };
    upgrade(&mut cluster[2]);
    cluster.append("1");
    cluster[2].wait_for_log("upgrade tidepost there");
    upgrade(&mut cluster[1]);
    upgrade(&mut cluster[0]);
    cluster.wait_for_in_sync(&NAMES[..3]);
    (0..3).for_each(|member| assert_eq!(cluster.read_at(member), numbers(0..2)));
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn as_the_former_program_of_a_host_that_had_trimmed_a_stream_to_its_end() {
    let mut north = init("north", "north");
    north.start(&[]);
    for stream in ["trimmed", "whole"] {
        assert_eq!(north.post_json(stream, &format!("\"the last record of {stream}\"")), 204);
    }
    north.ok(&["trim", "trimmed", "--before", "2"]);
    north.stop();
    north.set_program(&program());
    north.start(&[]);
    wait_until("the erasure", || north.find_in_files("last record of trimmed").is_empty());
    assert!(!north.find_in_files("last record of whole").is_empty());
}

#[test]
#[ignore = "needs the program of 0.1.0"]
fn as_a_host_that_recovers_through_a_relay_from_a_follower_that_has_erased() {
    let ([mut follower, mut relay, mut host], _proxy) =
        relays::line_of(["a", "b", "c"].map(|name| init(name, "c")));
    relay.ok(&["peer", "set", "c", "--clear", "follow"]);
    for server in [&mut follower, &mut relay, &mut host] {
        server.start(&[]);
    }
    assert_eq!(host.post_json("a", "1"), 204);
    wait_until("the copy", || follower.version("a@c") == 1);
    follower.ok(&["trim", "a@c", "--before", "2"]);
    host.stop();
    std::fs::remove_dir_all(host.dir().join("data")).unwrap();
    host.start(&[]);
    wait_until("the advice to upgrade", || follower.refusals("needs_upgrade") > 0);
    host.stop();
    host.set_program(&program());
    host.start(&[]);
    wait_until("the recovery", || host.version("a") == 1);
}
