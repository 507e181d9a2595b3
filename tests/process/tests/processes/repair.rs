//! Tests of damage to the records in a real server's files, and of `repair`. Damage
//! must be named, and never served, skipped or deleted. A peer mends it, or the operator accepts
//! the loss.
//!
//! A prefix such as `f18_` names a row of the table in
//! `tests/sim/tests/simulated/reported_faults.rs`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;
use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::proxy::Proxy;

use crate::{DRAIN, assert_agree, init, stopped_pair};

const STREAM: &str = "log@north";
const SETTINGS: &[&str] = &["retention.keep_recent=2", "api.wait=100s"];
/// A record that takes more than one compressed block. The archive has the others in three batches.
const LARGE: u64 = 15;
const ARCHIVED: u64 = 12;
const RECORDS: u64 = 30;

fn record(n: u64) -> String {
    format!("\"<record {n}>{}\"", "x".repeat(if n == LARGE { 100_000 } else { 7000 }))
}

fn lines(range: std::ops::Range<u64>) -> String {
    range.map(|n| record(n) + "\n").collect()
}

/// Two stopped servers that both have the stream, most of it in their archives.
fn with_archives() -> (Server, Server, Proxy) {
    let (mut north, mut south, proxy) = stopped_pair();
    north.start(SETTINGS);
    south.start(SETTINGS);
    for n in 0..RECORDS {
        assert!(north.post_json(STREAM, &record(n)) < 300);
        if n % 10 == 9 {
            north.ok(DRAIN);
            north.ok(&["retire"]);
            south.ok(&["retire"]);
        }
    }
    north.stop();
    south.stop();
    (north, south, proxy)
}

fn change(path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, &bytes).unwrap();
    bytes
}

/// Flips a bit in a record, or zeroes it or the block that holds it, and gives the file.
fn damage(server: &Server, n: u64, flips: bool) -> PathBuf {
    let text = format!("<record {n}>");
    if flips {
        return server.flip_a_bit_in(&text);
    }
    let mut places = server.find_in_files(&text);
    for (path, place) in &places {
        change(path, |bytes| bytes[place.clone()].fill(0));
    }
    places.pop().expect("some file holds the record").0
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// Requires that the damaged file is named, and returns how many records come before the damage.
#[track_caller]
fn assert_named(server: &Server, file: &Path) -> u64 {
    server
        .run(&["verify"])
        .expect(1, name(file))
        .expect(1, "damage: log@north, version")
        .expect(1, "--from PEER");
    let prefix = server.run(&["read", STREAM]).expect(1, name(file)).text();
    let count = prefix.lines().count() as u64;
    assert!(count < RECORDS && prefix == lines(0..count));
    count
}

#[test]
fn f18_damage_to_a_record_is_named_while_new_data_replicates_and_a_peer_mends_it() {
    let (mut north, mut south, _proxy) = with_archives();
    let snapshots = [north.snapshot(), south.snapshot()];
    for (n, flips, at_host) in [
        (LARGE, true, true),
        (LARGE, false, false),
        (ARCHIVED, false, true),
        (ARCHIVED, true, false),
    ] {
        north.roll_back(&snapshots[0]);
        south.roll_back(&snapshots[1]);
        let file = damage(if at_host { &north } else { &south }, n, flips);
        let damaged = fs::read(&file).unwrap();
        north.start(SETTINGS);
        south.start(SETTINGS);
        let (victim, peer) = if at_host { (&north, &south) } else { (&south, &north) };
        assert!((8..=n).contains(&assert_named(victim, &file)));

        south.wait_for_peer("link", "up");
        assert_eq!(south.post_json(STREAM, &record(RECORDS)), 204);
        for server in [&north, &south] {
            server.ok(DRAIN);
            server.ok(&["retire"]);
        }
        assert_eq!(victim.ok(&["read", STREAM, "--after", "20"]), lines(20..RECORDS + 1));
        assert!(fs::read(&file).unwrap().starts_with(&damaged));

        victim.run(&["repair", STREAM, "--from", &peer.name]).expect(0, "mended log@north");
        assert_agree(&[&north, &south]);
        north.kill();
        south.kill();
        assert!(
            [&north, &south]
                .iter()
                .all(|server| server.ok(&["read", STREAM]) == lines(0..RECORDS + 1))
        );
    }
}

#[test]
fn f18_damage_that_no_peer_can_mend_stays_until_its_loss_is_accepted() {
    let (mut north, mut south, _proxy) = with_archives();
    let (file, _) = (damage(&north, LARGE, true), damage(&south, LARGE, false));
    north.start(SETTINGS);
    south.start(SETTINGS);
    north.run(&["repair", STREAM, "--from", "south"]).expect(1, "--accept-loss");
    assert!(
        north
            .ok(&["repair", STREAM, "--accept-loss", "--dry-run"])
            .starts_with("would give up for good log@north, version 16")
    );
    assert_eq!(assert_named(&north, &file), LARGE);

    north.run(&["repair", STREAM, "--accept-loss"]).expect(0, "lacks version 16");
    let entry = north.stream(STREAM);
    assert_eq!(
        (&entry["state"], &entry["gaps"]),
        (&"gap".into(), &json!([{"after": 15, "through": 16}]))
    );
    assert_eq!(
        north.run(&["read", STREAM]).expect(1, "read on from after 16").text(),
        lines(0..LARGE)
    );
    assert_eq!(north.ok(&["read", STREAM, "--after", "16"]), lines(16..RECORDS));
    north.ok(&["verify"]);
}

#[test]
fn f18_damaged_receipts_and_a_damaged_outbound_batch_are_named_with_their_remedies() {
    let mut north = init("north");
    north.start(&[]);
    let id = north.json(&["append", "notes", "--create", "1"])["id"].as_str().unwrap().to_owned();
    // Only receipts that are too many for a row are stored as a payload.
    (0..40).for_each(|n| assert!(north.post_json(&format!("stream-{n}"), "1") < 300));
    wait_until("the receipt to be retired", || {
        north.json(&["retire"])["receipts"].as_u64() > Some(0)
    });
    north.stop();
    // The archived receipts are the last payload in the log, and only row changes follow them.
    let log = north.last_log();
    let sound = fs::read(&log).unwrap();
    let end = sound.iter().rposition(|byte| *byte != 0).unwrap();
    (0..end).rev().step_by(61).find(|at| {
        fs::write(&log, [&sound[..*at], &[sound[*at] ^ 1], &sound[at + 1..]].concat()).unwrap();
        north.run(&["receipt", &id]).code != Some(0)
    });
    north.run(&["receipt", &id]).expect(1, "is damaged");
    north
        .run(&["verify"])
        .expect(1, "damage: the receipts through")
        .expect(1, "repair --accept-loss");
    north.run(&["repair", "--accept-loss"]).expect(0, "gave up the receipts through");
    north.ok(&["verify"]);

    north.add_peer(&init("south"), &[]);
    let id =
        north.json(&["append", "log@south", &record(LARGE)])["id"].as_str().unwrap().to_owned();
    damage(&north, LARGE, true);
    north.run(&["verify"]).expect(1, "damage: the outbound batch").expect(1, "queue drop");
    north.run(&["repair", "notes", "--accept-loss"]).expect(1, "queue drop");
    north.ok(&["queue", "drop", &id]);
    north.ok(&["verify"]);
}

#[test]
fn f18_what_a_damaged_log_has_lost_comes_back_from_a_peer_and_the_evidence_is_a_finding() {
    let (mut north, mut south, _proxy) = stopped_pair();
    north.start(&[]);
    south.start(&[]);
    (0..RECORDS).for_each(|n| assert!(north.post_json(STREAM, &record(n)) < 300));
    north.ok(DRAIN);
    north.kill();
    let (log, place) = north.find_in_files("<record 24>").pop().unwrap();
    // The header of the next entry in the log follows the record.
    let damaged = change(&log, |bytes| bytes[place.start + record(24).len()..][..4096].fill(0));
    north.start(&[]);
    north.wait_for_finding("warning", &["data/damaged/1"]);
    assert_agree(&[&north, &south]);
    assert!(north.ok(&["read", STREAM]) == lines(0..RECORDS));
    north.wait_for_log("a damaged log lost");
    assert!(fs::read(north.dir().join("data/damaged/1").join(name(&log))).unwrap() == damaged);
    fs::remove_dir_all(north.dir().join("data/damaged")).unwrap();
    assert_eq!(north.status()["findings"], json!([]));
}

#[test]
fn f19_a_torn_tail_of_a_segment_just_starts_and_a_zeroed_segment_is_named_kept_and_mended() {
    let (mut north, mut south, _proxy) = with_archives();
    let (archive, _) = north.find_in_files(&format!("<record {ARCHIVED}>")).pop().unwrap();
    fs::File::options().append(true).open(&archive).unwrap().write_all(b"half of a batch").unwrap();
    north.start(SETTINGS);
    north.ok(&["verify"]);
    assert!(north.ok(&["read", STREAM]) == lines(0..RECORDS));
    north.stop();

    let snapshot = north.snapshot();
    south.start(SETTINGS);
    for keeps_length in [true, false] {
        north.roll_back(&snapshot);
        let zeroed =
            change(&archive, |bytes| if keeps_length { bytes.fill(0) } else { bytes.clear() });
        north.start(SETTINGS);
        assert_eq!(assert_named(&north, &archive), 0);
        assert!(fs::read(&archive).unwrap() == zeroed);
        north.run(&["repair", STREAM, "--from", "south"]).expect(0, "mended log@north");
        assert!(north.ok(&["read", STREAM]) == lines(0..RECORDS));
        // The receipts that shared the file have no copy.
        north.run(&["repair", "--accept-loss"]).expect(0, "gave up the receipts");
        north.ok(&["verify"]);
        north.stop();
    }
}

#[test]
fn the_scrub_mends_damage_from_a_peer_and_names_what_none_can_mend() {
    const SCRUBBING: &[&str] = &["retention.keep_recent=2", "storage.scrub_every=1s"];
    let (mut north, mut south, _proxy) = with_archives();
    let sound = [north.snapshot(), south.snapshot()];
    for (n, at_host) in [(LARGE, true), (ARCHIVED, false)] {
        north.roll_back(&sound[0]);
        south.roll_back(&sound[1]);
        damage(if at_host { &north } else { &south }, n, true);
        north.start(SCRUBBING);
        south.start(SCRUBBING);
        let (victim, peer) = if at_host { (&north, &south) } else { (&south, &north) };
        victim.wait_for_finding("warning", &[&format!("{STREAM} was mended from {}", peer.name)]);
        assert_eq!(victim.metric("tidepost_damage_mended_total"), Some(1.0));
        assert!(victim.ok(&["read", STREAM]) == lines(0..RECORDS));
        [&mut north, &mut south].into_iter().for_each(Server::stop);
    }

    north.roll_back(&sound[0]);
    damage(&north, LARGE, true);
    north.start(SCRUBBING);
    north.wait_for_finding("error", &["damage that is not mended", STREAM]);
    assert_eq!(north.metric("tidepost_damaged_places"), Some(1.0));
    wait_until("the pass to be saved", || north.dir().join("data/scrub").exists());
    north.kill();
    north.start(&[]);
    assert_eq!(north.status()["disk"]["damaged_streams"], json!([STREAM]));
    north.ok(&["repair", STREAM, "--accept-loss"]);
    wait_until("the finding to go", || north.metric("tidepost_damaged_places") == Some(0.0));
}

#[test]
fn verify_names_only_the_damaged_one_among_many_small_streams() {
    let mut north = init("north");
    north.start(&[]);
    (10..40).for_each(|n| assert!(north.post_json(&format!("device{n}"), &record(n)) < 300));
    north.stop();
    north.flip_a_bit_in("<record 25>");
    let ran = north.run(&["verify"]).expect(1, "1 of 30 streams failed, first device25@north");
    assert_eq!(ran.text().lines().filter(|line| line.ends_with(" ok")).count(), 29);
}
