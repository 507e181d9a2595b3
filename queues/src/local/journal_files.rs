//! `journal/`, which only a member of a cluster has.

use std::fs::{self, File};
use std::path::Path;

use bytes::Bytes;

use super::segments::Segments;
use super::{forget_cached, placement, sync};
use crate::base::disk::{Files, SegmentId};
use crate::base::error::{Result, StoreError};
use crate::base::filesystem;

pub(super) const DIRECTORY: &str = "journal";

/// The files of a [`Journal`](crate::Journal).
pub struct JournalFiles(Segments);

impl JournalFiles {
    /// Whether this data directory is a member's.
    pub fn exist(data: &Path) -> bool {
        data.join(DIRECTORY).exists()
    }

    /// So that the rows beside a newer journal are not touched either.
    pub(super) fn refuse_newer(data: &Path) -> Result<()> {
        crate::journal::refuse_newer(&Self(Segments::new(data.join(DIRECTORY))))
    }

    /// Makes it a single server's again.
    pub fn remove(data: &Path) -> Result<()> {
        let removed = fs::remove_dir_all(data.join(DIRECTORY)).and_then(|()| sync(data));
        removed.map_err(|error| {
            StoreError::io(format_args!("remove {}", data.join(DIRECTORY).display()), error)
        })
    }

    /// The data directory must be open, which keeps other processes out.
    pub fn open(data: &Path) -> Result<Self> {
        let directory = data.join(DIRECTORY);
        let failed = |error| StoreError::io(format_args!("open {}", directory.display()), error);
        filesystem::create_private_dir(&directory).map_err(failed)?;
        sync(&directory).and_then(|()| sync(data)).map_err(failed)?;
        let segments = Segments::new(directory.clone());
        if let Some((newest, _)) = segments.list()?.into_iter().max() {
            File::open(segments.path(newest))
                .and_then(|file| forget_cached(&file))
                .map_err(failed)?;
        }
        Ok(Self(segments))
    }
}

impl Files for JournalFiles {
    fn append(&self, segment: SegmentId, at: u64, bytes: &[u8]) -> Result<()> {
        // An older copy in the file's place would take the bytes after a hole, where no start reads them.
        let path = self.0.path(segment);
        if at > 0 && placement::metadata(&path)?.len() < at {
            return Err(StoreError::Removed(path));
        }
        self.0.append(segment, at, bytes)
    }

    fn sync(&self, segment: SegmentId) -> Result<()> {
        self.0.sync(segment).map(drop)
    }

    fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        self.0
            .read(segment, start, length)
            .or_else(|error| placement::metadata(&self.0.path(segment)).and(Err(error)))
    }

    fn cut(&self, segment: SegmentId, length: u64) -> Result<()> {
        self.0.cut(segment, length)
    }

    fn segments(&self) -> Result<Vec<(SegmentId, u64)>> {
        self.0.list()
    }
}
