//! The front log: the newest small transactions, which have not been handed to the database yet.
//!
//! Its file is written in full when it is made, and only overwritten after that. So a sync has no
//! block to allocate and no length to record, and costs one write.
//!
//! A record is its body's length, a checksum, and the body. The checksum goes on from that of the
//! record before it, and the first from the database's count of transactions. So nothing that an
//! earlier pass left in the file can be taken for a part of this one.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tidepost_wire::{decode, encode};

use crate::{Result, RowChanges, StoreError};

const FILE: &str = "front";
const FILE_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;
const HEAD_BYTES: usize = 8;
/// A larger transaction is not worth writing twice.
const MOST_BYTES: usize = 16 << 10;

pub(super) struct FrontLog {
    file: File,
    path: PathBuf,
    /// Where the next record goes, the checksum that it goes on from, and the transactions before it in all.
    end: usize,
    checksum: u32,
    count: u64,
}

fn checksum(before: u32, count: u64, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(before);
    hasher.update(&count.to_be_bytes());
    hasher.update(body);
    hasher.finalize()
}

impl FrontLog {
    pub(super) fn create(data: &Path) -> io::Result<()> {
        // A page at a time, so that the cache keeps it in pieces of which a sync writes only one.
        let mut file = File::create(data.join(FILE))?;
        (0..FILE_BYTES / PAGE_BYTES).try_for_each(|_| file.write_all(&[0; PAGE_BYTES]))
    }

    /// Gives also the changes that it holds beyond the database's first `count` transactions.
    pub(super) fn open(data: &Path, count: u64) -> Result<(Self, RowChanges)> {
        let (path, mut bytes) = (data.join(FILE), vec![0; FILE_BYTES]);
        let file = OpenOptions::new().read(true).write(true).open(&path).and_then(|file| {
            super::forget_cached(&file)?;
            // Reading ahead would fill the cache with larger pieces.
            #[cfg(target_os = "linux")]
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
            file.read_exact_at(&mut bytes, 0).map(|()| file)
        });
        let damaged = |how| StoreError::damaged(format_args!("{} ({how})", path.display()));
        let file = file.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged("it is missing"),
            io::ErrorKind::UnexpectedEof => damaged("it is too short"),
            _ => StoreError::io(format_args!("read {}", path.display()), error),
        })?;
        let (mut log, mut changes) = (Self { file, path, end: 0, checksum: 0, count }, RowChanges::new());
        while let Some(more) = log.take_record(&bytes) {
            changes.extend(more);
        }
        Ok((log, changes))
    }

    fn take_record(&mut self, bytes: &[u8]) -> Option<RowChanges> {
        let (length, rest) = bytes[self.end..].split_first_chunk()?;
        let (stated, rest) = rest.split_first_chunk()?;
        let body = rest.get(..u32::from_be_bytes(*length) as usize)?;
        let found = Some(checksum(self.checksum, self.count, body)).filter(|sum| sum.to_be_bytes() == *stated)?;
        let changes = decode(body).ok()?;
        (self.end, self.checksum, self.count) = (self.end + HEAD_BYTES + body.len(), found, self.count + 1);
        Some(changes)
    }

    /// The transactions so far, here and in the database.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// Writes and syncs a transaction if it is small and there is room, and tells whether it did.
    /// A crash leaves it whole, or leaves a record that fails its checksum and is written over.
    pub(super) fn try_append(&mut self, changes: &RowChanges) -> Result<bool> {
        let bytes: usize = changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, |v| v.len())).sum();
        let body = (bytes <= MOST_BYTES).then(|| encode(changes));
        let Some(body) = body.filter(|body| self.end + HEAD_BYTES + body.len() <= FILE_BYTES) else {
            return Ok(false);
        };
        let sum = checksum(self.checksum, self.count, &body);
        let record = [&(body.len() as u32).to_be_bytes()[..], &sum.to_be_bytes(), &body].concat();
        let synced = self.file.write_all_at(&record, self.end as u64).and_then(|()| self.file.sync_data());
        synced.map_err(|error| StoreError::io(format_args!("write {}", self.path.display()), error))?;
        (self.end, self.checksum, self.count) = (self.end + record.len(), sum, self.count + 1);
        Ok(true)
    }

    /// The database has synced all that is here, and one transaction more.
    pub(super) fn start_again(&mut self) {
        (self.end, self.checksum, self.count) = (0, 0, self.count + 1);
    }
}
