//! A cache of the archive's decoded sections and directories, so that reading old history in order
//! decodes each only once.
//!
//! The archive is the files to which old history is moved, a *batch* at a time. A *section* is one
//! stream's part of a batch, a list of *runs* (consecutive writes), and a *directory* is a batch's
//! index. Each reader of the store, called a view, has its own cache. Nothing is ever invalidated:
//! a directory only ever drops sections that are gone, and a section that was replaced has another
//! *extent* (address and checksum). The cache is bounded by emptying it when it is full.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_wire::Position;

use super::archive::{ArchivedRun, Directory, Section};
use crate::base::error::Result;
use crate::engine::payload::Extent;

/// The cached sections are all dropped once their encodings total more than this many bytes.
const SECTION_BYTES: u64 = 8 << 20;
/// The cached directories are all dropped when there are this many and another is needed.
const DIRECTORIES: usize = 8;

/// The decoded runs of one section.
type Runs = Arc<Vec<ArchivedRun>>;

/// One view's cache. It has a lock only because lookups take `&self`.
#[derive(Default)]
pub(super) struct Cache {
    contents: Mutex<Contents>,
}

/// What a cache holds.
#[derive(Default)]
struct Contents {
    /// Each section by its batch and its first position, with the extent from which it was read.
    sections: BTreeMap<(Position, Position), (Extent, Runs)>,
    /// The encoded size of all that has been put in `sections` since it was last emptied.
    bytes: u64,
    /// Each directory by its last position, with the lowest position whose lookup is known to find
    /// it.
    directories: BTreeMap<Position, (Position, Arc<Directory>)>,
    /// The number of times that a section was loaded while no other of its batch was cached.
    reads: u64,
}

impl Cache {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The directory of the first batch that ends at or after `position`. `load` reads it if it is
    /// not cached.
    pub(super) fn directory(
        &self,
        position: Position,
        load: impl FnOnce() -> Result<Option<Directory>>,
    ) -> Result<Option<Arc<Directory>>> {
        let mut contents = self.contents();
        if let Some((_, (from, directory))) = contents.directories.range(position..).next()
            && *from <= position
        {
            return Ok(Some(directory.clone()));
        }
        let Some(directory) = load()?.map(Arc::new) else { return Ok(None) };
        if contents.directories.len() == DIRECTORIES {
            contents.directories.clear();
        }
        contents
            .directories
            .insert(directory.last(), (position.min(directory.first), directory.clone()));
        Ok(Some(directory))
    }

    /// The runs of `section`. `load` reads them if they are not cached, and `count_read` is called
    /// if that begins another batch.
    pub(super) fn section(
        &self,
        section: &Section,
        count_read: impl FnOnce(),
        load: impl FnOnce() -> Result<Vec<ArchivedRun>>,
    ) -> Result<Runs> {
        let mut contents = self.contents();
        let key = (section.batch, section.first);
        if let Some((_, runs)) =
            contents.sections.get(&key).filter(|(extent, _)| *extent == section.extent)
        {
            return Ok(runs.clone());
        }
        if contents.bytes > SECTION_BYTES {
            contents.sections.clear();
            contents.bytes = 0;
        }
        if contents
            .sections
            .range((section.batch, Position(0))..=(section.batch, section.batch))
            .next()
            .is_none()
        {
            contents.reads += 1;
            count_read();
        }
        let runs = Arc::new(load()?);
        contents.bytes += section.extent.length();
        contents.sections.insert(key, (section.extent, runs.clone()));
        Ok(runs)
    }

    /// The number of archive batches that this cache has had to read.
    pub(super) fn reads(&self) -> u64 {
        self.contents().reads
    }
}
