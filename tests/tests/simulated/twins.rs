//! Capabilities, and two running copies of one directory.

use tidepost_replicator::{Event, LinkState};
use tidepost_tests::sim::{PathState, Sim};
use tidepost_wire::Capabilities;

use crate::{SECOND, count, pair};

/// north, and south, which alone dials.
fn hub_and_site(seed: u64) -> Sim {
    let mut sim = Sim::seeded(seed, &["north", "south"]);
    sim.configure_peer("north", "south", |peer| peer.addresses.clear());
    sim.heal_and_settle();
    sim
}

fn link_ups(sim: &Sim, server: &str) -> usize {
    count(sim, server, |event| matches!(event, Event::LinkUp { .. }))
}

/// The addresses of the linked and the refused copy of south, as this machine reports them.
fn twins_at(sim: &Sim, machine: &str) -> Vec<[String; 2]> {
    let twins = sim.status(machine).peers.remove(0).twins.into_iter();
    twins.map(|twins| [twins.linked.address, twins.refused.address]).collect()
}

#[test]
fn a_link_has_the_capabilities_that_both_ends_offer() {
    let later_release = Capabilities::from_bits_retain(u64::MAX);
    let all = Capabilities::all().names();
    for (offer, lacks) in [(None, all.clone()), (Some(Capabilities::empty()), all), (Some(later_release), Vec::new())] {
        let mut sim = pair(1);
        sim.offer("south", offer);
        sim.cut("north", "south", PathState::Open);
        sim.append("south", "notes@north", ["a"]);
        sim.heal_and_settle();
        assert_eq!(sim.peer_status("north", "south").lacks, Some(lacks));
        assert_eq!(sim.committed("south", "notes@north"), ["a"]);
    }
}

#[test]
fn the_first_copy_keeps_the_link_and_all_three_name_the_twin_while_it_runs() {
    for seed in 0..10 {
        let mut sim = hub_and_site(seed);
        sim.path("north", "copy").repeats = 0.3;
        let before = link_ups(&sim, "north");
        sim.start_twin("south", "copy");
        for _ in 0..100 {
            sim.run_for(3 * SECOND);
            for machine in ["north", "south", "copy"] {
                assert_eq!(twins_at(&sim, machine), [["south", "copy"]], "at {machine}");
            }
        }
        assert_eq!((link_ups(&sim, "north"), link_ups(&sim, "copy")), (before, 0));
        assert_eq!(sim.peer_status("copy", "north").link, LinkState::Refused);
        assert!(sim.peer_status("copy", "north").twins[0].refused.is_this_one);

        sim.kill("copy");
        sim.run_for(45 * SECOND);
        assert!(twins_at(&sim, "north").is_empty() && twins_at(&sim, "south").is_empty());
    }
}

#[test]
fn the_twin_gets_the_link_once_the_first_copy_has_gone() {
    let mut sim = hub_and_site(1);
    sim.start_twin("south", "copy");
    sim.run_for(10 * SECOND);
    sim.power_cut("south");
    sim.run_until("the link", |sim| sim.peer_status("copy", "north").link == LinkState::Up);
    sim.run_for(SECOND);
    assert!(twins_at(&sim, "north").is_empty() && twins_at(&sim, "copy").is_empty());
}

#[test]
fn a_server_that_is_moved_after_a_power_cut_is_no_twin_and_is_linked_within_seconds() {
    let mut sim = hub_and_site(1);
    sim.power_cut("south");
    sim.start_twin("south", "moved");
    sim.run_for(3 * SECOND);
    assert_eq!(sim.peer_status("moved", "north").link, LinkState::Up);
    assert_eq!(count(&sim, "north", |event| matches!(event, Event::Refused { .. })), 0);
}
