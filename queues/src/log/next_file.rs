//! Keeps the log's next file ready, so that the writer need not create one.
//!
//! A sync is quickest in a file that has been written before, because no block has to be allocated
//! and no length recorded. So while records are small, the next file is filled with zeros. The
//! background does that under the name `log/spare`, and the lock here is held only while the file
//! takes its number. Old files are never reused, so a file holds no record but its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::base::error::Result;
use crate::base::files::{File, FileName, Files};

/// The zeros that are written at a time.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// A file that holds nothing but zeros, and whose name is synced.
pub(crate) struct Prepared {
    pub(crate) file: Arc<dyn File>,
    /// The number of zeros in the file.
    pub(crate) ready_bytes: u64,
}

struct Slot {
    /// The number that the log's next file gets.
    number: u64,
    prepared: Option<Prepared>,
}

/// The log's next file.
pub(crate) struct NextFile {
    files: Arc<dyn Files>,
    slot: Mutex<Slot>,
}

impl NextFile {
    pub(crate) fn new(files: Arc<dyn Files>, number: u64) -> Self {
        Self { files, slot: Mutex::new(Slot { number, prepared: None }) }
    }

    fn slot(&self) -> MutexGuard<'_, Slot> {
        self.slot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of zeros in the next file, or `None` if there is no file yet. This never waits.
    pub(crate) fn ready_bytes(&self) -> Option<u64> {
        self.slot.try_lock().ok()?.prepared.as_ref().map(|prepared| prepared.ready_bytes)
    }

    /// Takes the next file with its number, and creates it if it was not prepared.
    pub(crate) fn take(&self) -> Result<(u64, Prepared)> {
        let mut slot = self.slot();
        let prepared = match slot.prepared.take() {
            Some(prepared) => prepared,
            None => self.create(slot.number)?,
        };
        slot.number += 1;
        Ok((slot.number - 1, prepared))
    }

    fn create(&self, number: u64) -> Result<Prepared> {
        Ok(Prepared { file: self.files.create(FileName::Log(number))?, ready_bytes: 0 })
    }

    /// Creates an empty file, unless one is prepared.
    pub(crate) fn prepare_empty(&self) -> Result<()> {
        let mut slot = self.slot();
        if slot.prepared.is_none() {
            slot.prepared = Some(self.create(slot.number)?);
        }
        Ok(())
    }

    /// Prepares a file of about this many zeros.
    pub(crate) fn prepare_zeroed(&self, bytes: u64) -> Result<()> {
        let file = self.files.create(FileName::Spare)?;
        let part = &ZEROS[..ZEROS.len().min(bytes as usize)];
        let filled = file.write(0, &vec![part; bytes as usize / part.len()]);
        if let Err(error) = filled.and_then(|()| file.sync()) {
            self.files.remove(FileName::Spare)?;
            return Err(error);
        }
        // The cache may hold the zeros in large pieces, each of which a small write would dirty.
        file.uncache();
        let mut slot = self.slot();
        slot.prepared = None;
        self.files.rename(FileName::Spare, FileName::Log(slot.number))?;
        slot.prepared = Some(Prepared { ready_bytes: file.size()?.length, file });
        Ok(())
    }

    /// Empties the prepared file, which frees its space.
    pub(crate) fn empty(&self) -> Result<()> {
        if let Some(prepared) = &mut self.slot().prepared
            && prepared.ready_bytes > 0
        {
            prepared.file.truncate(0)?;
            prepared.ready_bytes = 0;
        }
        Ok(())
    }
}
