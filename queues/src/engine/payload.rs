//! Payloads: the encoded bytes of a server's queued and committed writes, stored apart from the
//! database rows that refer to them.
//!
//! A payload is written once: into a row of its own if it is small, and otherwise at the end of a
//! *segment*, an append-only file. The [`Extent`] that locates it can then pass from a queue's row
//! to a row of the committed history without a copy. Every read checks the extent's CRC. Each
//! extent has one holder, which must release it exactly once; a segment is removed with its last
//! payload. An extent that is divided has one holder for each part.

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

/// Payloads that total fewer bytes than this are stored in rows, which saves the sync of a segment.
const ROW_BYTES: usize = 64 * 1024;
/// A segment takes no more payloads once it has this many bytes.
const SEGMENT_BYTES: u64 = 10_000_000;

/// What a payload is stored for. Each owner fills its own segments, so payloads that are released
/// at about the same time share a file, which can then be removed whole.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PayloadOwner {
    /// An inbound FIFO, from which the payload passes to the history.
    History,
    /// Retired history and receipts. These are always stored in segments.
    Archive,
    /// The queue of outgoing writes for this server, which orders them.
    Sent(ServerName),
    DeadLetters,
    /// The items that a relay stores for other servers.
    Relay,
}

/// Where a payload is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Container {
    Row(PayloadRow),
    Segment(SegmentId),
}

/// The key of a row that holds a payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PayloadRow {
    /// One rising number keys all payload rows, so that the database seldom has to rewrite them.
    number: u64,
    /// Whether the row is in the table for every owner but history.
    is_sent: bool,
}

/// The location and the checksum of a payload, or of a part of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub(crate) container: Container,
    /// The offset in the container. A segment's offsets stay the same when it is compacted.
    pub(crate) start: u64,
    length: u32,
    /// The CRC-32 of the bytes.
    #[serde(with = "postcard::fixint::le")]
    crc: u32,
}

impl Extent {
    fn new(container: Container, start: u64, bytes: &[u8]) -> Self {
        let length =
            u32::try_from(bytes.len()).expect("the protocol's limits keep a payload below 4 GiB");
        Self { container, start, length, crc: crc32fast::hash(bytes) }
    }

    pub fn length(&self) -> u64 {
        self.length.into()
    }

    /// The offset just after the last byte.
    fn end(&self) -> u64 {
        self.start + self.length()
    }

    /// The segment and the byte range, unless the payload is in a row.
    pub(crate) fn in_segment(&self) -> Option<(SegmentId, Range<u64>)> {
        let Container::Segment(segment) = self.container else { return None };
        Some((segment, self.start..self.end()))
    }

    /// The extent of `range` within this payload. `whole` is the payload's bytes, from which the
    /// part's checksum is computed.
    pub fn part(&self, whole: &[u8], range: Range<usize>) -> Self {
        Self::new(self.container, self.start + range.start as u64, &whole[range])
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.container {
            Container::Row(PayloadRow { number, .. }) => write!(f, "payload row {number}"),
            Container::Segment(segment) => write!(f, "segments/{segment} at byte {}", self.start),
        }
    }
}

/// The row that accounts for one segment file. A file with no row is removed at the next start.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Segment {
    /// The committed length of the file. Any bytes beyond it are cut at the next start.
    pub(crate) length: u64,
    /// The bytes that have not been released.
    pub(crate) used: u64,
    /// The released bytes that a compaction would leave out. `None` for a queue's segment, which
    /// empties by itself and is never compacted.
    pub(crate) freed: Option<u64>,
}

/// The key of the count of a payload row's parts that are in use. The count is stored only while it
/// is above one.
fn shares_key(row: PayloadRow) -> Key<u64> {
    Key::new(Table::RowShares).number(row.number)
}

pub(crate) fn segment_key(segment: SegmentId) -> Key<Segment> {
    Key::new(Table::Segments).number(segment.0)
}

fn row_key(PayloadRow { number, is_sent }: PayloadRow) -> Key<Bytes> {
    Key::new(if is_sent { Table::SentPayloads } else { Table::Payloads }).number(number)
}

/// The `length` bytes from `start`, or `None` if they do not all lie in `bytes`.
fn within(bytes: &Bytes, start: u64, length: usize) -> Option<Bytes> {
    let start = usize::try_from(start).ok()?;
    let range = start..start.checked_add(length)?;
    (range.end <= bytes.len()).then(|| bytes.slice(range))
}

impl Rows {
    /// Reads a payload, and fails as damaged if it is absent or does not match its checksum.
    pub fn payload(&self, extent: &Extent) -> Result<Bytes> {
        let length = extent.length as usize;
        let damaged = || StoreError::damaged(extent);
        match extent.container {
            Container::Row(row) => {
                let bytes = self.get_bytes(&row_key(row).into_bytes())?;
                let bytes = bytes.and_then(|bytes| within(&bytes, extent.start, length));
                bytes.filter(|bytes| crc32fast::hash(bytes) == extent.crc).ok_or_else(damaged)
            }
            Container::Segment(segment) => {
                let (file, start) =
                    self.locate_in_file(segment, extent.start)?.ok_or_else(damaged)?;
                let bytes = self.read_file(file, start, length)?;
                if crc32fast::hash(&bytes) != extent.crc {
                    // The error names the file that holds the bytes now, which the operator can
                    // find.
                    let actual = Extent { container: Container::Segment(file), start, ..*extent };
                    return Err(StoreError::damaged(actual));
                }
                Ok(bytes)
            }
        }
    }

    /// Reads bytes of a segment file, from a pending commit if they have not reached the disk yet.
    fn read_file(&self, file: SegmentId, start: u64, length: usize) -> Result<Bytes> {
        let appends = self.pending().flat_map(|commit| &commit.appends);
        let mut appends = appends.filter(|append| append.segment == file);
        let unwritten =
            appends.find_map(|append| within(&append.bytes, start.checked_sub(append.at)?, length));
        unwritten.map_or_else(|| self.disk.read(file, start, length), Ok)
    }

    /// Reads a payload and decodes it.
    pub(crate) fn decoded<T, E>(
        &self,
        extent: &Extent,
        decode: impl FnOnce(Bytes) -> Result<T, E>,
    ) -> Result<T> {
        decode(self.payload(extent)?).map_err(|_| StoreError::damaged(extent))
    }
}

/// Truncates or removes the segment bytes to which no row refers, which a crash in mid-commit
/// leaves. Returns each segment that it changed, with the number of bytes cut.
pub(crate) fn cut_unused_segments(disk: &dyn Disk) -> Result<Vec<(SegmentId, u64)>> {
    let mut cut = Vec::new();
    for (segment, length) in disk.segments()? {
        let key = segment_key(segment).into_bytes();
        let committed = match disk.get(&key)? {
            Some(row) => Some(decode_row::<Segment>(&key, &row)?.length),
            None => None,
        };
        if committed.is_none_or(|committed| committed < length) {
            let kept = committed.unwrap_or(0);
            disk.cut(segment, kept)?;
            cut.push((segment, length - kept));
        }
    }
    Ok(cut)
}

impl Store {
    /// Stores a payload that arrived by itself.
    pub(crate) fn put_payload(&mut self, owner: PayloadOwner, bytes: &Bytes) -> Result<Extent> {
        self.put_payload_among(owner, bytes, bytes.len())
    }

    /// Stores one of several payloads that arrived together and take `total` bytes in all. The
    /// total decides between a row and a segment.
    pub fn put_payload_among(
        &mut self,
        owner: PayloadOwner,
        bytes: &Bytes,
        total: usize,
    ) -> Result<Extent> {
        if total < ROW_BYTES && owner != PayloadOwner::Archive {
            self.meta.last_payload += 1;
            let row = PayloadRow {
                number: self.meta.last_payload,
                is_sent: owner != PayloadOwner::History,
            };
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

    /// The segment for `owner`'s next payload, with its row. A new segment is begun if the last is
    /// full or gone.
    fn segment_with_room(&mut self, owner: PayloadOwner) -> Result<(SegmentId, Segment)> {
        if let Some(&segment) = self.open_segments.get(&owner)
            && let Some(row) = self.get(segment_key(segment))?
            && row.length < SEGMENT_BYTES
        {
            return Ok((segment, row));
        }
        self.meta.last_segment += 1;
        let segment = SegmentId(self.meta.last_segment);
        let freed =
            matches!(owner, PayloadOwner::History | PayloadOwner::Archive | PayloadOwner::Relay)
                .then_some(0);
        self.open_segments.insert(owner, segment);
        Ok((segment, Segment { freed, ..Segment::default() }))
    }

    /// Frees a payload, or a part that [`Store::divide_payload`] kept. A row or a segment is
    /// removed with its last one.
    pub fn release_payload(&mut self, extent: &Extent) -> Result<()> {
        match extent.container {
            Container::Row(row) => {
                // Only history's payloads are ever divided.
                let shares = if row.is_sent { None } else { self.get(shares_key(row))? };
                match shares {
                    None => self.delete(row_key(row)),
                    Some(..=2) => self.delete(shares_key(row)),
                    Some(shares) => self.put(shares_key(row), &(shares - 1)),
                }
                Ok(())
            }
            Container::Segment(segment) => self.release_range(segment, extent.start..extent.end()),
        }
    }

    /// Releases a payload that is in a row, and returns its bytes for the caller to store
    /// elsewhere.
    ///
    /// Returns `None`, and releases nothing, if the payload is in a segment or is damaged. A
    /// damaged one stays so that its readers get the error.
    pub(crate) fn take_from_row(&mut self, extent: &Extent) -> Result<Option<Bytes>> {
        if !matches!(extent.container, Container::Row(_)) {
            return Ok(None);
        }
        let bytes = match self.payload(extent) {
            Err(StoreError::Damaged(_)) => return Ok(None),
            bytes => bytes?,
        };
        self.release_payload(extent)?;
        Ok(Some(bytes))
    }

    /// Keeps `parts` of a payload, each to be released by itself, and frees the rest. The parts
    /// must be in order.
    pub fn divide_payload(&mut self, whole: &Extent, parts: &[Extent]) -> Result<()> {
        if parts.is_empty() {
            return self.release_payload(whole);
        }
        match whole.container {
            Container::Row(row) if parts.len() > 1 => {
                self.put(shares_key(row), &(parts.len() as u64))
            }
            Container::Row(_) => {}
            Container::Segment(segment) => {
                let mut from = whole.start;
                for part in parts {
                    if from < part.start {
                        self.release_range(segment, from..part.start)?;
                    }
                    from = part.end();
                }
                if from < whole.end() {
                    self.release_range(segment, from..whole.end())?;
                }
            }
        }
        Ok(())
    }
}
