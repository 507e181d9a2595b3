//! Simulator tests of capabilities, which are the protocol extensions that both ends of a link
//! offer, and of twins: two running copies of one server's directory. Only one twin may have the
//! link to their peer, and every server must report the other.

use std::cell::Cell;
use std::rc::Rc;

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Event, Health, LinkState, Refusal, TwinStatus};
use tidepost_sim::{PathState, Sim, append};
use tidepost_wire::{Capabilities, Expiry, Frame, Goodbye, Instance, Twin, Twins};

use crate::expiry::{create, exists};
use crate::{SECOND, count, pair};

/// A pair in which only south dials.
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
    for (offer, lacks) in
        [(None, all.clone()), (Some(Capabilities::empty()), all), (Some(later_release), Vec::new())]
    {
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

#[track_caller]
fn assert_refuses_as_twin(sim: &mut Sim, machine: &str, stream: &str) {
    let reply = sim.submit(machine, append(stream, "refused"));
    assert!(matches!(reply, Reply::Refused(Refusal::Twin { .. })), "{reply:?}");
}

#[track_caller]
fn assert_takes_writes(sim: &mut Sim, machine: &str, stream: &str) {
    let reply = sim.submit(machine, append(stream, "taken"));
    assert!(matches!(reply, Reply::Receipt(_)), "{reply:?}");
    assert_eq!(sim.status(machine).health, Health::Ready);
}

#[test]
fn the_refused_copy_takes_no_write_and_is_not_ready_until_it_has_the_link() {
    let mut sim = hub_and_site(1);
    sim.start_twin("south", "copy");
    for _ in 0..10 {
        sim.run_for(20 * SECOND);
        assert_refuses_as_twin(&mut sim, "copy", "own@south");
        assert_refuses_as_twin(&mut sim, "copy", "notes@north");
        assert_eq!(sim.status("copy").health, Health::Twin);
        assert_eq!(sim.status("south").health, Health::Ready);
    }
    sim.power_cut("south");
    sim.run_until("the link", |sim| sim.peer_status("copy", "north").link == LinkState::Up);
    assert_eq!(sim.status("copy").health, Health::Ready);
}

#[test]
fn a_refusal_for_another_cause_is_not_put_down_to_the_twin() {
    let mut sim = hub_and_site(1);
    sim.start_twin("south", "copy");
    sim.run_for(10 * SECOND);
    sim.configure("north", |settings| settings.peers.clear());
    let reply = sim.submit("copy", append("notes@north", "a"));
    assert_eq!(reply, Reply::Refused(Refusal::Unwelcome("north".parse().unwrap())));
}

/// Makes south answer each of north's connections by calling north the refused twin, for the
/// longest time that a frame can state.
fn accuse_north(sim: &mut Sim) {
    let instance = Rc::new(Cell::new(None));
    let overheard = instance.clone();
    sim.meddle("north", move |frame| {
        if let Frame::Introduction(introduction) = &frame {
            overheard.set(Some(introduction.instance));
        }
        vec![frame]
    });
    sim.meddle("south", move |frame| match (frame, instance.get()) {
        (Frame::Hello(_), Some(instance)) => {
            let refused = Twin { instance, address: "north".into() };
            let linked = Twin {
                instance: Instance { id: !instance.id, ..instance },
                address: "nowhere".into(),
            };
            let twins = Twins { linked, refused, valid_for_ms: u64::MAX };
            vec![Frame::Twins(twins.into()), Frame::Goodbye(Goodbye::Refused("a twin".into()))]
        }
        (frame @ Frame::Introduction(_), _) => vec![frame],
        _ => Vec::new(),
    });
    sim.cut("north", "south", PathState::Open);
    sim.run_until("the accusation", |sim| !twins_at_north(sim).is_empty());
    sim.run_until("the refusal", |sim| {
        sim.peer_status("north", "south").link == LinkState::Refused
    });
}

fn twins_at_north(sim: &Sim) -> Vec<TwinStatus> {
    sim.peer_status("north", "south").twins
}

#[test]
fn a_false_word_of_a_twin_ends_with_a_hold_a_restart_or_the_peers_silence() {
    let remedies: [fn(&mut Sim); 3] = [
        |sim| {
            sim.hold("north", "south", true);
            sim.run_until("the hold", |sim| {
                sim.peer_status("north", "south").link == LinkState::Held
            });
        },
        |sim| {
            sim.kill("south");
            sim.kill("north");
            sim.start("north");
        },
        |sim| {
            sim.kill("south");
            sim.run_for(45 * SECOND);
        },
    ];
    for remedy in remedies {
        let mut sim = pair(1);
        accuse_north(&mut sim);
        assert_refuses_as_twin(&mut sim, "north", "own@north");
        remedy(&mut sim);
        assert_takes_writes(&mut sim, "north", "own@north");
    }
}

#[test]
fn one_peer_cannot_stop_a_server_that_has_a_link_to_another() {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    sim.heal_and_settle();
    accuse_north(&mut sim);
    assert_takes_writes(&mut sim, "north", "own@north");
    assert_refuses_as_twin(&mut sim, "north", "notes@south");
}

#[test]
fn the_refused_copy_lets_no_stream_expire() {
    let mut sim = pair(1);
    create(&mut sim, "north", "own@north", Expiry::Idle { seconds: 100 });
    accuse_north(&mut sim);
    sim.run_for(300 * SECOND);
    assert!(exists(&sim, "own@north"));
    sim.kill("south");
    sim.run_until("the expiry", |sim| !exists(sim, "own@north"));
}
