//! Tests of real servers whose wall clock is stepped by decades, with libfaketime. Nothing may
//! expire early or late for it. `TIDEPOST_FAKETIME` names the library, and `.ci/clocks` runs these
//! tests.

use std::fs;

use serde_json::{Value, json};
use tidepost_tests::process::{Server, wait_until};

use crate::expiry::{create, exists};
use crate::{init, stopped_pair};

const NOTES: &str = "notes@north";
/// Offsets from the true time, in libfaketime's notation.
const LONG_AGO: &str = "-54y";
const TODAY: &str = "+0";

/// Steps the wall clock of a server that was started with [`start`].
fn set_clock(server: &Server, offset: &str) {
    let file = server.file("clock.new", offset);
    fs::rename(&file, file.trim_end_matches(".new")).unwrap();
}

fn start(server: &mut Server, offset: &str) {
    let library = std::env::var("TIDEPOST_FAKETIME").expect("TIDEPOST_FAKETIME names libfaketime");
    let file = server.file("clock", offset);
    server.start_after(&format!(
        "export LD_PRELOAD='{library}' FAKETIME_TIMESTAMP_FILE='{file}' FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1"
    ));
}

fn year(time: &Value) -> u32 {
    time.as_str().unwrap()[..4].parse().unwrap()
}

fn keep_for(server: &Server, max_age: &str) {
    server.edit_config(|text| {
        format!("{text}\n[[retention.rules]]\nmatch = \"*\"\nmax_age = \"{max_age}\"\n")
    });
}

#[test]
#[ignore = "needs libfaketime"]
fn nothing_ends_early_when_a_clock_that_started_decades_ago_is_set() {
    for is_restarted in [false, true] {
        let (mut north, mut south, proxy) = stopped_pair();
        for server in [&mut north, &mut south] {
            keep_for(server, "30d");
            start(server, LONG_AGO);
        }
        south.ok(&["append", NOTES, "--create", "1"]);
        create(&north, "brief", ("stream-ttl", "3600"));
        create(&north, "dated", ("stream-expires-at", "2020-01-01T00:00:00Z"));
        let invite = north.ok(&["invite", "east", "--address", &proxy.address()]);
        assert!(year(&north.status()["time"]) < 2000);
        wait_until("the copy", || south.version(NOTES) == 1);

        for server in [&mut north, &mut south] {
            set_clock(server, TODAY);
            if is_restarted {
                server.kill();
                start(server, TODAY);
            }
        }
        wait_until("the fixed time to come", || !exists(&north, "dated"));
        for server in [&north, &south] {
            // This applies the retention rules at once.
            server.ok(&["retire"]);
            assert_eq!(server.ok(&["read", NOTES]), "1\n", "at {}", server.name);
            assert!(year(&server.status()["started_at"]) > 2020);
        }
        assert!(exists(&north, "brief") && south.peer("north")["kept_bytes"] != 0);
        init("east").ok(&["join", invite.trim()]);
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn ages_go_on_when_the_clock_is_set_back_by_decades() {
    let (mut north, _south, _proxy) = stopped_pair();
    north.ok(&["peer", "set", "south", "--clear", "read"]);
    keep_for(&north, "3s");
    start(&mut north, TODAY);
    north.ok(&["append", NOTES, "--create", "1"]);
    north.queue("notes@south", "1");
    create(&north, "brief", ("stream-ttl", "3"));
    set_clock(&north, LONG_AGO);

    wait_until("the expiry", || !exists(&north, "brief"));
    wait_until("the trim", || north.ok(&["read", NOTES]).is_empty());
    assert_ne!(north.json(&["queue", "list", "--older-than", "2s"]), json!([]));
    assert_eq!(north.json(&["queue", "list", "--older-than", "1h"]), json!([]));
}
