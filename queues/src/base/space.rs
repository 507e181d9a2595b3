//! The measurement of the file system that holds a data directory, as plain data.

/// The size of a file system, and how much of it is free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskSpace {
    /// The bytes that any user may still write.
    pub free: u64,
    /// The size of the whole file system. It is at least `free`.
    pub size: u64,
    /// Whether the disk is short of space while the storage has yet to clean and compress what was
    /// written last, so that more may be free in a moment.
    pub is_cleaning: bool,
}

impl DiskSpace {
    /// Stands for a disk that has not been measured, which must not be taken for full.
    pub const UNLIMITED: Self = Self::new(u64::MAX, u64::MAX);

    /// The measurement of a file system on which no cleaning is expected.
    pub const fn new(free: u64, size: u64) -> Self {
        Self { free, size, is_cleaning: false }
    }
}
