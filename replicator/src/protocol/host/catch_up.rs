//! Filling a follower that has no usable cursor, stream by stream, from pages of its marks.

use std::collections::{BTreeMap, VecDeque};

use tidepost_queues::{HistoryEntry, Result};
use tidepost_wire::{Frame, Mark, Place, Position, StreamName};

use super::view::View;
use crate::protocol::ConnectionId;
use crate::protocol::context::{Context, Trouble, ensure};

/// Streams or runs that are looked up at a time.
const LOOKAHEAD: usize = 256;

/// The follower's marks for the names after those of the last page.
struct Page {
    /// `None` for a stream whose copy is not part of our history, and which gets nothing.
    places: BTreeMap<StreamName, Option<Place>>,
    /// The last name that the page speaks for. The last page speaks for all the rest.
    through: Option<StreamName>,
}

pub(super) enum Next {
    Run(Box<HistoryEntry>),
    /// A step was taken that found no run.
    Again,
    WaitingForMarks,
    Done,
}

pub(super) struct CatchUp {
    /// It sends what the commit index held through here.
    pub(super) end: Position,
    pages: u64,
    page: Option<Page>,
    asked: bool,
    /// Every stream through this name has been put in `streams`.
    listed: Option<StreamName>,
    /// The streams being sent, each with the place that has been reached.
    streams: VecDeque<(StreamName, Place)>,
    /// The next runs of the first of them.
    runs: VecDeque<Position>,
    finished: bool,
}

impl CatchUp {
    pub(super) fn new(end: Position) -> Self {
        let (streams, runs) = (VecDeque::new(), VecDeque::new());
        Self { end, pages: 0, page: None, asked: false, listed: None, streams, runs, finished: false }
    }

    pub(super) fn ask(&mut self, cx: &mut Context, connection: ConnectionId) {
        if self.page.is_none() && !self.asked && !self.finished {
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

    /// Takes one bounded step.
    pub(super) fn next(&mut self, cx: &Context, view: &View) -> Result<Next> {
        if let Some((name, place)) = self.streams.front_mut() {
            if self.runs.is_empty() {
                self.runs = cx.store.history_after(&name.at(cx.name()), *place, LOOKAHEAD)?.into();
            }
            if let Some(position) = self.runs.pop_front().filter(|position| *position <= self.end) {
                let entry = cx.store.history_at(position)?;
                *place = entry.run.after.place;
                return Ok(Next::Run(Box::new(entry)));
            }
            self.runs.clear();
            self.streams.pop_front();
            return Ok(Next::Again);
        }
        let Some(page) = &self.page else {
            return Ok(if self.finished { Next::Done } else { Next::WaitingForMarks });
        };
        let mut rows = cx.store.streams_of(cx.name(), self.listed.as_ref(), LOOKAHEAD)?;
        rows.retain(|row| page.through.as_ref().is_none_or(|through| row.stream.name <= *through));
        let Some(last) = rows.last() else {
            (self.finished, self.listed) = (page.through.is_none(), page.through.clone());
            self.page = None;
            return Ok(Next::Again);
        };
        self.listed = Some(last.stream.name.clone());
        for row in rows.into_iter().filter(|row| view.has(&row.stream.name)) {
            let place = page.places.get(&row.stream.name).copied().unwrap_or(Some(Place::default()));
            self.streams
                .extend(place.filter(|place| *place < row.state.mark.place).map(|place| (row.stream.name, place)));
        }
        Ok(Next::Again)
    }
}
