//! Simulator tests of what an operator does to the queues: dropping and requeueing writes, holding
//! a link closed, and forgetting (deleting) a copy of a stream. A dead letter is a write that did
//! not commit, and is kept for the operator. Each change must survive a power cut whole or not at
//! all, and a write that may have been sent cannot be dropped.

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{
    Amended, Amendment, DeadCause, LinkState, Obstacle, Progress, Queue, Refusal, Step,
};
use tidepost_sim::{PathState, Sim, Snapshot, append, append_only, change, noise, patterns};
use tidepost_wire::{Change, DeltaId, IdempotencyKey, Outcome, Rejection};

use crate::{MS, SECOND, dead_letters, line, numbered, outcome, pair, parted, progress};

const REQUEUE: Amendment = Amendment::Requeue { force: false };
const UNSENT: Amended = Amended::Dropped(Queue::Outbound);

#[test]
fn dropped_deltas_leave_the_queue_at_once_and_the_rest_commit_in_order() {
    let mut sim = parted(1);
    sim.append("south", "a@north", ["0", "1", "2"]);
    sim.run_for(60 * SECOND);
    sim.append("south", "a@north", ["3", "4", "5"]);
    let ids = sim.ids_in("south", Queue::Outbound);
    assert_eq!(sim.amend("south", Amendment::Drop, &[ids[0], ids[1], ids[2], ids[4]]), [UNSENT; 4]);
    assert_eq!(
        sim.amend("south", Amendment::Drop, &ids[..1]),
        [Amended::Left(Obstacle::NotQueued)]
    );
    sim.power_cut("south");
    sim.start("south");
    let outbound = sim.peer_status("south", "north").outbound;
    assert!(
        outbound.deltas == 2 && outbound.oldest.unwrap() < 30 * SECOND,
        "a no-op has no age: {outbound:?}"
    );
    let dropped = Progress::Settled(Outcome::Rejected(Rejection::Dropped));
    assert_eq!(progress(&mut sim, "south", ids[4]), dropped);

    sim.heal_and_settle();
    for server in ["north", "south"] {
        assert_eq!(sim.committed(server, "a@north"), ["3", "5"]);
        assert_eq!(progress(&mut sim, server, ids[4]), dropped);
    }
    assert_eq!(dead_letters(&sim, "south"), []);
}

#[test]
fn a_delta_that_may_have_been_sent_cannot_be_dropped_even_after_a_power_cut() {
    let mut sim = pair(2);
    sim.power_cut_after("north", Step::Admitted, "south");
    sim.submit_all("south", [append("a@north", "0")]);
    sim.run_until("the power cut", |sim| !sim.is_running("south"));
    sim.cut("north", "south", PathState::Refusing);
    sim.start("south");
    let ids = sim.ids_in("south", Queue::Outbound);
    assert_eq!(
        sim.amend("south", Amendment::Drop, &ids),
        [Amended::Left(Obstacle::MayHaveBeenSent)]
    );
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["0"]);
}

#[test]
fn the_far_end_of_a_backlog_can_be_dropped_while_a_thin_line_takes_its_front() {
    let mut sim = parted(3);
    line(&mut sim, 1_000_000, 100 * MS);
    (0..40).for_each(|n| sim.append("south", "a@north", [noise(n, 100_000)]));
    let ids = sim.ids_in("south", Queue::Outbound);
    sim.path("north", "south").state = PathState::Open;
    sim.run_until("the first", |sim| sim.version("north", "a@north") > 0);
    let kept = sim
        .amend("south", Amendment::Drop, &ids)
        .iter()
        .take_while(|result| **result != UNSENT)
        .count() as u64;
    assert!((2..20).contains(&kept), "{kept}");
    sim.heal_and_settle();
    assert!(
        sim.committed("north", "a@north")
            == (0..kept).map(|n| noise(n, 100_000)).collect::<Vec<_>>()
    );
}

#[test]
fn dropping_frees_the_quota_the_disk_and_the_idempotency_key() {
    let mut sim = parted(4);
    sim.configure("south", |settings| settings.outbound_bytes = 1_000_000);
    let (mut keyed, empty) = (append("a@north", "keyed"), sim.disk_bytes("south"));
    keyed.key = Some(IdempotencyKey::new(b"k"));
    sim.submit("south", keyed.clone());
    sim.append("south", "a@north", [noise(1, 1_000_000)]);
    assert!(matches!(
        sim.submit("south", append("a@north", "x")),
        Reply::Refused(Refusal::QueueFull { .. })
    ));
    let ids = sim.ids_in("south", Queue::Outbound);
    sim.amend("south", Amendment::Drop, &ids);
    assert!(sim.disk_bytes("south") < empty + 10_000 && sim.status("south").is_drained());
    sim.submit("south", keyed);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["keyed"]);
}

#[test]
fn dead_letters_of_several_runs_are_requeued_in_their_first_order_also_at_a_full_quota() {
    let mut sim = parted(5);
    for run in 0..5 {
        let texts = numbered(run * 2000..run * 2000 + 2000);
        sim.submit_all("south", texts.iter().map(|text| append_only("a@north", text)));
        sim.run_for(SECOND);
        sim.kill("south");
        sim.start("south");
    }
    sim.heal_and_settle();
    sim.configure("south", |settings| settings.outbound_bytes = 1);
    let ids = sim.ids_in("south", Queue::Dead);
    sim.amend("south", REQUEUE, &ids);
    sim.heal_and_settle();
    assert_eq!(
        dead_letters(&sim, "south").len(),
        10_000,
        "the cause is not mended, so they are dead again"
    );

    sim.append("north", "a@north", ["made"]);
    let ids = sim.ids_in("south", Queue::Dead);
    sim.amend("south", REQUEUE, &ids);
    sim.heal_and_settle();
    assert!(
        sim.committed("south", "a@north")[1..] == numbered(0..10_000)
            && sim.queued("south").is_empty()
    );
}

#[test]
fn a_power_cut_during_a_requeue_leaves_each_letter_in_one_place() {
    for seed in 0..20 {
        let mut sim = pair(seed);
        sim.submit_all(
            "south",
            [append_only("a@north", "0"), append_only("a@north", &noise(1, 100_000))],
        );
        sim.heal_and_settle();
        sim.append("north", "a@north", ["made"]);
        sim.begin_amending("south", REQUEUE, &sim.ids_in("south", Queue::Dead));
        sim.power_cut("south");
        sim.start("south");
        sim.amend("south", REQUEUE, &sim.ids_in("south", Queue::Dead));
        sim.heal_and_settle();
        assert!(sim.committed("north", "a@north") == ["made", "0", &noise(1, 100_000)]);
    }
}

#[test]
fn a_letter_for_a_replaced_stream_is_requeued_to_the_new_one() {
    let mut sim = pair(6);
    outcome(&mut sim, "south", append("a@north", "old"));
    sim.hold("south", "north", true);
    sim.submit("south", append_only("a@north", "late"));
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    outcome(&mut sim, "north", append("a@north", "new"));
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "south"), [Rejection::Replaced]);
    sim.amend("south", REQUEUE, &sim.ids_in("south", Queue::Dead));
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "a@north"), ["new", "late"]);
}

#[test]
fn a_letter_that_may_have_committed_stops_a_requeue_and_one_that_was_never_sent_does_not() {
    let mut sim = pair(7);
    sim.input("north", Input::Pause(true));
    sim.append("south", "a@north", ["sent"]);
    sim.run_for(SECOND);
    sim.hold("south", "north", true);
    sim.append("south", "a@north", ["unsent"]);
    let mut removed = None;
    sim.configure("south", |settings| removed = settings.peers.pop_first());
    sim.abandon("south", "north");
    let ids = sim.ids_in("south", Queue::Dead);
    assert!(matches!(
        sim.amend("south", REQUEUE, &ids[1..])[..],
        [Amended::Left(Obstacle::Refused(Refusal::NotAPeer(_)))]
    ));

    sim.configure("south", |settings| settings.peers.extend(removed));
    assert_ne!(
        sim.peer_status("south", "north").link,
        LinkState::Held,
        "the hold went with the peer"
    );
    assert_eq!(sim.amend("south", REQUEUE, &ids), [Amended::Left(Obstacle::InDoubt)]);
    sim.amend("south", Amendment::Drop, &ids[..1]);
    sim.amend("south", REQUEUE, &ids[1..]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["sent", "unsent"]);
}

#[test]
fn a_damaged_dead_letter_is_named_stops_nothing_and_can_be_dropped() {
    let mut sim = pair(8);
    sim.configure("south", |settings| settings.keep_sent = Duration::ZERO);
    sim.submit_all(
        "south",
        [append_only("a@north", &noise(1, 100_000)), append_only("a@north", "whole")],
    );
    sim.heal_and_settle();
    sim.append("north", "a@north", ["made"]);
    sim.damage("south", &noise(1, 100));
    let ids = sim.ids_in("south", Queue::Dead);
    assert!(matches!(
        sim.amend("south", REQUEUE, &ids)[..],
        [Amended::Left(Obstacle::Unreadable(_)), Amended::Requeued(_)]
    ));
    assert_eq!(sim.amend("south", Amendment::Drop, &ids[..1]), [Amended::Dropped(Queue::Dead)]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["made", "whole"]);
}

#[test]
fn what_is_inbound_is_counted_by_its_sender_and_aged_on_the_clock_here() {
    let mut sim = Sim::seeded(14, &["north", "south", "east"]);
    sim.input("north", Input::Pause(true));
    sim.append("south", "a@north", ["0", "1"]);
    sim.run_for(100 * SECOND);
    sim.append("north", "a@north", ["2"]);
    sim.append("east", "b@east", ["3"]);
    sim.run_for(10 * SECOND);
    let inbound = sim.status("north").inbound_from;
    let tens_of_seconds = |oldest: Option<Duration>| (oldest.unwrap().as_secs() + 5) / 10;
    let seen: Vec<_> = inbound
        .iter()
        .map(|(from, depth)| (from.as_str(), depth.deltas, tens_of_seconds(depth.oldest)))
        .collect();
    assert_eq!(seen, [("east", 1, 1), ("north", 1, 1), ("south", 2, 11)]);
}

#[test]
fn a_paused_host_is_seen_to_owe_outcomes_though_it_acks_and_one_that_drains_a_backlog_is_not() {
    let mut sim = parted(15);
    line(&mut sim, 1_000_000, 100 * MS);
    (0..30).for_each(|n| sim.append("south", "a@north", [noise(n, 100_000)]));
    sim.run_for(600 * SECOND);
    sim.path("north", "south").state = PathState::Open;
    sim.run_until("the backlog", |sim| {
        assert!(sim.peer_status("south", "north").outcome_wait < Some(5 * SECOND));
        sim.status("south").is_drained()
    });
    sim.input("north", Input::Pause(true));
    for _ in 0..20 {
        sim.append("south", "a@north", ["x"]);
        sim.run_for(SECOND);
    }
    assert!(sim.peer_status("south", "north").outcome_wait > Some(19 * SECOND));
}

/// Damages the second of south's three queued batches. That batch holds two deltas, and is the
/// first of its lane.
fn with_a_damaged_batch(seed: u64) -> (Sim, Vec<DeltaId>) {
    let mut sim = parted(seed);
    sim.append("south", "a@north", ["before"]);
    sim.kill("south");
    sim.start("south");
    sim.append("south", "a@north", [noise(1, 100_000), "beside".into()]);
    sim.append("south", "a@north", ["behind"]);
    sim.damage("south", &noise(1, 100));
    let ids = sim.ids_in("south", Queue::Outbound);
    (sim, ids)
}

#[test]
fn a_damaged_outbound_batch_is_named_and_can_be_dropped_and_what_is_behind_it_then_goes() {
    let (mut sim, ids) = with_a_damaged_batch(16);
    sim.path("north", "south").state = PathState::Open;
    sim.run_for(60 * SECOND);
    assert!(
        sim.peer_status("south", "north")
            .last_error
            .unwrap()
            .contains(&format!("stuck at {}", ids[1]))
    );
    assert_eq!(sim.amend("south", Amendment::Drop, &ids[1..2]), [UNSENT]);
    sim.run_for(SECOND);
    assert_eq!(sim.committed("north", "a@north"), ["before", "behind"]);
    let causes: Vec<_> =
        sim.queued("south").into_iter().map(|delta| (delta.id, delta.cause)).collect();
    assert_eq!(causes, [(ids[2], Some(DeadCause::Damaged))]);
    assert!(sim.disk_bytes("south") > 100_000, "the damaged bytes are kept");
}

#[test]
fn giving_up_a_peer_names_a_damaged_batch_and_keeps_the_rest() {
    let (mut sim, ids) = with_a_damaged_batch(17);
    let mut removed = None;
    sim.configure("south", |settings| removed = settings.peers.pop_first());
    sim.abandon("south", "north");
    assert_eq!(sim.ids_in("south", Queue::Dead), ids);
    sim.configure("south", |settings| settings.peers.extend(removed));
    let unreadable = sim
        .amend("south", REQUEUE, &ids)
        .iter()
        .map(|result| matches!(result, Amended::Left(Obstacle::Unreadable(_))))
        .collect::<Vec<_>>();
    assert!(unreadable == [false, true, true, false] && sim.disk_bytes("south") > 100_000);
    sim.amend("south", Amendment::Drop, &ids[1..3]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["before", "behind"]);
}

#[test]
fn a_rejected_delta_that_was_damaged_after_it_was_sent_is_a_dead_letter_that_says_so() {
    let mut sim = pair(18);
    sim.input("north", Input::Pause(true));
    sim.submit("south", append_only("a@north", &noise(1, 100_000)));
    sim.run_for(SECOND);
    sim.damage("south", &noise(1, 100));
    sim.input("north", Input::Pause(false));
    sim.run_for(SECOND);
    assert_eq!(dead_letters(&sim, "south"), [Rejection::NoStream]);
    assert!(matches!(
        sim.amend("south", REQUEUE, &sim.ids_in("south", Queue::Dead))[..],
        [Amended::Left(Obstacle::Unreadable(_))]
    ));
}

#[test]
fn a_dead_delete_is_requeued_only_by_force() {
    let mut sim = pair(19);
    sim.submit("south", change("a@north", Change::Delete));
    sim.heal_and_settle();
    sim.append("north", "a@north", ["new"]);
    let ids = sim.ids_in("south", Queue::Dead);
    assert_eq!(sim.amend("south", REQUEUE, &ids), [Amended::Left(Obstacle::EndsStream)]);
    sim.heal_and_settle();
    assert_eq!(sim.version("north", "a@north"), 1);
    sim.amend("south", Amendment::Requeue { force: true }, &ids);
    sim.heal_and_settle();
    assert_eq!(sim.version("north", "a@north"), 0);
}

#[test]
fn a_held_link_passes_nothing_either_way_across_a_restart_and_both_sides_go_on_queueing() {
    let mut sim = pair(9);
    sim.hold("north", "south", true);
    sim.run_for(SECOND);
    sim.power_cut("north");
    sim.start("north");
    sim.append("south", "a@north", ["0"]);
    sim.append("north", "b@south", ["0"]);
    sim.input("north", Input::Retry(None));
    sim.run_for(600 * SECOND);
    let (here, there) = (sim.peer_status("north", "south"), sim.peer_status("south", "north"));
    assert_eq!(
        (here.link, here.outbound.deltas, there.link, there.outbound.deltas),
        (LinkState::Held, 1, LinkState::Down, 1)
    );
    assert!(there.last_error.unwrap().contains("holds the link"));
    sim.hold("north", "south", false);
    sim.run_for(SECOND);
    assert_eq!((sim.version("south", "a@north"), sim.version("north", "b@south")), (1, 1));
}

#[test]
fn a_forgotten_copy_that_is_not_followed_is_gone_with_its_bytes_and_other_streams_go_on() {
    let mut sim = Sim::seeded(10, &["north", "south", "east"]);
    sim.append("south", "own@south", ["0"]);
    sim.append("north", "a@north", [noise(1, 1_000_000)]);
    sim.append("north", "b@north", ["0"]);
    sim.heal_and_settle();
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["b"]));
    let before = sim.disk_bytes("south");
    sim.forget("south", "a@north");
    // east's cursor and a new count of its lag both pass the hole in south's commit index.
    sim.configure_peer("south", "east", |peer| peer.grants.read = patterns(&["o*"]));
    sim.append("south", "own@south", ["1"]);
    sim.append("north", "b@north", ["1"]);
    sim.heal_and_settle();
    assert_eq!(
        [("south", "a@north"), ("south", "b@north"), ("east", "own@south")]
            .map(|(at, stream)| sim.version(at, stream)),
        [0, 2, 2]
    );
    assert!(sim.disk_bytes("south") < before - 900_000);
}

#[test]
fn forgetting_a_long_history_outlasts_a_power_cut_and_a_followed_stream_is_copied_anew() {
    let mut sim = pair(11);
    let texts = numbered(0..5000);
    sim.submit_all(
        "north",
        texts.iter().flat_map(|text| [append("a@north", text), append("b@north", text)]),
    );
    sim.heal_and_settle();
    let before = sim.disk_bytes("south");
    let ticket = sim.begin_forgetting("south", "a@north");
    sim.run_until("the first step", |sim| sim.disk_bytes("south") < before - 10_000);
    assert_eq!((sim.reply(ticket), sim.version("south", "a@north")), (None, 0));
    sim.power_cut("south");
    sim.heal_and_settle();
    assert!(
        sim.committed("south", "a@north") == texts && sim.committed("south", "b@north") == texts
    );
}

#[test]
fn forgetting_a_broken_stream_takes_its_hosts_history() {
    let mut sim = pair(12);
    sim.append("north", "a@north", ["lost"]);
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &Snapshot::default());
    sim.start("north");
    sim.append("north", "a@north", ["anew", "too"]);
    sim.path("north", "south").state = PathState::Open;
    sim.run_until("the break", |sim| sim.status("south").broken_count == 1);
    sim.forget("south", "a@north");
    sim.heal_and_settle();
    assert_eq!(
        (sim.committed("south", "a@north"), sim.status("south").broken_count),
        (vec!["anew".into(), "too".into()], 0)
    );
}

#[test]
fn a_follower_keeps_its_tentative_copy_of_a_run_that_its_host_can_no_longer_read() {
    let mut sim = pair(13);
    sim.power_cut_after("south", Step::Tentative, "south");
    sim.meddle("north", |frame| {
        if let tidepost_wire::Frame::Notices { .. } = frame { Vec::new() } else { vec![frame] }
    });
    sim.append("north", "a@north", [noise(1, 100_000)]);
    sim.run_for(SECOND);
    sim.damage("north", &noise(1, 100));
    sim.start("south");
    sim.run_for(60 * SECOND);
    assert!(
        sim.with_tentative("south", "a@north") == [noise(1, 100_000)],
        "it is the only sound copy"
    );
}
