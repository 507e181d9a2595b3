//! The *high-water mark*: how far the log has come, in a small file of its own, because a hole in
//! the log looks like its end.
//!
//! The file is written after each sync of the log, and is not synced itself. So it can lag but
//! cannot lead, and one that is torn or missing says nothing.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::{Buf, BufMut};

use crate::base::error::Result;
use crate::base::files::File;

/// Three numbers, and their CRC-32.
const FILE_BYTES: usize = 28;

/// What a data directory has reached at least.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    /// The sequence number of the last record that was synced.
    pub(crate) sequence: u64,
    /// The number of the last entry that was applied while that record was the last.
    pub(crate) applied: u64,
    /// The number of saves in the checkpoint.
    pub(crate) saves: u64,
}

impl Mark {
    fn encode(self) -> [u8; FILE_BYTES] {
        let mut bytes = [0; FILE_BYTES];
        let mut rest = &mut bytes[..];
        for number in [self.sequence, self.applied, self.saves] {
            rest.put_u64_le(number);
        }
        let crc = crc32fast::hash(&bytes[..FILE_BYTES - 4]);
        bytes[FILE_BYTES - 4..].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes.get(..FILE_BYTES)?;
        let mark = Self {
            sequence: rest.get_u64_le(),
            applied: rest.get_u64_le(),
            saves: rest.get_u64_le(),
        };
        bytes.starts_with(&mark.encode()).then_some(mark)
    }
}

/// The file with the mark.
pub(crate) struct HighWater {
    file: Arc<dyn File>,
    /// The mark as the opening found it.
    found: Mark,
    /// The mark that was last written, or `None` if none has been since the opening.
    written: Mutex<Option<Mark>>,
}

impl HighWater {
    pub(crate) fn new(file: Arc<dyn File>) -> Self {
        let bytes = file.read(0, FILE_BYTES as u64).unwrap_or_default();
        Self { file, found: Mark::decode(&bytes).unwrap_or_default(), written: Mutex::default() }
    }

    /// The mark as the opening found it. It is all zero if the file said nothing.
    pub(crate) fn found(&self) -> Mark {
        self.found
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Mark)) -> Result<()> {
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        let mut mark = written.unwrap_or(self.found);
        change(&mut mark);
        self.file.write(0, &[&mark.encode()])?;
        *written = Some(mark);
        Ok(())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.file.sync()
    }

    /// Whether the file still holds what was last written to it. It does not if an older copy of
    /// the directory has been written over it.
    pub(crate) fn is_intact(&self) -> Result<bool> {
        let written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(mark) = *written else { return Ok(true) };
        Ok(self.file.read(0, FILE_BYTES as u64)? == mark.encode()[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_that_is_torn_or_altered_says_nothing() {
        let mark = Mark { sequence: 7, applied: 5, saves: 2 };
        assert_eq!(Mark::decode(&mark.encode()), Some(mark));
        for at in 0..FILE_BYTES {
            let mut bytes = mark.encode();
            assert_eq!(Mark::decode(&bytes[..at]), None);
            bytes[at] ^= 4;
            assert_eq!(Mark::decode(&bytes), None);
        }
    }
}
