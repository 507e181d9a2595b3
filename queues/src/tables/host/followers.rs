//! x

use serde::{Deserialize, Serialize};
use tidepost_wire::{Pattern, Position, ServerName};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::HostTables;
use crate::engine::rows::Rows;

/// The outbound queue to one follower: a place in the commit index.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FollowerCursor {
    /// The grants under which it came this far.
    pub read: Vec<Pattern>,
    /// What it last asked for.
    pub follow: Vec<Pattern>,
    pub committed: Position,
    /// If it follows from now: where the commit index stood when it first said so.
    pub from: Option<Position>,
}

fn follower_key(follower: &ServerName) -> Key<FollowerCursor> {
    Key::new(Table::Followers).server(follower)
}

impl Rows {
    pub fn follower_cursor(&self, follower: &ServerName) -> Result<Option<FollowerCursor>> {
        self.get(follower_key(follower))
    }
}

impl HostTables<'_> {
    pub fn set_follower_cursor(&mut self, follower: &ServerName, cursor: &FollowerCursor) {
        self.put_lazily(follower_key(follower), cursor);
    }
}
