//! The frames with which a cluster's coordinator replicates its journal to the other members.
//!
//! A cluster is one logical server on several machines, its members, and the coordinator is their
//! leader. The journal is a log of storage transactions. A tenure is one coordinator's time in
//! office, like a term in Raft, and its epoch is its number. The coordinator dials and sends
//! [`MemberFrame::Lead`]. The member answers [`MemberFrame::Follow`], and is then sent what it
//! lacks: entries if their journals overlap, and otherwise a snapshot first. Each frame is a
//! big-endian `u32` length and then postcard. Released frames never change. This module only
//! encodes and decodes.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::epoch_index::{EpochIndex, LogId, Tenure};
use super::role::{DiskId, RosterEntry};
use crate::base::codec::{Malformed, read_framed, write_framed};
use crate::base::name::MemberName;

/// The versions of the protocol between members, newest first, as TLS negotiates them (ALPN).
///
/// The number is the format of the entries and snapshots that the frames carry. Members keep
/// entries as they come, so all members of a cluster must have the same format.
pub const MEMBER_PROTOCOLS: &[&[u8]] = &[b"tidepost-member/2"];

/// Consecutive journal entries, all numbered in one tenure.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entries {
    /// The entry before the first. The receiver discards any other entries that follow it in its
    /// journal.
    pub after: LogId,
    pub tenure: Tenure,
    /// One encoded transaction for each entry.
    pub bodies: Vec<Bytes>,
}

impl Entries {
    /// The id of the last entry.
    pub fn last(&self) -> LogId {
        LogId {
            tenure: self.tenure,
            number: self.after.number.saturating_add(self.bodies.len() as u64),
        }
    }

    /// The total size of the bodies.
    pub fn bytes(&self) -> u64 {
        self.bodies.iter().map(|body| body.len() as u64).sum()
    }
}

/// What a member's disk holds. All of it is synced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberDisk {
    pub disk: DiskId,
    /// The ids of the entries in the member's journal.
    pub epochs: EpochIndex,
    /// The last entry that the member knows to be committed. Absent while the member has no whole
    /// store.
    pub committed: Option<LogId>,
}

/// The random id of one snapshot of a coordinator's store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SnapshotId(pub u64);

/// One frame between members.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberFrame {
    /// The coordinator's first frame, which asks the member `to` to follow it in this tenure.
    Lead {
        from: MemberName,
        tenure: Tenure,
        to: MemberName,
        /// The id that the cluster's list of members has for the data directory that joined as
        /// `to`.
        seat: u64,
    },
    /// The member has synced its promise to take nothing from an older epoch. The member sends this
    /// again after a snapshot.
    Follow(MemberDisk),
    /// The member refuses, because it has given its promise to this newer tenure.
    Outranked(Tenure),
    /// The sender refuses to be led or joined, for this reason.
    Refused(String),
    /// Entries for the member to append to its journal.
    Entries(Entries),
    /// The coordinator's sign of life, with how far the journal is committed.
    Heartbeat {
        /// The coordinator's monotonic clock, to be echoed.
        clock_us: u64,
        /// The commit point: the member may apply its journal through this entry.
        committed: u64,
        /// No member needs the entries through this one, so they may be discarded.
        discardable: u64,
    },
    /// The member's cumulative progress.
    Ack {
        /// The last entry that came on this connection and is synced, or 0.
        synced: u64,
        /// The number of chunks of the present snapshot that came on this connection and are
        /// stored.
        chunks: u64,
        /// The clock of the last heartbeat that the member received.
        clock_us: Option<u64>,
    },
    /// A snapshot follows. If the member has diverged, its store may hold something that no other
    /// does.
    Rebuild { has_diverged: bool },
    /// The next encoded chunk of the snapshot.
    Chunk(Bytes),
    /// The snapshot is complete, and holds the journal's effects through this entry.
    Rebuilt(LogId),
    /// A machine presents its invite. This is the only frame that is accepted from a key other than
    /// the cluster's.
    Join { member: MemberName, secret: [u8; 16], entry: RosterEntry },
    /// The answer to a valid `Join`.
    Welcome {
        /// The cluster's secret key, as PEM.
        key: String,
        /// The server's configuration file.
        config: Bytes,
        /// The server's key file.
        server_key: Bytes,
        /// The server's admin token file.
        admin_token: Bytes,
    },
    /// A place in a snapshot. The coordinator sends this after `Rebuild`, to give the snapshot its
    /// id. A member that holds part of one sends it before `Follow`, and may then be sent the rest.
    SnapshotAt { id: SnapshotId, chunks: u64 },
    /// Either end asks for a payload that is damaged in its store. `extent` is the payload's
    /// address and checksum, as a row has them.
    WantPayload { extent: Bytes },
    /// The answer to `WantPayload`, with the bytes if the sender has them sound.
    Payload { extent: Bytes, bytes: Option<Bytes> },
    /// The secret key, as PEM, that is to replace the cluster's once every member has it.
    NextKey(String),
    /// The member has synced the next key, whose public half this is.
    HasKey(String),
}

impl MemberFrame {
    /// The most bytes in a frame between members. A frame has to hold the largest transaction.
    pub const BYTES: usize = 1 << 30;
    /// The most bytes in a frame from a machine that is not yet a member.
    pub const JOIN_BYTES: usize = 4096;

    /// Appends the frame, with its length.
    pub fn write_to(&self, buffer: &mut Vec<u8>) {
        write_framed(self, buffer);
    }

    /// Removes the first frame from `buffer`. Returns `None` if the frame is incomplete.
    pub fn read_from(buffer: &mut BytesMut, most_bytes: usize) -> Result<Option<Self>, Malformed> {
        read_framed(buffer, most_bytes, "a frame is longer than the limit")
    }
}
