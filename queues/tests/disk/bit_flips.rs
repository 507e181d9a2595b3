//! Flips one bit at a time, in many places of every kind of file of a real directory.
//!
//! The directory must open each time with every row right. Only the payloads that lie at the bit
//! may be harmed, and their readers find that by a checksum of their own. Damage to the index or to
//! the checkpoint must be mended from the other.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::TempDir;
use tidepost_queues::{CheckCursor, Disk, Effort, LocalDisk, Transaction};

use crate::{address, erasure, noise, numbers, overwrite, payload, row, tree};

/// The number of rows, and of payloads.
const COUNT: u8 = 60;
/// The places that are tried in each file.
const PLACES: usize = 12;

/// The payload with this number. Every third compresses.
fn bytes_of(number: u8) -> Bytes {
    if number.is_multiple_of(3) { noise(number, 50).repeat(40).into() } else { noise(number, 2000) }
}

/// The files of a directory whose process was killed. Its payloads lie in a segment, in a log file
/// that has been flushed, and in one that a start replays.
fn killed_directory() -> BTreeMap<PathBuf, Vec<u8>> {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    for number in 1..=COUNT {
        let rows = row(number, 300).rows;
        disk.commit(&Transaction { rows, ..payload(number, bytes_of(number)) }).unwrap();
        match number {
            40 => disk.storage().settle(Effort::Compress).unwrap(),
            45 | 50 => disk.storage().flush().unwrap(),
            _ => {}
        }
    }
    drop(disk);
    let files = tree(dir.path()).into_iter();
    let within = |path: PathBuf| path.strip_prefix(dir.path()).unwrap().to_owned();
    files.map(|(path, bytes)| (within(path), bytes)).filter(|(path, _)| path != "reserve").collect()
}

fn write_files(data: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) {
    for (path, bytes) in files {
        fs::create_dir_all(data.join(path).parent().unwrap()).unwrap();
        fs::write(data.join(path), bytes).unwrap();
    }
}

/// Opens the directory and scrubs it. Returns the numbers of the payloads that do not read back.
fn check(data: &Path) -> Vec<u8> {
    let disk = LocalDisk::open(data).unwrap();
    assert!(numbers(&disk).into_iter().eq(1..=COUNT));
    let mut cursor = CheckCursor::default();
    while !cursor.is_done() {
        disk.storage().check_some(&mut cursor).unwrap();
    }
    if disk.storage().report().mended > 0 {
        disk.storage().settle(Effort::Routine).unwrap();
    }
    let is_harmed = |number: &u8| disk.read(address(*number), 2000).ok() != Some(bytes_of(*number));
    (1..=COUNT).filter(is_harmed).collect()
}

#[test]
fn one_flipped_bit_loses_no_row_and_harms_only_the_payload_that_lies_there() {
    let files = killed_directory();
    for kind in ["log", "segments", "checkpoint", "index/checksums", "index/rows", "high-water"] {
        assert!(files.keys().any(|path| path.starts_with(kind)), "there is no {kind}");
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for (path, bytes) in files.iter().filter(|(path, _)| *path != Path::new("format")) {
        // Zeros at the end of a log file are only room for more.
        let used = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let places = if path.starts_with("log") { 5 * PLACES } else { PLACES };
        for _ in 0..places.min(used) {
            let at = rng.usize(..used);
            let mut flipped = files.clone();
            flipped.get_mut(path).unwrap()[at] ^= 1 << rng.u8(..8);
            let dir = TempDir::new().unwrap();
            write_files(dir.path(), &flipped);
            let harmed = check(dir.path());
            let holds_payloads = path.starts_with("log") || path.starts_with("segments");
            assert!(harmed.len() <= holds_payloads.into(), "{path:?} at {at} harms {harmed:?}");
            if path.starts_with("checkpoint") {
                fs::remove_dir_all(dir.path().join("index")).unwrap();
                assert!(check(dir.path()).is_empty(), "{path:?} at {at} was not mended");
            }
        }
    }
}

#[test]
fn a_table_that_rots_while_it_is_in_use_is_rebuilt_by_its_reader() {
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    for number in 1..=COUNT {
        disk.commit(&row(number, 20_000)).unwrap();
    }
    disk.storage().flush().unwrap();
    let index = tree(&dir.path().join("index"));
    let (table, bytes) = index.iter().max_by_key(|(_, bytes)| bytes.len()).unwrap();
    crate::overwrite(table, bytes.len() as u64 / 2, &[!bytes[bytes.len() / 2]]);
    assert!(numbers(&disk).into_iter().eq(1..=COUNT));
    let report = disk.storage().report();
    assert!(report.mended == 1 && report.last_mended.unwrap().contains("index/rows"));
}

#[test]
fn an_index_and_a_checkpoint_that_are_both_damaged_are_refused_untouched() {
    let mut files = killed_directory();
    for (path, bytes) in &mut files {
        if path.starts_with("checkpoint") || path.ends_with("checksums") {
            bytes[30] ^= 1;
        }
    }
    let dir = TempDir::new().unwrap();
    write_files(dir.path(), &files);
    let before = tree(dir.path());
    let refusal = LocalDisk::open(dir.path()).err().unwrap().to_string();
    assert!(
        refusal.contains("checkpoint/, as well as") && refusal.contains("restore"),
        "{refusal}"
    );
    assert!(tree(dir.path()) == before);
}

#[test]
fn a_damaged_checkpoint_is_no_harm_although_a_crash_has_interrupted_the_index() {
    let mut files = killed_directory();
    for (path, bytes) in &mut files {
        if path.starts_with("checkpoint") || path.ends_with("checksums") {
            bytes[30] ^= 1;
        }
    }
    files.insert("index/changing".into(), Vec::new());
    let dir = TempDir::new().unwrap();
    write_files(dir.path(), &files);
    let disk = LocalDisk::open(dir.path()).unwrap();
    assert!(disk.storage().report().last_mended.unwrap().contains("checkpoint/"));
    disk.storage().settle(Effort::Reclaim).unwrap();
    drop(disk);
    // The checkpoint has been made again, so the index can now be rebuilt from it.
    fs::remove_dir_all(dir.path().join("index")).unwrap();
    assert_eq!(numbers(&LocalDisk::open(dir.path()).unwrap()), Vec::from_iter(1..=COUNT));
}

#[test]
fn a_damaged_block_keeps_no_other_part_of_its_file_from_being_erased() {
    const LENGTH: usize = 40_000;
    let dir = TempDir::new().unwrap();
    let disk = LocalDisk::open(dir.path()).unwrap();
    // Each compresses to a block of its own, in which its first 50 bytes can be seen.
    for number in 1..=3 {
        disk.commit(&payload(number, noise(number, 50).repeat(LENGTH / 50).into())).unwrap();
    }
    disk.storage().settle(Effort::Compress).unwrap();
    drop(disk);
    overwrite(&dir.path().join("segments/000000000001.seg"), 0, &[0]);
    let is_stored = |number| {
        let holds = |file: &Vec<u8>| file.windows(50).any(|bytes| bytes == noise(number, 50));
        tree(dir.path()).values().any(holds)
    };
    let disk = LocalDisk::open(dir.path()).unwrap();
    for number in [2, 3] {
        assert!(is_stored(number));
        disk.commit(&erasure(number, LENGTH)).unwrap();
        disk.storage().settle(Effort::Erase).unwrap();
        assert!(!is_stored(number) && !disk.storage().report().is_erasing);
    }
    assert!(is_stored(1) && disk.read(address(1), 1).is_err());
}
