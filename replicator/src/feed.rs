//! The committed records of all streams, in the order in which they committed here. A late arrival
//! comes later in that order, so a reader that keeps its cursor misses none.

use std::fmt;
use std::str::FromStr;

use tidepost_queues::{Result, Rows, StoredRun};
use tidepost_wire::{ContentType, Incarnation, Position, RecordsError, StreamRef};

use crate::{Enough, StoredDelta, reading};

/// Entries of the commit index that one page looks at. So a page may be empty and not the last.
const ENTRIES: u64 = 8192;

/// A place in one server's feed. The default is its start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FeedCursor {
    position: Position,
    /// The version through which the run at `position` has been read, or `None` if all of it has.
    version: Option<u64>,
    /// Stands for the commit index through `position`.
    digest: u64,
}

/// Text that no feed gave out.
#[derive(Debug, Clone, thiserror::Error)]
#[error("that is no cursor of a feed; give one that an earlier page ended with, or none to start from the beginning")]
pub struct BadCursor;

impl fmt::Display for FeedCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.digest, self.position.0)?;
        self.version.map_or(Ok(()), |version| write!(f, "-{version}"))
    }
}

impl FromStr for FeedCursor {
    type Err = BadCursor;

    fn from_str(text: &str) -> Result<Self, BadCursor> {
        let (digest, position, version) = match text.trim().split('-').collect::<Vec<_>>()[..] {
            [digest, position] => (digest, position, None),
            [digest, position, version] if position != "0" => (digest, position, Some(version)),
            _ => return Err(BadCursor),
        };
        let parse = || {
            let (position, version) = (Position(position.parse()?), version.map(str::parse).transpose()?);
            Ok(Self { position, version, digest: u64::from_str_radix(digest, 16)? })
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
    deltas: Vec<StoredDelta>,
    after: u64,
    through: u64,
    start: FeedCursor,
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

    /// The place just after the record of this version.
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

fn cursor_at(rows: &Rows, position: Position) -> Result<FeedCursor> {
    let digest = if position.0 == 0 { [0; 32] } else { *rows.digest_at(position)?.as_bytes() };
    Ok(FeedCursor { position, version: None, digest: u64::from_be_bytes(std::array::from_fn(|n| digest[n])) })
}

/// The next records of the streams that are `wanted`, up to `end`, which is on disk. It gives `None` if
/// `after` is not of this history. If damage lies beyond the first run, the next page names it.
pub(crate) fn read(
    rows: &Rows,
    (after, end): (FeedCursor, Position),
    wanted: &dyn Fn(&StreamRef) -> bool,
    mut left: Enough,
) -> Result<Option<FeedPage>> {
    if after.position > end || cursor_at(rows, after.position)?.digest != after.digest {
        return Ok(None);
    }
    let (first, mut runs) = (after.position.0 + u64::from(after.version.is_none()), Vec::<FeedRun>::new());
    let mut reached = (after.position, after.version);
    for position in (first..=end.0.min(first + ENTRIES)).map(Position) {
        if left.records == 0 || left.bytes == 0 {
            break;
        }
        let from = after.version.filter(|_| position == after.position).unwrap_or(0);
        let stored = rows.history_if_kept(position)?.map(|entry| entry.run).filter(|run| wanted(&run.stream));
        let run = match stored.as_ref().map_or(Ok(None), |stored| run_of(rows, stored, position, from, left.records)) {
            Err(_) if !runs.is_empty() => break,
            run => run?,
        };
        reached = (position, None);
        if let Some((run, stored)) = run.zip(stored) {
            left.records -= run.through - run.after;
            left.bytes = left.bytes.saturating_sub(stored.payload.length() as usize);
            reached.1 = Some(run.through).filter(|through| *through < stored.after.place.version);
            runs.push(run);
        }
    }
    let cursor = FeedCursor { version: reached.1, ..cursor_at(rows, reached.0)? };
    Ok(Some(FeedPage { runs, cursor, is_up_to_date: reached == (end, None) }))
}

/// Up to `most` records of a run after version `from`, unless there are none or their stream has been deleted since.
fn run_of(rows: &Rows, stored: &StoredRun, position: Position, from: u64, most: u64) -> Result<Option<FeedRun>> {
    let state = rows.stream_state(&stored.stream)?;
    let Some(life) = state.life.filter(|_| state.mark.place.since == stored.after.place.since) else {
        return Ok(None);
    };
    let mut deltas = reading::deltas_of(rows, stored, true)?;
    let Some(after) =
        deltas.first().map(|first| from.max(first.version - 1)).filter(|after| *after < stored.after.place.version)
    else {
        return Ok(None);
    };
    let (through, start) = (stored.after.place.version.min(after.saturating_add(most)), cursor_at(rows, position)?);
    deltas.retain(|delta| delta.last_version() > after && delta.version <= through);
    Ok(Some(FeedRun {
        stream: stored.stream.clone(),
        content_type: life.content_type,
        incarnation: life.incarnation,
        deltas,
        after,
        through,
        start,
    }))
}
