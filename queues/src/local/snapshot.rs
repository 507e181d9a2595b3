//! A data directory as it was between two commits, to be read while the writer goes on.

use std::collections::btree_map;
use std::iter::Peekable;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use super::LocalDisk;
use super::database::FrozenRows;
use crate::{Result, SegmentId, StoreError};

pub(super) struct Snapshot {
    older: Peekable<FrozenRows>,
    newer: Peekable<btree_map::IntoIter<Vec<u8>, Option<Bytes>>>,
    /// With their lengths, in order. They may hold more than the rows refer to, which a start cuts off.
    pub(super) segments: Vec<(SegmentId, u64)>,
    /// How often backups had been interrupted when it was taken.
    interruptions: u64,
    /// Last, so that the database is open for as long as its tables are read.
    hold: Hold,
}

/// While there is one, no segment is removed.
struct Hold(Arc<LocalDisk>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.segments.release();
    }
}

impl Snapshot {
    pub(super) fn take(disk: Arc<LocalDisk>) -> Result<Self> {
        disk.segments.hold();
        let (interruptions, hold) = (disk.interruptions.load(Ordering::SeqCst), Hold(disk));
        let (older, newer) = hold.0.rows.freeze()?;
        // Segments only grow now, so the writer need not wait for this.
        let mut segments = hold.0.segments.list()?;
        segments.sort();
        Ok(Self { older: older.peekable(), newer: newer.into_iter().peekable(), segments, interruptions, hold })
    }

    /// In the order of their keys.
    pub(super) fn next_row(&mut self) -> Result<Option<(Vec<u8>, Bytes)>> {
        self.check_wanted()?;
        loop {
            let next_older = self.older.peek().map(|row| row.as_ref().map_err(StoreError::clone)).transpose()?;
            let Some((key, value)) = self.newer.next_if(|(key, _)| next_older.is_none_or(|(older, _)| key <= older))
            else {
                return self.older.next().transpose();
            };
            self.older.next_if(|row| row.as_ref().is_ok_and(|(older, _)| *older == key));
            if let Some(value) = value {
                return Ok(Some((key, value)));
            }
        }
    }

    pub(super) fn read(&self, segment: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        let bytes = self.hold.0.segments.read(segment, start, length);
        self.check_wanted().and(bytes)
    }

    fn check_wanted(&self) -> Result<()> {
        let disk = &self.hold.0;
        let is_interrupted = disk.interruptions.load(Ordering::SeqCst) != self.interruptions;
        if is_interrupted || disk.ends_backups.load(Ordering::Relaxed) { Err(StoreError::Closed) } else { Ok(()) }
    }
}
