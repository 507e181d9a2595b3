//! The optional features of a link, the connection between two peers, and the values with which
//! they are negotiated. Each end sends an [`Introduction`], and may then use only the features that
//! both offered. The types for detecting twins, which are two running copies of one server's
//! directory, are here too.
//!
//! To add a capability:
//!
//! 1. Give it the next bit in [`Capabilities`], and a row in docs/wire-format.md.
//! 2. Put its frames at the end of [`Frame`](crate::Frame), and list them in
//!    [`Frame::needs`](crate::Frame::needs).
//! 3. Send them only on a link whose capabilities contain it.
//!
//! The capability is then offered to peers, shown in the status, and switched off at random in the
//! simulator.

use serde::{Deserialize, Serialize};

use crate::base::id::Timestamp;

/// A set of capabilities. A link has those that both of its ends offer, so the bits of later
/// releases drop out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities(u64);

// A bit that has been released never gets another meaning.
bitflags::bitflags! {
    impl Capabilities: u64 {
        /// Tells two running copies of one server from a server that has restarted.
        const TWINS = 1 << 0;
        /// Lets a host ask whether it has had all of a peer's writes and reads, before an idle
        /// stream expires.
        const FLUSH = 1 << 1;
        /// Lets runs and kept batches have erased deltas, and lets a host tell an origin which of
        /// its deltas to erase.
        const ERASE = 1 << 2;
        /// Lets a server say what it has no room for, and lets deletes reach its full disk.
        const ROOM = 1 << 3;
        /// Lets an answer say how old its history is, so that retention rules count from the
        /// commit and not from the recovery.
        const AGES = 1 << 4;
        /// Lets a server keep its record of revocations at its peer, and get it back.
        const DEPOSITS = 1 << 5;
    }
}

impl Capabilities {
    /// The names that users see, such as `twins`.
    pub fn names(self) -> Vec<String> {
        self.iter_names().map(|(name, _)| name.to_lowercase()).collect()
    }
}

/// What each end of a `tidepost/2` connection says before its hello, the handshake frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    /// All the capabilities that the sender offers.
    pub capabilities: Capabilities,
    pub instance: Instance,
    /// The sender's cluster epoch, equal to that in its hello.
    pub epoch: u64,
    /// The longest that the sender waits between two dials.
    pub redial_max_ms: u64,
}

/// A server process from one start to its end. Two copies of one directory share a name and a key,
/// but never an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    /// A random number, drawn at the start.
    #[serde(with = "postcard::fixint::be")]
    pub id: u64,
    /// The time of the start on the server's own wall clock. It is only shown to operators.
    pub started_at: Timestamp,
}

/// One of two running copies of a server, as a peer sees it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Twin {
    pub instance: Instance,
    /// The network address from which the copy is connected.
    pub address: String,
}

/// Two running copies of one server that have both connected to a peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Twins {
    /// The copy that keeps the link.
    pub linked: Twin,
    /// The copy whose connections are refused.
    pub refused: Twin,
    /// The refused copy counts as gone if it has not connected again after this long.
    pub valid_for_ms: u64,
}
