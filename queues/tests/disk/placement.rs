//! Tests that the very next commit fails once any file that the next start needs has been removed
//! or replaced. Otherwise the server would acknowledge writes that a restart cannot find.
//!
//! The tests rename, replace and overwrite the files of a real temporary directory while a
//! `LocalDisk` has it open. `front` and `rows/0.jnl` are its two write-ahead logs, and `high-water`
//! records how many commits were acknowledged.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tidepost_queues::{Disk, Files, JournalFiles, LocalDisk, Result, SegmentId, StoreError};

fn commit(disk: &LocalDisk, value_bytes: usize) -> Result<()> {
    disk.commit(&[(vec![1, 1], Some(vec![7; value_bytes].into()))].into())
}

/// A directory whose database has tables. It is closed.
fn with_tables() -> (TempDir, PathBuf) {
    let dir = TempDir::new().unwrap();
    let data = dir.path().join("data");
    let disk = LocalDisk::open(&data).unwrap();
    commit(&disk, 100_000).unwrap();
    disk.close().unwrap();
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
        // A compaction may have removed it already.
        let _ = fs::rename(path, dir.path().join("aside"));
        match commit(&disk, 2) {
            Ok(()) => {
                drop(disk);
                let reopened = LocalDisk::open(&data)
                    .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
                assert_eq!(reopened.get(&[1, 1]).unwrap().unwrap().len(), 2);
            }
            Err(StoreError::Removed(_)) => refusals += 1,
            Err(error) => panic!("without {}: {error}", path.display()),
        }
    }
    assert!(refusals > 30, "only {refusals} paths were needed");
}

fn replace_with_a_copy(path: &Path) {
    let copy = path.with_extension("copy");
    fs::copy(path, &copy).and_then(|_| fs::rename(&copy, path)).unwrap();
}

#[test]
fn no_commit_goes_to_a_log_that_has_been_replaced() {
    let logs = [("front", 1), ("rows/0.jnl", 100_000)];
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
    for (file, value_bytes) in
        [("front", 1), ("high-water", 1), ("high-water", 100_000), ("rows/0.jnl", 100_000)]
    {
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
                disk.close(),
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
fn the_journal_that_closing_empties_is_no_overwritten_file() {
    let (_dir, data) = with_tables();
    let disk = LocalDisk::open(&data).unwrap();
    commit(&disk, 100_000).unwrap();
    disk.close().unwrap();
    disk.check_in_place().unwrap();
}

#[test]
fn a_directory_that_has_taken_the_open_ones_place_is_not_touched() {
    let (dir, data) = with_tables();
    let (_other_dir, other) = with_tables();
    let disk = LocalDisk::open(&data).unwrap();
    fs::rename(&data, dir.path().join("aside")).and_then(|()| fs::rename(&other, &data)).unwrap();
    for result in [
        disk.append(SegmentId(1), 0, b"bytes"),
        disk.cut(SegmentId(1), 0),
        commit(&disk, 1),
        disk.close(),
    ] {
        assert!(matches!(result, Err(StoreError::Removed(_))), "{result:?}");
    }
    assert_eq!(LocalDisk::open(&data).unwrap().segments().unwrap(), []);
}

#[test]
fn a_members_journal_takes_no_entry_in_a_file_that_was_removed_or_rolled_back() {
    let dir = TempDir::new().unwrap();
    let journal = JournalFiles::open(dir.path()).unwrap();
    let segment = SegmentId(1);
    let path = dir.path().join("journal").join(segment.to_string());
    journal.append(segment, 0, b"first").unwrap();
    replace_with_a_copy(&path);
    assert!(matches!(journal.sync(segment), Err(StoreError::Removed(_))));
    fs::write(&path, "fir").unwrap();
    assert!(matches!(journal.append(segment, 5, b"second"), Err(StoreError::Removed(_))));
}

#[test]
fn the_databases_own_flushes_and_new_journals_are_no_removal() {
    let (_dir, data) = with_tables();
    let disk = LocalDisk::open(&data).unwrap();
    for _ in 0..200 {
        commit(&disk, 500_000).unwrap();
        disk.tidy().unwrap();
    }
    assert!(tree(data).iter().any(|path| path.ends_with("1.jnl") || path.ends_with("2.jnl")));
}
