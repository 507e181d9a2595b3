//! The sizes that bound the storage's own use of disk and memory. All follow from the size of a log
//! file, which follows from the size of the disk.

/// The sizes with which a storage runs. They are not stored, and may differ at each opening.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    /// A log file or a segment takes no more once it has this many bytes.
    pub file_bytes: u64,
    /// The size of the reserve file.
    pub reserve_bytes: u64,
}

impl Sizes {
    /// The sizes for a disk that holds this many bytes in all.
    pub fn for_disk(total_bytes: u64) -> Self {
        Self {
            file_bytes: (total_bytes / 64).clamp(512 << 10, 16 << 20),
            reserve_bytes: (total_bytes / 16).clamp(1 << 20, 4 << 20),
        }
    }

    /// A flush is due once the unflushed rows take this many bytes. The reserve has room for that.
    pub(super) fn flush_rows(self) -> u64 {
        (self.file_bytes / 2).min(self.reserve_bytes * 3 / 4)
    }

    /// A flush is due once this many bytes of the log would have to be replayed.
    pub(super) fn flush_log(self) -> u64 {
        4 * self.file_bytes
    }

    /// The garbage that a busy storage leaves in its files, if that is more than an eighth of what
    /// is live. Waiting lets more of a file die before the rest is copied.
    pub(super) fn busy_garbage(self) -> u64 {
        4 * self.file_bytes
    }

    /// The bytes of log, or of releases, for which a quiet storage flushes and cleans.
    pub(super) fn worth_tidying(self) -> u64 {
        self.file_bytes / 16
    }

    /// The bytes of payload that are compressed together. Reading any of them takes them all.
    pub(super) fn block(self) -> u64 {
        (self.file_bytes / 4).min(64 << 10)
    }
}
