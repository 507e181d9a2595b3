//! A plain model of what a storage holds, which is its rows and its live payloads. The checks
//! compare the real storage with it, or with what it held a moment before.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tidepost_queues::{Address, Result, Snapshot, SnapshotChunk, Storage, Transaction};

/// Rows and payloads.
#[derive(Debug, Clone, Default)]
pub(crate) struct Contents {
    pub(crate) rows: BTreeMap<Vec<u8>, Bytes>,
    /// Ranges of payload bytes, which do not overlap, by their first address.
    pub(crate) payloads: BTreeMap<Address, Bytes>,
}

impl Contents {
    /// Reads all that a storage has applied.
    pub(crate) fn of(storage: &Arc<Storage>) -> Result<Self> {
        Self::read(&mut Snapshot::of(storage.clone())?)
    }

    /// Reads the rest of a snapshot.
    pub(crate) fn read(snapshot: &mut Snapshot) -> Result<Self> {
        let mut contents = Self::default();
        while let Some(chunk) = snapshot.next_chunk()? {
            contents.add(chunk);
        }
        Ok(contents)
    }

    pub(crate) fn add(&mut self, chunk: SnapshotChunk) {
        self.apply(&chunk.into());
    }

    pub(crate) fn apply(&mut self, transaction: &Transaction) {
        for (key, value) in &transaction.rows {
            match value {
                Some(value) => self.rows.insert(key.clone(), value.clone()),
                None => self.rows.remove(key),
            };
        }
        for (start, payload) in &transaction.payloads {
            self.payloads.insert(*start, payload.bytes.clone());
        }
        for released in &transaction.released {
            self.release(released.start.range(released.length));
        }
    }

    fn release(&mut self, range: Range<Address>) {
        while let Some((&start, bytes)) = self.payloads.range(..range.end).next_back()
            && range.start < start.plus(bytes.len() as u64)
        {
            let bytes = self.payloads.remove(&start).unwrap();
            if range.end < start.plus(bytes.len() as u64) {
                let after = bytes.slice((range.end.offset - start.offset) as usize..);
                self.payloads.insert(range.end, after);
            }
            if start < range.start {
                self.payloads
                    .insert(start, bytes.slice(..(range.start.offset - start.offset) as usize));
            }
        }
    }

    /// The size of the rows and the payloads.
    pub(crate) fn bytes(&self) -> u64 {
        let rows = self.rows.iter().map(|(key, value)| key.len() + value.len());
        rows.chain(self.payloads.values().map(Bytes::len)).sum::<usize>() as u64
    }

    /// The payloads, with adjacent ones joined.
    pub(crate) fn joined_payloads(&self) -> Vec<(Address, Vec<u8>)> {
        let mut joined: Vec<(Address, Vec<u8>)> = Vec::new();
        for (start, bytes) in &self.payloads {
            match joined.last_mut() {
                Some((first, so_far)) if first.plus(so_far.len() as u64) == *start => {
                    so_far.extend_from_slice(bytes);
                }
                _ => joined.push((*start, bytes.to_vec())),
            }
        }
        joined
    }
}

/// Contents are equal however their payloads are divided.
impl PartialEq for Contents {
    fn eq(&self, other: &Self) -> bool {
        self.rows == other.rows && self.joined_payloads() == other.joined_payloads()
    }
}
