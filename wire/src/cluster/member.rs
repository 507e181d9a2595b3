//! What the members of a cluster say to each other. Frames are laid out as those of a link are.
//!
//! The coordinator dials. It says [`MemberFrame::Lead`], hears [`MemberFrame::Follow`], and then sends what the
//! member lacks: entries if their journals overlap, and otherwise a snapshot first.

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::epoch_index::{EpochIndex, LogId};
use super::role::{DiskId, RosterEntry, Tenure};
use crate::base::codec::{Malformed, read_framed, write_framed};
use crate::base::name::MemberName;

/// The versions of the protocol between members, newest first, as TLS negotiates them (ALPN).
///
/// They have the same frames. The number is the newest format of entries and snapshots that both ends read. So a member
/// follows a coordinator of any of these versions, and a coordinator feeds only members of the first.
pub const MEMBER_PROTOCOLS: &[&[u8]] = &[b"tidepost-member/2", b"tidepost-member/1"];

/// Transactions that follow one another, all numbered in one tenure.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entries {
    /// The entry before the first. Whatever else follows it in the receiver's journal is void.
    pub after: LogId,
    pub tenure: Tenure,
    pub bodies: Vec<Bytes>,
}

impl Entries {
    pub fn last(&self) -> LogId {
        LogId { tenure: self.tenure, number: self.after.number.saturating_add(self.bodies.len() as u64) }
    }

    pub fn bytes(&self) -> u64 {
        self.bodies.iter().map(|body| body.len() as u64).sum()
    }
}

/// What a member's disk holds. All of it is synced.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberDisk {
    pub disk: DiskId,
    pub outline: EpochIndex,
    /// The last entry that it knows to have been acknowledged. It has none while it has no whole store.
    pub cleared: Option<LogId>,
}

/// One thing said between members.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberFrame {
    Lead {
        from: MemberName,
        tenure: Tenure,
        to: MemberName,
        seat: u64,
    },
    /// The member has synced its promise to take nothing from an older epoch. It is said again after a snapshot.
    Follow(MemberDisk),
    /// The member has given its promise to this newer tenure.
    Outranked(Tenure),
    Refused(String),
    Entries(Entries),
    Heartbeat {
        /// The coordinator's monotonic clock, to be echoed.
        clock_us: u64,
        /// The member may apply its journal through here.
        cleared: u64,
        /// No member needs an entry through here.
        spare: u64,
    },
    Ack {
        /// The last entry that came on this connection and is synced, or 0.
        synced: u64,
        /// The parts of the present snapshot that it has stored.
        parts: u64,
        clock_us: Option<u64>,
    },
    /// A snapshot follows. If the member has diverged, its store may hold something that no other does.
    Rebuild {
        has_diverged: bool,
    },
    Chunk(Bytes),
    /// The snapshot is whole, and stands at this entry.
    Rebuilt(LogId),
    /// The only frame that is taken from a key other than the cluster's.
    Join {
        member: MemberName,
        secret: [u8; 16],
        entry: RosterEntry,
    },
    /// The cluster's secret key as PEM, and the server's configuration, key and admin token.
    Welcome {
        key: String,
        files: [Bytes; 3],
    },
}

impl MemberFrame {
    /// The limit between members, which has to take the largest transaction.
    pub const BYTES: usize = 1 << 30;
    /// The limit for what a stranger says.
    pub const JOIN_BYTES: usize = 4096;

    /// Appends the frame, with its length.
    pub fn write_to(&self, buffer: &mut Vec<u8>) {
        write_framed(self, buffer);
    }

    /// Takes the first frame out of `buffer`, once all of it is there.
    pub fn read_from(buffer: &mut BytesMut, most_bytes: usize) -> Result<Option<Self>, Malformed> {
        read_framed(buffer, most_bytes, "a frame is longer than the limit")
    }
}
