//! Finding what a follower lacks when it has no usable cursor: stream by stream, from pages of its marks.

use std::collections::BTreeMap;

use tidepost_queues::{HostTables, Result, Store, Until};
use tidepost_wire::{Mark, Place, Position, ServerName, StreamName};

use super::rotation::Rotation;
use super::view::View;
use crate::server::core::base::{ConnectionId, Effects, Env, ImmediateFrame, PeerError, ensure};
use crate::server::core::history::{broken, stand_by_own_branch};

/// Streams that are looked at in one step.
const STREAMS: usize = 256;

/// One page of a follower's marks, as it came off the wire.
pub(crate) struct MarksPage {
    pub(crate) number: u64,
    pub(crate) marks: Vec<(StreamName, Mark, bool)>,
    pub(crate) more: bool,
}

/// The follower's marks for the names after those of the last page.
struct Page {
    /// `None` for a stream whose copy is not part of our history, and which gets nothing.
    places: BTreeMap<StreamName, Option<Place>>,
    /// The last name that the page speaks for. The last page speaks for all the rest.
    through: Option<StreamName>,
}

#[derive(Default)]
pub(crate) struct CatchUp {
    pages: u64,
    page: Option<Page>,
    asked: bool,
    /// Every stream through this name has been looked at.
    listed: Option<StreamName>,
}

impl CatchUp {
    pub(super) fn ask(&mut self, out: &mut Effects, connection: ConnectionId) {
        if self.page.is_none() && !self.asked {
            self.asked = true;
            out.send(connection, ImmediateFrame::AskMarks { page: self.pages });
        }
    }

    /// Takes a page of marks, and gives the frames that tell of streams whose marks have left our history or come back to it.
    pub(super) fn marks(
        &mut self,
        store: &Store,
        env: &Env,
        view: &View,
        MarksPage { number: page, marks, more }: MarksPage,
    ) -> Result<Vec<ImmediateFrame>, PeerError> {
        if page != self.pages || !self.asked {
            return Ok(Vec::new());
        }
        let names = self.listed.iter().chain(marks.iter().map(|(name, ..)| name));
        ensure(names.is_sorted_by(|a, b| a < b) && !(more && marks.is_empty()), "marks are out of order")?;
        let through = marks.last().filter(|_| more).map(|(name, ..)| name.clone());
        let (mut places, mut verdicts) = (BTreeMap::new(), Vec::new());
        for (name, mark, had_diverged) in marks.into_iter().filter(|(name, ..)| view.has(name)) {
            // A mark in what is gone from here cannot be checked. Unless it is in doubt, the copy goes on after a gap.
            let is_ours = store.passes_through(&name.at(env.name()), &mark)?.unwrap_or(!had_diverged);
            if !is_ours {
                verdicts.push(ImmediateFrame::Diverged(name.clone()));
            } else if had_diverged {
                verdicts.push(ImmediateFrame::Agreed(name.clone()));
            }
            places.extend((mark.place.index > 0).then(|| (name, is_ours.then_some(mark.place))));
        }
        (self.pages, self.asked, self.page) = (page + 1, false, Some(Page { places, through }));
        Ok(verdicts)
    }

    /// Adds the next few streams to `rotation`, and tells whether they were the last. `from` is where the follower's
    /// copies begin, if it follows from now.
    pub(super) fn list(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        (follower, view, from): (&ServerName, &View, Option<Position>),
        rotation: &mut Rotation,
    ) -> Result<bool> {
        let Some(page) = self.page.as_ref().filter(|_| rotation.has_room()) else {
            return Ok(false);
        };
        let mut rows = tables.streams_of(env.name(), self.listed.as_ref(), STREAMS)?;
        rows.retain(|row| page.through.as_ref().is_none_or(|through| row.stream.name <= *through));
        let ends_page = rows.len() < STREAMS;
        self.listed = if ends_page { page.through.clone() } else { rows.last().map(|row| row.stream.name.clone()) };
        for row in rows.into_iter().filter(|row| view.has(&row.stream.name)) {
            let (marked, stream) = (page.places.get(&row.stream.name).copied(), row.stream);
            let Some(place) = marked.unwrap_or(Some(Place::default())) else { continue };
            if broken(tables, &stream)?.is_some_and(|broken| broken.until == Until::Agrees(follower.clone()))
                && !tables.is_forgetting(&stream)?
            {
                stand_by_own_branch(tables, env, out, &stream)?;
            }
            let from = from.filter(|_| marked.is_none());
            let last_before = from.map(|from| tables.last_run_through(&stream, tables.missing(&stream)?.floor(), from));
            match last_before.transpose()?.flatten() {
                Some(position) => rotation.join(stream.name, position),
                None if place < row.state.mark.place => rotation.add_runs_after(tables, env, stream.name, place)?,
                None => {}
            }
        }
        out.work_again_if(!ends_page);
        Ok(self.page.take_if(|_| ends_page).is_some_and(|page| page.through.is_none()))
    }
}
