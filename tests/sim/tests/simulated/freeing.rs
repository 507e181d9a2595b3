//! Simulator tests of freeing space on a disk that is full. A delete must be accepted there, and
//! must reach it from any other server, although nothing else may.

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Health, Refusal};
use tidepost_sim::{Sim, append, change, noise};
use tidepost_wire::{Change, Outcome};

use crate::{SECOND, one_by_one, outcome, pair};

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
