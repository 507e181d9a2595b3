//! A follower's view: the part of this server's history that is sent to that follower.
//!
//! The *commit index* lists every *run* (consecutive writes to one stream) that this server has
//! committed, in order. A run is in the view if this server is its stream's *host* (the one that
//! orders it), the follower may read it, and the follower has asked for it. A follower's cursor is
//! a position in the index, and is valid only for the view that it was given in. Nothing here
//! writes to the store.

use tidepost_queues::{Result, RunSummary, Store};
use tidepost_wire::{Cursor, Hash, Pattern, Position, StreamName, encode};

use crate::server::core::base::Env;

/// Selects the streams that match a pattern in each of two lists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct View {
    /// The streams that this server grants the follower to read.
    pub(super) read: Vec<Pattern>,
    /// The streams that the follower has asked for.
    pub(super) follow: Vec<Pattern>,
}

impl View {
    /// Whether a list is empty, so that the commit index need not be scanned at all.
    pub(super) fn is_empty(&self) -> bool {
        self.read.is_empty() || self.follow.is_empty()
    }

    pub(super) fn has(&self, stream: &StreamName) -> bool {
        Pattern::any_matches(&self.read, stream) && Pattern::any_matches(&self.follow, stream)
    }

    /// The run at `position`, if it is in the view. The commit index also lists the runs of other
    /// hosts' streams that this server follows, and those never are.
    pub(super) fn run_at(
        &self,
        store: &Store,
        env: &Env,
        position: Position,
    ) -> Result<Option<RunSummary>> {
        let run = store.summary_at(position)?;
        Ok(run.filter(|run| run.stream.host == *env.name() && self.has(&run.stream.name)))
    }

    /// The hash that identifies this view in a cursor. The repair of a fork changes it, and so
    /// makes all cursors invalid, because any follower's copy may be of the branch that was
    /// discarded.
    pub(super) fn hash(&self, store: &Store) -> Hash {
        Hash::of(&encode(&(&self.read, &self.follow, store.forks())))
    }

    /// Whether this host, with the history that it has now, could have issued `cursor` in this
    /// view.
    pub(super) fn is_valid_cursor(
        &self,
        store: &Store,
        env: &Env,
        cursor: &Cursor,
    ) -> Result<bool> {
        Ok(cursor.patterns_hash == self.hash(store) && env.has_reached(store, cursor.committed)?)
    }
}
