//! Tests that a real server which is restored from a backup does not bring back the tokens, peers and
//! records that its operator has taken away since.

use std::fs;

use reqwest::Method;
use tidepost_tests::process::{Server, wait_until};

use crate::{DRAIN, init, numbers, pair};

fn read_status(server: &Server, token: &str, stream: &str) -> u16 {
    let path = format!("/v1/stream/{stream}");
    let request = server.anonymous(Method::HEAD, "api", &path).bearer_auth(token.trim());
    request.send().unwrap().status().as_u16()
}

#[test]
fn a_restore_lists_the_access_that_it_brings_back_and_a_peer_takes_it_away_again() {
    let (mut north, mut south, _proxy) = pair();
    let east = init("east");
    north.add_peer(&east, &["--read", "*"]);
    let [removed, narrowed, replaced] = ["removed", "narrowed", "replaced"]
        .map(|name| north.ok(&["token", "add", name, "--read", "*"]));
    for stream in ["open", "secret"] {
        north.pipe(&["append", stream, "--create"], numbers(0..10).as_bytes()).expect(0, "");
    }
    let backup = south.file("backup", "");
    north.ok(&["backup", &backup]);

    north.ok(&["peer", "remove", "east"]);
    north.ok(&["token", "remove", "removed"]);
    north.ok(&["token", "remove", "replaced"]);
    let successor = north.ok(&["token", "add", "replaced", "--read", "*"]);
    north.ok(DRAIN);
    north.ok(&["trim", "open", "--before", "8"]);
    north.stop();
    north.edit_config(|text| {
        let (before, after) = text.split_once("[tokens.narrowed]").unwrap();
        format!("{before}[tokens.narrowed]{}", after.replacen("[\"*\"]", "[\"open\"]", 1))
    });
    north.start(&[]);
    // A link that has carried a later write has carried what came before it.
    for _ in 0..20 {
        north.ok(&["append", "secret", "0"]);
        north.ok(DRAIN);
    }
    north.stop();
    south.stop();

    fs::remove_dir_all(north.dir()).unwrap();
    north
        .run(&["restore", &backup])
        .expect(0, "the peer east: read *")
        .expect(0, "the token removed: read *");
    north.start(&[]);
    assert_eq!(read_status(&north, &removed, "secret"), 200);
    south.start(&[]);
    north.wait_for_state("ready");
    north.wait_for_log("the peer east had been removed");
    let config = || fs::read_to_string(north.dir().join("tidepost.toml")).unwrap();
    wait_until("the file to be changed", || {
        let text = config();
        !text.contains("east") && !text.contains("removed") && text.contains("open@north")
    });
    wait_until("the new secret", || read_status(&north, &successor, "secret") == 200);
    assert_eq!(read_status(&north, &removed, "open"), 401);
    assert_eq!(read_status(&north, &replaced, "open"), 401);
    assert_eq!(read_status(&north, &narrowed, "secret"), 403);
    assert_eq!(read_status(&north, &narrowed, "open"), 200);
    wait_until("the trim", || north.run(&["read", "open"]).text() == numbers(7..10));
}
