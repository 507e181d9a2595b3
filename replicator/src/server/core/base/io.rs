//! The messages between a server's protocol, the *core*, and the *driver* that runs it.
//!
//! The driver (the server's runtime, or the simulator) owns the sockets, the disk writer and the
//! clocks. It gives the core each [`Input`] together with the time, [`Now`], and performs the
//! [`Action`]s that come back, in order. Disk writes are not actions: the driver fetches each
//! commit with `Core::take_commit`, writes it, and answers with [`Input::Synced`]. These types are
//! plain data, so a simulation can be replayed.
//!
//! A request carries a [`Ticket`] and gets one [`Reply`] under that ticket. Every reply except the
//! refusal of a write waits until all that was written before it is on disk. An input with no
//! ticket has no reply, and a driver that needs to know that it is on disk follows it with an
//! [`Input::Barrier`].
//!
//! A *delta* is one write to one stream, and its *receipt* tells a client how far it has come. A
//! *dead letter* is an accepted delta that did not commit, and is kept for an operator.

use std::time::Duration;

use tidepost_queues::{CommitNumber, DiskSpace, Durable, Fault, Flaw, ServerFiles, Uptime};
use tidepost_wire::{
    BundleError, BundleId, Capabilities, DeltaId, Frame, Grants, Hash, Lineage, Place, Position,
    PublicKey, Replacement, SealedPart, SecretKey, ServerName, StreamRef, StreamState, Timestamp,
};

use crate::api::{
    Amended, Amendment, Event, Exported, Imported, PeerSettings, Receipt, Refusal, RepairError,
    Retired, Settings, Submission, Trimmed,
};

/// The time on each of the machine's clocks. From these the core derives its steady clock, on which
/// it measures stored ages.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// The monotonic clock, counted from any fixed moment. Every timer uses it.
    pub elapsed: Duration,
    /// The wall clock, which may be stepped at any moment and by any amount.
    pub wall: Timestamp,
    /// The time since the machine booted, or `None` on a system that does not report it. The
    /// reading may be up to [`UPTIME_AGE`](super::UPTIME_AGE) old.
    pub uptime: Option<Uptime>,
}

/// Names one connection. The driver chooses the number, and never gives one core the same number
/// for two connections.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// Names one request, so that its [`Reply`] can be matched to it. The driver chooses the number,
/// and never gives one core the same number for two requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// A connection whose TLS handshake has finished.
#[derive(Debug)]
pub struct Connected {
    pub connection: ConnectionId,
    /// The key that the other end has proved it holds.
    pub key: PublicKey,
    /// The other end's address, which is only shown to operators.
    pub address: String,
    /// The peer that this server dialled, or `None` if the other end dialled.
    pub dialled: Option<ServerName>,
    /// The capabilities for this server to offer, or `None` under the protocol `tidepost/1`, which
    /// does not negotiate any.
    pub offer: Option<Capabilities>,
}

/// Something that has happened, or that an application or an operator asks for.
#[derive(Debug)]
pub enum Input {
    /// Submits writes that are accepted together and in this order, or refused together. Each
    /// ticket gets a [`Reply::Receipt`] or a [`Reply::Refused`].
    Submit(Vec<(Ticket, Submission)>),
    /// Asks for a delta's receipt, and waits up to this long for the delta to have an outcome. The
    /// reply is [`Reply::Receipt`], [`Reply::Archived`] or [`Reply::Unknown`].
    Watch(Ticket, DeltaId, Duration),
    /// Asks for a [`Reply::Synced`] once all that has been written so far is on disk.
    Barrier(Ticket),
    /// Says that nobody waits for this ticket's reply any more. A repair or an export under the
    /// ticket ends, and a write that was accepted stays queued. The reply may still come.
    Cancel(Ticket),
    /// Replaces the operator's settings, and applies them.
    Configure(Box<Settings>),
    /// Makes the server sign with this key from now on. The key must be in the key file already.
    Rekey(Box<SecretKey>),
    /// Copies the contents of `tidepost.toml`, `server.key` and `admin.token` into the database, so
    /// that they are replicated to the other members of the server's cluster.
    Share(ServerFiles),
    /// Opens an invite, with which one server may become a peer. The reply is [`Reply::Synced`],
    /// [`Reply::Replacing`] or [`Reply::Declined`].
    Invite {
        ticket: Ticket,
        /// The id of the join request that the guest will present.
        id: Hash,
        /// The name under which the guest becomes a peer.
        guest: ServerName,
        grants: Grants,
        valid_for: Duration,
        /// Whether the guest is to take the place of the peer of that name, whose grants then stay.
        replaces: bool,
    },
    /// Makes this server the replacement that the invite with this id describes, which begins a
    /// recovery. The same invite a second time changes nothing.
    Replace { id: Hash, inviter: ServerName, replacement: Box<Replacement> },
    /// Removes a peer that joined by an invite and that the settings do not name.
    Dismiss(ServerName),
    /// Begins a bundle, which is a file of replication traffic for one peer. The reply is
    /// [`Reply::Exported`] or [`Reply::Declined`].
    Export {
        /// Also names the export in later inputs, until it is cancelled.
        ticket: Ticket,
        peer: ServerName,
        /// Whether to include even what the peer is known to have.
        all: bool,
        /// The limit on the bundle's size. Its first item is included even if it is larger.
        most_bytes: u64,
    },
    /// Asks, under the first ticket, for the next part of the export that the second one names. The
    /// reply is [`Reply::Exported`], or [`Reply::Unknown`] if that export has ended or the server
    /// may not write.
    ExportMore(Ticket, Ticket),
    /// Imports one part of a bundle. The label is `None` for the first part, and for later parts is
    /// the one in the first part's [`Reply::Imported`].
    Import(Ticket, Option<BundleId>, SealedPart),
    /// Stops (`true`) or resumes (`false`) the applying of deltas. They are still queued and acked.
    Pause(bool),
    /// Records that the dead letters numbered below this have been reported to an operator: the
    /// letters for one host, or with `None` those for all hosts.
    Reported(Option<ServerName>, u64),
    /// Ends the wait before the next dial or resend: to one peer, or with `None` to all peers.
    Retry(Option<ServerName>),
    /// Gives up some of what is queued for a server that is no longer a peer. The reply is
    /// [`Reply::Again`] until nothing is left, and then [`Reply::Synced`].
    Abandon(Ticket, ServerName),
    /// Closes a peer's link and keeps it closed across restarts (`true`), or lets it open again.
    Hold(ServerName, bool),
    /// Drops or requeues the first of these deltas, as many as fit in one transaction. The reply is
    /// [`Reply::Amended`].
    Amend {
        ticket: Ticket,
        amendment: Amendment,
        ids: Vec<DeltaId>,
        /// Whether only to report what would be done.
        dry_run: bool,
    },
    /// Deletes the local copy of a stream that is hosted elsewhere. The reply is [`Reply::Synced`],
    /// once the copy is gone.
    Forget(Ticket, StreamRef),
    /// Applies the retention rules, and moves to the archive all history and receipts that may go
    /// there, however few. The reply is [`Reply::Retired`], or [`Reply::Refused`] on a full disk.
    Retire(Ticket),
    /// Removes a stream's oldest records from this server. The reply is [`Reply::Trimmed`].
    Trim {
        ticket: Ticket,
        stream: StreamRef,
        /// The last version to remove.
        through: u64,
        /// Whether to remove the records even if a follower has yet to copy them.
        force: bool,
        /// Whether only to report what would be removed.
        dry_run: bool,
    },
    /// Fetches a stream's damaged ranges again from a peer, and adopts that peer's history if the
    /// stream has forked. The reply is [`Reply::Repaired`] or [`Reply::Cut`], or [`Reply::Refused`]
    /// on a full disk.
    Repair {
        ticket: Ticket,
        stream: StreamRef,
        /// The peer to fetch from. With `None`, the damaged ranges are given up and become gaps.
        from: Option<ServerName>,
        /// The damaged ranges, as a check of the store found them.
        faults: Vec<Fault>,
    },
    /// Replaces the damaged ranges of a stream with the same history from a peer. Unlike a repair,
    /// it leaves a broken stream as it is.
    Mend { ticket: Ticket, stream: StreamRef, from: ServerName, faults: Vec<Fault> },
    /// Writes off damaged data. Each [`Flaw`] names an item that a check of the store could not
    /// read. Only receipts and kept deltas (settled ones, kept in case their host loses data) are
    /// written off, and other flaws are ignored.
    GiveUp(Vec<Flaw>),
    /// Makes a recovery from data loss stop waiting for the peers that have no link.
    FinishRecovery,
    /// Says that a stream which expires when idle has been read here, which extends its life.
    Renew(StreamRef),
    /// Gives the disk's size and free space. The driver sends this right after the
    /// [`Input::Synced`] of a large commit, and periodically besides.
    Disk(DiskSpace),
    /// Makes a commit due that carries no outcome of a later write.
    CommitNow,
    /// Answers all who wait, ends the links and records a clean exit. The driver goes on until
    /// `Core::has_stopped` is true.
    Stop,
    /// Proves that a commit from `Core::take_commit` is on disk.
    Synced(Durable<CommitNumber>),
    /// A connection has been made under a key that the driver takes for a peer's.
    Connected(Box<Connected>),
    /// A connection has been made under a key that is no peer's, or only to present an invite. The
    /// driver has sent this server's lineage (its signed chain of keys) on it. The core sends one
    /// answer and closes it.
    Stranger {
        connection: ConnectionId,
        /// The key that the other end has proved it holds.
        key: Box<PublicKey>,
        /// The first frame from the other end, if one came.
        frame: Option<Frame>,
    },
    /// An [`Action::Dial`] has ended without a connection.
    DialFailed {
        peer: ServerName,
        /// The reason, in words for an operator.
        cause: String,
    },
    /// Bytes have arrived and completed these frames. An empty list still shows that the peer is
    /// alive.
    Received(ConnectionId, Vec<Frame>),
    /// Bytes have arrived that do not decode as a frame.
    Garbled(ConnectionId, tidepost_wire::Malformed),
    /// A connection has ended.
    Disconnected {
        connection: ConnectionId,
        /// The reason, in words for an operator.
        cause: String,
    },
}

/// Something for the driver to do. Actions must be performed in the order in which they come.
#[derive(Debug)]
pub enum Action {
    /// Dials a peer. The driver answers with one [`Input::Connected`] or [`Input::DialFailed`].
    Dial(ServerName, Box<PeerSettings>),
    /// Sends a frame, after those sent earlier on the connection.
    Send(ConnectionId, Frame),
    /// Closes a connection, after sending the frames that are still queued for it.
    Close(ConnectionId),
    /// Gives the settings that the server now runs with, which include invited peers and rotated
    /// keys, and this server's lineage (its signed chain of keys). The driver needs both for
    /// handshakes.
    Configured(Box<Settings>, Lineage),
    /// Answers the request with this ticket.
    Reply(Ticket, Reply),
    /// Gives an event to the logs and metrics.
    Report(Event),
    /// Wakes the readers of these streams, whose changes are on disk.
    Changed(Vec<Changed>),
}

/// A stream that has changed.
#[derive(Debug)]
pub struct Changed {
    pub stream: StreamRef,
    /// The position of the run (consecutive deltas for the stream) that has committed, and the
    /// stream's state after that run. It is `None` for any other change, such as a trim.
    pub newest: Option<(Position, StreamState)>,
}

/// The answer to a request. Each [`Input`] says which of these it may get.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    /// Tells how far a delta has come.
    Receipt(Receipt),
    /// The request was refused, for a reason that a program can act on.
    Refused(Refusal),
    /// To an [`Input::Watch`], this says that the server has no receipt with that id. To another
    /// request it says that the request does not apply, usually because the server is stopping or
    /// was opened only to report.
    Unknown,
    /// The request has been carried out, and its writes are on disk.
    Synced,
    /// Part of the work is done and on disk. Repeating the request does more.
    Again,
    /// Nothing was done, for this reason, which is in words for an operator.
    Declined(String),
    /// An invite to replace a peer is open, and this is what it must tell the guest.
    Replacing(Box<Replacement>),
    /// Gives the next part of a bundle.
    Exported {
        /// The bytes to append to the bundle's file.
        bytes: bytes::Bytes,
        /// The totals of the bundle so far.
        exported: Exported,
        is_last: bool,
    },
    /// Gives the bundle's label and what was imported from it, or why a part was refused.
    Imported(Result<(BundleId, Imported), BundleError>),
    /// Gives one result for each delta that was reached, in the order of the request.
    Amended(Vec<Amended>),
    /// The receipt is in the archive, which is slow to read. The driver fetches it on another
    /// thread, with `read_receipt`.
    Archived,
    /// Tells how much was moved to the archive.
    Retired(Retired),
    /// Tells what a trim removed or would remove.
    Trimmed(Trimmed),
    /// A repair has discarded the local branch of a forked stream, and the driver must request the
    /// repair again. The peer's history ends at this place.
    Cut(Place),
    /// A repair has ended. On success it gives the place that the stream will now reach by ordinary
    /// replication.
    Repaired(Result<Place, RepairError>),
}
