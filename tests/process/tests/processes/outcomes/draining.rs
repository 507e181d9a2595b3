//! Tests with real servers that `queue drain` exits with 0 only when every queued write has gone
//! through, that it reports each dead letter (a rejected write) once, and that listings are whole.

use std::net::TcpListener;

use serde_json::json;
use tidepost_tests::process::{Ran, Running, Server, wait_until};

use super::run_unread;
use crate::{DRAIN, init, numbers, pair, peered, relays};

/// Queues a write that its host rejects, and waits until it is a dead letter.
fn make_dead_letter(server: &Server, stream: &str) {
    let before = server.status()["dead_letters_made"].as_u64();
    server.ok(&["append", stream, "--no-wait", "1"]);
    wait_until("the dead letter", || server.status()["dead_letters_made"].as_u64() > before);
}

#[test]
fn each_dead_letter_fails_one_drain_whenever_it_was_made_and_wherever_the_drain_runs() {
    let (_north, mut south, _proxy) = pair();
    let by_url = |south: &Server| {
        let mut drain = south.command(DRAIN);
        drain.args(["--dir", "/nonexistent", "--url", &format!("http://{}", south.address("api"))]);
        Ran::of(drain.env("TIDEPOST_TOKEN", south.token()).spawn().unwrap())
    };
    make_dead_letter(&south, "first@north");
    by_url(&south).expect(3, "first@north");
    south.kill();
    south.run(DRAIN).expect(0, "drained");

    south.start(&[]);
    make_dead_letter(&south, "second@north");
    south.kill();
    let said = south.run(DRAIN).expect(3, "1 dead letter").expect(3, "second@north").stderr;
    assert!(!said.contains("first@north"), "{said}");
    south.start(&[]);
    by_url(&south).expect(0, "drained");
    south.run(&[DRAIN, &["--fail-on-dead"]].concat()).expect(3, "2 dead letters");

    south.ok(&["queue", "requeue", "--all"]);
    wait_until("them to die again", || south.status()["dead_letters"] == 2);
    run_unread(south.command(&[DRAIN, &["--json"]].concat())).expect(3, "2 dead letters");
}

#[test]
fn a_drain_for_one_peer_leaves_the_letters_of_another_unreported() {
    let (_north, south, _proxy) = pair();
    let (mut east, south, _to_east) = peered(init("east"), south);
    east.start(&[]);
    make_dead_letter(&south, "missing@east");
    make_dead_letter(&south, "missing@north");
    south.run(&[DRAIN, &["--peer", "north"]].concat()).expect(3, "missing@north");
    south.run(&[DRAIN, &["--peer", "north"]].concat()).expect(0, "");
    south.run(DRAIN).expect(3, "1 dead letter").expect(3, "missing@east");
}

#[test]
fn the_first_drain_of_a_new_stopped_relay_waits_for_the_ends_that_dial_it() {
    let ([mut a, b, mut c], _proxy) = relays::line();
    a.queue("doc@c", &numbers(0..100));
    // A drain does not say where it listens, so the port is chosen for it, on an address that no
    // other test uses.
    let host = if cfg!(target_os = "linux") { "127.0.0.14" } else { "127.0.0.1" };
    let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string();
    b.edit_config(|text| text.replacen("127.0.0.1:0", &address, 1));
    for end in [&mut a, &mut c] {
        end.ok(&["peer", "set", "b", "--address", &address]);
        end.start(&[]);
    }
    b.ok(DRAIN);
    wait_until("the host to commit what it was given", || c.status()["inbound"] == 0);
    assert_eq!(c.version("doc@c"), 100);
}

#[test]
fn the_first_drain_of_a_new_stopped_relay_waits_for_the_ends_that_it_dials() {
    for follows in [true, false].repeat(3) {
        let ([mut a, b, mut c], _proxy) = relays::line();
        a.queue("doc@c", &numbers(0..100));
        for end in [&mut a, &mut c] {
            end.ok(&["peer", "set", "b", "--clear", "address"]);
            end.start(&[]);
            let unfollow: &[&str] = if follows { &[] } else { &["--clear", "follow"] };
            b.ok(&[
                &["peer", "set", &end.name, "--address", &end.address("link").to_string()],
                unfollow,
            ]
            .concat());
        }
        b.ok(DRAIN);
        wait_until("the host to commit what it was given", || c.status()["inbound"] == 0);
        assert_eq!(c.version("doc@c"), 100);
    }
}

#[test]
fn over_a_thousand_peers_and_tokens_are_all_listed() {
    const MANY: usize = 1100;
    let north = init("north");
    let tables = (0..MANY).map(|n| {
        let mut seed = [0; 32];
        seed[..8].copy_from_slice(&(n as u64).to_be_bytes());
        let key = tidepost_wire::SecretKey::from_seed(seed).public();
        format!("[peers.p{n}]\nkey = '{key}'\n[tokens.t{n}]\nhash = '{n:064x}'\n")
    });
    north.edit_config(|text| text + &tables.collect::<String>());
    for listing in ["peer", "token"] {
        assert_eq!(north.json(&[listing, "list"]).as_array().unwrap().len(), MANY);
    }
}

#[test]
fn a_wait_for_a_receipt_outlasts_a_restart() {
    let (north, mut south, _proxy) = pair();
    north.ok(&["queue", "pause"]);
    let id = south.queue("a@north", "1");
    let api = south.proxy_to("api");
    let mut wait = south.command(&[
        "receipt",
        &id,
        "--wait",
        "100s",
        "--json",
        "--url",
        &format!("http://{}", api.address()),
    ]);
    wait.env("TIDEPOST_TOKEN", south.token());
    let wait = Running::start(wait);
    wait_until("the first answer", || api.bytes()[1] > 0);
    south.stop();
    south.start(&[]);
    north.ok(&["queue", "resume"]);
    let receipt: serde_json::Value =
        serde_json::from_str(&wait.finish().expect(0, "").text()).unwrap();
    assert_eq!(receipt["state"], json!("committed"));
}
