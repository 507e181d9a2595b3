//! Keeps a storage readable on a disk that has no room for the rows which its index lacks.
//!
//! A crash may leave the index a save behind the checkpoint, and damage makes it need all rows
//! again. Those that it cannot take are *held back* in memory, where reads find them. They go to
//! the index together with the next save. Nothing depends on them being there, since the checkpoint
//! has them.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::reserve::{Claim, Reserve};
use crate::base::error::{Result, StoreError};
use crate::base::index::{Compaction, Index, RowIter};
use crate::base::overlay::overlay;
use crate::base::transaction::RowChanges;

/// The most rows that are held back. Beyond that the filling fails.
const MOST_ROWS: usize = 1 << 20;

/// An index, and the changes that it has had no room for.
pub(super) struct HeldBack {
    index: Box<dyn Index>,
    changes: Mutex<Arc<RowChanges>>,
    /// Whether a change that cannot be written is held back. Otherwise it fails.
    may_hold_back: bool,
}

impl HeldBack {
    pub(super) fn new(index: Box<dyn Index>) -> Self {
        Self { index, changes: Mutex::default(), may_hold_back: false }
    }

    /// Lets `fill` give the index rows from the checkpoint. If they do not fit even in the
    /// `reserve`, it is run again, and they are held back.
    pub(super) fn fill<T>(
        &mut self,
        reserve: &Reserve,
        mut fill: impl FnMut(&mut dyn Index) -> Result<T>,
    ) -> Result<T> {
        match reserve.retry(Claim::Cleaning, || fill(self)) {
            Err(StoreError::Io { .. }) if reserve.is_spent()? => {
                self.may_hold_back = true;
                let filled = fill(self);
                self.may_hold_back = false;
                filled
            }
            filled => filled,
        }
    }

    fn changes(&self) -> MutexGuard<'_, Arc<RowChanges>> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Index for HeldBack {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let changed = self.changes().get(key).cloned();
        changed.map_or_else(|| self.index.get(key), Ok)
    }

    fn range(&self, keys: Range<&[u8]>) -> RowIter {
        let held = self.changes().clone();
        if held.is_empty() {
            return self.index.range(keys);
        }
        let mut from = keys.start.to_vec();
        let end = keys.end.to_vec();
        let changes = std::iter::from_fn(move || {
            let (key, value) = held.range(from.clone()..).next().filter(|(key, _)| **key < end)?;
            from = [key, &[0][..]].concat();
            Some((key.clone(), value.clone()))
        });
        Box::new(overlay(self.index.range(keys), changes))
    }

    fn ingest(&self, parts: &[&RowChanges]) -> Result<()> {
        let held = self.changes().clone();
        if held.is_empty() && !self.may_hold_back {
            return self.index.ingest(parts);
        }
        let all = [&*held].into_iter().chain(parts.iter().copied()).flatten();
        let all: RowChanges = all.map(|(key, value)| (key.clone(), value.clone())).collect();
        let left = match self.index.ingest(&[&all]) {
            Ok(()) => RowChanges::new(),
            Err(StoreError::Io { .. }) if self.may_hold_back && all.len() <= MOST_ROWS => all,
            Err(error) => return Err(error),
        };
        *self.changes() = Arc::new(left);
        Ok(())
    }

    fn compact(&self, room: u64, compaction: Compaction) -> Result<bool> {
        self.index.compact(room, compaction)
    }

    fn clear(&mut self) -> Result<()> {
        *self.changes() = Arc::default();
        self.index.clear()
    }

    fn bytes(&self) -> u64 {
        self.index.bytes()
    }

    fn was_interrupted(&self) -> bool {
        self.index.was_interrupted()
    }

    fn accept_interrupted(&mut self) -> Result<()> {
        self.index.accept_interrupted()
    }
}
