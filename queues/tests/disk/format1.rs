//! Writes data directories of format 1 from its specification, for the tests of the migration. They
//! can then be damaged in ways that the fixtures of a real release cannot show.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use tidepost_queues::RowChanges;
use tidepost_wire::{DiskId, LogId, Tenure, encode};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The path of fjall's journal in a data directory.
pub(crate) const JOURNAL: &str = "rows/0.jnl";
/// The keyspaces in the order in which they are made, each with the first table that it holds.
const KEYSPACES: [(&str, u8); 5] =
    [("state", 0), ("log", 0x40), ("payload", 0x80), ("sent", 0xc0), ("index", 0x60)];
const FRONT_BYTES: usize = 1 << 20;
const SALT: u64 = 0x8123_4567_89ab_cdef;

/// Writes a directory whose database has the transactions `stored`, and whose front log has `newer`.
pub(crate) fn write(data: &Path, stored: &[RowChanges], newer: &[RowChanges]) {
    fs::create_dir_all(data.join("segments")).unwrap();
    let database = fjall::Database::builder(data.join("rows")).open().unwrap();
    let keyspaces = KEYSPACES.map(|(name, _)| database.keyspace(name, Default::default).unwrap());
    for (count, changes) in (1_u64..).zip(stored) {
        let mut batch = database.batch().durability(Some(fjall::PersistMode::Buffer));
        for (key, value) in changes {
            let holds = |at: &usize| KEYSPACES[*at].1 <= key[0];
            let at = (0..KEYSPACES.len()).filter(holds).max_by_key(|at| KEYSPACES[*at].1).unwrap();
            match value {
                Some(value) => batch.insert(&keyspaces[at], &key[..], value.clone()),
                None => batch.remove(&keyspaces[at], &key[..]),
            }
        }
        for keyspace in &keyspaces {
            batch.insert(keyspace, [0], count.to_be_bytes());
        }
        batch.commit().unwrap();
    }
    drop((keyspaces, database));
    // Opening again cuts the journal's 64 MiB of zeros off, which keeps the tests quick.
    drop(fjall::Database::builder(data.join("rows")).open().unwrap());

    let mut front = Vec::new();
    let mut checksum = 0;
    for (count, changes) in (stored.len() as u64..).zip(newer) {
        let body = encode(&((count ^ SALT).to_be_bytes(), changes));
        let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
        hasher.update(&count.to_be_bytes());
        hasher.update(&body);
        checksum = hasher.finalize();
        front.extend(
            [&(body.len() as u32).to_be_bytes()[..], &checksum.to_be_bytes(), &body].concat(),
        );
    }
    front.resize(FRONT_BYTES - 8, 0);
    front.extend(SALT.to_be_bytes());
    fs::write(data.join("front"), front).unwrap();
    fs::write(data.join("high-water"), high_water((stored.len() + newer.len()) as u64)).unwrap();
    fs::write(data.join("format"), "tidepost data 1\n").unwrap();
}

/// The contents of `high-water` after this many transactions.
pub(crate) fn high_water(count: u64) -> Vec<u8> {
    [&count.to_be_bytes()[..], &crc32fast::hash(&count.to_be_bytes()).to_be_bytes()].concat()
}

/// Writes the file with this number of a member's journal. Its entries follow `after`, and have the
/// tenure that it promises.
pub(crate) fn write_journal(
    data: &Path,
    number: u64,
    (disk, tenure, after): (DiskId, Tenure, LogId),
    entries: &[RowChanges],
) {
    let Tenure { epoch, run } = tenure;
    let fields =
        [disk.0, epoch, run, after.tenure.epoch, after.tenure.run, epoch, run, after.number];
    let mut bytes = b"tpjrnl01".to_vec();
    bytes.extend(fields.into_iter().flat_map(u64::to_be_bytes));
    bytes.extend(xxh3_64(&bytes).to_be_bytes());
    bytes.resize(4096, 0);
    for (number, rows) in (after.number + 1..).zip(entries) {
        let no_appends: Vec<(u64, u64, Bytes)> = Vec::new();
        let body = encode(&(1_u32, no_appends, rows, Vec::<u64>::new()));
        let length = (body.len() as u32).to_be_bytes();
        let covered = [&number.to_be_bytes()[..], &length, &[1], &body].concat();
        bytes.extend(xxh3_64_with_seed(&covered, disk.0 ^ run).to_be_bytes());
        bytes.extend(covered);
    }
    fs::create_dir_all(data.join("journal")).unwrap();
    fs::write(data.join(format!("journal/{number:012}.seg")), bytes).unwrap();
}
