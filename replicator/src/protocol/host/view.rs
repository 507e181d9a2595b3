//! The part of the commit index that one follower is sent: what it may read and has asked for.

use tidepost_queues::{Result, StoredRun};
use tidepost_wire::{Cursor, Hash, Pattern, Position, StreamName, encode};

use crate::protocol::context::Context;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct View {
    pub(super) read: Vec<Pattern>,
    pub(super) follow: Vec<Pattern>,
    hash: Hash,
}

impl View {
    pub(super) fn new(read: Vec<Pattern>, follow: Vec<Pattern>) -> Self {
        Self { hash: Hash::of(&encode(&(&read, &follow))), read, follow }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.read.is_empty() || self.follow.is_empty()
    }

    pub(super) fn has(&self, stream: &StreamName) -> bool {
        Pattern::any_matches(&self.read, stream) && Pattern::any_matches(&self.follow, stream)
    }

    /// The run at `position`, if it is in the view. The commit index also holds copies of other hosts' streams.
    pub(super) fn run_at(&self, cx: &Context, position: Position) -> Result<Option<StoredRun>> {
        let run = cx.store.history_if_kept(position)?.map(|entry| entry.run);
        Ok(run.filter(|run| run.stream.host == *cx.name() && self.has(&run.stream.name)))
    }

    /// The cursor of a follower that has committed all of the view through `position`.
    pub(super) fn cursor_at(&self, cx: &Context, position: Position) -> Result<Cursor> {
        let hash = if position.0 == 0 { self.hash } else { cx.store.digest_at(position)? };
        Ok(Cursor { view: self.hash, position, hash })
    }

    /// Whether this host, with the history that it has now, could have given out `cursor`.
    pub(super) fn knows(&self, cx: &Context, cursor: &Cursor) -> Result<bool> {
        Ok(cursor.position <= cx.committed && self.cursor_at(cx, cursor.position)? == *cursor)
    }
}
