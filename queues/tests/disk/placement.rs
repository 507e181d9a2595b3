//! Tests that the very next commit fails once any file that the next start needs has been removed
//! or replaced. Otherwise the server would acknowledge writes that a restart cannot find.
//!
//! The tests rename, replace and overwrite the files of a real temporary directory while a
//! `LocalDisk` has it open. `high-water` records how many commits were acknowledged.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tidepost_queues::{Disk, Effort, LocalDisk, Result, StoreError};

use crate::{FIRST_LOG, TABLE, noise, payload, put};

fn commit(disk: &LocalDisk, value_bytes: usize) -> Result<()> {
    put(disk, 1, value_bytes)
}

/// A directory whose index has tables. It is closed.
fn with_tables() -> (TempDir, PathBuf) {
    let dir = TempDir::new().unwrap();
    let data = dir.path().join("data");
    let disk = LocalDisk::open(&data).unwrap();
    commit(&disk, 100_000).unwrap();
    disk.storage().close().unwrap();
    (dir, data)
}

/// The first checks look at every file, and later ones rely on a watch.
fn check_often(disk: &LocalDisk) {
    (0..100).for_each(|_| disk.check_in_place().unwrap());
}

fn tree(path: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(&path).into_iter().flatten();
    entries.flat_map(|entry| tree(entry.unwrap().path())).chain([path]).collect()
}

#[test]
fn no_commit_succeeds_without_a_file_that_the_next_opening_needs() {
    let mut refusals = 0;
    for nth in 0.. {
        let (dir, data) = with_tables();
        let disk = LocalDisk::open(&data).unwrap();
        check_often(&disk);
        let mut paths = tree(data.clone());
        paths.sort();
        let Some(path) = paths.get(nth) else { break };
        fs::rename(path, dir.path().join("aside")).unwrap();
        match commit(&disk, 2) {
            Ok(()) => {
                drop(disk);
                let reopened = LocalDisk::open(&data)
                    .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
                assert_eq!(reopened.get(&[TABLE, 1]).unwrap().unwrap().len(), 2);
            }
            Err(StoreError::Removed(_)) => refusals += 1,
            Err(error) => panic!("without {}: {error}", path.display()),
        }
    }
    assert!(refusals >= 6, "only {refusals} paths were needed");
}

fn replace_with_a_copy(path: &Path) {
    let copy = path.with_extension("copy");
    fs::copy(path, &copy).and_then(|_| fs::rename(&copy, path)).unwrap();
}

#[test]
fn no_commit_goes_to_a_log_that_has_been_replaced() {
    let logs = [(FIRST_LOG, 1), (FIRST_LOG, 100_000)];
    for ((log, value_bytes), is_watched) in
        logs.into_iter().flat_map(|log| [(log, false), (log, true)])
    {
        let (_dir, data) = with_tables();
        let disk = LocalDisk::open(&data).unwrap();
        commit(&disk, value_bytes).unwrap();
        if is_watched {
            check_often(&disk);
        }
        replace_with_a_copy(&data.join(log));
        for _ in 0..2 {
            assert!(
                matches!(commit(&disk, value_bytes), Err(StoreError::Removed(path)) if path.ends_with(log))
            );
        }
    }
}

#[test]
fn no_commit_follows_a_file_that_was_emptied_or_overwritten_with_an_older_copy() {
    for (file, value_bytes) in [(FIRST_LOG, 1), ("high-water", 1), (FIRST_LOG, 100_000)] {
        for (is_emptied, next_bytes) in [(false, 1), (true, 1), (false, 400_000), (true, 400_000)] {
            let (_dir, data) = with_tables();
            let disk = LocalDisk::open(&data).unwrap();
            let path = data.join(file);
            commit(&disk, value_bytes).unwrap();
            let older = if is_emptied { Vec::new() } else { fs::read(&path).unwrap() };
            commit(&disk, value_bytes).unwrap();
            check_often(&disk);
            fs::write(&path, &older).unwrap();
            for result in [
                commit(&disk, next_bytes),
                disk.check_in_place(),
                commit(&disk, next_bytes),
                disk.storage().flush(),
            ] {
                assert!(
                    matches!(&result, Err(StoreError::Removed(named)) if *named == path),
                    "{file}: {result:?}"
                );
            }
            assert!(fs::read(&path).unwrap() == older, "{file} was written to");
        }
    }
}

#[test]
fn a_directory_that_has_taken_the_open_ones_place_is_not_touched() {
    let (dir, data) = with_tables();
    let (_other_dir, other) = with_tables();
    let disk = LocalDisk::open(&data).unwrap();
    commit(&disk, 1).unwrap();
    fs::rename(&data, dir.path().join("aside")).and_then(|()| fs::rename(&other, &data)).unwrap();
    let before = crate::tree(&data);
    let storage = disk.storage();
    for result in [storage.settle(Effort::Compress), storage.flush(), commit(&disk, 1)] {
        assert!(matches!(result, Err(StoreError::Removed(_))), "{result:?}");
    }
    assert!(crate::tree(&data) == before);
}

#[test]
fn the_storages_own_cleaning_is_no_removal() {
    let (_dir, data) = with_tables();
    let disk = LocalDisk::open(&data).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for number in 1..=200 {
                disk.commit(&payload(number, noise(number, 100))).unwrap();
            }
        });
        while !writer.is_finished() {
            disk.commit(&crate::erasure(0, 0)).unwrap();
            disk.storage().settle(Effort::Reclaim).unwrap();
        }
    });
    disk.storage().settle(Effort::Reclaim).unwrap();
    assert!(!data.join(FIRST_LOG).exists());
}
