//! Simulator tests of writes that come back to a host after a loss, and have no place in the
//! history that it has recovered. They must neither commit out of order nor commit twice.

use std::time::Duration;

use tidepost_queues::DeadCause;
use tidepost_replicator::protocol::Input;
use tidepost_replicator::{Amended, Amendment, Obstacle, Queue, Submission};
use tidepost_sim::{PathState, Sim, append, append_only, change, patterns};
use tidepost_wire::{Change, Frame, IdempotencyKey, Outcome, Records, Rejection};

use crate::{SECOND, dead_letters, numbered, one_by_one, outcome, pair, stranded, trio};

fn keyed(text: &str) -> Submission {
    let mut submission = append("a@north", text);
    submission.key = Some(IdempotencyKey::new(text.as_bytes()));
    submission
}

#[test]
fn a_stranded_delta_keeps_its_key_and_is_requeued_only_by_force() {
    let mut sim = trio();
    for text in ["trimmed", "kept"] {
        outcome(&mut sim, "south", keyed(text));
    }
    sim.heal_and_settle();
    sim.trim("south", "a@north", 1, false);
    sim.trim("east", "a@north", 1, false);
    sim.wipe("north");
    sim.heal_and_settle();
    let retry = outcome(&mut sim, "east", keyed("trimmed"));
    assert!(matches!(retry, Outcome::Duplicate(_)), "{retry:?}");

    let [letter] = &sim.queued("north")[..] else { panic!("north has no single letter") };
    assert_eq!(letter.cause, Some(DeadCause::Stranded));
    let refused = sim.amend("north", Amendment::Requeue { force: false }, &[letter.id]);
    assert_eq!(refused, [Amended::Left(Obstacle::InDoubt)]);
    sim.amend("north", Amendment::Requeue { force: true }, &[letter.id]);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["kept", "trimmed"]);
}

#[test]
fn a_delta_whose_rejection_was_lost_does_not_commit_after_one_from_its_origins_next_start() {
    let mut sim = trio();
    sim.meddle("north", |frame| match frame {
        Frame::Outcomes { .. } => Vec::new(),
        frame => vec![frame],
    });
    sim.submit("south", append_only("a@north", "first, with no stream"));
    sim.run_for(SECOND);
    sim.kill("south");
    sim.start("south");
    sim.append("south", "a@north", ["second"]);
    sim.run_until("east has a copy", |sim| sim.version("east", "a@north") == 1);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["second"]);
    assert_eq!(dead_letters(&sim, "south"), [Rejection::Overtaken]);
}

fn requeue_all(sim: &mut Sim, server: &str) {
    let letters = sim.ids_in(server, Queue::Dead);
    let requeued = sim.amend(server, Amendment::Requeue { force: false }, &letters);
    assert!(matches!(requeued[..], [Amended::Requeued(_)]), "{requeued:?}");
    sim.heal_and_settle();
}

#[test]
fn a_dead_letter_that_a_restore_brings_back_commits_once_however_often_it_is_requeued() {
    let mut sim = pair(1);
    sim.submit_all("south", [append_only("a@north", "too early")]);
    sim.heal_and_settle();
    let backup = sim.snapshot("south");
    sim.append("north", "a@north", ["made"]);
    requeue_all(&mut sim, "south");
    sim.restore("south", &backup);
    sim.heal_and_settle();
    requeue_all(&mut sim, "south");
    assert_eq!(sim.committed("north", "a@north"), ["made", "too early"]);
}

/// North has lost its data, and has made a dead letter of an append from south, since nobody had a
/// copy of the stream or of north's own writes to it. South follows the stream from now on.
fn with_a_letter_at_the_host(own_writes: impl FnOnce(&mut Sim)) -> Sim {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    outcome(&mut sim, "south", append("a@north", "0"));
    own_writes(&mut sim);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "north").len(), 1);
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["*"]));
    sim
}

#[test]
fn a_hosts_dead_letter_is_made_again_after_a_second_loss_though_its_peers_have_trimmed_past_it() {
    let mut sim = with_a_letter_at_the_host(|sim| {
        // Without the host's delete, the stream is of another type than the text.
        outcome(sim, "north", change("a@north", Change::Delete));
        let content_type = "text/plain".parse().unwrap();
        let as_text = Change::Append { content_type, create: true, close: false };
        let mut text = change("a@north", as_text);
        text.records = Records::whole("the only copy".into()).unwrap();
        outcome(sim, "south", text);
    });
    one_by_one(&mut sim, "north", "a@north", numbered(1..10));
    sim.heal_and_settle();
    sim.trim("south", "a@north", 8, false);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(stranded(&sim, "north"), 1);
}

#[test]
fn a_hosts_dead_letter_that_was_requeued_does_not_come_back_after_a_second_loss() {
    let mut sim = with_a_letter_at_the_host(|sim| {
        // Without the host's delete, the stream stays closed.
        outcome(sim, "south", change("a@north", Change::Close));
        outcome(sim, "north", change("a@north", Change::Delete));
        one_by_one(sim, "north", "a@north", numbered(1..10));
        outcome(sim, "south", append("a@north", "requeued"));
    });
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    requeue_all(&mut sim, "north");
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["requeued"]);
    assert!(sim.queued("north").is_empty());
}

#[test]
fn a_delta_that_may_have_committed_in_a_gap_is_requeued_only_by_force() {
    let mut sim = pair(1);
    sim.input("north", Input::Pause(true));
    sim.append("north", "a@north", ["in the backup's inbound queue"]);
    let backup = sim.snapshot("north");
    sim.heal_and_settle();
    one_by_one(&mut sim, "north", "a@north", numbered(0..3));
    sim.heal_and_settle();
    sim.trim("south", "a@north", 2, false);
    sim.restore("north", &backup);
    sim.heal_and_settle();
    assert_eq!(dead_letters(&sim, "north"), [Rejection::Overtaken]);
    let letters = sim.ids_in("north", Queue::Dead);
    let refused = sim.amend("north", Amendment::Requeue { force: false }, &letters);
    assert_eq!(refused, [Amended::Left(Obstacle::InDoubt)]);
}

#[test]
fn an_origin_keeps_a_delta_that_committed_again_after_a_delete_through_a_second_loss() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    outcome(&mut sim, "south", append("a@north", "kept"));
    sim.cut("north", "south", PathState::Refusing);
    sim.wipe("north");
    sim.start("north");
    sim.input("north", Input::FinishRecovery);
    outcome(&mut sim, "north", append("a@north", "deleted"));
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    outcome(&mut sim, "north", append("a@north", "anew"));
    sim.configure_peer("south", "north", |peer| peer.follow = patterns(&["*"]));
    sim.heal_and_settle();
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["anew", "kept"]);
    assert!(sim.holders_of("south", "kept").len() > 1, "it is in the copy and in the sent log");
}

#[test]
fn a_deleted_delta_does_not_commit_again_when_its_origin_comes_after_the_recovery() {
    let mut sim = trio();
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.meddle("north", |frame| match frame {
        Frame::Outcomes { .. } => Vec::new(),
        frame => vec![frame],
    });
    sim.append("south", "a@north", ["deleted"]);
    sim.run_for(5 * SECOND);
    sim.kill("south");
    outcome(&mut sim, "north", change("a@north", Change::Delete));
    outcome(&mut sim, "north", append("a@north", "anew"));
    sim.run_for(5 * SECOND);
    sim.wipe("north");
    sim.start("north");
    sim.run_until("east's copy is back", |sim| sim.version("north", "a@north") == 1);
    sim.input("north", Input::FinishRecovery);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["anew"]);
    assert_eq!(dead_letters(&sim, "south"), [Rejection::Overtaken]);
}

#[test]
fn a_hosts_write_in_a_backup_from_during_a_recovery_does_not_commit_after_its_requeue() {
    let mut sim = pair(1);
    sim.append("north", "other@north", ["made"]);
    sim.heal_and_settle();
    sim.kill("south");
    sim.wipe("north");
    sim.start("north");
    sim.submit_all("north", [append_only("a@north", "too early")]);
    sim.run_for(Duration::from_secs(1));
    let backup = sim.snapshot("north");
    sim.heal_and_settle();
    sim.append("north", "a@north", ["made"]);
    requeue_all(&mut sim, "north");

    sim.restore("north", &backup);
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["made", "too early"]);
}

#[test]
fn a_delete_that_one_recovery_left_out_does_not_remove_a_later_stream_after_the_next() {
    let mut sim = trio();
    sim.configure_peer("north", "south", |south| south.grants.read.clear());
    sim.heal_and_settle();
    sim.kill("east");
    one_by_one(&mut sim, "north", "a@north", numbered(0..3));
    outcome(&mut sim, "south", change("a@north", Change::Delete));
    sim.wipe("north");
    sim.heal_and_settle();
    sim.kill("south");
    sim.heal_and_settle();
    outcome(&mut sim, "south", append("a@north", "later"));
    sim.heal_and_settle();

    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "a@north"), ["later"]);
}
