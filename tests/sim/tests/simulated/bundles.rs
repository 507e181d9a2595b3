//! Simulator tests of servers that have no link, and exchange bundles: files that carry what a link
//! would. Bundles may be lost, repeated, swapped, cut or altered, and every write must still commit
//! once.

use tidepost_replicator::protocol::Input;
use tidepost_sim::{Sim, noise};
use tidepost_wire::BundleError;

use crate::{SECOND, numbered, one_by_one};

fn apart() -> Sim {
    let mut sim = Sim::apart(1, &["ship", "home", "other"]);
    sim.befriend("ship", "home");
    sim
}

fn round_trips(sim: &mut Sim, count: usize) {
    for _ in 0..count {
        sim.bundle("ship", "home");
        sim.bundle("home", "ship");
    }
}

#[test]
fn bundles_that_are_lost_repeated_or_swapped_commit_everything_once() {
    let (mut sim, mut files) = (apart(), Vec::new());
    for round in 0..4 {
        sim.append("ship", "log@home", numbered(round * 10..round * 10 + 10));
        files.push(sim.export("ship", "home"));
    }
    assert_eq!(sim.peer_status("ship", "home").outbound.deltas, 40);
    let new = [1, 1, 3, 2]
        .map(|n| sim.import("home", &files[n]))
        .map(|(imported, result)| (imported.deltas, imported.is_old, result));
    assert_eq!(
        new,
        [(20, false, Ok(())), (0, true, Ok(())), (20, false, Ok(())), (0, true, Ok(()))]
    );
    let back = sim.bundle("home", "ship");
    assert_eq!(
        (back.outcomes, back.history, sim.committed("ship", "log@home")),
        (40, 40, numbered(0..40))
    );
    sim.bundle("ship", "home");
    sim.heal_and_settle();
    let (_, exported) = sim.try_export("home", "ship", false, u64::MAX).unwrap();
    assert_eq!((exported.outcomes, exported.history), (0, 0));
    assert_eq!(sim.try_export("home", "ship", true, u64::MAX).unwrap().1.history, 40);
}

#[test]
fn any_altered_byte_or_cut_is_named_and_what_came_before_is_kept() {
    let mut sim = apart();
    sim.append("ship", "log@home", ["a"]);
    let file = sim.export("ship", "home");
    for at in 0..file.len() {
        let altered = [&file[..at], &[file[at] ^ 1 << (at % 8)], &file[at + 1..]].concat();
        assert!(sim.import("home", &altered).1.is_err(), "byte {at}");
        assert_eq!(sim.import("home", &file[..at]).1, Err(BundleError::Cut(at as u64)));
    }
    assert_eq!(
        sim.import("home", &[&file[..], b"\n"].concat()).1,
        Err(BundleError::Trailing(file.len() as u64))
    );
    assert!(matches!(sim.import("other", &file).1, Err(BundleError::Misaddressed { .. })));
    one_by_one(&mut sim, "ship", "log@home", (0..30).map(|n| noise(n, 100_000)));
    let file = sim.export("ship", "home");
    let (imported, result) = sim.import("home", &file[..file.len() * 2 / 3]);
    sim.run_for(SECOND);
    assert!(result.is_err() && (10..30).contains(&imported.deltas));
    assert_eq!(sim.version("home", "log@home"), 1 + imported.deltas);
}

#[test]
fn a_limit_holds_and_takes_streams_in_turn_and_always_one_item() {
    let mut sim = apart();
    one_by_one(&mut sim, "home", "bulk@home", (0..40).map(|n| noise(n, 30_000)));
    sim.append("home", "urgent@home", ["a"]);
    sim.run_for(SECOND);
    let (_, least) = sim.try_export("home", "ship", false, 0).unwrap();
    assert_eq!((least.history, least.is_partial), (1, true));
    let mut trips = 0;
    while sim.version("ship", "bulk@home") < 40 {
        let (file, _) = sim.try_export("home", "ship", false, 200_000).unwrap();
        assert!(file.len() <= 200_000);
        sim.import("ship", &file).1.unwrap();
        sim.bundle("ship", "home");
        assert_eq!(sim.version("ship", "urgent@home"), 1);
        trips += 1;
    }
    assert!((4..=7).contains(&trips), "{trips} trips");
}

#[test]
fn a_relay_can_be_reached_by_bundle() {
    let mut sim = Sim::apart(2, &["ship", "port", "home"]);
    sim.link("port", "home");
    sim.route(&["ship", "port", "home"]);
    sim.append("ship", "log@home", numbered(0..10));
    assert_eq!(sim.bundle("ship", "port").carried, 10);
    sim.run_for(5 * SECOND);
    sim.bundle("port", "ship");
    assert_eq!(sim.committed("ship", "log@home"), numbered(0..10));
    sim.bundle("ship", "port");
    sim.heal_and_settle();
}

#[test]
fn one_stick_carries_deltas_over_a_relay_that_has_never_heard_from_their_host() {
    let mut sim = Sim::apart(3, &["ship", "port", "home"]);
    sim.route(&["ship", "port", "home"]);
    sim.append("ship", "log@home", ["a"]);
    [("ship", "port"), ("port", "home"), ("home", "port"), ("port", "ship")]
        .into_iter()
        .for_each(|(from, to)| drop(sim.bundle(from, to)));
    assert_eq!(sim.committed("ship", "log@home"), ["a"]);
}

#[test]
fn a_full_disk_takes_no_items_from_a_bundle() {
    let mut sim = apart();
    sim.append("ship", "log@home", ["a"]);
    let file = sim.export("ship", "home");
    sim.fill_disk("home", Some(1 << 20));
    let (imported, result) = sim.import("home", &file);
    assert!(result.is_err() && imported.deltas + imported.waiting == 0);
    sim.fill_disk("home", None);
    assert_eq!(sim.import("home", &file).0.deltas, 1);
}

#[test]
fn a_paused_host_keeps_what_a_bundle_brings() {
    let mut sim = apart();
    sim.input("home", Input::Pause(true));
    sim.append("ship", "log@home", ["a"]);
    round_trips(&mut sim, 1);
    assert_eq!(sim.peer_status("ship", "home").unsettled.deltas, 1);
    sim.input("home", Input::Pause(false));
    round_trips(&mut sim, 1);
    assert_eq!(sim.committed("ship", "log@home"), ["a"]);
}

#[test]
fn a_restored_host_recovers_by_bundles_across_restarts_and_takes_no_bundle_from_before() {
    let mut sim = apart();
    sim.configure("home", |settings| drop(settings.peers.remove(&"other".parse().unwrap())));
    sim.run_for(SECOND);
    let backup = sim.snapshot("home");
    sim.append("ship", "log@home", numbered(0..5));
    let old = sim.export("ship", "home");
    round_trips(&mut sim, 2);
    sim.restore("home", &backup);
    sim.start("home");
    assert_eq!(sim.import("home", &old).0.stale, 5);
    sim.append("ship", "log@home", numbered(5..10));
    sim.bundle("home", "ship");
    assert!(sim.bundle("ship", "home").has_answer);
    for _ in 0..8 {
        round_trips(&mut sim, 1);
        sim.stop("home");
        sim.start("home");
    }
    assert_eq!(sim.committed("ship", "log@home"), numbered(0..10));
    sim.heal_and_settle();
}
