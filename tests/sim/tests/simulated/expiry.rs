//! Simulator tests of streams with a time to live. A stream must not expire while a peer that may
//! have queued a write for it is away, and must expire once that peer has been heard.

use std::time::Duration;

use tidepost_replicator::protocol::Input;
use tidepost_sim::{PathState, Sim, append_only, change, noise};
use tidepost_wire::{Capabilities, Change, ContentType, Expiry};

use crate::{SECOND, dead_letters, line, outcome, pair};

const NOTES: &str = "notes@north";
const HOUR: Duration = Duration::from_secs(3600);
const TEN_SECONDS: Expiry = Expiry::Idle { seconds: 10 };

pub(crate) fn create(sim: &mut Sim, server: &str, stream: &str, expiry: Expiry) {
    let create = Change::Create {
        content_type: ContentType::json(),
        close: false,
        expiry: Some(expiry),
        apply: None,
    };
    outcome(sim, server, change(stream, create));
}

/// Whether the stream exists at north, its host.
pub(crate) fn exists(sim: &Sim, stream: &str) -> bool {
    sim.head("north", stream).committed.life.is_some()
}

/// Requires that the stream lives until south's queued write has committed, and expires soon
/// afterwards.
fn assert_takes_the_write_and_then_expires(sim: &mut Sim) {
    sim.run_until("the write or the expiry", |sim| {
        sim.version("north", NOTES) == 1 || !exists(sim, NOTES)
    });
    assert_eq!(sim.committed("north", NOTES), ["a"]);
    sim.run_for(HOUR / 4);
    assert!(!exists(sim, NOTES) && dead_letters(sim, "south").is_empty());
}

#[test]
fn a_stream_waits_for_a_writer_that_is_cut_off_and_for_its_backlog() {
    for offer in [Some(Capabilities::all()), None] {
        for state in [PathState::Refusing, PathState::Swallowing] {
            let mut sim = pair(1);
            sim.offer("south", offer);
            sim.cut("north", "south", PathState::Open);
            sim.heal_and_settle();
            create(&mut sim, "south", NOTES, TEN_SECONDS);
            match state {
                PathState::Swallowing => sim.path("north", "south").state = state,
                _ => sim.cut("north", "south", state),
            }
            sim.append("south", "bulk@north", (0..50).map(|n| noise(n, 20_000)));
            sim.submit("south", append_only(NOTES, "a"));
            sim.run_for(HOUR);
            sim.power_cut("north");
            sim.start("north");
            sim.run_for(HOUR);
            line(&mut sim, 8_000, SECOND / 10);
            sim.path("north", "south").state = PathState::Open;
            assert_takes_the_write_and_then_expires(&mut sim);
        }
    }
}

#[test]
fn a_stream_whose_users_were_never_recorded_waits_for_every_peer_that_may_use_it() {
    for is_used_at_the_host in [false, true] {
        let mut sim = pair(1);
        create(&mut sim, "south", NOTES, TEN_SECONDS);
        sim.cut("north", "south", PathState::Refusing);
        sim.kill("north");
        // 0.1.0 stored a deadline and no users.
        sim.tamper("north", |store| {
            let name = "notes".parse().unwrap();
            let deadline = store.deadline(&name).unwrap().unwrap();
            store.host().clear_deadline(&name).unwrap();
            store.host().extend_deadline(&name, deadline).unwrap();
        });
        sim.start("north");
        if is_used_at_the_host {
            sim.input("north", Input::Renew(NOTES.parse().unwrap()));
        }
        sim.submit("south", append_only(NOTES, "a"));
        sim.run_for(HOUR);
        sim.path("north", "south").state = PathState::Open;
        assert_takes_the_write_and_then_expires(&mut sim);
    }
}

#[test]
fn a_stream_waits_for_a_writer_behind_a_relay() {
    let mut sim = Sim::line(1, &["south", "port", "north"]);
    create(&mut sim, "south", NOTES, TEN_SECONDS);
    sim.cut("south", "port", PathState::Refusing);
    sim.submit("south", append_only(NOTES, "a"));
    sim.run_for(HOUR);
    sim.path("south", "port").state = PathState::Open;
    assert_takes_the_write_and_then_expires(&mut sim);
}

#[test]
fn a_reader_is_waited_for_as_long_as_it_may_be_away_or_else_for_seven_days() {
    for (expect_offline, wait) in [(HOUR, HOUR), (Duration::ZERO, 7 * 24 * HOUR)] {
        let mut sim = pair(1);
        sim.configure_peer("north", "south", |peer| peer.expect_offline = expect_offline);
        sim.heal_and_settle();
        create(&mut sim, "north", NOTES, TEN_SECONDS);
        sim.input("south", Input::Renew(NOTES.parse().unwrap()));
        sim.run_for(SECOND);
        sim.kill("south");
        sim.run_for(wait - 5 * SECOND);
        assert!(exists(&sim, NOTES));
        sim.run_for(10 * SECOND);
        assert!(!exists(&sim, NOTES));
    }
}

#[test]
fn a_peer_that_only_copies_a_stream_is_not_waited_for() {
    let mut sim = pair(1);
    create(&mut sim, "north", NOTES, TEN_SECONDS);
    sim.run_for(SECOND);
    sim.kill("south");
    sim.run_for(10 * SECOND);
    assert!(!exists(&sim, NOTES));
}

#[test]
fn a_user_that_is_linked_and_idle_delays_the_expiry_by_a_round_trip() {
    let mut sim = pair(1);
    create(&mut sim, "south", NOTES, TEN_SECONDS);
    sim.run_for(10 * SECOND + SECOND / 10);
    assert!(!exists(&sim, NOTES));
}
