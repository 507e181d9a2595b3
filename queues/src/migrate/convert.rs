//! Turns the rows of format 1, in the order of their keys, into transactions of a new storage.
//!
//! No address changes. A payload that was in a row gets the *slot* with that row's number, and a
//! segment's number becomes that of an arena. A payload is kept only as far as some row refers to
//! it, so what format 1 had deleted and not yet freed is garbage, which the first start erases.
//! Memory grows with the number of separate ranges that rows refer to.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use bytes::Bytes;
use serde::Deserialize;

use super::format1::APPLIED;
use crate::base::address::{Address, Arena, Purpose, length_of};
use crate::base::disk::Disk;
use crate::base::error::{Result, StoreError};
use crate::base::table::{Table, stream_in_key};
use crate::base::transaction::{Payload, Released, Transaction};
use crate::check::references::referenced_payloads;
use crate::engine::payload::slot_address;
use crate::engine::rows::decode_row;
use crate::storage::{Adopted, Storage};
use crate::tables::history::erasing::erasing_row;

// The tables that only format 1 has.
const SEGMENTS: u8 = 0x02;
const MOVED: u8 = 0x1f;
const FREED: u8 = 0x20;
const SPARSE: u8 = 0x21;
const ROW_SHARES: u8 = 0x22;
const PAYLOADS: u8 = 0x81;
const SENT_PAYLOADS: u8 = 0xc2;

// The tables whose rows need more than a copy.
const OUTBOXES: u8 = Table::Outboxes as u8;
const MISSING: u8 = Table::Missing as u8;

/// A transaction is committed once it has about this many bytes.
const TRANSACTION_BYTES: u64 = 256 << 10;
/// The most ranges that are released, or entered in the index, at a time.
const RANGES: usize = 8192;
/// What a row or a payload is counted as, besides its key and its value.
const ITEM_BYTES: u64 = 32;

/// Where format 1 had put the bytes of a segment that it compacted.
#[derive(Deserialize)]
struct Moved {
    file: u64,
    /// The ranges that the file leaves out, in the segment's first offsets and in rising order.
    holes: Vec<Range<u64>>,
}

/// The disk space that a row of format 1 takes at most while it is converted. A payload is written
/// to the log, and any other row to the log, the index and the checkpoint.
pub(super) fn space_for(key: &[u8], value: &[u8]) -> u64 {
    let key_bytes = key.len() as u64 + ITEM_BYTES;
    match key.first() {
        Some(&(PAYLOADS | SENT_PAYLOADS)) => value.len() as u64 + 3 * key_bytes,
        _ => 3 * (value.len() as u64 + key_bytes),
    }
}

/// Ranges of addresses that do not overlap, each with its end and its purpose, by its start.
#[derive(Default)]
struct Ranges(BTreeMap<Address, (Address, Purpose)>);

impl Ranges {
    /// Adds a range. It is joined to any that it overlaps, and to a neighbour of the same purpose.
    fn add(&mut self, mut range: Range<Address>, purpose: Purpose) {
        if range.is_empty() {
            return;
        }
        let joins = |start: Address, end: Address, other: Purpose, range: &Range<Address>| {
            (start < range.end && range.start < end) || other == purpose
        };
        let touching =
            self.0.range(..=range.end).rev().take_while(|(_, (end, _))| *end >= range.start);
        let joined: Vec<_> = touching
            .filter(|(start, (end, other))| joins(**start, *end, *other, &range))
            .map(|(start, (end, _))| *start..*end)
            .collect();
        for other in joined {
            self.0.remove(&other.start);
            range = range.start.min(other.start)..range.end.max(other.end);
        }
        self.0.insert(range.start, (range.end, purpose));
    }

    /// The parts of `range` that none of these covers.
    fn gaps_in(&self, range: &Range<Address>) -> Vec<Range<Address>> {
        let mut gaps = Vec::new();
        let mut end = range.end;
        let before = self.0.range(..range.end).rev();
        for (start, (covered_to, _)) in before.take_while(|(_, (to, _))| *to > range.start) {
            gaps.push(*covered_to..end);
            end = *start;
        }
        gaps.push(range.start..end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

/// The conversion of one store. Nothing may clean the storage until it has finished.
pub(super) struct Converter<'a> {
    storage: &'a Storage,
    transaction: Transaction,
    /// Roughly the size of `transaction`.
    bytes: u64,
    /// The payload bytes to which the rows so far refer.
    referenced: Ranges,
    /// The addresses that were given to the payloads in rows.
    slots: Vec<Range<Address>>,
    /// The compacted segments, by their first numbers.
    moved: BTreeMap<u64, Moved>,
}

/// The number that follows the table's byte in a key.
fn number_in(key: &[u8]) -> Result<u64> {
    let number = key[1..].try_into().map_err(|_| StoreError::damaged("the key of a row"))?;
    Ok(u64::from_be_bytes(number))
}

impl<'a> Converter<'a> {
    pub(super) fn new(storage: &'a Storage) -> Self {
        Self {
            storage,
            transaction: Transaction::default(),
            bytes: 0,
            referenced: Ranges::default(),
            slots: Vec::new(),
            moved: BTreeMap::new(),
        }
    }

    /// Converts the next row, whose key must not be empty.
    pub(super) fn add_row(&mut self, key: Vec<u8>, value: Bytes) -> Result<()> {
        self.bytes += ITEM_BYTES + (key.len() + value.len()) as u64;
        match key[0] {
            SEGMENTS | FREED | SPARSE | ROW_SHARES | APPLIED => {}
            MOVED => {
                self.moved.insert(number_in(&key)?, decode_row(&key, &value)?);
            }
            PAYLOADS | SENT_PAYLOADS => self.add_payload(&key, value)?,
            // The row gains a last field, `erased_bytes`, which is 0.
            OUTBOXES => {
                self.transaction.rows.insert(key, Some([&value[..], &[0]].concat().into()));
            }
            // Format 1 kept the hidden records of the first run that stays.
            MISSING => {
                let (erasing_key, erasing) = erasing_row(&stream_in_key(&key)?);
                self.transaction.rows.insert(erasing_key, Some(erasing));
                self.transaction.rows.insert(key, Some(value));
            }
            _ => {
                for (range, purpose) in referenced_payloads(&key, &value)? {
                    self.referenced.add(range, purpose);
                }
                self.transaction.rows.insert(key, Some(value));
            }
        }
        if self.bytes >= TRANSACTION_BYTES { self.commit() } else { Ok(()) }
    }

    fn add_payload(&mut self, key: &[u8], bytes: Bytes) -> Result<()> {
        let number = number_in(key)?;
        let range = slot_address(number).range(bytes.len() as u64);
        if range.end >= slot_address(number.saturating_add(1)) {
            return Err(StoreError::damaged(format_args!("payload row {number}")));
        }
        // Of the rows that refer to the second table, only the sent logs' sort before it. The few
        // dead letters are accounted with the relayed items.
        let purpose = match key[0] {
            PAYLOADS => Purpose::History,
            _ if self.referenced.0.contains_key(&range.start) => Purpose::Sent,
            _ => Purpose::Relayed,
        };
        self.transaction.payloads.insert(range.start, Payload { purpose, bytes });
        self.slots.push(range);
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.bytes = 0;
        self.storage.commit(&mem::take(&mut self.transaction))
    }

    /// Completes the conversion after the last row. The segment files must be in place.
    pub(super) fn finish(mut self) -> Result<()> {
        self.commit()?;
        for slot in mem::take(&mut self.slots) {
            for gap in self.referenced.gaps_in(&slot) {
                let length = length_of(&gap);
                self.transaction.release(Released { start: gap.start, length, has_records: true });
            }
            if self.transaction.released.len() >= RANGES {
                self.commit()?;
            }
        }
        self.transaction.erases = true;
        self.commit()?;

        let mut adopted = Vec::new();
        let first_segment = Address { arena: Arena(1), offset: 0 };
        for (&start, &(end, purpose)) in self.referenced.0.range(first_segment..) {
            let (segment, position) = self.place_of(start);
            let length = length_of(&(start..end));
            adopted.push(Adopted { start, length, purpose, segment, position });
        }
        for some in adopted.chunks(RANGES) {
            self.storage.adopt(some)?;
        }
        self.storage.flush()
    }

    /// The segment file and the offset at which format 1 kept the byte at an address.
    fn place_of(&self, address: Address) -> (u64, u64) {
        let Some(Moved { file, holes }) = self.moved.get(&address.arena.0) else {
            return (address.arena.0, address.offset);
        };
        let before = holes.iter().take_while(|hole| hole.start < address.offset);
        let left_out = before.map(|hole| hole.end.min(address.offset).saturating_sub(hole.start));
        (*file, address.offset.saturating_sub(left_out.fold(0, u64::saturating_add)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(from: u64, to: u64) -> Range<Address> {
        Address::default().plus(from)..Address::default().plus(to)
    }

    #[test]
    fn ranges_join_where_they_overlap_or_touch_with_one_purpose() {
        let mut ranges = Ranges::default();
        ranges.add(range(10, 20), Purpose::Sent);
        ranges.add(range(20, 30), Purpose::Sent);
        ranges.add(range(30, 40), Purpose::History);
        ranges.add(range(50, 60), Purpose::Sent);
        ranges.add(range(52, 70), Purpose::DeadLetters);
        let found: Vec<_> = ranges.0.iter().map(|(start, (end, _))| *start..*end).collect();
        assert_eq!(found, [range(10, 30), range(30, 40), range(50, 70)]);
        assert_eq!(ranges.gaps_in(&range(5, 80)), [range(70, 80), range(40, 50), range(5, 10)]);
        assert_eq!(ranges.gaps_in(&range(12, 35)), []);
    }
}
