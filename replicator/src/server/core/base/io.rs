//! All that goes into the protocol and comes out of it.

use std::time::Duration;

use tidepost_queues::{CommitNumber, Durable, Fault, Flaw, ServerFiles, Uptime};
use tidepost_wire::{
    BundleError, Capabilities, DeltaId, Frame, Grants, Hash, Label, Lineage, Place, Position, PublicKey, SealedPart,
    SecretKey, ServerName, StreamRef, StreamState, Timestamp,
};

use crate::api::{
    Amended, Amendment, Event, Exported, Imported, PeerSettings, Receipt, Refusal, RepairError, Retired, Settings,
    Submission, Trimmed,
};

/// The time, on each of the machine's clocks. Ages are measured on the steady clock, which the core makes of these.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// The monotonic clock, from any start. Every timer uses it.
    pub elapsed: Duration,
    /// It may be stepped at any moment, by any amount.
    pub wall: Timestamp,
    /// `None` on a system that does not tell. It may be up to [`UPTIME_AGE`](super::UPTIME_AGE) old.
    pub uptime: Option<Uptime>,
}

/// One connection, as the driver numbers them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// One request that will get one [`Reply`], as the driver numbers them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// A connection whose TLS handshake has finished.
#[derive(Debug)]
pub struct Connected {
    pub connection: ConnectionId,
    /// The other end has proved that it holds this key.
    pub key: PublicKey,
    /// The other end's address. It is only shown to operators.
    pub address: String,
    /// The peer that this server dialled, if it did.
    pub dialled: Option<ServerName>,
    /// The capabilities for this server to offer. It is `None` under `tidepost/1`, which has no introductions.
    pub offer: Option<Capabilities>,
}

/// Something that happened, or that is asked for.
#[derive(Debug)]
pub enum Input {
    /// Deltas that are accepted together and in this order, or refused together.
    Submit(Vec<(Ticket, Submission)>),
    /// Asks for a receipt, and waits this long for the delta to be settled.
    Watch(Ticket, DeltaId, Duration),
    /// Asks to be told once all that has been seen so far is on disk.
    Barrier(Ticket),
    /// Nobody is waiting for this reply any more.
    Cancel(Ticket),
    Configure(Box<Settings>),
    /// Signs with this key from now on. It is in the key file already.
    Rekey(Box<SecretKey>),
    /// Keeps the server's files where the other members of its cluster find them.
    Share(ServerFiles),
    /// Lets this server join, once, by the request with this id.
    Invite {
        ticket: Ticket,
        id: Hash,
        guest: ServerName,
        grants: Grants,
        valid_for: Duration,
    },
    /// Removes a peer that has joined and that the settings do not name.
    Dismiss(ServerName),
    /// Begins a bundle, which this ticket names from then on.
    Export {
        ticket: Ticket,
        peer: ServerName,
        all: bool,
        most_bytes: u64,
    },
    /// Asks for the next part of the bundle that the second ticket names.
    ExportMore(Ticket, Ticket),
    /// A part of a bundle, with the label that its first part gave.
    Import(Ticket, Option<Label>, SealedPart),
    Pause(bool),
    /// The dead letters with numbers below this one have been reported, those of one host or of all.
    Reported(Option<ServerName>, u64),
    /// Ends the waits for the next dial and the next resend: of one peer, or of all.
    Retry(Option<ServerName>),
    /// Gives up some of what is queued for a server that is no longer a peer.
    Abandon(Ticket, ServerName),
    /// Closes a peer's link and keeps it closed, across restarts too, or ends that.
    Hold(ServerName, bool),
    /// Drops or requeues the first of these deltas, as many as one transaction takes.
    Amend {
        ticket: Ticket,
        amendment: Amendment,
        ids: Vec<DeltaId>,
        dry_run: bool,
    },
    /// Deletes the copy of a stream that is hosted elsewhere.
    Forget(Ticket, StreamRef),
    /// Applies the retention rules and retires all that may be, however little.
    Retire(Ticket),
    /// Removes a stream's records through a version.
    Trim {
        ticket: Ticket,
        stream: StreamRef,
        through: u64,
        force: bool,
        dry_run: bool,
    },
    /// Mends these faults of a stream from a peer, and takes that peer's history if the stream is broken. With no
    /// peer, it gives them up.
    Repair {
        ticket: Ticket,
        stream: StreamRef,
        from: Option<ServerName>,
        faults: Vec<Fault>,
    },
    /// Stops counting on these, if they are spare.
    GiveUp(Vec<Flaw>),
    /// Ends the wait of a recovery for the peers that have no link.
    FinishRecovery,
    /// A stream that expires when idle has been read here.
    Renew(StreamRef),
    /// The free bytes on the disk. To be given right after the [`Input::Synced`] of a large commit, and now and then besides.
    DiskFree(u64),
    /// Answers whoever waits, ends the links and records a clean exit.
    Stop,
    /// A commit is on disk.
    Synced(Durable<CommitNumber>),
    Connected(Box<Connected>),
    /// A connection whose key is no peer's, or that only presents an invite, with the first frame if one
    /// came. Our lineage has been sent on it. It is answered and closed.
    Stranger {
        connection: ConnectionId,
        key: Box<PublicKey>,
        frame: Option<Frame>,
    },
    DialFailed {
        peer: ServerName,
        cause: String,
    },
    /// Bytes arrived, and completed these frames. There may be none.
    Received(ConnectionId, Vec<Frame>),
    /// Bytes arrived that are no frame.
    Garbled(ConnectionId, tidepost_wire::Malformed),
    Disconnected {
        connection: ConnectionId,
        cause: String,
    },
}

/// Something for the driver to do.
#[derive(Debug)]
pub enum Action {
    /// To be answered with one [`Input::Connected`] or [`Input::DialFailed`].
    Dial(ServerName, Box<PeerSettings>),
    Send(ConnectionId, Frame),
    /// Sends what is left, and closes.
    Close(ConnectionId),
    /// The settings that are now in force, with joins and rotations, and our own lineage.
    Configured(Box<Settings>, Lineage),
    Reply(Ticket, Reply),
    Report(Event),
    /// Wakes the readers of these streams, whose changes are on disk.
    Changed(Vec<Changed>),
}

/// A stream that has changed.
#[derive(Debug)]
pub struct Changed {
    pub stream: StreamRef,
    /// If a run has committed: its position, and the state after it.
    pub newest: Option<(Position, StreamState)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    Receipt(Receipt),
    Refused(Refusal),
    /// This server has no receipt with that id.
    Unknown,
    Synced,
    /// Part of the work is done and on disk. The same request does more.
    Again,
    /// Nothing was done, for this cause.
    Declined(String),
    /// The next bytes of a bundle, and all that it holds so far.
    Exported {
        bytes: bytes::Bytes,
        exported: Exported,
        is_last: bool,
    },
    Imported(Result<(Label, Imported), BundleError>),
    Amended(Vec<Amended>),
    /// The receipt is in the archive, and is for [`read_receipt`](super::read_receipt) to fetch on another thread.
    Archived,
    Retired(Retired),
    Trimmed(Trimmed),
    /// A repair has cut the branch here, and is to be asked for again. The peer's history ends at this place.
    Cut(Place),
    /// With the place that the stream will reach by itself.
    Repaired(Result<Place, RepairError>),
}
