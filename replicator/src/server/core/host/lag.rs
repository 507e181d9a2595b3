//! One follower's lag: how much it has yet to commit of the streams that this server hosts.
//!
//! The queue to a follower is only a *cursor* into the *commit index*, the host's list of all
//! committed runs. (A *run* is consecutive writes, or *deltas*, for one stream.) This file stores
//! that cursor when the follower moves it. It counts in memory the later runs that are in the
//! follower's [`View`], so a dead follower costs no writes. The count feeds the status, and the
//! cursor keeps retention from trimming what the follower lacks. A [`Lag`] lives whether or not
//! there is a connection.
//!
//! The history sender must send only runs that have been counted, so that an ack never subtracts
//! what was not added first.

use std::collections::BTreeSet;

use tidepost_queues::{FollowerCursor, HostTables, Result, SteadyTime, Store, Tally};
use tidepost_wire::{Pattern, Position, ServerName, StreamName, limits};

use super::view::View;
use crate::api::PeerSettings;
use crate::server::core::base::{Effects, Env};

/// The most entries of the commit index that are read in one turn of the core.
const ENTRIES_PER_TURN: u64 = 4096;
/// If resuming from the cursor would resend more than this many bytes, a new connection asks for
/// the follower's marks (the end of each of its copies) instead.
const RESENT_BYTES: u64 = 4 << 20;

/// The cursor of one follower, and the count of what lies beyond it.
pub(crate) struct Lag {
    follower: ServerName,
    view: View,
    /// The cursor: the follower has committed every run of its view through this position.
    committed: Position,
    /// Where the follower's copies begin, if it has chosen to follow from "now".
    follows_from: Option<Position>,
    /// The streams whose runs the follower acks without committing them, since its copies are
    /// broken.
    broken_copies: BTreeSet<StreamName>,
    backlog: Backlog,
    past_cursor: PastCursor,
    routed: Routed,
}

/// Where the commit index is known to have no run that the follower may read. A server with many
/// peers finds that out once for all of them, as far as [`Env::routed`].
struct Routed {
    /// There is no such run after this position, as far as the index has been routed.
    newest: Position,
    /// Nor is there one after this position and before `newest`.
    previous: Position,
}

/// The runs of the view that the follower has not committed, as far as they have been counted.
struct Backlog {
    /// The commit index has been read through this position.
    counted: Position,
    /// The deltas and bytes of the counted runs.
    tally: Tally,
    /// When the oldest counted run was committed here.
    oldest: Option<SteadyTime>,
    /// The position of the newest counted run, or where the count began if there is none.
    newest: Position,
}

impl Backlog {
    /// A count that starts after `position`.
    fn after(position: Position) -> Self {
        Self { counted: position, tally: Tally::default(), oldest: None, newest: position }
    }
}

/// The runs that the follower has committed beyond its cursor, because streams take turns to be
/// sent, and so runs leave out of the order of the index.
#[derive(Default)]
struct PastCursor {
    /// An upper estimate of their size.
    bytes: u64,
    /// None of them is after this position.
    through: Position,
}

impl Lag {
    pub(crate) fn load(
        store: &Store,
        follower: &ServerName,
        settings: &PeerSettings,
    ) -> Result<Self> {
        let read = settings.grants.read.clone();
        let stored = store.follower_cursor(follower)?;
        // Under other grants the cursor is invalid, and what the follower has is not known.
        let valid = stored.as_ref().filter(|cursor| cursor.read == read);
        let committed = valid.map_or(Position(0), |cursor| cursor.committed);
        let follows_from = stored.as_ref().and_then(|cursor| cursor.from);
        let follow = match stored {
            Some(cursor) => cursor.follow,
            // A relay may have its grant only to carry streams, and may never connect to say so.
            None if settings.relay => Vec::new(),
            None => vec![Pattern::all()],
        };
        Ok(Self {
            follower: follower.clone(),
            view: View { read, follow },
            committed,
            follows_from,
            broken_copies: store.broken_copies(follower)?,
            backlog: Backlog::after(committed),
            past_cursor: PastCursor::default(),
            routed: Routed { newest: store.position(), previous: store.position() },
        })
    }

    /// Forgets what is known of the commit index through `position`, from which routing goes on.
    pub(crate) fn forget_routing(&mut self, position: Position) {
        self.routed = Routed { newest: position, previous: position };
    }

    /// Takes note that the next run which the follower may read is at `position`.
    pub(crate) fn note_routed(&mut self, position: Position) {
        assert!(position > self.routed.newest, "runs are routed in order");
        self.routed = Routed { newest: position, previous: self.routed.newest };
    }

    /// The position through which the commit index is known to have nothing for the follower after
    /// `position`. It is `position` itself if nothing is known.
    pub(super) fn passable_after(&self, env: &Env, position: Position) -> Position {
        let Routed { newest, previous } = self.routed;
        if position >= newest {
            position.max(env.routed)
        } else if position >= previous {
            Position(newest.0 - 1)
        } else {
            position
        }
    }

    /// Sets the view and the cursor, and counts again from there. If the follower has newly chosen
    /// to follow `from_now`, its copies begin at the present end of the commit index.
    pub(super) fn restart(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        view: &View,
        committed: Position,
        from_now: bool,
    ) {
        let follows_from = from_now.then(|| self.follows_from.unwrap_or(env.committed()));
        let start_has_moved = follows_from != self.follows_from;
        if start_has_moved {
            // The cursor is written lazily, but a crash must not make "now" a later time.
            tables.request_commit();
        }
        let has_changed = start_has_moved || self.view != *view || self.committed != committed;
        self.view = view.clone();
        self.committed = committed;
        self.follows_from = follows_from;
        self.backlog = Backlog::after(committed);
        self.past_cursor = PastCursor::default();
        if has_changed {
            self.save(tables);
        }
    }

    /// Takes the choice of a follower that has no link, as [`Self::restart`] does for one that has.
    pub(crate) fn choose_start(&mut self, tables: &mut HostTables, env: &Env, from_now: bool) {
        if from_now != self.follows_from.is_some() {
            self.restart(tables, env, &self.view.clone(), self.committed, from_now);
        }
    }

    /// Takes a list of the follower's broken copies. The first on a connection is complete, and
    /// later ones add to it. Those beyond the limit of one list are ignored.
    pub(crate) fn note_broken_copies(
        &mut self,
        tables: &mut HostTables,
        streams: Vec<StreamName>,
        is_first: bool,
    ) {
        let mut all = if is_first { BTreeSet::new() } else { self.broken_copies.clone() };
        for stream in streams {
            if all.len() < limits::PAGE_MARKS {
                all.insert(stream);
            }
        }
        if all != self.broken_copies {
            tables.set_broken_copies(&self.follower, &all);
            self.broken_copies = all;
        }
    }

    /// Subtracts a message that the follower has committed. It held `tally`, and no run after
    /// `last`. `next_time` is the commit time of the oldest run that is still in flight.
    pub(super) fn message_committed(
        &mut self,
        tally: Tally,
        last: Position,
        next_time: Option<SteadyTime>,
    ) {
        let backlog = &mut self.backlog;
        backlog.tally -= tally;
        backlog.oldest = if backlog.tally.deltas > 0 { next_time.or(backlog.oldest) } else { None };
        self.past_cursor.bytes += tally.bytes;
        self.past_cursor.through = self.past_cursor.through.max(last);
    }

    /// Moves the cursor to `position`, which came with a message that the follower has committed.
    /// The connection began to scan the commit index at `scan_start`.
    pub(super) fn cursor_committed(
        &mut self,
        tables: &mut HostTables,
        position: Position,
        scan_start: Position,
    ) {
        // After a catch-up from marks, the count still includes what the follower had all along.
        let was_catching_up = self.committed < scan_start;
        if self.backlog.newest <= position || was_catching_up {
            self.backlog = Backlog::after(position);
        }
        if self.past_cursor.through <= position {
            self.past_cursor.bytes = 0;
        }
        self.committed = position;
        self.save(tables);
    }

    /// Moves the cursor of a follower that has no link. Its marks, which came through relays or in
    /// a bundle file, show that it has everything that matches `follow` through `position`.
    pub(crate) fn move_to(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        follow: &[Pattern],
        position: Position,
    ) -> Result<()> {
        // A short step within the counted runs is subtracted. After any other, the count restarts.
        let is_short_step =
            position.0.checked_sub(self.committed.0).is_some_and(|step| step <= ENTRIES_PER_TURN);
        let is_within_count = position < self.backlog.counted && position < self.backlog.newest;
        if !is_short_step || !is_within_count || self.view.follow != follow {
            let view = View { read: self.view.read.clone(), follow: follow.to_vec() };
            self.restart(tables, env, &view, position, self.follows_from.is_some());
        } else if position > self.committed {
            for passed in (self.committed.0 + 1..=position.0).map(Position) {
                if let Some(run) = self.view.run_at(tables, env, passed)? {
                    self.backlog.tally -= run.tally;
                }
            }
            self.committed = position;
            if let Some(next) = self.view.run_at(tables, env, Position(position.0 + 1))? {
                self.backlog.oldest = Some(next.time);
            }
            self.save(tables);
        }
        Ok(())
    }

    /// Counts the next entries of the commit index, and asks for another turn if more are left.
    pub(crate) fn count(&mut self, store: &Store, env: &Env, out: &mut Effects) -> Result<()> {
        let head = store.position();
        if self.view.is_empty() {
            self.backlog.counted = head;
        }
        for _ in 0..ENTRIES_PER_TURN {
            self.backlog.counted = self.passable_after(env, self.backlog.counted);
            let backlog = &mut self.backlog;
            if backlog.counted >= head {
                break;
            }
            backlog.counted.0 += 1;
            if let Some(run) = self.view.run_at(store, env, backlog.counted)? {
                backlog.tally += run.tally;
                backlog.oldest.get_or_insert(run.time);
                backlog.newest = backlog.counted;
            }
        }
        out.work_again_if(self.backlog.counted < head);
        Ok(())
    }

    /// Whether the follower has committed so much beyond its cursor that its marks are a cheaper
    /// place to resume from.
    pub(super) fn is_far_past_its_cursor(&self) -> bool {
        self.past_cursor.bytes > RESENT_BYTES
    }

    /// Where the follower's copies begin, if it has chosen to follow from "now".
    pub(crate) fn follows_from(&self) -> Option<Position> {
        self.follows_from
    }

    /// The position through which the commit index has been counted.
    pub(super) fn counted(&self) -> Position {
        self.backlog.counted
    }

    /// The position that the follower has to reach, or `None` until the count is complete.
    pub(crate) fn goal(&self, store: &Store) -> Option<Position> {
        (self.backlog.counted >= store.position()).then_some(self.backlog.newest)
    }

    /// Whether the follower may still lack the run of this stream at `position`.
    pub(crate) fn needs(&self, stream: &StreamName, position: Position) -> bool {
        (position > self.committed || self.broken_copies.contains(stream)) && self.view.has(stream)
    }

    /// What the follower has yet to commit, and when the oldest of it was committed here.
    pub(crate) fn waiting(&self) -> (Tally, Option<SteadyTime>) {
        (self.backlog.tally, self.backlog.oldest)
    }

    fn save(&self, tables: &mut HostTables) {
        let cursor = FollowerCursor {
            read: self.view.read.clone(),
            follow: self.view.follow.clone(),
            committed: self.committed,
            from: self.follows_from,
        };
        tables.set_follower_cursor(&self.follower, &cursor);
    }
}
