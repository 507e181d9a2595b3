//! Simulator tests that step a server's wall clock by years, either way. Ages, retention times and
//! times to live must not change with the step; only an expiry at a fixed time follows the wall
//! clock.

use std::time::Duration;

use tidepost_replicator::RetentionRule;
use tidepost_replicator::protocol::Input;
use tidepost_sim::{PathState, Sim, YEAR, append};
use tidepost_wire::{Expiry, Timestamp};

use crate::expiry::{create, exists};
use crate::{SECOND, pair};

const NOTES: &str = "notes@north";
const MINUTE: Duration = Duration::from_secs(60);
const BOTH: [&str; 2] = ["north", "south"];

fn year(number: u32) -> Timestamp {
    Timestamp(0).after((number - 1970) * YEAR)
}

/// Runs a test for a step in each direction, with each way of stopping the server and with none.
/// `begin` runs before the step, and `check` after it.
fn across_steps(begin: impl Fn(&mut Sim), check: impl Fn(&mut Sim)) {
    let stops: [fn(&mut Sim, &str); 4] = [|_, _| {}, Sim::stop, Sim::kill, Sim::power_cut];
    for (from, to) in [(1970, 2030), (2060, 1970)] {
        for stop in stops {
            let mut sim = pair(1);
            BOTH.iter().for_each(|server| sim.set_wall_clock(server, year(from)));
            begin(&mut sim);
            sim.run_for(2 * SECOND);
            for server in BOTH {
                stop(&mut sim, server);
                sim.set_wall_clock(server, year(to));
                sim.start(server);
            }
            check(&mut sim);
        }
    }
}

fn keep_for(sim: &mut Sim, server: &str, max_age: Duration) {
    let mut rule = RetentionRule::new("*".parse().unwrap());
    rule.max_age = Some(max_age);
    sim.configure(server, |settings| settings.retention = vec![rule]);
}

#[test]
fn max_age_keep_sent_and_a_time_to_live_end_on_time() {
    let left = |sim: &Sim| {
        let records = BOTH.map(|server| !sim.committed(server, NOTES).is_empty());
        [
            records[0],
            records[1],
            sim.peer_status("south", "north").kept.deltas > 0,
            exists(sim, "brief@north"),
        ]
    };
    let begin = |sim: &mut Sim| {
        BOTH.iter().for_each(|server| keep_for(sim, server, 10 * MINUTE));
        sim.configure("south", |settings| settings.keep_sent = 10 * MINUTE);
        sim.append("south", NOTES, ["a"]);
        create(sim, "north", "brief@north", Expiry::Idle { seconds: 600 });
    };
    across_steps(begin, |sim| {
        sim.run_for(9 * MINUTE + 50 * SECOND);
        assert_eq!(left(sim), [true; 4]);
        sim.run_for(20 * SECOND);
        assert_eq!(left(sim), [false; 4]);
    });
}

#[test]
fn every_queue_gives_its_true_age() {
    let begin = |sim: &mut Sim| {
        sim.append("north", NOTES, ["for a follower that is away"]);
        sim.cut("north", "south", PathState::Refusing);
        sim.append("north", NOTES, ["so is this"]);
        sim.append("south", NOTES, ["outbound"]);
        sim.input("north", Input::Pause(true));
        sim.submit("north", append(NOTES, "inbound"));
    };
    across_steps(begin, |sim| {
        sim.run_for(10 * MINUTE);
        BOTH.iter().for_each(|server| sim.input(server, Input::Retry(None)));
        let ages = [
            sim.status("north").inbound.oldest,
            sim.peer_status("north", "south").follower_lag.oldest,
            sim.peer_status("south", "north").outbound.oldest,
            Some(sim.queued("north")[0].age),
            Some(sim.queued("south")[0].age),
            Some(sim.status("north").time.since(sim.status("north").started_at)),
        ];
        let since_the_start = 10 * MINUTE - SECOND..12 * MINUTE;
        assert!(ages.iter().all(|age| since_the_start.contains(&age.unwrap())), "{ages:?}");
    });
}

#[test]
fn a_fixed_time_to_expire_follows_the_wall_clock() {
    for is_restarted in [false, true] {
        let mut sim = pair(1);
        sim.set_wall_clock("north", year(2030));
        create(&mut sim, "north", "soon@north", Expiry::At(year(2030).after(MINUTE)));
        create(&mut sim, "north", "later@north", Expiry::At(year(2040)));
        sim.set_wall_clock("north", year(1970));
        sim.run_for(10 * MINUTE);
        assert!(exists(&sim, "soon@north"));

        if is_restarted {
            sim.power_cut("north");
        }
        sim.set_wall_clock("north", year(2040));
        sim.start("north");
        sim.run_for(MINUTE + SECOND);
        assert!(!exists(&sim, "soon@north") && !exists(&sim, "later@north"));
    }
}

#[test]
fn an_age_ends_on_a_machine_that_is_idle_and_always_loses_its_power_and_its_time() {
    let mut sim = pair(1);
    keep_for(&mut sim, "north", 60 * MINUTE);
    sim.append("north", NOTES, ["a"]);
    for boot in 0..20 {
        assert!(boot > 11 || sim.committed("north", NOTES) == ["a"]);
        sim.run_for(5 * MINUTE);
        sim.power_cut("north");
        sim.set_wall_clock("north", year(1970));
        sim.start("north");
    }
    assert!(sim.committed("north", NOTES).is_empty());
}

#[test]
fn time_for_which_only_the_server_was_stopped_counts() {
    let mut sim = pair(1);
    sim.cut("north", "south", PathState::Refusing);
    sim.append("south", NOTES, ["a"]);
    sim.stop("south");
    sim.run_for(60 * MINUTE);
    sim.start("south");
    assert_eq!(sim.queued("south")[0].age.as_secs(), 3600);
}

#[test]
fn a_server_behind_a_relay_is_heard_after_each_boot_in_1970() {
    let mut sim = Sim::line(1, &["ship", "port", "home"]);
    sim.set_wall_clock("ship", year(2030));
    for boot in 0..10 {
        sim.append("ship", "log@home", [boot.to_string()]);
        sim.run_for(50 * SECOND);
        assert_eq!(sim.version("ship", "log@home"), boot + 1);
        assert!(sim.peer_status("home", "ship").heard < Some(20 * SECOND));
        sim.power_cut("ship");
        sim.set_wall_clock("ship", year(1970));
        sim.start("ship");
    }
}
