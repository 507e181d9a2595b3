//! The measurement of the file system that holds a data directory, as plain data.

/// The size of a file system, and how much of it is free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskSpace {
    /// The bytes that any user may still write.
    pub free: u64,
    /// The size of the whole file system. It is at least `free`.
    pub size: u64,
}

impl DiskSpace {
    /// Stands for a disk that has not been measured, which must not be taken for full.
    pub const UNLIMITED: Self = Self { free: u64::MAX, size: u64::MAX };
}
