//! Simulator tests of findings: the problems, each with its remedies, that `tidepost status`
//! reports to an operator. Each test brings a server into trouble, and carries out the remedies
//! that its findings name, with their arguments. The findings must then go away, and the data must
//! arrive.

use tidepost_replicator::findings::{Cause, Finding, Remedy, Severity};
use tidepost_replicator::protocol::Input;
use tidepost_sim::{PathState, Sim, append_only};

use crate::{SECOND, numbered, one_by_one, pair, parted, trio};

const STREAM: &str = "a@north";

/// The server's one finding whose cause is the wanted one.
#[track_caller]
fn finding(sim: &Sim, server: &str, is_wanted: impl Fn(&Cause) -> bool) -> Finding {
    let all = sim.findings(server);
    let wanted: Vec<_> = all.iter().filter(|finding| is_wanted(&finding.cause)).collect();
    assert_eq!(wanted.len(), 1, "{server} has {all:#?}");
    wanted[0].clone()
}

/// Carries out each remedy in turn, and then lets a little time pass. Nothing else is healed.
fn follow<'a>(sim: &mut Sim, server: &str, remedies: impl IntoIterator<Item = &'a Remedy>) {
    for remedy in remedies {
        sim.follow(server, remedy);
    }
    sim.run_for(SECOND);
}

/// Follows all the advice in the server's one finding with the wanted cause.
#[track_caller]
fn follow_advice(sim: &mut Sim, server: &str, is_wanted: impl Fn(&Cause) -> bool) {
    let remedies = finding(sim, server, is_wanted).remedies;
    follow(sim, server, &remedies);
}

#[track_caller]
fn assert_no_findings(sim: &Sim, server: &str) {
    let found = sim.findings(server);
    assert!(found.is_empty(), "{server} still has {found:#?}");
}

#[test]
fn a_held_link_is_released() {
    let mut sim = pair(1);
    sim.hold("south", "north", true);
    sim.append("south", STREAM, ["0"]);
    sim.run_for(60 * SECOND);
    follow_advice(&mut sim, "south", |cause| matches!(cause, Cause::LinkHeld { .. }));
    assert_no_findings(&sim, "south");
    assert_eq!(sim.committed("north", STREAM), ["0"]);
}

#[test]
fn a_link_that_is_down_is_dialled_without_waiting_out_the_backoff() {
    let mut sim = parted(1);
    sim.append("south", STREAM, ["0"]);
    sim.run_for(600 * SECOND);
    let found = finding(&sim, "south", |cause| matches!(cause, Cause::LinkDown(_)));
    assert_eq!(found.severity, Severity::Error);
    follow(&mut sim, "south", &found.remedies);
    assert_no_findings(&sim, "south");
    assert_eq!(sim.committed("north", STREAM), ["0"]);
}

#[test]
fn an_origin_points_to_its_paused_host_whose_own_finding_has_the_remedy() {
    let mut sim = pair(1);
    sim.input("north", Input::Pause(true));
    sim.append("south", STREAM, ["0"]);
    sim.run_for(20 * SECOND);
    let overdue = finding(&sim, "south", |cause| matches!(cause, Cause::OutcomesOverdue { .. }));
    let [Remedy::AskPeer { peer }] = &overdue.remedies[..] else { panic!("{overdue:?}") };
    follow_advice(&mut sim, peer.as_str(), |cause| matches!(cause, Cause::Paused { .. }));
    assert_no_findings(&sim, "north");
    assert_no_findings(&sim, "south");
    assert_eq!(sim.committed("south", STREAM), ["0"]);
}

#[test]
fn a_dead_letter_is_requeued_once_its_cause_is_mended() {
    let mut sim = pair(1);
    sim.submit_all("south", [append_only(STREAM, "too early")]);
    sim.run_for(SECOND);
    sim.append("north", STREAM, ["made"]);
    follow_advice(&mut sim, "south", |cause| matches!(cause, Cause::DeadLetters(_)));
    assert_no_findings(&sim, "south");
    assert_eq!(sim.committed("north", STREAM), ["made", "too early"]);
}

#[test]
fn a_recovery_that_awaits_a_stopped_peer_ends_by_either_remedy() {
    for chosen in 0..2 {
        let mut sim = trio();
        sim.append("north", STREAM, ["0"]);
        sim.heal_and_settle();
        sim.kill("east");
        sim.wipe("north");
        sim.start("north");
        sim.run_for(60 * SECOND);
        let found = finding(&sim, "north", |cause| matches!(cause, Cause::Recovering { .. }));
        follow(&mut sim, "north", [&found.remedies[chosen]]);
        sim.run_for(60 * SECOND);
        let left = sim.findings("north");
        assert!(
            !left.iter().any(|each| matches!(each.cause, Cause::Recovering { .. })),
            "{left:#?}"
        );
        sim.append("north", STREAM, ["1"]);
        sim.run_for(SECOND);
        assert_eq!(sim.committed("south", STREAM), ["0", "1"]);
    }
}

/// south holds 0 to 19. north was put back to 9, and wrote 100 and 101 before the two met again.
fn forked() -> Sim {
    let mut sim = pair(1);
    one_by_one(&mut sim, "north", STREAM, numbered(0..10));
    sim.heal_and_settle();
    let copy = sim.snapshot("north");
    one_by_one(&mut sim, "north", STREAM, numbered(10..20));
    sim.heal_and_settle();
    sim.cut("north", "south", PathState::Refusing);
    sim.roll_back("north", &copy);
    sim.start("north");
    one_by_one(&mut sim, "north", STREAM, numbered(100..102));
    sim.heal_and_settle();
    sim
}

#[test]
fn a_fork_is_repaired_either_way_and_the_losing_branch_is_requeued() {
    let follower_branch = numbered(10..20);
    let host_branch = numbered(100..102);
    for keeps_follower_branch in [true, false] {
        let mut sim = forked();
        let mut remedies =
            finding(&sim, "south", |cause| matches!(cause, Cause::BrokenStream { .. })).remedies;
        if !keeps_follower_branch {
            remedies.retain(|remedy| !matches!(remedy, Remedy::RepairHostFrom { .. }));
        }
        follow(&mut sim, "south", &remedies);
        let (loser, kept, requeued) = if keeps_follower_branch {
            ("north", &follower_branch, &host_branch)
        } else {
            ("south", &host_branch, &follower_branch)
        };
        follow_advice(&mut sim, loser, |cause| matches!(cause, Cause::DeadLetters(_)));
        for server in ["north", "south"] {
            assert_no_findings(&sim, server);
            assert_eq!(
                sim.committed(server, STREAM),
                [&numbered(0..10)[..], kept, requeued].concat()
            );
        }
    }
}
