//! Random runs, and proof that their checker can fail.
//!
//! `TIDEPOST_SEEDS=17..18` replays one seed, and `TIDEPOST_SEEDS=x5` runs five times as many of each kind.

use std::ops::Range;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use tidepost_sim::{Sabotage, Sim, Weather, random_cluster, random_mesh, random_rehearsal, random_run};

fn seeds(count: u64) -> Range<u64> {
    let text = std::env::var("TIDEPOST_SEEDS").unwrap_or("x1".into());
    if let Some(factor) = text.strip_prefix('x') {
        return 0..count * factor.parse::<u64>().unwrap();
    }
    let (first, end) = text.split_once("..").expect("TIDEPOST_SEEDS is written like 0..5000 or x5");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Why the run failed, if it did.
fn failure(run: impl FnOnce() -> Sim + UnwindSafe) -> Option<String> {
    let panic = catch_unwind(|| drop(run())).err()?;
    Some(panic.downcast_ref::<String>().cloned().unwrap_or_default())
}

/// By default it runs this many.
fn run_every_seed(count: u64, run: fn(u64) -> Sim) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    let run = |seed| {
        let sim = run(seed);
        // Two builds that print the same fingerprints behaved alike in these runs.
        if std::env::var_os("TIDEPOST_FINGERPRINTS").is_some() {
            println!("\nfingerprint {test} {seed} {:016x}", sim.fingerprint());
        }
        sim
    };
    let (seeds, next, failures) = (seeds(count), AtomicU64::new(seeds(count).start), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
                    let first_line = |why: String| {
                        format!("TIDEPOST_SEEDS={seed}..{}: {}", seed + 1, why.lines().next().unwrap_or(""))
                    };
                    let failure = failure(|| run(seed)).map(first_line);
                    failures.lock().unwrap().extend(failure);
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
        let twice: Vec<_> = sim.traffic().crossings.iter().filter(|(_, times)| **times > 1).collect();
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
fn a_seed_replays_exactly() {
    let fingerprint = |seed| random_run(seed, None).fingerprint();
    assert_eq!([1, 2, 3].map(fingerprint), [1, 2, 3].map(fingerprint));
    assert_ne!(fingerprint(1), fingerprint(2));
    assert_eq!(random_cluster(1, None).fingerprint(), random_cluster(1, None).fingerprint());
}

fn assert_caught(sabotage: Sabotage, promise: &str, symptom: &str) {
    let mut failures = (0..200).filter_map(|seed| failure(|| random_run(seed, Some(sabotage))));
    assert!(failures.any(|why| why.starts_with(promise) && why.contains(symptom)), "{sabotage:?} went unnoticed");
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
        let mut failures = (0..200).filter_map(|seed| failure(|| random_cluster(seed, Some(sabotage))));
        assert!(
            failures.any(|why| why.starts_with("promise 1") || why.starts_with("promise 3")),
            "{sabotage:?} went unnoticed"
        );
    }
}
