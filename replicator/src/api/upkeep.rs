//! The results of an operator's work on a stream's stored records: *retiring* old ones, which moves
//! them from the database to archive files; *trimming*, which deletes the oldest on this server;
//! and *repairing* damaged or conflicting ones from another server.
//!
//! A stream's *host* is the server that orders its writes, and a *follower* keeps a copy. The
//! protocol makes these values, and `Node::retire`, `Node::trim`, `Node::repair` and the status
//! return them. They are plain data.

use tidepost_wire::{ServerName, StreamRef};

/// What one call to [`Node::retire`](crate::Node::retire) has moved to the archive.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retired {
    /// The number of records.
    pub records: u64,
    /// The number of receipts. One receipt covers a batch of deltas.
    pub receipts: u64,
}

/// What a trim did, or would do.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// The number of records that the trim covers.
    pub records: u64,
    /// The followers that have yet to take some of those records. If there are any, nothing was
    /// removed unless the trim was forced.
    pub needed_by: Vec<ServerName>,
}

/// A stream that is over its retention limit, and cannot be trimmed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeldTrim {
    /// The stream's name and host.
    pub stream: StreamRef,
    /// The follower that still needs the records. If it is `None`, the records are damaged and wait
    /// for a repair.
    pub follower: Option<ServerName>,
}

/// Streams hosted here that take no more records, because too much of them cannot be trimmed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FullStreams {
    /// The first hundred of the streams.
    pub streams: Vec<StreamRef>,
    /// The follower that still needs the records. If it is `None`, the oldest records are damaged
    /// and wait for a repair.
    pub follower: Option<ServerName>,
    /// How much the retention rules would trim from all of the streams.
    pub bytes: u64,
    /// The limit [`untrimmed_bytes`](crate::Settings::untrimmed_bytes) that is in force.
    pub limit_bytes: u64,
}

/// Why a repair could not be made. Whatever it had already mended stays mended.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RepairError {
    /// The server to repair from is not a peer.
    #[error("{0} is not a peer; `tidepost peer list` names them")]
    NotAPeer(ServerName),
    /// The stream is a copy, and can be repaired only from this server, its host.
    #[error("a copy can be repaired only from its host, {0}")]
    NotItsHost(ServerName),
    /// There is no link to the server to repair from.
    #[error("there is no link to {0}; see `tidepost status`, and repair again once it is up")]
    NoLink(ServerName),
    /// The server to repair from has no copy of the stream, or does not grant it.
    #[error(
        "{0} has no copy of the stream, or does not grant it; name another peer, or give \
         --accept-loss; a broken copy of a stream that its host has lost can only be read, and \
         then discarded with `tidepost forget`"
    )]
    NoCopy(ServerName),
    /// The server to repair from is reached through relays or bundles, and has not answered yet.
    /// The repair is on disk, and [`PeerStatus::repairs`](crate::PeerStatus::repairs) lists it.
    #[error(
        "the repair waits for {0} to answer through a relay or a bundle, and goes on by itself; \
         `tidepost status` shows it"
    )]
    Pending(ServerName),
    /// A repair through relays or bundles has ended for this reason, which names the remedy.
    #[error("{0}")]
    Failed(String),
    /// The stream's host has no link, and runs a release that answers a repair only over one.
    #[error(
        "{0} runs release 0.1.0, which repairs a copy only over a direct link; upgrade it, or save \
         what `tidepost read` gives and run `tidepost forget`"
    )]
    NeedsUpgrade(ServerName),
    /// Another repair is under way.
    #[error("another repair is under way; wait for it")]
    Busy,
    /// The host is paused or recovering, and so cannot apply its inbound queue first.
    #[error(
        "the host must apply its queue first, and is paused or recovering; see `tidepost status`"
    )]
    NotApplying,
    /// The stream is a copy whose history conflicts with its host's, and no server to repair from
    /// was named. Only a host can go on with its own history.
    #[error(
        "a broken copy cannot go on by itself; repair it --from its host, or run `tidepost repair --from` there"
    )]
    BrokenCopy,
}
