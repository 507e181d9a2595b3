//! What an operator is told of retiring, trimming and repairing.

use tidepost_wire::{ServerName, StreamRef};

/// What one call has moved to the archive.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retired {
    pub records: u64,
    /// Each is for one batch of deltas.
    pub receipts: u64,
}

/// What a trim did, or would do.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    pub records: u64,
    /// The followers that have yet to take some of them. Unless it was forced, nothing was then removed.
    pub needed_by: Vec<ServerName>,
}

/// A stream that is over its limit, and cannot be trimmed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeldTrim {
    pub stream: StreamRef,
    /// The follower that needs what would go. With none, that is damaged, and waits for a repair.
    pub follower: Option<ServerName>,
}

/// Why a repair could not be made. What it had mended stays so.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RepairError {
    #[error("{0} is not a peer; `tidepost peer list` names them")]
    NotAPeer(ServerName),
    #[error("a copy can be repaired only from its host, {0}")]
    NotItsHost(ServerName),
    #[error("there is no link to {0}; see `tidepost status`, and repair again once it is up")]
    NoLink(ServerName),
    #[error("{0} has no copy of the stream, or does not grant it; name another peer, or give --accept-loss")]
    NoCopy(ServerName),
    #[error("another repair is under way; wait for it")]
    Busy,
    #[error("the host must apply its queue first, and is paused or recovering; see `tidepost status`")]
    NotApplying,
    #[error("a broken copy cannot go on by itself; repair it --from its host, or run `tidepost repair --from` there")]
    BrokenCopy,
}
