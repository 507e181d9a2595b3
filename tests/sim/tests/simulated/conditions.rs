//! Simulator tests of writes with conditions: producer numbers that make a resend safe, appends
//! that require a certain end of the stream, and expiry. The stream's host, the server that orders
//! it, judges each condition, however long the write was queued elsewhere. A write must commit only
//! if its conditions hold then.

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Amended, Amendment, Obstacle, Queue, Refusal, Step, Submission};
use tidepost_sim::{PathState, Sim, append, append_only, change};
use tidepost_wire::{Change, Condition, ContentType, Expiry, Outcome, Producer, Rejection};

use crate::{MS, SECOND, dead_letters, outcome, pair};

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
    let [Reply::Receipt(first), Reply::Receipt(again)] =
        [(); 2].map(|()| sim.submit("south", produced(0, 0)))
    else {
        panic!("they were not accepted");
    };
    assert_eq!((first.id, again.joined), (again.id, true));
    sim.power_cut_after("north", Step::Applied, "north");
    sim.start("north");
    sim.run_until("the power cut", |sim| !sim.is_running("north"));
    sim.heal_and_settle();
    assert!(matches!(
        outcome(&mut sim, "north", produced(0, 0)),
        Outcome::Resent { last_seq: 0, .. }
    ));
    assert_eq!(
        outcome(&mut sim, "south", produced(0, 2)),
        Outcome::Rejected(Rejection::ProducerGap { expected: 1 })
    );
    assert!(matches!(outcome(&mut sim, "north", produced(1, 0)), Outcome::Committed(_)));
    assert_eq!(
        outcome(&mut sim, "south", produced(0, 1)),
        Outcome::Rejected(Rejection::StaleEpoch { epoch: 1 })
    );
    assert_eq!(sim.committed("north", NOTES), ["0.0", "1.0"]);
}

#[test]
fn of_appends_for_one_tail_that_were_queued_apart_one_wins_and_the_others_are_kept() {
    let mut sim = Sim::seeded(1, &["north", "south", "east"]);
    let Outcome::Committed(tail) = outcome(&mut sim, "north", append(NOTES, "first")) else {
        panic!("it is new")
    };
    sim.heal_and_settle();
    sim.kill("north");
    for server in ["south", "east"] {
        sim.submit(
            server,
            on(Condition::AtTail { incarnation: tail.incarnation, version: tail.version }, server),
        );
    }
    sim.heal_and_settle();
    let history = sim.committed("north", NOTES);
    let loser = if history == ["first", "south"] { "east" } else { "south" };
    assert_eq!(history.len(), 2);
    assert!(
        matches!(dead_letters(&sim, loser)[..], [Rejection::NotAtTail(Some(tail))] if tail.version == 2)
    );
}

#[test]
fn a_letter_whose_condition_is_spent_is_requeued_only_by_force_and_without_it() {
    let mut sim = pair(1);
    let elsewhere = on(Condition::AtTail { incarnation: Default::default(), version: 9 }, "late");
    sim.submit_all("south", [produced(0, 1), elsewhere]);
    sim.heal_and_settle();
    for (seq, text) in [(0, "a"), (1, "b")] {
        outcome(&mut sim, "south", on(Condition::Producer(Producer::new(b"till", 0, seq)), text));
    }
    let ids = sim.ids_in("south", Queue::Dead);
    for id in &ids {
        assert_eq!(
            sim.amend("south", Amendment::Requeue { force: false }, &[*id]),
            [Amended::Left(Obstacle::Conditional)]
        );
    }
    sim.amend("south", Amendment::Requeue { force: true }, &ids);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", NOTES), ["a", "b", "0.1", "late"]);
}

#[test]
fn a_condition_that_would_not_be_checked_is_refused() {
    let (mut sim, mut twice) = (pair(1), produced(0, 0));
    twice.conditions.extend(produced(0, 1).conditions);
    for submission in [twice, on(Condition::Expired { since: 0, through: 0 }, "a")] {
        assert_eq!(sim.submit("south", submission), Reply::Refused(Refusal::Incoherent));
    }
}

fn expiring() -> Sim {
    with_expiry(pair(1), Expiry::Idle { seconds: 100 })
}

fn with_expiry(mut sim: Sim, expiry: Expiry) -> Sim {
    let create = Change::Create {
        content_type: ContentType::json(),
        close: false,
        expiry: Some(expiry),
        apply: None,
    };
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
    sim.run_for(500 * SECOND);
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", NOTES), ["a", "b"]);
}

#[test]
fn writes_do_not_put_off_a_fixed_time_to_expire() {
    let mut sim = pair(1);
    // This write brings the time in north's status up to date.
    sim.append("north", "other@north", ["a"]);
    let deadline = sim.status("north").time.after(SECOND);
    let mut sim = with_expiry(sim, Expiry::At(deadline));
    assert_eq!(sim.version("north", NOTES), 1);
    sim.set_sync_time("north", 50 * MS);
    for n in 0..150 {
        sim.submit_all("north", [append_only(NOTES, &n.to_string())]);
        sim.run_for(10 * MS);
    }
    assert_eq!(sim.version("north", NOTES), 0);
}

#[test]
fn word_of_a_read_that_a_link_lost_is_sent_again() {
    let mut sim = expiring();
    sim.run_for(50 * SECOND);
    sim.path("north", "south").state = PathState::Swallowing;
    sim.input("south", Input::Renew(NOTES.parse().unwrap()));
    sim.run_for(SECOND);
    sim.path("north", "south").state = PathState::Open;
    sim.run_for(95 * SECOND);
    assert_eq!(sim.version("north", NOTES), 1);
}

#[test]
fn a_host_that_starts_waits_for_a_follower_that_is_slow_to_dial() {
    for seed in 0..10 {
        let mut sim = with_expiry(pair(seed), Expiry::Idle { seconds: 15 });
        sim.configure_peer("north", "south", |peer| peer.addresses.clear());
        sim.kill("north");
        for tick in 0..40 {
            if tick == 30 {
                sim.start("north");
            }
            sim.input("south", Input::Renew(NOTES.parse().unwrap()));
            sim.run_for(10 * SECOND);
        }
        assert_eq!(sim.version("north", NOTES), 1);
    }
}

#[test]
fn a_rejection_that_comes_after_a_producer_has_sent_again_does_not_set_its_number_back() {
    let mut sim = pair(1);
    outcome(&mut sim, "south", produced(0, 0));
    sim.path("north", "south").delay = 100 * MS;
    let mut doomed = produced(0, 1);
    doomed.conditions.push(Condition::AtTail { incarnation: Default::default(), version: 9 });
    sim.submit("south", doomed);
    sim.run_for(180 * MS);
    sim.submit("south", produced(0, 2));
    sim.run_until("the first rejection", |sim| !dead_letters(sim, "south").is_empty());
    sim.kill("north");
    assert_eq!(dead_letters(&sim, "south").len(), 1);
    sim.submit_all("south", [produced(0, 1), produced(0, 2)]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", NOTES), ["0.0", "0.1", "0.2"]);
    sim.kill("north");
    sim.run_for(SECOND);
    assert!(
        matches!(sim.submit("south", produced(0, 3)), Reply::Receipt(receipt) if receipt.last_seq.is_none())
    );
}

#[test]
fn a_producers_write_that_an_operator_drops_frees_its_number() {
    let mut sim = pair(1);
    sim.kill("north");
    sim.run_for(100 * SECOND);
    sim.submit("south", produced(0, 0));
    let ids = sim.ids_in("south", Queue::Outbound);
    assert_eq!(sim.amend("south", Amendment::Drop, &ids), [Amended::Dropped(Queue::Outbound)]);
    let gap = Refusal::Foreseen(Rejection::ProducerGap { expected: 0 });
    assert_eq!(sim.submit("south", produced(0, 1)), Reply::Refused(gap));
    assert!(
        matches!(sim.submit("south", produced(0, 0)), Reply::Receipt(receipt) if receipt.last_seq.is_none())
    );
}
