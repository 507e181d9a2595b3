//! The count of transactions, kept apart because a hole in a log looks like its end.
//!
//! The file is written after each transaction and not synced, so it can lag but cannot lead.
//! Whoever has the directory open holds its lock.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::placement;
use crate::base::error::{Result, StoreError};

pub(super) const FILE: &str = "high-water";
const MOST_BYTES: u64 = 64;
/// A thread of the last opening may be just about to let go.
const LOCK_TRIES: usize = 20;
const LOCK_POLL: Duration = Duration::from_millis(10);

pub(super) struct HighWater {
    file: File,
    path: PathBuf,
    /// What it held when it was locked.
    found: Vec<u8>,
    /// The count that was last written, or 0 if none has been since it was locked.
    marked: AtomicU64,
}

impl HighWater {
    pub(super) fn create(data: &Path) -> io::Result<()> {
        fs::write(data.join(FILE), [])
    }

    pub(super) fn lock(data: &Path) -> Result<Self> {
        let path = data.join(FILE);
        let failed = |error| StoreError::io(format_args!("open {}", path.display()), error);
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(failed)?;
        for _ in 0..LOCK_TRIES {
            match file.try_lock() {
                Ok(()) => {
                    // One that cannot be read says nothing.
                    let mut found = Vec::new();
                    let _ = (&file).take(MOST_BYTES).read_to_end(&mut found);
                    return Ok(Self { file, path, found, marked: 0.into() });
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
        Err(StoreError::Locked(data.to_owned()))
    }

    /// The transactions that there were at least, when it was locked.
    pub(super) fn reached(&self) -> u64 {
        let count = self.found.first_chunk().map_or(0, |count| u64::from_be_bytes(*count));
        if self.found.starts_with(&encode(count)) { count } else { 0 }
    }

    pub(super) fn mark(&self, count: u64) -> Result<()> {
        self.file.write_all_at(&encode(count), 0).map_err(|error| self.failed(error))?;
        self.marked.store(count, Ordering::Relaxed);
        Ok(())
    }

    /// Fails if it no longer holds the last mark, as when an older copy of the directory has been written over it.
    pub(super) fn check_contents(&self) -> Result<()> {
        match self.marked.load(Ordering::Relaxed) {
            0 => Ok(()),
            count => placement::check_bytes(&self.file, &self.path, 0, count.to_be_bytes()),
        }
    }

    /// Makes sure that the next start knows of `count`, though the log that told of it is cut.
    pub(super) fn raise(&self, count: u64) -> Result<()> {
        self.mark(count.max(self.reached()))?;
        self.file.sync_all().map_err(|error| self.failed(error))
    }

    /// Undoes [`HighWater::raise`].
    pub(super) fn put_back(&self) -> Result<()> {
        self.marked.store(0, Ordering::Relaxed);
        let cut = || {
            if self.found.len() < encode(0).len() {
                self.file.set_len(self.found.len() as u64)
            } else {
                Ok(())
            }
        };
        let written = self.file.write_all_at(&self.found, 0).and_then(|()| cut());
        written.and_then(|()| self.file.sync_all()).map_err(|error| self.failed(error))
    }

    fn failed(&self, error: io::Error) -> StoreError {
        StoreError::io(format_args!("write {}", self.path.display()), error)
    }
}

/// A child process that is being started has a copy of the descriptor, so closing ours is not enough.
impl Drop for HighWater {
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// With a checksum, so that a torn file is taken as saying nothing.
fn encode(count: u64) -> Vec<u8> {
    let count = count.to_be_bytes();
    [&count[..], &crc32fast::hash(&count).to_be_bytes()].concat()
}
