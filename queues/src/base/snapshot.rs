//! The unit in which a whole store is copied, to a backup or to another member of a cluster.
//!
//! A snapshot is all the rows in key order, and then all the live *payloads* (the bulk bytes to
//! which rows refer) in the order of their addresses. Members send chunks to each other in this
//! encoding, so fields and variants must never be reordered or retyped.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::address::Address;
use super::transaction::{Payload, RowChanges, Transaction};

/// The usual size of a chunk. Only its last row or payload may take it past this.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// One chunk of a snapshot. All rows come before the first payload.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotChunk {
    /// Consecutive rows.
    Rows(RowChanges),
    /// Ranges of payload bytes by their first address. They need not begin or end where the
    /// payloads that were first written did.
    Payloads(BTreeMap<Address, Payload>),
}

impl From<SnapshotChunk> for Transaction {
    fn from(chunk: SnapshotChunk) -> Self {
        match chunk {
            SnapshotChunk::Rows(rows) => Self::of_rows(rows),
            SnapshotChunk::Payloads(payloads) => Self { payloads, ..Self::default() },
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::base::address::{Arena, Purpose};

    #[test]
    fn a_chunk_has_the_bytes_that_other_members_expect() {
        let rows = SnapshotChunk::Rows(
            [(vec![1], Some(Bytes::from_static(b"v"))), (vec![2], None)].into(),
        );
        assert_eq!(*tidepost_wire::encode(&rows), [0, 2, 1, 1, 1, 1, b'v', 1, 2, 0]);
        let payload = Payload { purpose: Purpose::Sent, bytes: Bytes::from_static(b"p") };
        let payloads =
            SnapshotChunk::Payloads([(Address { arena: Arena(3), offset: 4 }, payload)].into());
        assert_eq!(*tidepost_wire::encode(&payloads), [1, 1, 3, 4, 1, 1, b'p']);
    }
}
