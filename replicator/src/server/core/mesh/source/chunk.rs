//! A chunk: consecutive items, the signed units of data that relays carry, on their way into one
//! message.
//!
//! All the items belong to one ordered sequence, called a subject, such as a stream's history. The
//! sender makes an empty chunk with a start, an end and a size budget. The code that reads the
//! items must reserve room for each before it pushes it, which spares reading a payload that does
//! not fit. This file only counts, and does no I/O.

use bytes::Bytes;
use tidepost_wire::Place;

/// The most bytes that an item's header and proofs add to its payload.
const MAX_ITEM_OVERHEAD: u64 = 1536;
/// The bytes that are charged for an item's header and proofs, which seldom reach their maximum.
const TYPICAL_ITEM_OVERHEAD: u64 = MAX_ITEM_OVERHEAD / 4;
/// The most rows that a source reads from the store for one chunk.
pub(super) const ROWS_PER_CHUNK: usize = 64;

/// How much more a chunk may take.
#[derive(Clone, Copy)]
pub(crate) struct ChunkBudget {
    /// The limit for the next item. For the first it may exceed `total_bytes`, so that an item
    /// larger than a chunk can still be sent.
    pub(crate) next_item_bytes: u64,
    pub(crate) total_bytes: u64,
    pub(crate) items: usize,
}

impl ChunkBudget {
    /// Room for one item of any size.
    pub(super) const ONE_ITEM: Self = Self { next_item_bytes: u64::MAX, total_bytes: 0, items: 1 };
}

/// Encoded items of one subject that follow each other without a gap.
pub(crate) struct ItemChunk {
    /// The earliest place from which the items can be applied.
    pub(crate) start: Place,
    /// The place after the last item, from which the source goes on.
    pub(crate) end: Place,
    /// No item that starts at or after this place is wanted.
    pub(super) until: Place,
    /// The end of the last item that [`Self::reserve_through`] has made room for.
    reserved: Place,
    budget: ChunkBudget,
    pub(crate) items: Vec<Bytes>,
    /// The number of deltas that the items hold or have outcomes for.
    pub(crate) deltas: u64,
    /// Whether the last item that was offered did not fit the budget.
    pub(crate) is_over_budget: bool,
    /// Whether the chunk is empty because its first item is damaged on this server's disk.
    pub(crate) met_damage: bool,
}

impl ItemChunk {
    /// An empty chunk for the items after `place` and before `until`.
    pub(crate) fn new(place: Place, until: Place, budget: ChunkBudget) -> Self {
        Self {
            start: place,
            end: place,
            until,
            reserved: place,
            budget,
            items: Vec::new(),
            deltas: 0,
            is_over_budget: false,
            met_damage: false,
        }
    }

    /// Makes room for the next item if it is wanted and fits, and returns whether it did.
    pub(super) fn reserve(&mut self, payload_bytes: u64) -> bool {
        if self.end.max(self.reserved) >= self.until {
            return false;
        }
        let budget = &mut self.budget;
        self.is_over_budget =
            budget.items == 0 || payload_bytes + MAX_ITEM_OVERHEAD > budget.next_item_bytes;
        if self.is_over_budget {
            return false;
        }
        budget.total_bytes =
            budget.total_bytes.saturating_sub(payload_bytes + TYPICAL_ITEM_OVERHEAD);
        budget.next_item_bytes = budget.total_bytes;
        budget.items -= 1;
        true
    }

    /// Makes room for an item that ends at `end`, for a source that pushes only after it has
    /// reserved all its items. Returns whether the item is wanted and fits.
    pub(super) fn reserve_through(&mut self, end: Place, payload_bytes: u64) -> bool {
        let is_reserved = self.reserve(payload_bytes);
        if is_reserved {
            self.reserved = end;
        }
        is_reserved
    }

    /// Adds an item for which room was reserved. It covers what lies after `from` and through `to`.
    pub(super) fn push(&mut self, item: Bytes, from: Place, to: Place, deltas: u64) {
        self.start = self.start.min(from);
        self.end = to;
        self.deltas += deltas;
        self.items.push(item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(until: Place, total_bytes: u64, items: usize) -> ItemChunk {
        let budget = ChunkBudget { next_item_bytes: u64::MAX, total_bytes, items };
        ItemChunk::new(Place::default(), until, budget)
    }

    #[test]
    fn only_the_first_item_may_exceed_the_budget() {
        let mut chunk = chunk(Place::END, 10_000, 10);
        assert!(chunk.reserve(1 << 20));
        assert!(!chunk.reserve(1));
        assert!(chunk.is_over_budget);
    }

    #[test]
    fn a_later_item_must_fit_with_its_largest_overhead() {
        let mut chunk = chunk(Place::END, 10_000, 10);
        assert!(chunk.reserve(1000));
        let left = 9000 - TYPICAL_ITEM_OVERHEAD;
        assert!(!chunk.reserve(left - MAX_ITEM_OVERHEAD + 1));
        assert!(chunk.reserve(left - MAX_ITEM_OVERHEAD));
    }

    #[test]
    fn the_number_of_items_is_limited() {
        let mut chunk = chunk(Place::END, u64::MAX, 1);
        assert!(chunk.reserve(1));
        assert!(!chunk.reserve(1));
    }

    #[test]
    fn reaching_the_wanted_end_is_not_a_lack_of_room() {
        let mut chunk = chunk(Place::after(5), u64::MAX, 10);
        assert!(chunk.reserve_through(Place::after(5), 1));
        assert!(!chunk.reserve_through(Place::after(6), 1));
        assert!(!chunk.is_over_budget);
    }
}
