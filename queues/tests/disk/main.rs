//! Tests of the storage layer on real directories, for what the simulator's disk cannot show:
//! locks, fjall, file formats, and files that are damaged, removed or from another release. Each
//! test works in a temporary directory of its own, in this process and with no server. Throughout,
//! a write that was reported as synced must be read back, or its loss must be reported.

mod backups;
mod bit_flips;
mod directory;
mod format1;
mod journal;
mod losses;
mod migration;
mod newer;
mod placement;
mod rows;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tidepost_queues::{Address, Arena, Disk, Payload, Purpose, Released, Result, Transaction};

/// The table of the tests' rows. It is one that holds no extents.
const TABLE: u8 = 0x03;
/// The path of the first log file in a data directory.
const FIRST_LOG: &str = "log/000000000001.log";

/// Every file under `dir`, with its bytes.
fn tree(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                tree(&path)
            } else {
                [(path.clone(), fs::read(path).unwrap())].into()
            }
        })
        .collect()
}

/// A transaction with the row `number`, whose value is that byte `length` times.
fn row(number: u8, length: usize) -> Transaction {
    Transaction::of_rows([(vec![TABLE, number], Some(vec![number; length].into()))].into())
}

fn put(disk: &dyn Disk, number: u8, length: usize) -> Result<()> {
    disk.commit(&row(number, length))
}

/// The numbers of the rows, each of which must have the value that [`row`] gives it.
fn numbers(disk: &dyn Disk) -> Vec<u8> {
    let rows = disk.scan(&[TABLE][..]..&[TABLE + 1], usize::MAX).unwrap();
    assert!(rows.iter().all(|(key, value)| value.iter().all(|byte| *byte == key[1])));
    rows.iter().map(|(key, _)| key[1]).collect()
}

/// The address of the payload `number`, which has an arena of its own.
fn address(number: u8) -> Address {
    Address { arena: Arena(number.into()), offset: 0 }
}

/// Bytes that do not compress, and that differ for each number.
fn noise(number: u8, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(number.into()).fill(&mut bytes);
    bytes.into()
}

fn payload(number: u8, bytes: Bytes) -> Transaction {
    let payloads = [(address(number), Payload { purpose: Purpose::History, bytes })].into();
    Transaction { payloads, ..Transaction::default() }
}

/// A transaction that releases the payload `number`, and asks for an erasure.
fn erasure(number: u8, length: usize) -> Transaction {
    let released = Released { start: address(number), length: length as u64, has_records: true };
    Transaction { released: vec![released], erases: true, ..Transaction::default() }
}

fn overwrite(file: &Path, at: u64, bytes: &[u8]) {
    File::options().write(true).open(file).unwrap().write_all_at(bytes, at).unwrap();
}

/// The offset in a file at which the value of the row `number` begins.
fn place_of(file: &Path, number: u8) -> u64 {
    fs::read(file).unwrap().windows(64).position(|bytes| bytes == [number; 64]).unwrap() as u64
}
