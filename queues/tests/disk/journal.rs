//! Tests of a cluster member's journal, the replicated log of transactions, in real files: what it
//! reads back, and what it makes of torn, damaged and missing segments.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use tempfile::tempdir;
use tidepost_queues::{Journal, JournalFiles, StoreError};
use tidepost_wire::{DiskId, Entries, LogId, Tenure};

const FIRST: DiskId = DiskId(1);
const FRESH: DiskId = DiskId(2);

fn open(data: &Path, fresh: DiskId) -> Journal {
    Journal::open(Arc::new(JournalFiles::open(data).unwrap()), fresh).unwrap()
}

fn tenure(epoch: u64) -> Tenure {
    Tenure { epoch, run: 77 * epoch }
}

fn body(epoch: u64, number: u64, bytes: usize) -> Bytes {
    format!("{epoch}.{number} ").bytes().cycle().take(bytes).collect()
}

/// Syncs these entries together.
fn add(journal: &Journal, epoch: u64, numbers: std::ops::RangeInclusive<u64>, bytes: usize) {
    let after = journal.state().outline.log_id(numbers.start() - 1).unwrap();
    let bodies = numbers.map(|number| body(epoch, number, bytes)).collect();
    journal.append(&[Entries { after, tenure: tenure(epoch), bodies }]).unwrap();
}

fn all(journal: &Journal) -> Vec<Bytes> {
    let outline = journal.state().outline;
    let mut bodies = Vec::new();
    while let after = outline.base().number + bodies.len() as u64
        && after < outline.head().number
    {
        bodies.extend(journal.read(after, u64::MAX, 100_000).unwrap().bodies);
    }
    bodies
}

fn files(data: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(data.join("journal")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn head(journal: &Journal) -> (DiskId, u64) {
    (journal.state().disk, journal.state().outline.head().number)
}

#[test]
fn any_entry_is_found_in_segments_of_about_ten_megabytes_also_after_a_restart() {
    let dir = tempdir().unwrap();
    let journal = open(dir.path(), FIRST);
    (0..25).for_each(|n| add(&journal, 1, 100 * n + 1..=100 * n + 100, 10_000));
    let lengths =
        files(dir.path()).into_iter().map(|file| fs::metadata(file).unwrap().len() / 1_000_000);
    assert_eq!(lengths.collect::<Vec<_>>(), [0, 10, 10, 5]);
    for journal in [journal, open(dir.path(), FRESH)] {
        assert_eq!(head(&journal), (FIRST, 2500));
        for after in [0, 6, 7, 999, 1000, 1717, 2499] {
            assert_eq!(
                journal.read(after, after + 1, 1).unwrap().bodies,
                [body(1, after + 1, 10_000)]
            );
        }
        assert_eq!(all(&journal).len(), 2500);
    }
}

#[test]
fn a_rewind_and_a_promise_outlast_a_restart_and_a_trim() {
    let dir = tempdir().unwrap();
    let journal = open(dir.path(), FIRST);
    add(&journal, 1, 1..=10, 20);
    add(&journal, 2, 11..=12, 20);
    journal.promise(tenure(5)).unwrap();
    add(&journal, 3, 8..=15, 20);
    let wanted: Vec<_> =
        (1..=15).map(|number| body(if number < 8 { 1 } else { 3 }, number, 20)).collect();
    assert_eq!((all(&journal), all(&open(dir.path(), FRESH))), (wanted.clone(), wanted.clone()));

    journal.trim(6, 15, u64::MAX).unwrap();
    assert_eq!(all(&journal), wanted);
    journal.trim(7, 15, u64::MAX).unwrap();
    let again = open(dir.path(), FRESH);
    assert_eq!(
        (all(&again), again.state(), files(dir.path()).len()),
        (wanted[7..].to_vec(), journal.state(), 1)
    );
    assert_eq!(again.state().promised, tenure(5));
}

#[test]
fn the_cap_gives_up_what_a_member_needs_and_never_what_is_not_applied() {
    let dir = tempdir().unwrap();
    let journal = open(dir.path(), FIRST);
    (1..=4).for_each(|epoch| add(&journal, epoch, epoch..=epoch, 20));
    journal.trim(0, 2, 0).unwrap();
    assert_eq!(journal.state().outline.base(), LogId { tenure: tenure(2), number: 2 });
}

#[test]
fn a_tear_in_the_last_write_keeps_the_disk_and_damage_before_it_does_not() {
    // The last write has the entries 4 to 6, and each record takes 121 bytes.
    for (record, wanted) in [(6, (FIRST, 5)), (4, (FIRST, 3)), (3, (FRESH, 0)), (1, (FRESH, 0))] {
        for at in [0, 10, 19, 120] {
            let dir = tempdir().unwrap();
            let journal = open(dir.path(), FIRST);
            [1..=3, 4..=6].into_iter().for_each(|numbers| add(&journal, 1, numbers, 100));
            let file = files(dir.path()).pop().unwrap();
            let mut bytes = fs::read(&file).unwrap();
            bytes[4096 + 121 * (record - 1) + at] ^= 1;
            fs::write(file, bytes).unwrap();
            if record < 4 {
                assert!(matches!(journal.read(0, 6, 1000), Err(StoreError::Damaged(_))));
            }

            let journal = open(dir.path(), FRESH);
            assert_eq!(head(&journal), wanted, "byte {at} of record {record}");
            add(&journal, 1, wanted.1 + 1..=wanted.1 + 1, 50);
            assert_eq!(all(&open(dir.path(), DiskId(3))).len() as u64, wanted.1 + 1);
        }
    }
}

#[test]
fn a_torn_header_is_dropped_and_a_damaged_or_missing_segment_shows() {
    let spoil = |index: usize, change: fn(&Path)| {
        let dir = tempdir().unwrap();
        let journal = open(dir.path(), FIRST);
        (1..=3).for_each(|epoch| add(&journal, epoch, epoch..=epoch, 20));
        change(&files(dir.path())[index]);
        let journal = open(dir.path(), FRESH);
        (journal.state().outline.base().number, head(&journal))
    };
    let flip =
        |file: &Path| fs::write(file, [b"x", &fs::read(file).unwrap()[1..]].concat()).unwrap();
    assert_eq!(
        spoil(3, |file| fs::write(file.with_file_name("000000000099.seg"), "tpj").unwrap()),
        (0, (FIRST, 3))
    );
    assert_eq!(spoil(3, flip), (0, (FRESH, 0)));
    assert_eq!(spoil(2, flip), (2, (FIRST, 3)));
    assert_eq!(spoil(2, |file| fs::remove_file(file).unwrap()), (2, (FIRST, 3)));
}
