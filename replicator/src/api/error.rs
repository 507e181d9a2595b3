//! The error of every call to a node (one running server) or to a member of a cluster.
//!
//! An error is not a verdict on a write. A write that this server does not accept gets a `Refusal`,
//! and one that cannot commit to its stream gets a `Rejection`. What matters most to a caller is
//! whether the request may have been carried out all the same, so the variants say that.

use tidepost_queues::StoreError;
use tidepost_wire::{BundleError, StreamRef};

use super::upkeep::RepairError;

/// Why a node could not do what it was asked.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The data directory could not be opened or read, or what was asked for is gone or damaged.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The node has stopped. The request may or may not have been carried out.
    #[error("the server has stopped; try again once it runs")]
    Stopped,
    /// The disk failed, for this cause. The request may or may not have been carried out.
    #[error("the disk failed during the request, so its outcome is unknown: {0}")]
    Interrupted(String),
    /// This member is no longer the coordinator. The request may or may not have been carried out.
    #[error("this member has ceased to be its cluster's coordinator; try again at the new one")]
    Deposed,
    /// The disk is full or has failed, and the request was not carried out. The node keeps trying
    /// to open its data again.
    #[error("the server cannot use its disk just now, so nothing was done: {cause}")]
    Unavailable { cause: String, disk_full: bool },
    /// The history of this stream was removed or replaced while it was being read.
    #[error("{0}, or its copy here, was deleted or repaired during the read; read it anew")]
    Forgotten(StreamRef),
    /// The feed cannot go on from that cursor without missing records.
    #[error(
        "that cursor is of another server's feed, or a restore, a trim or a repair has taken away records \
         that lay ahead of it; start again with none"
    )]
    VoidCursor,
    /// This stream has no `Apply` state on this server.
    #[error(
        "{0} has no state here: it does not exist, is not copied here, or was created with no Apply"
    )]
    NoState(StreamRef),
    /// The stream's state reflects its records only through `version`.
    #[error(
        "the state of {stream} stands at version {version}, short of its records; it catches up after a \
         start with an Apply of the stream's name that takes them"
    )]
    StateBehind { stream: StreamRef, version: u64 },
    /// A repair could not be made.
    #[error(transparent)]
    Repair(#[from] RepairError),
    /// The request was declined, and nothing was done. The text gives the cause and the remedy.
    #[error("{0}")]
    Declined(String),
    /// The bundle that is being imported cannot be used.
    #[error(transparent)]
    Bundle(#[from] BundleError),
}
