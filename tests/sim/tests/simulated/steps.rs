//! Simulator tests of the eight steps that a delta (one write) takes, as `docs/protocol.md` lists
//! them: from its origin, the server that accepts it, through the host, which orders its stream, to
//! the commit at a follower, which copies the stream. The steps must come in order, and a power cut
//! after any step must lose and repeat nothing.

use std::time::Duration;

use tidepost_replicator::protocol::{Input, Reply};
use tidepost_replicator::{Event, Exit, Queue, Step};
use tidepost_sim::{PathState, Sim, append, append_only, patterns};

use crate::{SECOND, numbered, outcome, pair};

const STEPS: [(&str, Step); 8] = [
    ("south", Step::Queued),
    ("north", Step::Admitted),
    ("north", Step::Applied),
    ("north", Step::Sent),
    ("south", Step::Held),
    ("south", Step::Tentative),
    ("north", Step::HostCommitted),
    ("south", Step::FollowerCommitted),
];

/// A pair whose host takes so long to commit that the follower is always at step 6 before it.
fn pair_with_a_slow_host(seed: u64) -> Sim {
    let mut sim = pair(seed);
    sim.set_commits_on_arrival(false);
    sim.set_sync_time("north", Duration::from_secs(5));
    sim
}

fn has_reported(sim: &Sim, server: &str, step: Step) -> bool {
    sim.events(server).any(|(_, event)| *event == Event::Step(step))
}

#[test]
fn a_delta_takes_the_eight_steps_in_order() {
    let mut sim = pair_with_a_slow_host(1);
    sim.append("south", "notes@north", ["a"]);
    for (n, (server, step)) in STEPS.into_iter().enumerate() {
        sim.run_until("the next step", |sim| has_reported(sim, server, step));
        if step == Step::Tentative {
            assert_eq!(sim.with_tentative("south", "notes@north"), ["a"]);
            assert!(sim.committed("south", "notes@north").is_empty());
            assert_eq!(sim.status("south").inbound.deltas, 1);
        }
        // Steps 2 to 4 follow each other with no wait, and so do steps 5 and 6.
        let next_wait = [1, 4, 4, 4, 6, 6, 7, 8][n];
        assert!(
            STEPS[next_wait..].iter().all(|(server, later)| !has_reported(&sim, server, *later)),
            "after {step:?}"
        );
    }
    assert_eq!(sim.committed("south", "notes@north"), ["a"]);
}

/// A plain pair must not pay for relays, recovery or retention with every record.
#[test]
fn a_single_record_costs_each_side_few_rows() {
    let mut sim = pair(1);
    for _ in 0..2 {
        outcome(&mut sim, "south", append("notes@north", "first"));
    }
    sim.run_for(5 * SECOND);
    let rows_read = |sim: &Sim| ["south", "north"].map(|server| sim.rows_read(server));
    let before = rows_read(&sim);
    outcome(&mut sim, "south", append_only("notes@north", "a"));
    sim.run_for(5 * SECOND);
    let [origin, host] = [0, 1].map(|side| rows_read(&sim)[side] - before[side]);
    assert!(origin <= 16 && host <= 13, "the origin read {origin} rows and the host {host}");
}

#[test]
fn a_power_cut_of_either_side_after_any_step_loses_and_repeats_nothing() {
    // The long record goes to a segment, and the others stay in rows.
    let texts = ["a".into(), "b".repeat(100_000), "c".into()];
    for (server, step) in STEPS {
        for victim in ["north", "south"] {
            for seed in 0..8 {
                let mut sim = if seed % 2 == 0 { pair(seed) } else { pair_with_a_slow_host(seed) };
                let texts = &texts[..if seed % 4 < 2 { 3 } else { 1 }];
                sim.power_cut_after(server, step, victim);
                let tickets =
                    sim.submit_all("south", texts.iter().map(|text| append("notes@north", text)));
                sim.run_until("the power cut", |sim| !sim.is_running(victim));
                assert!(
                    tickets
                        .iter()
                        .all(|ticket| matches!(sim.reply(*ticket), Some(Reply::Receipt(_))))
                );
                sim.start(victim);
                sim.append("south", "notes@north", ["after"]);
                sim.heal_and_settle();

                let expected = [texts, &["after".into()]].concat();
                for reader in ["north", "south"] {
                    assert!(
                        sim.committed(reader, "notes@north") == expected,
                        "{victim} cut after {step:?}, seed {seed}"
                    );
                    assert!(sim.queued(reader).is_empty() && sim.status(reader).broken.is_empty());
                }
                assert_eq!(sim.status(victim).last_exit, Some(Exit::Crash));
            }
        }
    }
}

/// Leaves the appends in the inbound FIFO of a stopped north. south has them all as tentative:
/// applied, and not known to be committed.
fn die_before_committing(sim: &mut Sim, appends: &[(&str, &str, &str)]) {
    sim.input("north", Input::Pause(true));
    for (n, (server, stream, text)) in (1..).zip(appends) {
        sim.append(server, stream, [text]);
        sim.run_until("its entry", |sim| sim.status("north").inbound.deltas == n);
    }
    sim.run_for(Duration::from_secs(1));
    sim.set_sync_time("north", Duration::from_secs(3600));
    sim.input("north", Input::Pause(false));
    sim.run_until("step 6", |sim| sim.status("south").inbound.deltas == appends.len() as u64);
    sim.run_for(Duration::from_millis(100));
    sim.power_cut_before_the_commit("north");
    sim.set_sync_time("north", Duration::from_millis(3));
}

#[test]
fn a_host_that_dies_before_committing_replays_the_same_history() {
    let mut sim = pair(7);
    die_before_committing(
        &mut sim,
        &[("south", "notes@north", "a"), ("north", "notes@north", "b")],
    );
    sim.power_cut("south");
    sim.start("south");
    assert_eq!(
        sim.with_tentative("south", "notes@north"),
        ["a", "b"],
        "it rebuilds them from its FIFO"
    );
    assert!(sim.committed("south", "notes@north").is_empty());

    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "notes@north"), ["a", "b"]);
    assert!(sim.events("south").any(|(_, event)| matches!(event, Event::Duplicates { .. })));
    assert!(sim.status("south").broken.is_empty());
}

#[test]
fn a_host_that_replays_in_another_order_breaks_that_stream_and_no_other() {
    let mut sim = pair(7);
    sim.append("south", "notes@north", ["before"]);
    sim.heal_and_settle();
    let appends = [
        ("south", "other@north", "x"),
        ("south", "notes@north", "a"),
        ("north", "notes@north", "b"),
    ];
    die_before_committing(&mut sim, &appends);
    sim.tamper("north", |store| {
        let front = store.host_fifo().start;
        let entries = [0, 1, 2].map(|n| store.host_entry(front + n).unwrap());
        entries.iter().for_each(|entry| store.host().dequeue_at_host(entry));
        [0, 2, 1].into_iter().for_each(|n| store.host().push_host_entry(&entries[n]));
    });
    sim.start("north");
    sim.append("south", "other@north", ["y"]);
    sim.append("south", "notes@north", ["c"]);
    sim.heal_and_settle();

    assert_eq!(sim.committed("north", "notes@north"), ["before", "b", "a", "c"]);
    assert_eq!(sim.status("south").broken, ["notes@north".parse().unwrap()]);
    assert_eq!(
        sim.with_tentative("south", "notes@north"),
        ["before"],
        "it serves what it had committed"
    );
    assert_eq!(sim.committed("south", "other@north"), ["x", "y"]);

    sim.power_cut("south");
    sim.heal_and_settle();
    assert_eq!(sim.status("south").broken, ["notes@north".parse().unwrap()]);
}

#[test]
fn tentative_deltas_that_the_host_no_longer_grants_are_discarded() {
    let mut sim = pair(3);
    die_before_committing(
        &mut sim,
        &[("north", "secret@north", "s"), ("north", "notes@north", "a")],
    );
    sim.configure_peer("north", "south", |peer| peer.grants.read = patterns(&["notes"]));
    sim.heal_and_settle();
    assert!(sim.with_tentative("south", "secret@north").is_empty());
    assert_eq!(sim.committed("south", "notes@north"), ["a"]);
}

#[test]
fn a_host_that_died_before_its_notice_blocks_no_other_host() {
    let mut sim = Sim::seeded(5, &["north", "south", "east"]);
    sim.heal_and_settle();
    die_before_committing(&mut sim, &[("north", "notes@north", "a")]);
    sim.append("east", "notes@east", ["e"]);
    sim.run_until("east's delta", |sim| sim.committed("south", "notes@east") == ["e"]);
    assert!(sim.committed("south", "notes@north").is_empty());
}

#[test]
fn a_pause_stops_applying_across_a_restart_while_queueing_and_acking_go_on() {
    let mut sim = pair(2);
    sim.input("south", Input::Pause(true));
    sim.append("north", "notes@north", numbered(0..5));
    sim.append("north", "notes@south", numbered(0..3));
    sim.run_for(Duration::from_secs(60));
    assert_eq!(sim.peer_status("north", "south").outbound.deltas, 0);
    assert_eq!(sim.peer_status("north", "south").unsettled.deltas, 3);
    assert_eq!(sim.peer_status("north", "south").follower_lag.deltas, 5);
    assert!(
        sim.events("north").any(|(_, event)| matches!(event, Event::Retransmitted { .. })),
        "notices are resent"
    );

    sim.cut("north", "south", PathState::Refusing);
    sim.power_cut("south");
    sim.start("south");
    sim.run_for(Duration::from_secs(60));
    assert!(
        sim.with_tentative("south", "notes@north").is_empty()
            && sim.committed("south", "notes@south").is_empty()
    );
    assert_eq!(sim.queued("south").iter().filter(|delta| delta.queue == Queue::Inbound).count(), 8);

    sim.input("south", Input::Pause(false));
    sim.run_until("the drain, with the host away", |sim| sim.status("south").inbound.deltas == 0);
    assert_eq!(sim.committed("south", "notes@north"), numbered(0..5));
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", "notes@south"), numbered(0..3));
}
