//! Simulator tests of a host with a small disk and a retention rule, which has passed several times
//! its disk's size and then loses its data. It must recover in the room that it ran in.
//!
//! North is the host. South and east have roomy disks and no rule.

use std::time::Duration;

use tidepost_replicator::RetentionRule;
use tidepost_sim::{Sim, noise};

use crate::{SECOND, one_by_one, trio};

const DISK: u64 = 8 << 20;
const RECORD: u64 = 50_000;
/// The number of records that make three times the disk's size.
const RECORDS: u64 = 3 * DISK / RECORD;
/// The number of records that the rule keeps.
const KEPT: u64 = 10;

fn record(number: u64) -> String {
    noise(number, RECORD as usize)
}

fn with_rule(max_bytes: Option<u64>, max_age: Option<Duration>) -> Sim {
    let mut sim = trio();
    let mut rule = RetentionRule::new("*".parse().unwrap());
    rule.max_bytes = max_bytes;
    rule.max_age = max_age;
    sim.configure("north", |settings| settings.retention = vec![rule]);
    sim
}

fn with_size_rule() -> Sim {
    with_rule(Some(KEPT * RECORD + RECORD / 2), None)
}

/// North loses its data, and recovers on a disk of [`DISK`] bytes.
fn recover_on_small_disk(sim: &mut Sim) {
    sim.wipe("north");
    sim.fill_disk("north", Some(DISK));
    for server in ["north", "south", "east"] {
        sim.start(server);
    }
    sim.run_until("north is recovering", |sim| sim.status("north").recovering.is_some());
    sim.run_until("north has recovered", |sim| sim.status("north").recovering.is_none());
    sim.run_until("all queues are empty", Sim::queues_are_empty);
    sim.run_for(5 * SECOND);
}

fn newest(count: u64) -> Vec<String> {
    (RECORDS - count..RECORDS).map(record).collect()
}

#[test]
fn history_of_three_times_the_disk_comes_back_from_a_follower() {
    let mut sim = with_size_rule();
    one_by_one(&mut sim, "north", "a@north", (0..RECORDS).map(record));
    sim.heal_and_settle();
    recover_on_small_disk(&mut sim);
    assert!(sim.committed("north", "a@north") == newest(KEPT));
    sim.heal_and_settle();
}

#[test]
fn history_that_is_too_old_for_its_rule_goes_as_it_comes_back() {
    let mut sim = with_rule(None, Some(3600 * SECOND));
    one_by_one(&mut sim, "north", "a@north", (0..RECORDS - KEPT).map(record));
    sim.run_for(4000 * SECOND);
    one_by_one(&mut sim, "north", "a@north", newest(KEPT));
    sim.heal_and_settle();
    recover_on_small_disk(&mut sim);
    assert!(sim.committed("north", "a@north") == newest(KEPT));
    sim.heal_and_settle();
}

#[test]
fn deltas_that_come_back_from_their_origin_keep_their_ages() {
    let mut sim = with_rule(None, Some(3600 * SECOND));
    for peer in ["south", "east"] {
        sim.configure_peer(peer, "north", |north| north.follow.clear());
    }
    for text in ["old", "young"] {
        sim.append("south", "a@north", [text]);
        sim.run_for(1500 * SECOND);
    }
    recover_on_small_disk(&mut sim);
    assert_eq!(sim.committed("north", "a@north"), ["old", "young"]);
    sim.run_for(1000 * SECOND);
    assert_eq!(sim.committed("north", "a@north"), ["young"]);
}

#[test]
fn a_follower_that_was_behind_still_gets_every_record_of_every_stream() {
    let mut sim = with_size_rule();
    let streams = ["a@north", "b@north", "c@north"];
    for number in 0..RECORDS {
        if number == RECORDS - 3 * KEPT - 24 {
            sim.heal_and_settle();
            sim.kill("east");
        }
        sim.append("north", streams[number as usize % 3], [record(number)]);
    }
    sim.run_for(5 * SECOND);
    recover_on_small_disk(&mut sim);
    sim.heal_and_settle();
    for stream in streams {
        assert!(sim.committed("east", stream) == sim.committed("south", stream), "{stream}");
    }
}

#[test]
fn deltas_that_two_origins_have_kept_come_back_in_their_old_order() {
    let mut sim = with_size_rule();
    for origin in ["south", "east"] {
        sim.configure_peer(origin, "north", |peer| peer.follow.clear());
        // Such an origin is not told of trims, and so keeps every record.
        sim.offer(origin, None);
        sim.kill(origin);
    }
    sim.heal_and_settle();
    for number in 0..RECORDS {
        let origin = if number % 3 == 0 { "east" } else { "south" };
        sim.append(origin, "a@north", [record(number)]);
        sim.run_until("it has committed", |sim| sim.version("north", "a@north") > number);
    }
    sim.heal_and_settle();
    let before = sim.head("north", "a@north").state;
    recover_on_small_disk(&mut sim);
    assert_eq!(sim.head("north", "a@north").state, before);
    assert!(sim.committed("north", "a@north") == newest(KEPT));
    assert!(sim.queued("north").is_empty());
}

#[test]
fn kept_deltas_that_every_rule_has_trimmed_become_no_dead_letters() {
    let mut sim = with_size_rule();
    let rules = sim.core("north").settings().retention.clone();
    for follower in ["south", "east"] {
        sim.configure(follower, |settings| settings.retention = rules.clone());
    }
    sim.offer("south", None);
    sim.kill("south");
    sim.heal_and_settle();
    one_by_one(&mut sim, "south", "a@north", (0..RECORDS).map(record));
    sim.heal_and_settle();
    recover_on_small_disk(&mut sim);
    assert!(sim.committed("north", "a@north") == newest(KEPT));
    assert!(sim.queued("north").is_empty());
}

#[test]
fn the_status_counts_what_is_back_and_what_is_to_come() {
    let mut sim = trio();
    one_by_one(&mut sim, "north", "a@north", (0..100).map(record));
    sim.heal_and_settle();
    sim.kill("east");
    sim.wipe("north");
    sim.start("north");
    let progress = |sim: &Sim| sim.status("north").recovering.unwrap().progress;
    sim.run_until("some is back", |sim| progress(sim).deltas_back > 0);
    let midway = progress(&sim);
    assert!(midway.deltas_left > 0 && midway.deltas_back + midway.deltas_left == 100, "{midway:?}");
    sim.run_until("all is back", |sim| progress(sim).deltas_left == 0);
    assert_eq!(progress(&sim).bytes_back / RECORD, 100);
}

#[test]
fn a_recovering_server_trims_its_copies_as_usual() {
    let mut sim = with_size_rule();
    sim.kill("east");
    sim.wipe("north");
    sim.start("north");
    one_by_one(&mut sim, "south", "a@south", (RECORDS - 2 * KEPT..RECORDS).map(record));
    sim.run_for(60 * SECOND);
    assert!(sim.status("north").recovering.is_some());
    assert!(sim.committed("north", "a@south") == newest(KEPT));
}
