//! Simulator tests of servers' signing keys: rotation, loss and removal. History that was signed
//! before a rotation must still verify, and an old key must never come back into use.
//!
//! A prefix such as `f20_` names a row of the table in `reported_faults.rs`.

use tidepost_replicator::{Event, LinkState};
use tidepost_sim::{PathState, Sim};
use tidepost_wire::{BundleError, SecretKey};

use crate::relays::{line, visit};
use crate::{SECOND, count, numbered, one_by_one, pair, parted};

fn reasons(sim: &Sim, server: &str) -> Vec<&'static str> {
    sim.status(server).refused.iter().map(|refusals| refusals.reason).collect()
}

/// Makes `a` know `b` by the key that it has now.
fn pin(sim: &mut Sim, a: &str, b: &str) {
    let key = sim.key(b).public();
    sim.configure_peer(a, b, |peer| peer.key = key);
}

#[test]
fn f20_old_and_new_history_both_verify_at_a_server_that_is_added_after_rotations() {
    for (by_relay, pins_the_new_keys) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let mut sim = Sim::apart(1, &["home", "ship", "port", "late"]);
        sim.link("ship", "home");
        sim.befriend("ship", "home");
        one_by_one(&mut sim, "ship", "log@home", numbered(0..5));
        sim.heal_and_settle();
        sim.cut("ship", "home", PathState::Refusing);
        one_by_one(&mut sim, "ship", "log@home", numbered(5..10));
        ["ship", "home", "ship"].into_iter().for_each(|server| sim.rotate(server));
        one_by_one(&mut sim, "ship", "log@home", numbered(10..15));
        sim.heal_and_settle();
        // The origin never meets the newcomer.
        sim.stop("ship");
        if pins_the_new_keys {
            ["ship", "home"].into_iter().for_each(|server| pin(&mut sim, "late", server));
        }
        if by_relay {
            ["late", "home"].into_iter().for_each(|end| sim.link(end, "port"));
            sim.route(&["late", "port", "home"]);
        } else {
            sim.link("late", "home");
            sim.befriend("late", "home");
        }
        sim.run_until("the history", |sim| sim.version("late", "log@home") == 15);
        sim.run_for(SECOND);
        assert_eq!(
            (sim.committed("late", "log@home"), sim.faults("late", "log@home")),
            (numbered(0..15), vec![])
        );
        assert_eq!(sim.core("late").keys().of(&"ship".parse().unwrap()).len(), 3);
        assert_eq!(count(&sim, "late", |event| matches!(event, Event::Broken { .. })), 0);
    }
}

#[test]
fn both_sides_may_rotate_while_apart_whichever_dials() {
    for dialler in ["north", "south"] {
        let (mut sim, other) = (parted(2), if dialler == "north" { "south" } else { "north" });
        sim.configure_peer(other, dialler, |peer| peer.addresses.clear());
        sim.append("south", "log@north", ["a"]);
        ["north", "south"].into_iter().for_each(|server| sim.rotate(server));
        sim.heal_and_settle();
        assert_eq!(sim.committed("south", "log@north"), ["a"]);
        assert!(reasons(&sim, "north").is_empty() && reasons(&sim, "south").is_empty());
    }
}

#[test]
fn neither_a_reload_nor_a_restart_nor_its_thief_brings_back_an_old_key() {
    let mut sim = pair(3);
    let old = sim.key("south");
    sim.rotate("south");
    sim.heal_and_settle();
    let new = sim.key("south").public();
    sim.configure("north", |_| {});
    sim.power_cut("north");
    sim.start("north");
    for stolen in [old.clone(), old.rotated(&"south".parse().unwrap(), [9; 32])] {
        sim.kill("south");
        sim.set_key("south", stolen);
        sim.start("south");
        sim.run_for(60 * SECOND);
        assert_eq!(
            (sim.peer_status("north", "south").key, sim.peer_status("south", "north").link),
            (new, LinkState::Refused)
        );
    }
}

#[test]
fn after_a_lost_key_the_backlog_goes_once_the_operator_has_set_the_new_one() {
    let mut sim = parted(4);
    sim.append("south", "log@north", ["a"]);
    sim.kill("south");
    sim.set_key("south", SecretKey::from_seed([9; 32]));
    sim.start("south");
    sim.path("north", "south").state = PathState::Open;
    sim.run_until("a refusal", |sim| sim.peer_status("south", "north").link == LinkState::Refused);
    pin(&mut sim, "north", "south");
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "log@north"), ["a"]);
}

#[test]
fn both_ends_rotate_with_a_backlog_at_the_relay_and_are_never_up_together() {
    let mut sim = line();
    sim.configure_peer("port", "home", |home| home.follow = tidepost_sim::patterns(&["*"]));
    sim.stop("ship");
    sim.append("home", "log@home", ["a"]);
    sim.run_for(SECOND);
    sim.stop("home");
    sim.start("ship");
    sim.append("ship", "log@home", ["b"]);
    sim.run_for(40 * SECOND);
    sim.rotate("ship");
    sim.run_for(40 * SECOND);
    sim.stop("ship");
    sim.start("home");
    sim.run_for(40 * SECOND);
    sim.rotate("home");
    visit(&mut sim, "home");
    sim.start("ship");
    sim.run_until("the outcome and the history", |sim| {
        sim.version("ship", "log@home") == 2 && sim.status("ship").is_drained()
    });
    sim.heal_and_settle();
}

#[test]
fn a_removed_key_is_not_believed_again_from_the_relays_own_disk() {
    for while_stopped in [false, true] {
        let mut sim = line();
        sim.stop("home");
        sim.append("ship", "log@home", ["a"]);
        sim.run_for(SECOND);
        sim.stop("ship");
        if while_stopped {
            sim.stop("port");
        }
        sim.configure_peer("port", "ship", |ship| {
            ship.key = SecretKey::from_seed([9; 32]).public()
        });
        ["port", "home"].into_iter().for_each(|server| sim.start(server));
        sim.run_for(60 * SECOND);
        assert_eq!((sim.version("home", "log@home"), sim.status("port").relay.bytes), (0, 0));
        assert!(reasons(&sim, "port").contains(&"removed_key"));
    }
}

#[test]
fn a_bundle_brings_a_rotation_and_one_under_a_former_key_brings_nothing() {
    let mut sim = Sim::apart(5, &["ship", "home"]);
    sim.befriend("ship", "home");
    sim.append("ship", "log@home", ["a"]);
    let old = sim.export("ship", "home");
    ["ship", "home"].into_iter().for_each(|server| sim.rotate(server));
    let new = sim.export("ship", "home");
    assert_eq!(sim.import("home", &new).0.deltas, 1);
    let (imported, result) = sim.import("home", &old);
    assert_eq!((imported.is_old, imported.known, result), (true, 0, Ok(())));
    sim.bundle("home", "ship");
    assert_eq!(sim.committed("ship", "log@home"), ["a"]);
    sim.configure_peer("home", "ship", |ship| ship.key = SecretKey::from_seed([9; 32]).public());
    assert!(matches!(sim.import("home", &new).1, Err(BundleError::WrongKey(_))));
}

/// Two servers, with or without a relay between them, and some history that both have signed.
fn with_history(by_relay: bool) -> Sim {
    let mut sim = line();
    if !by_relay {
        sim.link("ship", "home");
        ["ship", "home"].into_iter().for_each(|end| {
            sim.configure(end, |settings| {
                settings.peers.values_mut().for_each(|peer| peer.via.clear())
            })
        });
    }
    sim.append("ship", "log@home", ["a"]);
    sim.heal_and_settle();
    sim
}

fn pin_everywhere(sim: &mut Sim, server: &str) {
    ["ship", "port", "home"]
        .into_iter()
        .filter(|other| *other != server)
        .for_each(|other| pin(sim, other, server));
}

#[test]
fn a_server_that_is_restored_from_before_a_rotation_learns_the_key_that_it_had_since() {
    for (by_relay, victim) in [(false, "home"), (false, "ship"), (true, "home"), (true, "ship")] {
        let mut sim = with_history(by_relay);
        let (backup, key) = (sim.snapshot(victim), sim.key(victim));
        sim.rotate(victim);
        sim.append("ship", "log@home", ["b"]);
        sim.heal_and_settle();
        sim.restore(victim, &backup);
        sim.set_key(victim, key);
        sim.rotate(victim);
        pin_everywhere(&mut sim, victim);
        sim.heal_and_settle();
        assert!(["ship", "home"].iter().all(|end| sim.committed(end, "log@home") == ["a", "b"]));
    }
}

#[test]
fn a_server_that_has_lost_its_key_and_its_data_takes_the_old_key_only_on_its_operators_word() {
    for (by_relay, victim, other) in [
        (false, "home", "ship"),
        (false, "ship", "home"),
        (true, "home", "ship"),
        (true, "ship", "home"),
    ] {
        let mut sim = with_history(by_relay);
        let old = sim.key(victim).public();
        sim.wipe(victim);
        sim.set_key(victim, SecretKey::from_seed([9; 32]));
        pin_everywhere(&mut sim, victim);
        sim.start(victim);
        sim.run_for(60 * SECOND);
        assert_eq!(
            (sim.version(victim, "log@home"), sim.peer_status(victim, other).forgotten_keys),
            (0, vec![old])
        );
        sim.configure(victim, |settings| settings.former_keys = vec![old]);
        sim.append("ship", "log@home", ["b"]);
        sim.heal_and_settle();
        assert!(["ship", "home"].iter().all(|end| sim.committed(end, "log@home") == ["a", "b"]));
    }
}
