//! Tombstones: all that a *host*, the server that orders a stream, keeps of a deleted stream once
//! its followers have the delete.
//!
//! A deleted stream at first keeps the signed run with its delete, and the rows that any stream
//! has. *Folding* replaces all of those with one row, which has the index and the history hash
//! after the delete. That is enough to continue the hash chain if the name is created again. A
//! stream's state and missing parts are read from its tombstone, and the next write to it unfolds
//! it.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Hash, Mark, Place, Position, StreamRef, StreamState};

use super::erasing::Budget;
use super::streams::StreamRow;
use crate::base::error::Result;
use crate::base::table::{Key, Table, stream_in_key};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::{Rows, decode_row};
use crate::engine::store::Store;

/// The end of a deleted stream's history.
#[derive(Serialize, Deserialize)]
pub(super) struct Tombstone {
    /// The index of the delete.
    index: u64,
    /// The history hash after the delete.
    hash: Hash,
}

impl Tombstone {
    pub(super) fn state(&self) -> StreamState {
        let place = Place { since: self.index, version: 0, index: self.index };
        StreamState { mark: Mark { place, hash: self.hash }, life: None }
    }
}

pub(super) fn tombstones() -> Key<Tombstone> {
    Key::new(Table::Tombstones)
}

fn folded_through_key() -> Key<Position> {
    Key::new(Table::FoldedThrough)
}

/// Decodes a tombstone as a stream's row. The name is taken from the key, to store it only once.
pub(super) fn row_of_tombstone(key: &[u8], value: &[u8]) -> Result<StreamRow> {
    let state = decode_row::<Tombstone>(key, value)?.state();
    Ok(StreamRow { stream: stream_in_key(key)?, state, bytes: 0 })
}

impl Rows {
    pub(super) fn tombstone(&self, stream: &StreamRef) -> Result<Option<Tombstone>> {
        self.get(tombstones().stream(stream))
    }

    /// Whether the stream is deleted, and no longer has the run with its delete.
    pub fn lacks_its_delete(&self, stream: &StreamRef, state: &StreamState) -> Result<bool> {
        let place = state.mark.place;
        Ok(state.life.is_none() && place.index > 0 && self.missing(stream)?.floor() >= place)
    }

    /// The last position in the commit index whose delete has been folded. A follower that resumes
    /// from an earlier one could miss a delete.
    pub fn folded_through(&self) -> Result<Position> {
        Ok(self.get(folded_through_key())?.unwrap_or_default())
    }
}

impl Store {
    /// A counter that rises whenever a deleted stream has been erased, and so may be folded.
    pub fn deletes_erased(&self) -> u64 {
        self.deletes_erased
    }
}

impl HistoryTables<'_> {
    /// Folds a deleted stream, of which only the delete may be left. That is at `position`.
    pub fn fold_deleted(&mut self, row: &StreamRow, position: Position) -> Result<()> {
        let StreamRow { stream, state, .. } = row;
        assert!(state.life.is_none(), "only a deleted stream is folded");
        let mut place = Place::default();
        self.erase_runs(stream, &mut place, Place::END, &mut Budget::new(), |_, _| Ok(()))?;
        self.delete_missing(stream)?;
        self.delete_stream_state(stream);
        self.clear_lagging_state(stream);
        self.store.origin().forget_own_deletes(stream)?;
        let tombstone = Tombstone { index: state.mark.place.index, hash: state.mark.hash };
        self.put(tombstones().stream(stream), &tombstone);
        if self.folded_through()? < position {
            self.put(folded_through_key(), &position);
        }
        Ok(())
    }
}
