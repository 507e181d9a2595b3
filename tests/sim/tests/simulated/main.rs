//! The tests that run in the simulator, in virtual time, and the setups that they share. Each
//! module scripts the cases of one subject, and `seeds` runs the random scenarios. The simulator's
//! checker watches all of them, so a test also fails if it breaks a promise of "Guarantees" in
//! `docs/concepts.md` on the way.
//!
//! By convention north is the host, the server that orders a stream, and south is its peer. A delta
//! is one write, and its origin is the server that accepted it.

mod applies;
mod bundles;
mod clocks;
mod clusters;
mod conditions;
mod disks;
mod distant_repairs;
mod erasure;
mod expiry;
mod findings;
mod flow;
mod folding;
mod forks;
mod freeing;
mod from_now;
mod gathering;
mod hostile;
mod keys;
mod operator;
mod recovery;
mod recovery_room;
mod relays;
mod repairs;
mod replacement;
mod reported_faults;
mod retention;
mod retirement;
mod revocations;
mod seeds;
mod shares;
mod shortcuts;
mod steps;
mod stranding;
mod streams;
mod tombstones;
mod trust;
mod twins;
mod untrimmed;

use std::time::Duration;

use tidepost_replicator::findings::{Cause, of_server};
use tidepost_replicator::protocol::{Input, Reply, Ticket, read_receipt};
use tidepost_replicator::{DeadCause, Event, Progress, Submission};
use tidepost_sim::{PathState, Sim};
use tidepost_wire::{DeltaId, Outcome, Rejection};

/// Two servers, north and south, whose link is up.
fn pair(seed: u64) -> Sim {
    let mut sim = Sim::seeded(seed, &["north", "south"]);
    sim.heal_and_settle();
    sim
}

fn trio() -> Sim {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    sim.heal_and_settle();
    sim
}

/// A pair whose link is down, and who both know that.
fn parted(seed: u64) -> Sim {
    let mut sim = pair(seed);
    sim.cut("north", "south", PathState::Refusing);
    sim.run_for(SECOND);
    sim
}

fn progress(sim: &mut Sim, server: &str, id: DeltaId) -> Progress {
    sim.input(server, Input::Watch(Ticket(0), id, Duration::ZERO));
    sim.run_for(SECOND);
    match sim.reply(Ticket(0)) {
        Some(Reply::Receipt(receipt)) => receipt.progress.clone(),
        Some(Reply::Archived) => {
            read_receipt(sim.core(server).rows(), id).unwrap().unwrap().progress
        }
        _ => panic!("{server} has no receipt {id}"),
    }
}

fn numbered(numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

/// Submits, and waits for the outcome.
fn outcome(sim: &mut Sim, server: &str, mut submission: Submission) -> Outcome {
    submission.wait = Duration::from_secs(60);
    match sim.submit(server, submission) {
        Reply::Receipt(receipt) => match receipt.progress {
            Progress::Settled(outcome) => outcome,
            progress => panic!("the delta is only {progress:?}"),
        },
        reply => panic!("the delta was not accepted: {reply:?}"),
    }
}

/// The reasons of the server's rejected deltas. It must have no stranded one.
fn dead_letters(sim: &Sim, server: &str) -> Vec<Rejection> {
    assert_eq!(stranded(sim, server), 0);
    let causes = sim.queued(server).into_iter().filter_map(|delta| delta.cause);
    causes
        .filter_map(
            |cause| if let DeadCause::Rejected(reason) = cause { Some(reason) } else { None },
        )
        .collect()
}

/// The number of dead letters at a host that had committed before it lost data.
fn stranded(sim: &Sim, server: &str) -> usize {
    sim.queued(server).iter().filter(|delta| delta.cause == Some(DeadCause::Stranded)).count()
}

fn has_finding(sim: &Sim, server: &str, is_wanted: impl Fn(&Cause) -> bool) -> bool {
    let found = of_server(&sim.status(server), sim.core(server).settings(), true);
    found.iter().any(|finding| is_wanted(&finding.cause))
}

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Sets the speed and the round trip of the path between north and south.
fn line(sim: &mut Sim, bits_per_s: u64, round_trip: Duration) {
    let path = sim.path("north", "south");
    (path.bytes_per_s, path.delay) = (bits_per_s / 8, round_trip / 2);
}

fn times_of(sim: &Sim, server: &str, wanted: impl Fn(&Event) -> bool) -> Vec<Duration> {
    sim.events(server).filter(|(_, event)| wanted(event)).map(|(at, _)| at).collect()
}

fn count(sim: &Sim, server: &str, wanted: impl Fn(&Event) -> bool) -> usize {
    times_of(sim, server, wanted).len()
}

/// Appends each text in a batch of its own.
fn one_by_one(sim: &mut Sim, server: &str, stream: &str, texts: impl IntoIterator<Item = String>) {
    texts.into_iter().for_each(|text| sim.append(server, stream, [text]));
}

/// The bytes on a server's disk, once it has had time to free what it no longer needs.
fn bytes_at_rest(sim: &mut Sim, server: &str) -> u64 {
    sim.run_for(5 * SECOND);
    sim.disk_bytes(server)
}
