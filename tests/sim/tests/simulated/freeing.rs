//! Simulator tests of freeing space on a disk that is full. A delete must be accepted there, and
//! must reach it from any other server, although nothing else may.

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Amended, Amendment, Event, Health, LinkState, Queue, Refusal};
use tidepost_sim::{PathState, Sim, append, change, noise};
use tidepost_wire::{Change, Frame, Outcome};

use crate::{SECOND, count, numbered, one_by_one, outcome, pair, parted};

const MIB: u64 = 1 << 20;

/// Gives a stream 3 MB at every server that follows it.
fn write_much(sim: &mut Sim, server: &str, stream: &str) {
    one_by_one(sim, server, stream, (0..15).map(|number| noise(number, 200_000)));
    sim.heal_and_settle();
}

/// Leaves the server less than half of its reserve of 2 MiB.
fn fill(sim: &mut Sim, server: &str) {
    sim.fill_disk(server, Some(MIB / 2));
    sim.run_for(SECOND);
    assert_eq!(sim.status(server).health, Health::DiskFull);
}

fn is_deleted(sim: &Sim, server: &str, stream: &str) -> bool {
    sim.head(server, stream).committed.life.is_none()
}

#[test]
fn a_full_host_takes_a_delete_and_then_takes_writes_again() {
    let mut sim = pair(1);
    write_much(&mut sim, "north", "a@north");
    fill(&mut sim, "north");
    let refused = sim.submit("north", append("b@north", "x"));
    assert!(matches!(refused, Reply::Refused(Refusal::DiskFull { .. })));
    let deleted = outcome(&mut sim, "north", change("a@north", Change::Delete));
    assert!(matches!(deleted, Outcome::Committed(_)));
    sim.run_for(5 * SECOND);
    sim.append("north", "b@north", ["x"]);
}

#[test]
fn a_full_queue_takes_a_delete() {
    let mut sim = pair(1);
    sim.kill("north");
    sim.configure("south", |settings| settings.outbound_bytes = 1);
    sim.append("south", "a@north", ["x"]);
    assert!(matches!(sim.submit("south", append("a@north", "y")), Reply::Refused(_)));
    assert!(matches!(sim.submit("south", change("a@north", Change::Delete)), Reply::Receipt(_)));
    sim.heal_and_settle();
}

#[test]
fn a_delete_at_a_remote_reaches_a_full_host_and_the_link_stays_up() {
    let mut sim = pair(1);
    write_much(&mut sim, "north", "a@north");
    fill(&mut sim, "north");
    let deleted = outcome(&mut sim, "south", change("a@north", Change::Delete));
    assert!(matches!(deleted, Outcome::Committed(_)));
    assert!(matches!(outcome(&mut sim, "south", append("b@north", "x")), Outcome::Committed(_)));
    assert_eq!(count(&sim, "north", |event| matches!(event, Event::LinkDown { .. })), 0);
}

#[test]
fn a_delete_takes_along_what_is_queued_before_it_if_the_full_host_has_room_for_that() {
    let mut sim = pair(1);
    write_much(&mut sim, "north", "a@north");
    fill(&mut sim, "north");
    one_by_one(&mut sim, "south", "b@north", numbered(0..3));
    sim.run_for(10 * SECOND);
    assert_eq!(sim.version("north", "b@north"), 0);
    assert!(sim.peer_status("south", "north").last_error.unwrap().contains("its disk is full"));

    sim.append("south", "big@north", [noise(1, 600_000)]);
    sim.submit("south", change("a@north", Change::Delete));
    sim.run_for(10 * SECOND);
    assert_eq!(sim.peer_status("south", "north").outbound.deltas, 5, "they exceed the room");
    sim.fill_disk("north", Some(3 * MIB / 2));
    sim.run_for(10 * SECOND);
    assert!(is_deleted(&sim, "north", "a@north"));
    assert_eq!(sim.committed("north", "b@north"), numbered(0..3));
    sim.heal_and_settle();
}

#[test]
fn a_hosts_delete_overtakes_the_backlog_for_a_full_follower() {
    for (reconnects, makes_anew) in [(false, false), (true, false), (true, true)] {
        let mut sim = pair(1);
        write_much(&mut sim, "north", "z@north");
        fill(&mut sim, "south");
        if reconnects {
            sim.kill("south");
        }
        for stream in ["b@north", "z@north"] {
            one_by_one(&mut sim, "north", stream, (0..3).map(|number| noise(number, 200_000)));
        }
        sim.run_for(SECOND);
        assert!(reconnects || sim.version("south", "b@north") == 0);
        outcome(&mut sim, "north", change("z@north", Change::Delete));
        if makes_anew {
            sim.append("north", "z@north", ["anew"]);
        }
        sim.start("south");
        sim.run_for(60 * SECOND);
        assert_eq!(sim.version("south", "z@north"), u64::from(makes_anew));
        assert_eq!(sim.version("south", "b@north"), 3, "the space that was freed lets it go on");
        sim.heal_and_settle();
    }
}

#[test]
fn a_full_peer_without_the_capability_is_sent_nothing_and_catches_up_later() {
    let mut sim = pair(1);
    sim.append("north", "a@north", ["x"]);
    sim.heal_and_settle();
    fill(&mut sim, "south");
    sim.offer("south", None);
    sim.cut("north", "south", PathState::Open);
    sim.run_for(5 * SECOND);
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    sim.run_for(10 * SECOND);
    assert_eq!(sim.peer_status("north", "south").link, LinkState::Up);
    assert!(!is_deleted(&sim, "south", "a@north"));
    sim.heal_and_settle();
}

#[test]
fn the_credit_for_deletes_admits_no_message_that_is_not_marked_as_freeing() {
    let mut sim = pair(1);
    sim.meddle("north", |frame| if let Frame::Full { .. } = frame { vec![] } else { vec![frame] });
    fill(&mut sim, "north");
    sim.append("south", "a@north", ["x"]);
    sim.run_for(30 * SECOND);
    assert_eq!(sim.version("north", "a@north"), 0);
    sim.heal_and_settle();
}

#[test]
fn a_delete_reaches_a_full_host_or_follower_through_a_relay() {
    for (full, deleter) in [("home", "ship"), ("ship", "home")] {
        let mut sim = Sim::line(1, &["ship", "port", "home"]);
        write_much(&mut sim, "home", "a@home");
        fill(&mut sim, full);
        sim.append(deleter, &format!("b@{deleter}"), ["waits for room"]);
        sim.run_for(5 * SECOND);
        assert_eq!(sim.version(full, &format!("b@{deleter}")), 0);
        sim.submit(deleter, change("a@home", Change::Delete));
        sim.run_for(8 * SECOND);
        assert!(is_deleted(&sim, full, "a@home"), "at {full}");
        assert_eq!(sim.version(full, &format!("b@{deleter}")), 1);
        sim.heal_and_settle();
    }
}

#[test]
fn queued_deltas_can_be_dropped_with_almost_nothing_free() {
    let mut sim = parted(1);
    one_by_one(&mut sim, "south", "a@north", (0..5).map(|number| noise(number, 200_000)));
    sim.fill_disk("south", Some(50_000));
    let ids = sim.ids_in("south", Queue::Outbound);
    let results = sim.amend("south", Amendment::Drop, &ids);
    assert_eq!(results, vec![Amended::Dropped(Queue::Outbound); 5]);
}
