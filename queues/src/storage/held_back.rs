//! Lets a storage open on a disk that has no room for the rows which its index lacks.
//!
//! A crash may leave the index a save behind the checkpoint. If the index cannot take that save,
//! its rows are *held back* in memory, where reads find them. They go to the index together with
//! the next save. Nothing depends on them being there, since the checkpoint has them.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use crate::base::error::{Result, StoreError};
use crate::base::index::{Compaction, Index, RowIter};
use crate::base::overlay::overlay;
use crate::base::transaction::RowChanges;

/// The most rows that are held back. Beyond that the opening fails.
const MOST_ROWS: usize = 1 << 20;

/// An index, and the changes that it has had no room for.
pub(super) struct HeldBack {
    index: Box<dyn Index>,
    changes: Mutex<Arc<RowChanges>>,
    /// Whether a change that cannot be written is held back. Otherwise it fails.
    is_opening: bool,
}

impl HeldBack {
    pub(super) fn new(index: Box<dyn Index>) -> Self {
        Self { index, changes: Mutex::default(), is_opening: true }
    }

    /// Ends the opening. From here on, a change succeeds only if it is on disk.
    pub(super) fn opened(self) -> Box<dyn Index> {
        Box::new(Self { is_opening: false, ..self })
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
        if held.is_empty() && !self.is_opening {
            return self.index.ingest(parts);
        }
        let all = [&*held].into_iter().chain(parts.iter().copied()).flatten();
        let all: RowChanges = all.map(|(key, value)| (key.clone(), value.clone())).collect();
        let left = match self.index.ingest(&[&all]) {
            Ok(()) => RowChanges::new(),
            Err(StoreError::Io { .. }) if self.is_opening && all.len() <= MOST_ROWS => all,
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
