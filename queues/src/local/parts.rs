//! A data directory as it was between two commits, in parts, for a backup or for another member of a cluster.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::LocalDisk;
use super::database::FrozenRows;
use crate::base::disk::{RowChanges, SegmentId};
use crate::base::error::{Result, StoreError};
use crate::base::snapshot::SnapshotChunk;

/// The usual size of a part. Only its last row may take it past this.
pub(crate) const PART_BYTES: usize = 1 << 20;
/// What a row is counted as besides its key and its value.
const ROW_BYTES: usize = 6;

/// All that was committed when it was made. The writer goes on, and the segments that it frees stay until this is
/// dropped. Each step reads the disk, and so does dropping it.
pub struct Parts {
    rows: FrozenRows,
    /// With their lengths, in order. They may hold more than the rows refer to, which a start cuts off.
    segments: VecDeque<(SegmentId, u64)>,
    /// How much of the first of these has been given.
    at: u64,
    /// How often backups had been interrupted when it was made.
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

impl Parts {
    pub fn of(disk: Arc<LocalDisk>) -> Result<Self> {
        disk.segments.hold();
        let (interruptions, hold) = (disk.interruptions.load(Ordering::SeqCst), Hold(disk));
        let rows = hold.0.rows.freeze()?;
        // Segments only grow now, so the writer need not wait for this.
        let mut segments = hold.0.segments.list()?;
        segments.retain(|(_, length)| *length > 0);
        segments.sort();
        Ok(Self { rows, segments: segments.into(), at: 0, interruptions, hold })
    }

    /// Rows by rising key, and then pieces of segments in order.
    pub fn next_part(&mut self) -> Result<Option<SnapshotChunk>> {
        let part = self.read_part();
        // Afterwards, since whoever interrupts it may have changed the segments before they were read.
        let disk = &self.hold.0;
        let is_interrupted = disk.interruptions.load(Ordering::SeqCst) != self.interruptions;
        if is_interrupted || disk.ends_backups.load(Ordering::Relaxed) {
            Err(StoreError::Closed)
        } else {
            part
        }
    }

    fn read_part(&mut self) -> Result<Option<SnapshotChunk>> {
        let (mut rows, mut bytes) = (RowChanges::new(), 0);
        while bytes < PART_BYTES
            && let Some((key, value)) = self.rows.next().transpose()?
        {
            bytes += ROW_BYTES + key.len() + value.len();
            rows.insert(key, Some(value));
        }
        if !rows.is_empty() {
            return Ok(Some(SnapshotChunk::Rows(rows)));
        }
        let (Some(&(segment, length)), at) = (self.segments.front(), self.at) else {
            return Ok(None);
        };
        let bytes = self.hold.0.segments.read(
            segment,
            at,
            (length - at).min(PART_BYTES as u64) as usize,
        )?;
        self.at += bytes.len() as u64;
        if self.at == length {
            self.segments.pop_front();
            self.at = 0;
        }
        Ok(Some(SnapshotChunk::Piece { segment, at, bytes }))
    }
}
