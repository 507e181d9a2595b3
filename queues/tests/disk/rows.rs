//! Tests that rows (key-value entries) in a real temporary directory read back the same wherever
//! they are stored: in the front log (the small write-ahead log before the database), in the
//! write-ahead log of the database, fjall, or in its tables. The tests commit, reopen the directory
//! with or without a clean stop, and compare. A torn last write must vanish whole, and a hole in a
//! log must be reported.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{Disk, LocalDisk, RowChanges, StoreError};

/// A table of each keyspace.
const TABLES: [u8; 4] = [0x03, 0x41, 0x81, 0xc1];
/// Lengths of values that go to the front log, and that are too long for it.
const SHORT: usize = 100;
const LONG: usize = 20_000;

fn put(disk: &LocalDisk, number: u8, length: usize) {
    disk.commit(&[(vec![TABLES[0], number], Some(vec![number; length].into()))].into()).unwrap();
}

fn numbers(disk: &LocalDisk) -> Vec<u8> {
    disk.scan(&[TABLES[0]][..]..&[TABLES[0] + 1], usize::MAX)
        .unwrap()
        .iter()
        .map(|(key, _)| key[1])
        .collect()
}

/// A directory with the rows 1 to 100, each from a transaction of its own.
fn hundred_rows(length: usize) -> TempDir {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    (1..=100).for_each(|number| put(&disk, number, length));
    dir
}

fn journal(data: &Path) -> PathBuf {
    let files = fs::read_dir(data.join("rows")).unwrap().map(|entry| entry.unwrap().path());
    files
        .into_iter()
        .find(|path| path.extension().is_some_and(|extension| extension == "jnl"))
        .unwrap()
}

fn overwrite(file: &Path, at: usize, bytes: &[u8]) {
    File::options().write(true).open(file).unwrap().write_all_at(bytes, at as u64).unwrap();
}

#[test]
fn reads_agree_with_a_map_through_full_logs_crashes_and_clean_stops() {
    let dir = TempDir::new().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut disk = LocalDisk::open(dir.path()).unwrap();
    let mut model = BTreeMap::new();
    for step in 0..1500_u32 {
        // In every other stretch nothing goes to the database but for want of room in the log.
        let (tables, longest) = if step / 300 % 2 == 0 { (3, 4000) } else { (4, 9000) };
        let mut changes = RowChanges::new();
        for _ in 0..rng.usize(1..=4) {
            let value = rng
                .bool()
                .then(|| Bytes::from(step.to_be_bytes().repeat(rng.usize(..=longest / 4))));
            let value = value.or_else(|| rng.bool().then(|| vec![0; longest].into()));
            changes.insert(vec![TABLES[rng.usize(..tables)], rng.u8(..24)], value);
        }
        disk.commit(&changes).unwrap();
        for (key, value) in changes {
            assert_eq!(disk.get(&key).unwrap(), value);
            model.remove(&key);
            model.extend(value.map(|value| (key, value)));
        }
        if rng.u8(..60) == 0 {
            if step >= 300 && rng.bool() {
                disk.close().unwrap();
            }
            drop(disk);
            disk = LocalDisk::open(dir.path()).unwrap();
        }
        for table in TABLES {
            let start = vec![table, rng.u8(..8)];
            let end = vec![table, rng.u8(8..30)];
            let limit = rng.usize(..20);
            let expected = model
                .range(start.clone()..end.clone())
                .take(limit)
                .map(|(k, v)| (k.clone(), v.clone()));
            assert!(
                disk.scan(&start[..]..&end, limit).unwrap() == expected.collect::<Vec<_>>(),
                "at step {step}"
            );
        }
    }
}

#[test]
fn a_hole_in_either_log_is_not_taken_for_its_end() {
    for length in [SHORT, LONG] {
        let dir = hundred_rows(length);
        let log = if length == SHORT { dir.path().join("front") } else { journal(dir.path()) };
        overwrite(&log, 4096, &vec![0; length + 512]);
        let opened = LocalDisk::open(dir.path()).map(drop);
        assert!(matches!(opened, Err(StoreError::RolledBack { reached: 100, .. })), "{opened:?}");
    }
}

#[test]
fn a_transaction_that_a_power_cut_tore_is_not_there_and_is_written_over() {
    for torn_byte in [0, 3, 4, 8, 60, 110] {
        let dir = hundred_rows(SHORT);
        let [front, high_water] = ["front", "high-water"].map(|name| dir.path().join(name));
        let before = fs::read(&front).unwrap();
        let mark = fs::read(&high_water).unwrap();
        put(&LocalDisk::open(dir.path()).unwrap(), 101, SHORT);
        let end = before[..100_000].iter().rposition(|byte| *byte != 0).unwrap() + 1;
        overwrite(&front, end + torn_byte, &[!fs::read(&front).unwrap()[end + torn_byte]]);
        fs::write(&high_water, mark).unwrap();

        put(&LocalDisk::open(dir.path()).unwrap(), 102, 1);
        assert_eq!(
            numbers(&LocalDisk::open(dir.path()).unwrap()),
            (1..=100).chain([102]).collect::<Vec<_>>()
        );
    }
}

#[test]
fn what_an_earlier_pass_left_in_the_front_log_does_not_come_back() {
    let dir = hundred_rows(SHORT);
    let disk = LocalDisk::open(dir.path()).unwrap();
    let mut changes: RowChanges = (1..=100).map(|number| (vec![TABLES[0], number], None)).collect();
    changes.insert(vec![TABLES[1]], Some(vec![0; LONG].into()));
    disk.commit(&changes).unwrap();
    drop(disk);
    let disk = LocalDisk::open(dir.path()).unwrap();
    assert!(numbers(&disk).is_empty());
    // The very bytes that began the earlier pass.
    put(&disk, 1, SHORT);
    drop(disk);
    assert_eq!(numbers(&LocalDisk::open(dir.path()).unwrap()), [1]);
}

#[test]
fn a_front_log_that_was_cut_is_named() {
    let dir = hundred_rows(SHORT);
    File::options().write(true).open(dir.path().join("front")).unwrap().set_len(4096).unwrap();
    assert!(matches!(
        LocalDisk::open(dir.path()),
        Err(StoreError::Wiped { how: "is too short", .. })
    ));
}

#[test]
fn a_clean_stop_leaves_no_journal_to_read_and_takes_no_more_commits() {
    let dir = hundred_rows(LONG);
    // The flush is waited for only so long, and on a busy machine the journal may be left as it is.
    let is_emptied = (0..10).any(|_| {
        let disk = LocalDisk::open(dir.path()).unwrap();
        put(&disk, 101, SHORT);
        disk.close().unwrap();
        assert!(disk.commit(&[(vec![TABLES[0], 0], Some(Bytes::new()))].into()).is_err());
        fs::metadata(journal(dir.path())).unwrap().len() == 0
    });
    assert!(is_emptied);
    let disk = LocalDisk::open(dir.path()).unwrap();
    assert_eq!(numbers(&disk), (1..=101).collect::<Vec<_>>());
    put(&disk, 1, LONG + 1);
    drop(disk);
    assert_eq!(
        LocalDisk::open(dir.path()).unwrap().get(&[TABLES[0], 1]).unwrap().unwrap().len(),
        LONG + 1
    );
}

#[test]
fn a_key_that_fjall_cannot_take_or_that_is_the_databases_own_is_refused() {
    let dir = hundred_rows(SHORT);
    let disk = LocalDisk::open(dir.path()).unwrap();
    let commit = |key: Vec<u8>| disk.commit(&[(key, Some(Bytes::new()))].into());
    for key in [vec![], vec![0], vec![TABLES[1]; 65_536]] {
        assert!(matches!(commit(key), Err(StoreError::Damaged(_))));
    }
    commit(vec![TABLES[1]; 65_535]).unwrap();
    drop(disk);
    assert_eq!(numbers(&LocalDisk::open(dir.path()).unwrap()).len(), 100);
}

fn bytes_in(dir: &Path) -> u64 {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let size = |entry: fs::DirEntry| entry.metadata().map_or(0, |file| file.len());
    entries
        .map(|entry| if entry.path().is_dir() { bytes_in(&entry.path()) } else { size(entry) })
        .sum()
}

#[test]
fn deleted_rows_give_their_space_back_in_every_keyspace_once_it_is_quiet() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    let tables = dir.path().join("rows/keyspaces");
    let wait_until = |holds: &dyn Fn(u64) -> bool| {
        let is_reached = (0..6000).any(|_| {
            disk.tidy().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
            holds(bytes_in(&tables))
        });
        assert!(is_reached, "{} bytes", bytes_in(&tables));
    };
    let all = |tables: &[u8], value: Option<Bytes>| {
        let keys = tables.iter().flat_map(|table| (0..100).map(|number| vec![*table, number]));
        disk.commit(&keys.map(|key| (key, value.clone())).collect()).unwrap();
    };
    // More than any memtable holds.
    all(&[0x03, 0x41, 0x61, 0x81], Some(vec![1; 170_000].into()));
    wait_until(&|bytes| bytes >= 68_000_000);
    // These would wait in the front log, but for the payloads that follow.
    all(&[0x03, 0x41, 0x61], None);
    all(&[0x81], None);
    // The first journal was replaced when it was full, and no emptied keyspace may keep it.
    wait_until(&|bytes| bytes < 1_000_000 && !dir.path().join("rows/0.jnl").exists());
}
