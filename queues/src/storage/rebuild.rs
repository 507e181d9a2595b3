//! Brings the index level with the *checkpoint*, the checked copy of all rows.
//!
//! The index stores the marker of the last save that it took, in the same step as that save's rows.
//! After a crash it may lack the checkpoint's last save, and is given that. An index that is
//! damaged, missing or older is emptied and rebuilt, but only once the whole checkpoint has been
//! read and found sound.

use std::mem;

use tidepost_wire::{decode, encode};

use super::checkpoint::{Frame, Marker, Position, next_frame};
use crate::base::error::{Result, StoreError};
use crate::base::files::{FileName, Files};
use crate::base::index::{Compaction, Index};
use crate::base::transaction::RowChanges;

/// The key of the index's marker. It sorts before every other key.
pub(super) const MARKER_KEY: [u8; 2] = [0, 1];
/// A rebuild gives the index about this many rows at a time.
const STEP_ROWS: usize = 64 << 10;

/// A save that the index has.
#[derive(Debug, Clone)]
pub(super) struct Saved {
    pub(super) marker: Marker,
    /// The offset of the save's end in its checkpoint file.
    pub(super) end: u64,
}

impl Saved {
    pub(super) fn position(&self) -> Position {
        Position { file: self.marker.file, offset: self.end, saves: Some(self.marker.saves) }
    }

    /// The row that records this save in the index.
    pub(super) fn as_rows(&self) -> RowChanges {
        [(MARKER_KEY.to_vec(), Some(encode(&(&self.marker, self.end))))].into()
    }

    /// Reads the last save that the index took.
    fn read(index: &dyn Index) -> Result<Self> {
        let row = index.get(&MARKER_KEY)?;
        let row = row.ok_or_else(|| StoreError::damaged("index/ (it is empty)"))?;
        let (marker, end) = decode(&row).map_err(|_| StoreError::damaged("index/"))?;
        Ok(Self { marker, end })
    }
}

/// Gives the index the saves that it lacks, and returns the last. `least_saves` is the number that
/// there have been at least. Fails as damaged if the index must be rebuilt.
pub(super) fn catch_up(files: &dyn Files, index: &dyn Index, least_saves: u64) -> Result<Saved> {
    let outdated = || StoreError::damaged("index/ (it is older than the checkpoint)");
    let mut saved = Saved::read(index)?;
    while let Some(stored) = next_frame(files, saved.position())? {
        let Frame { marker, clears, own, rows, .. } = stored.decode()?;
        if clears {
            return Err(outdated());
        }
        // The process that wrote the frame may have ended before its sync.
        files.open(FileName::Checkpoint(marker.file))?.sync()?;
        saved = Saved { marker, end: stored.end.offset };
        index.ingest(&[&saved.as_rows(), &own, &rows])?;
    }
    if saved.marker.saves < least_saves { Err(outdated()) } else { Ok(saved) }
}

/// The last save in the checkpoint. Fails unless it is at least save `least_saves`, and all that a
/// rebuild needs for it is sound. `cause` is the damage that was found in the index.
pub(super) fn last_sound_save(files: &dyn Files, least_saves: u64, cause: &str) -> Result<Saved> {
    let mut last = None;
    let mut reached = 0;
    for (name, _) in files.list()? {
        let FileName::Checkpoint(first_file) = name else { continue };
        if first_file <= reached {
            continue;
        }
        let mut position = Position::start_of(first_file);
        let mut newest = None;
        while let Some(stored) = next_frame(files, position)? {
            position = stored.end;
            newest = Some(stored);
        }
        reached = position.file;
        if let Some(stored) = newest {
            let marker = stored.decode()?.marker;
            let is_whole = marker.first_file >= first_file;
            last = is_whole.then_some(Saved { marker, end: position.offset });
        }
    }
    last.filter(|last| last.marker.saves >= least_saves)
        .ok_or_else(|| StoreError::damaged(format_args!("checkpoint/, as well as {cause},")))
}

/// Empties the index, and fills it from the checkpoint through the save `last`.
pub(super) fn rebuild(files: &dyn Files, index: &mut dyn Index, last: &Saved) -> Result<()> {
    files.open(FileName::Checkpoint(last.marker.file))?.sync()?;
    index.clear()?;
    let mut position = Position::start_of(last.marker.first_file);
    let mut gathered = RowChanges::new();
    while position != last.position() {
        let stored = next_frame(files, position)?;
        let stored = stored.ok_or(StoreError::damaged(FileName::Checkpoint(position.file)))?;
        let Frame { copied, own, rows, .. } = stored.decode()?;
        for part in [copied, own, rows] {
            gathered.extend(part.into_owned());
        }
        position = stored.end;
        if gathered.len() >= STEP_ROWS {
            index.ingest(&[&mem::take(&mut gathered)])?;
            while index.compact(files.free_bytes()?, Compaction::Routine)? {}
        }
    }
    // The marker comes last, so that a crash before this leaves an index that is rebuilt again.
    index.ingest(&[&last.as_rows(), &gathered])
}
