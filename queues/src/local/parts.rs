//! A snapshot in parts, for a backup or for another member of a cluster.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::LocalDisk;
use super::snapshot::Snapshot;
use crate::{Part, Result, RowChanges, SegmentId};

/// The usual size of a part. Only its last row may take it past this.
pub(crate) const PART_BYTES: usize = 1 << 20;
/// What a row is counted as besides its key and its value.
const ROW_BYTES: usize = 6;

/// All that was committed when it was made. The writer goes on, and the segments that it frees stay until this is
/// dropped. Each step reads the disk, and so does dropping it.
pub struct Parts {
    snapshot: Snapshot,
    segments: VecDeque<(SegmentId, u64)>,
    /// How much of the first of these has been given.
    at: u64,
}

impl Parts {
    pub fn of(disk: Arc<LocalDisk>) -> Result<Self> {
        let mut snapshot = Snapshot::take(disk)?;
        let segments = mem::take(&mut snapshot.segments).into_iter().filter(|(_, length)| *length > 0).collect();
        Ok(Self { snapshot, segments, at: 0 })
    }

    /// Rows by rising key, and then pieces of segments in order.
    pub fn next_part(&mut self) -> Result<Option<Part>> {
        let (mut rows, mut bytes) = (RowChanges::new(), 0);
        while bytes < PART_BYTES
            && let Some((key, value)) = self.snapshot.next_row()?
        {
            bytes += ROW_BYTES + key.len() + value.len();
            rows.insert(key, Some(value));
        }
        if !rows.is_empty() {
            return Ok(Some(Part::Rows(rows)));
        }
        let (Some(&(segment, length)), at) = (self.segments.front(), self.at) else { return Ok(None) };
        let bytes = self.snapshot.read(segment, at, (length - at).min(PART_BYTES as u64) as usize)?;
        self.at += bytes.len() as u64;
        if self.at == length {
            self.segments.pop_front();
            self.at = 0;
        }
        Ok(Some(Part::Piece { segment, at, bytes }))
    }
}
