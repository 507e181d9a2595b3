//! The *index*, as a trait: the sorted key-value store in which the storage looks rows up.
//!
//! It follows the log in large steps and holds nothing that is not also in the checkpoint, so it
//! can be thrown away and rebuilt. `system` implements it with fjall, and the simulator in memory.
//! One thread changes it while any number read.

use std::ops::Range;

use bytes::Bytes;

use super::error::{Result, StoreError};
use super::transaction::RowChanges;

/// Rows in the order of their keys, as they were when the iterator was made.
pub type RowIter = Box<dyn Iterator<Item = Result<(Vec<u8>, Bytes)>> + Send>;

/// How much of the space that old versions of rows take is worth a rewrite.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compaction {
    /// Only the bounded merging that keeps lookups quick.
    Routine,
    /// Also a rewrite of an index that is largely deleted rows.
    Tidy,
    /// A rewrite of whatever has grown since the last one, which an operator has asked for.
    Complete,
}

/// A sorted key-value store. It reports damage as `StoreError::Damaged`, and never as a wrong row.
pub trait Index: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    fn range(&self, keys: Range<&[u8]>) -> RowIter;

    /// Stores and syncs all of the changes or none. Each part's keys are above those of the part
    /// before.
    fn ingest(&self, parts: &[&RowChanges]) -> Result<()>;

    /// Does a piece of merging, if any is due and `room` bytes are enough for it. Returns whether it
    /// did anything.
    fn compact(&self, room: u64, compaction: Compaction) -> Result<bool>;

    /// Removes every row. This works on an index that is damaged or could not be opened.
    fn clear(&mut self) -> Result<()>;

    /// The disk space that the index takes.
    fn bytes(&self) -> u64;

    /// Whether a crash had interrupted a change before the index was opened. It may then seem
    /// damaged although the disk is sound.
    fn was_interrupted(&self) -> bool {
        false
    }

    /// Opens an interrupted index as it is, although it could not be checked.
    fn accept_interrupted(&mut self) -> Result<()> {
        Ok(())
    }
}

/// An index of which every use fails with this error.
pub(crate) struct Unusable(pub(crate) StoreError);

impl Index for Unusable {
    fn get(&self, _: &[u8]) -> Result<Option<Bytes>> {
        Err(self.0.clone())
    }

    fn range(&self, _: Range<&[u8]>) -> RowIter {
        Box::new([Err(self.0.clone())].into_iter())
    }

    fn ingest(&self, _: &[&RowChanges]) -> Result<()> {
        Err(self.0.clone())
    }

    fn compact(&self, _: u64, _: Compaction) -> Result<bool> {
        Err(self.0.clone())
    }

    fn clear(&mut self) -> Result<()> {
        Err(self.0.clone())
    }

    fn bytes(&self) -> u64 {
        0
    }
}
