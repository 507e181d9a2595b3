//! Simulator tests of removing old records: trims (an operator's removal of a stream's oldest
//! records), retention rules by age and size, and followers that start from the present. A trim
//! waits for followers unless it is forced, a reader is told of any gap, and what was trimmed never
//! comes back.
//!
//! A prefix such as `f6_` names a row of the table in `reported_faults.rs`.

use std::time::Duration;

use tidepost_replicator::protocol::Input;
use tidepost_replicator::{Event, RetentionRule};
use tidepost_sim::{Sim, append, change, noise};
use tidepost_wire::Change;

use crate::{SECOND, bytes_at_rest, count, numbered, one_by_one, outcome, pair};

fn limit(sim: &mut Sim, server: &str, max_age: Option<Duration>, max_bytes: Option<u64>) {
    let mut rule = RetentionRule::new("a*".parse().unwrap());
    (rule.max_age, rule.max_bytes) = (max_age, max_bytes);
    sim.configure(server, |settings| settings.retention = vec![rule]);
}

#[test]
fn f6_a_trim_past_a_follower_is_refused_and_if_forced_the_follower_shows_the_gap() {
    for keep_recent in [0, 10_000] {
        let mut sim = pair(1);
        sim.configure("north", |settings| settings.keep_recent = keep_recent);
        sim.append("north", "a@north", numbered(0..10));
        sim.heal_and_settle();
        sim.kill("south");
        (1..10).for_each(|n| sim.append("north", "a@north", numbered(n * 10..n * 10 + 10)));
        sim.retire("north");

        assert_eq!(sim.trim("north", "a@north", 55, false).needed_by, ["south".parse().unwrap()]);
        assert_eq!(sim.committed("north", "a@north"), numbered(0..100));
        assert_eq!(sim.trim("north", "a@north", 10, false).needed_by, []);
        assert_eq!(sim.trim("north", "a@north", 55, true).records, 45);
        assert_eq!(sim.committed("north", "a@north"), numbered(55..100));

        sim.heal_and_settle();
        assert_eq!(sim.head("south", "a@north").gaps(), [11..=55]);
        assert_eq!(
            sim.committed("south", "a@north"),
            [numbered(0..10), numbered(55..100)].concat()
        );
        assert_eq!(
            count(&sim, "south", |event| matches!(
                event,
                Event::Gap { after: 10, through: 55, .. }
            )),
            1
        );
    }
}

#[test]
fn what_was_trimmed_or_deleted_does_not_come_back_from_a_peer() {
    let mut sim = pair(1);
    one_by_one(&mut sim, "south", "a@north", numbered(0..20));
    one_by_one(&mut sim, "south", "b@north", numbered(20..30));
    sim.heal_and_settle();
    sim.trim("south", "a@north", 15, false);
    sim.trim("north", "a@north", 5, false);
    sim.kill("south");
    outcome(&mut sim, "north", change("b@north", Change::Delete));
    // Both ways of bringing records back are tried: a restore makes each server compare with the
    // other, and new patterns make the follower ask again from what it has.
    for server in ["north", "south"] {
        let backup = sim.snapshot(server);
        sim.restore(server, &backup);
        sim.configure_peer("south", "north", |peer| peer.follow.push(server.parse().unwrap()));
        sim.heal_and_settle();
    }
    assert_eq!(
        ["north", "south"].map(|server| sim.committed(server, "a@north")),
        [numbered(5..20), numbered(15..20)]
    );
    assert!(
        ["north", "south"].iter().all(|server| sim
            .head(server, "b@north")
            .committed
            .life
            .is_none())
    );
}

#[test]
fn a_limit_on_size_gives_back_the_space_and_waits_for_a_follower() {
    let mut sim = pair(1);
    limit(&mut sim, "north", None, Some(500_000));
    sim.kill("south");
    one_by_one(&mut sim, "north", "a@north", (0..40).map(|n| noise(n, 100_000)));
    one_by_one(&mut sim, "north", "b@north", (50..60).map(|n| noise(n, 100_000)));
    assert!(bytes_at_rest(&mut sim, "north") > 5_000_000);
    let held = sim.status("north").held_trims;
    assert_eq!(
        (held[0].stream.to_string(), held[0].follower.clone(), held.len()),
        ("a@north".into(), "south".parse().ok(), 1)
    );

    sim.heal_and_settle();
    assert_eq!(["a@north", "b@north"].map(|stream| sim.head("north", stream).floor()), [36, 0]);
    assert!(
        bytes_at_rest(&mut sim, "north") < 1_600_000 && sim.status("north").held_trims.is_empty()
    );
    assert_eq!(sim.committed("south", "a@north").len(), 40);
}

#[test]
fn a_limit_on_age_trims_a_copy_too_and_only_there() {
    let mut sim = pair(1);
    limit(&mut sim, "south", Some(100 * SECOND), None);
    sim.configure("south", |settings| settings.keep_recent = 2);
    one_by_one(&mut sim, "north", "a@north", numbered(0..10));
    sim.run_for(60 * SECOND);
    one_by_one(&mut sim, "north", "a@north", numbered(10..20));
    sim.run_for(60 * SECOND);
    assert_eq!(sim.committed("south", "a@north"), numbered(10..20));
    sim.run_for(60 * SECOND);
    assert!(sim.committed("south", "a@north").is_empty());
    sim.append("north", "a@north", ["20"]);
    sim.run_for(SECOND);
    assert_eq!(
        ["north", "south"].map(|server| sim.committed(server, "a@north")),
        [numbered(0..21), numbered(20..21)]
    );
}

#[test]
fn a_follower_from_now_gets_what_comes_after_its_first_link_and_shows_no_gap() {
    let mut sim = pair(1);
    sim.kill("south");
    one_by_one(&mut sim, "north", "a@north", numbered(0..10));
    sim.configure_peer("south", "north", |peer| peer.follow_from_now = true);
    sim.heal_and_settle();
    assert_eq!((sim.version("south", "a@north"), sim.committed("south", "a@north").len()), (10, 0));

    sim.power_cut("south");
    sim.configure_peer("north", "south", |peer| {
        peer.grants.read.push("unrelated".parse().unwrap())
    });
    one_by_one(&mut sim, "north", "a@north", numbered(10..15));
    one_by_one(&mut sim, "north", "new@north", numbered(20..25));
    sim.heal_and_settle();
    assert_eq!(
        ["a@north", "new@north"].map(|stream| sim.committed("south", stream)),
        [numbered(10..15), numbered(20..25)]
    );
    assert!(sim.head("south", "a@north").gaps().is_empty());
}

#[test]
fn history_from_before_a_queued_start_is_not_taken_for_a_fork() {
    let mut sim = pair(1);
    sim.kill("south");
    one_by_one(&mut sim, "north", "a@north", numbered(0..10));
    sim.configure_peer("south", "north", |peer| peer.follow_from_now = true);
    sim.start("south");
    sim.input("south", Input::Pause(true));
    sim.run_for(10 * SECOND);
    assert_eq!((sim.version("south", "a@north"), sim.status("south").inbound.deltas), (0, 1));

    sim.configure_peer("south", "north", |peer| peer.follow_from_now = false);
    sim.run_for(10 * SECOND);
    one_by_one(&mut sim, "north", "a@north", numbered(10..12));
    sim.heal_and_settle();
    assert_eq!(sim.status("south").broken, []);
    assert_eq!(sim.version("south", "a@north"), 12);
}

#[test]
fn a_trim_is_answered_while_a_rule_keeps_trimming_another_stream() {
    let mut sim = Sim::seeded(1, &["north"]);
    limit(&mut sim, "north", None, Some(2000));
    sim.configure("north", |settings| settings.untrimmed_bytes = 8000);
    sim.append("north", "b@north", numbered(0..10));
    let mut ticket = None;
    for number in 0..200 {
        sim.submit_all("north", [append("a@north", &noise(number, 1000))]);
        sim.run_for(Duration::from_micros(500));
        if number == 100 {
            ticket = Some(sim.begin_trimming("north", "b@north", 5, false));
        }
    }
    assert!(sim.reply(ticket.unwrap()).is_some());
}
