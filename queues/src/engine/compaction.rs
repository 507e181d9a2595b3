//! Reclaims space in *segments*, the append-only files that hold *payloads* (the bulk bytes of
//! writes), when those payloads are released at different times.
//!
//! Released byte ranges are recorded in rows. Once enough of a segment is free, the replicator has
//! it compacted: its live bytes are copied to a new file, and one row records the new file and the
//! ranges left out. A payload's *extent*, its stored address, goes on naming the segment and the
//! offset that it was first given, so no row that refers to a payload has to change. Here "segment"
//! means that original name, and "file" the one that holds the bytes now.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::commit::Append;
use super::payload::{Segment, segment_key};
use super::rows::Rows;
use super::store::Store;
use crate::base::disk::SegmentId;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};

/// A segment is due for compaction once one part in this many is free.
const FREE_FRACTION: u64 = 16;
/// A segment is not compacted for fewer free bytes than this.
const LEAST_BYTES: u64 = 4096;
/// A released range shorter than this is not worth a row. Compactions copy it until its segment is
/// empty.
const SLIVER_BYTES: u64 = 192;

/// Where the bytes of a compacted segment are now.
#[derive(Serialize, Deserialize)]
struct Relocation {
    file: SegmentId,
    /// The ranges that the file leaves out, in the segment's original offsets and in rising order.
    holes: Vec<Range<u64>>,
}

impl Relocation {
    /// Translates the original offset `start` to an offset in the file. An offset in a hole gives
    /// the first byte after that hole.
    fn offset(&self, start: u64) -> u64 {
        let before = self.holes.iter().take_while(|hole| hole.start < start);
        start - before.map(|hole| hole.end.min(start) - hole.start).sum::<u64>()
    }

    /// The file's `bytes` without the `freed` ranges, which are in original offsets and rising.
    fn live_bytes(&self, bytes: &[u8], freed: &[Range<u64>]) -> Vec<u8> {
        let mut live = Vec::with_capacity(bytes.len());
        let mut from = 0;
        let mut holes = self.holes.iter().peekable();
        let mut left_out = 0;
        for range in freed {
            while let Some(hole) = holes.next_if(|hole| hole.start < range.start) {
                left_out += hole.end - hole.start;
            }
            live.extend_from_slice(&bytes[from..(range.start - left_out) as usize]);
            from = (range.end - left_out) as usize;
        }
        live.extend_from_slice(&bytes[from..]);
        live
    }
}

/// Sorts ranges that do not overlap, and joins those that touch.
fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    let mut merged: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => merged.push(range),
        }
    }
    merged
}

fn relocation_key(segment: SegmentId) -> Key<Relocation> {
    Key::new(Table::Moved).number(segment.0)
}

/// The prefix of the ranges that were released since `file` was written. They are keyed by the
/// file, so that no scan has to pass the tombstones of an earlier file's ranges.
fn freed(file: SegmentId) -> Key<Range<u64>> {
    Key::new(Table::Freed).number(file.0)
}

/// The prefix of the segments that are due for compaction.
fn sparse() -> Key<SegmentId> {
    Key::new(Table::Sparse)
}

impl Rows {
    /// Where a segment's bytes are. A segment that was never compacted is its own file.
    fn relocation(&self, segment: SegmentId) -> Result<Relocation> {
        Ok(self
            .get(relocation_key(segment))?
            .unwrap_or(Relocation { file: segment, holes: Vec::new() }))
    }

    /// The file and the offset at which a segment's byte is now, or `None` if a compaction has left
    /// it out.
    pub(super) fn locate_in_file(
        &self,
        segment: SegmentId,
        start: u64,
    ) -> Result<Option<(SegmentId, u64)>> {
        let relocation = self.relocation(segment)?;
        if relocation.holes.iter().any(|hole| hole.contains(&start)) {
            return Ok(None);
        }
        Ok(Some((relocation.file, relocation.offset(start))))
    }
}

impl Store {
    /// Frees a range of a segment, in its original offsets. The file is removed if nothing else in
    /// it is in use.
    pub(crate) fn release_range(&mut self, segment: SegmentId, range: Range<u64>) -> Result<()> {
        let file = self.relocation(segment)?.file;
        let length = range.end - range.start;
        let Some(mut row) = self.get(segment_key(file))?.filter(|row| row.used > length) else {
            self.remove_file(segment, file)?;
            return Ok(());
        };
        row.used -= length;
        if let Some(bytes) = row.freed.as_mut().filter(|_| length >= SLIVER_BYTES) {
            *bytes += length;
            self.put(freed(file).number(range.start), &range);
            if *bytes >= LEAST_BYTES.max(row.length / FREE_FRACTION) {
                self.put(sparse().number(segment.0), &segment);
                self.may_have_garbage = true;
            }
        }
        self.put(segment_key(file), &row);
        Ok(())
    }

    /// Deletes the rows about `file`, and has the commit remove it. Returns the ranges that had
    /// been freed in it.
    fn remove_file(&mut self, segment: SegmentId, file: SegmentId) -> Result<Vec<Range<u64>>> {
        let has_freed = self.get(segment_key(file))?.is_some_and(|row| row.freed > Some(0));
        let ranges = if has_freed { self.scan(freed(file).all(), usize::MAX)? } else { Vec::new() };
        for range in &ranges {
            self.delete(freed(file).number(range.start));
        }
        if has_freed {
            self.delete(sparse().number(segment.0));
        }
        if file != segment {
            self.delete(relocation_key(segment));
        }
        self.delete(segment_key(file));
        self.rows.open.unused.push(file);
        Ok(ranges)
    }

    /// The next segment that is due for compaction, and the bytes that compacting it would write.
    pub fn next_to_compact(&self) -> Result<Option<(SegmentId, u64)>> {
        let Some(segment) = self.first(sparse().all())? else { return Ok(None) };
        let row = self.get(segment_key(self.relocation(segment)?.file))?.unwrap_or_default();
        Ok(Some((segment, row.length.saturating_sub(row.freed.unwrap_or(0)))))
    }

    /// Copies a segment's live bytes to a new file. [`Store::is_written`] must hold for it.
    ///
    /// Damaged bytes are copied as they are, and a file that cannot be read is left alone. A crash
    /// leaves one of the two files in use, and the next start removes the other.
    pub fn compact(&mut self, segment: SegmentId) -> Result<()> {
        self.delete(sparse().number(segment.0));
        let old = self.relocation(segment)?;
        assert!(!self.has_pending_append(old.file), "a segment is on disk before it is compacted");
        let Some(row) = self.get(segment_key(old.file))? else { return Ok(()) };
        let bytes = match self.disk.read(old.file, 0, row.length as usize) {
            Err(StoreError::Damaged(_)) => return Ok(()),
            bytes => bytes?,
        };
        let freed = self.remove_file(segment, old.file)?;
        let live = old.live_bytes(&bytes, &freed);
        let holes = merged([old.holes, freed].concat());
        self.meta.last_segment += 1;
        let file = SegmentId(self.meta.last_segment);
        let length = live.len() as u64;
        self.put(segment_key(file), &Segment { length, used: row.used, freed: Some(0) });
        self.put(relocation_key(segment), &Relocation { file, holes });
        self.rows.open.appends.push(Append { segment: file, at: 0, bytes: live.into() });
        self.rows.open.bytes += length;
        self.rows.open.rearranges = true;
        Ok(())
    }

    /// Whether all that was appended to a segment is on disk, so that it may be compacted.
    pub fn is_written(&self, segment: SegmentId) -> Result<bool> {
        Ok(!self.has_pending_append(self.relocation(segment)?.file))
    }

    fn has_pending_append(&self, file: SegmentId) -> bool {
        self.pending().flat_map(|commit| &commit.appends).any(|append| append.segment == file)
    }

    /// Closes a segment to further payloads. Its owner begins a new one.
    pub fn close_segment(&mut self, segment: SegmentId) {
        self.open_segments.retain(|_, open| *open != segment);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn original_offsets_find_their_bytes_after_two_compactions() {
        let original: Vec<u8> = (0..20).collect();
        let mut relocation = Relocation { file: SegmentId(1), holes: Vec::new() };
        let mut bytes = original.clone();
        for freed in [vec![2..5, 10..12], vec![0..1, 5..7, 18..20]] {
            bytes = relocation.live_bytes(&bytes, &freed);
            relocation.holes = merged([relocation.holes, freed].concat());
        }
        assert_eq!(relocation.holes, [0..1, 2..7, 10..12, 18..20]);
        assert_eq!(bytes, [1, 7, 8, 9, 12, 13, 14, 15, 16, 17]);
        for (offset, byte) in (0..).zip(bytes) {
            assert_eq!(relocation.offset(byte.into()), offset);
        }
    }
}
