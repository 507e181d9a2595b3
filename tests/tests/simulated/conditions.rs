//! Producers, conditional appends and expiry.

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Step, Submission};
use tidepost_tests::sim::{PathState, Sim, append, change};
use tidepost_wire::{Change, Condition, ContentType, Expiry, Outcome, Producer, Rejection};

use crate::{SECOND, dead_letters, outcome, pair};

const NOTES: &str = "notes@north";

fn on(condition: Condition, text: &str) -> Submission {
    let mut submission = append(NOTES, text);
    submission.conditions.push(condition);
    submission
}

fn produced(epoch: u64, seq: u64) -> Submission {
    on(Condition::Producer(Producer::new(b"till", epoch, seq)), &format!("{epoch}.{seq}"))
}

#[test]
fn a_producer_may_resend_at_any_server_through_a_power_cut() {
    let mut sim = pair(1);
    sim.kill("north");
    let [Reply::Receipt(first), Reply::Receipt(again)] = [(); 2].map(|()| sim.submit("south", produced(0, 0))) else {
        panic!("they were not accepted");
    };
    assert_eq!((first.id, again.joined), (again.id, true));
    sim.power_cut_after("north", Step::Applied, "north");
    sim.start("north");
    sim.run_until("the power cut", |sim| !sim.is_running("north"));
    sim.heal_and_settle();
    assert!(matches!(outcome(&mut sim, "north", produced(0, 0)), Outcome::Resent { last_seq: 0, .. }));
    assert_eq!(outcome(&mut sim, "south", produced(0, 2)), Outcome::Rejected(Rejection::ProducerGap { expected: 1 }));
    assert!(matches!(outcome(&mut sim, "north", produced(1, 0)), Outcome::Committed(_)));
    assert_eq!(outcome(&mut sim, "south", produced(0, 1)), Outcome::Rejected(Rejection::StaleEpoch { epoch: 1 }));
    assert_eq!(sim.committed("north", NOTES), ["0.0", "1.0"]);
}

#[test]
fn of_appends_for_one_tail_that_were_queued_apart_one_wins_and_the_others_are_kept() {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    let Outcome::Committed(tail) = outcome(&mut sim, "north", append(NOTES, "first")) else { panic!("it is new") };
    sim.heal_and_settle();
    sim.kill("north");
    for server in ["south", "east"] {
        sim.submit(server, on(Condition::AtTail { incarnation: tail.incarnation, version: tail.version }, server));
    }
    sim.heal_and_settle();
    let history = sim.committed("north", NOTES);
    let loser = if history == ["first", "south"] { "east" } else { "south" };
    assert_eq!(history.len(), 2);
    assert!(matches!(dead_letters(&sim, loser)[..], [Rejection::NotAtTail(Some(tail))] if tail.version == 2));
}

fn expiring() -> Sim {
    let (mut sim, expiry) = (pair(1), Some(Expiry::Idle { seconds: 100 }));
    let create = Change::Create { content_type: ContentType::json(), close: false, expiry, apply: None };
    outcome(&mut sim, "south", change(NOTES, create));
    outcome(&mut sim, "south", append(NOTES, "a"));
    sim
}

#[test]
fn reads_at_a_follower_keep_a_stream_from_expiring_and_then_it_goes_everywhere() {
    let mut sim = expiring();
    for _ in 0..5 {
        sim.run_for(90 * SECOND);
        sim.input("south", Input::Renew(NOTES.parse().unwrap()));
    }
    sim.run_for(99 * SECOND);
    assert_eq!(sim.version("south", NOTES), 1);
    sim.run_for(2 * SECOND);
    assert_eq!([sim.version("north", NOTES), sim.version("south", NOTES)], [0, 0]);
}

#[test]
fn a_host_that_was_down_past_the_deadline_hears_its_readers_first() {
    let mut sim = expiring();
    sim.cut("north", "south", PathState::Open);
    sim.power_cut("north");
    sim.run_for(1000 * SECOND);
    sim.input("south", Input::Renew(NOTES.parse().unwrap()));
    sim.start("north");
    sim.run_for(90 * SECOND);
    assert_eq!(sim.version("north", NOTES), 1);
    sim.run_for(60 * SECOND);
    assert_eq!(sim.version("north", NOTES), 0);
}

#[test]
fn a_write_that_is_queued_at_the_host_saves_its_stream_from_expiry() {
    let mut sim = expiring();
    sim.run_for(99 * SECOND);
    sim.input("north", Input::Pause(true));
    sim.submit("north", append(NOTES, "b"));
    sim.run_for(5 * SECOND);
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", NOTES), ["a", "b"]);
}
