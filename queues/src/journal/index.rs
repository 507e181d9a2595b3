//! Where each entry of a journal is. It is kept in memory, and made anew from the segments at each start.

use std::collections::VecDeque;
use std::ops::Range;

use tidepost_wire::{EpochIndex, LogId};

use super::format::{HEADER_BYTES, Header};
use crate::base::disk::SegmentId;

/// A record's place is noted about once in this many bytes.
const STRIDE_BYTES: u64 = 64 << 10;

pub(super) struct Segment {
    pub(super) id: SegmentId,
    pub(super) header: Header,
    /// The last entry in it that is not void. If it has none, that is at most the one before its first.
    pub(super) last: u64,
    pub(super) length: u64,
    /// Some of its entries, each with the offset of its record.
    places: Vec<(u64, u64)>,
}

impl Segment {
    /// The record of the next entry has been added, with this length.
    pub(super) fn note(&mut self, length: usize) {
        self.last += 1;
        if self.places.last().is_none_or(|(_, at)| self.length >= at + STRIDE_BYTES) {
            self.places.push((self.last, self.length));
        }
        self.length += length as u64;
    }

    /// Whole records, of which one is that of `number`, with about `bytes` after it. It gives the first one's number.
    pub(super) fn span(&self, number: u64, bytes: u64) -> (u64, Range<u64>) {
        let later = self.places.partition_point(|(each, _)| *each <= number);
        let (first, start) = self.places[later - 1];
        let end = self.places[later..].iter().map(|(_, at)| *at).find(|at| *at >= start + bytes);
        (first, start..end.unwrap_or(self.length))
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Index {
    pub(super) segments: VecDeque<Segment>,
    /// The segments that hold nothing that counts, until they have been removed.
    pub(super) void: Vec<SegmentId>,
}

impl Index {
    pub(super) fn outline(&self) -> EpochIndex {
        let mut outline = EpochIndex::after(
            self.segments.front().map(|first| first.header.after).unwrap_or_default(),
        );
        self.segments.iter().for_each(|each| {
            outline.extend(LogId { tenure: each.header.tenure, number: each.last })
        });
        outline
    }

    /// Adds a segment with no entries yet. If it does not go on from the others, the journal starts with it.
    pub(super) fn begin(&mut self, id: SegmentId, header: Header) -> &mut Segment {
        let is_same_disk = self.segments.back().is_some_and(|last| last.header.disk == header.disk);
        if !is_same_disk || !self.outline().contains(header.after) {
            self.void.extend(self.segments.drain(..).map(|segment| segment.id));
        }
        let last = header.after.number;
        self.segments.iter_mut().for_each(|segment| segment.last = segment.last.min(last));
        self.segments.push_back_mut(Segment {
            id,
            header,
            last,
            length: HEADER_BYTES as u64,
            places: Vec::new(),
        })
    }

    pub(super) fn holding(&self, number: u64) -> Option<&Segment> {
        self.segments
            .iter()
            .rfind(|segment| (segment.header.after.number + 1..=segment.last).contains(&number))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.length).sum()
    }

    /// Gives up the oldest segment, and those that a rewind has left with nothing after it.
    pub(super) fn drop_first(&mut self) {
        self.void.extend(self.segments.pop_front().map(|segment| segment.id));
        while let Some(first) =
            self.segments.pop_front_if(|first| first.last < first.header.after.number)
        {
            self.void.push(first.id);
        }
    }
}
