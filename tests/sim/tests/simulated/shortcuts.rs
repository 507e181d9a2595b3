//! Simulator tests of the shortcuts that make a single write cheap. A write that finds the inbound
//! queue (the FIFO) empty commits in the transaction that queues it, and a server with many peers
//! works only on those that a write concerns.

use std::time::Duration;

use tidepost_replicator::{Event, Step};
use tidepost_sim::{Sim, append, change, patterns};
use tidepost_wire::Change;

use crate::{SECOND, numbered, outcome, pair};

/// Far less than the time after which a server looks at its sleeping peers anyway.
const AT_ONCE: Duration = Duration::from_millis(100);

fn times_of(sim: &Sim, server: &str, step: Step) -> Vec<Duration> {
    let steps = sim.events(server).filter(|(_, event)| **event == Event::Step(step));
    steps.map(|(time, _)| time).collect()
}

#[test]
fn a_lone_write_takes_one_sync_at_its_host() {
    let mut sim = pair(1);
    outcome(&mut sim, "north", append("a@north", "first"));
    sim.run_for(5 * SECOND);
    let before = sim.status("north").syncs;
    sim.append("north", "a@north", ["second"]);
    sim.run_for(AT_ONCE);
    assert_eq!(sim.committed("south", "a@north"), ["first", "second"]);
    assert_eq!(sim.status("north").syncs, before + 1);
}

#[test]
fn a_follower_is_sent_nothing_that_a_power_cut_at_the_host_could_change() {
    let mut sim = pair(1);
    sim.set_sync_time("north", 100 * SECOND);
    sim.append("south", "a@north", ["once"]);
    sim.run_until("the apply", |sim| !times_of(sim, "north", Step::Applied).is_empty());
    sim.run_for(AT_ONCE);
    assert!(times_of(&sim, "north", Step::Admitted).is_empty(), "the sync has ended too soon");
    assert!(sim.with_tentative("south", "a@north").is_empty());

    sim.power_cut_before_the_commit("north");
    sim.set_sync_time("north", Duration::from_millis(1));
    sim.heal_and_settle();
    assert_eq!(sim.committed("south", "a@north"), ["once"]);
}

#[test]
fn a_write_that_ends_or_replaces_a_stream_is_on_disk_before_it_is_applied() {
    let mut sim = pair(1);
    sim.set_sync_time("north", SECOND);
    let is_applied_first = |sim: &mut Sim, submission| {
        outcome(sim, "south", submission);
        times_of(sim, "north", Step::Applied).last() < times_of(sim, "north", Step::Admitted).last()
    };
    assert!(is_applied_first(&mut sim, append("a@north", "old")));
    assert!(!is_applied_first(&mut sim, change("a@north", Change::Delete)));
    assert!(!is_applied_first(&mut sim, append("a@north", "new")));
    assert!(is_applied_first(&mut sim, append("a@north", "more")));
}

/// The servers `hub`, `relay` and this many sites, each with streams of its own at the hub. The sites
/// reach the hub through the relay if `is_relayed`, and otherwise directly.
fn hub_with(sites: usize, is_relayed: bool) -> Sim {
    let sites: Vec<_> = (0..sites).map(|n| format!("site{n}")).collect();
    let servers: Vec<_> =
        ["hub", "relay"].into_iter().chain(sites.iter().map(String::as_str)).collect();
    let mut sim = Sim::apart(1, &servers);
    sim.link("hub", "relay");
    for site in &sites {
        if is_relayed {
            sim.link(site, "relay");
            sim.route(&[site, "relay", "hub"]);
        } else {
            sim.befriend(site, "hub");
            sim.link(site, "hub");
        }
        sim.configure_peer("hub", site, |it| it.grants.read = patterns(&[&format!("{site}/*")]));
    }
    sim.heal_and_settle();
    sim
}

#[test]
fn a_hub_reads_no_more_rows_for_a_write_when_it_has_more_idle_peers() {
    let [fewer, more] = [16, 32].map(|sites| {
        let mut sim = hub_with(sites, false);
        let before = sim.rows_read("hub");
        for text in numbered(0..50) {
            outcome(&mut sim, "site3", append("site3/log@hub", &text));
        }
        sim.run_for(SECOND);
        sim.rows_read("hub") - before
    });
    assert!(more < fewer + fewer / 4, "{fewer} rows with 16 sites, and {more} with 32");
}

#[test]
fn a_sleeping_peer_gets_its_history_and_its_outcomes_at_once() {
    for is_relayed in [false, true] {
        let mut sim = hub_with(16, is_relayed);
        for (n, text) in numbered(0..20).iter().enumerate() {
            // The writes fall at all points between two sweeps.
            sim.run_for(Duration::from_millis(1013));
            let writer = ["hub", "site3"][n % 2];
            sim.append(writer, "site3/log@hub", [text]);
            sim.run_for(AT_ONCE);
            assert_eq!(
                sim.committed("site3", "site3/log@hub"),
                numbered(0..n as u32 + 1),
                "{is_relayed}"
            );
        }
    }
}
