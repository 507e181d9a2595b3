//! The feed: the committed records of all streams, in the order in which they committed on this
//! server.
//!
//! The feed walks the *commit index*. Unlike Raft's, that is a table: it gives each committed *run*
//! the next position on this server. A run is consecutive deltas (atomic writes) of one stream. A
//! late arrival gets a later position, so a reader that keeps its cursor misses nothing. If a
//! restore, a repair or a trim (the removal of a stream's oldest records) has removed records ahead
//! of a cursor, that cursor is refused. This file only reads the store, on a thread of the caller's
//! choosing.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use tidepost_queues::{Missing, Result, Rows, StoreError, StoredRun};
use tidepost_wire::{ContentType, Incarnation, Position, RecordsError, StreamRef};

use super::reading::{self, Enough, StoredDelta};

/// About how many positions of the commit index one page looks at. So a page may be empty and yet
/// not be the last.
const ENTRIES: u64 = 8192;
/// How many records of trims are read at a time.
const TRIMS: usize = 1024;

/// A point in one server's feed, to read on from. The default is the start. It can be stored as
/// text, with `to_string` and `parse`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FeedCursor {
    /// The last position of the commit index that has been read, wholly or in part.
    position: Position,
    /// The version through which the run at `position` has been read, or `None` if all of it has.
    version: Option<u64>,
    /// A fingerprint of the commit index through `position`. It tells another server's feed, or a
    /// restored one, from this.
    branch: u64,
    /// The number of the last trim that is known to have removed nothing ahead of the cursor.
    trim: u64,
}

/// The error for text that is not a [`FeedCursor`].
#[derive(Debug, Clone, thiserror::Error)]
#[error(
    "that is no cursor of a feed; give one that an earlier page ended with, or none to start from the beginning"
)]
pub struct BadCursor;

impl fmt::Display for FeedCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.branch, self.position.0)?;
        if let Some(version) = self.version {
            write!(f, "-{version}")?;
        }
        if self.trim > 0 { write!(f, ".{}", self.trim) } else { Ok(()) }
    }
}

impl FromStr for FeedCursor {
    type Err = BadCursor;

    fn from_str(text: &str) -> Result<Self, BadCursor> {
        let (text, trim) = text.trim().split_once('.').unwrap_or((text.trim(), "0"));
        let (branch, position, version) = match text.split('-').collect::<Vec<_>>()[..] {
            [branch, position] => (branch, position, None),
            [branch, position, version] if position != "0" => (branch, position, Some(version)),
            _ => return Err(BadCursor),
        };
        let number = |text: &str| text.parse::<u64>().map_err(|_| BadCursor);
        Ok(Self {
            position: Position(number(position)?),
            version: version.map(number).transpose()?,
            branch: u64::from_str_radix(branch, 16).map_err(|_| BadCursor)?,
            trim: number(trim)?,
        })
    }
}

/// Consecutive records of one stream. A page may start or end within a delta, so take them from
/// [`FeedRun::records`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FeedRun {
    /// The stream that the records are in.
    pub stream: StreamRef,
    /// The stream's content type.
    pub content_type: ContentType,
    /// The stream's incarnation. A stream that is deleted and created again has a new one.
    pub incarnation: Incarnation,
    /// The versions just before the first record, if this server never got them or has lost them. A
    /// [`FeedPage`] also reports a gap as soon as it opens, in a run with no records, if none has
    /// followed it yet.
    pub gap: Option<RangeInclusive<u64>>,
    /// The deltas that hold the records.
    pub(crate) deltas: Vec<StoredDelta>,
    /// The version before the first record.
    pub(crate) after: u64,
    /// The version of the last record.
    pub(crate) through: u64,
    /// The cursor of this run's position in the commit index.
    pub(crate) start: FeedCursor,
}

/// One record of a [`FeedRun`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct FeedRecord<'a> {
    /// The delta that the record is in.
    pub delta: &'a StoredDelta,
    /// The record's sequence number in its stream.
    pub version: u64,
    /// The record's bytes.
    pub data: &'a [u8],
}

impl FeedRun {
    /// The deltas that hold this run's records. The first and the last may hold other records too.
    pub fn deltas(&self) -> &[StoredDelta] {
        &self.deltas
    }

    /// The versions of this run's records.
    pub fn versions(&self) -> RangeInclusive<u64> {
        self.after + 1..=self.through
    }

    /// This run's records, in order. It fails only if the host committed a delta whose records are
    /// malformed.
    pub fn records(&self) -> Result<Vec<FeedRecord<'_>>, RecordsError> {
        let mut records = Vec::new();
        for delta in &self.deltas {
            let all = (delta.version..)
                .zip(delta.records.split()?)
                .map(|(version, data)| FeedRecord { delta, version, data });
            records.extend(all.filter(|record| self.versions().contains(&record.version)));
        }
        Ok(records)
    }

    /// The cursor just after the record of this version. It is valid only for a run of a
    /// [`FeedPage`].
    pub fn cursor_after(&self, version: u64) -> FeedCursor {
        FeedCursor { version: Some(version), ..self.start }
    }
}

/// One page of a server's feed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FeedPage {
    /// The records, in the order in which they committed. A page may have none and not be the last.
    pub runs: Vec<FeedRun>,
    /// The cursor with which to ask for the next page.
    pub cursor: FeedCursor,
    /// Whether the page reaches all that had committed when it was asked for.
    pub is_up_to_date: bool,
}

/// One page of the order by Lamport stamp, a logical timestamp on which all servers agree. A record
/// that arrives late may sort anywhere in that order, so the page has no cursor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LamportPage {
    /// The records, in order.
    pub runs: Vec<FeedRun>,
    /// Whether the page reaches the end of the order. It is false if more records follow.
    pub is_whole: bool,
}

/// Moves `cursor` past the trims so far. Returns false if one of them has removed wanted records
/// ahead of it. A cursor at the start of the feed is never overtaken.
fn pass_trims(
    rows: &Rows,
    cursor: &mut FeedCursor,
    wanted: &dyn Fn(&StreamRef) -> bool,
) -> Result<bool> {
    let reached = (cursor.position, cursor.version.unwrap_or(u64::MAX));
    while let trims @ [.., last] = &rows.trims_after(cursor.trim, TRIMS)?[..] {
        if cursor.position.0 > 0
            && trims
                .iter()
                .any(|trim| (trim.position, trim.version) > reached && wanted(&trim.stream))
        {
            return Ok(false);
        }
        cursor.trim = last.number;
    }
    Ok(true)
}

/// Reads the next records of the streams that are `wanted`, up to the position `end`, which must be
/// on disk.
///
/// It returns `None` if `after` is not of this history, or a trim has overtaken it. Damage beyond
/// the first run ends the page early, and fails the next.
pub(crate) fn read(
    rows: &Rows,
    mut after: FeedCursor,
    end: Position,
    wanted: &dyn Fn(&StreamRef) -> bool,
    mut left: Enough,
) -> Result<Option<FeedPage>> {
    if after.position > end
        || rows.stored_branch_position(after.position)?.branch != after.branch
        || !pass_trims(rows, &mut after, wanted)?
    {
        return Ok(None);
    }
    let first = after.position.0 + u64::from(after.version.is_none());
    let mut runs = Vec::<FeedRun>::new();
    let mut cursor = after;
    // The batches of the archive that this page has had to read.
    let mut batches = Vec::new();
    for position in (first..=end.0.min(first + ENTRIES)).map(Position) {
        if left.records == 0 || left.bytes == 0 {
            break;
        }
        let from = after.version.filter(|_| position == after.position).unwrap_or(0);
        let summary = rows.summary_at(position)?.filter(|run| wanted(&run.stream));
        if let Some(batch) = summary.as_ref().and_then(|run| run.batch)
            && batches.last() != Some(&batch)
        {
            batches.push(batch);
        }
        if batches.len() as u64 > reading::ARCHIVE_BATCHES {
            break;
        }
        let at = FeedCursor { position, version: Some(from), ..after };
        let run = match summary.map_or(Ok(None), |run| run_at(rows, &run.stream, at, left.records))
        {
            // The runs before the error are returned, and the next page reports it.
            Err(_) if !runs.is_empty() => break,
            run => run?,
        };
        cursor.position = position;
        cursor.version = None;
        if let Some((run, stored)) = run {
            left.records -= run.through - run.after;
            left.bytes = left.bytes.saturating_sub(stored.payload.length() as usize);
            cursor.version =
                Some(run.through).filter(|through| *through < stored.after.place.version);
            runs.push(run);
        }
    }
    cursor.branch = rows.stored_branch_position(cursor.position)?.branch;
    // A trim that came meanwhile may have taken what this page passed over.
    if !pass_trims(rows, &mut after, wanted)? {
        return Ok(None);
    }
    let is_up_to_date = cursor.position == end && cursor.version.is_none();
    Ok(Some(FeedPage { runs, cursor, is_up_to_date }))
}

/// The gap (a range of versions that this server will never have) that ends with `version`, if
/// there is one.
pub(crate) fn gap_before(missing: &Missing, version: u64) -> Option<RangeInclusive<u64>> {
    missing.gaps().find(|gap| *gap.end() == version)
}

/// Up to `most` records of the run at a cursor. It returns `None` if there are none, or they have
/// been trimmed or deleted since.
fn run_at(
    rows: &Rows,
    stream: &StreamRef,
    at: FeedCursor,
    most: u64,
) -> Result<Option<(FeedRun, StoredRun)>> {
    let state = rows.stream_state(stream)?;
    let missing = rows.missing(stream)?;
    let is_there = |run: &StoredRun| {
        state.mark.place.since == run.after.place.since
            && run.after.place <= state.mark.place
            && !missing.hides(run)
    };
    let entry = match rows.load_history(at.position) {
        // An operator has accepted the loss of this run, so the feed passes over it.
        Err(StoreError::Damaged(_)) if rows.is_given_up(stream, at.position)? => None,
        entry => entry?,
    };
    let (Some(stored), Some(life)) =
        (entry.map(|entry| entry.run).filter(is_there), state.life.clone())
    else {
        return Ok(None);
    };
    let mut deltas = reading::deltas_of(rows, &stored, true)?;
    let from = at.version.max(missing.missing_before(&stored)).unwrap_or(0);
    let after =
        deltas.first().map_or(stored.after.place.version, |first| from.max(first.version - 1));
    let gap = gap_before(&missing, after);
    // A run with no record to show is still returned if it opens a gap, to report that gap.
    let opens_gap = gap.is_some()
        && after == stored.after.place.version
        && missing.missing_before(&stored).is_some();
    if after >= stored.after.place.version && !opens_gap {
        return Ok(None);
    }
    let through = stored.after.place.version.min(after.saturating_add(most));
    let start = FeedCursor { branch: rows.stored_branch_position(at.position)?.branch, ..at };
    deltas.retain(|delta| delta.last_version() > after && delta.version <= through);
    let run = FeedRun {
        stream: stored.stream.clone(),
        content_type: life.content_type,
        incarnation: life.incarnation,
        gap,
        deltas,
        after,
        through,
        start,
    };
    Ok(Some((run, stored)))
}
