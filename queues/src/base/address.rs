//! The addresses of *payloads*, the bulk bytes of writes, which are stored apart from the rows that
//! refer to them.
//!
//! An address says nothing of a file. It is the same on every member of a cluster and in a backup,
//! and it stays the same when the storage moves or compresses the bytes. So no row has to change
//! when space is reclaimed.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The number of an arena: a range of addresses that are given out in rising order, each only once.
///
/// Each queue fills an arena of its own, so that payloads which are released together are adjacent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arena(pub u64);

/// The address of one byte of payload.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub arena: Arena,
    pub offset: u64,
}

impl Address {
    /// The address that lies this many bytes further on in the same arena.
    pub fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset.saturating_add(bytes), ..self }
    }

    /// The `length` addresses that start with this one.
    pub fn range(self, length: u64) -> Range<Self> {
        self..self.plus(length)
    }
}

/// The number of bytes in a range of addresses, which must lie in one arena.
pub(crate) fn length_of(range: &Range<Address>) -> u64 {
    debug_assert_eq!(range.start.arena, range.end.arena, "a range lies in one arena");
    range.end.offset.saturating_sub(range.start.offset)
}

/// What a payload is stored for, by which the disk's use is accounted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    /// Committed history, its receipts, and the inbound queues from which it comes.
    History,
    /// Writes that were accepted here for another server: queued, or kept after their outcome.
    Sent,
    /// Writes that did not commit, and wait for an operator.
    DeadLetters,
    /// Traffic that is stored on its way between other servers.
    Relayed,
}

impl Purpose {
    /// Every purpose, in the order of their stored numbers.
    pub(crate) const ALL: [Self; 4] = [Self::History, Self::Sent, Self::DeadLetters, Self::Relayed];
}
