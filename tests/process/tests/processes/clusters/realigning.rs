//! Tests of real cluster members that come back behind, ahead, diverged or wiped. Each must catch
//! up with the coordinator (the leader), from the coordinator's journal (the replicated log) or
//! from a full copy, and no acknowledged write may be lost in silence.

use std::fs;
use std::thread;

use reqwest::Method;
use serde_json::{Value, json};
use tidepost_tests::process::{Server, random_bytes, wait_until};
use tidepost_tests::proxy::Line;

use super::{Cluster, LONG, NAMES, NOTES, SHORT, Witness, vacant, view};
use crate::{assert_agree, init};

fn diverged_backups(member: &Server) -> Vec<String> {
    let paths = fs::read_dir(member.dir().join("data")).unwrap().map(|entry| entry.unwrap().path());
    paths
        .map(|path| path.to_str().unwrap().to_owned())
        .filter(|path| path.ends_with(".backup"))
        .collect()
}

fn rebuilds(member: &Server) -> usize {
    member.log().matches("taking a whole copy").count()
}

#[test]
fn a_member_that_is_behind_replays_the_journal_or_is_sent_a_copy_once_that_is_gone() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, LONG);
    let first = rebuilds(&cluster[2]);
    cluster[2].kill();
    cluster.append("1");
    cluster[0].wait_for_finding("warning", &["the member c is not in sync"]);
    assert!(cluster[0].metric("tidepost_cluster_member_lag{member=\"c\"}").unwrap() > 0.0);
    assert_eq!(cluster[0].metric("tidepost_cluster_in_sync"), Some(2.0));
    cluster[2].start(&[]);
    cluster.wait_for_in_sync(&NAMES[..3]);
    assert_eq!((cluster.read_at(2), rebuilds(&cluster[2])), ("1\n".into(), first));

    cluster[2]
        .edit_config(|text| text.replace("[cluster]\n", "[cluster]\njournal_bytes = '1 MiB'\n"));
    cluster[2].ok(&["token", "add", "any-change-reloads"]);
    let first = rebuilds(&cluster[1]);
    cluster[1].stop();
    (0..30).for_each(|seed| {
        assert_eq!(cluster[2].post_bytes("bulk", random_bytes(seed, 1 << 20), true), 204)
    });
    cluster.append("2");
    wait_until("the journal to be trimmed", || {
        view(&cluster[2])["journal_bytes"].as_u64().unwrap() < 20 << 20
    });
    cluster[1].start(&[]);
    cluster.wait_for_in_sync(&NAMES[..3]);
    assert_eq!((cluster.read_at(1), rebuilds(&cluster[1])), ("1\n2\n".into(), first + 1));
    assert_eq!((cluster[1].version("bulk"), diverged_backups(&cluster[1]).len()), (30, 0));
}

#[test]
fn a_coordinator_that_comes_back_ahead_gives_up_what_nobody_was_told_of() {
    let witness = Witness::start();
    let (mut cluster, mut lines) = (Cluster::of(1, &witness.roles, "6s"), Vec::new());
    for name in ["b", "c"] {
        let (mut member, invite) = (vacant(name), cluster[0].ok(&["cluster", "invite", name]));
        let line = member.proxy_to("cluster");
        witness.roles.join(&member, &invite, &["--advertise", &line.address()]).expect(0, "");
        member.start(&[]);
        cluster.members.push(member);
        lines.push(line);
    }
    cluster.append("1");
    cluster.wait_for_in_sync(&NAMES[..3]);

    let write = cluster[0]
        .request(Method::POST, &format!("/v1/stream/{NOTES}"))
        .header("content-type", "application/json");
    lines.iter().for_each(|line| line.set(Line { swallows: true, ..Line::default() }));
    let write = thread::spawn(move || {
        write.body("666").send().is_ok_and(|answer| answer.status().is_success())
    });
    let head = |member| view(&cluster[member])["head"].as_u64().unwrap();
    wait_until("an entry that only the coordinator has", || head(0) > head(1).max(head(2)));
    cluster[0].kill();
    assert!(!write.join().unwrap());
    for line in &lines {
        line.set(Line::default());
        line.cut();
    }

    cluster.append("2");
    cluster[0].start(&[]);
    cluster.wait_for_in_sync(&NAMES[..3]);
    assert_eq!(cluster.read_at(0), "1\n2\n");
}

/// A cluster that has the record 1 everywhere, and 2 only on a and b. All three are stopped.
pub(super) fn lose_all_in_sync(mut cluster: Cluster, before: impl FnOnce(&Cluster)) -> Cluster {
    cluster.append("1");
    cluster.wait_for_in_sync(&NAMES[..3]);
    wait_until("c to apply it", || {
        view(&cluster[2])["applied"] == view(&cluster[cluster.coordinator()])["head"]
    });
    cluster[2].stop();
    cluster.wait_for_in_sync(&["a", "b"]);
    cluster.append("2");
    before(&cluster);
    cluster[0].kill();
    cluster[1].kill();
    cluster
}

#[test]
fn after_a_recovery_by_force_a_diverged_member_keeps_what_it_held_and_realigns() {
    let witness = Witness::start();
    let mut cluster = lose_all_in_sync(Cluster::of(3, &witness.roles, SHORT), |_| ());
    cluster[2].run(&["cluster", "recover"]).expect(2, "--force");
    let rehearsal = cluster[2].json(&["cluster", "recover", "--force", "--dry-run"]);
    assert_eq!(
        (&rehearsal["may_lose"], &rehearsal["was_in_sync"]),
        (&json!(true), &json!(["a", "b"]))
    );
    assert_eq!(cluster[2].json(&["cluster", "status"])["in_sync"], json!(["a", "b"]));
    cluster[2]
        .run(&["cluster", "recover", "--force"])
        .expect(0, "whatever a and b acknowledged after that may be lost");
    cluster[2].start(&[]);
    cluster.append("3");

    cluster[0].start(&[]);
    cluster.wait_for_in_sync(&["a", "c"]);
    assert_eq!(cluster.read_at(0), "1\n3\n");
    cluster[0].wait_for_finding("warning", &["had diverged", "data/diverged-"]);
    let kept = vacant("kept");
    kept.ok(&["restore", &diverged_backups(&cluster[0])[0]]);
    assert_eq!(kept.ok(&["read", NOTES]), "1\n2\n");
    kept.run(&["cluster", "status"]).expect(1, "no member of a cluster");
}

/// A cluster in which c lacks the record 2, and whose witness has been rolled back to a time when c
/// was in sync. All members are stopped.
fn restore_the_witness(witness: &mut Witness, min_in_sync: u32) -> Cluster {
    let cluster = Cluster::of(3, &witness.roles, LONG);
    cluster[0].edit_config(|text| {
        let limits = format!("[cluster]\nmin_in_sync = {min_in_sync}\n");
        text.replace("[cluster]\n", &limits)
    });
    cluster[0].ok(&["token", "add", "any-change-reloads"]);
    cluster[0].ok(&["append", "other", "--create", "0"]);
    witness.server.stop();
    let old = witness.server.snapshot();
    witness.server.start(&[]);
    let cluster = lose_all_in_sync(cluster, |_| ());
    witness.server.stop();
    witness.server.roll_back(&old);
    witness.server.start(&[]);
    cluster
}

/// Starts c, which was behind, before a, and requires that no acknowledged write is lost.
pub(super) fn assert_the_member_behind_gives_way(cluster: &mut Cluster) {
    cluster[2].start(&[]);
    cluster[2].wait_for_log("has claimed the role");
    cluster[0].start(&[]);
    cluster.append("3");
    cluster.wait_for_in_sync(&["a", "c"]);
    assert_eq!(cluster.read_at(2), "1\n2\n3\n");
    assert_eq!(diverged_backups(&cluster[0]), [""; 0]);
}

#[test]
fn after_a_restore_of_the_role_log_the_member_that_was_behind_gives_way() {
    let mut witness = Witness::start();
    let mut cluster = restore_the_witness(&mut witness, 2);
    assert_the_member_behind_gives_way(&mut cluster);
}

#[test]
fn writes_that_a_lone_member_has_overwritten_after_a_restore_of_the_role_log_are_named() {
    let mut witness = Witness::start();
    let mut cluster = restore_the_witness(&mut witness, 1);
    cluster[2].start(&[]);
    cluster.append("3");
    cluster[1].start(&[]);
    cluster[2].wait_for_finding("error", &["the member b held acknowledged writes"]);
    cluster[1].wait_for_finding("warning", &["records of notes@north that", "data/diverged-"]);
    let kept = vacant("kept");
    kept.ok(&["restore", &diverged_backups(&cluster[1])[0]]);
    assert_eq!(kept.ok(&["read", NOTES]), "1\n2\n");
}

#[test]
fn a_recovery_by_force_takes_back_what_a_peer_still_holds() {
    let (witness, mut south) = (Witness::start(), init("south"));
    let cluster = Cluster::of(3, &witness.roles, SHORT);
    let _proxies = cluster.peer_with(&south);
    south.start(&[]);
    let mut cluster = lose_all_in_sync(cluster, |cluster| {
        cluster[cluster.coordinator()]
            .run(&["cluster", "recover", "--force"])
            .expect(1, "is the coordinator");
        wait_until("the peer to have both", || south.version(NOTES) == 2);
    });
    cluster[2].start(&[]);
    cluster[2].wait_for_finding("error", &["is not in sync", "cluster recover --force"]);
    cluster[2].run(&["cluster", "recover", "--force"]).expect(0, "it is the coordinator");
    cluster.append("3");
    cluster[2].wait_for_log("recovered by force, from a member");
    assert_agree(&[&cluster[2], &south]);
    assert_eq!(south.ok(&["read", NOTES]), "1\n2\n3\n");
}

#[test]
fn a_wiped_member_cannot_take_over_and_is_rebuilt() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(3, &witness.roles, SHORT);
    cluster.append("1");
    cluster.wait_for_in_sync(&NAMES[..3]);
    // The coordinator is ended first, so that the role log still lists the other two as in sync.
    let lost = cluster.coordinator();
    let [wiped, whole] = [(lost + 1) % 3, (lost + 2) % 3];
    [lost, wiped, whole].into_iter().for_each(|member| cluster[member].kill());
    fs::remove_dir_all(cluster[wiped].dir().join("data")).unwrap();

    cluster[wiped].start(&[]);
    cluster[wiped].wait_for_finding("error", &["cannot take over"]);
    cluster[wiped].run(&["cluster", "recover", "--force"]).expect(1, "no whole copy");
    let before: Value = view(&cluster[wiped]);
    assert_eq!(
        (&before["state"], &before["coordinator"]),
        (&json!("rebuilding"), &json!(NAMES[lost]))
    );
    cluster[wiped].stop();
    cluster[wiped]
        .run(&["backup", &cluster[wiped].file("backup", "")])
        .expect(1, "no copy of the data");
    assert_eq!(cluster[wiped].json(&["status"])["state"], "stopped");
    cluster[wiped].start(&[]);
    cluster[wiped].wait_for_finding("error", &["cannot take over"]);
    // This member has watched the lease for longer, so it would be the first to claim it if it
    // could.
    cluster[whole].start(&[]);
    assert_eq!(cluster.coordinator(), whole);
    let mut both = [NAMES[wiped], NAMES[whole]];
    both.sort_unstable();
    cluster.wait_for_in_sync(&both);
    assert!(!cluster[wiped].log().contains("has claimed the role"));
    assert_eq!(cluster.read_at(wiped), "1\n");
}

#[test]
fn a_new_directory_takes_the_place_of_one_that_is_lost() {
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    cluster.append("1");
    cluster[0].run(&["cluster", "invite", "b"]).expect(1, "is a member, and is running");
    let mut old = cluster.members.pop().unwrap();
    old.kill();
    cluster[0].wait_for_finding("error", &["writes wait for b"]);
    cluster.add();
    cluster.append("2");
    assert_eq!(cluster.read_at(1), "1\n2\n");
    old.start(&[]);
    old.wait_for_finding("error", &["another directory has joined under that name"]);
}

#[test]
fn a_record_that_is_damaged_at_one_member_is_mended_from_the_other_with_no_new_copy() {
    const RECORD: &str = "\"a record that a disk will damage\"";
    let witness = Witness::start();
    let mut cluster = Cluster::of(2, &witness.roles, LONG);
    cluster.append(RECORD);
    cluster.append("2");
    let damage_b = |cluster: &mut Cluster| {
        let head = view(&cluster[0])["head"].as_u64();
        wait_until("b to apply it", || view(&cluster[1])["applied"].as_u64() >= head);
        cluster[1].stop();
        cluster[1].flip_a_bit_in(RECORD);
        cluster[1].run(&["verify"]).expect(1, "damaged");
    };

    // A standby finds the damage by its scrub.
    damage_b(&mut cluster);
    cluster[1].start(&["storage.scrub_every=1s"]);
    cluster[1].wait_for_log("has been mended from another member");
    cluster[1].stop();
    cluster[1].ok(&["verify"]);
    cluster[1].start(&[]);

    // A coordinator finds it as soon as a read fails.
    damage_b(&mut cluster);
    cluster[1].start(&[]);
    super::hand_over(&cluster[0], "b");
    let read = || cluster[1].request(Method::GET, &format!("/v1/stream/{NOTES}")).send().unwrap();
    wait_until("a sound read", || read().text().is_ok_and(|text| text.contains(RECORD)));
    assert_eq!((cluster.read_at(1), rebuilds(&cluster[1])), (format!("{RECORD}\n2\n"), 1));
}
