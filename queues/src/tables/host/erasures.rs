//! The erasures that a *host*, the server that orders a stream's writes, owes to its *origins*, the
//! servers where those writes (deltas) were submitted.
//!
//! An origin keeps its deltas for a time after they have committed. When the host erases trimmed or
//! deleted history, it notes here how far that reached in each origin's deltas. A row stays until
//! the origin confirms that it has erased its copies. There is one for each origin, stream and
//! *lane* (the numbered deltas from one start of the origin), however often the stream is trimmed.

use tidepost_wire::{Erasure, ServerName};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

fn owed_to(origin: &ServerName) -> Key<Erasure> {
    Key::new(Table::OwedErasures).server(origin)
}

fn owed_key(origin: &ServerName, erasure: &Erasure) -> Key<Erasure> {
    owed_to(origin).name(erasure.stream.as_str()).number(erasure.through.lane.0)
}

impl Rows {
    /// The first `limit` erasures that `origin` has yet to confirm, after the row of `after`.
    pub fn owed_erasures(
        &self,
        origin: &ServerName,
        after: Option<&Erasure>,
        limit: usize,
    ) -> Result<Vec<Erasure>> {
        let start =
            after.map_or_else(|| owed_to(origin), |after| owed_key(origin, after).successor());
        self.scan(start..owed_to(origin).end(), limit)
    }
}

impl Store {
    /// A counter that rises whenever any origin is owed more.
    pub fn erasures_noted(&self) -> u64 {
        self.erasures_noted
    }
}

impl HostTables<'_> {
    /// Records that `origin` must be told of `erasure`, unless a row already covers it.
    pub fn owe_erasure(&mut self, origin: &ServerName, erasure: &Erasure) -> Result<()> {
        let owed = self.get(owed_key(origin, erasure))?;
        if owed.is_none_or(|owed| owed.through.number < erasure.through.number) {
            self.put(owed_key(origin, erasure), erasure);
            self.store.erasures_noted += 1;
        }
        Ok(())
    }

    /// Deletes the rows that reach no further than what `origin` has `done`.
    pub fn clear_erasures(&mut self, origin: &ServerName, done: &[Erasure]) -> Result<()> {
        for erasure in done {
            let owed = self.get(owed_key(origin, erasure))?;
            if owed.is_some_and(|owed| owed.through.number <= erasure.through.number) {
                self.delete(owed_key(origin, erasure));
            }
        }
        Ok(())
    }
}
