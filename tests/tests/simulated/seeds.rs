//! Random runs, and proof that their checker can fail.
//!
//! `TIDEPOST_SEEDS=17..18` replays one seed, and `TIDEPOST_SEEDS=0..5000` is the long run.

use std::ops::Range;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use tidepost_tests::sim::{Sabotage, Sim, random_rehearsal, random_run};

fn seeds() -> Range<u64> {
    let text = std::env::var("TIDEPOST_SEEDS").unwrap_or("0..300".into());
    let (first, end) = text.split_once("..").expect("TIDEPOST_SEEDS is written like 0..5000");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Why the run failed, if it did.
fn failure(run: impl FnOnce() -> Sim + UnwindSafe) -> Option<String> {
    let panic = catch_unwind(|| drop(run())).err()?;
    Some(panic.downcast_ref::<String>().cloned().unwrap_or_default())
}

fn run_every_seed(run: fn(u64) -> Sim) {
    let (seeds, next, failures) = (seeds(), AtomicU64::new(seeds().start), Mutex::new(Vec::new()));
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
    run_every_seed(|seed| random_run(seed, None));
}

#[test]
fn random_rehearsals_bring_back_all_that_survives_once_and_never_fork() {
    run_every_seed(random_rehearsal);
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprint = |seed| random_run(seed, None).fingerprint();
    assert_eq!([1, 2, 3].map(fingerprint), [1, 2, 3].map(fingerprint));
    assert_ne!(fingerprint(1), fingerprint(2));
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
