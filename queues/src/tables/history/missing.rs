//! The parts of each stream's history that this server does not have: a start that was *trimmed*
//! (its oldest records were removed) or deleted, and gaps.
//!
//! Each part is a hole between two places (points in the stream's history). A gap is a hole that
//! nobody chose: its records never came or were lost. One transaction hides a hole's records from
//! readers, exact to the record, and `erasing` later deletes the whole *runs* (consecutive writes,
//! stored together) below the *floor*, which is the end of the hole at the start. A trim never
//! hides a stream's newest run as a whole, since a server that copies the stream needs that run to
//! reach the stream's end. The run then stays without its records.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Incarnation, Life, Place, Position, RangeSet, ResumePoint, StreamRef, StreamState,
};

use super::commit_index::StoredRun;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};
use crate::engine::handle::HistoryTables;
use crate::engine::rows::Rows;
use crate::engine::store::Store;

/// The version of a [`Trim`] for records that were lost or cut, which no feed can have passed.
const ALL_VERSIONS: u64 = u64::MAX;

/// One missing part. The runs that end after `from` and at or before `to` are missing, and so are
/// the versions between the two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Hole {
    from: Place,
    to: Place,
    /// Whether the records never came or were lost, rather than being trimmed or declined here.
    is_gap: bool,
}

/// One range of versions whose records are missing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MissingVersions {
    /// The version just before the range.
    pub after: u64,
    /// The last version in the range.
    pub through: u64,
    /// Whether the records never came or were lost, rather than being trimmed or declined here.
    pub is_gap: bool,
}

/// All the missing parts of one stream's history. The default is none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    /// The holes in rising order, none touching another. All lie within the present incarnation or
    /// before it.
    holes: Vec<Hole>,
    /// The number of the stream's latest [`Trim`], if it has one.
    trim: Option<u64>,
}

/// The latest event that took records out of a stream. A feed, which is a client reading all
/// streams in commit order, cannot go on if it had not passed those records.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Trim {
    /// The trim's number, counted over all streams.
    pub number: u64,
    pub stream: StreamRef,
    /// The position in the commit index of the last run that lost records.
    pub position: Position,
    /// The last version that was taken away, or `u64::MAX` if records were lost or cut rather than
    /// trimmed.
    pub version: u64,
}

/// The floor that a stream had before a repair cut its history. It is applied again to the history
/// that comes from the peer, so that trimmed records do not reappear.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct KeptFloor {
    /// The incarnation that was trimmed. The peer's stream may be another of the same name, to
    /// which the floor does not apply.
    incarnation: Incarnation,
    /// The index of the delta that created that incarnation.
    since: u64,
    /// The last version that was missing.
    version: u64,
    is_gap: bool,
}

impl Missing {
    /// The end of the missing start, or the zero place if there is none. The runs that end at or
    /// before it are gone for good.
    pub fn floor(&self) -> Place {
        self.start().map(|hole| hole.to).unwrap_or_default()
    }

    /// The hole at the very start of the history, if there is one.
    fn start(&self) -> Option<Hole> {
        self.holes.first().filter(|hole| hole.from == Place::default()).copied()
    }

    /// The end of the hole that holds `place`, or `place` itself if no hole does.
    pub fn skip(&self, place: Place) -> Place {
        self.holes
            .iter()
            .fold(place, |place, hole| if hole.from <= place { place.max(hole.to) } else { place })
    }

    /// The ranges of a history ending at `head` that this server can send to another. What came
    /// before a delete or a create counts as present, since the run with that delta replaces all of
    /// it.
    pub fn servable(&self, head: Place) -> RangeSet {
        let mut kept = RangeSet::from(vec![(Place::default(), head)]);
        for hole in &self.holes {
            let is_earlier_incarnation = hole.from == Place::default() && hole.to.version == 0;
            if !is_earlier_incarnation {
                kept.remove(hole.from, hole.to);
            }
        }
        kept
    }

    /// Whether the whole of `run` is missing, even if its bytes are still stored.
    pub fn hides(&self, run: &StoredRun) -> bool {
        self.holes.iter().any(|hole| hole.from < run.after.place && run.after.place <= hole.to)
    }

    /// Whether `place` lies in a hole or at either end of one.
    pub(crate) fn touches(&self, place: Place) -> bool {
        self.holes.iter().any(|hole| (hole.from..=hole.to).contains(&place))
    }

    /// The version through which records are missing, if a hole ends just before `run` or inside
    /// it.
    pub fn missing_before(&self, run: &StoredRun) -> Option<u64> {
        let before = run.placement.before.place;
        let after = run.after.place;
        self.holes
            .iter()
            .rfind(|hole| before <= hole.to && hole.to < after)
            .map(|hole| hole.to.version)
    }

    /// Like [`Self::missing_before`], but also if only runs with no records left lie between the
    /// hole and `run`. A sender may pass over those.
    pub fn floor_before(&self, run: &StoredRun) -> Option<u64> {
        let before = run.placement.before.place;
        let is_same_incarnation = before.since == run.after.place.since;
        self.missing_before(run).or_else(|| {
            self.hole_ending_at_version(before)
                .filter(|_| is_same_incarnation)
                .map(|_| before.version)
        })
    }

    /// The hole whose last missing record is the one just before `place`, if there is one.
    fn hole_ending_at_version(&self, place: Place) -> Option<&Hole> {
        let ends_there =
            |hole: &&Hole| (hole.to.since, hole.to.version) == (place.since, place.version);
        self.holes.iter().rfind(ends_there).filter(|_| place.version > 0)
    }

    /// Each range of missing versions, in rising order. None is empty.
    pub fn versions(&self) -> impl Iterator<Item = MissingVersions> {
        self.holes
            .iter()
            .map(|hole| MissingVersions {
                after: hole.from.version,
                through: hole.to.version,
                is_gap: hole.is_gap,
            })
            .filter(|range| range.after < range.through)
    }

    /// The versions that never came or were lost, and that no trim here has passed.
    pub fn gaps(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        self.versions().filter(|range| range.is_gap).map(|range| range.after + 1..=range.through)
    }

    /// The number of separate parts that are missing.
    pub fn hole_count(&self) -> usize {
        self.holes.len()
    }

    fn has_gap(&self) -> bool {
        self.gaps().next().is_some()
    }

    /// The last version that can be read on from `after` before the next hole, or `u64::MAX` if
    /// there is none. Fails if the very next record is missing.
    pub fn readable_through(&self, stream: &StreamRef, after: u64) -> Result<u64> {
        match self.versions().find(|range| after < range.through) {
            Some(MissingVersions { after: from, through, is_gap }) if from <= after => {
                Err(StoreError::Gone { stream: stream.clone(), after: from, through, is_gap })
            }
            next => Ok(next.map_or(u64::MAX, |range| range.after)),
        }
    }

    /// Drops the holes, or their parts, that lie beyond `end`.
    fn cut(&mut self, end: Place) {
        self.holes.retain(|hole| hole.from < end);
        for hole in &mut self.holes {
            hole.to = hole.to.min(end);
        }
    }

    /// Adds a hole, and merges it with those that it overlaps or touches. The result is a gap if
    /// any part is, except that a trim which covers all of a gap's versions ends that gap.
    fn add(&mut self, mut new: Hole) {
        let touched: Vec<_> =
            self.holes.extract_if(.., |old| old.from <= new.to && new.from <= old.to).collect();
        for old in touched {
            let is_covered =
                (old.to.since, old.to.version) <= (new.to.since, new.to.version) && !new.is_gap;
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
    /// What the stream was before this run, as far as replaying the run needs it, derived from the
    /// stream's state `now`. The run must not belong to an earlier incarnation.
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
    /// The missing parts of a stream's history.
    pub fn missing(&self, stream: &StreamRef) -> Result<Missing> {
        if let Some(missing) = self.get(missing_key(stream))? {
            return Ok(missing);
        }
        let holes = self.tombstone(stream)?.map(|tombstone| Hole {
            from: Place::default(),
            to: tombstone.state().mark.place,
            is_gap: false,
        });
        Ok(Missing { holes: holes.into_iter().collect(), trim: None })
    }

    /// Whether a repeat of an earlier write may bring records that this server has erased or never
    /// had, so that its bytes must be wiped.
    pub fn may_lack_records(&self, stream: &StreamRef) -> Result<bool> {
        Ok(self.stream_state(stream)?.life.is_none() || self.missing(stream)?.floor().version > 0)
    }

    /// The first `limit` streams that have a gap.
    pub fn streams_with_gaps(&self, limit: usize) -> Result<Vec<StreamRef>> {
        self.scan(streams_with_gaps().all(), limit)
    }

    /// The first `limit` trims numbered above `number`. Only the latest trim of each stream is
    /// stored.
    pub fn trims_after(&self, number: u64, limit: usize) -> Result<Vec<Trim>> {
        let _latch = self.read_latch();
        self.scan(trims().number(number).successor()..trims().end(), limit)
    }

    /// Whether the run at `position`, which cannot be read, lies in a hole, so that the damage does
    /// not matter.
    pub fn is_given_up(&self, stream: &StreamRef, position: Position) -> Result<bool> {
        let missing = self.missing(stream)?;
        Ok(match self.history_entry(position) {
            Ok(entry) => entry.is_none_or(|entry| missing.hides(&entry.run)),
            Err(StoreError::Damaged(_)) => {
                let _latch = self.read_latch();
                self.section_at(position)?
                    .is_none_or(|section| missing.skip(section.before) >= section.after.place)
            }
            Err(error) => return Err(error),
        })
    }

    /// What a follower needs in order to go on from `run`, if the history just before the run is
    /// missing.
    pub fn start_of(&self, missing: &Missing, run: &StoredRun) -> Result<Option<ResumePoint>> {
        let Some(floor) = missing.floor_before(run) else { return Ok(None) };
        Ok(Some(ResumePoint {
            life: run.life_before(&self.stream_state(&run.stream)?),
            floor,
            is_chosen: false,
        }))
    }
}

impl Store {
    /// The number of the latest trim of any stream.
    pub fn trims(&self) -> u64 {
        self.meta.trims
    }

    /// The position of the first run that ends at or after `place`. If that cannot be found
    /// exactly, a later position is returned.
    pub fn position_through(&self, stream: &StreamRef, place: Place) -> Result<Position> {
        let just_before = Place { index: place.index.saturating_sub(1), ..place };
        let section = self.sections_after(stream, just_before, 1)?.pop();
        if let Some(section) = section.filter(|section| self.read_section(section).is_err()) {
            return Ok(section.last);
        }
        match self.history_after(stream, just_before, 1)?.pop() {
            Some(position) => Ok(position),
            // A folded stream has no run left, and must not pass for one that was just written to.
            None if self.tombstone(stream)?.is_some() => self.folded_through(),
            None => Ok(self.position()),
        }
    }
}

impl HistoryTables<'_> {
    /// Hides part of a stream's history, and schedules erasing if that raises the floor.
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

    /// Hides all that came before the create or the delete with the index `since`.
    pub(crate) fn hide_earlier_incarnations(
        &mut self,
        stream: &StreamRef,
        since: u64,
    ) -> Result<()> {
        self.add_hole(
            stream,
            Hole {
                from: Place::default(),
                to: Place { since, version: 0, index: 0 },
                is_gap: false,
            },
        )
    }

    /// Hides the records through `version`, which the stream must have reached. `position` is that
    /// of the run with the last of them.
    pub fn trim(&mut self, stream: &StreamRef, version: u64, position: Position) -> Result<()> {
        self.raise_floor(stream, version, position, false)
    }

    /// Hides the records through `version`, as a gap if `is_gap` is set, and records a trim.
    fn raise_floor(
        &mut self,
        stream: &StreamRef,
        version: u64,
        position: Position,
        is_gap: bool,
    ) -> Result<()> {
        let head = self.stream_state(stream)?.mark.place;
        // An index counts the stream's writes. The hole stops one index short of the head, so the
        // newest run is never removed.
        let to = Place { version, index: head.index - 1, ..head };
        self.add_hole(stream, Hole { from: Place::default(), to, is_gap })?;
        self.note_trim(stream, position, version)
    }

    /// Remembers the stream's floor before a repair cuts its history, which may take the floor
    /// away. The peer's history ends at `end`, and records appended beyond that were never trimmed.
    pub fn keep_floor(&mut self, stream: &StreamRef, end: Place) -> Result<()> {
        let life = self.stream_state(stream)?.life;
        let start = self.missing(stream)?.start();
        let present = life.zip(start).map(|(Life { incarnation, .. }, Hole { to, is_gap, .. })| {
            KeptFloor { incarnation, since: to.since, version: to.version, is_gap }
        });
        let floors = self.get(kept_floor_key(stream))?.into_iter().chain(present);
        match floors.filter(|floor| floor.since == end.since).max_by_key(|floor| floor.version) {
            Some(floor) if floor.version.min(end.version) > 0 => self.put(
                kept_floor_key(stream),
                &KeptFloor { version: floor.version.min(end.version), ..floor },
            ),
            _ => self.drop_kept_floor(stream),
        }
        Ok(())
    }

    /// Forgets the floor that [`Self::keep_floor`] remembered, once no more of the peer's history
    /// will come.
    pub fn drop_kept_floor(&mut self, stream: &StreamRef) {
        self.delete(kept_floor_key(stream));
    }

    /// Applies a remembered floor to the history that has come so far. Call this in each
    /// transaction that adds a peer's runs, so that no reader sees records that had been trimmed.
    pub fn trim_to_kept_floor(&mut self, stream: &StreamRef) -> Result<()> {
        let kept = if self.store.meta.forks > 0 { self.get(kept_floor_key(stream))? } else { None };
        let Some(floor) = kept else { return Ok(()) };
        let state = self.stream_state(stream)?;
        let present = self.missing(stream)?.floor();
        let head = state.mark.place;
        let through = Place { version: floor.version.min(head.version), index: 0, ..head };
        let is_the_same = head.since == floor.since
            && state.life.is_some_and(|life| life.incarnation == floor.incarnation);
        if is_the_same && through.version > 0 && present < through {
            self.raise_floor(
                stream,
                through.version,
                self.position_through(stream, through)?,
                floor.is_gap,
            )?;
        }
        if (head.since, head.version) >= (floor.since, floor.version) {
            self.drop_kept_floor(stream);
        }
        Ok(())
    }

    /// Records a trim for feeds to find. It replaces the stream's earlier trim, and covers at least
    /// as much.
    fn note_trim(&mut self, stream: &StreamRef, position: Position, version: u64) -> Result<()> {
        let mut missing = self.missing(stream)?;
        self.store.meta.trims += 1;
        let mut trim =
            Trim { number: self.store.meta.trims, stream: stream.clone(), position, version };
        if let Some(old) = missing.trim.replace(trim.number) {
            if let Some(old) = self.get(trims().number(old))? {
                let is_further = (old.position, old.version) > (position, version);
                if is_further {
                    trim.position = old.position;
                    trim.version = old.version;
                }
            }
            self.delete(trims().number(old));
        }
        self.put(trims().number(trim.number), &trim);
        self.put(missing_key(stream), &missing);
        self.store.rows.open.rearranges = true;
        Ok(())
    }

    /// Records the history that a copy ending at `head` goes without when it jumps ahead to `run`.
    pub fn skip_to(&mut self, head: Place, run: &StoredRun, start: &ResumePoint) -> Result<()> {
        let before = run.placement.before.place;
        let after = run.after.place;
        let missing = self.missing(&run.stream)?;
        // If no record lies between, the new hole joins the start, and a chosen one also joins the
        // hole before it. That keeps a series of erased runs from making a hole each.
        let from = match missing.hole_ending_at_version(head).filter(|_| start.is_chosen) {
            _ if head.since != after.since => Place::default(),
            _ if head.version == 0 && start.floor > 0 => Place::default(),
            Some(hole) => hole.to.min(head),
            None => head,
        };
        let skipped = if before.since == after.since { before.version } else { 0 };
        let to = Place {
            since: after.since,
            version: start.floor.min(after.version).max(skipped),
            index: before.index,
        };
        // Even a chosen start leaves a gap in a copy that has records from before it.
        let is_gap = !start.is_chosen || from.version > missing.floor().version;
        if from < to && (from.version < to.version || before != head) {
            self.add_hole(&run.stream, Hole { from, to, is_gap })?;
        }
        Ok(())
    }

    /// Turns the unreadable runs between two places into a gap. Their bytes stay on disk until they
    /// are trimmed.
    pub fn accept_loss(&mut self, stream: &StreamRef, from: Place, to: Place) -> Result<()> {
        let head = self.stream_state(stream)?.mark.place;
        let from = if from.since == head.since { from } else { Place::default() };
        let last = self.position_through(stream, to)?;
        if to.since == head.since && from < to {
            self.add_hole(stream, Hole { from, to, is_gap: true })?;
            self.note_trim(stream, last, ALL_VERSIONS)?;
        }
        Ok(())
    }

    /// Drops the holes, or their parts, that lie beyond `end`, where the stream's history now ends.
    pub(crate) fn cut_missing(&mut self, stream: &StreamRef, end: Place) -> Result<()> {
        let mut missing = self.missing(stream)?;
        let had_gap = missing.has_gap();
        missing.cut(end);
        self.index_gap(stream, had_gap, &missing);
        if missing == Missing::default() {
            self.delete(missing_key(stream));
        } else {
            self.put(missing_key(stream), &missing);
        }
        Ok(())
    }

    /// Deletes the holes of a deleted stream and the record of its last trim, for a tombstone to
    /// take their place.
    pub(super) fn delete_missing(&mut self, stream: &StreamRef) -> Result<()> {
        let missing = self.missing(stream)?;
        if let Some(trim) = missing.trim {
            self.delete(trims().number(trim));
        }
        self.index_gap(stream, missing.has_gap(), &Missing::default());
        self.delete(missing_key(stream));
        Ok(())
    }

    /// Records a trim beyond the end of the commit index, so that every feed of the stream learns
    /// that history has been taken back.
    pub(crate) fn note_cut(&mut self, stream: &StreamRef) -> Result<()> {
        self.note_trim(stream, Position(self.position().0 + 1), ALL_VERSIONS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The place after `version` records, in a stream whose every delta has one record.
    fn at(version: u64) -> Place {
        Place { since: 1, version, index: version }
    }

    fn trim(through: u64) -> Hole {
        Hole { from: Place::default(), to: at(through), is_gap: false }
    }

    fn gap(after: u64, through: u64) -> Hole {
        Hole { from: at(after), to: at(through), is_gap: true }
    }

    fn missing(holes: &[Hole]) -> Missing {
        let mut missing = Missing::default();
        for hole in holes {
            missing.add(*hole);
        }
        missing
    }

    #[test]
    fn only_a_hole_at_the_start_is_a_floor() {
        assert_eq!(missing(&[gap(5, 8)]).floor(), Place::default());
        assert_eq!(missing(&[gap(5, 8), trim(3), trim(2)]).floor(), at(3));
    }

    #[test]
    fn holes_are_sorted_and_those_that_touch_merge() {
        let missing = missing(&[gap(20, 22), gap(5, 8), gap(10, 12), gap(8, 10)]);
        assert_eq!(missing.gaps().collect::<Vec<_>>(), [6..=12, 21..=22]);
    }

    #[test]
    fn a_gap_is_reported_until_a_trim_has_passed_all_of_it() {
        assert_eq!(
            missing(&[gap(5, 8), trim(6)]).versions().collect::<Vec<_>>(),
            [MissingVersions { after: 0, through: 8, is_gap: true }]
        );
        let passed = missing(&[gap(5, 8), trim(8)]);
        assert_eq!(
            passed.versions().collect::<Vec<_>>(),
            [MissingVersions { after: 0, through: 8, is_gap: false }]
        );
        assert!(!passed.has_gap());
    }

    #[test]
    fn skipping_moves_to_the_end_of_the_hole_that_holds_a_place() {
        let missing = missing(&[trim(3), gap(5, 8)]);
        assert_eq!(
            [0, 3, 4, 5, 7, 9].map(|version| missing.skip(at(version)).version),
            [3, 3, 4, 8, 8, 9]
        );
        assert_eq!(
            [3, 4, 5, 8, 9].map(|version| missing.touches(at(version))),
            [true, false, true, true, false]
        );
    }

    #[test]
    fn a_reader_stops_before_a_hole_and_fails_inside_one() {
        let stream = "notes@north".parse().unwrap();
        let missing = missing(&[trim(3), gap(5, 8)]);
        let read = |after| missing.readable_through(&stream, after);
        assert!(matches!(
            read(2),
            Err(StoreError::Gone { after: 0, through: 3, is_gap: false, .. })
        ));
        assert_eq!(read(3).unwrap(), 5);
        assert!(matches!(
            read(5),
            Err(StoreError::Gone { after: 5, through: 8, is_gap: true, .. })
        ));
        assert_eq!(read(8).unwrap(), u64::MAX);
    }

    #[test]
    fn a_trim_or_a_gap_cannot_be_served_but_an_earlier_incarnation_need_not_be() {
        let kept = missing(&[trim(3), gap(5, 8)]).servable(at(10));
        assert_eq!(kept.iter().collect::<Vec<_>>(), [(at(3), at(5)), (at(8), at(10))]);
        let recreated = Place { since: 7, version: 0, index: 0 };
        let head = Place { since: 7, version: 2, index: 9 };
        let missing = missing(&[Hole { from: Place::default(), to: recreated, is_gap: false }]);
        assert_eq!(missing.servable(head).iter().collect::<Vec<_>>(), [(Place::default(), head)]);
        assert_eq!(missing.versions().count(), 0);
    }

    #[test]
    fn a_cut_shortens_the_hole_that_it_falls_in_and_drops_later_ones() {
        let mut missing = missing(&[trim(3), gap(5, 8), gap(10, 12)]);
        missing.cut(at(7));
        assert_eq!(missing.holes, [trim(3), gap(5, 7)]);
        missing.cut(Place::default());
        assert_eq!(missing, Missing::default());
    }
}
