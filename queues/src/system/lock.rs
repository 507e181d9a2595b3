//! The lock that keeps other processes out of an open data directory.
//!
//! It is an `flock` on the file `high-water`, as in every release, so that a process of one release
//! also keeps out those of another.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use super::files::failed;
use crate::base::error::{Result, StoreError};
use crate::base::files::FileName;
use crate::base::filesystem;

/// How often the lock is tried, since a thread of the last opening may be just about to let go.
const TRIES: usize = 20;
/// The pause between two tries.
const POLL: Duration = Duration::from_millis(10);

/// The lock, which is held until this is dropped.
pub(crate) struct DirectoryLock(File);

impl DirectoryLock {
    pub(crate) fn take(data: &Path) -> Result<Self> {
        let path = data.join(FileName::HighWater.to_string());
        let mut options = filesystem::private_file();
        let file = options.read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(failed("open", &path))?;
        for _ in 0..TRIES {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
                Err(TryLockError::Error(error)) => return Err(failed("open", &path)(error)),
            }
        }
        Err(StoreError::Locked(data.to_owned()))
    }
}

/// A child process that is being started has a copy of the descriptor, so closing ours is not
/// enough.
impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
