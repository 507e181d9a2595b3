//! Deleting the copy of a stream. One transaction takes it out of sight, and later ones erase its
//! history, however long that is. A row says so meanwhile, and a restart goes on from it.

use tidepost_wire::{Place, ServerName, StreamRef};

use crate::table::{Key, Table};
use crate::{Result, Rows, Store};

fn forgotten() -> Key<(StreamRef, Place)> {
    Key::new(Table::Forgetting)
}

impl Rows {
    /// The streams whose history is being erased.
    pub fn forgetting(&self) -> Result<Vec<StreamRef>> {
        Ok(self.scan(forgotten().all(), usize::MAX)?.into_iter().map(|(stream, _)| stream).collect())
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
        self.put(forgotten().stream(stream), &(stream.clone(), Place::default()));
        Ok(())
    }

    /// Erases up to `limit` runs, and tells whether they were the last.
    pub fn erase_some(&mut self, stream: &StreamRef, limit: usize) -> Result<bool> {
        let Some((_, mut place)) = self.get(forgotten().stream(stream))? else {
            return Ok(true);
        };
        let positions = self.history_after(stream, place, limit)?;
        for position in &positions {
            place = self.erase_history(*position)?;
        }
        let is_done = positions.len() + self.erase_aside(stream, limit - positions.len())? < limit;
        match is_done {
            true => self.delete(forgotten().stream(stream)),
            false => self.put(forgotten().stream(stream), &(stream.clone(), place)),
        }
        Ok(is_done)
    }
}
