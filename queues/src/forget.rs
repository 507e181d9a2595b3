//! Deleting the copy of a stream. One transaction takes it out of sight, and later ones erase its
//! history, however long that is. A row says so meanwhile, and a restart goes on from it.

use tidepost_wire::{Place, ServerName, StreamRef};

use crate::state::Erased;
use crate::table::{Key, Table};
use crate::{Result, Rows, Store};

/// The rows of an `Apply`'s state that one step erases.
const STATE_ROWS: usize = 256;

/// Each stream, and how far its history and its states have been erased.
fn forgotten() -> Key<(StreamRef, Place, Erased)> {
    Key::new(Table::Forgetting)
}

impl Rows {
    /// The streams whose history is being erased.
    pub fn forgetting(&self) -> Result<Vec<StreamRef>> {
        Ok(self.scan(forgotten().all(), usize::MAX)?.into_iter().map(|(stream, ..)| stream).collect())
    }

    /// Whether one of them is hosted at `host`.
    pub fn is_forgetting_from(&self, host: &ServerName) -> Result<bool> {
        Ok(self.first(forgotten().server(host).all())?.is_some())
    }
}

impl Store {
    /// Nothing may be added to the stream until [`Store::erase_some`] has finished.
    pub fn begin_forgetting(&mut self, stream: &StreamRef) -> Result<()> {
        if self.broken(stream)?.is_some() {
            self.unmark_broken(stream);
        }
        self.delete_stream_state(stream);
        self.clear_unfolded(stream);
        self.put(forgotten().stream(stream), &(stream.clone(), Place::default(), Erased::default()));
        Ok(())
    }

    /// Erases up to `limit` runs, and tells whether they were the last.
    pub fn erase_some(&mut self, stream: &StreamRef, limit: usize) -> Result<bool> {
        let Some((_, mut place, mut erased)) = self.get(forgotten().stream(stream))? else {
            return Ok(true);
        };
        let positions = self.history_after(stream, place, limit)?;
        for position in &positions {
            place = self.erase_history(*position)?;
        }
        let is_done = positions.len() + self.erase_aside(stream, limit - positions.len())? < limit
            && self.erase_states(stream, &mut erased, STATE_ROWS)?;
        match is_done {
            true => self.delete(forgotten().stream(stream)),
            false => self.put(forgotten().stream(stream), &(stream.clone(), place, erased)),
        }
        Ok(is_done)
    }
}
