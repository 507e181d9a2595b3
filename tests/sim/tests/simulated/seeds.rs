//! Runs the simulator's random scenarios of writes and faults over many seeds. None may break a
//! promise of "Guarantees" in `docs/concepts.md`, and a seed must replay exactly. Other tests plant
//! a bug, and require that the simulator's checker finds it.
//!
//! `TIDEPOST_SEEDS` chooses the seeds of each kind of scenario: `17..18` replays one, `x5` runs
//! five times the usual number, and `fresh` runs the usual number from a random start, which it
//! prints.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Mutex;

use std::thread;

use tidepost_sim::{
    Sabotage, Sim, Weather, append, random_cluster, random_mesh, random_rehearsal, random_run,
    random_storage,
};
use tidepost_wire::IdempotencyKey;

/// The seeds that `TIDEPOST_SEEDS` asks for, of a scenario that usually runs `count`.
fn seeds(test: &str, count: u64) -> Range<u64> {
    let text = std::env::var("TIDEPOST_SEEDS").unwrap_or("x1".into());
    if text == "fresh" {
        let first = RandomState::new().hash_one(test) >> 24;
        // Written directly, because the test runner hides what `eprintln!` prints in a passing
        // test.
        let line = format!("{test}: TIDEPOST_SEEDS={first}..{}\n", first + count);
        io::stderr().write_all(line.as_bytes()).unwrap();
        return first..first + count;
    }
    if let Some(factor) = text.strip_prefix('x') {
        return 0..count * factor.parse::<u64>().unwrap();
    }
    let (first, end) =
        text.split_once("..").expect("TIDEPOST_SEEDS is written like 0..5000, x5 or fresh");
    first.parse().unwrap()..end.parse().unwrap()
}

/// The message with which the scenario panicked, if it did.
fn failure<T>(run: impl FnOnce() -> T + UnwindSafe) -> Option<String> {
    let panic = catch_unwind(|| drop(run())).err()?;
    let constant = || panic.downcast_ref::<&str>().map(|message| message.to_string());
    Some(panic.downcast_ref::<String>().cloned().or_else(constant).unwrap_or_default())
}

/// Runs a scenario of servers with each of its seeds.
fn run_every_seed(count: u64, run: fn(u64) -> Sim) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    for_every_seed(count, |seed| {
        let sim = run(seed);
        // Two builds that print the same fingerprints behaved alike in these scenarios.
        if std::env::var_os("TIDEPOST_FINGERPRINTS").is_some() {
            println!("\nfingerprint {test} {seed} {:016x}", sim.fingerprint());
        }
    });
}

/// Calls `run` with each of a scenario's [`seeds`], on every core, and lists all the seeds that fail.
fn for_every_seed(count: u64, run: impl Fn(u64) + Sync + RefUnwindSafe) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    let seeds = Mutex::new(seeds(&test, count));
    let next_seed = || seeds.lock().unwrap().next();
    let failures = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    if let Some(why) = failure(|| run(seed)) {
                        let first_line = why.lines().next().unwrap_or("");
                        failures
                            .lock()
                            .unwrap()
                            .push(format!("TIDEPOST_SEEDS={seed}..{}: {first_line}", seed + 1));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "replay them with:\n{}", failures.join("\n"));
}

#[test]
fn random_runs_keep_every_promise() {
    run_every_seed(60, |seed| random_run(seed, None));
}

#[test]
fn random_rehearsals_bring_back_all_that_survives_once_and_never_fork() {
    run_every_seed(60, random_rehearsal);
}

#[test]
fn random_meshes_converge_through_storms() {
    run_every_seed(16, |seed| random_mesh(seed, Weather::Stormy));
}

#[test]
fn random_meshes_converge_with_hostile_relays() {
    run_every_seed(12, |seed| random_mesh(seed, Weather::Hostile));
}

#[test]
fn random_meshes_bring_back_what_a_host_has_lost() {
    run_every_seed(16, |seed| random_mesh(seed, Weather::Rehearsal));
}

#[test]
fn random_meshes_with_no_faults_send_nothing_twice_and_then_only_beats() {
    run_every_seed(8, |seed| {
        let mut sim = random_mesh(seed, Weather::Fair);
        let twice = sim.traffic().repeats();
        assert!(twice.is_empty(), "these crossed a link twice: {twice:?}");
        crate::relays::assert_only_beats_pass(&mut sim);
        sim
    });
}

#[test]
fn random_clusters_never_acknowledge_two_things_and_lose_none() {
    run_every_seed(20, |seed| random_cluster(seed, None));
}

#[test]
fn random_storages_keep_all_that_is_synced_and_nothing_that_is_erased() {
    for_every_seed(60, |seed| random_storage(seed, None));
}

#[test]
fn the_checks_catch_bugs_in_replay_and_in_cleaning() {
    let bugs = [
        (Sabotage::AckBeforeSync, "promise 1"),
        (Sabotage::SegmentUnsynced, "other data than was synced"),
        (Sabotage::CheckpointUnsynced, "checkpoint/, as well as"),
        (Sabotage::ReplayFromTooLate, "promise 1"),
        (Sabotage::WipeTooMuch, "promise"),
        (Sabotage::WipeNothing, "an erased record is still in"),
    ];
    for (sabotage, symptom) in bugs {
        let mut failures =
            (0..200).filter_map(|seed| failure(|| random_storage(seed, Some(sabotage))));
        assert!(failures.any(|why| why.contains(symptom)), "{sabotage:?} went unnoticed");
    }
}

/// In this scenario an origin loses its data and restarts with an earlier clock, so its new series
/// has a lower number than its last. A relay brings its deltas before the status that announces it.
#[test]
fn deltas_get_their_outcomes_when_their_series_first_seemed_an_earlier_one() {
    let sim = random_mesh(321, Weather::Rehearsal);
    assert!(sim.queues_are_empty());
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprint = |seed| random_run(seed, None).fingerprint();
    assert_eq!([1, 2, 3].map(fingerprint), [1, 2, 3].map(fingerprint));
    assert_ne!(fingerprint(1), fingerprint(2));
    assert_eq!(random_cluster(1, None).fingerprint(), random_cluster(1, None).fingerprint());
}

/// Requires that some seed with this bug fails, naming this promise and this symptom.
fn assert_caught(sabotage: Sabotage, promise: &str, symptom: &str) {
    let mut failures = (0..200).filter_map(|seed| failure(|| random_run(seed, Some(sabotage))));
    assert!(
        failures.any(|why| why.starts_with(promise) && why.contains(symptom)),
        "{sabotage:?} went unnoticed"
    );
}

#[test]
fn the_checker_catches_an_ack_before_the_sync() {
    assert_caught(Sabotage::AckBeforeSync, "promise 1", "before its sync");
}

#[test]
fn the_checker_catches_a_dequeue_outside_the_commit_transaction() {
    assert_caught(Sabotage::DequeueApart, "promise 2", "is still in the FIFO");
}

#[test]
fn the_checker_catches_a_missing_duplicate_check() {
    assert_caught(Sabotage::NoDuplicateCheck, "promise 2", "committed twice");
}

#[test]
fn the_checker_catches_a_journal_that_is_not_synced_and_a_role_log_that_takes_any_append() {
    for sabotage in [Sabotage::JournalUnsynced, Sabotage::LogIgnoresTail] {
        let mut failures =
            (0..200).filter_map(|seed| failure(|| random_cluster(seed, Some(sabotage))));
        assert!(
            failures.any(|why| why.starts_with("promise 1") || why.starts_with("promise 3")),
            "{sabotage:?} went unnoticed"
        );
    }
}

/// south commits a delta at north, which nobody follows. north is then restored from a backup that
/// lacks the delta, so only south's kept copy can bring it back.
fn lose_a_committed_delta(key: Option<IdempotencyKey>, sabotage: Option<Sabotage>) -> Sim {
    let mut sim = crate::pair(1);
    if let Some(sabotage) = sabotage {
        sim.sabotage("north", sabotage);
        sim.sabotage("south", sabotage);
    }
    sim.configure_peer("south", "north", |peer| peer.follow.clear());
    sim.append("north", "a@north", ["in the backup"]);
    sim.heal_and_settle();
    let backup = sim.snapshot("north");
    let mut submission = append("a@north", "after the backup");
    submission.key = key;
    crate::outcome(&mut sim, "south", submission);
    sim.heal_and_settle();
    sim.restore("north", &backup);
    sim.heal_and_settle();
    sim
}

/// Requires that the delta comes back without the bug, and that the checker names its loss with it.
fn assert_loss_is_caught(key: Option<IdempotencyKey>, sabotage: Sabotage) {
    let sound = lose_a_committed_delta(key, None);
    assert_eq!(sound.committed("north", "a@north"), ["in the backup", "after the backup"]);
    let why = failure(|| lose_a_committed_delta(key, Some(sabotage)));
    let why = why.unwrap_or_else(|| panic!("{sabotage:?} went unnoticed"));
    assert!(
        why.starts_with("promise 2") && why.contains("did not come back after a loss"),
        "{why}"
    );
}

#[test]
fn the_checker_catches_an_origin_that_discards_what_it_should_keep() {
    assert_loss_is_caught(None, Sabotage::SettledDeltasDiscarded);
}

#[test]
fn the_checker_catches_a_lost_delta_that_is_taken_for_a_repeat_of_itself() {
    assert_loss_is_caught(Some(IdempotencyKey::new(b"key")), Sabotage::UsedKeysOutliveLoss);
}
