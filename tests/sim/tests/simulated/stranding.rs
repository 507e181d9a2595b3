//! Simulator tests of writes that come back to a host after a loss, and have no place in the
//! history that it has recovered. They must neither commit out of order nor commit twice.

use tidepost_queues::DeadCause;
use tidepost_replicator::{Amended, Amendment, Obstacle, Submission};
use tidepost_sim::{append, append_only};
use tidepost_wire::{Frame, IdempotencyKey, Outcome, Rejection};

use crate::{SECOND, dead_letters, outcome, trio};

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
