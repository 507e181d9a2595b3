//! The parts of a storage that its writer, its readers and its background work all use. Each has
//! its own lock, which is held only briefly.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::catalog::Catalog;
use super::reserve::Reserve;
use super::sizes::Sizes;
use super::view::View;
use crate::base::error::Result;
use crate::base::files::{FileName, Files};
use crate::base::space::DiskSpace;
use crate::log::high_water::HighWater;
use crate::log::next_file::NextFile;

/// The newest files that a snapshot may read. No file up to these is changed while it lasts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Hold {
    pub(super) last_log: u64,
    pub(super) last_segment: u64,
}

/// The snapshots that are being read.
#[derive(Default)]
pub(super) struct Holds {
    pub(super) by_id: BTreeMap<u64, Hold>,
    pub(super) last_id: u64,
    interruptions: u64,
}

impl Holds {
    /// The number of times that all snapshots have been interrupted.
    pub(super) fn interruptions(&self) -> u64 {
        self.interruptions
    }

    /// Whether a snapshot may still read this file.
    pub(super) fn cover(&self, name: FileName) -> bool {
        self.by_id.values().any(|hold| match name {
            FileName::Log(number) => number <= hold.last_log,
            _ => name <= FileName::Segment(hold.last_segment),
        })
    }
}

/// What all threads of a storage share.
pub(super) struct Shared {
    pub(super) files: Arc<dyn Files>,
    pub(super) sizes: Sizes,
    pub(super) salt: u64,
    pub(super) view: View,
    pub(super) high_water: HighWater,
    pub(super) next_file: NextFile,
    pub(super) reserve: Reserve,
    pub(super) catalog: RwLock<Catalog>,
    pub(super) holds: Mutex<Holds>,
    /// The first log file that a start would replay.
    pub(super) first_replayed_file: AtomicU64,
    /// The free bytes below which the server refuses new data, or 0 until it has said.
    pub(super) least_free: AtomicU64,
}

impl Shared {
    pub(super) fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn catalog_mut(&self) -> RwLockWriteGuard<'_, Catalog> {
        self.catalog.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn holds(&self) -> MutexGuard<'_, Holds> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn first_replayed_file(&self) -> u64 {
        self.first_replayed_file.load(Ordering::SeqCst)
    }

    pub(super) fn set_first_replayed_file(&self, number: u64) {
        self.first_replayed_file.store(number, Ordering::SeqCst);
    }

    /// Makes every snapshot that is being read fail at its next step, and lets its files go.
    pub(super) fn interrupt_snapshots(&self) {
        let mut holds = self.holds();
        holds.interruptions += 1;
        holds.by_id.clear();
    }

    /// The size of the disk, and the bytes that are free for new data. What the reserve file lacks
    /// is not among them.
    pub(super) fn space(&self) -> Result<DiskSpace> {
        let disk = self.files.space()?;
        Ok(DiskSpace { free: disk.free.saturating_sub(self.reserve.lacking_bytes()), ..disk })
    }

    pub(super) fn free_bytes(&self) -> Result<u64> {
        Ok(self.space()?.free)
    }

    /// The free bytes beyond those that the server and cleaning need to stay free.
    pub(super) fn spare_bytes(&self) -> Result<u64> {
        Ok(self.spare_part(self.free_bytes()?))
    }

    fn spare_part(&self, free_bytes: u64) -> u64 {
        let least_free = self.least_free.load(Ordering::Relaxed).max(self.sizes.busy_garbage());
        free_bytes.saturating_sub(least_free)
    }

    pub(super) fn is_short_of_space(&self) -> Result<bool> {
        Ok(self.is_short_with(self.free_bytes()?))
    }

    /// Whether the disk is short of space when this much of it is free.
    pub(super) fn is_short_with(&self, free_bytes: u64) -> bool {
        self.spare_part(free_bytes) < self.sizes.busy_garbage()
    }

    /// The bytes that the log can still write, with its part of the reserve file.
    pub(super) fn room_for_the_log(&self) -> Result<u64> {
        let its_part = self.reserve.held_bytes().saturating_sub(self.sizes.reserve_bytes / 2);
        Ok(self.files.space()?.free.saturating_add(its_part))
    }

    /// Fails if the directory, or a log file that a start would replay, has been taken away.
    pub(super) fn check_in_place(&self) -> Result<()> {
        loop {
            let first = self.first_replayed_file();
            let last = self.view.recent().entries.end().file;
            let checked = self.files.check_in_place(first..=last);
            // Otherwise cleaning may have removed one of the files, which was then needed no more.
            if checked.is_ok() || first == self.first_replayed_file() {
                return checked;
            }
        }
    }
}

/// Takes a lock. A thread that panicked with it has failed the storage by other means.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
