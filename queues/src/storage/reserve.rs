//! The *reserve file*: disk space that is held back, so that whatever frees space can still be done
//! when another program has taken every free byte.
//!
//! A write that fails on a full disk is made again after some of the file has been given up. The
//! log may take half of it, so that the other half is left for the flush that lets files go. The
//! file is made whole again as soon as there is room.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::base::error::{Result, StoreError};
use crate::base::files::{FileName, Files};

/// What a write is for, which decides how much of the reserve it may use.
#[derive(Clone, Copy)]
pub(super) enum Claim {
    /// A transaction.
    Log,
    /// The work that frees space.
    Cleaning,
}

/// The reserve file of one directory.
pub(super) struct Reserve {
    files: Arc<dyn Files>,
    /// The size that the file should have.
    whole_bytes: u64,
    /// The size that it has.
    held_bytes: AtomicU64,
    /// Whether some of the file has been given up since the opening, and not been made good.
    is_in_use: AtomicBool,
}

impl Reserve {
    pub(super) fn new(files: Arc<dyn Files>, whole_bytes: u64, held_bytes: u64) -> Self {
        Self { files, whole_bytes, held_bytes: held_bytes.into(), is_in_use: false.into() }
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Ordering::Relaxed)
    }

    /// Whether the disk has been so full that a write needed the reserve, and still is.
    pub(super) fn is_in_use(&self) -> bool {
        self.is_in_use.load(Ordering::Relaxed)
    }

    /// Whether the disk is nearly full, and the file has nothing left to give.
    pub(super) fn is_spent(&self) -> Result<bool> {
        Ok(self.held_bytes() == 0 && self.files.free_bytes()? < self.whole_bytes)
    }

    /// The space that is owed to the reserve, and so is not free for new data.
    pub(super) fn lacking_bytes(&self) -> u64 {
        self.whole_bytes.saturating_sub(self.held_bytes())
    }

    /// Runs `write`. If that fails and the disk is nearly full, gives up some of the reserve and
    /// runs it again.
    pub(super) fn retry<T>(&self, claim: Claim, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        let kept = match claim {
            Claim::Log => self.whole_bytes / 2,
            Claim::Cleaning => 0,
        };
        match write() {
            Err(StoreError::Io { .. })
                if self.held_bytes() > kept && self.files.free_bytes()? < self.whole_bytes =>
            {
                let file = self.files.open(FileName::Reserve)?;
                file.truncate(kept)?;
                // Some file systems give the space out only once the change is synced.
                file.sync()?;
                self.held_bytes.store(kept, Ordering::Relaxed);
                self.is_in_use.store(true, Ordering::Relaxed);
                write()
            }
            result => result,
        }
    }

    /// Makes the file whole, if half as much again would then be free.
    pub(super) fn refill(&self) -> Result<()> {
        let lacking = self.lacking_bytes();
        if lacking > 0 && self.files.free_bytes()? >= lacking + self.whole_bytes / 2 {
            self.held_bytes.store(0, Ordering::Relaxed);
            self.files.create(FileName::Reserve)?.allocate(self.whole_bytes)?;
            self.held_bytes.store(self.whole_bytes, Ordering::Relaxed);
            self.is_in_use.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}
