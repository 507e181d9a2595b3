//! The bytes of an *entry*, which is one transaction in the log. A cluster's members send each
//! other exactly these bytes.
//!
//! An entry is a *head* and then the bytes of its payloads, end to end in the order of their
//! addresses. The head is its own length (4 bytes, little-endian), the format number, and a
//! [`Changes`]. So a start can replay an entry without reading its payloads.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::address::{Address, Purpose};
use crate::base::error::{Result, StoreError};
use crate::base::format::{FORMAT, decode_versioned};
use crate::base::transaction::{Released, RowChanges, Transaction, check_keys};

/// The size of the length that begins a head.
const LENGTH_BYTES: usize = 4;

/// Payload bytes at consecutive addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Added {
    pub(crate) start: Address,
    pub(crate) length: u64,
    pub(crate) purpose: Purpose,
}

/// All of a transaction but the bytes of its payloads.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Changes<'a> {
    /// What the bytes after the head are, in their order.
    pub(crate) added: Vec<Added>,
    pub(crate) rows: Cow<'a, RowChanges>,
    pub(crate) released: Cow<'a, [Released]>,
    pub(crate) erases: bool,
}

impl<'a> Changes<'a> {
    pub(crate) fn of(transaction: &'a Transaction) -> Self {
        let mut added: Vec<Added> = Vec::new();
        for (&start, payload) in &transaction.payloads {
            let length = payload.bytes.len() as u64;
            match added.last_mut() {
                _ if length == 0 => {}
                Some(last)
                    if last.start.plus(last.length) == start && last.purpose == payload.purpose =>
                {
                    last.length += length;
                }
                _ => added.push(Added { start, length, purpose: payload.purpose }),
            }
        }
        Self {
            added,
            rows: Cow::Borrowed(&transaction.rows),
            released: Cow::Borrowed(&transaction.released),
            erases: transaction.erases,
        }
    }

    pub(crate) fn into_owned(self) -> Changes<'static> {
        Changes {
            added: self.added,
            rows: Cow::Owned(self.rows.into_owned()),
            released: Cow::Owned(self.released.into_owned()),
            erases: self.erases,
        }
    }

    /// Encodes the head, in a buffer that has room for `more` bytes after it.
    pub(crate) fn to_head(&self, more: usize) -> Vec<u8> {
        let row_bytes = |(key, value): (&Vec<u8>, &Option<Bytes>)| {
            key.len() + value.as_ref().map_or(0, Bytes::len) + 8
        };
        let guess = self.rows.iter().map(row_bytes).sum::<usize>() + 256;
        let mut head = Vec::with_capacity(guess + more);
        head.extend([0; LENGTH_BYTES]);
        let mut head = postcard::to_io(&(FORMAT, self), head).expect("a Vec takes any write");
        let length = u32::try_from(head.len()).expect("a transaction is far below 4 GiB");
        head[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        head
    }

    /// Decodes a head that is followed by this many bytes of payload.
    pub(crate) fn from_head(head: &[u8], payload_bytes: u64) -> Result<Self> {
        let changes: Self = decode_versioned(head.get(LENGTH_BYTES..).unwrap_or_default(), WHAT)?;
        check_keys(&changes.rows)?;
        let mut total = 0_u64;
        let mut end = Address::default();
        for added in &changes.added {
            let overflows = added.start.offset.checked_add(added.length).is_none();
            if added.length == 0 || added.start < end || overflows {
                return Err(StoreError::damaged(WHAT));
            }
            end = added.start.plus(added.length);
            total = total.saturating_add(added.length);
        }
        if total == payload_bytes { Ok(changes) } else { Err(StoreError::damaged(WHAT)) }
    }
}

/// What an error calls an entry.
const WHAT: &str = "an entry of the log";

/// Divides an entry into its head and its payloads' bytes.
pub(crate) fn split(entry: &[u8]) -> Result<(&[u8], &[u8])> {
    let length = entry.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    length.and_then(|length| entry.split_at_checked(length)).ok_or(StoreError::damaged(WHAT))
}

impl Transaction {
    /// Encodes the transaction as an entry, for a cluster's members.
    pub fn to_entry(&self) -> Bytes {
        let payloads = || self.payloads.values().map(|payload| &payload.bytes);
        let mut entry = Changes::of(self).to_head(payloads().map(Bytes::len).sum());
        for bytes in payloads() {
            entry.extend_from_slice(bytes);
        }
        entry.into()
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::base::address::Arena;
    use crate::base::transaction::Payload;

    fn bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
        (0..rng.usize(1..most)).map(|_| rng.u8(1..255)).collect()
    }

    fn check_entry(entry: &[u8]) -> Result<()> {
        let (head, payloads) = split(entry)?;
        Changes::from_head(head, payloads.len() as u64).map(drop)
    }

    fn transaction(rng: &mut Rng) -> Transaction {
        let mut transaction = Transaction { erases: rng.bool(), ..Transaction::default() };
        let mut start = Address { arena: Arena(rng.u64(..9)), offset: rng.u64(..1 << 40) };
        for _ in 0..rng.usize(..5) {
            let payload = Payload { purpose: Purpose::Sent, bytes: bytes(rng, 40).into() };
            let next = start.plus(payload.bytes.len() as u64 + rng.u64(..2));
            transaction.payloads.insert(start, payload);
            start = next;
            transaction.rows.insert(bytes(rng, 9), rng.bool().then(|| bytes(rng, 9).into()));
            transaction.release(Released { start, length: rng.u64(..99), has_records: true });
        }
        transaction
    }

    #[test]
    fn an_entry_decodes_to_its_transaction() {
        for seed in 0..300 {
            let transaction = transaction(&mut Rng::with_seed(seed));
            let entry = transaction.to_entry();
            let (head, mut payloads) = split(&entry).unwrap();
            let changes = Changes::from_head(head, payloads.len() as u64).unwrap();
            assert_eq!(changes, Changes::of(&transaction));
            for payload in transaction.payloads.values() {
                payloads = payloads.strip_prefix(&payload.bytes[..]).unwrap();
            }
        }
    }

    #[test]
    fn an_entry_that_is_cut_short_is_refused_and_an_altered_one_never_panics() {
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let mut entry = transaction(&mut rng).to_entry().to_vec();
            assert!(check_entry(&entry[..rng.usize(..entry.len())]).is_err());
            let at = rng.usize(..entry.len());
            entry[at] = rng.u8(..);
            let _ = check_entry(&entry);
        }
    }
}
