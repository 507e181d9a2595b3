//! The committed records of all streams, in the order in which they committed here. A late arrival
//! comes later in that order, so a reader that keeps its cursor misses none.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use tidepost_queues::{Missing, Result, Rows, StoreError, StoredRun};
use tidepost_wire::{ContentType, Incarnation, Position, RecordsError, StreamRef};

use crate::{Enough, StoredDelta, api::reading};

/// Entries of the commit index that one page looks at. So a page may be empty and not the last.
const ENTRIES: u64 = 8192;
/// Trims that are read at a time.
const TRIMS: usize = 1024;

/// A place in one server's feed. The default is its start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FeedCursor {
    position: Position,
    /// The version through which the run at `position` has been read, or `None` if all of it has.
    version: Option<u64>,
    /// Stands for the commit index through `position`.
    branch: u64,
    /// The last trim that is known to have taken nothing that lies ahead.
    trim: u64,
}

/// Text that no feed gave out.
#[derive(Debug, Clone, thiserror::Error)]
#[error("that is no cursor of a feed; give one that an earlier page ended with, or none to start from the beginning")]
pub struct BadCursor;

impl fmt::Display for FeedCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.branch, self.position.0)?;
        self.version.map_or(Ok(()), |version| write!(f, "-{version}"))?;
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
        let parse = || {
            let (position, version) = (Position(position.parse()?), version.map(str::parse).transpose()?);
            Ok(Self { position, version, branch: u64::from_str_radix(branch, 16)?, trim: trim.parse()? })
        };
        parse().map_err(|_: std::num::ParseIntError| BadCursor)
    }
}

/// Consecutive records of one stream. A page may start or end within a delta, so take them from [`FeedRun::records`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FeedRun {
    pub stream: StreamRef,
    pub content_type: ContentType,
    pub incarnation: Incarnation,
    /// The versions just before its first record, if this server never got them or has lost them. In a [`FeedPage`] a
    /// gap is also told as soon as it opens, in a run with no records, if none has followed it yet.
    pub gap: Option<RangeInclusive<u64>>,
    pub(super) deltas: Vec<StoredDelta>,
    pub(super) after: u64,
    pub(super) through: u64,
    pub(super) start: FeedCursor,
}

#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct FeedRecord<'a> {
    pub delta: &'a StoredDelta,
    pub version: u64,
    pub data: &'a [u8],
}

impl FeedRun {
    /// The deltas that its records are in. The first and the last may hold others too.
    pub fn deltas(&self) -> &[StoredDelta] {
        &self.deltas
    }

    /// It fails only if the host committed records that are not what it says.
    pub fn records(&self) -> Result<Vec<FeedRecord<'_>>, RecordsError> {
        let mut records = Vec::new();
        for delta in &self.deltas {
            let all = (delta.version..).zip(delta.records.split()?).map(|(version, data)| FeedRecord {
                delta,
                version,
                data,
            });
            records.extend(all.filter(|record| (self.after + 1..=self.through).contains(&record.version)));
        }
        Ok(records)
    }

    /// The place just after the record of this version. Only a run of a [`FeedPage`] has one.
    pub fn cursor_after(&self, version: u64) -> FeedCursor {
        FeedCursor { version: Some(version), ..self.start }
    }
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FeedPage {
    pub runs: Vec<FeedRun>,
    pub cursor: FeedCursor,
    /// Whether it reaches all that had committed.
    pub is_up_to_date: bool,
}

/// Moves `cursor` past the trims so far, and tells whether it can go on. One at the start always can.
fn pass_trims(rows: &Rows, cursor: &mut FeedCursor, wanted: &dyn Fn(&StreamRef) -> bool) -> Result<bool> {
    let reached = (cursor.position, cursor.version.unwrap_or(u64::MAX));
    while let trims @ [.., last] = &rows.trims_after(cursor.trim, TRIMS)?[..] {
        if cursor.position.0 > 0
            && trims.iter().any(|trim| (trim.position, trim.version) > reached && wanted(&trim.stream))
        {
            return Ok(false);
        }
        cursor.trim = last.number;
    }
    Ok(true)
}

/// The next records of the streams that are `wanted`, up to `end`, which is on disk. It gives `None` if
/// `after` is not of this history, or a trim has overtaken it. If damage lies beyond the first run, the next page names it.
pub(crate) fn read(
    rows: &Rows,
    (mut after, end): (FeedCursor, Position),
    wanted: &dyn Fn(&StreamRef) -> bool,
    mut left: Enough,
) -> Result<Option<FeedPage>> {
    if after.position > end
        || rows.reach_at(after.position)?.branch != after.branch
        || !pass_trims(rows, &mut after, wanted)?
    {
        return Ok(None);
    }
    let (first, mut runs) = (after.position.0 + u64::from(after.version.is_none()), Vec::<FeedRun>::new());
    let (mut reached, mut batches) = ((after.position, after.version), Vec::new());
    for position in (first..=end.0.min(first + ENTRIES)).map(Position) {
        if left.records == 0 || left.bytes == 0 {
            break;
        }
        let from = after.version.filter(|_| position == after.position).unwrap_or(0);
        let summary = rows.summary_at(position)?.filter(|run| wanted(&run.stream));
        batches.extend(summary.as_ref().and_then(|run| run.batch).filter(|batch| batches.last() != Some(batch)));
        if batches.len() as u64 > reading::ARCHIVE_BATCHES {
            break;
        }
        let at = FeedCursor { position, version: Some(from), ..after };
        let run = match summary.map_or(Ok(None), |run| run_at(rows, &run.stream, at, left.records)) {
            Err(_) if !runs.is_empty() => break,
            run => run?,
        };
        reached = (position, None);
        if let Some((run, stored)) = run {
            left.records -= run.through - run.after;
            left.bytes = left.bytes.saturating_sub(stored.payload.length() as usize);
            reached.1 = Some(run.through).filter(|through| *through < stored.after.place.version);
            runs.push(run);
        }
    }
    let cursor =
        FeedCursor { position: reached.0, version: reached.1, branch: rows.reach_at(reached.0)?.branch, ..after };
    // A trim that came meanwhile may have taken what this page passed over.
    if !pass_trims(rows, &mut after, wanted)? {
        return Ok(None);
    }
    Ok(Some(FeedPage { runs, cursor, is_up_to_date: reached == (end, None) }))
}

/// The gap that ends with `version`.
pub(super) fn gap_before(missing: &Missing, version: u64) -> Option<RangeInclusive<u64>> {
    missing.gaps().find(|gap| *gap.end() == version)
}

/// Up to `most` records of the run at a cursor, unless there are none or they have been trimmed or deleted since.
fn run_at(rows: &Rows, stream: &StreamRef, at: FeedCursor, most: u64) -> Result<Option<(FeedRun, StoredRun)>> {
    let (state, missing) = (rows.stream_state(stream)?, rows.missing(stream)?);
    let is_there = |run: &StoredRun| {
        state.mark.place.since == run.after.place.since && run.after.place <= state.mark.place && !missing.hides(run)
    };
    let entry = match rows.load_history(at.position) {
        Err(StoreError::Damaged(_)) if rows.is_given_up(stream, at.position)? => None,
        entry => entry?,
    };
    let (Some(stored), Some(life)) = (entry.map(|entry| entry.run).filter(is_there), state.life.clone()) else {
        return Ok(None);
    };
    let (mut deltas, from) =
        (reading::deltas_of(rows, &stored, true)?, at.version.max(missing.before(&stored)).unwrap_or(0));
    let after = deltas.first().map_or(stored.after.place.version, |first| from.max(first.version - 1));
    let gap = gap_before(&missing, after);
    let opens_gap = gap.is_some() && after == stored.after.place.version && missing.before(&stored).is_some();
    if after >= stored.after.place.version && !opens_gap {
        return Ok(None);
    }
    let through = stored.after.place.version.min(after.saturating_add(most));
    let start = FeedCursor { branch: rows.reach_at(at.position)?.branch, ..at };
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
