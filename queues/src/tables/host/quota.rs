//! Which peer made each stream that is hosted here, so that each can be held to its quota.

use tidepost_wire::{ServerName, StreamRef};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;

fn creator_key(stream: &StreamRef) -> Key<ServerName> {
    Key::new(Table::Creators).stream(stream)
}

fn count_key(origin: &ServerName) -> Key<u64> {
    Key::new(Table::StreamCounts).server(origin)
}

impl Rows {
    /// The streams that `origin` has made here and that have not been deleted.
    pub fn streams_made_by(&self, origin: &ServerName) -> Result<u64> {
        Ok(self.get(count_key(origin))?.unwrap_or(0))
    }
}

impl HostTables<'_> {
    pub fn count_stream(&mut self, stream: &StreamRef, origin: &ServerName) -> Result<()> {
        self.put(creator_key(stream), origin);
        self.put(count_key(origin), &(self.streams_made_by(origin)? + 1));
        Ok(())
    }

    /// Gives a deleted stream back to the quota of the peer that made it, if one did.
    pub fn uncount_stream(&mut self, stream: &StreamRef) -> Result<()> {
        if let Some(origin) = self.get(creator_key(stream))? {
            self.delete(creator_key(stream));
            self.put(count_key(&origin), &self.streams_made_by(&origin)?.saturating_sub(1));
        }
        Ok(())
    }
}
