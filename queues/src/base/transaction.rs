//! A transaction as plain data: the unit that reaches the disk whole or not at all.
//!
//! It changes *rows*, the entries of a sorted key-value store, and adds and releases *payloads*,
//! the bulk bytes to which rows refer by address. Row changes are blind puts and deletes, and a
//! transaction names no file, so it means the same on every member of a cluster.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::address::{Address, Purpose};
use super::error::{Result, StoreError};

/// New values by key. `None` deletes the row.
pub type RowChanges = BTreeMap<Vec<u8>, Option<Bytes>>;

/// The bytes of a new payload.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub purpose: Purpose,
    pub bytes: Bytes,
}

/// Payload bytes to which no row refers any more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Released {
    pub start: Address,
    pub length: u64,
    /// Whether the bytes may be those of users' records, which an erasure must wipe. The framing
    /// around records need not be wiped.
    pub has_records: bool,
}

impl Released {
    pub(crate) fn range(&self) -> Range<Address> {
        self.start.range(self.length)
    }
}

/// Changes that are stored together.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Transaction {
    /// New payloads by their first address. No address is ever written twice.
    pub payloads: BTreeMap<Address, Payload>,
    pub rows: RowChanges,
    pub released: Vec<Released>,
    /// Whether all records that have been released so far are to be wiped from the files promptly.
    pub erases: bool,
}

impl Transaction {
    /// A transaction that only changes these rows.
    pub fn of_rows(rows: RowChanges) -> Self {
        Self { rows, ..Self::default() }
    }

    /// Adds a release, and joins it to the one before if it continues that.
    pub fn release(&mut self, released: Released) {
        match self.released.last_mut() {
            Some(last)
                if last.range().end == released.start
                    && last.has_records == released.has_records =>
            {
                last.length += released.length;
            }
            _ => self.released.push(released),
        }
    }

    /// The `length` bytes from `start`, if they lie in one of this transaction's new payloads.
    pub fn payload_bytes(&self, start: Address, length: u64) -> Option<Bytes> {
        let (first, payload) = self.payloads.range(..=start).next_back()?;
        let is_inside = start.plus(length) <= first.plus(payload.bytes.len() as u64);
        is_inside.then(|| {
            let from = (start.offset - first.offset) as usize;
            payload.bytes.slice(from..from + length as usize)
        })
    }
}

/// Fails if a key cannot be that of a row. Keys that start with a zero byte are the storage's own,
/// no table is numbered 255, and the index takes no key that is empty or over 65,535 bytes.
pub(crate) fn check_keys(rows: &RowChanges) -> Result<()> {
    let is_legal =
        |key: &Vec<u8>| matches!(key.first(), Some(1..=254)) && key.len() <= u16::MAX.into();
    if rows.keys().all(is_legal) {
        Ok(())
    } else {
        Err(StoreError::damaged("a transaction (it has a key that is in no table)"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::address::Arena;

    fn at(arena: u64, offset: u64) -> Address {
        Address { arena: Arena(arena), offset }
    }

    #[test]
    fn a_part_of_a_new_payload_is_found_and_nothing_beyond_it() {
        let mut transaction = Transaction::default();
        let payload = Payload { purpose: Purpose::History, bytes: "abcdef".into() };
        transaction.payloads.insert(at(2, 10), payload);
        assert_eq!(transaction.payload_bytes(at(2, 12), 4).unwrap(), "cdef");
        for (start, length) in [(at(2, 12), 5), (at(2, 9), 2), (at(3, 0), 1), (at(1, 12), 1)] {
            assert_eq!(transaction.payload_bytes(start, length), None);
        }
    }

    #[test]
    fn adjacent_releases_of_one_kind_are_joined() {
        let mut transaction = Transaction::default();
        for (offset, has_records) in [(0, true), (5, true), (10, false), (20, false)] {
            transaction.release(Released { start: at(1, offset), length: 5, has_records });
        }
        let lengths: Vec<_> = transaction.released.iter().map(|each| each.length).collect();
        assert_eq!(lengths, [10, 5, 5]);
    }
}
