//! Tests of `invite` and `join`, which make two real servers peers with one command each. An invite
//! must work once, and stay used through restarts.

use std::fs;

use serde_json::json;
use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::proxy::{Line, Proxy};

use crate::{DRAIN, alone, init, numbers};

/// Starts north, and returns it with a proxy that leads to it.
fn inviter() -> (Server, Proxy) {
    let north = alone();
    let proxy = north.proxy();
    (north, proxy)
}

fn invite(north: &Server, proxy: &Proxy, flags: &[&str]) -> String {
    let printed = north.ok(&[&["invite", "south", "--address", &proxy.address()], flags].concat());
    assert_eq!(printed.split_whitespace().count(), 1);
    printed.trim().into()
}

fn wait_until_written(north: &Server) {
    wait_until("the guest to be in the file", || north.config_text().contains("[peers.south]"));
}

#[test]
fn two_servers_peer_with_one_command_each_and_stay_so_when_the_inviters_data_is_lost() {
    let ((mut north, proxy), mut south) = (inviter(), init("south"));
    let word = invite(&north, &proxy, &["--read", "*", "--append", "in/*"]);
    south.start(&[]);
    south.run(&["join", &word, "--read", "out"]).expect(0, "joined north");
    let (there, here) = (north.listed_peer("south"), south.listed_peer("north"));
    assert_eq!(
        ["key", "read", "append"].map(|field| &there[field]),
        [&json!(south.key()), &json!(["*"]), &json!(["in/*"])]
    );
    assert_eq!(
        ["address", "read", "append"].map(|field| &here[field]),
        [&json!([proxy.address()]), &json!(["out"]), &json!([])]
    );
    south.queue("in/a@north", &numbers(0..10));
    south.ok(DRAIN);
    wait_until_written(&north);

    north.stop();
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.start(&[]);
    wait_until("the recovery", || north.version("in/a") == 10);
    north.ok(&["peer", "set", "south", "--write", "*"]);
}

#[test]
fn an_invite_works_however_it_is_pasted_and_on_a_stopped_joiner() {
    let (north, proxy) = inviter();
    for (n, glue) in ["\n", " ", "\r\n  ", "arguments", "input"].into_iter().enumerate() {
        let guest = init(&format!("guest{n}"));
        let word = north.ok(&["invite", &guest.name, "--address", &proxy.address()]);
        let parts: Vec<_> =
            word.trim().as_bytes().chunks(30).map(|part| str::from_utf8(part).unwrap()).collect();
        let ran = match glue {
            "arguments" => guest.run(&[&["join"], &parts[..]].concat()),
            "input" => guest.pipe(&["join", "-"], parts.join("\n").as_bytes()),
            glue => guest.run(&["join", &parts.join(glue)]),
        };
        ran.expect(0, "once this server runs");
        assert_eq!(north.listed_peer(&guest.name)["key"], guest.key());
    }
}

#[test]
fn a_used_invite_stays_used_after_a_restart_a_retirement_and_the_guests_removal() {
    let ((mut north, proxy), south, other) = (inviter(), init("south"), init("south"));
    let [word, spare] = [(); 2].map(|()| invite(&north, &proxy, &["--write", "*"]));
    south.ok(&["join", &word]);
    let is_used =
        || [&south, &other].map(|guest| guest.run(&["join", &word]).expect(3, "has been used"));
    is_used();
    north.kill();
    north.start(&["retention.keep_recent=0"]);
    is_used();
    north.queue("a", &numbers(0..100));
    north.ok(&["retire"]);
    is_used();
    north.ok(&["peer", "remove", "south"]);
    south.ok(&["peer", "remove", "north"]);
    is_used();
    south.run(&["join", &spare]).expect(3, "a new one");
    assert_eq!(
        [&north, &south, &other].map(|server| server.json(&["peer", "list"])),
        [(); 3].map(|()| json!([]))
    );
    assert!(north.refusals("invite") > 0);
}

#[test]
fn a_join_whose_answer_was_lost_is_finished_by_the_next() {
    let ((north, proxy), south) = (inviter(), init("south"));
    let (word, before) = (invite(&north, &proxy, &[]), south.snapshot());
    south.ok(&["join", &word]);
    south.roll_back(&before);
    south.run(&["join", &word]).expect(0, "joined north");
    assert_eq!(south.listed_peer("north")["key"], north.key());
}

#[test]
fn an_invite_expires_and_is_void_after_a_restore() {
    let ((mut north, proxy), south) = (inviter(), init("south"));
    let (brief, word) =
        (invite(&north, &proxy, &["--expires", "1ms"]), invite(&north, &proxy, &[]));
    south.run(&["join", &brief]).expect(3, "expired");

    let file = north.file("backup", "");
    north.ok(&["backup", &file]);
    north.stop();
    fs::remove_dir_all(north.dir()).unwrap();
    north.ok(&["restore", &file]);
    north.start(&[]);
    south.run(&["join", &word]).expect(3, "a new one");
    assert_eq!(
        (north.json(&["peer", "list"]), south.json(&["peer", "list"])),
        (json!([]), json!([]))
    );
}

#[test]
fn a_join_that_cannot_succeed_does_not_use_up_the_invite() {
    let ((mut north, proxy), south) = (inviter(), init("south"));
    north.stop();
    let word = invite(&north, &proxy, &[]);
    north.ok(&["key", "rotate"]);
    north.start(&[]);
    init("east").run(&["join", &word]).expect(1, "the invite is for south");
    south.run(&["join", &word[..word.len() - 3]]).expect(1, "invite");
    south.add_peer(&init("north"), &[]);
    south.run(&["join", &word]).expect(1, "with another key");
    south.ok(&["peer", "remove", "north"]);
    assert_eq!(proxy.connections(), 0);
    proxy.set(Line { refuses: true, ..Line::default() });
    south.run(&["join", &word]).expect(1, "could not join north");

    proxy.set(Line::default());
    south.ok(&["join", &word]);
    assert_eq!(south.listed_peer("north")["key"], north.key());
    north.run(&["invite", "south", "--address", &proxy.address()]).expect(1, "peer");
}

#[test]
fn a_guest_that_cannot_be_written_to_the_file_is_a_peer_all_the_same() {
    let ((mut north, proxy), south) = (inviter(), init("south"));
    let (word, good) = (invite(&north, &proxy, &["--write", "*"]), north.config_text());
    north.edit_config(|text| text + "half an edit");
    south.ok(&["join", &word]);
    north.wait_for_log("south has joined, and is a peer only in data/");
    south.queue("a@north", "1");
    south.ok(DRAIN);
    north.ok(&["peer", "hold", "south"]);
    north.ok(&["peer", "release", "south"]);
    north.stop();
    north.edit_config(|_| good.clone());
    assert_eq!(north.listed_peer("south")["write"], json!(["*"]));

    let unwritten = north.snapshot();
    north.ok(&["peer", "remove", "south"]);
    assert_eq!(north.json(&["peer", "list"]), json!([]));
    north.roll_back(&unwritten);
    assert_eq!(north.json(&["peer", "set", "south", "--read", "a"])["write"], json!(["*"]));
    north.roll_back(&unwritten);
    north.start(&[]);
    wait_until_written(&north);
}
