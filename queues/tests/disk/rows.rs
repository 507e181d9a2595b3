//! Tests that rows and payloads in a real temporary directory read back the same wherever they are:
//! in memory, in fjall's tables, in the log or in a segment. The tests commit, flush, clean, reopen
//! the directory with or without a clean stop, and compare.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{Disk, Effort, LocalDisk, RowChanges, StoreError, Transaction};

use crate::{TABLE, address, erasure, noise, numbers, payload, put, tree};

const TABLES: [u8; 3] = [TABLE, 0x41, 0xc1];

/// The disk space that all under `dir` takes.
fn allocated(dir: &Path) -> u64 {
    tree(dir).keys().map(|path| path.metadata().unwrap().blocks() * 512).sum()
}

#[test]
fn reads_agree_with_a_map_through_flushes_compactions_crashes_and_clean_stops() {
    let dir = TempDir::new().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut disk = LocalDisk::open(dir.path()).unwrap();
    let mut model = BTreeMap::new();
    for step in 0..1500_u32 {
        let mut changes = RowChanges::new();
        for _ in 0..rng.usize(1..=4) {
            let value = (rng.u8(..3) > 0).then(|| step.to_be_bytes().repeat(rng.usize(..1000)));
            changes.insert(vec![TABLES[rng.usize(..3)], rng.u8(..24)], value.map(Bytes::from));
        }
        disk.commit(&Transaction::of_rows(changes.clone())).unwrap();
        for (key, value) in changes {
            assert_eq!(disk.get(&key).unwrap(), value);
            model.remove(&key);
            model.extend(value.map(|value| (key, value)));
        }
        match rng.u8(..120) {
            0..4 => disk.storage().flush().unwrap(),
            4 => disk.storage().settle(Effort::Reclaim).unwrap(),
            5 | 6 => {
                if rng.bool() {
                    disk.storage().close().unwrap();
                }
                drop(disk);
                disk = LocalDisk::open(dir.path()).unwrap();
                assert_eq!(disk.storage().report().last_mended, None);
            }
            _ => {}
        }
        for table in TABLES {
            let start = vec![table, rng.u8(..8)];
            let end = vec![table, rng.u8(8..30)];
            let limit = rng.usize(..20);
            let expected = model.range(start.clone()..end.clone()).take(limit);
            let found = disk.scan(&start[..]..&end, limit).unwrap();
            assert!(found.iter().map(|(key, value)| (key, value)).eq(expected), "at step {step}");
        }
    }
}

#[test]
fn a_transaction_of_any_size_takes_one_sync() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    for (number, length) in (1..).zip([1, 20_000, 5 << 20]) {
        let rows = crate::row(number, length).rows;
        disk.commit(&Transaction { rows, ..payload(number, noise(number, length)) }).unwrap();
        assert_eq!(disk.syncs(), u64::from(number));
    }
}

#[test]
fn a_key_that_fjall_cannot_take_or_that_is_the_storages_own_is_refused() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    let commit = |key| disk.commit(&Transaction::of_rows([(key, Some(Bytes::new()))].into()));
    for key in [vec![], vec![0, 1], vec![255], vec![TABLES[1]; 65_536]] {
        assert!(matches!(commit(key), Err(StoreError::Damaged(_))));
    }
    commit(vec![TABLES[1]; 65_535]).unwrap();
    put(&disk, 1, 1).unwrap();
    disk.storage().close().unwrap();
    assert!(put(&disk, 2, 1).is_err(), "a closed storage takes no commit");
    drop(disk);
    assert_eq!(numbers(&LocalDisk::open(dir.path()).unwrap()), [1]);
}

#[test]
fn deleted_rows_and_released_payloads_give_their_space_back_once_it_is_quiet() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    let keys = |table: u8| (0..2000_u16).map(move |n| [&[table][..], &n.to_be_bytes()].concat());
    let mut seconds = 0..;
    let mut wait = || {
        for second in seconds.by_ref().take(5) {
            while disk.storage().maintain(Duration::from_secs(second)).unwrap() {}
        }
        let account = disk.storage().account().unwrap();
        let sum = account.history + account.index + account.reserve + account.cleanable;
        assert!(sum.abs_diff(allocated(dir.path())) < sum / 10, "{account:?}");
        sum - account.reserve
    };
    for (number, table) in (1..).zip(TABLES) {
        let rows = keys(table).zip(0..).map(|(key, n)| (key, Some(noise(n as u8, 2000)))).collect();
        disk.commit(&Transaction { rows, ..payload(number, noise(number, 4 << 20)) }).unwrap();
    }
    assert!(wait() > 24_000_000);
    for (number, table) in (1..).zip(TABLES) {
        let rows = keys(table).map(|key| (key, None)).collect();
        disk.commit(&Transaction { rows, erases: false, ..erasure(number, 4 << 20) }).unwrap();
    }
    let left = wait();
    assert!(left < 1_500_000, "{left} bytes are left");
}

#[test]
fn an_erasure_wipes_a_payload_and_copies_none_of_its_large_neighbours() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    let lengths = [1 << 20, 100, 1 << 20];
    for (number, length) in (1..).zip(lengths) {
        disk.commit(&payload(number, noise(number, length))).unwrap();
    }
    let is_in_a_file = || {
        let holds = |bytes: &Vec<u8>| memchr::memmem::find(bytes, &noise(2, 100)).is_some();
        tree(dir.path()).values().any(holds)
    };
    assert!(is_in_a_file());
    disk.commit(&erasure(2, 100)).unwrap();
    assert!(disk.storage().report().is_erasing);
    disk.storage().settle(Effort::Erase).unwrap();
    let report = disk.storage().report();
    assert_eq!((is_in_a_file(), report.is_erasing, report.moved_bytes), (false, false, 0));
    for number in [1, 3] {
        assert!(disk.read(address(number), 1 << 20).unwrap() == noise(number, 1 << 20));
    }
}

#[test]
fn text_is_compressed_and_reads_back_while_noise_stays_where_it_is() {
    let text = Bytes::from("{\"sensor\":\"tide\",\"level\":1.25}\n".repeat(100_000));
    for (bytes, is_moved) in [(text, true), (noise(1, 3_000_000), false)] {
        let dir = TempDir::new().unwrap();
        let disk = LocalDisk::open(dir.path()).unwrap();
        disk.commit(&payload(1, bytes.clone())).unwrap();
        disk.storage().settle(Effort::Compress).unwrap();
        let account = disk.storage().account().unwrap();
        assert_eq!(account.history + account.cleanable < 500_000, is_moved, "{account:?}");
        assert_eq!(disk.storage().report().moved_bytes > 0, is_moved);
        assert!(disk.read(address(1).plus(70_000), 200_000).unwrap() == bytes[70_000..270_000]);
    }
}
