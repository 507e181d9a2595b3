//! What one view of the rows has lately read of the archive. A section's bytes and a directory never change.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidepost_wire::Position;

use super::archive::{Archived, Directory, Section};
use crate::base::error::Result;
use crate::engine::payload::Extent;

/// It starts afresh when its sections pass this many bytes, or its directories this number.
const SECTION_BYTES: u64 = 8 << 20;
const DIRECTORIES: usize = 8;

type Runs = Arc<Vec<Archived>>;

#[derive(Default)]
pub(super) struct Cache {
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// By batch and first position.
    sections: BTreeMap<(Position, Position), (Extent, Runs)>,
    bytes: u64,
    /// By last position, each with the lowest position that is known to lead to it.
    directories: BTreeMap<Position, (Position, Arc<Directory>)>,
    reads: u64,
}

impl Cache {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn directory(
        &self,
        position: Position,
        load: impl FnOnce() -> Result<Option<Directory>>,
    ) -> Result<Option<Arc<Directory>>> {
        let mut held = self.held();
        if let Some((_, (_, directory))) =
            held.directories.range(position..).next().filter(|(_, (from, _))| *from <= position)
        {
            return Ok(Some(directory.clone()));
        }
        let Some(directory) = load()?.map(Arc::new) else { return Ok(None) };
        if held.directories.len() == DIRECTORIES {
            held.directories.clear();
        }
        held.directories.insert(directory.last(), (position.min(directory.first), directory.clone()));
        Ok(Some(directory))
    }

    pub(super) fn section(
        &self,
        section: &Section,
        count_read: impl FnOnce(),
        load: impl FnOnce() -> Result<Vec<Archived>>,
    ) -> Result<Runs> {
        let (mut held, key) = (self.held(), (section.batch, section.first));
        if let Some((_, runs)) = held.sections.get(&key).filter(|(extent, _)| *extent == section.extent) {
            return Ok(runs.clone());
        }
        if held.bytes > SECTION_BYTES {
            (held.sections, held.bytes) = Default::default();
        }
        if held.sections.range((section.batch, Position(0))..=(section.batch, section.batch)).next().is_none() {
            held.reads += 1;
            count_read();
        }
        let runs = Arc::new(load()?);
        held.bytes += section.extent.length();
        held.sections.insert(key, (section.extent, runs.clone()));
        Ok(runs)
    }

    pub(super) fn reads(&self) -> u64 {
        self.held().reads
    }
}
