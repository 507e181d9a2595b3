//! The storage interface on which the whole crate runs: sorted rows that change atomically, and
//! append-only files called segments.
//!
//! `LocalDisk` implements it on a real directory, and the simulator on a disk that loses and tears
//! unsynced writes. One thread writes while any number read. Callers may rely on nothing beyond
//! what these traits promise.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::Result;

/// The number of one segment file. It displays as the file's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SegmentId(pub u64);

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012}.seg", self.0)
    }
}

/// New values by key. `None` deletes the row.
pub type RowChanges = BTreeMap<Vec<u8>, Option<Bytes>>;

/// A set of append-only segment files. One thread writes to it while any number read.
pub trait Files: Send + Sync {
    /// Writes at offset `at`, which must be the end of the segment. The segment is created if `at`
    /// is 0. A power cut may lose or tear the bytes until [`Files::sync`] returns.
    fn append(&self, segment: SegmentId, at: u64, bytes: &[u8]) -> Result<()>;

    /// Syncs a segment's bytes, and its directory entry if the segment is new.
    fn sync(&self, segment: SegmentId) -> Result<()>;

    /// Reads exactly `length` bytes from offset `start`.
    fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes>;

    /// Truncates a segment to `length`. A length of 0 removes the file.
    fn cut(&self, segment: SegmentId, length: u64) -> Result<()>;

    /// Every segment, with its length.
    fn segments(&self) -> Result<Vec<(SegmentId, u64)>>;
}

/// Segment files together with a sorted key-value store, whose entries are called rows.
pub trait Disk: Files {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The first `limit` rows in `keys`, in order. The range lies within one table.
    fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>>;

    /// Applies all of `changes` or none, and syncs them. Until this returns, a concurrent reader
    /// may see only some of them.
    fn commit(&self, changes: &RowChanges) -> Result<()>;

    /// Fails if a file that the next opening needs has been removed or replaced. Every commit ends
    /// with this check.
    fn check_in_place(&self) -> Result<()> {
        Ok(())
    }

    /// The number of syncs that writes have made since the disk was opened.
    fn syncs(&self) -> u64 {
        0
    }
}
