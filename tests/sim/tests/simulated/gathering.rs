//! Simulator tests of gathering: writes that were queued one at a time for an absent host (the
//! server that orders their stream) are merged and signed again as one batch, to save rows and
//! signatures. Each write must keep its id, its age and its outcome.

use std::collections::BTreeSet;
use std::ops::Range;

use tidepost_replicator::protocol::Input;
use tidepost_replicator::{Amended, Amendment, Progress, Queue, Selection};
use tidepost_sim::{PathState, Sim, append, append_only, noise};
use tidepost_wire::{DeltaId, IdempotencyKey, Outcome, Rejection};

use crate::{MS, SECOND, dead_letters, line, outcome, parted, progress};

/// Texts of such a length that about 160 make one gathered batch.
fn texts(numbers: Range<u64>) -> Vec<String> {
    numbers.map(|number| noise(number, 1000)).collect()
}

fn trickle(sim: &mut Sim, texts: Vec<String>) {
    texts.iter().for_each(|text| sim.append("south", "a@north", [text]));
}

fn batches_queued(sim: &Sim) -> usize {
    sim.core("south")
        .rows()
        .sent_batches(&"north".parse().unwrap(), 0, 1 << 40, usize::MAX)
        .unwrap()
        .len()
}

#[test]
fn a_trickle_is_gathered_and_each_delta_keeps_its_id_its_age_and_its_outcome() {
    let mut sim = parted(1);
    let mut accepted = Vec::new();
    for (number, text) in texts(0..500).iter().enumerate() {
        let mut submission = if number == 7 {
            append_only("missing@north", text)
        } else {
            append(["a@north", "b@north"][number % 2], text)
        };
        submission.key = Some(IdempotencyKey::new(text.as_bytes().first_chunk::<16>().unwrap()));
        accepted.push((sim.now(), submission.clone()));
        sim.submit("south", submission);
        sim.run_for(SECOND);
    }
    assert!(batches_queued(&sim) < 170, "{}", batches_queued(&sim));
    sim.kill("south");
    sim.start("south");
    sim.check_depths("south");
    let queued = sim.queued("south");
    assert_eq!(
        queued.iter().map(|delta| delta.id.number).collect::<Vec<_>>(),
        (1..=500).collect::<Vec<_>>()
    );
    for (delta, (at, submission)) in queued.iter().zip(&accepted) {
        assert!(
            delta.age.abs_diff(sim.now() - *at) <= 2 * MS && delta.stream == submission.stream,
            "{delta:?}"
        );
    }
    sim.submit("south", accepted[20].1.clone());
    assert_eq!(sim.queued("south").len(), 500, "its key is still known");

    sim.heal_and_settle();
    assert!(
        sim.committed("north", "a@north")
            == texts(0..500).into_iter().step_by(2).collect::<Vec<_>>()
    );
    let Outcome::Duplicate(tail) = outcome(&mut sim, "south", accepted[20].1.clone()) else {
        panic!("it is new")
    };
    assert_eq!(
        progress(&mut sim, "south", queued[20].id),
        Progress::Settled(Outcome::Committed(tail))
    );
    // A core computes ages as of its last input, so it is given one.
    sim.input("south", Input::Pause(false));
    let dead = sim.queued("south");
    assert_eq!(dead.iter().map(|letter| letter.id).collect::<Vec<_>>(), [queued[7].id], "{dead:?}");
    assert!(dead[0].age.abs_diff(sim.now() - accepted[7].0) <= 2 * MS, "{dead:?}");
}

#[test]
fn a_delta_can_be_dropped_before_and_after_its_neighbours_are_gathered() {
    let mut sim = parted(2);
    let drop_one = |sim: &mut Sim, number| {
        let id = DeltaId { number, ..sim.ids_in("south", Queue::Outbound)[0] };
        assert_eq!(sim.amend("south", Amendment::Drop, &[id]), [Amended::Dropped(Queue::Outbound)]);
        id
    };
    trickle(&mut sim, texts(0..20));
    let before = drop_one(&mut sim, 10);
    trickle(&mut sim, texts(20..250));
    assert!(batches_queued(&sim) < 120);
    let after = drop_one(&mut sim, 50);
    sim.check_depths("south");
    sim.heal_and_settle();
    assert!(sim.committed("north", "a@north") == [0..9, 10..49, 50..250].map(texts).concat());
    for id in [before, after] {
        assert_eq!(
            progress(&mut sim, "south", id),
            Progress::Settled(Outcome::Rejected(Rejection::Dropped))
        );
    }
    assert_eq!(dead_letters(&sim, "south"), []);
}

#[test]
fn what_may_have_been_sent_keeps_its_seal() {
    let mut sim = parted(3);
    sim.path("north", "south").state = PathState::Open;
    sim.run_until_linked();
    sim.withhold_acks("north");
    trickle(&mut sim, texts(0..50));
    sim.cut("north", "south", PathState::Refusing);
    sim.run_for(SECOND);
    assert_eq!(batches_queued(&sim), 50);
    trickle(&mut sim, texts(50..250));
    assert!((51..150).contains(&batches_queued(&sim)), "{}", batches_queued(&sim));
    sim.heal_and_settle();
    assert!(sim.committed("north", "a@north") == texts(0..250));
}

#[test]
fn the_far_end_of_a_backlog_is_gathered_while_a_thin_line_takes_its_front() {
    let mut sim = parted(4);
    line(&mut sim, 1_000_000, 100 * MS);
    sim.path("north", "south").state = PathState::Open;
    sim.run_until_linked();
    trickle(&mut sim, texts(0..3000));
    assert!(batches_queued(&sim) < 2500, "{}", batches_queued(&sim));
    sim.heal_and_settle();
    assert!(sim.committed("north", "a@north") == texts(0..3000));
}

#[test]
fn a_power_cut_while_gathering_loses_and_repeats_nothing() {
    let mut lengths = BTreeSet::new();
    for seed in 0..20 {
        let mut sim = parted(seed);
        let long: Vec<_> = (0..6).map(|number| noise(number, 35_000)).collect();
        trickle(&mut sim, long[..5].to_vec());
        sim.submit_all("south", [append("a@north", &long[5])]);
        assert_eq!(batches_queued(&sim), 2);
        sim.power_cut("south");
        sim.heal_and_settle();
        let committed = sim.committed("north", "a@north");
        assert!(committed == long[..5] || committed == long);
        lengths.insert(committed.len());
    }
    assert_eq!(lengths.len(), 2, "the cut came both before and after the commit");
}

#[test]
fn a_listing_names_each_delta_once_though_it_is_gathered_between_two_pages() {
    let mut sim = parted(5);
    // With this many, a page of the listing ends among the batches that are not yet gathered.
    sim.append("south", "a@north", (0..8000).map(|number| noise(number, 40)));
    for _ in 0..200 {
        sim.append("south", "a@north", ["short"]);
    }
    let all = sim.ids_in("south", Queue::Outbound);
    let (first, cursor) = sim.core("south").list_queues(&Selection::default(), None).unwrap();
    assert!((8001..8200).contains(&first.len()), "{}", first.len());
    let loose = batches_queued(&sim);
    trickle(&mut sim, texts(0..200));
    assert!(batches_queued(&sim) < loose);
    let (second, end) = sim.core("south").list_queues(&Selection::default(), cursor).unwrap();
    assert!(end.is_none() && first.iter().chain(&second).map(|delta| delta.id).eq(all));
}

#[test]
fn an_origin_that_is_restored_to_before_a_gathering_settles_what_it_has_and_goes_on() {
    let mut sim = parted(6);
    trickle(&mut sim, texts(0..5));
    sim.submit("south", append_only("missing@north", "rejected"));
    trickle(&mut sim, texts(5..10));
    let (snapshot, ids) = (sim.snapshot("south"), sim.ids_in("south", Queue::Outbound));
    trickle(&mut sim, texts(10..200));
    sim.heal_and_settle();
    sim.restore("south", &snapshot);
    sim.start("south");
    trickle(&mut sim, texts(200..201));
    sim.heal_and_settle();
    assert!(sim.committed("south", "a@north") == texts(0..201));
    assert_eq!(dead_letters(&sim, "south"), [Rejection::NoStream]);
    for id in ids {
        assert_eq!(progress(&mut sim, "south", id), progress(&mut sim, "north", id));
    }
}
