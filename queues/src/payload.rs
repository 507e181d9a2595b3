//! Bulk bytes. They are written once, into a row if they are few and a segment if they are many,
//! and every read of them is checked.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::ServerName;

use crate::commit::Append;
use crate::table::{Key, Table};
use crate::{Result, Rows, SegmentId, Store, StoreError};

/// Less than this stays in rows, which saves the sync of a segment.
const ROW_BYTES: usize = 64 * 1024;
/// A segment takes no more once it is this long.
const SEGMENT_BYTES: u64 = 10_000_000;

/// Payloads that end together share segments, so that whole files can be removed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// An inbound FIFO, and after it the history.
    History,
    /// The sent log for this host.
    Sent(ServerName),
    DeadLetters,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Container {
    Row(Row),
    Segment(SegmentId),
}

/// One rising number keys all payload rows, so that fjall seldom has to rewrite them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Row {
    number: u64,
    is_sent: bool,
}

/// Where some bytes are, and their checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    container: Container,
    start: u64,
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

#[derive(Debug, Default, Serialize, Deserialize)]
struct Segment {
    length: u64,
    /// The bytes that have not been released.
    used: u64,
}

fn segment_key(segment: SegmentId) -> Key<Segment> {
    Key::new(Table::Segments).number(segment.0)
}

fn row_key(Row { number, is_sent }: Row) -> Key<Bytes> {
    Key::new(if is_sent { Table::SentPayloads } else { Table::Payloads }).number(number)
}

impl Rows {
    pub fn payload(&self, extent: &Extent) -> Result<Bytes> {
        let within = |bytes: &Bytes, at: u64| {
            let start = usize::try_from(extent.start.checked_sub(at)?).ok()?;
            let range = start..start.checked_add(extent.length as usize)?;
            (range.end <= bytes.len()).then(|| bytes.slice(range))
        };
        let bytes = match extent.container {
            Container::Row(row) => self.get_bytes(&row_key(row).into_bytes())?.and_then(|bytes| within(&bytes, 0)),
            Container::Segment(segment) => {
                let appends = self.pending().flat_map(|commit| &commit.appends);
                let mut appends = appends.filter(|append| append.segment == segment);
                if let Some(unwritten) = appends.find_map(|append| within(&append.bytes, append.at)) {
                    return Ok(unwritten);
                }
                Some(self.disk.read(segment, extent.start, extent.length as usize)?)
            }
        };
        bytes.filter(|bytes| crc32fast::hash(bytes) == extent.crc).ok_or_else(|| StoreError::damaged(extent))
    }

    /// Reads a payload and decodes it.
    pub(crate) fn decoded<T, E>(&self, extent: &Extent, decode: impl FnOnce(Bytes) -> Result<T, E>) -> Result<T> {
        decode(self.payload(extent)?).map_err(|_| StoreError::damaged(extent))
    }

    pub(crate) fn cut_unused_segments(&self) -> Result<()> {
        for (segment, length) in self.disk.segments()? {
            match self.get(segment_key(segment))? {
                Some(row) if row.length >= length => {}
                row => self.disk.cut(segment, row.map_or(0, |row| row.length))?,
            }
        }
        Ok(())
    }
}

impl Store {
    pub(crate) fn put_payload(&mut self, owner: Owner, bytes: &Bytes) -> Result<Extent> {
        self.put_payload_among(owner, bytes, bytes.len())
    }

    /// Stores one of several payloads that arrived together and take `total` bytes in all.
    pub fn put_payload_among(&mut self, owner: Owner, bytes: &Bytes, total: usize) -> Result<Extent> {
        if total < ROW_BYTES {
            self.meta.last_payload += 1;
            let row = Row { number: self.meta.last_payload, is_sent: owner != Owner::History };
            // Copied, or the row would keep alive the whole buffer that the bytes arrived in.
            self.put_bytes(row_key(row).into_bytes(), Bytes::copy_from_slice(bytes));
            return Ok(Extent::new(Container::Row(row), 0, bytes));
        }
        let (segment, Segment { length: at, used }) = self.segment_with_room(owner)?;
        let added = bytes.len() as u64;
        self.put(segment_key(segment), &Segment { length: at + added, used: used + added });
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
        self.filling.insert(owner, segment);
        Ok((segment, Segment::default()))
    }

    /// Gives up a payload as it was stored, not a part of one. A segment goes with its last payload.
    pub fn release_payload(&mut self, extent: &Extent) -> Result<()> {
        match extent.container {
            Container::Row(row) => self.delete(row_key(row)),
            Container::Segment(segment) => match self.get(segment_key(segment))? {
                Some(row) if row.used > extent.length() => {
                    self.put(segment_key(segment), &Segment { used: row.used - extent.length(), ..row });
                }
                _ => {
                    self.delete(segment_key(segment));
                    self.rows.open.unused.push(segment);
                }
            },
        }
        Ok(())
    }
}
