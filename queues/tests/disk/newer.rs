//! Tests that data written by a later release is refused with an error that names its format, and
//! that not a byte of it is changed.
//!
//! Each test writes a real directory, backup or entry of a cluster's log, raises the format number in its
//! bytes, and compares all files before and after the attempt to open it.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;
use tidepost_queues::{Backup, BackupReader, Journal, LocalDisk, Opening, ServerFiles};
use tidepost_wire::{DiskId, Entries, LogId, SecretKey, Tenure};

use crate::{numbers, put, row, tree};

/// A directory that a start would change: it lacks its index, and has a consent to remove.
fn untidy_directory() -> TempDir {
    let dir = TempDir::new().unwrap();
    put(&LocalDisk::open(dir.path()).unwrap(), 1, 100).unwrap();
    fs::remove_dir_all(dir.path().join("index")).unwrap();
    fs::write(dir.path().join("accept-loss"), "").unwrap();
    dir
}

#[track_caller]
fn assert_refused_untouched<T, E: Display>(
    dir: &Path,
    what: &str,
    open: impl FnOnce() -> Result<T, E>,
) {
    let before = tree(dir);
    let message = open().err().expect("it is refused").to_string();
    let words = [what, "format 3", "this release reads", "run a newer release of tidepost"];
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
    assert!(tree(dir) == before, "{message}");
}

fn openings() -> [Opening; 2] {
    [Opening::default(), Opening { was_made: true, serves: true, has_peers: true }]
}

#[test]
fn a_newer_data_directory_is_refused() {
    for text in
        ["tidepost data 3\n", "tidepost data 3 and more\n", "tidepost data 3\nanother line\n"]
    {
        // The second has none of the files that this release knows.
        for dir in [untidy_directory(), TempDir::new().unwrap()] {
            fs::write(dir.path().join("format"), text).unwrap();
            for opening in openings() {
                assert_refused_untouched(dir.path(), "/format", || {
                    LocalDisk::open_as(dir.path(), opening)
                });
            }
        }
    }
}

#[test]
fn a_newer_backup_is_refused() {
    let source = TempDir::new().unwrap();
    let target = TempDir::new().unwrap();
    let files = ServerFiles { config: "config".into(), key: "key".into(), token: "token".into() };
    let disk = Arc::new(LocalDisk::open(source.path()).unwrap());
    let backup = Backup::start(disk, &files).unwrap().collect::<Vec<_>>().concat();
    let file = target.path().join("backup");
    let data = target.path().join("data");
    for (at, what) in [(19, "backup format"), (23, "data format")] {
        fs::write(&file, [&backup[..at], &[3], &backup[at + 1..]].concat()).unwrap();
        assert_refused_untouched(target.path(), what, || {
            let name = "north".parse().unwrap();
            let key = SecretKey::from_seed([1; 32]).public();
            BackupReader::start(fs::File::open(&file).unwrap())?.restore(&data, &name, &key)
        });
        assert!(!data.exists());
    }
}

#[test]
fn an_entry_from_a_newer_coordinator_is_refused_with_those_that_came_with_it() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    let journal = Journal::open(disk.storage().clone(), DiskId(1), Some(LogId::default())).unwrap();
    let append = |bodies| {
        journal.append(&[Entries { after: LogId::default(), tenure: Tenure::default(), bodies }])
    };
    let ours = row(1, 1).to_entry();
    assert_eq!(ours[..], [15, 0, 0, 0, 2, 0, 1, 2, 3, 1, 1, 1, 1, 0, 0]);
    let newer = [&ours[..4], &[3], &ours[5..]].concat().into();
    assert_refused_untouched(dir.path(), "an entry", || append(vec![ours.clone(), newer]));

    append(vec![ours]).unwrap();
    journal.apply(1).unwrap();
    assert_eq!(numbers(&disk), [1]);
}
