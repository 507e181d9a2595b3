//! What one follower has yet to take. It is counted in memory, so a dead follower costs no writes.

use tidepost_queues::{FollowerCursor, HostTables, Result, SteadyTime, Store, Tally};
use tidepost_wire::{Pattern, Position, ServerName, StreamName};

use super::view::View;
use crate::api::PeerSettings;
use crate::server::core::base::{Effects, Env};

/// Entries counted in one turn.
const BUDGET: u64 = 4096;
/// A new connection sends at most about this many bytes again before it would rather ask for marks.
const RESENT_BYTES: u64 = 4 << 20;

pub(crate) struct Lag {
    follower: ServerName,
    view: View,
    /// The follower has committed the view through here.
    committed: Position,
    /// Where its copies begin, if it follows from now.
    pub(super) from: Option<Position>,
    /// `tally` is what the view holds after `committed` and through here.
    counted: Position,
    tally: Tally,
    oldest: Option<SteadyTime>,
    /// The last entry of the view that has been counted.
    newest: Position,
    /// Streams take turns, so the follower commits runs beyond its cursor: about this many bytes, through here.
    past_cursor: (u64, Position),
}

impl Lag {
    pub(crate) fn load(store: &Store, follower: &ServerName, settings: &PeerSettings) -> Result<Self> {
        let read = &settings.grants.read[..];
        let (follow, committed, from) = match store.follower_cursor(follower)? {
            Some(cursor) if cursor.read == read => (cursor.follow, cursor.committed, cursor.from),
            // Other grants void the cursor. What the follower holds is not known until it says.
            Some(cursor) => (cursor.follow, Position(0), cursor.from),
            // A relay may have its grant only to carry, and may never have a link to say so.
            None if settings.relay => (Vec::new(), Position(0), None),
            None => (vec![Pattern::all()], Position(0), None),
        };
        Ok(Self { from, ..Self::new(follower.clone(), View::new(read.to_vec(), follow), committed) })
    }

    fn new(follower: ServerName, view: View, committed: Position) -> Self {
        let (tally, past_cursor) = Default::default();
        Self {
            follower,
            view,
            committed,
            from: None,
            counted: committed,
            tally,
            oldest: None,
            newest: committed,
            past_cursor,
        }
    }

    /// Counts again from `committed`.
    pub(super) fn restart(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        view: &View,
        committed: Position,
        from_now: bool,
    ) {
        let from = from_now.then(|| self.from.unwrap_or(env.committed()));
        if from != self.from {
            tables.hurry();
        }
        let moved = self.view != *view || self.committed != committed || self.from != from;
        *self = Self { from, ..Self::new(self.follower.clone(), view.clone(), committed) };
        if moved {
            self.save(tables);
        }
    }

    /// The follower has committed a message that held `tally`, and runs through `last`.
    pub(super) fn took(&mut self, tally: Tally, last: Position, next: Option<SteadyTime>) {
        self.tally -= tally;
        self.oldest = next.or(self.oldest).filter(|_| self.tally.deltas > 0);
        self.past_cursor = (self.past_cursor.0 + tally.bytes, self.past_cursor.1.max(last));
    }

    /// With that, it has committed the view through `position`. Its connection began at `start`.
    pub(super) fn reached(&mut self, tables: &mut HostTables, position: Position, start: Position) {
        // After a filling from marks, the tally still holds what the follower had all along.
        if self.newest <= position || self.committed < start {
            let (past_cursor, from) = (self.past_cursor, self.from);
            *self = Self { past_cursor, from, ..Self::new(self.follower.clone(), self.view.clone(), position) };
        }
        if self.past_cursor.1 <= position {
            self.past_cursor.0 = 0;
        }
        self.committed = position;
        self.save(tables);
    }

    /// With no link, its marks have shown that it has all that it follows through `position`.
    pub(crate) fn move_to(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        follow: &[Pattern],
        position: Position,
    ) -> Result<()> {
        let steps =
            position.0.checked_sub(self.committed.0).filter(|steps| *steps <= BUDGET && position < self.counted);
        if steps.is_none() || position >= self.newest || self.view.follow != follow {
            let view = View::new(self.view.read.clone(), follow.to_vec());
            self.restart(tables, env, &view, position, self.from.is_some());
        } else if position > self.committed {
            for passed in (self.committed.0 + 1..=position.0).map(Position) {
                self.tally -= self.view.run_at(tables, env, passed)?.map(|run| run.tally).unwrap_or_default();
            }
            self.committed = position;
            self.oldest = self.view.run_at(tables, env, Position(position.0 + 1))?.map(|run| run.time).or(self.oldest);
            self.save(tables);
        }
        Ok(())
    }

    pub(super) fn is_far_past_its_cursor(&self) -> bool {
        self.past_cursor.0 > RESENT_BYTES
    }

    pub(super) fn counted(&self) -> Position {
        self.counted
    }

    fn save(&self, tables: &mut HostTables) {
        let (read, follow) = (self.view.read.clone(), self.view.follow.clone());
        tables.set_follower_cursor(
            &self.follower,
            &FollowerCursor { read, follow, committed: self.committed, from: self.from },
        );
    }

    pub(crate) fn count(&mut self, store: &Store, env: &Env, out: &mut Effects) -> Result<()> {
        let head = store.position();
        if self.view.is_empty() {
            self.counted = head;
        }
        for position in (self.counted.0 + 1..=head.0.min(self.counted.0 + BUDGET)).map(Position) {
            if let Some(run) = self.view.run_at(store, env, position)? {
                self.tally += run.tally;
                self.oldest.get_or_insert(run.time);
                self.newest = position;
            }
            self.counted = position;
        }
        out.work_again_if(self.counted < head);
        Ok(())
    }

    /// The position that the follower has to reach, once that has been counted.
    pub(crate) fn goal(&self, store: &Store) -> Option<Position> {
        (self.counted >= store.position()).then_some(self.newest)
    }

    /// Whether the follower may have yet to take the run of this stream at `position`.
    pub(crate) fn needs(&self, stream: &StreamName, position: Position) -> bool {
        position > self.committed && self.view.has(stream)
    }

    /// What waits, and when the oldest of it was taken in.
    pub(crate) fn waiting(&self) -> (Tally, Option<SteadyTime>) {
        (self.tally, self.oldest)
    }
}
