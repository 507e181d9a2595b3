//! All that goes into a member and comes out of it.

use bytes::Bytes;
use tidepost_wire::{LogId, MemberFrame, MemberName, RolePage, RosterEntry};

use super::work::{JobResult, JournalJob, StoreJob};
use crate::server::core::{ConnectionId, Ticket};
use crate::{ClusterEvent, LogTail, RoleLogError};

/// What an operator asks of the coordinator.
#[derive(Debug, Clone)]
pub enum Request {
    /// Puts a member that is joining in the roster, in the place of any of its name.
    Admit(MemberName, RosterEntry),
    Remove(MemberName),
    /// Gives the role up to this member, or to the fittest.
    HandOver(Option<MemberName>),
}

/// Something that happened, or that is asked for.
#[derive(Debug)]
pub enum Input {
    /// The other end holds the cluster's key.
    Connected {
        connection: ConnectionId,
        dialled: Option<MemberName>,
        /// It runs an older release, which cannot read the entries of this one.
        is_outdated: bool,
    },
    DialFailed {
        member: MemberName,
        cause: String,
    },
    Received(ConnectionId, Vec<MemberFrame>),
    Disconnected {
        connection: ConnectionId,
        cause: String,
    },
    LogRead(Result<(LogTail, RolePage), RoleLogError>),
    LogAppended(Result<Option<LogTail>, RoleLogError>),
    /// A job has been done. If one fails, the member must be dropped.
    JobDone(JobResult),
    /// The server's next transaction. It is answered by [`Action::Cleared`], before which no other may come.
    Propose(Bytes),
    /// The server has written the entry with this number to the store.
    Stored(u64),
    /// The server has let go of the store.
    ServerEnded,
    Request(Ticket, Request),
    /// Gives up the role, if this member has it, and ends.
    Stop,
}

/// Something for the driver to do.
#[derive(Debug)]
pub enum Action {
    /// It is answered by [`Input::Connected`] or [`Input::DialFailed`].
    Dial(MemberName, String),
    Send(ConnectionId, MemberFrame),
    /// What was sent before still leaves.
    Close(ConnectionId),
    /// These two are answered in time, if only by an error, and only one is under way at once.
    ReadLog,
    AppendLog(LogTail, RolePage),
    /// One job of each of these two kinds may be under way.
    Journal(JournalJob),
    Store(StoreJob),
    /// Reads the next part of the snapshot of the store for this connection, which begins with the first such
    /// request and is dropped when the connection ends. It is answered by [`JobResult::Part`].
    ReadSnapshot(ConnectionId),
    /// Opens the server on the store, which is the server's alone from now on.
    Serve {
        epoch: u64,
    },
    /// Every in-sync member has synced the server's transaction. It may be stored under this stamp, and acknowledged.
    Cleared(LogId),
    /// Stops the server in good order.
    StopServer,
    /// The member that was made the successor, for a handover, or why the request was declined.
    Reply(Ticket, Result<Option<MemberName>, String>),
    Report(ClusterEvent),
}

/// Why a member has ended. The driver ends the server and all connections, waits for the jobs, and makes a new one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EndReason {
    /// It has lost the role, or cannot be sure of it.
    Deposed(String),
    /// It has given the role up, or was told to stop.
    Resigned,
    /// Its server ended unasked. The next member should let the others claim first.
    ServerFailed,
    /// An in-sync member holds something acknowledged that this one lacks. Its journal must get a new disk id.
    RolledBack(MemberName),
}
