//! Simulator tests of a cluster: one server that runs on several machines, of which the coordinator
//! (the leader) serves under a lease. Machines crash, freeze, lose disks and are cut off. A
//! replaced coordinator must acknowledge nothing, and no acknowledged write may be lost.

use std::time::Duration;

use tidepost_replicator::member::{EndReason, Request};
use tidepost_replicator::protocol::Reply;
use tidepost_replicator::{ClusterEvent, Event, MemberSettings, MemberState};
use tidepost_sim::{PathState, Sim, WITNESS, append, incompressible, noise};
use tidepost_wire::MemberName;

use crate::{MS, SECOND, count, numbered, one_by_one, pair};

const MEMBERS: [&str; 3] = ["m1", "m2", "m3"];
const LEASE: Duration = Duration::from_secs(10);
const NOTES: &str = "notes@north";

/// Makes north a cluster with the coordinator m1 and the peer south. Its stream already has the
/// record "0".
fn cluster_with(members: &[&str], change: impl Fn(&mut MemberSettings)) -> Sim {
    let mut sim = pair(1);
    sim.append("north", NOTES, ["0"]);
    sim.make_cluster("north", members, change);
    sim.heal_cluster();
    assert_eq!((sim.coordinator().as_deref(), sim.in_sync().len()), (Some("m1"), members.len()));
    sim
}

fn cluster() -> Sim {
    cluster_with(&MEMBERS, |_| {})
}

/// Ends all faults, and requires that both servers have exactly these records.
fn assert_holds(mut sim: Sim, records: std::ops::Range<u32>) {
    sim.heal_cluster();
    sim.dissolve_cluster();
    sim.heal_and_settle();
    assert_eq!(
        [sim.committed("north", NOTES), sim.committed("south", NOTES)],
        [(); 2].map(|()| numbered(records.clone()))
    );
}

fn rebuilds(sim: &Sim, member: &str) -> usize {
    count(sim, member, |event| *event == Event::Cluster(ClusterEvent::Rebuilt))
}

fn isolate(sim: &mut Sim, member: &str, from: &[&str]) {
    from.iter().for_each(|other| sim.path(member, other).state = PathState::Swallowing);
}

fn state(sim: &Sim, member: &str) -> MemberState {
    sim.member_status(member).unwrap().state
}

#[test]
fn the_first_standby_takes_over_within_a_second_of_the_lease_and_the_peer_goes_on() {
    let mut sim = cluster();
    let first = sim.role().roster()[1].to_string();
    sim.append("south", NOTES, numbered(1..50));
    sim.run_for(12 * MS);
    sim.wipe_member("m1");
    let lost_at = sim.now();
    assert_eq!(sim.next_coordinator("m1"), first);
    sim.append("south", NOTES, numbered(50..60));
    sim.run_until("the commits", |sim| sim.version("south", NOTES) == 60);
    assert!(
        (LEASE / 2..LEASE + SECOND).contains(&(sim.now() - lost_at)),
        "{:?}",
        sim.now() - lost_at
    );
    assert_holds(sim, 0..60);
}

#[test]
fn a_coordinator_whose_clock_stands_still_is_replaced_and_acknowledges_nothing() {
    let mut sim = cluster();
    sim.set_clock_pace("m1", 0.001);
    isolate(&mut sim, "m1", &["m2", "m3", WITNESS]);
    let next = sim.next_coordinator("m1");
    sim.append(&next, NOTES, ["1"]);
    assert!(sim.is_running("m1"), "it still takes itself for the coordinator");
    let ticket = sim.submit_all("m1", [append(NOTES, "from the past")])[0];
    sim.run_for(60 * SECOND);
    sim.heal_cluster();
    assert!(!matches!(sim.reply(ticket), Some(Reply::Receipt(_))));
    assert_eq!(rebuilds(&sim, "m1"), 0, "it was ahead, and only had to take that back");
    assert_holds(sim, 0..2);
}

#[test]
fn the_standbys_take_over_from_a_coordinator_that_reaches_only_the_role_log() {
    let mut sim = cluster();
    isolate(&mut sim, "m1", &["m2", "m3"]);
    sim.submit_all("m1", [append(NOTES, "never acknowledged")]);
    sim.run_for(2 * LEASE);
    let next = sim.coordinator().unwrap();
    assert_ne!(next, "m1");
    sim.append(&next, NOTES, ["1"]);
    assert!(matches!(sim.ends("m1")[..], [EndReason::CutOff(_)]));

    let epoch = sim.role().lease().unwrap().tenure;
    sim.run_for(10 * LEASE);
    assert_eq!(sim.role().lease().unwrap().tenure, epoch, "the role does not go back");
    assert_holds(sim, 0..2);
}

#[test]
fn a_coordinator_that_is_filling_another_member_keeps_the_role_from_a_standby_that_is_cut_off() {
    let mut sim = cluster();
    sim.wipe_member("m3");
    one_by_one(&mut sim, "m1", NOTES, numbered(1..100));
    isolate(&mut sim, "m2", &["m1", "m3"]);
    sim.set_sync_time("m3", 2 * LEASE);
    sim.start("m3");
    sim.run_for(4 * LEASE);
    sim.set_sync_time("m3", MS);
    sim.run_until("the new set", |sim| sim.in_sync() == ["m1", "m3"]);
    assert_eq!(sim.ends("m1"), []);
    assert_holds(sim, 0..100);
}

#[test]
fn large_writes_that_delay_every_renewal_past_a_short_lease_cause_no_failover() {
    let mut sim = cluster_with(&MEMBERS, |member| member.lease = SECOND);
    let tenure = sim.role().lease().unwrap().tenure;
    // Each write holds up the heartbeats behind it for longer than the lease.
    for standby in ["m2", "m3"] {
        sim.path("m1", standby).bytes_per_s = 300_000;
    }
    sim.path("m1", WITNESS).delay = 600 * MS;
    for _ in 0..3 {
        let ticket = sim.submit_all("m1", [append("bulk@north", &"x".repeat(500_000))])[0];
        sim.run_until("the receipt", |sim| sim.reply(ticket).is_some() || !sim.is_running("m1"));
        assert_eq!(sim.ends("m1"), []);
    }
    assert_eq!(sim.role().lease().unwrap().tenure, tenure);
    assert_holds(sim, 0..1);
}

#[test]
fn a_stall_of_all_members_at_once_causes_no_failover() {
    let mut sim = cluster_with(&MEMBERS, |member| member.lease = SECOND);
    let tenure = sim.role().lease().unwrap().tenure;
    sim.freeze("m1", 2100 * MS);
    ["m2", "m3"].into_iter().for_each(|standby| sim.freeze(standby, 2000 * MS));
    sim.run_for(10 * SECOND);
    assert_eq!((sim.role().lease().unwrap().tenure, sim.ends("m1")), (tenure, vec![]));
    sim.append("m1", NOTES, ["1"]);
    assert_holds(sim, 0..2);
}

#[test]
fn a_steady_cluster_writes_nothing_to_the_role_log() {
    for lease in [SECOND, LEASE] {
        let mut sim = cluster_with(&MEMBERS, |member| member.lease = lease);
        let position = sim.role().position();
        one_by_one(&mut sim, "m1", NOTES, numbered(1..20));
        sim.run_for(20 * lease);
        assert_eq!(sim.role().position(), position);

        sim.kill("m3");
        sim.run_for(lease + SECOND);
        let position = sim.role().position();
        sim.run_for(20 * lease);
        assert_eq!(sim.role().position(), position, "nor with a member that stays away");
        assert_holds(sim, 0..20);
    }
}

#[test]
fn a_member_keeps_its_promise_across_a_power_cut_and_that_deposes_the_old_coordinator() {
    let mut sim = cluster();
    sim.set_clock_pace("m1", 0.1);
    isolate(&mut sim, "m1", &["m2", "m3", WITNESS]);
    isolate(&mut sim, "m3", &[WITNESS]);
    sim.next_coordinator("m1");
    ["m2", "m3"].into_iter().for_each(|member| sim.power_cut(member));
    sim.start("m3");
    sim.path("m1", "m3").state = PathState::Open;
    sim.run_until("its end", |sim| !sim.is_running("m1"));
    assert!(
        matches!(&sim.ends("m1")[..], [EndReason::Deposed(why)] if why.starts_with("m3 follows")),
        "{:?}",
        sim.ends("m1")
    );
    assert_holds(sim, 0..1);
}

#[test]
fn a_member_is_waited_for_while_a_page_that_names_it_may_still_get_in() {
    let mut sim = cluster();
    sim.kill("m3");
    sim.run_until("the smaller set", |sim| sim.in_sync().len() == 2);
    sim.run_for(50 * MS);
    // The next page is the one that names m3.
    sim.fail_log_calls_from_the_next_page();
    sim.start("m3");
    sim.run_for(SECOND);
    sim.kill("m3");
    let ticket = sim.submit_all("m1", [append(NOTES, "1")])[0];
    sim.run_for(LEASE / 2);
    assert!(sim.reply(ticket).is_none());
    assert_holds(sim, 0..2);
}

#[test]
fn a_peer_drops_a_coordinator_of_an_older_epoch() {
    let mut sim = cluster();
    sim.set_clock_pace("m1", 0.001);
    isolate(&mut sim, "m1", &["m2", "m3", WITNESS]);
    sim.next_coordinator("m1");
    let is_refusal = |event: &Event| matches!(event, Event::Refused { reason: "old_epoch", .. });
    sim.run_until("the refusal", |sim| count(sim, "south", is_refusal) > 0);
    sim.append("south", NOTES, ["1"]);
    assert_holds(sim, 0..2);
}

#[test]
fn a_coordinator_that_was_frozen_past_its_lease_steps_down_before_it_does_anything() {
    let mut sim = cluster();
    let ticket = sim.submit_all("m1", [append(NOTES, "1")])[0];
    sim.freeze("m1", 2 * LEASE);
    sim.next_coordinator("m1");
    sim.run_for(2 * LEASE);
    assert!(sim.reply(ticket).is_none() && matches!(sim.ends("m1")[..], [EndReason::Deposed(_)]));
    // The standbys had synced the write, so it commits. A write that was not answered may, after
    // any crash.
    assert_holds(sim, 0..2);
}

#[test]
fn no_standby_takes_over_while_a_frozen_coordinator_would_still_serve_reads() {
    // The freeze comes at different times between two renewals in the role log.
    for step in 0..8 {
        let mut sim = cluster();
        sim.run_for(LEASE * step / 32);
        let frozen_at = sim.now();
        sim.freeze("m1", 2 * LEASE);
        sim.next_coordinator("m1");
        // Its last heartbeat, whose echo renewed its lease, was at most one tick before.
        let waited = sim.now() - frozen_at;
        assert!(waited >= LEASE - LEASE / 20, "{waited:?}");
    }
}

#[test]
fn writes_wait_when_the_set_cannot_shrink_and_go_on_when_a_wiped_member_has_been_rebuilt() {
    let mut sim = cluster();
    sim.kill("m3");
    sim.append("m1", NOTES, ["1"]);
    assert_eq!(sim.in_sync(), ["m1", "m2"]);
    sim.wipe_member("m2");
    let ticket = sim.submit_all("m1", [append(NOTES, "2")])[0];
    sim.run_for(120 * SECOND);
    assert!(sim.reply(ticket).is_none());
    assert_eq!(sim.member_status("m1").unwrap().waits_for, ["m2".parse().unwrap()]);
    sim.start("m2");
    sim.run_until("the receipt", |sim| matches!(sim.reply(ticket), Some(Reply::Receipt(_))));
    assert_holds(sim, 0..3);
}

#[test]
fn neither_a_wiped_member_nor_one_that_was_left_behind_takes_over() {
    let mut sim = cluster();
    sim.kill("m3");
    sim.append("m1", NOTES, ["1"]);
    sim.kill("m1");
    sim.wipe_member("m2");
    ["m2", "m3"].into_iter().for_each(|member| sim.start(member));
    sim.run_for(10 * LEASE);
    assert_eq!(sim.role().holder().unwrap().as_str(), "m1");
    assert_eq!(
        [state(&sim, "m2"), state(&sim, "m3")],
        [MemberState::Rebuilding, MemberState::Standby]
    );
    assert_holds(sim, 0..2);
}

#[test]
fn a_member_that_is_behind_replays_the_journal_unless_that_has_passed_its_cap() {
    for (journal_bytes, snapshots) in [(1 << 30, 0), (0, 1)] {
        let mut sim = cluster_with(&MEMBERS, |member| member.journal_bytes = journal_bytes);
        let before = rebuilds(&sim, "m3");
        sim.kill("m3");
        one_by_one(&mut sim, "m1", NOTES, numbered(1..100));
        // A new coordinator starts a new segment of the journal.
        sim.ask_member("m1", Request::HandOver(None)).unwrap();
        sim.run_for(5 * SECOND);
        sim.heal_cluster();
        assert_eq!((rebuilds(&sim, "m3") - before, sim.divergences("m3")), (snapshots, 0));
        assert!(
            sim.member_status("m3").unwrap().journal_bytes < 20_000,
            "what all members hold is not kept"
        );
        assert_holds(sim, 0..100);
    }
}

#[test]
fn a_snapshot_resumes_over_a_link_that_is_cut_long_before_it_could_finish() {
    let mut sim = cluster();
    sim.wipe_member("m3");
    for seed in 0..10 {
        sim.append("m1", "bulk@north", [noise(seed, 100_000)]);
    }
    let begun =
        |sim: &Sim| count(sim, "m3", |event| *event == Event::Cluster(ClusterEvent::Rebuilding));
    let before = begun(&sim);
    // The snapshot needs 10 s of this link.
    sim.path("m1", "m3").bytes_per_s = 100_000;
    sim.start("m3");
    for record in numbered(1..16) {
        sim.run_for(2 * SECOND);
        sim.cut("m1", "m3", PathState::Open);
        sim.append("m1", NOTES, [record]);
    }
    assert_eq!(begun(&sim) - before, 1);
    assert_eq!(state(&sim, "m3"), MemberState::Standby);
    assert_holds(sim, 0..16);
}

/// Stores a record at all members, and returns some of its bytes.
fn store_a_record(sim: &mut Sim) -> Vec<u8> {
    let (submission, bytes) = incompressible("old@north");
    sim.submit_all("m1", [submission]);
    sim.heal_cluster();
    bytes
}

#[test]
fn a_coordinator_mends_its_store_from_a_standby_before_it_replaces_that_with_a_snapshot() {
    let mut sim = cluster_with(&MEMBERS, |member| member.journal_bytes = 0);
    let bytes = store_a_record(&mut sim);
    sim.kill("m3");
    for member in ["m1", "m2"] {
        assert!(sim.rot_payload(member, &bytes));
    }
    ["m1", "m2"].into_iter().for_each(|member| sim.start(member));
    let coordinator = sim.next_coordinator("");
    one_by_one(&mut sim, &coordinator, NOTES, numbered(1..100));
    sim.run_for(5 * SECOND);
    let before = rebuilds(&sim, "m3");
    sim.start("m3");
    sim.run_until("the snapshot", |sim| rebuilds(sim, "m3") > before);
    assert!(sim.has_payload_with("m3", &bytes) && sim.has_payload_with(&coordinator, &bytes));
    sim.run_for(600 * SECOND);
    assert_holds(sim, 0..100);
}

#[test]
fn every_member_finds_its_own_damage_and_one_sound_standby_mends_them_all() {
    let mut sim = cluster_with(&MEMBERS, |member| member.scrub_every = 60 * SECOND);
    let bytes = store_a_record(&mut sim);
    sim.kill("m3");
    for member in ["m1", "m2"] {
        assert!(sim.rot_payload(member, &bytes));
    }
    ["m1", "m2"].into_iter().for_each(|member| sim.start(member));
    sim.run_for(90 * SECOND);
    let damaged = |sim: &Sim, member| sim.member_status(member).unwrap().damaged_payloads;
    assert_eq!([damaged(&sim, "m1"), damaged(&sim, "m2")], [1, 1]);

    let before = MEMBERS.map(|member| rebuilds(&sim, member));
    sim.start("m3");
    sim.run_for(30 * SECOND);
    assert_eq!(MEMBERS.map(|member| damaged(&sim, member)), [0; 3]);
    assert_eq!(MEMBERS.map(|member| rebuilds(&sim, member)), before);
    MEMBERS.into_iter().for_each(|member| sim.power_cut(member));
    assert!(MEMBERS.iter().all(|member| sim.has_payload_with(member, &bytes)));
    assert_holds(sim, 0..1);
}

#[test]
fn a_coordinator_is_mended_over_a_link_on_which_the_copy_holds_up_the_acks_for_long() {
    let mut sim = cluster_with(&MEMBERS[..2], |member| member.scrub_every = 60 * SECOND);
    let bytes = store_a_record(&mut sim);
    assert!(sim.rot_payload("m1", &bytes));
    // The copy needs 10 s of this link.
    sim.path("m1", "m2").bytes_per_s = 4000;
    sim.start("m1");
    sim.run_for(180 * SECOND);
    assert_eq!(sim.coordinator().as_deref(), Some("m1"));
    assert!(sim.has_payload_with("m1", &bytes));
    assert_holds(sim, 0..1);
}

/// Forces m3 to take over without a record that m1 and m2 have, and has it store `record` at the
/// same address. Returns some bytes of the lost record, with m1 and m2 stopped.
fn diverge_at_the_same_address(record: &str) -> (Sim, Vec<u8>) {
    let mut sim = cluster_with(&MEMBERS, |member| member.scrub_every = 60 * SECOND);
    let then = sim.snapshot("m1");
    ["m3", "south"].into_iter().for_each(|server| sim.kill(server));
    let (submission, lost) = incompressible("old@north");
    sim.submit_all("m1", [submission]);
    sim.run_for(LEASE);
    ["m1", "m2"].into_iter().for_each(|member| sim.power_cut(member));
    ["m3", "south"].into_iter().for_each(|server| sim.start(server));
    sim.run_for(2 * LEASE);
    assert!(sim.recover_by_force("m3", &then));
    sim.next_coordinator("m1");
    sim.append("m3", "new@north", [record]);
    sim.run_for(LEASE);
    (sim, lost)
}

fn damage_reports(sim: &Sim, member: &str) -> usize {
    count(sim, member, |event| matches!(event, Event::Cluster(ClusterEvent::Damaged(_))))
}

#[test]
fn a_payload_of_another_history_is_never_mended_into_the_coordinators_store() {
    // This record is longer than the lost one, so m3 has other bytes at all addresses of that.
    let (mut sim, lost) = diverge_at_the_same_address(&noise(1, 100_000));
    assert!(sim.rot_payload("m1", &lost));
    isolate(&mut sim, "m1", &["m3"]);
    sim.start("m1");
    sim.run_until("m1's scrub", |sim| damage_reports(sim, "m1") > 0);
    sim.path("m1", "m3").state = PathState::Open;
    sim.run_for(2 * LEASE);
    // m1 now has m3's history, and could undo the harm.
    sim.kill("m1");
    sim.start("m2");
    sim.run_for(2 * LEASE);
    assert!(!sim.has_payload_with("m3", &lost));
    assert_eq!(damage_reports(&sim, "m3"), 0);
    assert_holds(sim, 0..1);
}

#[test]
fn a_diverged_standby_that_is_asked_for_a_payload_does_not_take_its_own_for_damaged() {
    // This record is shorter than the lost one, so m1 has other bytes at all of its addresses.
    let record = noise(1, 30_000);
    let (mut sim, _) = diverge_at_the_same_address(&record);
    assert!(sim.rot_payload("m3", &record.as_bytes()[20_000..][..16]));
    sim.start("m3");
    sim.run_until("m3's scrub", |sim| damage_reports(sim, "m3") > 0);
    sim.start("m1");
    sim.run_until("the snapshot", |sim| rebuilds(sim, "m1") > 0);
    assert_eq!(damage_reports(&sim, "m1"), 0);
}

#[test]
fn a_coordinator_carries_on_without_the_role_log_for_as_long_as_its_members_answer() {
    let mut sim = cluster();
    MEMBERS.iter().for_each(|member| isolate(&mut sim, member, &[WITNESS]));
    sim.run_for(10 * LEASE);
    sim.append("m1", NOTES, ["1"]);
    let epoch = sim.role().lease().unwrap().tenure;
    sim.heal_cluster();
    assert_eq!(
        sim.role().lease().unwrap().tenure,
        epoch,
        "no standby claims when the log comes back"
    );

    MEMBERS.iter().for_each(|member| isolate(&mut sim, member, &[WITNESS]));
    sim.kill("m3");
    sim.run_for(2 * LEASE);
    assert_eq!(sim.coordinator(), None);
    assert_holds(sim, 0..2);
}

#[test]
fn a_role_log_that_is_lost_is_written_again_by_the_coordinator_and_without_one_needs_force() {
    let mut sim = cluster();
    sim.wipe_role_log();
    sim.run_for(LEASE);
    assert_eq!(
        (sim.coordinator().as_deref(), sim.in_sync().len(), sim.ends("m1").len()),
        (Some("m1"), 3, 0)
    );
    sim.append("m1", NOTES, ["1"]);
    sim.heal_cluster();

    let (epoch, then) = (sim.role().position(), sim.snapshot("m1"));
    sim.kill("m1");
    sim.wipe_role_log();
    sim.start("m1");
    sim.run_for(5 * LEASE);
    assert_eq!(
        MEMBERS.map(|member| state(&sim, member)),
        [(); 3].map(|()| MemberState::RoleLogLost)
    );
    sim.recover_by_force("m2", &then);
    assert_eq!(sim.next_coordinator("m1"), "m2");
    assert!(sim.role().lease().unwrap().tenure.epoch > epoch);
    sim.heal_cluster();
    assert_eq!(sim.in_sync(), MEMBERS);
    assert_holds(sim, 0..2);
}

/// Has m3 miss the records from 1 to 9, stops all members, and restores a role log that lists m3
/// as in sync. Meanwhile the role has changed hands this many times, and is m1's again.
fn restore_the_log_behind(handovers: usize) -> Sim {
    let mut sim = cluster();
    // With no peer, nothing but the members can bring a write back.
    sim.kill("south");
    let old = sim.role();
    sim.kill("m3");
    for (from, to) in [("m1", "m2"), ("m2", "m1")].into_iter().cycle().take(handovers) {
        sim.run_for(SECOND);
        sim.ask_member(from, Request::HandOver(to.parse().ok())).unwrap();
        sim.next_coordinator(from);
    }
    one_by_one(&mut sim, "m1", NOTES, numbered(1..10));
    ["m1", "m2"].into_iter().for_each(|member| sim.power_cut(member));
    sim.restore_role_log(&old);
    sim
}

#[test]
fn a_member_that_is_behind_claims_from_a_restored_role_log_and_gives_way_to_one_that_has_more() {
    for (handovers, other) in [(0, "m1"), (0, "m2"), (4, "m1"), (4, "m2")] {
        let mut sim = restore_the_log_behind(handovers);
        sim.start("m3");
        sim.run_for(3 * LEASE);
        assert_eq!(state(&sim, "m3"), MemberState::TakingOver);
        sim.start(other);
        assert_eq!(sim.next_coordinator(""), other);
        sim.append(other, NOTES, ["10"]);
        sim.heal_cluster();
        assert_eq!(MEMBERS.map(|member| sim.divergences(member)), [0; 3]);
        assert_holds(sim, 0..11);
    }
}

#[test]
fn members_go_on_by_themselves_from_a_restored_role_log_that_ends_before_their_epoch() {
    let mut sim = restore_the_log_behind(4);
    ["m1", "m2"].into_iter().for_each(|member| sim.start(member));
    sim.run_for(3 * LEASE);
    let coordinator = sim.coordinator().unwrap();
    sim.append(&coordinator, NOTES, ["10"]);
    assert_holds(sim, 0..11);
}

#[test]
fn a_running_coordinator_writes_a_restored_role_log_again_and_keeps_its_role() {
    let mut sim = cluster();
    let old = sim.role();
    sim.ask_member("m1", Request::HandOver("m2".parse().ok())).unwrap();
    sim.heal_cluster();
    let lease = sim.role().lease().cloned();
    sim.restore_role_log(&old);
    sim.run_for(LEASE);
    assert_eq!((sim.role().lease().cloned(), sim.ends("m2")), (lease, vec![]));
    assert_holds(sim, 0..1);
}

#[test]
fn a_handover_takes_no_lease_and_a_stop_hands_over() {
    let mut sim = cluster();
    let began = sim.now();
    assert_eq!(sim.ask_member("m1", Request::HandOver("m3".parse().ok())), Ok("m3".parse().ok()));
    assert_eq!(sim.next_coordinator("m1"), "m3");
    sim.append("m3", NOTES, ["1"]);
    sim.stop_member("m3");
    let next = sim.next_coordinator("m3");
    sim.append(&next, NOTES, ["2"]);
    assert!(sim.now() - began < SECOND, "{:?}", sim.now() - began);
    assert!(
        sim.ask_member(&next, Request::HandOver("m3".parse().ok()))
            .unwrap_err()
            .contains("in sync")
    );
    assert_holds(sim, 0..3);
}

#[test]
fn removing_the_last_standby_lets_the_coordinator_go_on_alone() {
    let mut sim = cluster();
    sim.kill("m3");
    sim.append("m1", NOTES, ["1"]);
    sim.kill("m2");
    let (ticket, remove) = (sim.submit_all("m1", [append(NOTES, "2")])[0], |name: &str| {
        Request::Remove(name.parse().unwrap())
    });
    assert!(sim.ask_member("m1", remove("m1")).unwrap_err().contains("handover"));
    assert!(sim.ask_member("m1", remove("m2")).unwrap_err().contains("fewer than 2"));
    assert_eq!(
        ["m3", "m2"].map(|member| sim.ask_member("m1", remove(member))),
        [Ok(None), Ok(None)]
    );
    sim.run_until("the receipt", |sim| sim.reply(ticket).is_some());
    sim.heal_cluster();
    assert_eq!((state(&sim, "m2"), sim.in_sync()), (MemberState::Removed, vec!["m1".into()]));
    assert_holds(sim, 0..3);
}

#[test]
fn a_member_whose_old_disk_was_put_back_gives_the_role_up_and_loses_nothing() {
    let mut sim = cluster();
    let first = sim.role().roster()[1].to_string();
    let image = sim.image(&first);
    one_by_one(&mut sim, "m1", NOTES, numbered(1..10));
    sim.run_for(SECOND);
    sim.kill("m1");
    sim.put_image_back(&first, &image);
    let second = sim.role().roster()[2].to_string();
    isolate(&mut sim, &second, &[WITNESS]);
    sim.start(&first);
    sim.run_until("its claim", |sim| {
        sim.role().holder().is_some_and(|holder| holder.as_str() == first)
    });
    sim.path(&second, WITNESS).state = PathState::Open;
    assert_ne!(sim.next_coordinator("m1"), first);
    assert!(matches!(sim.ends(&first)[..], [EndReason::RolledBack(_)]));
    assert_holds(sim, 0..10);
}

#[test]
fn a_member_whose_last_record_went_bad_hands_over_to_one_that_has_it() {
    let mut sim = cluster();
    sim.append("m1", NOTES, ["1"]);
    MEMBERS.into_iter().for_each(|member| sim.power_cut(member));
    sim.damage_journal("m2");
    sim.start("m2");
    sim.run_until("its claim", |sim| {
        sim.role().holder().is_some_and(|holder| holder.as_str() == "m2")
    });
    sim.start("m3");
    assert_eq!(sim.next_coordinator("m1"), "m3");
    assert_eq!(sim.version("m3", NOTES), 2);
    assert_holds(sim, 0..2);
}

#[test]
fn after_a_recovery_by_force_the_peer_brings_back_what_it_had_and_the_old_members_keep_theirs_aside()
 {
    let mut sim = cluster();
    let then = sim.snapshot("m1");
    sim.kill("m3");
    one_by_one(&mut sim, "m1", NOTES, numbered(1..10));
    sim.run_for(SECOND);
    ["m1", "m2"].into_iter().for_each(|member| sim.power_cut(member));
    sim.start("m3");
    sim.run_for(5 * LEASE);
    assert_eq!(sim.coordinator(), None);
    assert!(sim.recover_by_force("m3", &then));
    assert_eq!(sim.next_coordinator("m1"), "m3");
    sim.run_until("the peer's copy", |sim| sim.version("m3", NOTES) == 10);
    sim.heal_cluster();
    assert_eq!(MEMBERS.map(|member| sim.divergences(member)), [1, 1, 0]);
    assert_holds(sim, 0..10);
}

#[test]
fn a_standby_keeps_its_seat_from_a_twin_under_a_new_disk_id_and_needs_no_snapshot() {
    let mut sim = cluster_with(&MEMBERS[..2], |_| {});
    let named_disk =
        |sim: &Sim| sim.role().charter().unwrap().in_sync[&"m2".parse::<MemberName>().unwrap()];
    let snapshots = rebuilds(&sim, "m2");
    // In each round the fault falls at another moment between the reads of the role log and the
    // renewals of the lease.
    for round in 0..20 {
        let shared = named_disk(&sim);
        sim.run_for(round * 130 * MS);
        sim.register_twin("m2");
        one_by_one(&mut sim, "m1", NOTES, numbered(1 + round * 10..11 + round * 10));
        sim.heal_cluster();
        assert_ne!(named_disk(&sim), shared);
        assert!(!sim.member_status("m2").unwrap().twin.unwrap().has_the_seat);
    }
    assert_eq!(rebuilds(&sim, "m2"), snapshots);
    assert_holds(sim, 0..201);
}

#[test]
fn a_standby_that_meets_a_twin_with_no_coordinator_does_not_take_over_and_keeps_what_it_had_not_applied()
 {
    let mut sim = cluster_with(&MEMBERS[..2], |_| {});
    sim.append("m1", NOTES, ["1"]);
    sim.kill("m1");
    // What was on its way still arrives.
    sim.run_for(SECOND);
    let before = sim.member_status("m2").unwrap();
    sim.register_twin("m2");
    sim.run_for(5 * LEASE);
    let after = sim.member_status("m2").unwrap();
    assert!(after.applied < after.head, "nobody has said that the last entry is cleared");
    assert_eq!(
        (after.head, sim.coordinator(), sim.in_sync()),
        (before.head, None, vec!["m1".into()])
    );
    assert_holds(sim, 0..2);
}
