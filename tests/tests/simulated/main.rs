//! Tests that run in the simulator, in virtual time.

mod reported_faults;
mod seeds;
mod steps;
mod streams;

use std::time::Duration;

use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{Progress, Queue, Submission};
use tidepost_tests::sim::Sim;
use tidepost_wire::{Outcome, Rejection};

/// A host and a remote whose link is up.
fn pair(seed: u64) -> Sim {
    let mut sim = Sim::seeded(seed, &["north", "south"]);
    sim.heal_and_settle();
    sim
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

fn dead_letters(sim: &Sim, server: &str) -> Vec<Rejection> {
    let queues = sim.queued(server).into_iter().map(|delta| delta.queue);
    queues.filter_map(|queue| if let Queue::Dead(reason) = queue { Some(reason) } else { None }).collect()
}
