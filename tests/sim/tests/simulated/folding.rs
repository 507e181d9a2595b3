//! Simulator tests of what a server keeps for ever: receipts (the records of what became of each
//! write), idempotency keys, and lanes (the numbered writes from one start of a server). They must
//! take only a few bytes each, and give the same answers as when they were new.

use std::time::Duration;

use tidepost_replicator::protocol::{Reply, read_receipt};
use tidepost_replicator::{Event, Progress, RetentionRule, Submission};
use tidepost_sim::{Sim, append, change};
use tidepost_wire::{Change, DeltaId, IdempotencyKey, Outcome, Rejection};

use crate::{SECOND, count, dead_letters, numbered, one_by_one, outcome, pair, progress};

const STREAM: &str = "a@north";
/// The time between two passes over the lanes.
const PASS: Duration = Duration::from_secs(60);
const SERVERS: [&str; 2] = ["north", "south"];

// The numbers of some tables. See `docs/disk-format.md`.
const LANES: u8 = 0x05;
const OWN_LANES: u8 = 0x08;
const KEY_SETS: u8 = 0x36;
const RECEIPTS: u8 = 0x43;
const LOOSE_KEYS: u8 = 0x61;
const SIGNED_RECEIPTS: u8 = 0x65;
const RECOVERED_RUNS: u8 = 0x66;
const PACKED_KEYS: u8 = 0x6a;

/// Makes every server keep little history, and no delta that has its outcome.
fn keep_little(sim: &mut Sim, key_age: Option<Duration>) {
    let mut rule = RetentionRule::new("*".parse().unwrap());
    rule.max_bytes = Some(1024);
    rule.key_age = key_age;
    for server in sim.servers() {
        sim.configure(&server, |settings| {
            settings.retention = vec![rule.clone()];
            settings.keep_sent = Duration::ZERO;
            settings.keep_recent = 0;
        });
    }
}

fn keyed(key: u32, text: &str) -> Submission {
    let mut submission = append(STREAM, text);
    submission.key = Some(IdempotencyKey::new(&key.to_be_bytes()));
    submission
}

fn accept(sim: &mut Sim, server: &str, submission: Submission) -> DeltaId {
    let Reply::Receipt(receipt) = sim.submit(server, submission) else { panic!("it was refused") };
    receipt.id
}

fn committed_at(sim: &Sim, server: &str, id: DeltaId) -> Option<u64> {
    match read_receipt(sim.core(server).rows(), id).unwrap()?.progress {
        Progress::Settled(Outcome::Committed(tail)) => Some(tail.version),
        progress => panic!("{id} is {progress:?} at {server}"),
    }
}

/// The bytes that a server stores once it has folded all that it can.
fn folded_bytes(sim: &mut Sim, server: &str) -> u64 {
    sim.run_for(3 * SECOND);
    sim.retire(server);
    sim.disk_bytes(server)
}

#[test]
fn single_appends_under_a_rule_leave_a_few_bytes_each_and_still_have_their_answers() {
    const COUNT: u32 = 1500;
    for (has_keys, most_bytes) in [(false, 5), (true, 25)] {
        let mut sim = pair(1);
        keep_little(&mut sim, None);
        let write =
            |n: u32| if has_keys { keyed(n, "same") } else { append(STREAM, &n.to_string()) };
        let mut ids: Vec<_> = (0..100).map(|n| accept(&mut sim, "south", write(n))).collect();
        let before = SERVERS.map(|server| folded_bytes(&mut sim, server));
        ids.extend((100..100 + COUNT).map(|n| accept(&mut sim, "south", write(n))));
        sim.run_for(2 * PASS);

        for (server, before) in SERVERS.into_iter().zip(before) {
            // Nobody has asked for this.
            assert!(sim.rows_in(server, RECEIPTS) < 1024 && sim.rows_in(server, LOOSE_KEYS) < 256);
            assert_eq!(sim.rows_in(server, SIGNED_RECEIPTS), 0);
            let grown = folded_bytes(&mut sim, server).saturating_sub(before);
            assert!(grown < most_bytes * u64::from(COUNT), "{server} grew by {grown} bytes");
            for (version, id) in (1..).zip(&ids).step_by(97) {
                assert_eq!(committed_at(&sim, server, *id), Some(version));
            }
        }
        for key in (0..COUNT).step_by(89).filter(|_| has_keys) {
            let repeat = outcome(&mut sim, "south", keyed(key, "same"));
            assert!(
                matches!(repeat, Outcome::Duplicate(tail) if tail.version == u64::from(key) + 1)
            );
            let reuse = outcome(&mut sim, "south", keyed(key, "other"));
            assert_eq!(reuse, Outcome::Rejected(Rejection::KeyReused));
        }
        sim.heal_and_settle();
    }
}

#[test]
fn an_origin_keeps_signed_outcomes_for_as_long_as_it_keeps_the_deltas() {
    let mut sim = pair(1);
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    one_by_one(&mut sim, "south", STREAM, numbered(0..20));
    sim.heal_and_settle();
    let end = sim.head("north", STREAM).committed.mark;
    sim.retire("south");
    assert_eq!(sim.rows_in("south", SIGNED_RECEIPTS), 1);
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.head("north", STREAM).committed.mark, end);

    sim.configure("south", |settings| settings.keep_sent = Duration::ZERO);
    sim.run_for(2 * PASS);
    assert_eq!(sim.rows_in("south", SIGNED_RECEIPTS), 0);
}

/// An origin that follows nothing, and was restored to before it sent its deltas. It has their
/// outcomes again, which the host had folded. Returns the deltas' ids.
fn restore_after_folding(sim: &mut Sim) -> Vec<DeltaId> {
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.hold("south", "north", true);
    let mut ids: Vec<_> =
        (0..5).map(|n| accept(sim, "south", append(STREAM, &n.to_string()))).collect();
    ids.push(accept(sim, "south", change("missing@north", Change::Close)));
    let backup = sim.snapshot("south");
    sim.heal_and_settle();
    sim.retire("north");
    assert_eq!([RECEIPTS, SIGNED_RECEIPTS, LANES].map(|table| sim.rows_in("north", table)), [0; 3]);
    sim.restore("south", &backup);
    sim.heal_and_settle();
    ids
}

#[test]
fn outcomes_that_were_signed_again_settle_a_resend_and_rebuild_the_same_history() {
    let mut sim = pair(1);
    let ids = restore_after_folding(&mut sim);
    for (version, id) in (1..).zip(&ids[..5]) {
        assert_eq!(committed_at(&sim, "south", *id), Some(version));
    }
    assert_eq!(dead_letters(&sim, "south"), [Rejection::NoStream]);

    let end = sim.head("north", STREAM).committed.mark;
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.committed("north", STREAM), numbered(0..5));
    assert_eq!(sim.head("north", STREAM).committed.mark, end);
}

#[test]
fn outcomes_that_were_signed_again_do_not_stand_in_for_a_grant() {
    let mut sim = pair(1);
    restore_after_folding(&mut sim);
    sim.configure_peer("north", "south", |peer| peer.grants = Default::default());
    sim.wipe("north");
    sim.heal_and_settle();
    assert_eq!(sim.version("north", STREAM), 0);
    assert_eq!(dead_letters(&sim, "north"), vec![Rejection::NotGranted; 5]);
}

#[test]
fn a_replayed_bundle_and_a_restored_origin_commit_nothing_twice_after_folding() {
    let mut sim = Sim::apart(1, &["north", "south"]);
    sim.befriend("north", "south");
    let exchange = |sim: &mut Sim| {
        for _ in 0..4 {
            sim.bundle("south", "north");
            sim.run_for(SECOND);
            sim.bundle("north", "south");
            sim.run_for(SECOND);
        }
    };
    exchange(&mut sim);
    let id = accept(&mut sim, "south", append(STREAM, "once"));
    let backup = sim.snapshot("south");
    let old_bundle = sim.export("south", "north");
    exchange(&mut sim);
    sim.retire("north");
    assert_eq!(sim.rows_in("north", LANES), 0);

    let _ = sim.import("north", &old_bundle);
    sim.restore("south", &backup);
    sim.start("south");
    exchange(&mut sim);
    assert_eq!(committed_at(&sim, "south", id), Some(1));
    assert_eq!(sim.committed("north", STREAM), ["once"]);
}

#[test]
fn the_lanes_of_many_starts_fold_by_themselves_and_an_old_backup_repeats_nothing() {
    const STARTS: u32 = 300;
    for offer in [None, Some(tidepost_wire::Capabilities::all())] {
        let mut sim = pair(1);
        keep_little(&mut sim, None);
        sim.offer("south", offer);
        let restart_and_append = |sim: &mut Sim, n: u32| {
            sim.kill("south");
            sim.start("south");
            accept(sim, "south", append(STREAM, &n.to_string()))
        };
        sim.hold("south", "north", true);
        let mut ids: Vec<_> = (0..30).map(|n| restart_and_append(&mut sim, n)).collect();
        let backup = sim.snapshot("south");
        sim.heal_and_settle();
        let before = SERVERS.map(|server| folded_bytes(&mut sim, server));
        ids.extend((30..30 + STARTS).map(|n| restart_and_append(&mut sim, n)));
        sim.heal_and_settle();
        sim.run_for(2 * PASS);

        assert!(sim.rows_in("north", LANES) <= 64);
        assert_eq!([LANES, OWN_LANES].map(|table| sim.rows_in("south", table)), [1, 1]);
        for (server, before) in SERVERS.into_iter().zip(before) {
            let grown = folded_bytes(&mut sim, server) - before;
            assert!(grown < 40 * u64::from(STARTS), "{server} grew by {grown} bytes");
            for (version, id) in (1..).zip(&ids).step_by(7) {
                assert_eq!(committed_at(&sim, server, *id), Some(version));
            }
        }
        sim.restore("south", &backup);
        sim.heal_and_settle();
        assert_eq!(sim.version("north", STREAM), ids.len() as u64);
        assert_eq!(committed_at(&sim, "south", ids[29]), Some(30));
        assert_eq!(count(&sim, "north", |event| matches!(event, Event::LaneGap { .. })), 0);
    }
}

#[test]
fn a_host_folds_its_own_lanes_and_no_lane_that_waits_for_outcomes() {
    let mut sim = Sim::seeded(1, &["north"]);
    let mut ids = Vec::new();
    sim.kill("north");
    sim.tamper("north", |store| store.set_paused(true));
    for n in 0..100 {
        sim.kill("north");
        sim.start("north");
        ids.push(accept(&mut sim, "north", append(STREAM, &n.to_string())));
    }
    sim.run_for(2 * PASS);
    assert_eq!(sim.rows_in("north", LANES), 100);
    assert_eq!(progress(&mut sim, "north", ids[0]), Progress::Acked);

    sim.kill("north");
    sim.tamper("north", |store| store.set_paused(false));
    sim.start("north");
    sim.run_for(2 * PASS);
    assert!(sim.rows_in("north", LANES) <= 64);
    assert!((1..).zip(ids).all(|(version, id)| committed_at(&sim, "north", id) == Some(version)));
}

#[test]
fn heartbeats_with_transient_receipts_leave_nothing() {
    let mut sim = Sim::seeded(1, &["north"]);
    keep_little(&mut sim, None);
    let ordinary = accept(&mut sim, "north", append(STREAM, "kept"));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut beat = |sim: &mut Sim, numbers: std::ops::Range<u32>| {
        for n in numbers {
            let mut page = append(&format!("roles/{}@north", rng.u8(..3)), &format!("{n:0200}"));
            page.has_transient_receipt = true;
            assert!(matches!(outcome(sim, "north", page), Outcome::Committed(_)));
        }
        folded_bytes(sim, "north")
    };
    // The archive's newest batch has a few bytes for each position, so it must first be full.
    let sizes: Vec<_> =
        (0..8).map(|round| beat(&mut sim, round * 500..(round + 1) * 500)).collect();
    let (level, later) = (sizes[4], sizes[7]);
    assert!(later < level + 200, "{level} bytes became {later}");
    assert_eq!(committed_at(&sim, "north", ordinary), Some(1));
    assert_eq!(committed_at(&sim, "north", ordinary.lane.delta(2)), None);
}

#[test]
fn the_records_of_recovered_runs_go_once_their_lane_has_a_mark_and_not_before() {
    let mut sim = pair(1);
    sim.configure("south", |settings| settings.keep_sent = Duration::ZERO);
    for texts in [0..5, 5..25] {
        sim.kill("south");
        sim.start("south");
        one_by_one(&mut sim, "south", STREAM, numbered(texts));
        sim.heal_and_settle();
    }
    sim.wipe("north");
    sim.heal_and_settle();
    sim.run_for(700 * SECOND);
    sim.append("south", STREAM, ["25"]);
    sim.run_for(2 * PASS);
    // The origin's hello names only its last lane. The first keeps a row, and one for each run.
    assert_eq!(sim.rows_in("north", RECOVERED_RUNS), 1 + 5);
    assert_eq!(sim.committed("north", STREAM), numbered(0..26));
}

const KEY_AGE: Duration = Duration::from_secs(80);

#[test]
fn a_key_lasts_for_its_age_and_is_then_free_and_takes_no_room() {
    for key_age in [Some(KEY_AGE), None] {
        let mut sim = pair(1);
        keep_little(&mut sim, key_age);
        let is_known = |sim: &mut Sim, key| outcome(sim, "south", keyed(key, "x")).is_duplicate();
        sim.submit_all("south", (0..600).map(|key| keyed(key, "x")));
        sim.run_for(KEY_AGE / 2);
        assert!(!is_known(&mut sim, 600) && sim.rows_in("north", PACKED_KEYS) > 0);
        sim.kill("north");
        sim.start("north");
        sim.run_for(KEY_AGE / 2 - 5 * SECOND);
        assert!(is_known(&mut sim, 0));

        sim.run_for(KEY_AGE / 4);
        assert!(is_known(&mut sim, 600));
        assert_eq!(is_known(&mut sim, 0), key_age.is_none());
        assert!(is_known(&mut sim, 0));
        sim.run_for(2 * KEY_AGE);
        let rows = sim.rows_in("north", PACKED_KEYS) + sim.rows_in("north", LOOSE_KEYS);
        assert_eq!(rows == 0, key_age.is_some());

        outcome(&mut sim, "south", change(STREAM, Change::Delete));
        sim.run_for(5 * SECOND);
        assert_eq!([KEY_SETS, PACKED_KEYS].map(|table| sim.rows_in("north", table)), [0, 0]);
    }
}

/// If expiry could overtake a queued write, a replay after a crash could decide it differently.
#[test]
fn a_key_does_not_expire_for_a_write_that_is_already_queued_at_the_host() {
    let mut sim = Sim::seeded(1, &["north"]);
    keep_little(&mut sim, Some(KEY_AGE));
    outcome(&mut sim, "north", keyed(1, "x"));
    let pause = |sim: &mut Sim, paused| {
        sim.kill("north");
        sim.tamper("north", |store| store.set_paused(paused));
        sim.start("north");
    };
    pause(&mut sim, true);
    let queued = accept(&mut sim, "north", keyed(1, "x"));
    sim.run_for(2 * KEY_AGE);
    pause(&mut sim, false);
    sim.run_for(SECOND);
    assert!(matches!(
        progress(&mut sim, "north", queued),
        Progress::Settled(Outcome::Duplicate(_))
    ));
    assert!(matches!(outcome(&mut sim, "north", keyed(1, "x")), Outcome::Committed(_)));
}

#[test]
fn a_power_cut_at_every_write_of_folding_and_packing_changes_no_answer() {
    let survives = |writes: &u32| {
        let mut sim = pair((*writes).into());
        let ids: Vec<_> = (0..8).map(|key| accept(&mut sim, "south", keyed(key, "x"))).collect();
        sim.heal_and_settle();
        sim.power_cut_after_writes("north", Some(*writes));
        sim.begin_retiring("north");
        sim.run_for(3 * SECOND);
        let survived = sim.is_running("north");
        sim.power_cut_after_writes("north", None);
        sim.start("north");
        for (key, id) in (0..).zip(ids) {
            assert_eq!(committed_at(&sim, "north", id), Some(u64::from(key) + 1));
            assert!(outcome(&mut sim, "north", keyed(key, "x")).is_duplicate());
        }
        assert!(!survived || sim.rows_in("north", PACKED_KEYS) == 1);
        survived
    };
    assert!((0..100).find(survives).unwrap() >= 3);
}
