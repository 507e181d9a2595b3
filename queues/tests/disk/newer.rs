//! Tests that data written by a later release is refused with an error that names its format, and
//! that not a byte of it is changed.
//!
//! Each test writes a real directory, backup or cluster journal, raises the format number in its
//! bytes, and compares all files before and after the attempt to open it.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{
    Backup, BackupReader, Commit, Disk, Files, Journal, JournalFiles, LocalDisk, Opening,
    SegmentId, ServerFiles, StandbyStore,
};
use tidepost_wire::{DiskId, Entries, LogId, SecretKey, Tenure};
use xxhash_rust::xxh3::xxh3_64;

use crate::tree;

/// A directory that a start would change: it has a torn write in fjall's journal, and a consent to
/// remove.
fn untidy_directory() -> TempDir {
    let dir = TempDir::new().unwrap();
    LocalDisk::open(dir.path())
        .unwrap()
        .commit(&[(vec![3, 1], Some(vec![1; 20_000].into()))].into())
        .unwrap();
    let journal = dir.path().join("rows/0.jnl");
    fs::write(&journal, [&fs::read(&journal).unwrap()[..], b"torn"].concat()).unwrap();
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

fn entries(bodies: Vec<Bytes>) -> Entries {
    Entries { after: LogId::default(), tenure: Tenure { epoch: 1, run: 7 }, bodies }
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

/// A member's directory, whose journal has a segment with only a header, one with an entry, and
/// another header.
fn member() -> (TempDir, [PathBuf; 3]) {
    let dir = untidy_directory();
    let journal = open_journal(dir.path()).unwrap();
    journal.append(&[entries(vec!["entry".into()])]).unwrap();
    journal.promise(Tenure { epoch: 2, run: 8 }).unwrap();
    let files =
        [1, 2, 3].map(|number| dir.path().join("journal").join(SegmentId(number).to_string()));
    (dir, files)
}

fn open_journal(data: &Path) -> tidepost_queues::Result<Journal> {
    Journal::open(Arc::new(JournalFiles::open(data)?), DiskId(1))
}

#[test]
fn any_newer_segment_of_a_members_journal_is_refused() {
    for index in 0..3 {
        let (dir, files) = member();
        let mut bytes = fs::read(&files[index]).unwrap();
        bytes[..8].copy_from_slice(b"tpjrnl03");
        let checksum = xxh3_64(&bytes[..72]);
        bytes[72..80].copy_from_slice(&checksum.to_be_bytes());
        fs::write(&files[index], bytes).unwrap();
        let name = format!("journal/{}", SegmentId(index as u64 + 1));
        assert_refused_untouched(dir.path(), &name, || open_journal(dir.path()));
        for opening in openings() {
            assert_refused_untouched(dir.path(), &name, || LocalDisk::open_as(dir.path(), opening));
        }
    }
}

#[test]
fn a_torn_header_that_only_looks_newer_is_not_refused() {
    let (dir, files) = member();
    fs::write(&files[2], [&b"tpjrnl"[..], &[b'5'; 4090]].concat()).unwrap();
    assert_eq!(open_journal(dir.path()).unwrap().state().outline.head().number, 1);
}

#[test]
fn an_entry_from_a_newer_coordinator_is_refused_with_those_that_came_with_it() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    let ours = Commit::of_rows([(vec![3, 1], Some("x".into()))].into()).to_entry();
    assert_eq!(ours[..], [2, 0, 1, 2, 3, 1, 1, 1, b'x', 0]);
    let newer = [&[3], &ours[1..]].concat().into();
    assert_refused_untouched(dir.path(), "journal", || {
        StandbyStore(&disk).apply(&entries(vec![ours.clone(), newer]))
    });

    StandbyStore(&disk).apply(&entries(vec![ours])).unwrap();
    assert_eq!((disk.get(&[3, 1]).unwrap(), disk.segments().unwrap()), (Some("x".into()), vec![]));
}

#[test]
fn an_older_directory_keeps_its_format_until_the_first_commit() {
    let dir = untidy_directory();
    let file = dir.path().join("format");
    fs::write(&file, "tidepost data 1\n").unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    assert!(disk.get(&[3, 1]).unwrap().is_some());
    assert_eq!(fs::read_to_string(&file).unwrap(), "tidepost data 1\n");

    disk.commit(&[(vec![3, 2], Some("x".into()))].into()).unwrap();
    assert_eq!(fs::read_to_string(&file).unwrap(), "tidepost data 2\n");
}
