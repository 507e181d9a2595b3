//! The file system under the storage, as a trait.
//!
//! `system` implements it on a real directory, and the simulator on files that tear, fill, rot and
//! lose unsynced writes. So the log, its recovery and its cleaning run as they are on both. The
//! storage may rely on nothing beyond what these traits promise.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::Result;
use super::space::DiskSpace;

/// The unit in which a file system writes, and gives space out.
pub const PAGE_BYTES: u64 = 4096;

/// One file of a data directory. It displays as its path there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FileName {
    /// A part of the log of transactions.
    Log(u64),
    /// Payloads that cleaning has moved out of the log.
    Segment(u64),
    /// A part of the checked copy of the rows, from which the index can be rebuilt.
    Checkpoint(u64),
    /// A file that is being made ready to be the log's next.
    Spare,
    /// The count of transactions, kept apart so that the loss of the log's end can be seen.
    HighWater,
    /// Space that is held back for the work of freeing more.
    Reserve,
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Log(number) => write!(f, "log/{number:012}.log"),
            Self::Segment(number) => write!(f, "segments/{number:012}.seg"),
            Self::Checkpoint(number) => write!(f, "checkpoint/{number:012}.rows"),
            Self::Spare => f.write_str("log/spare"),
            Self::HighWater => f.write_str("high-water"),
            Self::Reserve => f.write_str("reserve"),
        }
    }
}

/// How large a file is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FileSize {
    /// The offset of the file's end.
    pub length: u64,
    /// The disk space that the file takes, which leaves out its holes.
    pub allocated: u64,
}

/// An open file. A power cut may lose or tear whatever changed in it since its last sync.
pub trait File: Send + Sync {
    /// Reads `length` bytes from offset `at`, or fewer if the file ends. Bytes that the disk cannot
    /// read are reported as damage.
    fn read(&self, at: u64, length: u64) -> Result<Bytes>;

    /// Writes the parts end to end from offset `at`. A write that fails for lack of space may be
    /// made again.
    fn write(&self, at: u64, parts: &[&[u8]]) -> Result<()>;

    /// Syncs the file's bytes and its length. After a failure its unsynced bytes are unknown.
    fn sync(&self) -> Result<()>;

    fn size(&self) -> Result<FileSize>;

    /// Shortens the file to `length`.
    fn truncate(&self, length: u64) -> Result<()>;

    /// Lengthens the file to `length`, and takes the disk space for all of it.
    fn allocate(&self, length: u64) -> Result<()>;

    /// Replaces the bytes in `range` with zeros. Where the file system can, this frees their space.
    fn erase(&self, range: Range<u64>) -> Result<()>;

    /// Drops the file's synced bytes from the page cache, so that they are next read from the disk.
    fn uncache(&self);
}

/// The files of one data directory.
pub trait Files: Send + Sync {
    /// Makes an empty file, in place of any with that name, and syncs its directory entry.
    fn create(&self, name: FileName) -> Result<Arc<dyn File>>;

    /// Opens a file. One that is missing is reported as damage.
    fn open(&self, name: FileName) -> Result<Arc<dyn File>>;

    /// Renames a file within its directory, in place of any with the new name, and syncs that.
    fn rename(&self, from: FileName, to: FileName) -> Result<()>;

    /// Removes a file, if it exists. A power cut may bring it back.
    fn remove(&self, name: FileName) -> Result<()>;

    /// Every file with its size, in the order of their names.
    fn list(&self) -> Result<Vec<(FileName, FileSize)>>;

    /// The bytes that may still be written.
    fn free_bytes(&self) -> Result<u64> {
        Ok(self.space()?.free)
    }

    /// The size of the disk, and those free bytes.
    fn space(&self) -> Result<DiskSpace>;

    /// Copies files to a place where the storage never changes them, before it goes on without a
    /// part of them.
    fn keep_as_evidence(&self, names: &[FileName]) -> Result<()>;

    /// Fails if another directory, or none, has taken this one's place. Files are changed by their
    /// names, so this must pass first.
    fn check_directory(&self) -> Result<()>;

    /// Fails if the directory, or one of the log files with these numbers, is no longer where the
    /// next opening will look for it. The last of those is being written.
    fn check_in_place(&self, logs: RangeInclusive<u64>) -> Result<()>;

    /// A file's path, for an operator.
    fn path(&self, name: FileName) -> PathBuf;
}
