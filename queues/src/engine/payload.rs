//! Bulk bytes. They are written once, into a row if they are few and a segment if they are many,
//! and every read of them is checked.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::ServerName;

use super::commit::Append;
use super::rows::{Rows, decode_row};
use super::store::Store;
use crate::base::disk::{Disk, SegmentId};
use crate::base::error::{Result, StoreError};
use crate::base::table::{Key, Table};

/// Less than this stays in rows, which saves the sync of a segment.
const ROW_BYTES: usize = 64 * 1024;
/// A segment takes no more once it is this long.
const SEGMENT_BYTES: u64 = 10_000_000;

/// Payloads that end together share segments, so that whole files can be removed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// An inbound FIFO, and after it the history.
    History,
    Archive,
    /// The sent log for this host.
    Sent(ServerName),
    DeadLetters,
    Relay,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Container {
    Row(Row),
    Segment(SegmentId),
}

/// One rising number keys all payload rows, so that fjall seldom has to rewrite them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Row {
    number: u64,
    is_sent: bool,
}

/// Where some bytes are, and their checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub(crate) container: Container,
    pub(crate) start: u64,
    length: u32,
    #[serde(with = "postcard::fixint::le")]
    crc: u32,
}

impl Extent {
    fn new(container: Container, start: u64, bytes: &[u8]) -> Self {
        Self { container, start, length: bytes.len() as u32, crc: crc32fast::hash(bytes) }
    }

    pub fn length(&self) -> u64 {
        self.length.into()
    }

    pub(crate) fn in_segment(&self) -> Option<(SegmentId, Range<u64>)> {
        let Container::Segment(segment) = self.container else { return None };
        Some((segment, self.start..self.start + self.length()))
    }

    /// The extent of `range` within this one, whose bytes are `whole`.
    pub fn part(&self, whole: &[u8], range: Range<usize>) -> Self {
        Self::new(self.container, self.start + range.start as u64, &whole[range])
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.container {
            Container::Row(Row { number, .. }) => write!(f, "payload row {number}"),
            Container::Segment(segment) => write!(f, "segments/{segment} at byte {}", self.start),
        }
    }
}

/// One segment file.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(crate) length: u64,
    /// The bytes that have not been released.
    pub(crate) used: u64,
    /// Those that a compaction would leave out. It is `None` for a queue's, which empties by itself.
    pub(crate) freed: Option<u64>,
}

/// How many parts of a row are still in use, if that is more than one.
fn shares_key(row: Row) -> Key<u64> {
    Key::new(Table::RowShares).number(row.number)
}

pub(crate) fn segment_key(segment: SegmentId) -> Key<Segment> {
    Key::new(Table::Segments).number(segment.0)
}

fn row_key(Row { number, is_sent }: Row) -> Key<Bytes> {
    Key::new(if is_sent { Table::SentPayloads } else { Table::Payloads }).number(number)
}

fn within(bytes: &Bytes, start: u64, length: usize) -> Option<Bytes> {
    let start = usize::try_from(start).ok()?;
    let range = start..start.checked_add(length)?;
    (range.end <= bytes.len()).then(|| bytes.slice(range))
}

impl Rows {
    pub fn payload(&self, extent: &Extent) -> Result<Bytes> {
        let (length, damaged) = (extent.length as usize, || StoreError::damaged(extent));
        match extent.container {
            Container::Row(row) => {
                let bytes = self.get_bytes(&row_key(row).into_bytes())?;
                let bytes = bytes.and_then(|bytes| within(&bytes, extent.start, length));
                bytes.filter(|bytes| crc32fast::hash(bytes) == extent.crc).ok_or_else(damaged)
            }
            Container::Segment(segment) => {
                let (file, start) = self.place_in_file(segment, extent.start)?.ok_or_else(damaged)?;
                let bytes =
                    Some(self.read_file(file, start, length)?).filter(|bytes| crc32fast::hash(bytes) == extent.crc);
                bytes.ok_or_else(|| {
                    StoreError::damaged(Extent { container: Container::Segment(file), start, ..*extent })
                })
            }
        }
    }

    /// The bytes may still be on their way to the disk.
    pub(crate) fn read_file(&self, file: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        let appends = self.pending().flat_map(|commit| &commit.appends);
        let mut appends = appends.filter(|append| append.segment == file);
        let unwritten = appends.find_map(|append| within(&append.bytes, start.checked_sub(append.at)?, length));
        unwritten.map_or_else(|| self.disk.read(file, start, length), Ok)
    }

    /// Reads a payload and decodes it.
    pub(crate) fn decoded<T, E>(&self, extent: &Extent, decode: impl FnOnce(Bytes) -> Result<T, E>) -> Result<T> {
        decode(self.payload(extent)?).map_err(|_| StoreError::damaged(extent))
    }
}

/// Gives the bytes that it cut from each.
pub(crate) fn cut_unused_segments(disk: &dyn Disk) -> Result<Vec<(SegmentId, u64)>> {
    let mut cut = Vec::new();
    for (segment, length) in disk.segments()? {
        let key = segment_key(segment).into_bytes();
        let used = disk.get(&key)?.map(|row| decode_row::<Segment>(&key, &row)).transpose()?.map(|row| row.length);
        if used.is_none_or(|used| used < length) {
            disk.cut(segment, used.unwrap_or(0))?;
            cut.push((segment, length - used.unwrap_or(0)));
        }
    }
    Ok(cut)
}

impl Store {
    pub(crate) fn put_payload(&mut self, owner: Owner, bytes: &Bytes) -> Result<Extent> {
        self.put_payload_among(owner, bytes, bytes.len())
    }

    /// Stores one of several payloads that arrived together and take `total` bytes in all.
    pub fn put_payload_among(&mut self, owner: Owner, bytes: &Bytes, total: usize) -> Result<Extent> {
        if total < ROW_BYTES && owner != Owner::Archive {
            self.meta.last_payload += 1;
            let row = Row { number: self.meta.last_payload, is_sent: owner != Owner::History };
            // Copied, or the row would keep alive the whole buffer that the bytes arrived in.
            self.put_bytes(row_key(row).into_bytes(), Bytes::copy_from_slice(bytes));
            return Ok(Extent::new(Container::Row(row), 0, bytes));
        }
        let (segment, Segment { length: at, used, freed }) = self.segment_with_room(owner)?;
        let added = bytes.len() as u64;
        self.put(segment_key(segment), &Segment { length: at + added, used: used + added, freed });
        self.rows.open.bytes += added;
        self.rows.open.appends.push(Append { segment, at, bytes: bytes.clone() });
        Ok(Extent::new(Container::Segment(segment), at, bytes))
    }

    fn segment_with_room(&mut self, owner: Owner) -> Result<(SegmentId, Segment)> {
        if let Some(&segment) = self.filling.get(&owner)
            && let Some(row) = self.get(segment_key(segment))?
            && row.length < SEGMENT_BYTES
        {
            return Ok((segment, row));
        }
        self.meta.last_segment += 1;
        let segment = SegmentId(self.meta.last_segment);
        let freed = matches!(owner, Owner::History | Owner::Archive | Owner::Relay).then_some(0);
        self.filling.insert(owner, segment);
        Ok((segment, Segment { freed, ..Segment::default() }))
    }

    /// Gives up a payload, or a part that [`Store::divide_payload`] kept. A segment goes with its last one.
    pub fn release_payload(&mut self, extent: &Extent) -> Result<()> {
        match extent.container {
            Container::Row(row) => {
                match if row.is_sent { None } else { self.get(shares_key(row))? } {
                    None => self.delete(row_key(row)),
                    Some(..=2) => self.delete(shares_key(row)),
                    Some(shares) => self.put(shares_key(row), &(shares - 1)),
                }
                Ok(())
            }
            Container::Segment(segment) => self.release_range(segment, extent.start..extent.start + extent.length()),
        }
    }

    /// The bytes of a payload that is in a row, which is then released. A damaged one stays, and its readers are told.
    pub(crate) fn take_from_row(&mut self, extent: &Extent) -> Result<Option<Bytes>> {
        match matches!(extent.container, Container::Row(_)).then(|| self.payload(extent)) {
            None | Some(Err(StoreError::Damaged(_))) => Ok(None),
            Some(bytes) => bytes.and_then(|bytes| self.release_payload(extent).map(|()| Some(bytes))),
        }
    }

    /// Keeps these parts of a payload, which are in order, each to be released by itself. The rest is given up.
    pub fn divide_payload(&mut self, whole: &Extent, parts: &[Extent]) -> Result<()> {
        match whole.container {
            _ if parts.is_empty() => self.release_payload(whole)?,
            Container::Row(row) if parts.len() > 1 => self.put(shares_key(row), &(parts.len() as u64)),
            Container::Row(_) => {}
            Container::Segment(segment) => {
                let starts = parts.iter().map(|part| part.start).chain([whole.start + whole.length()]);
                let ends = [whole.start].into_iter().chain(parts.iter().map(|part| part.start + part.length()));
                for (end, start) in ends.zip(starts).filter(|(end, start)| end < start) {
                    self.release_range(segment, end..start)?;
                }
            }
        }
        Ok(())
    }
}
