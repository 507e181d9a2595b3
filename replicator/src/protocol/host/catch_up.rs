//! Finding what a follower lacks when it has no usable cursor: stream by stream, from pages of its marks.

use std::collections::BTreeMap;

use tidepost_queues::Result;
use tidepost_wire::{Frame, Mark, Place, StreamName};

use super::rotation::Rotation;
use super::view::View;
use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Trouble, ensure};

/// Streams that are looked at in one step.
const STREAMS: usize = 256;

/// The follower's marks for the names after those of the last page.
struct Page {
    /// `None` for a stream whose copy is not part of our history, and which gets nothing.
    places: BTreeMap<StreamName, Option<Place>>,
    /// The last name that the page speaks for. The last page speaks for all the rest.
    through: Option<StreamName>,
}

#[derive(Default)]
pub(super) struct CatchUp {
    pages: u64,
    page: Option<Page>,
    asked: bool,
    /// Every stream through this name has been looked at.
    listed: Option<StreamName>,
}

impl CatchUp {
    pub(super) fn ask(&mut self, cx: &mut Context, connection: ConnectionId) {
        if self.page.is_none() && !self.asked {
            self.asked = true;
            cx.send(connection, Frame::AskMarks { page: self.pages });
        }
    }

    /// Takes a page of marks, and gives the streams whose marks are not in our history.
    pub(super) fn marks(
        &mut self,
        cx: &Context,
        view: &View,
        (page, more): (u64, bool),
        marks: Vec<(StreamName, Mark)>,
    ) -> Result<Vec<StreamName>, Trouble> {
        if page != self.pages || !self.asked {
            return Ok(Vec::new());
        }
        let names = self.listed.iter().chain(marks.iter().map(|(name, _)| name));
        ensure(names.is_sorted_by(|a, b| a < b) && !(more && marks.is_empty()), "marks are out of order")?;
        let through = marks.last().filter(|_| more).map(|(name, _)| name.clone());
        let (mut places, mut diverged) = (BTreeMap::new(), Vec::new());
        for (name, mark) in marks.into_iter().filter(|(name, mark)| view.has(name) && mark.place.index > 0) {
            let entry = cx.store.history_ending_at(&name.at(cx.name()), mark.place)?;
            let is_ours = entry.is_some_and(|entry| entry.run.after == mark);
            if !is_ours {
                diverged.push(name.clone());
            }
            places.insert(name, is_ours.then_some(mark.place));
        }
        (self.pages, self.asked, self.page) = (page + 1, false, Some(Page { places, through }));
        Ok(diverged)
    }

    /// Adds the next few streams to `rotation`, and tells whether they were the last.
    pub(super) fn list(&mut self, cx: &mut Context, view: &View, rotation: &mut Rotation) -> Result<bool> {
        let Some(page) = self.page.as_ref().filter(|_| rotation.has_room()) else {
            return Ok(false);
        };
        let mut rows = cx.store.streams_of(cx.name(), self.listed.as_ref(), STREAMS)?;
        rows.retain(|row| page.through.as_ref().is_none_or(|through| row.stream.name <= *through));
        let ends_page = rows.len() < STREAMS;
        self.listed = if ends_page { page.through.clone() } else { rows.last().map(|row| row.stream.name.clone()) };
        for row in rows.into_iter().filter(|row| view.has(&row.stream.name)) {
            let place = page.places.get(&row.stream.name).copied().unwrap_or(Some(Place::default()));
            if let Some(place) = place.filter(|place| *place < row.state.mark.place) {
                rotation.add_runs_after(cx, row.stream.name, place)?;
            }
        }
        cx.busy |= !ends_page;
        Ok(self.page.take_if(|_| ends_page).is_some_and(|page| page.through.is_none()))
    }
}
