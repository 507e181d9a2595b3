//! Simulator tests of damaged data on a server's disk. Damage must be reported and never served,
//! and must not stop new writes. It is repaired from a peer, or the operator accepts the loss as a
//! gap, a range of records that readers are told is missing.
//!
//! A prefix such as `f18_` names a row of the table in `reported_faults.rs`.

use tidepost_replicator::protocol::Input;
use tidepost_replicator::{
    Amendment, DeadCause, Enough, Event, Queue, RetentionRule, StoreError, reading,
};
use tidepost_sim::{Sim, change, noise};
use tidepost_wire::{Change, Frame, Rejection};

use crate::{
    SECOND, bytes_at_rest, count, dead_letters, numbered, one_by_one, outcome, pair, trio,
};

const STREAM: &str = "a@north";

/// Writes 30 records, and damages the 16th at `victim`. A short record lies in an archive batch,
/// and a long one in a segment.
fn damaged(victim: &str, length: usize) -> (Sim, Vec<String>) {
    let (mut sim, mut texts) = (pair(1), numbered(0..30));
    texts[15] = format!("doomed{}", noise(1, length));
    sim.configure(victim, |settings| settings.keep_recent = 0);
    for part in texts.chunks(10) {
        one_by_one(&mut sim, "north", STREAM, part.to_vec());
        sim.heal_and_settle();
        sim.retire(victim);
    }
    sim.kill(victim);
    sim.damage(victim, "doomed");
    sim.start(victim);
    (sim, texts)
}

#[test]
fn f18_damaged_history_is_named_and_never_served_stops_no_new_data_and_is_repaired_from_a_peer() {
    for (victim, peer) in [("north", "south"), ("south", "north")] {
        for length in [10, 100_000] {
            let (mut sim, mut texts) = damaged(victim, length);
            let read = |after| {
                let enough = Enough { records: 100, bytes: 1 << 20 };
                reading::read(
                    &sim.core(victim).rows().view(),
                    &sim.head(victim, STREAM),
                    after,
                    enough,
                )
            };
            assert!(
                read(0).unwrap().len() <= 15 && matches!(read(15), Err(StoreError::Damaged(_)))
            );
            assert_eq!(sim.faults(victim, STREAM).len(), 1);

            sim.append("south", STREAM, ["new"]);
            sim.run_for(60 * SECOND);
            assert_eq!([victim, peer].map(|server| sim.version(server, STREAM)), [31, 31]);

            sim.repair(victim, STREAM, Some(peer)).unwrap();
            sim.power_cut(victim);
            sim.heal_and_settle();
            texts.push("new".into());
            assert!(sim.committed(victim, STREAM) == texts);
        }
    }
}

#[test]
fn an_accepted_loss_is_a_gap_for_readers_and_for_a_new_follower() {
    for (length, gap) in [(10, 11..=20), (100_000, 16..=16)] {
        let (mut sim, mut texts) = damaged("north", length);
        sim.wipe("south");
        sim.repair("north", STREAM, None).unwrap();
        sim.heal_and_settle();
        texts.drain(*gap.start() as usize - 1..*gap.end() as usize);
        for server in ["north", "south"] {
            assert_eq!(
                (sim.head(server, STREAM).gaps(), &sim.committed(server, STREAM)),
                (vec![gap.clone()], &texts)
            );
        }
    }
}

#[test]
fn a_damaged_inbound_batch_is_rejected_and_its_origin_keeps_a_sound_copy() {
    for origin in ["south", "north"] {
        let (mut sim, doomed) = (pair(1), "doomed".repeat(20_000));
        sim.input("north", Input::Pause(true));
        one_by_one(&mut sim, origin, STREAM, ["a".into(), doomed.clone(), "c".into()]);
        sim.run_for(SECOND);
        sim.kill("north");
        sim.damage("north", "doomed");
        sim.start("north");
        sim.input("north", Input::Pause(false));
        sim.run_for(60 * SECOND);
        assert_eq!(
            (sim.committed("south", STREAM), dead_letters(&sim, origin)),
            (vec!["a".into(), "c".into()], vec![Rejection::Damaged])
        );
        if origin == "south" {
            sim.amend(
                origin,
                Amendment::Requeue { force: false },
                &sim.ids_in(origin, Queue::Dead),
            );
            sim.heal_and_settle();
            assert!(sim.committed("north", STREAM)[2] == doomed);
        }
    }
}

/// Restores north to a time when its inbound FIFO held three batches, and damages the second. All
/// three had committed since.
fn restored_with_a_damaged_entry(sim: &mut Sim, origin: &str) -> Vec<String> {
    let texts = vec!["a".into(), "doomed".repeat(20_000), "c".into()];
    sim.input("north", Input::Pause(true));
    one_by_one(sim, origin, STREAM, texts.clone());
    sim.run_for(SECOND);
    let backup = sim.snapshot("north");
    sim.input("north", Input::Pause(false));
    sim.run_for(SECOND);
    sim.restore("north", &backup);
    sim.damage("north", "doomed");
    sim.meddle("north", |frame| vec![frame]);
    sim.start("north");
    sim.input("north", Input::Pause(false));
    sim.run_for(60 * SECOND);
    texts
}

#[test]
fn a_damaged_inbound_batch_whose_deltas_came_back_as_history_is_not_rejected() {
    for origin in ["south", "north"] {
        let mut sim = pair(1);
        sim.meddle("north", |frame| {
            if let Frame::Outcomes { .. } = frame { Vec::new() } else { vec![frame] }
        });
        let texts = restored_with_a_damaged_entry(&mut sim, origin);
        assert_eq!(dead_letters(&sim, origin), [], "sending it again would repeat it");
        sim.heal_and_settle();
        assert!(sim.committed("north", STREAM) == texts && sim.queued("north").is_empty());
    }
}

#[test]
fn a_batch_that_was_once_damaged_at_its_host_is_taken_back_after_another_loss() {
    let mut sim = trio();
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.heal_and_settle();
    sim.meddle(
        "north",
        |frame| if let Frame::Outcomes { .. } = frame { Vec::new() } else { vec![frame] },
    );
    let texts = restored_with_a_damaged_entry(&mut sim, "south");
    assert_eq!(dead_letters(&sim, "south"), []);
    for server in ["east", "north"] {
        sim.wipe(server);
    }
    for server in ["east", "north"] {
        sim.start(server);
    }
    sim.run_for(120 * SECOND);
    assert!(sim.committed("north", STREAM) == texts);
}

#[test]
fn a_damaged_inbound_batch_that_had_committed_and_did_not_come_back_is_a_dead_letter_at_its_host() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.heal_and_settle();
    restored_with_a_damaged_entry(&mut sim, "south");
    assert_eq!(sim.committed("north", STREAM), ["a", "c"]);
    assert_eq!(
        ["north", "south"].map(|server| dead_letters(&sim, server)),
        [vec![Rejection::Damaged], vec![]]
    );
}

#[test]
fn a_batch_that_an_origin_gave_back_and_is_then_damaged_is_a_dead_letter_only_if_history_lacks_it()
{
    for is_followed in [true, false] {
        let mut sim = trio();
        sim.kill("east");
        sim.configure_peer("east", "north", |peer| peer.follow.clear());
        sim.configure_peer("south", "north", |peer| peer.follow.retain(|_| is_followed));
        sim.append("south", STREAM, [format!("doomed{}", noise(1, 100_000))]);
        sim.run_for(60 * SECOND);
        sim.wipe("north");
        sim.start("north");
        // The batch is staged until east has been met.
        sim.run_for(60 * SECOND);
        sim.damage("north", "doomed");
        if is_followed {
            // The first flip hit the copy in the history, and this second flip mends that.
            sim.damage("north", "doomed");
            sim.damage("north", "eoomed");
        }
        sim.start("east");
        sim.run_for(60 * SECOND);
        assert_eq!(
            count(&sim, "north", |event| matches!(
                event,
                Event::Refused { reason: "unreadable", .. }
            )),
            1
        );
        let kept = (sim.committed("north", STREAM).len(), dead_letters(&sim, "north"));
        assert_eq!(kept, if is_followed { (1, vec![]) } else { (0, vec![Rejection::Damaged]) });
    }
}

#[test]
fn a_restored_origin_goes_on_when_its_host_has_lost_the_receipts() {
    let mut sim = pair(1);
    sim.configure("south", |settings| settings.keep_sent = std::time::Duration::ZERO);
    sim.hold("south", "north", true);
    one_by_one(&mut sim, "south", STREAM, numbered(0..300));
    let backup = sim.snapshot("south");
    sim.heal_and_settle();
    sim.append("south", STREAM, ["300"]);
    sim.heal_and_settle();
    sim.wipe("north");
    sim.heal_and_settle();
    sim.restore("south", &backup);
    sim.start("south");
    sim.append("south", STREAM, ["301"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", STREAM), numbered(0..302));
    let unknown = Some(DeadCause::Abandoned { may_have_been_sent: true });
    assert_eq!(sim.queued("south").iter().filter(|delta| delta.cause == unknown).count(), 300);
}

#[test]
fn a_rule_trims_up_to_damage_says_so_and_goes_on_once_the_loss_is_accepted() {
    let (mut sim, _) = damaged("north", 10);
    let mut rule = RetentionRule::new("*".parse().unwrap());
    rule.max_age = Some(SECOND);
    sim.configure("north", |settings| settings.retention = vec![rule]);
    sim.run_for(60 * SECOND);
    assert_eq!(
        (sim.head("north", STREAM).floor(), &sim.status("north").held_trims[0].follower),
        (10, &None)
    );
    sim.repair("north", STREAM, None).unwrap();
    sim.run_for(60 * SECOND);
    assert_eq!((sim.head("north", STREAM).floor(), sim.status("north").held_trims.len()), (30, 0));
}

#[test]
fn a_damaged_section_gives_back_its_large_payloads_whether_or_not_it_was_mended() {
    for is_mended in [false, true] {
        let mut sim = pair(1);
        sim.configure("north", |settings| settings.keep_recent = 1000);
        one_by_one(
            &mut sim,
            "north",
            STREAM,
            (0..10).map(|n| noise(n, 100_000)).chain(["doomed".into()]),
        );
        sim.heal_and_settle();
        sim.configure("north", |settings| settings.keep_recent = 0);
        sim.retire("north");
        sim.kill("north");
        sim.damage("north", "doomed");
        sim.start("north");
        is_mended.then(|| sim.repair("north", STREAM, Some("south")).unwrap());
        outcome(&mut sim, "north", change(STREAM, Change::Delete));
        assert!(bytes_at_rest(&mut sim, "north") < 50_000);
    }
}

#[test]
fn a_follower_goes_on_once_the_damaged_run_that_it_waited_for_has_been_deleted() {
    let mut sim = pair(1);
    sim.kill("south");
    one_by_one(&mut sim, "north", "a@north", ["sound", "damaged"].map(String::from));
    sim.run_for(SECOND);
    sim.damage("north", "damaged");
    sim.start("south");
    sim.run_until("the damage is met", |sim| sim.peer_status("north", "south").has_damage);
    sim.submit("north", change("a@north", Change::Delete));
    sim.append("north", "a@north", ["anew"]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "a@north"), ["anew"]);
}
