//! The unit in which a whole store is copied, to a backup or to another member of a cluster.
//!
//! A snapshot is all the rows of the database in key order, and then the bytes of each *segment*,
//! an append-only file of bulk data. Members send chunks to each other in this encoding, so fields
//! and variants must never be reordered or retyped.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::disk::{RowChanges, SegmentId};

/// One chunk of a snapshot. All rows come before the first piece of a segment.
#[derive(Debug, Serialize, Deserialize)]
pub enum SnapshotChunk {
    /// Consecutive rows.
    Rows(RowChanges),
    /// The bytes of a segment from the offset `at`.
    Piece { segment: SegmentId, at: u64, bytes: Bytes },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_has_the_bytes_that_members_of_earlier_releases_send() {
        let rows = SnapshotChunk::Rows(
            [(vec![1], Some(Bytes::from_static(b"v"))), (vec![2], None)].into(),
        );
        assert_eq!(*tidepost_wire::encode(&rows), [0, 2, 1, 1, 1, 1, b'v', 1, 2, 0]);
        let piece =
            SnapshotChunk::Piece { segment: SegmentId(3), at: 4, bytes: Bytes::from_static(b"p") };
        assert_eq!(*tidepost_wire::encode(&piece), [1, 3, 4, 1, b'p']);
    }
}
