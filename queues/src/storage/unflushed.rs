//! The effects of the log's entries that have been applied, and that the index does not have yet.
//!
//! They gather in memory, where readers see them first, until a *flush* writes them to the index in
//! one step. So a row that is written again and again reaches the index once, and a payload that is
//! released soon never does. A start rebuilds them by replaying the log from the last flush.

use std::collections::BTreeSet;
use std::ops::{Bound, Range};

use bytes::Bytes;

use super::pieces::{Piece, Pieces};
use crate::base::files::FileName;
use crate::base::transaction::{Released, RowChanges};
use crate::log::entry::Changes;
use crate::log::writer::Placed;

/// What a row, a piece or a release is counted as, besides its key and its value.
const ITEM_BYTES: u64 = 24;

/// Changes on top of the index.
#[derive(Default, Clone)]
pub(super) struct Unflushed {
    pub(super) rows: RowChanges,
    /// Where in the log the new payloads are. This still has those that `released` covers.
    pub(super) pieces: Pieces,
    pub(super) released: Vec<Released>,
    /// The log files that hold entries which were made void, and will never be applied.
    pub(super) voided_in: BTreeSet<u64>,
    /// Whether any of the entries asked for an erasure.
    pub(super) erases: bool,
    pub(super) totals: Totals,
}

/// The size of the unflushed changes, which decides when they are flushed.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Totals {
    /// Roughly the bytes that the changes would take in the index.
    pub(super) index_bytes: u64,
    /// The bytes of the entries in the log.
    pub(super) log_bytes: u64,
    pub(super) entries: u64,
    pub(super) released_bytes: u64,
    /// The bytes of the new payloads, by the number of their purpose.
    pub(super) added: [u64; 4],
}

impl Unflushed {
    /// Adds the changes of the entry at `placed`.
    pub(super) fn apply(&mut self, placed: &Placed, changes: Changes<'_>) {
        let end = placed.after;
        let totals = &mut self.totals;
        totals.entries += 1;
        totals.log_bytes += end.offset - end.start;
        totals.index_bytes += ITEM_BYTES * (changes.added.len() + changes.released.len()) as u64;

        let mut position = end.offset - changes.added.iter().map(|added| added.length).sum::<u64>();
        for added in &changes.added {
            let file = FileName::Log(end.file);
            let piece =
                Piece { length: added.length, purpose: added.purpose, file, position, block: None };
            self.pieces.insert(added.start, piece);
            totals.added[added.purpose as usize] += added.length;
            position += added.length;
        }
        for released in changes.released.iter() {
            totals.released_bytes = totals.released_bytes.saturating_add(released.length);
            self.released.push(*released);
        }
        self.erases |= changes.erases;

        let value_bytes = |value: &Option<Bytes>| value.as_ref().map_or(0, Bytes::len) as u64;
        for (key, value) in changes.rows.into_owned() {
            let key_bytes = ITEM_BYTES + key.len() as u64;
            totals.index_bytes += value_bytes(&value);
            match self.rows.insert(key, value) {
                Some(old) => totals.index_bytes -= value_bytes(&old),
                None => totals.index_bytes += key_bytes,
            }
        }
    }

    /// The row changes in `keys`, in order.
    pub(super) fn rows_in<'a>(
        &'a self,
        keys: Range<&'a [u8]>,
    ) -> impl Iterator<Item = (&'a Vec<u8>, &'a Option<Bytes>)> {
        self.rows.range::<[u8], _>((Bound::Included(keys.start), Bound::Excluded(keys.end)))
    }
}
