//! Payloads: the encoded bytes of a server's queued and committed writes, stored apart from the
//! database rows that refer to them.
//!
//! A payload is written once, in the log entry of its transaction. The [`Extent`] that gives its
//! address can then pass from a queue's row to a row of the committed history without a copy. Every
//! read checks the extent's CRC. Each extent has one holder, which must release it exactly once,
//! and the storage then frees its space. An extent that is divided has one holder for each part.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::ServerName;

use super::rows::Rows;
use super::store::Store;
use crate::base::address::{Address, Arena, Purpose, length_of};
use crate::base::disk::Suspect;
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::transaction::{Payload, Released};

/// A payload below this size is worth moving to lie beside the others of its stream.
const SMALL_BYTES: u64 = 8 << 10;
/// No further payload joins a read of several once it has this many bytes.
const READ_AHEAD_BYTES: u64 = 256 << 10;

/// Payloads that were read together with an earlier one, and have not been checked.
#[derive(Default)]
pub(crate) struct ReadAhead {
    /// The address of `bytes`, unless they are empty.
    next: Option<Address>,
    bytes: Bytes,
}

/// What a payload is stored for. Each owner fills an arena of its own, so payloads that are
/// released at about the same time have adjacent addresses.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PayloadOwner {
    /// An inbound FIFO, from which the payload passes to the history.
    History,
    /// Retired history and receipts.
    Archive,
    /// The queue of outgoing writes for this server, which orders them.
    Sent(ServerName),
    DeadLetters,
    /// The items that a relay stores for other servers.
    Relay,
}

impl PayloadOwner {
    fn purpose(&self) -> Purpose {
        match self {
            Self::History | Self::Archive => Purpose::History,
            Self::Sent(_) => Purpose::Sent,
            Self::DeadLetters => Purpose::DeadLetters,
            Self::Relay => Purpose::Relayed,
        }
    }
}

/// The address and the checksum of a payload, or of a part of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredExtent", into = "StoredExtent")]
pub struct Extent {
    start: Address,
    length: u32,
    /// The CRC-32 of the bytes.
    crc: u32,
}

/// An extent as it is encoded. Archived history keeps the extents that it was written with.
#[derive(Serialize, Deserialize)]
struct StoredExtent {
    base: Base,
    /// The offset of the first byte from the base.
    offset: u64,
    length: u32,
    #[serde(with = "postcard::fixint::le")]
    crc: u32,
}

/// The address from which a stored extent's offset counts.
#[derive(Serialize, Deserialize)]
enum Base {
    /// The start of a slot, and a flag that means nothing. This is read and never written.
    Slot(u64, bool),
    /// The start of an arena.
    Arena(Arena),
}

/// The first address of a numbered slot. Arena 0 is divided into slots of 64 KiB.
pub(crate) fn slot_address(number: u64) -> Address {
    Address { arena: Arena(0), offset: number.saturating_mul(64 << 10) }
}

impl From<StoredExtent> for Extent {
    fn from(StoredExtent { base, offset, length, crc }: StoredExtent) -> Self {
        let base = match base {
            Base::Slot(number, _) => slot_address(number),
            Base::Arena(arena) => Address { arena, offset: 0 },
        };
        Self { start: base.plus(offset), length, crc }
    }
}

impl From<Extent> for StoredExtent {
    fn from(Extent { start, length, crc }: Extent) -> Self {
        Self { base: Base::Arena(start.arena), offset: start.offset, length, crc }
    }
}

impl Extent {
    fn new(start: Address, bytes: &[u8]) -> Self {
        let length =
            u32::try_from(bytes.len()).expect("the protocol's limits keep a payload below 4 GiB");
        Self { start, length, crc: crc32fast::hash(bytes) }
    }

    pub fn length(&self) -> u64 {
        self.length.into()
    }

    /// Whether these are the payload's bytes.
    pub(crate) fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.length() && crc32fast::hash(bytes) == self.crc
    }

    /// The addresses of the payload's bytes.
    pub(crate) fn range(&self) -> Range<Address> {
        self.start.range(self.length())
    }

    /// The extent of `range` within this payload. `whole` is the payload's bytes, from which the
    /// part's checksum is computed.
    pub fn part(&self, whole: &[u8], range: Range<usize>) -> Self {
        Self::new(self.start.plus(range.start as u64), &whole[range])
    }
}

impl From<Suspect> for Extent {
    fn from(Suspect { start, length, crc }: Suspect) -> Self {
        Self { start, length, crc }
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the payload at byte {} of arena {}", self.start.offset, self.start.arena.0)
    }
}

impl Rows {
    /// Reads a payload, and fails as damaged if it is absent or does not match its checksum.
    pub fn payload(&self, extent: &Extent) -> Result<Bytes> {
        let Extent { start, length, crc } = *extent;
        let unwritten = self
            .pending()
            .find_map(|commit| commit.transaction.payload_bytes(start, extent.length()));
        let read = unwritten.map_or_else(|| self.disk.read(start, extent.length()), Ok);
        match read {
            Ok(bytes) if extent.matches(&bytes) => Ok(bytes),
            _ => {
                self.disk.suspect(Suspect { start, length, crc });
                // The error names the file that holds the bytes now, which the operator can find.
                Err(read.err().unwrap_or_else(|| StoreError::damaged(self.disk.describe(start))))
            }
        }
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

impl Store {
    /// Stores a payload.
    pub(crate) fn put_payload(&mut self, owner: PayloadOwner, bytes: &Bytes) -> Result<Extent> {
        let purpose = owner.purpose();
        let next = self.next_addresses.entry(owner).or_insert_with(|| {
            self.meta.last_arena += 1;
            Address { arena: Arena(self.meta.last_arena), offset: 0 }
        });
        let extent = Extent::new(*next, bytes);
        *next = extent.range().end;
        let open = &mut self.rows.open;
        open.bytes += extent.length();
        open.transaction.payloads.insert(extent.start, Payload { purpose, bytes: bytes.clone() });
        self.request_commit();
        Ok(extent)
    }

    /// Frees a payload, or a part that [`Store::divide_payload`] kept.
    pub fn release_payload(&mut self, extent: &Extent) -> Result<()> {
        self.release_records(extent.range());
        Ok(())
    }

    /// Frees the payload bytes at these addresses.
    pub(crate) fn release_records(&mut self, range: Range<Address>) {
        self.release(range, true);
    }

    fn release(&mut self, range: Range<Address>, has_records: bool) {
        if !range.is_empty() {
            let released = Released { start: range.start, length: length_of(&range), has_records };
            self.rows.open.transaction.release(released);
            self.request_commit();
        }
    }

    /// Has the storage wipe every payload that has been released so far, or is in the open
    /// transaction, from all of its files within 30 s. Otherwise they stay until their space is
    /// needed. This must be called whenever records are deleted on a user's word or rule.
    pub fn request_erasure(&mut self) {
        self.rows.open.transaction.erases = true;
    }

    /// Releases a small payload, and returns its bytes for the caller to store elsewhere.
    ///
    /// Returns `None`, and releases nothing, if the payload is large or damaged. A damaged one
    /// stays so that its readers get the error.
    pub(crate) fn take_if_small(&mut self, extent: &Extent) -> Result<Option<Bytes>> {
        if extent.length() >= SMALL_BYTES {
            return Ok(None);
        }
        let bytes = unless_damaged(self.payload(extent))?;
        if bytes.is_some() {
            self.release_payload(extent)?;
        }
        Ok(bytes)
    }

    /// Does what [`Store::take_if_small`] does, for one of a series of payloads. `later` are those
    /// that follow it in the series. Those that lie right after it are read with it, into `ahead`.
    pub(crate) fn take_if_small_reading_ahead<'a>(
        &mut self,
        extent: &Extent,
        later: impl Iterator<Item = &'a Extent>,
        ahead: &mut ReadAhead,
    ) -> Result<Option<Bytes>> {
        if extent.length() >= SMALL_BYTES {
            return Ok(None);
        }
        if ahead.next != Some(extent.start) {
            let mut length = extent.length();
            for next in later {
                let is_adjacent = next.start == extent.start.plus(length);
                if !is_adjacent || next.length() >= SMALL_BYTES || length >= READ_AHEAD_BYTES {
                    break;
                }
                length += next.length();
            }
            // After an error each payload is read alone, which finds those that are damaged.
            ahead.bytes = self.rows.disk.read(extent.start, length).unwrap_or_default();
        }
        let bytes = ahead.bytes.split_to(ahead.bytes.len().min(extent.length as usize));
        ahead.next = (!ahead.bytes.is_empty()).then(|| extent.range().end);
        if !extent.matches(&bytes) {
            return self.take_if_small(extent);
        }
        self.release_payload(extent)?;
        Ok(Some(bytes))
    }

    /// Keeps `parts` of a payload, each to be released by itself, and frees the rest. The parts
    /// must be in order. `drops_records` says whether the rest has any, or is only framing.
    pub fn divide_payload(&mut self, whole: &Extent, parts: &[Extent], drops_records: bool) {
        let mut from = whole.start;
        for part in parts {
            self.release(from..part.start, drops_records);
            from = part.range().end;
        }
        self.release(from..whole.range().end, drops_records);
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{decode, encode};

    use super::*;

    #[test]
    fn an_extent_is_read_from_either_base_and_written_from_its_arena() {
        let in_slot: Extent = decode(&[0, 2, 1, 9, 5, 1, 0, 0, 0]).unwrap();
        assert_eq!(in_slot.range(), Address { arena: Arena(0), offset: (2 << 16) + 9 }.range(5));
        let bytes = [1, 7, 9, 5, 1, 0, 0, 0];
        let in_arena: Extent = decode(&bytes).unwrap();
        assert_eq!(in_arena.range(), Address { arena: Arena(7), offset: 9 }.range(5));
        assert_eq!(*encode(&in_arena), bytes);
        assert_eq!(decode::<Extent>(&encode(&in_slot)).unwrap(), in_slot);
    }
}
