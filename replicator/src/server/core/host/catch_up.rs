//! Finds what a follower lacks of the streams that this server hosts, when it has no valid cursor.
//!
//! A follower's *cursor* is normally its position in the host's *commit index*, the list of all
//! committed runs (a *run* is consecutive writes to one stream). Without one, the history sender
//! asks the follower for its *marks*: the end and history hash of each of its copies, in pages
//! sorted by stream name. This file walks the host's own streams beside those pages, a few at a
//! time, and adds every stream that the follower is behind on to the [`Rotation`] of streams to
//! send.
//!
//! A copy whose mark is not in the host's history has *diverged*, and is sent nothing. Only one
//! page is in memory at a time, and each stream is added at most once. The only write here restarts
//! a stream that had stopped over a fork with this follower, once the follower's copy agrees again.
//!
//! A follower is sent nothing of a deleted stream that it never had. If it has a copy and the run
//! with the delete is gone, the catch-up waits until the stream has been deleted once more, so that
//! no cursor is given before that is in the commit index.

use std::collections::BTreeMap;

use tidepost_queues::{BrokenUntil, HostTables, Result, Store};
use tidepost_wire::{Pattern, Place, Position, ServerName, StreamMark, StreamName, StreamRef};

use super::rotation::Rotation;
use super::view::View;
use crate::server::core::base::{
    ConnectionId, DeferredTask, Effects, Env, ImmediateFrame, PeerError, ensure,
};
use crate::server::core::history::{broken, keep_own_branch};

/// The most streams that are looked at in one turn of the core.
const STREAMS_PER_TURN: usize = 256;

/// One page of a follower's marks, as it came off the wire.
pub(crate) struct MarksPage {
    /// The page's number on its connection, from 0.
    pub(crate) number: u64,
    /// Each stream, the end of its copy, and whether the follower was told that it has diverged.
    pub(crate) marks: Vec<StreamMark>,
    /// Whether another page follows.
    pub(crate) more: bool,
}

/// The follower that is being caught up.
pub(super) struct CatchUpTarget<'a> {
    pub(super) follower: &'a ServerName,
    pub(super) view: &'a View,
    /// Where the follower's copies begin, if it has chosen to follow from "now".
    pub(super) follows_from: Option<Position>,
    /// Whether the follower is sure to have nothing of a stream for which it gives no mark, and to
    /// get nothing of it in any other way.
    pub(super) lists_all_copies: bool,
}

/// How a follower's copy of one stream stands to the host's history.
#[derive(Clone, Copy)]
enum CopyState {
    /// The follower has nothing of the stream.
    Absent,
    /// The follower has committed nothing of the stream, and may have runs that it will commit.
    Empty,
    /// The copy is part of the host's history, and ends here.
    EndsAt(Place),
    Diverged,
}

/// A page of marks that has been checked against the host's history.
struct CheckedPage {
    /// The copies that the follower has. Any other stream in the page's range is absent there.
    copies: BTreeMap<StreamName, CopyState>,
    /// The last name in the page's range. It is `None` for the last page, which covers all the
    /// rest.
    through: Option<StreamName>,
}

/// The progress of one connection's catch-up.
#[derive(Default)]
pub(super) struct CatchUp {
    /// The number of the next page to take.
    next_page: u64,
    /// Whether that page has been asked for.
    has_asked: bool,
    /// The page whose streams are being listed. The next is asked for only when this is done.
    page: Option<CheckedPage>,
    /// Every stream through this name has been looked at.
    listed: Option<StreamName>,
    /// The streams that are being deleted once more, each with its place before that.
    awaited: Vec<(StreamRef, Place)>,
    /// Whether every stream has been looked at.
    has_listed_all: bool,
}

impl CatchUp {
    /// Asks the follower for its next page of marks, if that is needed and has not been done.
    pub(super) fn ask(&mut self, out: &mut Effects, connection: ConnectionId) {
        if self.page.is_none() && !self.has_asked && !self.has_listed_all {
            self.has_asked = true;
            out.send(connection, ImmediateFrame::AskMarks { page: self.next_page });
        }
    }

    /// Takes a page of marks, or ignores it if it is not the one asked for. Returns the frames that
    /// tell the follower which of its copies have diverged, and which no longer have.
    pub(super) fn take_page(
        &mut self,
        store: &Store,
        env: &Env,
        view: &View,
        page: MarksPage,
    ) -> Result<Vec<ImmediateFrame>, PeerError> {
        let MarksPage { number, marks, more } = page;
        if number != self.next_page || !self.has_asked {
            return Ok(Vec::new());
        }
        let names = self.listed.iter().chain(marks.iter().map(|copy| &copy.stream));
        ensure(
            names.is_sorted_by(|a, b| a < b) && !(more && marks.is_empty()),
            "marks are out of order",
        )?;
        let through = marks.last().filter(|_| more).map(|copy| copy.stream.clone());
        let mut copies = BTreeMap::new();
        let mut frames = Vec::new();
        // A copy that is no longer followed is checked too, since a relay passes it on.
        let is_granted = |copy: &StreamMark| Pattern::any_matches(&view.read, &copy.stream);
        for copy in marks.into_iter().filter(is_granted) {
            let StreamMark { stream: name, mark, has_diverged: had_diverged } = copy;
            // A mark in history that is gone from here cannot be checked. The copy then goes on
            // after a gap, unless it was found to have diverged earlier.
            let is_ours =
                store.passes_through(&name.at(env.name()), &mark)?.unwrap_or(!had_diverged);
            if !is_ours {
                frames.push(ImmediateFrame::Diverged(name.clone()));
            } else if had_diverged {
                frames.push(ImmediateFrame::Agreed(name.clone()));
            }
            let copy = match mark.place {
                Place { index: 0, .. } => CopyState::Empty,
                place if is_ours => CopyState::EndsAt(place),
                _ => CopyState::Diverged,
            };
            copies.insert(name, copy);
        }
        self.next_page += 1;
        self.has_asked = false;
        self.page = Some(CheckedPage { copies, through });
        Ok(frames)
    }

    /// Adds the next few streams that the follower is behind on to `rotation`. Returns true once
    /// every stream has been looked at, which ends the catch-up.
    pub(super) fn list_streams(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        target: &CatchUpTarget<'_>,
        rotation: &mut Rotation,
    ) -> Result<bool> {
        while let Some((stream, place)) = self.awaited.last() {
            if tables.stream_state(stream)?.mark.place == *place && !tables.is_broken(stream)? {
                return Ok(false);
            }
            self.awaited.pop();
        }
        if self.has_listed_all {
            return Ok(true);
        }
        let Some(page) = self.page.as_ref().filter(|_| rotation.has_room()) else {
            return Ok(false);
        };
        let mut rows = tables.streams_of(env.name(), self.listed.as_ref(), STREAMS_PER_TURN)?;
        rows.retain(|row| page.through.as_ref().is_none_or(|through| row.stream.name <= *through));
        let ends_page = rows.len() < STREAMS_PER_TURN;
        self.listed = if ends_page {
            page.through.clone()
        } else {
            rows.last().map(|row| row.stream.name.clone())
        };
        for row in rows.into_iter().filter(|row| target.view.has(&row.stream.name)) {
            let stream = row.stream;
            let copy = page.copies.get(&stream.name).copied().unwrap_or(CopyState::Absent);
            let copy_end = match copy {
                CopyState::Absent | CopyState::Empty => Place::default(),
                CopyState::EndsAt(place) => place,
                CopyState::Diverged => continue,
            };
            mend_if_agreed(tables, env, out, &stream, target.follower)?;
            let head = row.state.mark.place;
            if row.state.life.is_none() && copy_end < head {
                let has_copy = !matches!(copy, CopyState::Absent);
                if has_copy && tables.lacks_its_delete(&stream, &row.state)? {
                    out.defer(DeferredTask::RepeatDelete(stream.clone()));
                    self.awaited.push((stream, head));
                    continue;
                }
                if !has_copy && target.lists_all_copies {
                    continue;
                }
            }
            // A new copy that follows from "now" starts at the stream's last run before then.
            if let (CopyState::Absent | CopyState::Empty, Some(from)) = (copy, target.follows_from)
                && let Some(position) =
                    tables.last_run_through(&stream, tables.missing(&stream)?.floor(), from)?
            {
                rotation.join(stream.name, position);
            } else if copy_end < head {
                rotation.add_runs_after(tables, env, stream.name, copy_end)?;
            }
        }
        if !ends_page {
            out.work_again();
            return Ok(false);
        }
        self.has_listed_all = page.through.is_none();
        self.page = None;
        out.work_again_if(!self.awaited.is_empty());
        Ok(self.has_listed_all && self.awaited.is_empty())
    }
}

/// Lets a stream go on that was broken by a fork with `follower`, whose copy now agrees again.
fn mend_if_agreed(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    stream: &StreamRef,
    follower: &ServerName,
) -> Result<()> {
    let awaits_follower = broken(tables, stream)?
        .is_some_and(|broken| broken.until == BrokenUntil::Agrees(follower.clone()));
    if awaits_follower && !tables.is_forgetting(stream)? {
        keep_own_branch(tables, env, out, stream)?;
    }
    Ok(())
}
