//! The part of the commit index that one follower is sent: what it may read and has asked for.

use tidepost_queues::{Result, RunSummary, Store};
use tidepost_wire::{Cursor, Hash, Pattern, Position, StreamName, encode};

use crate::server::core::base::Env;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct View {
    pub(super) read: Vec<Pattern>,
    pub(super) follow: Vec<Pattern>,
}

impl View {
    pub(super) fn new(read: Vec<Pattern>, follow: Vec<Pattern>) -> Self {
        Self { read, follow }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.read.is_empty() || self.follow.is_empty()
    }

    pub(super) fn has(&self, stream: &StreamName) -> bool {
        Pattern::any_matches(&self.read, stream) && Pattern::any_matches(&self.follow, stream)
    }

    /// The run at `position`, if it is in the view. The commit index also holds copies of other hosts' streams.
    pub(super) fn run_at(&self, store: &Store, env: &Env, position: Position) -> Result<Option<RunSummary>> {
        Ok(store.summary_at(position)?.filter(|run| run.stream.host == *env.name() && self.has(&run.stream.name)))
    }

    /// What its cursors carry. The repair of a fork voids them all, since any copy may be of the branch that lost.
    pub(super) fn hash(&self, store: &Store) -> Hash {
        Hash::of(&encode(&(&self.read, &self.follow, store.forks())))
    }

    /// Whether this host, with the history that it has now, could have given out `cursor`.
    pub(super) fn knows(&self, store: &Store, env: &Env, cursor: &Cursor) -> Result<bool> {
        Ok(cursor.view == self.hash(store) && env.has_reached(store, cursor.reach)?)
    }
}
