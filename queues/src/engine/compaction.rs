//! Giving back the space of a segment whose payloads go at different times.
//!
//! Its live bytes are copied to a new file, and one row says which ranges were left out. An extent goes on
//! naming the segment and the offset that it was first given, so nothing that refers to it has to change.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::commit::Append;
use super::payload::{Segment, segment_key};
use super::rows::Rows;
use super::store::Store;
use crate::base::disk::SegmentId;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};

/// A segment is compacted once this share of it is free, and at least this many bytes.
const SHARE: u64 = 16;
const LEAST_BYTES: u64 = 4096;
/// A shorter range is not worth a row. It is copied along until its segment is empty.
const SLIVER_BYTES: u64 = 192;

/// Where the bytes of a segment are now.
#[derive(Serialize, Deserialize)]
struct Moved {
    file: SegmentId,
    /// What the file leaves out, rising.
    holes: Vec<Range<u64>>,
}

impl Moved {
    /// The offset in the file of the first byte at or after `start` that is there.
    fn offset(&self, start: u64) -> u64 {
        let before = self.holes.iter().take_while(|hole| hole.start < start);
        start - before.map(|hole| hole.end.min(start) - hole.start).sum::<u64>()
    }
}

fn moved_key(segment: SegmentId) -> Key<Moved> {
    Key::new(Table::Moved).number(segment.0)
}

/// Keyed by the file, so that no scan wades through the deletions of an earlier one.
fn freed(file: SegmentId) -> Key<Range<u64>> {
    Key::new(Table::Freed).number(file.0)
}

fn sparse() -> Key<SegmentId> {
    Key::new(Table::Sparse)
}

impl Rows {
    fn moved(&self, segment: SegmentId) -> Result<Moved> {
        Ok(self.get(moved_key(segment))?.unwrap_or(Moved { file: segment, holes: Vec::new() }))
    }

    /// The file and the offset of a byte, unless it has been left out.
    pub(crate) fn place_in_file(&self, segment: SegmentId, start: u64) -> Result<Option<(SegmentId, u64)>> {
        let moved = self.moved(segment)?;
        Ok((!moved.holes.iter().any(|hole| hole.contains(&start))).then(|| (moved.file, moved.offset(start))))
    }
}

impl Store {
    pub(crate) fn release_range(&mut self, segment: SegmentId, range: Range<u64>) -> Result<()> {
        let (file, length) = (self.moved(segment)?.file, range.end - range.start);
        let Some(mut row) = self.get(segment_key(file))?.filter(|row| row.used > length) else {
            self.remove_file(segment, file)?;
            return Ok(());
        };
        row.used -= length;
        if let Some(bytes) = row.freed.as_mut().filter(|_| length >= SLIVER_BYTES) {
            *bytes += length;
            self.put(freed(file).number(range.start), &range);
            if *bytes >= LEAST_BYTES.max(row.length / SHARE) {
                self.put(sparse().number(segment.0), &segment);
                self.has_chores = true;
            }
        }
        self.put(segment_key(file), &row);
        Ok(())
    }

    /// Gives the ranges that had been freed in it.
    fn remove_file(&mut self, segment: SegmentId, file: SegmentId) -> Result<Vec<Range<u64>>> {
        let has_freed = self.get(segment_key(file))?.is_some_and(|row| row.freed > Some(0));
        let ranges = if has_freed { self.scan(freed(file).all(), usize::MAX)? } else { Vec::new() };
        ranges.iter().for_each(|range| self.delete(freed(file).number(range.start)));
        if has_freed {
            self.delete(sparse().number(segment.0));
        }
        if file != segment {
            self.delete(moved_key(segment));
        }
        self.delete(segment_key(file));
        self.rows.open.unused.push(file);
        Ok(ranges)
    }

    /// The next segment to compact, and the bytes that this would write.
    pub fn next_sparse(&self) -> Result<Option<(SegmentId, u64)>> {
        let Some(segment) = self.first(sparse().all())? else { return Ok(None) };
        let row = self.get(segment_key(self.moved(segment)?.file))?.unwrap_or_default();
        Ok(Some((segment, row.length.saturating_sub(row.freed.unwrap_or(0)))))
    }

    /// Everything that was written to it must be on disk. Damaged bytes are copied as they are, and a file that
    /// cannot be read is left alone. A crash leaves one of the two files, and the next start removes the other.
    pub fn compact(&mut self, segment: SegmentId) -> Result<()> {
        self.delete(sparse().number(segment.0));
        let old = self.moved(segment)?;
        let Some(row) = self.get(segment_key(old.file))? else { return Ok(()) };
        let bytes = match self.disk.read(old.file, 0, row.length as usize) {
            Err(StoreError::Damaged(_)) => return Ok(()),
            bytes => bytes?,
        };
        let freed = self.remove_file(segment, old.file)?;
        let (mut live, mut from) = (Vec::with_capacity(bytes.len()), 0);
        let (mut earlier, mut left_out) = (old.holes.iter().peekable(), 0);
        for range in &freed {
            while let Some(hole) = earlier.next_if(|hole| hole.start < range.start) {
                left_out += hole.end - hole.start;
            }
            live.extend_from_slice(&bytes[from..(range.start - left_out) as usize]);
            from = (range.end - left_out) as usize;
        }
        live.extend_from_slice(&bytes[from..]);

        let mut holes = [old.holes, freed].concat();
        holes.sort_by_key(|hole| hole.start);
        holes.dedup_by(|next, hole| (hole.end == next.start).then(|| hole.end = next.end).is_some());
        self.meta.last_segment += 1;
        let (file, length) = (SegmentId(self.meta.last_segment), live.len() as u64);
        self.put(segment_key(file), &Segment { length, used: row.used, freed: Some(0) });
        self.put(moved_key(segment), &Moved { file, holes });
        self.rows.open.appends.push(Append { segment: file, at: 0, bytes: live.into() });
        self.rows.open.bytes += length;
        self.rows.open.rearranges = true;
        Ok(())
    }

    /// Whether [`Store::compact`] may take this one now.
    pub fn is_written(&self, segment: SegmentId) -> Result<bool> {
        let file = self.moved(segment)?.file;
        Ok(!self.pending().flat_map(|commit| &commit.appends).any(|append| append.segment == file))
    }

    /// Lets no more be written to a segment.
    pub fn stop_filling(&mut self, segment: SegmentId) {
        self.filling.retain(|_, filling| *filling != segment);
    }
}
