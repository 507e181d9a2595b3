//! Counts the streams that each peer (another server) has created on this server, so that a quota
//! can be enforced.
//!
//! One row for each such stream names its creator, and one row for each peer holds its count. Both
//! change in the transaction that creates or deletes the stream, so the count always equals the
//! number of the peer's rows. The caller compares the count with the limit.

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
    /// The number of streams that `origin` has created here and that have not been deleted.
    pub fn streams_made_by(&self, origin: &ServerName) -> Result<u64> {
        Ok(self.get(count_key(origin))?.unwrap_or(0))
    }
}

impl HostTables<'_> {
    /// Charges a newly created stream to the quota of `origin`.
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
