//! A point between two records of the log, with all that is needed to read or write on from it.
//!
//! Records and *entries* are numbered separately. Every record has a *sequence number*, which only
//! rises and is private to this disk. An entry, the record of one transaction, also has a *log id*,
//! like Raft's term and index, which is the same on every member of a cluster.

use serde::{Deserialize, Serialize};
use tidepost_wire::{DiskId, LogId, Tenure};

/// What the log of a cluster's member vouches for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// A random number, which is replaced whenever the log may have lost something.
    pub(crate) disk: DiskId,
    /// The member takes no entries from a tenure (one coordinator's time in office) before this.
    pub(crate) promised: Tenure,
}

/// How the entries that follow are numbered and applied. Each file begins by stating this.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LogState {
    /// `None` at a single server.
    pub(crate) membership: Option<Membership>,
    /// Whether a snapshot from another member is being installed, so that the store is not whole.
    pub(crate) is_rebuilding: bool,
    /// The entry that the next one follows.
    pub(crate) head: LogId,
    /// The tenure of the next entry.
    pub(crate) tenure: Tenure,
}

impl LogState {
    /// Whether an entry must wait until the other members have it, before it is applied.
    pub(crate) fn replicates(&self) -> bool {
        self.membership.is_some() && !self.is_rebuilding
    }

    /// The state after one more entry.
    pub(crate) fn after_entry(self) -> Self {
        Self { head: LogId { tenure: self.tenure, number: self.head.number + 1 }, ..self }
    }
}

/// The point just after a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// The number of the record's file.
    pub(crate) file: u64,
    /// The offset of the record's header in that file.
    pub(crate) start: u64,
    /// The offset of the record's end.
    pub(crate) offset: u64,
    /// The record's sequence number.
    pub(crate) sequence: u64,
    /// The record's checksum, which the next record repeats.
    pub(crate) checksum: u64,
    pub(crate) state: LogState,
}

impl Cursor {
    /// The point before the first record of a new log, which will be in file 1.
    pub(crate) fn origin() -> Self {
        Self { file: 0, start: 0, offset: 0, sequence: 0, checksum: 0, state: LogState::default() }
    }
}
