//! The front log: the newest small transactions, which have not been handed to the database yet.
//!
//! Its file is written in full when it is made, and only overwritten after that. So a sync has no
//! block to allocate and no length to record, and costs one write.
//!
//! A record is its body's length, a checksum, and the body: a tag and the changes. The checksum goes on from that of the
//! record before it, and the first from the database's count of transactions. So nothing that an
//! earlier pass left in the file can be taken for a part of this one.
//!
//! A tag is the count of transactions before the record, mixed with the random salt that ends the file.
//! It shows a record beyond a hole, and no payload can imitate it.

use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tidepost_wire::{decode, encode};

use super::placement;
use crate::base::disk::RowChanges;
use crate::base::error::{Result, StoreError};

pub(super) const FILE: &str = "front";
const FILE_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;
const LENGTH_BYTES: usize = 4;
const HEAD_BYTES: usize = 8;
const TAG_BYTES: usize = 8;
/// Where the records end and the salt begins.
const LOG_BYTES: usize = FILE_BYTES - TAG_BYTES;
/// A tag that is further than this from the count is taken for other bytes.
const NEAR: u64 = 1 << 20;
/// A larger transaction is not worth writing twice.
const MOST_BYTES: usize = 16 << 10;

pub(super) struct FrontLog {
    file: File,
    path: PathBuf,
    salt: u64,
    /// The last bytes of the file, which are the salt unless that was zeroed.
    ending: [u8; TAG_BYTES],
    /// Where the last record starts, if there is one.
    newest: Option<usize>,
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

fn new_salt() -> u64 {
    RandomState::new().hash_one(()) | 1 << 63
}

/// Reading ahead would fill the cache with larger pieces.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn forbid_read_ahead(file: &File) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random)?;
    Ok(())
}

/// The file as a start finds it.
pub(super) struct FrontFile {
    path: PathBuf,
    bytes: Vec<u8>,
    /// What has become of it, if it is gone as a whole.
    pub(super) wiped: Option<&'static str>,
}

/// What the file holds beyond the database's transactions.
pub(super) struct Replay {
    changes: RowChanges,
    newest: Option<usize>,
    end: usize,
    checksum: u32,
    /// The transactions that can be read, the database's too, and those that there were at least.
    pub(super) count: u64,
    pub(super) reached: u64,
    /// Whether there are signs of a record that follows the readable ones.
    pub(super) has_hole: bool,
}

impl FrontFile {
    pub(super) fn read(data: &Path) -> Result<Self> {
        let (path, mut bytes) = (data.join(FILE), Vec::with_capacity(FILE_BYTES));
        let read = File::open(&path).and_then(|file| {
            super::forget_cached(&file)?;
            forbid_read_ahead(&file)?;
            file.take(FILE_BYTES as u64).read_to_end(&mut bytes)
        });
        let wiped = match read {
            Ok(FILE_BYTES) => {
                bytes.iter().rev().all(|byte| *byte == 0).then_some("holds only zeros")
            }
            Ok(_) => Some("is too short"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some("is missing"),
            Err(error) => {
                return Err(StoreError::io(format_args!("read {}", path.display()), error));
            }
        };
        bytes.resize(FILE_BYTES, 0);
        Ok(Self { path, bytes, wiped })
    }

    /// For a database that holds `count` transactions.
    pub(super) fn replay(&self, count: u64) -> Replay {
        let mut seen = Replay {
            changes: RowChanges::new(),
            newest: None,
            end: 0,
            checksum: 0,
            count,
            reached: 0,
            has_hole: false,
        };
        while self.take_record(&mut seen).is_some() {}
        let salt = self.salt();
        let near = |tag: &[u8]| {
            let tagged = u64::from_be_bytes(tag.try_into().ok()?) ^ salt?;
            (tagged.abs_diff(seen.count) < NEAR).then_some(tagged)
        };
        let rest = self.bytes.get(seen.end + HEAD_BYTES..LOG_BYTES).unwrap_or_default();
        let (next, rest) = rest.split_at(TAG_BYTES.min(rest.len()));
        // No count is high enough to change a tag's first byte, so that is the salt's.
        let starts =
            salt.into_iter().flat_map(|salt| memchr::memchr_iter(salt.to_be_bytes()[0], rest));
        let tags = starts.filter_map(|start| rest.get(start..start + TAG_BYTES));
        // A record is written only once all before it are synced. The next one's own tag may be torn.
        let later = tags.filter_map(near).max().filter(|later| *later > seen.count);
        seen.reached = later.unwrap_or(seen.count);
        seen.has_hole = near(next).map_or(later.is_some(), |next| next == seen.count);
        seen
    }

    fn take_record(&self, seen: &mut Replay) -> Option<()> {
        let (length, rest) = self.bytes[seen.end..LOG_BYTES].split_first_chunk()?;
        let (stated, rest) = rest.split_first_chunk()?;
        let body = rest.get(..u32::from_be_bytes(*length) as usize)?;
        let found = Some(checksum(seen.checksum, seen.count, body))
            .filter(|sum| sum.to_be_bytes() == *stated)?;
        seen.changes.extend(decode::<RowChanges>(body.get(TAG_BYTES..)?).ok()?);
        seen.newest = Some(seen.end);
        (seen.end, seen.checksum, seen.count) =
            (seen.end + HEAD_BYTES + body.len(), found, seen.count + 1);
        Some(())
    }

    /// Unless it was zeroed.
    fn salt(&self) -> Option<u64> {
        self.bytes.last_chunk().map(|salt| u64::from_be_bytes(*salt)).filter(|salt| salt >> 63 == 1)
    }

    /// Gives also the changes that it holds beyond the database's first `count` transactions.
    pub(super) fn open(self, count: u64) -> Result<(FrontLog, RowChanges)> {
        let Replay { changes, newest, end, checksum, count, .. } = self.replay(count);
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&self.path);
        let file = file.and_then(|file| forbid_read_ahead(&file).map(|()| file));
        let file = file
            .map_err(|error| StoreError::io(format_args!("open {}", self.path.display()), error))?;
        let salt = self.salt().unwrap_or_else(new_salt);
        let ending = self.bytes.last_chunk().copied().unwrap_or_default();
        Ok((
            FrontLog { file, path: self.path, salt, ending, newest, end, checksum, count },
            changes,
        ))
    }

    /// The same after a rollback. What cannot be read now is erased, so that no later count can bring it back.
    pub(super) fn open_wiping_the_rest(self, count: u64) -> Result<(FrontLog, RowChanges)> {
        let (mut log, changes) = self.open(count)?;
        log.ending = log.salt.to_be_bytes();
        let rest = [&vec![0; LOG_BYTES - log.end][..], &log.ending].concat();
        let wiped = log.file.write_all_at(&rest, log.end as u64).and_then(|()| log.file.sync_all());
        let wiped = wiped.and_then(|()| log.path.parent().map_or(Ok(()), super::sync));
        wiped
            .map_err(|error| StoreError::io(format_args!("write {}", log.path.display()), error))?;
        Ok((log, changes))
    }
}

impl FrontLog {
    pub(super) fn create(data: &Path) -> io::Result<()> {
        // A page at a time, so that the cache keeps it in pieces of which a sync writes only one.
        let mut file = File::create(data.join(FILE))?;
        (0..FILE_BYTES / PAGE_BYTES).try_for_each(|_| file.write_all(&[0; PAGE_BYTES]))?;
        file.write_all_at(&new_salt().to_be_bytes(), LOG_BYTES as u64)
    }

    /// The transactions so far, here and in the database.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// Writes and syncs a transaction if it is small and there is room, and tells whether it did.
    /// A crash leaves it whole, or leaves a record that fails its checksum and is written over.
    pub(super) fn try_append(&mut self, changes: &RowChanges) -> Result<bool> {
        let bytes: usize = changes
            .iter()
            .map(|(key, value)| key.len() + value.as_ref().map_or(0, |v| v.len()))
            .sum();
        let body = (bytes <= MOST_BYTES)
            .then(|| encode(&((self.count ^ self.salt).to_be_bytes(), changes)));
        let Some(body) = body.filter(|body| self.end + HEAD_BYTES + body.len() <= LOG_BYTES) else {
            return Ok(false);
        };
        let sum = checksum(self.checksum, self.count, &body);
        let record = [&(body.len() as u32).to_be_bytes()[..], &sum.to_be_bytes(), &body].concat();
        let synced =
            self.file.write_all_at(&record, self.end as u64).and_then(|()| self.file.sync_data());
        synced.map_err(|error| {
            StoreError::io(format_args!("write {}", self.path.display()), error)
        })?;
        self.newest = Some(self.end);
        (self.end, self.checksum, self.count) = (self.end + record.len(), sum, self.count + 1);
        Ok(true)
    }

    /// The database has synced all that is here and more, and now holds `count` transactions.
    pub(super) fn start_again(&mut self, count: u64) {
        self.newest = None;
        (self.end, self.checksum, self.count) = (0, 0, count);
    }

    /// Fails if the file was cut short, or overwritten with a copy that lacks the last record.
    pub(super) fn check_contents(&self) -> Result<()> {
        placement::check_bytes(&self.file, &self.path, LOG_BYTES, self.ending)?;
        let Some(newest) = self.newest else { return Ok(()) };
        placement::check_bytes(
            &self.file,
            &self.path,
            newest + LENGTH_BYTES,
            self.checksum.to_be_bytes(),
        )
    }
}
