//! Tests of who gets onto a link over real TLS, and of removing a peer. A caller with a wrong key
//! or a wrong name must get nothing in or out.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::proxy::Line;

use crate::{DRAIN, alone, init, pair, program, stopped_pair};

/// Requires that nothing passes, though `caller` has a delta for north and north has a stream that
/// its peers may read.
fn assert_nothing_passes(north: &Server, caller: &Server, error: &str) {
    north.ok(&["append", "out", "--create", "\"secret\""]);
    wait_until("the refusal", || {
        caller.status()["peers"][0]["last_error"].to_string().contains(error)
    });
    caller.run(&["queue", "drain", "--timeout", "1s"]).expect(3, "1 outbound");
    assert_eq!((north.version("in"), caller.version("out@north")), (0, 0));
}

fn call(north: &Server, known_as: &Server, caller: &mut Server) {
    caller.add_peer(known_as, &["--address", &north.address("link").to_string()]);
    caller.run(&["append", "in@north", "--create", "1"]).expect(0, "queued");
    caller.start(&[]);
}

#[test]
fn a_dialler_goes_no_further_with_a_server_that_holds_another_key() {
    let (impostor, mut south) = (alone(), init("south"));
    impostor.add_peer(&south, &["--read", "*", "--write", "*"]);
    call(&impostor, &init("north"), &mut south);
    assert_nothing_passes(&impostor, &south, "holds another key");
}

#[test]
fn a_wrong_key_gets_nothing_in_or_out() {
    let (north, mut impostor) = (alone(), init("south"));
    north.add_peer(&init("south"), &["--read", "*", "--write", "*"]);
    call(&north, &north, &mut impostor);
    assert_nothing_passes(&north, &impostor, "it has no peer with the key");
    assert!(
        impostor.status()["peers"][0]["link"] == "refused" && north.refusals("unknown_key") > 0
    );
}

#[test]
fn a_good_key_with_anothers_name_gets_nothing_in_or_out() {
    let (north, east) = (alone(), init("east"));
    north.add_peer(&east, &["--read", "*", "--write", "*"]);
    north.add_peer(&init("south"), &["--read", "*", "--write", "*"]);
    let mut impostor = Server::init(
        &program(),
        "south",
        &["--key-file", east.dir().join("server.key").to_str().unwrap()],
    );
    call(&north, &north, &mut impostor);
    assert_nothing_passes(&north, &impostor, "knows this key as east");
    assert!(north.refusals("wrong_name") > 0);
}

#[test]
fn a_removed_peer_gets_nothing_on_its_live_connection_or_a_new_one() {
    let (north, mut south, proxy) = pair();
    // The line is slow, so that the peer's delta is still on it when the peer is removed.
    proxy.set(Line { bits_per_s: Some(80_000), ..Line::default() });
    south.post_bytes("in@north", tidepost_tests::process::random_bytes(1, 2_000_000), false);
    north.run(&["peer", "remove", "south"]).expect(0, "removed");
    proxy.set(Line::default());
    south.wait_for_peer("link", "refused");
    assert_eq!(south.post_bytes("in@north", vec![1], true), 403);
    south.stop();
    south.start(&[]);
    assert_nothing_passes(&north, &south, "it has no peer with the key");

    north.add_peer(&south, &["--write", "in"]);
    assert_eq!(
        south.post_bytes("in@north", vec![1], false),
        202,
        "a refusal is not taken on old word"
    );
    south.ok(DRAIN);
    assert_eq!((north.version("in"), south.version("out@north")), (2, 0));
}

#[test]
fn peer_remove_refuses_a_queue_unless_forced_and_then_keeps_it_as_dead_letters() {
    let (_north, mut south, _proxy) = stopped_pair();
    south.edit_config(|text| text.replace("[peers.north]", "# The ship.\n[peers.north]"));
    south.start(&[]);
    let id = south.json(&["append", "a@north", "1"])["id"].clone();
    south.run(&["peer", "remove", "north"]).expect(1, "1 delta is queued for north");
    assert!(
        south.ok(&["peer", "remove", "north", "--force", "--dry-run"]).starts_with("would remove")
    );
    assert_eq!(south.status()["peers"][0]["outbound"], 1);

    south.run(&["peer", "remove", "north", "--force"]).expect(0, "outcome is unknown");
    assert_eq!(
        (south.json(&["peer", "list"]), &south.status()["dead_letters"]),
        (json!([]), &json!(1))
    );
    assert_eq!(south.json(&["receipt", id.as_str().unwrap()])["state"], "unknown");
    assert!(
        std::fs::read_to_string(south.dir().join("tidepost.toml")).unwrap().contains("# The ship.")
    );
    south.run(&["peer", "remove", "north"]).expect(1, "is not a peer");
}

#[test]
fn a_peer_that_is_deleted_from_the_file_leaves_its_queue_in_view() {
    let (_north, mut south, _proxy) = stopped_pair();
    south.start(&[]);
    south.ok(&["append", "a@north", "1"]);
    south.edit_config(|text| text.split("[peers.north]").next().unwrap().into());
    south.signal(Signal::HUP);
    wait_until("the reload", || {
        south.status()["former_peers"] == json!([{"name": "north", "queued": 1}])
    });
    south.run(&["queue", "drain"]).expect(3, "north is no longer a peer");
    assert_eq!(south.metric(r#"tidepost_queue_depth{peer="north",queue="outbound"}"#), Some(1.0));
    south.stop();
    south.run(&["peer", "remove", "north", "--force"]).expect(0, "1 queued delta");
    assert_eq!(south.json(&["queue", "list"])[0]["state"], "dead");
}

#[test]
fn sighup_takes_a_grant_from_a_live_link() {
    let (north, south, _proxy) = pair();
    north.edit_config(|text| text.replace("read = [\"*\"]", "read = [\"open\"]"));
    north.signal(Signal::HUP);
    north.wait_for_log("reloaded");
    north.ok(&["append", "secret", "--create", "1"]);
    north.ok(&["append", "open", "--create", "1"]);
    north.ok(DRAIN);
    assert_eq!((south.version("open@north"), south.version("secret@north")), (1, 0));
}

#[test]
fn peer_retry_dials_at_once() {
    let (_north, mut south, proxy) = stopped_pair();
    south.run(&["peer", "retry", "north"]).expect(1, "the server is stopped");
    south.start(&["link.redial_max=24h"]);
    south.run(&["peer", "retry", "west"]).expect(1, "is not a peer");
    // Left alone, the waits would double, and the 30th dial would be years away.
    while proxy.connections() < 30 {
        south.ok(&["peer", "retry", "north"]);
    }
    assert_eq!(south.status()["peers"][0]["link"], "down");
}

#[test]
fn peer_remove_without_force_makes_no_dead_letter_of_a_write_that_races_it() {
    let (north, south, _proxy) = pair();
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let accepted = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let stopped = stopped;
            let goes_on =
                || stopped.recv_timeout(Duration::from_millis(3)) == Err(RecvTimeoutError::Timeout);
            std::iter::from_fn(|| goes_on().then(|| south.post_bytes("a@north", vec![1], false)))
                .filter(|status| *status == 202)
                .count()
        });
        let address = south.json(&["peer", "list"])[0]["address"][0].clone();
        for _ in 0..30 {
            if south.run(&["peer", "remove", "north"]).code == Some(0) {
                south.add_peer(&north, &["--address", address.as_str().unwrap()]);
            }
        }
        drop(stop);
        writer.join().unwrap()
    });
    south.ok(DRAIN);
    assert_eq!((north.version("a"), &south.status()["dead_letters"]), (accepted as u64, &json!(0)));
}
