//! The narrow seam to the disk: sorted rows that change atomically, and append-only files.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::Result;

/// The name of one segment file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SegmentId(pub u64);

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012}.seg", self.0)
    }
}

/// New values by key. `None` deletes the row.
pub type RowChanges = BTreeMap<Vec<u8>, Option<Bytes>>;

/// A place for append-only files. One thread writes to it while any number read.
pub trait Files: Send + Sync {
    /// Writes at the end of a segment, which is made if `at` is 0. A power cut may lose or tear
    /// the bytes until [`Files::sync`].
    fn append(&self, segment: SegmentId, at: u64, bytes: &[u8]) -> Result<()>;

    /// Syncs a segment, and its name if it is new.
    fn sync(&self, segment: SegmentId) -> Result<()>;

    fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes>;

    /// Shortens a segment. At 0 it is removed.
    fn cut(&self, segment: SegmentId, length: u64) -> Result<()>;

    /// Every segment, with its length.
    fn segments(&self) -> Result<Vec<(SegmentId, u64)>>;
}

/// A place for rows too.
pub trait Disk: Files {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The first `limit` rows in `keys`, in order. The range lies within one table.
    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>>;

    /// Makes all of `changes` or none, and syncs them. A reader may see only some until it returns.
    fn commit(&self, changes: &RowChanges) -> Result<()>;

    /// Fails if a file that the next opening needs has been removed or replaced. Every commit ends with this check.
    fn check_in_place(&self) -> Result<()> {
        Ok(())
    }

    /// The syncs that writes have taken since it was opened.
    fn syncs(&self) -> u64 {
        0
    }
}
