//! Tests of the backup format, on real temporary directories and with no server. A backup must hold
//! all that was committed when it began, whatever is written meanwhile. A reader must refuse one
//! that is cut, altered or malformed, and a restore one of another server's name or key.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{
    Backup, BackupError, BackupReader, Disk, Effort, LocalDisk, Loss, Rows, ServerFiles, Store,
    StoreError, Transaction, Writer,
};
use tidepost_wire::{PublicKey, SecretKey};

use crate::{FIRST_LOG, address, erasure, noise, payload};

/// Some tables, of which the last is unknown to this release.
const TABLES: [u8; 3] = [0x03, 0x61, 0xfe];

fn files() -> ServerFiles {
    ServerFiles { config: "config".into(), key: "key".into(), token: "token".into() }
}

fn key(seed: u8) -> PublicKey {
    SecretKey::from_seed([seed; 32]).public()
}

fn open() -> (TempDir, Arc<LocalDisk>) {
    let dir = TempDir::new().unwrap();
    let disk = Arc::new(LocalDisk::open(dir.path()).unwrap());
    (dir, disk)
}

fn put(disk: &LocalDisk, number: u8, length: Option<usize>) {
    let row = |table| (vec![table, number], length.map(|length| vec![number; length].into()));
    disk.commit(&Transaction::of_rows(TABLES.map(row).into())).unwrap();
}

fn put_payload(disk: &LocalDisk, number: u8, length: usize) {
    disk.commit(&payload(number, noise(number, length))).unwrap();
}

fn rows(disk: &LocalDisk) -> Vec<(Vec<u8>, Bytes)> {
    TABLES
        .iter()
        .flat_map(|table| disk.scan(&[*table][..]..&[table + 1], usize::MAX).unwrap())
        .collect()
}

fn whole(backup: Backup) -> Vec<u8> {
    backup.collect::<Vec<_>>().concat()
}

fn small_backup() -> Vec<u8> {
    let (_dir, disk) = open();
    put(&disk, 1, Some(10));
    put_payload(&disk, 1, 50);
    whole(Backup::start(disk, &files()).unwrap())
}

fn refusal(bytes: &[u8]) -> BackupError {
    BackupReader::start(bytes).and_then(BackupReader::check).unwrap_err()
}

fn restore(bytes: &[u8], data: &Path, name: &str, key: PublicKey) -> Result<(), BackupError> {
    BackupReader::start(bytes)?.restore(data, &name.parse().unwrap(), &key).map(drop)
}

#[test]
fn a_backup_is_of_its_first_moment_whatever_is_written_flushed_or_removed_meanwhile() {
    let (dir, disk) = open();
    (1..=40).for_each(|number| put(&disk, number, Some(20_000)));
    put_payload(&disk, 7, 2_500_000);
    put_payload(&disk, 8, 100);
    disk.storage().flush().unwrap();
    // These wait in memory, over rows and payloads that the index has.
    disk.commit(&erasure(8, 100)).unwrap();
    put(&disk, 2, Some(5));
    let changes = [(vec![TABLES[1], 3], None), (vec![TABLES[2], 200], Some(Bytes::new()))];
    disk.commit(&Transaction::of_rows(changes.into())).unwrap();
    let then = rows(&disk);
    let backup = Backup::start(disk.clone(), &files()).unwrap();

    (1..=250).for_each(|number| put(&disk, number, Some(20_001)));
    (1..=250).for_each(|number| put(&disk, number, None));
    disk.commit(&erasure(7, 2_500_000)).unwrap();
    disk.storage().settle(Effort::Compress).unwrap();
    let bytes = whole(backup);
    assert!(memchr::memmem::find(&bytes, &noise(8, 100)).is_none(), "a released payload is in it");
    disk.storage().settle(Effort::Compress).unwrap();
    assert!(!dir.path().join(FIRST_LOG).exists());

    let target = TempDir::new().unwrap();
    let data = target.path().join("data");
    assert!(*BackupReader::start(&bytes[..]).unwrap().files() == files());
    restore(&bytes, &data, "north", key(1)).unwrap();
    let restored = Arc::new(LocalDisk::open(&data).unwrap());
    assert!(rows(&restored) == then);
    assert!(restored.read(address(7), 2_500_000).unwrap() == noise(7, 2_500_000));
    assert_eq!(Rows::new(restored).new_loss().unwrap(), Some(Loss::Restored));
}

#[test]
fn a_backup_leaves_out_only_the_pages_that_cannot_be_read() {
    let (dir, disk) = open();
    put_payload(&disk, 7, 300_000);
    disk.storage().settle(Effort::Reclaim).unwrap();
    let log = File::options().write(true).open(dir.path().join(FIRST_LOG)).unwrap();
    log.set_len(200_000).unwrap();
    let mut backup = Backup::start(disk, &files()).unwrap();
    let bytes = backup.by_ref().collect::<Vec<_>>().concat();
    assert!(!backup.is_whole());

    let target = TempDir::new().unwrap();
    let data = target.path().join("data");
    restore(&bytes, &data, "north", key(1)).unwrap();
    let restored = LocalDisk::open(&data).unwrap();
    assert!(restored.read(address(7), 190_000).unwrap() == noise(7, 300_000)[..190_000]);
    assert!(matches!(restored.read(address(7), 300_000), Err(StoreError::Damaged(_))));
}

#[test]
fn a_backup_that_is_cut_anywhere_or_has_any_bit_flipped_is_refused() {
    let bytes = small_backup();
    assert_eq!(BackupReader::start(&bytes[..]).unwrap().check().unwrap().bytes, bytes.len() as u64);
    for length in 1..bytes.len() {
        assert!(
            matches!(refusal(&bytes[..length]), BackupError::Cut(at) if at == length as u64),
            "at {length}"
        );
    }
    for bit in 0..bytes.len() * 8 {
        let mut altered = bytes.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        refusal(&altered);
    }
}

#[test]
fn other_files_and_trailing_bytes_are_each_named() {
    let bytes = small_backup();
    assert!(matches!(refusal(b""), BackupError::Foreign));
    assert!(matches!(refusal(b"name = 'north'\n[link]\nlisten = 'none'"), BackupError::Foreign));
    assert!(matches!(refusal(&[&bytes[..], b"\n"].concat()), BackupError::Trailing(_)));
}

#[test]
fn frames_with_good_hashes_must_still_make_sense() {
    let forged = |format: u8, frames: &[(u8, Vec<u8>)]| {
        let mut bytes = [&b"tidepost backup\n"[..], &[0, 0, 0, format, 0, 0, 0, format]].concat();
        for (kind, body) in
            [(1, vec![]), (1, vec![]), (1, vec![])].iter().chain(frames).chain(&[(4, vec![])])
        {
            bytes.extend([&[*kind][..], &(body.len() as u32).to_be_bytes(), body].concat());
            bytes.extend(*blake3::hash(&bytes).as_bytes());
        }
        BackupReader::start(&bytes[..]).and_then(BackupReader::check)
    };
    let row = |key: &[u8]| (2, [&[0, key.len() as u8, 0, 0, 0, 0], key].concat());
    let piece =
        |number: u64, at: u64| (3, [&number.to_be_bytes()[..], &at.to_be_bytes(), b"x"].concat());
    let range = |arena: u64, offset: u64, purpose: u8| {
        (
            6,
            [&arena.to_be_bytes()[..], &offset.to_be_bytes(), &[purpose, 0, 0, 0, 1], b"x"]
                .concat(),
        )
    };
    forged(1, &[row(&[3]), row(&[4]), piece(1, 0), piece(1, 1), piece(2, 0)]).unwrap();
    forged(2, &[row(&[3]), range(1, 5, 0), range(1, 6, 3), range(2, 0, 0)]).unwrap();
    for frames in [
        vec![piece(1, 0)],
        vec![range(1, u64::MAX, 0)],
        vec![range(1, 5, 0), range(1, 5, 0)],
        vec![range(1, 0, 4)],
        vec![range(1, 0, 0), row(&[3])],
        vec![(6, vec![1])],
    ] {
        assert!(matches!(forged(2, &frames), Err(BackupError::Altered { .. })), "{frames:?}");
    }
    for frames in [
        vec![range(1, 0, 0)],
        vec![row(&[])],
        vec![row(&[0, 0])],
        vec![row(&[4]), row(&[3])],
        vec![(2, vec![0, 1, 255, 255, 255, 255, 3])],
        vec![piece(1, u64::MAX)],
        vec![piece(1, 0), piece(1, 0)],
        vec![piece(1, 0), row(&[3])],
        vec![(3, vec![1])],
        vec![(1, b"a fourth file".into())],
    ] {
        assert!(matches!(forged(1, &frames), Err(BackupError::Altered { .. })), "{frames:?}");
    }
}

#[test]
fn a_payload_that_cannot_be_read_is_left_out_and_the_rest_is_saved() {
    let (dir, disk) = open();
    put_payload(&disk, 1, 20 << 20);
    put_payload(&disk, 2, 50);
    disk.storage().flush().unwrap();
    std::fs::write(dir.path().join(FIRST_LOG), "short").unwrap();
    let bytes = whole(Backup::start(disk, &files()).unwrap());
    let data = dir.path().join("restored");
    restore(&bytes, &data, "north", key(1)).unwrap();
    let restored = LocalDisk::open(&data).unwrap();
    assert!(matches!(restored.read(address(1), 1), Err(StoreError::Damaged(_))));
    assert_eq!(restored.read(address(2), 50).unwrap(), noise(2, 50));
}

#[test]
fn a_source_that_has_closed_ends_the_backup_with_the_reason() {
    let (_dir, disk) = open();
    let backup = Backup::start(disk.clone(), &files()).unwrap();
    disk.storage().end();
    let refusal = refusal(&whole(backup));
    assert!(matches!(refusal, BackupError::Unfinished(why) if why.contains("stopped")));
}

#[test]
fn data_is_restored_only_under_its_own_name_and_key() {
    let (_dir, disk) = open();
    let north = "north".parse().unwrap();
    let mut store = Store::open(disk.clone(), &north).unwrap();
    store.trust().learn_keys([(north, key(1))]).unwrap();
    store.request_commit();
    Writer::new(disk.clone()).write(&store.take_commit().unwrap()).unwrap();
    let bytes = whole(Backup::start(disk, &files()).unwrap());
    let restored =
        |name, key| restore(&bytes, &TempDir::new().unwrap().path().join("data"), name, key);
    assert!(matches!(
        restored("south", key(1)),
        Err(BackupError::Store(StoreError::OtherServer { .. }))
    ));
    assert!(matches!(restored("north", key(2)), Err(BackupError::Store(StoreError::OtherKey(_)))));
    restored("north", key(1)).unwrap();
}
