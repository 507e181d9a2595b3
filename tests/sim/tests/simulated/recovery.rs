//! Simulator tests of a host (the server that orders a stream) that is restored from a backup or
//! wiped. It must take its history back from the followers that copy its streams, and other writes
//! from the servers that first accepted them, before it orders anything new. Nothing may commit
//! twice.
//!
//! A prefix such as `f5_` names a row of the table in `reported_faults.rs`.

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Health, Progress, Step, Submission};
use tidepost_sim::{Sim, append, append_only, change, patterns};
use tidepost_wire::{
    Change, Condition, ContentType, Frame, IdempotencyKey, Outcome, Producer, Records, Rejection,
};

use crate::{SECOND, dead_letters, numbered, one_by_one, outcome, pair, progress, stranded, trio};

#[test]
fn f5_a_host_that_was_put_back_takes_its_history_from_a_follower() {
    let mut sim = pair(1);
    sim.append("north", "a@north", numbered(0..100));
    sim.heal_and_settle();
    let copy = sim.snapshot("north");
    one_by_one(&mut sim, "north", "a@north", numbered(100..200));
    sim.heal_and_settle();
    let head = sim.head("north", "a@north").committed;

    sim.roll_back("north", &copy);
    sim.heal_and_settle();
    assert_eq!(sim.head("north", "a@north").committed, head);
    sim.append("north", "a@north", ["200"]);
    sim.heal_and_settle();
    assert_eq!(
        ["north", "south"].map(|server| sim.committed(server, "a@north")),
        [numbered(0..201), numbered(0..201)]
    );
}

#[test]
fn a_restored_host_orders_nothing_until_it_has_met_every_peer() {
    let mut sim = trio();
    sim.append("north", "a@north", ["0"]);
    sim.heal_and_settle();
    let backup = sim.snapshot("north");
    sim.kill("south");
    one_by_one(&mut sim, "north", "a@north", numbered(1..10));
    sim.run_for(SECOND);
    sim.kill("east");
    sim.restore("north", &backup);
    ["north", "south"].iter().for_each(|server| sim.start(server));

    let Reply::Receipt(receipt) = sim.submit("north", append("a@north", "10").waiting(SECOND))
    else {
        panic!("it was refused")
    };
    sim.append("north", "own@south", ["still flows"]);
    sim.run_for(60 * SECOND);
    sim.power_cut("north");
    sim.start("north");
    let status = sim.status("north");
    assert_eq!(
        (status.health, status.recovering.unwrap().awaited),
        (Health::Recovering, vec!["east".parse().unwrap()])
    );
    assert_eq!(
        (receipt.progress, sim.version("north", "a@north"), sim.version("south", "own@south")),
        (Progress::Acked, 1, 1)
    );

    sim.heal_and_settle();
    assert_eq!(
        (sim.status("north").health, sim.committed("south", "a@north")),
        (Health::Ready, numbered(0..11))
    );
}

#[test]
fn origins_refill_a_host_that_nobody_follows_and_what_was_rejected_stays_so() {
    let mut sim = trio();
    for origin in ["south", "east"] {
        sim.configure_peer(origin, "north", |peer| peer.follow.clear());
    }
    sim.heal_and_settle();
    assert_eq!(
        outcome(&mut sim, "east", append_only("a@north", "too early")),
        Outcome::Rejected(Rejection::NoStream)
    );
    let mut keyed = append("a@north", "0");
    keyed.key = Some(IdempotencyKey::new(b"key"));
    outcome(&mut sim, "south", keyed.clone());
    for (n, text) in numbered(1..20).iter().enumerate() {
        outcome(&mut sim, ["south", "east"][n % 2], append("a@north", text));
    }
    let head = sim.head("north", "a@north").committed;

    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(
        (sim.committed("north", "a@north"), sim.head("north", "a@north").committed),
        (numbered(0..20), head)
    );
    assert!(matches!(outcome(&mut sim, "east", keyed), Outcome::Duplicate(_)));
}

#[test]
fn a_peer_that_comes_after_the_recovery_was_finished_still_gives_back_what_it_has() {
    let mut sim = trio();
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    one_by_one(&mut sim, "north", "a@north", numbered(0..10));
    sim.heal_and_settle();
    sim.kill("east");
    sim.wipe("north");
    sim.start("north");
    sim.run_for(60 * SECOND);
    sim.input("north", Input::FinishRecovery);
    sim.run_for(SECOND);
    assert!(matches!(
        outcome(&mut sim, "south", append("b@north", "meanwhile")),
        Outcome::Committed(_)
    ));

    sim.heal_and_settle();
    assert_eq!(
        (sim.committed("north", "a@north"), sim.version("east", "b@north")),
        (numbered(0..10), 1)
    );
}

#[test]
fn a_follower_that_has_trimmed_is_asked_last_so_that_no_gap_is_left() {
    let mut sim = trio();
    one_by_one(&mut sim, "north", "a@north", numbered(0..20));
    sim.heal_and_settle();
    sim.trim("south", "a@north", 15, false);
    sim.kill("east");
    sim.wipe("north");
    sim.start("north");
    sim.run_for(60 * SECOND);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), numbered(0..20));
}

#[test]
fn a_delta_that_committed_unknown_to_its_origin_does_not_bring_a_deleted_stream_back() {
    let mut sim = trio();
    sim.power_cut_after("north", Step::Admitted, "south");
    sim.append("south", "a@north", ["deleted"]);
    sim.run_until("the commit", |sim| sim.version("north", "a@north") == 1);
    outcome(&mut sim, "east", change("a@north", Change::Delete));
    sim.run_for(SECOND);
    sim.wipe("north");
    sim.start("south");
    sim.append("south", "a@north", ["never sent before"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["never sent before"]);
    assert_eq!(dead_letters(&sim, "south"), [Rejection::Overtaken]);
}

/// south's `first` commits at north, but south is cut off before it hears so. `meanwhile` then
/// removes it from the history, and north is wiped. Returns the outcome that south gets in the end.
fn outcome_after_its_history_is_gone(
    sim: &mut Sim,
    first: Submission,
    meanwhile: impl FnOnce(&mut Sim),
) -> Progress {
    let before = sim.head("north", "a@north").committed.mark;
    sim.power_cut_after("north", Step::Admitted, "south");
    let Reply::Receipt(receipt) = sim.submit("south", first) else { panic!("it was refused") };
    sim.run_until("the commit", |sim| sim.head("north", "a@north").committed.mark != before);
    meanwhile(sim);
    sim.run_for(SECOND);
    sim.wipe("north");
    sim.heal_and_settle();
    progress(sim, "south", receipt.id)
}

fn create(records: Option<&str>) -> Submission {
    let content_type = ContentType::json();
    let mut create =
        change("a@north", Change::Create { content_type, close: false, expiry: None, apply: None });
    create.records = records.map_or(Records::none(), |text| append("a@north", text).records);
    create
}

const OVERTAKEN: Progress = Progress::Settled(Outcome::Rejected(Rejection::Overtaken));

#[test]
fn a_create_that_may_have_committed_is_not_taken_for_a_later_one_that_is_alike() {
    for records in [None, Some("committed, and then deleted")] {
        let mut sim = trio();
        let end = outcome_after_its_history_is_gone(&mut sim, create(records), |sim| {
            outcome(sim, "east", change("a@north", Change::Delete));
            outcome(sim, "east", create(None));
        });
        assert_eq!(end, OVERTAKEN);
        assert_eq!(dead_letters(&sim, "south"), [Rejection::Overtaken]);
    }
}

#[test]
fn a_close_that_may_have_committed_is_not_taken_for_a_later_one() {
    let mut sim = trio();
    let close = change("a@north", Change::Close);
    // The host's answer to this one is not decided by the incarnation that south has seen.
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    outcome(&mut sim, "east", create(None));
    let end = outcome_after_its_history_is_gone(&mut sim, close, |sim| {
        outcome(sim, "east", change("a@north", Change::Delete));
        outcome(sim, "east", create(None));
        outcome(sim, "east", change("a@north", Change::Close));
    });
    assert_eq!(end, OVERTAKEN);
}

#[test]
fn a_delta_whose_history_is_gone_is_a_duplicate_if_its_key_has_committed_since() {
    let mut sim = trio();
    let mut keyed = append("a@north", "once");
    keyed.key = Some(IdempotencyKey::new(b"key"));
    let end = outcome_after_its_history_is_gone(&mut sim, keyed.clone(), |sim| {
        outcome(sim, "east", change("a@north", Change::Delete));
        outcome(sim, "east", keyed);
    });
    assert!(matches!(end, Progress::Settled(Outcome::Duplicate(_))), "{end:?}");
    assert_eq!(sim.committed("north", "a@north"), ["once"]);
    assert_eq!(dead_letters(&sim, "south"), []);
}

#[test]
fn a_delta_whose_history_is_gone_is_a_repeat_if_its_producer_has_gone_on() {
    let mut sim = trio();
    let write = |seq: u64| {
        let mut write = append("a@north", &seq.to_string());
        write.conditions.push(Condition::Producer(Producer::new(b"sensor", 0, seq)));
        write
    };
    let end = outcome_after_its_history_is_gone(&mut sim, write(0), |sim| {
        outcome(sim, "north", write(1));
        sim.run_for(SECOND);
        sim.trim("east", "a@north", 1, false);
    });
    assert!(matches!(end, Progress::Settled(Outcome::Resent { last_seq: 1, .. })), "{end:?}");
    assert_eq!(sim.committed("north", "a@north"), ["1"]);
    assert_eq!(dead_letters(&sim, "south"), []);
}

#[test]
fn of_two_trimmed_followers_the_longer_counts_and_what_an_origin_keeps_of_the_gap_becomes_dead_letters()
 {
    for (south, east) in [(5, 15), (15, 5)] {
        let mut sim = trio();
        one_by_one(&mut sim, "south", "a@north", numbered(0..20));
        sim.heal_and_settle();
        sim.trim("south", "a@north", south, false);
        sim.trim("east", "a@north", east, false);
        sim.wipe("north");
        sim.heal_and_settle();
        assert_eq!(
            (sim.committed("north", "a@north"), stranded(&sim, "north")),
            (numbered(5..20), 5)
        );
    }
}

#[test]
fn a_second_loss_does_not_repeat_a_deleted_delta_whose_outcome_was_given_after_the_first() {
    let mut sim = trio();
    sim.meddle(
        "north",
        |frame| if let Frame::Outcomes { .. } = frame { Vec::new() } else { vec![frame] },
    );
    sim.append("south", "a@north", ["deleted"]);
    sim.run_for(SECOND);
    sim.wipe("north");
    sim.meddle("north", |frame| vec![frame]);
    sim.start("north");
    sim.submit("north", change("a@north", Change::Delete));
    sim.heal_and_settle();
    sim.wipe("north");
    sim.heal_and_settle();
    assert!(
        sim.head("north", "a@north").committed.life.is_none()
            && dead_letters(&sim, "south").is_empty()
    );
}

#[test]
fn a_dead_letter_that_a_recovery_made_at_the_host_is_made_again_after_a_second_loss() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    outcome(&mut sim, "south", append("a@north", "0"));
    // Nobody keeps the host's own delete, and without it the stream is of another type than the
    // text.
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    let content_type = "text/plain".parse().unwrap();
    let mut text = change("a@north", Change::Append { content_type, create: true, close: false });
    text.records = Records::whole("the only copy".into()).unwrap();
    assert!(matches!(outcome(&mut sim, "south", text), Outcome::Committed(_)));
    sim.wipe("north");
    sim.heal_and_settle();
    assert!(matches!(dead_letters(&sim, "north")[..], [Rejection::WrongType { .. }]));

    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["*"]));
    outcome(&mut sim, "south", append("a@north", "1"));
    sim.heal_and_settle();
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["1"], "the delete erased the first record");
    assert_eq!(stranded(&sim, "north"), 1);
}

#[test]
fn a_delta_that_moved_in_one_recovery_and_was_then_deleted_does_not_commit_in_the_next() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.heal_and_settle();
    one_by_one(&mut sim, "north", "a@north", numbered(0..5));
    sim.append("south", "a@north", ["old"]);
    sim.heal_and_settle();
    // Only south's delta comes back, as the first of the stream. Its outcome still says sixth.
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["old"]);

    outcome(&mut sim, "north", change("a@north", Change::Delete));
    sim.append("north", "a@north", ["new"]);
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["*"]));
    sim.heal_and_settle();
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["new"]);
}
