//! The interface between a cluster member's state machine and its *driver*, the runtime or
//! simulator that does its I/O: all that goes in, and all that comes out. These types are plain
//! data.
//!
//! An *entry* is one transaction of the server in the replicated *journal*, and is later applied to
//! the *store*, the server's database. An entry is *cleared* once every in-sync member has synced
//! it, which is Raft's "committed". The *role log* is the external log that holds the lease of the
//! coordinator (the leader), the roster of members and the in-sync set. Each append to it is a
//! *page*, which restates all three.

use bytes::Bytes;
use tidepost_wire::{LogId, MemberFrame, MemberName, RolePage, RosterEntry, SnapshotId};

use super::storage::{CheckJob, JobResult, JournalJob, StoreJob};
use crate::api::ClusterEvent;
use crate::cluster::lease::{LogTail, RoleLogError};
use crate::server::core::{ConnectionId, Ticket};

/// What an operator asks of the coordinator.
#[derive(Debug, Clone)]
pub enum Request {
    /// Adds a joining member to the roster, in place of any member of that name.
    Admit(MemberName, RosterEntry),
    /// Takes a member out of the roster and the in-sync set.
    Remove(MemberName),
    /// Gives the role to the named member, or else to the first standby that is in sync.
    HandOver(Option<MemberName>),
}

/// A key that may replace the cluster's.
#[derive(Debug)]
pub struct NewKey {
    /// The public half, as `tidepost id` would print it.
    pub public: String,
    pub secret_pem: String,
}

/// An event or a request that the driver passes to the member.
#[derive(Debug)]
pub enum Input {
    /// A connection is open, and its other end has proved that it holds the cluster's key.
    Connected {
        connection: ConnectionId,
        /// The member that was dialled, or `None` if the other end dialled.
        dialled: Option<MemberName>,
    },
    /// An [`Action::Dial`] gave no connection.
    DialFailed {
        member: MemberName,
        cause: String,
    },
    /// Bytes arrived and completed these frames. There may be none, which is still a sign of life.
    Received(ConnectionId, Vec<MemberFrame>),
    Disconnected {
        connection: ConnectionId,
        cause: String,
    },
    /// The answer to [`Action::ReadLog`].
    LogRead(Result<(LogTail, RolePage), RoleLogError>),
    /// The answer to [`Action::AppendLog`]: the new tail, or `None` if the log ended elsewhere.
    LogAppended(Result<Option<LogTail>, RoleLogError>),
    /// A disk job has succeeded. If one fails, the driver must drop the member instead.
    JobDone(JobResult),
    /// The answer to [`Action::MakeKey`], or `None` if no key could be saved.
    KeyMade(Option<NewKey>),
    /// The answer to [`Action::SaveKey`], with the key's public half. A failure has none.
    KeySaved(ConnectionId, String),
    /// The server's next transaction. Another must not be proposed before [`Action::Cleared`] for
    /// this one.
    Propose(Bytes),
    /// The server has written the cleared entry with this number to the store.
    Stored(u64),
    /// The server has let go of the store.
    ServerEnded,
    /// An operator's request, which gets an [`Action::Reply`] with the same ticket.
    Request(Ticket, Request),
    /// Asks the member to give up the role, if it has it, and to end.
    Stop,
}

/// Something that the driver must do.
#[derive(Debug)]
pub enum Action {
    /// Dials a member at this address. The answer is [`Input::Connected`] or [`Input::DialFailed`].
    Dial(MemberName, String),
    Send(ConnectionId, MemberFrame),
    /// Closes a connection, after the frames that were sent before.
    Close(ConnectionId),
    /// Reads the role log's newest page. The driver must answer in bounded time, if only with an
    /// error. At most one read or append is under way.
    ReadLog,
    /// Appends a page if the role log still ends at this tail. The driver must answer in bounded
    /// time, if only with an error.
    AppendLog(LogTail, RolePage),
    /// Runs a job on the journal. At most one journal job is under way.
    Journal(JournalJob),
    /// Runs a job on the store. At most one store job is under way.
    Store(StoreJob),
    /// Runs a check of the store's payloads. At most one is under way.
    Check(CheckJob),
    /// Reads the next chunk of a snapshot of the store, which the driver takes at the first such
    /// action. The answer is [`JobResult::SnapshotChunk`].
    ReadSnapshot(SnapshotId),
    /// Lets go of a snapshot, if it has been taken and not read to its end.
    DropSnapshot(SnapshotId),
    /// Makes and syncs a key that may replace the cluster's.
    MakeKey,
    /// Syncs such a key, which came as PEM on this connection.
    SaveKey(ConnectionId, String),
    /// Uses the saved key with this public half from now on, and refuses all before it.
    UseKey(String),
    /// Opens the server on the store. From now on only the server writes to the store.
    Serve {
        epoch: u64,
    },
    /// Tells the server that its proposal is cleared. It may store the transaction under this log
    /// id, and then acknowledge it.
    Cleared(LogId),
    /// Has the server propose a transaction soon, even if it has nothing to write.
    CommitNow,
    /// Stops the server cleanly. The answer is [`Input::ServerEnded`].
    StopServer,
    /// Answers an [`Input::Request`] with the successor, if it was a handover, or with why it
    /// failed.
    Reply(Ticket, Result<Option<MemberName>, String>),
    /// Passes an event to the observer.
    Report(ClusterEvent),
}

/// Why a member has ended. The driver then ends the server and all connections, waits for the disk
/// jobs, and makes a new member.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EndReason {
    /// The coordinator has lost the role, or can no longer be sure of it, for this cause.
    Deposed(String),
    /// The member has given the role up, or was told to stop.
    Resigned,
    /// The server ended unasked, or the disk hangs. The next member should let others claim first.
    ServerFailed,
    /// The named member holds acknowledged entries that this one lacks. The next member
    /// must open its journal under a new disk id.
    RolledBack(MemberName),
    /// Writes waited for the named member, which runs and cannot be reached from here. The next
    /// member should let others claim first.
    CutOff(MemberName),
}

impl EndReason {
    /// Whether the next member should let others claim first.
    pub fn defers_next_claim(&self) -> bool {
        matches!(self, Self::ServerFailed | Self::CutOff(_))
    }
}
