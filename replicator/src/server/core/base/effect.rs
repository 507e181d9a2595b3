//! The things that a part of the protocol asks to have done later: an [`Effect`] after the next
//! sync, or a [`DeferredTask`] in the next round of work.
//!
//! These are plain data. [`Effects`](super::Effects) queues them, and the `Core`, which owns all
//! the parts, carries them out. An effect waits only for what was written before it was queued, so
//! a part must write first and ask second.
//!
//! A *delta* is one write, a stream's *host* is the server that orders its deltas, and a *run* is
//! consecutive deltas for one stream. A *FIFO* is the inbound queue of a host or a follower, and a
//! *sent log* is the queue of deltas that this server has accepted for one host.

use bytes::Bytes;
use tidepost_wire::{Frame, Place, Position, ServerName, StreamRef};

use super::io::{Changed, ConnectionId, Reply, Ticket};
use crate::api::Event;

/// Something that may happen only once all that was written before it is on disk.
#[derive(Debug)]
pub(crate) enum Effect {
    /// Sends a frame, if the connection is still a peer's.
    Send(ConnectionId, Frame),
    /// Sends a frame to a connection that is no peer's, and closes it.
    SendLast(ConnectionId, Frame),
    Reply(Ticket, Reply),
    Report(Event),
    /// Lets the connection's acks say that this much is on disk.
    Ack(ConnectionId, AckMarks),
    /// Lets followers be told of the commits through this position in the list of committed runs,
    /// and wakes the readers of these streams.
    Committed(Position, Vec<Changed>),
    /// Tells one of this server's own parts that its writes are on disk.
    Reached(Milestone),
}

/// The parts of an ack that say something is on disk. Each counts from the start of the connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct AckMarks {
    /// The data offset at which the last whole message ends.
    pub(crate) message_end: u64,
    /// The history messages whose runs have all been committed.
    pub(crate) committed: u64,
    /// The frames of outcomes (the host's decisions on deltas) that have been recorded.
    pub(crate) settled: u64,
}

/// A point at which a part waits for its own writes to be synced.
#[derive(Debug)]
pub(crate) enum Milestone {
    /// The hello and the welcome, which open a connection, have left, so other frames may follow on
    /// this connection.
    Opened(ConnectionId),
    /// A message of these items, which travel by way of relays, may be sent on this connection.
    ItemsReady(ConnectionId, Vec<Bytes>),
    /// The sent log for this host is on disk this far.
    Queued(ServerName, SentLogMarks),
    /// The host's FIFO is on disk before entry `end`, and may be applied that far.
    Admitted { end: u64 },
    /// The follower's FIFO from `host` is on disk before run `end`, so readers may see those runs
    /// as tentative.
    Received { host: ServerName, end: u64 },
    /// One step of erasing a stream is on disk, so the next may be taken.
    Erased,
    /// The end of a recovery is on disk. Another recovery may have begun since.
    Recovered,
}

/// How far a sent log is on disk, and how far it may be sent.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SentLogMarks {
    /// The offset after the last delta.
    pub(crate) end: u64,
    /// A batch may be sent if it starts before this many bytes of the log.
    pub(crate) exposed_bytes: u64,
}

/// Work that a part leaves to the core, because the work changes other parts.
#[derive(Debug)]
pub(crate) enum DeferredTask {
    /// Data has been lost here, so any delta in any sent log may have been sent already.
    MarkAllAsSent,
    /// A repair has cut a stream at a fork. The branch is to be erased, and any request for the
    /// repair then told that the peer's history ends at `peer_head`.
    EraseBranch { stream: StreamRef, ticket: Option<Ticket>, peer_head: Place },
    /// A stream has been repaired, so the links that carry it must start again.
    ResetLinks(StreamRef),
    /// A stream takes history again, and its `Apply`'s state may have been set back meanwhile.
    ReplayStates,
    /// A follower still has a stream that is hosted and deleted here, and the run with the delete
    /// is gone. The stream is to be deleted once more.
    RepeatDelete(StreamRef),
    /// A peer has given back revocations that had been lost. They are to be put in force.
    EnforceRevocations,
}
