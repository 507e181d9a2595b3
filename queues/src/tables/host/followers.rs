//! How far each follower, a peer that copies streams hosted here, has committed this server's
//! history.
//!
//! A *host*, the server that orders a stream's writes, keeps no queue for a follower. It keeps a
//! position in its *commit index*, the table of all that it has committed, much like a consumer's
//! offset in Kafka. The position is valid only for the streams that the stored patterns select.
//! Writing the row causes no sync, so after a crash it may be behind; the follower reports its true
//! position when it connects.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Pattern, Position, ServerName, StreamName};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;

/// One follower's progress through the commit index.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FollowerCursor {
    /// The streams that the follower was granted when it came this far.
    pub read: Vec<Pattern>,
    /// The streams that the follower last asked for.
    pub follow: Vec<Pattern>,
    /// The follower has committed its streams' runs through this position.
    pub committed: Position,
    /// For a follower that wants only new records, where the commit index stood when it first said
    /// so.
    pub from: Option<Position>,
}

fn follower_key(follower: &ServerName) -> Key<FollowerCursor> {
    Key::new(Table::Followers).server(follower)
}

fn broken_copies_key(follower: &ServerName) -> Key<BTreeSet<StreamName>> {
    Key::new(Table::BrokenCopies).server(follower)
}

impl Rows {
    /// The streams for which a follower's position says nothing, since its copies are broken.
    pub fn broken_copies(&self, follower: &ServerName) -> Result<BTreeSet<StreamName>> {
        Ok(self.get(broken_copies_key(follower))?.unwrap_or_default())
    }

    pub fn follower_cursor(&self, follower: &ServerName) -> Result<Option<FollowerCursor>> {
        self.get(follower_key(follower))
    }
}

impl HostTables<'_> {
    pub fn set_broken_copies(&mut self, follower: &ServerName, streams: &BTreeSet<StreamName>) {
        let key = broken_copies_key(follower);
        if streams.is_empty() { self.delete(key) } else { self.put(key, streams) }
    }

    /// Stores a follower's progress with the next commit, without making one due.
    pub fn set_follower_cursor(&mut self, follower: &ServerName, cursor: &FollowerCursor) {
        self.put_lazily(follower_key(follower), cursor);
    }
}
