//! The parts of a stream's history that are not here: its trimmed or deleted start, and its gaps.
//!
//! One transaction takes them out of sight, exact to the record. Whole runs of the start are erased afterwards.
//! A stream's newest run always stays, since it is what brings a follower to the stream's end.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tidepost_wire::{Incarnation, Life, Place, Position, RangeSet, Start, StreamRef, StreamState};

use super::commit_index::StoredRun;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The runs that end after `from` and at or before `to` are missing, and so are the versions between the two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Hole {
    from: Place,
    to: Place,
    /// Whether nobody here chose to go without it.
    is_gap: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    /// Rising, and all within the present incarnation or before it.
    holes: Vec<Hole>,
    /// The number of its row among the trims.
    trim: Option<u64>,
}

/// The last time that records of a stream were taken away. A feed that had not passed them cannot go on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Trim {
    pub number: u64,
    pub stream: StreamRef,
    /// The last of them.
    pub position: Position,
    pub version: u64,
}

/// The floor that a stream had before a repair cut it, until the peer's history has come that far.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct KeptFloor {
    /// The peer's stream may be another of that name, and nothing of that one was trimmed.
    incarnation: Incarnation,
    since: u64,
    version: u64,
    is_gap: bool,
}

impl Missing {
    /// The runs that end at or before this are gone for good.
    pub fn floor(&self) -> Place {
        self.start().map(|hole| hole.to).unwrap_or_default()
    }

    fn start(&self) -> Option<Hole> {
        self.holes.first().filter(|hole| hole.from == Place::default()).copied()
    }

    /// The first place at or after this one from which a run may follow.
    pub fn skip(&self, place: Place) -> Place {
        self.holes.iter().fold(place, |place, hole| if hole.from <= place { place.max(hole.to) } else { place })
    }

    /// The parts of a history that ends at `head` from which a copy elsewhere can be served. What a delete has
    /// buried counts as there, since the run after it does for all of that.
    pub fn kept(&self, head: Place) -> RangeSet {
        let mut kept = RangeSet::from(vec![(Place::default(), head)]);
        let is_buried = |hole: &Hole| hole.from == Place::default() && hole.to.version == 0;
        self.holes.iter().filter(|hole| !is_buried(hole)).for_each(|hole| kept.remove(hole.from, hole.to));
        kept
    }

    pub fn hides(&self, run: &StoredRun) -> bool {
        self.holes.iter().any(|hole| hole.from < run.after.place && run.after.place <= hole.to)
    }

    pub(crate) fn touches(&self, place: Place) -> bool {
        self.holes.iter().any(|hole| (hole.from..=hole.to).contains(&place))
    }

    /// If what came before the run is missing, the version through which it is.
    pub fn before(&self, run: &StoredRun) -> Option<u64> {
        let (before, after) = (run.placement.before.place, run.after.place);
        self.holes.iter().rfind(|hole| before <= hole.to && hole.to < after).map(|hole| hole.to.version)
    }

    /// Each stretch of missing versions: after which, through which, and whether it is a gap.
    pub fn versions(&self) -> impl Iterator<Item = (u64, u64, bool)> {
        self.holes
            .iter()
            .map(|hole| (hole.from.version, hole.to.version, hole.is_gap))
            .filter(|(after, through, _)| after < through)
    }

    /// The versions that never came or were lost, and that no trim here has passed.
    pub fn gaps(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        self.versions().filter(|(.., is_gap)| *is_gap).map(|(after, through, _)| after + 1..=through)
    }

    fn has_gap(&self) -> bool {
        self.gaps().next().is_some()
    }

    /// The version through which records can be read after `after`, or why none can.
    pub fn readable_through(&self, stream: &StreamRef, after: u64) -> Result<u64> {
        match self.versions().find(|(_, through, _)| after < *through) {
            Some((from, through, is_gap)) if from <= after => {
                Err(StoreError::Gone { stream: stream.clone(), after: from, through, is_gap })
            }
            next => Ok(next.map_or(u64::MAX, |(from, ..)| from)),
        }
    }

    fn add(&mut self, mut new: Hole) {
        for old in self.holes.extract_if(.., |old| old.from <= new.to && new.from <= old.to).collect::<Vec<_>>() {
            let is_covered = (old.to.since, old.to.version) <= (new.to.since, new.to.version) && !new.is_gap;
            new = Hole {
                from: old.from.min(new.from),
                to: old.to.max(new.to),
                is_gap: new.is_gap || (old.is_gap && !is_covered),
            };
        }
        self.holes.push(new);
        self.holes.sort_by_key(|hole| hole.from);
    }
}

impl StoredRun {
    /// What its stream was before it, as far as that matters, given what the stream is now. It must not be of an
    /// earlier incarnation.
    pub fn life_before(&self, now: &StreamState) -> Option<Life> {
        let goes_on = self.placement.before.place.since == self.after.place.since;
        now.life.clone().filter(|_| goes_on).map(|life| Life { closed: false, ..life })
    }
}

fn missing_key(stream: &StreamRef) -> Key<Missing> {
    Key::new(Table::Missing).stream(stream)
}

fn kept_floor_key(stream: &StreamRef) -> Key<KeptFloor> {
    Key::new(Table::KeptFloors).stream(stream)
}

fn streams_with_gaps() -> Key<StreamRef> {
    Key::new(Table::Gaps)
}

fn trims() -> Key<Trim> {
    Key::new(Table::Trims)
}

impl Rows {
    pub fn missing(&self, stream: &StreamRef) -> Result<Missing> {
        Ok(self.get(missing_key(stream))?.unwrap_or_default())
    }

    /// The first `limit` streams that have a gap.
    pub fn streams_with_gaps(&self, limit: usize) -> Result<Vec<StreamRef>> {
        self.scan(streams_with_gaps().all(), limit)
    }

    /// The first `limit` trims with a higher number that are still the last of their streams.
    pub fn trims_after(&self, number: u64, limit: usize) -> Result<Vec<Trim>> {
        let _steady = self.steady();
        self.scan(trims().number(number).successor()..trims().end(), limit)
    }

    /// Whether the run at `position`, which cannot be read, is missing anyway.
    pub fn is_given_up(&self, stream: &StreamRef, position: Position) -> Result<bool> {
        let missing = self.missing(stream)?;
        Ok(match self.history_if_kept(position) {
            Ok(entry) => entry.is_none_or(|entry| missing.hides(&entry.run)),
            Err(StoreError::Damaged(_)) => {
                let _steady = self.steady();
                self.section_at(position)?.is_none_or(|section| missing.skip(section.before) >= section.after.place)
            }
            Err(error) => return Err(error),
        })
    }

    /// What a follower must be told with a run, if what came before it is missing.
    pub fn start_of(&self, missing: &Missing, run: &StoredRun) -> Result<Option<Start>> {
        let Some(floor) = missing.before(run) else { return Ok(None) };
        Ok(Some(Start { life: run.life_before(&self.stream_state(&run.stream)?), floor, is_chosen: false }))
    }
}

impl Store {
    /// The number of the last trim.
    pub fn trims(&self) -> u64 {
        self.meta.trims
    }

    /// The position of the first run that ends at or after `place`, or a later one.
    pub fn position_through(&self, stream: &StreamRef, place: Place) -> Result<Position> {
        let just_before = Place { index: place.index.saturating_sub(1), ..place };
        let section = self.sections_after(stream, just_before, 1)?.pop();
        if let Some(section) = section.filter(|section| self.read_section(section).is_err()) {
            return Ok(section.last);
        }
        Ok(self.history_after(stream, just_before, 1)?.pop().unwrap_or(self.position()))
    }
}

impl HistoryTables<'_> {
    fn add_hole(&mut self, stream: &StreamRef, hole: Hole) -> Result<()> {
        let mut missing = self.missing(stream)?;
        let had_gap = missing.has_gap();
        missing.add(hole);
        self.put(missing_key(stream), &missing);
        self.index_gap(stream, had_gap, &missing);
        if hole.from <= missing.floor() {
            self.begin_erasing(stream)?;
        }
        Ok(())
    }

    /// Keeps the list of streams with a gap in step with a change to one stream's holes.
    fn index_gap(&mut self, stream: &StreamRef, had_gap: bool, now: &Missing) {
        if now.has_gap() {
            self.put(streams_with_gaps().stream(stream), stream);
        } else if had_gap {
            self.delete(streams_with_gaps().stream(stream));
        }
    }

    /// Takes away all that came before the create or the delete with the index `since`.
    pub(crate) fn bury(&mut self, stream: &StreamRef, since: u64) -> Result<()> {
        self.add_hole(stream, Hole { from: Place::default(), to: Place { since, version: 0, index: 0 }, is_gap: false })
    }

    /// Takes away the records through `version`, which the stream has reached, and the last of which is at `position`.
    pub fn trim(&mut self, stream: &StreamRef, version: u64, position: Position) -> Result<()> {
        self.raise_floor(stream, version, position, false)
    }

    fn raise_floor(&mut self, stream: &StreamRef, version: u64, position: Position, is_gap: bool) -> Result<()> {
        let head = self.stream_state(stream)?.mark.place;
        let to = Place { version, index: head.index - 1, ..head };
        self.add_hole(stream, Hole { from: Place::default(), to, is_gap })?;
        self.note_trim(stream, position, version)
    }

    /// To be called before a cut, which may take the floor away. The history that comes instead ends at `end`, and what
    /// is appended beyond that was never trimmed.
    pub fn keep_floor(&mut self, stream: &StreamRef, end: Place) -> Result<()> {
        let (life, start) = (self.stream_state(stream)?.life, self.missing(stream)?.start());
        let present = life.zip(start).map(|(Life { incarnation, .. }, Hole { to, is_gap, .. })| KeptFloor {
            incarnation,
            since: to.since,
            version: to.version,
            is_gap,
        });
        let floors = self.get(kept_floor_key(stream))?.into_iter().chain(present);
        match floors.filter(|floor| floor.since == end.since).max_by_key(|floor| floor.version) {
            Some(floor) if floor.version.min(end.version) > 0 => {
                self.put(kept_floor_key(stream), &KeptFloor { version: floor.version.min(end.version), ..floor })
            }
            _ => self.drop_kept_floor(stream),
        }
        Ok(())
    }

    /// No more of that history will come.
    pub fn drop_kept_floor(&mut self, stream: &StreamRef) {
        self.delete(kept_floor_key(stream));
    }

    /// To be called in each transaction that adds a peer's runs, so that no reader sees what was trimmed.
    pub fn trim_to_kept_floor(&mut self, stream: &StreamRef) -> Result<()> {
        let kept = if self.store.meta.forks > 0 { self.get(kept_floor_key(stream))? } else { None };
        let Some(floor) = kept else { return Ok(()) };
        let (state, present) = (self.stream_state(stream)?, self.missing(stream)?.floor());
        let head = state.mark.place;
        let through = Place { version: floor.version.min(head.version), index: 0, ..head };
        let is_the_same =
            head.since == floor.since && state.life.is_some_and(|life| life.incarnation == floor.incarnation);
        if is_the_same && through.version > 0 && present < through {
            self.raise_floor(stream, through.version, self.position_through(stream, through)?, floor.is_gap)?;
        }
        if (head.since, head.version) >= (floor.since, floor.version) {
            self.drop_kept_floor(stream);
        }
        Ok(())
    }

    fn note_trim(&mut self, stream: &StreamRef, position: Position, version: u64) -> Result<()> {
        let mut missing = self.missing(stream)?;
        self.store.meta.trims += 1;
        let mut trim = Trim { number: self.store.meta.trims, stream: stream.clone(), position, version };
        if let Some(old) = missing.trim.replace(trim.number) {
            if let Some(old) = self.get(trims().number(old))? {
                (trim.position, trim.version) = (position, version).max((old.position, old.version));
            }
            self.delete(trims().number(old));
        }
        self.put(trims().number(trim.number), &trim);
        self.put(missing_key(stream), &missing);
        self.store.rows.open.rearranges = true;
        Ok(())
    }

    /// Puts on record what a copy that stood at `head` goes without when it takes `run`.
    pub fn skip_to(&mut self, head: Place, run: &StoredRun, start: &Start) -> Result<()> {
        let (before, after) = (run.placement.before.place, run.after.place);
        let from = if head.since == after.since { head } else { Place::default() };
        let skipped = if before.since == after.since { before.version } else { 0 };
        let to =
            Place { since: after.since, version: start.floor.min(after.version).max(skipped), index: before.index };
        // Even a chosen start leaves a gap in a copy that has records from before it.
        let is_gap = !start.is_chosen || from.version > self.missing(&run.stream)?.floor().version;
        if from < to && (from.version < to.version || before != head) {
            self.add_hole(&run.stream, Hole { from, to, is_gap })?;
        }
        Ok(())
    }

    /// Gives up the runs between two places, which cannot be read. Their bytes stay until they are trimmed.
    pub fn accept_loss(&mut self, stream: &StreamRef, from: Place, to: Place) -> Result<()> {
        let head = self.stream_state(stream)?.mark.place;
        let (from, last) =
            (if from.since == head.since { from } else { Place::default() }, self.position_through(stream, to)?);
        if to.since == head.since && from < to {
            self.add_hole(stream, Hole { from, to, is_gap: true })?;
            self.note_trim(stream, last, u64::MAX)?;
        }
        Ok(())
    }

    /// The stream's history now ends at `end`. With the start of all history, nothing of it is missing any more.
    pub(crate) fn cut_missing(&mut self, stream: &StreamRef, end: Place, voids_feeds: bool) -> Result<()> {
        let mut missing = self.missing(stream)?;
        let had_gap = missing.has_gap();
        missing.holes.retain(|hole| hole.from < end);
        missing.holes.iter_mut().for_each(|hole| hole.to = hole.to.min(end));
        self.index_gap(stream, had_gap, &missing);
        match missing == Missing::default() {
            true => self.delete(missing_key(stream)),
            false => self.put(missing_key(stream), &missing),
        }
        if voids_feeds { self.note_trim(stream, Position(self.position().0 + 1), u64::MAX) } else { Ok(()) }
    }
}
