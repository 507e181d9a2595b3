//! Simulator tests of forks: a stream's host, the server that orders it, wrote on after it had lost
//! data, so that it and a follower hold different histories. The stream must be marked broken,
//! which stops its commits, and the two histories must never be joined. A repair must turn the
//! losing branch into dead letters (writes that are kept for the operator).
//!
//! A prefix such as `f5_` names a row of the table in `reported_faults.rs`.

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Amended, Amendment, DeadCause, Obstacle, Queue};
use tidepost_sim::{PathState, Sim, Snapshot, append, change, patterns};
use tidepost_wire::{Change, Condition, Outcome, Records, Rejection};

use crate::{SECOND, numbered, one_by_one, outcome, pair, trio};

const STREAM: &str = "a@north";

/// A forked pair. south has the records 0 to 199. north was put back to 99, and wrote 1000 to 1004
/// before the two met again.
fn forked(keep_recent: u64) -> Sim {
    let mut sim = pair(1);
    for server in ["north", "south"] {
        sim.configure(server, |settings| settings.keep_recent = keep_recent);
    }
    one_by_one(&mut sim, "north", STREAM, numbered(0..100));
    sim.heal_and_settle();
    let copy = sim.snapshot("north");
    one_by_one(&mut sim, "north", STREAM, numbered(100..200));
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &copy);
    sim.start("north");
    one_by_one(&mut sim, "north", STREAM, numbered(1000..1005));
    sim.heal_and_settle();
    sim
}

fn forked_letters(sim: &Sim, server: &str) -> usize {
    sim.queued(server).iter().filter(|delta| delta.cause == Some(DeadCause::Forked)).count()
}

#[test]
fn f5_a_host_that_was_put_back_and_wrote_first_is_broken_by_name_and_never_spliced() {
    let mut sim = forked(10_000);
    for server in ["north", "south"] {
        assert_eq!(sim.status(server).broken, [STREAM.parse().unwrap()]);
    }
    assert_eq!(
        outcome(&mut sim, "south", append(STREAM, "more")),
        Outcome::Rejected(Rejection::Broken)
    );
    assert!(matches!(
        outcome(&mut sim, "south", append("b@north", "flows")),
        Outcome::Committed(_)
    ));
    assert_eq!(sim.committed("north", STREAM), [numbered(0..100), numbered(1000..1005)].concat());
    assert_eq!(sim.committed("south", STREAM), numbered(0..200));
}

#[test]
fn either_side_of_a_fork_can_be_repaired_and_its_branch_becomes_dead_letters() {
    let (theirs, ours) = (numbered(100..200), numbered(1000..1005));
    for (loser, winner, kept, letters) in
        [("north", "south", &theirs, &ours), ("south", "north", &ours, &theirs)]
    {
        for keep_recent in [0, 10_000] {
            let mut sim = forked(keep_recent);
            sim.repair(loser, STREAM, Some(winner)).unwrap();
            sim.heal_and_settle();
            for server in ["north", "south"] {
                assert_eq!(sim.committed(server, STREAM), [&numbered(0..100)[..], kept].concat());
                assert!(
                    sim.status(server).broken.is_empty(),
                    "{server} is broken after the repair of {loser}"
                );
            }
            assert_eq!(
                (forked_letters(&sim, loser), forked_letters(&sim, winner)),
                (letters.len(), 0)
            );
            sim.amend(loser, Amendment::Requeue { force: false }, &sim.ids_in(loser, Queue::Dead));
            sim.heal_and_settle();
            assert_eq!(
                sim.committed(winner, STREAM),
                [&numbered(0..100)[..], kept, letters].concat()
            );
        }
    }
}

#[test]
fn what_was_trimmed_does_not_come_back_with_a_repair_even_one_that_a_power_cut_ends() {
    // south has trimmed more than north has. What north appends afterwards is new, and stays.
    for (loser, winner, trimmed, floor, end) in
        [("north", "south", 102, 102, 200), ("south", "north", 150, 105, 105)]
    {
        for writes in [None, Some(1), Some(2), Some(3), Some(4)] {
            let mut sim = forked(10_000);
            sim.trim(loser, STREAM, trimmed, true);
            sim.power_cut_after_writes(loser, writes);
            let mut has_ended = false;
            while !has_ended && sim.is_running(loser) {
                has_ended = !matches!(sim.repair_step(loser, STREAM, winner), Some(Reply::Cut(_)));
            }
            sim.power_cut(loser);
            sim.power_cut_after_writes(loser, None);
            sim.start(loser);
            sim.run_for(60 * SECOND);
            let head = sim.head(loser, STREAM);
            assert!(
                head.floor() >= floor.min(head.committed.mark.place.version),
                "{loser} after {writes:?} writes"
            );

            sim.repair(loser, STREAM, Some(winner)).unwrap();
            sim.heal_and_settle();
            sim.append("north", STREAM, ["new"]);
            sim.heal_and_settle();
            assert_eq!(
                (sim.head(loser, STREAM).floor(), sim.version(loser, STREAM)),
                (floor, end + 1)
            );
        }
    }
}

#[test]
fn the_trimmed_part_of_a_delta_is_not_in_its_dead_letter() {
    let mut sim = pair(1);
    let empty = sim.snapshot("north");
    sim.append("north", STREAM, ["winner"]);
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &empty);
    sim.start("north");
    let mut three = append(STREAM, "");
    three.records = Records::json(r#"["trimmed", "b", "c"]"#.into()).unwrap();
    outcome(&mut sim, "north", three);
    sim.trim("north", STREAM, 1, true);
    sim.heal_and_settle();
    sim.repair("north", STREAM, Some("south")).unwrap();
    sim.heal_and_settle();
    let rows = sim.core("north").rows();
    let [letter] = &rows.dead_letters(&"north".parse().unwrap(), 0..u64::MAX, 2).unwrap()[..]
    else {
        panic!("north has no single letter");
    };
    assert_eq!(rows.read_dead_letter(letter).unwrap().records().body(), r#"["b","c"]"#);
}

#[test]
fn a_repair_takes_the_whole_of_another_stream_of_the_same_name() {
    let mut sim = pair(1);
    let empty = sim.snapshot("north");
    one_by_one(&mut sim, "north", STREAM, numbered(0..40));
    sim.heal_and_settle();
    sim.trim("south", STREAM, 20, true);
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &empty);
    sim.start("north");
    one_by_one(&mut sim, "north", STREAM, numbered(1000..1010));
    sim.heal_and_settle();
    sim.repair("south", STREAM, Some("north")).unwrap();
    sim.heal_and_settle();
    assert_eq!((sim.head("south", STREAM).floor(), sim.version("south", STREAM)), (0, 10));
}

#[test]
fn what_the_peers_trim_may_hide_is_not_requeued_unasked() {
    // The histories part after 100, so a trim through 50 hides nothing that matters.
    for (trimmed, cause, letters) in
        [(50, DeadCause::Forked, 5), (150, DeadCause::PerhapsForked, 105)]
    {
        let mut sim = forked(10_000);
        sim.trim("south", STREAM, trimmed, true);
        sim.repair("north", STREAM, Some("south")).unwrap();
        sim.heal_and_settle();
        let causes: Vec<_> =
            sim.queued("north").into_iter().filter_map(|delta| delta.cause).collect();
        assert_eq!(causes, vec![cause.clone(); letters]);
        sim.amend("north", Amendment::Requeue { force: false }, &sim.ids_in("north", Queue::Dead));
        sim.heal_and_settle();
        assert_eq!(
            sim.version("north", STREAM),
            if cause == DeadCause::Forked { 205 } else { 200 }
        );
    }
}

#[test]
fn a_gap_is_still_named_after_a_repair() {
    let mut sim = pair(1);
    sim.cut("north", "south", PathState::Refusing);
    one_by_one(&mut sim, "north", STREAM, numbered(0..20));
    sim.trim("north", STREAM, 10, true);
    let copy = sim.snapshot("north");
    one_by_one(&mut sim, "north", STREAM, numbered(20..30));
    sim.heal_and_settle();
    assert_eq!(sim.head("south", STREAM).gaps(), [1..=10]);
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &copy);
    sim.start("north");
    one_by_one(&mut sim, "north", STREAM, numbered(1000..1005));
    sim.heal_and_settle();
    sim.repair("south", STREAM, Some("north")).unwrap();
    sim.heal_and_settle();
    assert_eq!(
        (sim.head("south", STREAM).gaps(), sim.version("south", STREAM)),
        (vec![1..=10], 25)
    );
}

/// Writes the records 0 to 39, and returns north's disk as it was after record 9.
fn forty(sim: &mut Sim, origin: &str) -> Snapshot {
    one_by_one(sim, origin, STREAM, numbered(0..10));
    sim.heal_and_settle();
    let copy = sim.snapshot("north");
    one_by_one(sim, origin, STREAM, numbered(10..40));
    sim.heal_and_settle();
    copy
}

/// Restores north, and ends its recovery without these peers. The checker is told that north may
/// fork.
fn finish_without(sim: &mut Sim, backup: &Snapshot, peers: &[&str]) {
    peers.iter().for_each(|peer| sim.kill(peer));
    sim.roll_back("north", backup);
    sim.restore("north", backup);
    sim.start("north");
    sim.run_for(60 * SECOND);
    sim.input("north", Input::FinishRecovery);
    sim.run_for(SECOND);
}

#[test]
fn a_fork_is_not_spliced_when_a_restart_and_the_followers_trim_or_delete_hide_it() {
    for deletes in [false, true] {
        let mut sim = pair(1);
        let copy = forty(&mut sim, "north");
        deletes.then(|| outcome(&mut sim, "south", change(STREAM, Change::Delete)));
        sim.trim("south", STREAM, 30, false);
        sim.kill("south");
        sim.roll_back("north", &copy);
        sim.start("north");
        one_by_one(&mut sim, "north", STREAM, numbered(1000..1005));
        sim.run_for(SECOND);
        sim.kill("north");
        sim.heal_and_settle();
        assert_eq!(sim.status("north").broken_count, 1);
        assert_eq!(
            sim.committed("north", STREAM),
            [numbered(0..10), numbered(1000..1005)].concat()
        );
    }
}

#[test]
fn a_follower_behind_a_trim_is_not_taken_for_a_fork_when_it_reconnects_after_a_loss() {
    let mut sim = trio();
    one_by_one(&mut sim, "north", STREAM, numbered(0..5));
    sim.heal_and_settle();
    sim.configure_peer("south", "north", |north| north.follow = patterns(&["b"]));
    sim.run_for(60 * SECOND);
    one_by_one(&mut sim, "north", STREAM, numbered(5..10));
    sim.trim("north", STREAM, 8, true);
    let backup = sim.snapshot("north");
    sim.append("north", "b@north", ["after the backup"]);
    sim.heal_and_settle();
    sim.kill("east");
    sim.restore("north", &backup);
    sim.start("north");
    for _ in 0..2 {
        sim.run_for(60 * SECOND);
        sim.cut("north", "south", PathState::Open);
    }
    sim.run_for(60 * SECOND);
    assert!(sim.status("north").recovering.is_some());
    assert_eq!(sim.status("south").broken, []);

    sim.cut("north", "south", PathState::Refusing);
    sim.start("east");
    sim.run_until("the end of the recovery", |sim| sim.status("north").recovering.is_none());
    sim.heal_and_settle();
    assert_eq!(sim.status("south").broken, []);
}

#[test]
fn a_fork_is_not_spliced_when_the_hosts_trim_hides_it() {
    let mut sim = pair(1);
    let backup = forty(&mut sim, "north");
    finish_without(&mut sim, &backup, &["south"]);
    one_by_one(&mut sim, "north", STREAM, numbered(1000..1050));
    sim.trim("north", STREAM, 50, true);
    sim.heal_and_settle();
    assert_eq!(
        (sim.status("south").broken_count, sim.committed("south", STREAM)),
        (1, numbered(0..40))
    );
    sim.repair("south", STREAM, Some("north")).unwrap();
    sim.heal_and_settle();
    let in_doubt = sim
        .queued("south")
        .iter()
        .filter(|delta| delta.cause == Some(DeadCause::PerhapsForked))
        .count();
    assert_eq!((in_doubt, sim.committed("south", STREAM)), (40, numbered(1040..1050)));
}

#[test]
fn a_settled_fork_neither_breaks_the_host_again_nor_costs_a_later_restore_anything() {
    let mut sim = trio();
    let backup = forty(&mut sim, "north");
    finish_without(&mut sim, &backup, &["south", "east"]);
    sim.append("north", STREAM, ["10"]);
    sim.start("south");
    sim.run_until("the break", |sim| sim.status("north").broken_count == 1);
    sim.repair("north", STREAM, None).unwrap();
    one_by_one(&mut sim, "north", STREAM, numbered(11..14));
    sim.heal_and_settle();
    assert_eq!(["north", "south", "east"].map(|server| sim.status(server).broken_count), [0, 1, 1]);

    for follower in ["south", "east"] {
        sim.configure_peer(follower, "north", |peer| peer.follow.clear());
        sim.forget(follower, STREAM);
    }
    sim.heal_and_settle();
    let backup = sim.snapshot("north");
    one_by_one(&mut sim, "east", STREAM, numbered(14..60));
    sim.heal_and_settle();
    sim.restore("north", &backup);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", STREAM), numbered(0..60));
}

#[test]
fn a_late_origin_does_not_bring_back_a_stream_that_was_deleted_meanwhile() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    let backup = forty(&mut sim, "south");
    finish_without(&mut sim, &backup, &["south"]);
    outcome(&mut sim, "north", change(STREAM, Change::Delete));
    sim.heal_and_settle();
    assert!(sim.head("north", STREAM).committed.life.is_none());
}

#[test]
fn a_write_for_a_tail_that_met_a_fork_is_not_requeued_onto_the_other_history_unasked() {
    let mut sim = forked(10_000);
    let (mut conditional, tail) =
        (append(STREAM, "next"), sim.head("north", STREAM).committed.tail().unwrap());
    conditional
        .conditions
        .push(Condition::AtTail { incarnation: tail.incarnation, version: tail.version });
    sim.submit("south", conditional);
    sim.heal_and_settle();
    let letter = sim.ids_in("south", Queue::Dead);
    sim.repair("south", STREAM, Some("north")).unwrap();
    sim.heal_and_settle();
    assert_eq!(
        sim.amend("south", Amendment::Requeue { force: false }, &letter),
        [Amended::Left(Obstacle::Conditional)]
    );
}

#[test]
fn a_delete_on_another_branch_of_the_same_length_is_not_taken_for_a_repeat() {
    let mut sim = pair(1);
    let copy = sim.snapshot("north");
    outcome(&mut sim, "north", append(STREAM, "0"));
    outcome(&mut sim, "north", change(STREAM, Change::Delete));
    outcome(&mut sim, "north", append(STREAM, "1"));
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &copy);
    sim.start("north");
    one_by_one(&mut sim, "north", STREAM, numbered(100..103));
    outcome(&mut sim, "north", change(STREAM, Change::Delete));
    sim.heal_and_settle();
    assert_eq!(sim.status("south").broken_count, 1);
}
