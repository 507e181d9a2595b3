//! Simulator tests of replacing a site that has been lost with its key, and of the keys that a
//! server must go on refusing. The new server has to get back what the lost one hosted before it
//! orders anything, and the old key must stay out.

use tidepost_replicator::findings::{Cause, Remedy, of_server};
use tidepost_replicator::protocol::Input;
use tidepost_replicator::{Event, LinkState, Loss, PeerSettings};
use tidepost_sim::{PathState, Sim};
use tidepost_wire::{Grants, ServerName};

use crate::{SECOND, count, has_finding, numbered, one_by_one, pair, trio};

const STREAM: &str = "a@north";

/// Replaces north, which has been lost, by an invite from `inviter`.
fn join(sim: &mut Sim, inviter: &str) {
    let invite = sim.invite_replacement(inviter, "north").unwrap();
    assert!(sim.accept_replacement(&invite) && sim.present(&invite));
}

fn awaited(sim: &Sim) -> Vec<String> {
    let recovery = sim.status("north").recovering.expect("north recovers");
    assert_eq!(recovery.cause, Some(Loss::Replaced));
    recovery.awaited.iter().map(ToString::to_string).collect()
}

fn remedies(sim: &Sim, server: &str) -> Vec<Remedy> {
    let found = of_server(&sim.status(server), sim.core(server).settings(), true);
    found.into_iter().flat_map(|finding| finding.remedies).collect()
}

#[test]
fn a_replaced_site_takes_writes_at_once_and_orders_them_after_all_that_it_hosted() {
    for keeps_key in [false, true] {
        let mut sim = pair(1);
        let old_key = sim.key("north");
        one_by_one(&mut sim, "north", STREAM, numbered(0..5));
        one_by_one(&mut sim, "south", STREAM, numbered(5..10));
        sim.heal_and_settle();
        sim.lose_site("north");
        if keeps_key {
            sim.set_key("north", old_key);
        }
        sim.cut("north", "south", PathState::Refusing);
        let invite = sim.invite_replacement("south", "north").unwrap();
        sim.accept_replacement(&invite);
        sim.append("north", STREAM, ["10"]);
        sim.power_cut("north");
        sim.start("north");
        sim.run_for(60 * SECOND);
        assert_eq!((sim.version("north", STREAM), awaited(&sim)), (0, vec!["south".into()]));

        assert!(sim.present(&invite));
        sim.heal_and_settle();
        for server in ["north", "south"] {
            assert_eq!(sim.committed(server, STREAM), numbered(0..11));
            assert_eq!(remedies(&sim, server), []);
        }
    }
}

#[test]
fn the_old_key_is_refused_whatever_the_settings_say_and_cannot_join_or_rotate_back_in() {
    let mut sim = pair(1);
    let old_key = sim.key("north");
    sim.lose_site("north");
    join(&mut sim, "south");
    sim.heal_and_settle();
    let new_key = sim.key("north").public();

    // south's settings still have the old key.
    sim.power_cut("south");
    sim.start("south");
    let successor = old_key.rotated(&"north".parse().unwrap(), [7; 32]);
    for key in [successor, old_key] {
        sim.lose_site("north");
        sim.set_key("north", key);
        sim.start("north");
        sim.run_for(60 * SECOND);
        assert_eq!(sim.peer_status("north", "south").link, LinkState::Refused);
        assert_eq!(sim.peer_status("south", "north").key, new_key);
    }
    let invite = sim.invite_replacement("south", "north").unwrap();
    assert!(!sim.present(&invite));
}

#[test]
fn a_rotation_by_the_old_key_does_not_void_the_invite_and_another_new_key_does() {
    let mut sim = pair(1);
    let invite = sim.invite_replacement("south", "north").unwrap();
    sim.rotate("north");
    sim.heal_and_settle();
    sim.lose_site("north");
    assert!(sim.present(&invite));

    let spare = sim.invite_replacement("south", "north").unwrap();
    sim.lose_site("north");
    let entered = sim.key("north").public();
    sim.configure_peer("south", "north", |peer| peer.key = entered);
    sim.lose_site("north");
    assert!(!sim.present(&spare));
}

#[test]
fn a_key_that_is_entered_after_a_rotation_by_the_old_key_voids_the_invite() {
    let mut sim = pair(1);
    let invite = sim.invite_replacement("south", "north").unwrap();
    sim.rotate("north");
    sim.heal_and_settle();
    sim.lose_site("north");
    let entered = sim.key("north").public();
    sim.configure_peer("south", "north", |peer| peer.key = entered);
    sim.lose_site("north");
    assert!(!sim.present(&invite));
}

/// The grants that south's invite says north had given it.
fn described_grants(sim: &mut Sim) -> Grants {
    sim.invite_replacement("south", "north").unwrap().replacement.unwrap().terms.grants
}

#[test]
fn an_invite_brings_back_no_read_grant_that_the_inviter_has_heard_revoked_through_a_relay() {
    let mut sim = Sim::line(1, &["north", "relay", "south"]);
    sim.configure_peer("north", "south", |peer| peer.addresses = vec!["south".into()]);
    sim.run_for(60 * SECOND);
    assert_ne!(described_grants(&mut sim).write, [], "the two have had a direct link");
    sim.cut("north", "south", PathState::Refusing);
    sim.configure_peer("north", "south", |peer| peer.grants.read.clear());
    sim.run_for(600 * SECOND);
    sim.lose_site("north");
    assert_eq!(described_grants(&mut sim).read, []);
}

/// south has 0 to 9 of north's stream, of which east wrote some. Only east has 10 to 14.
fn lost_with_east_ahead() -> Sim {
    let mut sim = trio();
    one_by_one(&mut sim, "east", STREAM, numbered(0..10));
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    // A connection that is cut carries bytes for a moment more.
    sim.run_for(SECOND);
    one_by_one(&mut sim, "north", STREAM, numbered(10..15));
    sim.run_until("east's copy", |sim| sim.version("east", STREAM) == 15);
    sim.lose_site("north");
    sim.path("north", "south").state = PathState::Open;
    sim
}

/// Takes east out of north's settings, and gives what they said of it.
fn forget_east(sim: &mut Sim) -> (ServerName, PeerSettings) {
    let mut east = None;
    sim.configure("north", |settings| east = settings.peers.remove_entry(&"east".parse().unwrap()));
    east.unwrap()
}

#[test]
fn the_site_waits_for_a_server_that_the_invite_names_though_that_is_no_peer_yet() {
    let mut sim = lost_with_east_ahead();
    let (name, east) = forget_east(&mut sim);
    join(&mut sim, "south");
    sim.append("north", STREAM, ["15"]);
    sim.run_for(60 * SECOND);
    assert_eq!((sim.version("north", STREAM), awaited(&sim)), (10, vec!["east".into()]));
    let own_name = "north".parse().unwrap();
    let advised = Remedy::JoinAsReplacement { inviters: vec![name.clone()], own_name };
    assert!(remedies(&sim, "north").contains(&advised));

    join(&mut sim, "east");
    sim.configure("north", |settings| drop(settings.peers.insert(name, east)));
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", STREAM), numbered(0..16));
}

#[test]
fn an_operator_ends_the_wait_for_a_named_server_that_will_not_come() {
    let mut sim = trio();
    one_by_one(&mut sim, "east", STREAM, numbered(0..10));
    sim.heal_and_settle();
    sim.lose_site("north");
    forget_east(&mut sim);
    join(&mut sim, "south");
    sim.append("north", STREAM, ["10"]);
    sim.run_for(60 * SECOND);
    assert_eq!(awaited(&sim), ["east"]);
    sim.input("north", Input::FinishRecovery);
    sim.run_for(10 * SECOND);
    assert_eq!(sim.committed("south", STREAM), numbered(0..11));
}

#[test]
fn each_end_of_a_link_that_lacks_the_new_key_names_the_same_command() {
    let mut sim = lost_with_east_ahead();
    join(&mut sim, "south");
    sim.run_for(60 * SECOND);
    let key = sim.key("north").public();
    let [north, east] = ["north", "east"].map(|name| name.parse().unwrap());
    let there = Remedy::SetKeyAt { peers: vec![east], own_name: north, key: key.into() };
    let here = Remedy::SetKeyIfConfirmed { peer: "north".parse().unwrap(), key: key.into() };
    assert!(remedies(&sim, "north").contains(&there) && remedies(&sim, "east").contains(&here));

    sim.configure_peer("east", "north", |peer| peer.key = key);
    sim.heal_and_settle();
    for server in ["north", "south", "east"] {
        assert_eq!(sim.committed(server, STREAM), numbered(0..15));
        assert_eq!(remedies(&sim, server), []);
    }
}

#[test]
fn a_site_behind_a_relay_is_replaced_without_dialling_its_inviter() {
    let mut sim = Sim::line(1, &["north", "relay", "south"]);
    one_by_one(&mut sim, "south", STREAM, numbered(0..10));
    sim.heal_and_settle();
    sim.lose_site("north");
    let invite = sim.invite_replacement("south", "north").unwrap();
    sim.accept_replacement(&invite);
    sim.append("north", STREAM, ["10"]);
    let key = sim.key("north").public();
    for server in ["relay", "south"] {
        sim.run_for(600 * SECOND);
        let is_claim = |cause: &Cause| matches!(cause, Cause::KeyClaimed { .. });
        assert!(has_finding(&sim, server, is_claim), "at {server}");
        sim.configure_peer(server, "north", |peer| peer.key = key);
    }
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", STREAM), numbered(0..11));
}

#[test]
fn a_former_key_vouches_for_nothing_once_the_recovery_has_compared_with_a_peer() {
    let mut sim = pair(1);
    one_by_one(&mut sim, "north", STREAM, numbered(0..5));
    sim.heal_and_settle();
    let short = sim.snapshot("south");
    one_by_one(&mut sim, "north", STREAM, numbered(5..10));
    sim.heal_and_settle();
    // To the new north, 5 to 9 will look like records that the old key has signed since.
    let long = sim.snapshot("south");
    sim.lose_site("north");
    let key = sim.key("north").public();
    sim.roll_back("south", &short);
    sim.start("south");
    join(&mut sim, "south");
    sim.run_until("the recovery", |sim| sim.status("north").recovering.is_none());

    sim.roll_back("south", &long);
    sim.configure_peer("south", "north", |peer| peer.key = key);
    sim.start("south");
    sim.run_for(60 * SECOND);
    let status = sim.status("north");
    assert!(status.recovering.is_none() && status.broken.is_empty());
    assert_eq!(sim.committed("north", STREAM), numbered(0..5));
}

#[test]
fn retired_keys_in_the_settings_stay_known_and_stay_out_after_a_loss_of_data() {
    let mut sim = pair(1);
    let old_key = sim.key("south").public();
    sim.rotate("south");
    sim.run_for(60 * SECOND);
    let keys = sim.core("north").peer_keys().unwrap().remove(&"south".parse().unwrap()).unwrap();
    assert_eq!((keys.present, &keys.rotated[..]), (sim.key("south").public(), &[old_key][..]));

    sim.kill("south");
    sim.wipe("north");
    sim.configure_peer("north", "south", |peer| {
        peer.key = keys.present;
        peer.retired_keys = keys.rotated.clone();
    });
    sim.start("north");
    assert_eq!(sim.core("north").keys().of(&"south".parse().unwrap()), [keys.present, old_key]);
    sim.configure_peer("north", "south", |peer| {
        peer.key = old_key;
        peer.retired_keys.clear();
    });
    assert_eq!(sim.peer_status("north", "south").key, keys.present);
}

/// Gives north a new key and no data, tells its peers that key, and tells north nothing.
fn make_anew_by_hand(sim: &mut Sim, peers: &[&str]) {
    one_by_one(sim, "north", STREAM, numbered(0..10));
    sim.heal_and_settle();
    sim.lose_site("north");
    let key = sim.key("north").public();
    for peer in peers {
        sim.configure_peer(peer, "north", |settings| settings.key = key);
    }
    sim.start("north");
}

/// Requires that each of `servers` shows the fault for an hour, and that north asks few times for
/// the history which it refuses. The invite that its finding advises must then mend it all.
fn assert_backs_off_until_joined(mut sim: Sim, servers: &[&str]) {
    let is_repeated = |cause: &Cause| matches!(cause, Cause::RepeatedFault { .. });
    sim.run_for(120 * SECOND);
    for _ in 0..2000 {
        for server in servers {
            assert!(has_finding(&sim, server, is_repeated), "at {server}, {:?}", sim.now());
        }
        sim.run_for(3600 * SECOND / 2000);
    }
    let is_refusal = |event: &Event| matches!(event, Event::Refused { reason: "bad_seal", .. });
    let refused = count(&sim, "north", is_refusal);
    assert!((3..90).contains(&refused), "{refused}");

    let [own_name, inviter] = ["north", "south"].map(|name| name.parse().unwrap());
    let advised = Remedy::JoinAsReplacement { inviters: vec![inviter], own_name };
    assert!(remedies(&sim, "north").contains(&advised));
    join(&mut sim, "south");
    sim.run_for(60 * SECOND);
    assert_eq!(sim.committed("north", STREAM), numbered(0..10));
    assert!(!servers.iter().any(|server| has_finding(&sim, server, is_repeated)));
}

#[test]
fn a_link_that_keeps_failing_backs_off_and_both_ends_keep_a_finding() {
    for round_trip in [SECOND / 100, 2 * SECOND] {
        let mut sim = pair(1);
        sim.path("north", "south").delay = round_trip / 2;
        make_anew_by_hand(&mut sim, &["south"]);
        assert_backs_off_until_joined(sim, &["north", "south"]);
    }
}

#[test]
fn a_comparison_through_a_relay_that_keeps_failing_backs_off_too() {
    let mut sim = Sim::line(1, &["north", "relay", "south"]);
    make_anew_by_hand(&mut sim, &["relay", "south"]);
    assert_backs_off_until_joined(sim, &["north"]);
}
