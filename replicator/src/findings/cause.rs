//! What can be wrong with a server, as plain data. Each [`Cause`] carries all the facts that are
//! needed to describe it, so that the program which prints a diagnosis need not look at the status
//! again.
//!
//! A *delta* is one atomic write, which is queued for its stream's *host*, the server that orders
//! it. A *peer* is another server that this one trusts. It is reached by a *link* (a connection),
//! through a *relay* (a server that stores and forwards), or by *bundles* (files that are carried).
//!
//! Every `error` here may hold text that a peer chose, and must be escaped before it is shown.

use std::time::Duration;

use tidepost_queues::Loss;
use tidepost_wire::{ServerName, StreamRef};

use super::route::Route;
use crate::api::{DeadLetters, Depth, FullStreams, RecoveryProgress, RepeatedFault, TwinStatus};

/// Why a finding was raised.
#[derive(Debug, Clone)]
pub enum Cause {
    /// Free space is down to the reserve, so new data is refused. Unless `is_current`, the rest of
    /// the status is the last that was known.
    DiskFull { free_bytes: Option<u64>, reserve_bytes: u64, is_current: bool },
    /// The disk has failed, so nothing is acknowledged. Unless `is_current`, the rest of the status
    /// is the last that was known.
    DiskFailed { error: String, is_current: bool },
    /// Free space is less than twice the reserve.
    DiskLow { free_bytes: u64, reserve_bytes: u64 },
    /// The scrub cannot read parts of these streams, nor this many other stored items.
    DamageFound { streams: Vec<StreamRef>, others: u64 },
    /// Damage has been found and mended this many times since the data was opened.
    DamageMended { times: u64, last: String },
    /// The background work that frees space and erases deleted records has failed.
    CleaningFails { error: String },
    /// The data is being opened again after a failure.
    Reopening,
    /// The server may have lost data, and orders nothing until it has compared with the `awaited`
    /// peers. With none awaited, it only has to commit again the deltas that origins had kept.
    Recovering {
        loss: Option<Loss>,
        awaited: Vec<ServerName>,
        progress: RecoveryProgress,
        is_running: bool,
    },
    /// A recovery awaits a peer that may take long or never answer, because of how it is reached.
    /// [`Route::Direct`] here means a relay that this server has no address for.
    RecoveryAwaitsDistantPeer { peer: ServerName, route: Route },
    /// This server has replaced a lost one, and these peers may know only the lost server's key.
    PeersMayLackKey { peers: Vec<ServerName> },
    /// This server has replaced a lost one, whose streams these servers used. They are not peers.
    RecoveryAwaitsStrangers { servers: Vec<ServerName> },
    /// An operator has paused applying.
    Paused { inbound: Depth },
    /// The server is stopped with deltas queued.
    Stopped { deltas: u64 },
    /// Deltas are queued for a server that has been taken out of the settings.
    FormerPeer { peer: ServerName, deltas: u64 },
    /// Two running copies of one server's directory compete for the link to `peer`.
    Twin { peer: ServerName, twins: TwinStatus },
    /// An operator keeps the link closed.
    LinkHeld { peer: ServerName, waiting: Depth },
    /// The peer does not know this server by its name and key.
    LinkRefused(Outage),
    /// The link is connected, and the peer acks nothing.
    LinkStalled(Outage),
    /// The link has no connection.
    LinkDown(Outage),
    /// The link is up, and an error holds its queues back.
    LinkError { error: String },
    /// Something that is to go to a peer is damaged on the disk here.
    Damage { error: String },
    /// The peer has acked deltas, and for too long has not said whether they committed.
    OutcomesOverdue { peer: ServerName, unsettled: Depth },
    /// The link is up and has a backlog, of which nothing has finished lately.
    NoProgress { peer: ServerName, waiting: Depth },
    /// The link is up and has a backlog, which drains at a positive number of deltas a second.
    Backlog { peer: ServerName, waiting: Depth, drain_per_s: f64 },
    /// The deltas and dead letters for one host fill their quota, so writes for it are refused.
    QueueFull { host: ServerName, used_bytes: u64, limit_bytes: u64 },
    /// The deltas and dead letters for one host fill four fifths of their quota or more.
    QueueNearlyFull { host: ServerName, used_bytes: u64, limit_bytes: u64 },
    /// The deltas that are kept in case `host` loses them have given way to new data. They reach
    /// back for `reach` instead of `keep_sent`, and with `None` nothing is kept.
    KeptCutShort { host: ServerName, reach: Option<Duration>, keep_sent: Duration },
    /// Deltas for one host were rejected or given up, and are kept for an operator to decide on.
    DeadLetters(DeadLetters),
    /// The `via` of `peer` names a server that is not a relay. Unless `is_peer`, that server is not
    /// even a peer.
    UnusedRelay { peer: ServerName, relay: ServerName, is_peer: bool },
    /// The peer knows this server by a former key that this server has no record of.
    UnknownFormerKey { peer: ServerName },
    /// The exchanges with the peer keep ending in a fault. The next begins in `retry_in`, if this
    /// server dials.
    RepeatedFault { peer: ServerName, fault: RepeatedFault, retry_in: Option<Duration> },
    /// The repairs of these streams wait for an answer from a peer that has no direct link.
    RepairsAwaitPeer { peer: ServerName, streams: Vec<StreamRef> },
    /// A repair from a peer that has no direct link has ended without success.
    RepairFailed { stream: StreamRef, error: String },
    /// A server with an unknown key says that it has replaced the peer.
    KeyClaimed { peer: ServerName },
    /// What this server keeps for others as a relay fills four fifths of its limit or more.
    RelayStoreNearlyFull { used_bytes: u64, limit_bytes: u64 },
    /// An item that this server should relay is larger than the limit of its whole relay store.
    TooLargeToRelay { bytes: u64, limit_bytes: u64 },
    /// Nothing waits for a peer that is reached by relay or bundle, but dialling it fails.
    DirectLinkDown { peer: ServerName, path: IndirectPath, error: String },
    /// Something waits to go to, or to come from, a peer that is reached by relay or bundle.
    IndirectBacklog(IndirectBacklog),
    /// The stream has two histories, and takes nothing more here until it is repaired.
    BrokenStream { stream: StreamRef },
    /// This many broken streams have no finding of their own.
    MoreBrokenStreams { count: u64 },
    /// These streams lack versions that were trimmed or lost before they came here.
    Gaps { streams: Vec<StreamRef> },
    /// A retention rule cannot trim these streams, because their oldest records are damaged.
    TrimBlockedByDamage { streams: Vec<StreamRef> },
    /// A retention rule cannot trim these streams, because a follower has yet to copy the records.
    TrimBlockedByFollower { follower: ServerName, streams: Vec<StreamRef> },
    /// So much cannot be trimmed from these streams that new records for them are refused.
    StreamsFull(FullStreams),
    /// These streams' host has said that it refuses new records for them.
    StreamsFullAtHost { streams: Vec<StreamRef> },
}

/// The facts about a link that is not up.
#[derive(Debug, Clone)]
pub struct Outage {
    pub peer: ServerName,
    /// How long the link has not been up, counted at most from the server's start.
    pub duration: Duration,
    /// Why the link is not up. `None` means that there has been no connection yet.
    pub error: Option<String>,
    /// All that waits for the peer.
    pub waiting: Depth,
    /// The time until the next dial or resend, if one is due.
    pub retry_in: Option<Duration>,
    /// How long the settings allow the peer to be away.
    pub expect_offline: Duration,
}

/// The facts about what waits for a peer that has no link.
#[derive(Debug, Clone)]
pub struct IndirectBacklog {
    pub peer: ServerName,
    pub path: IndirectPath,
    /// The time since the peer was last heard. `None` means not since this server started.
    pub heard: Option<Duration>,
    /// Whether the peer has been heard recently enough to count as running.
    pub is_live: bool,
    /// All that waits for the peer. If that is nothing, the copies here may be behind the peer's.
    pub waiting: Depth,
    /// How many of the waiting deltas a relay has on its disk.
    pub relayed: u64,
    /// The last error in dealing with the peer.
    pub error: Option<String>,
}

/// How a peer with no link is reached.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum IndirectPath {
    /// Through other servers, of which `via` are the first hops.
    Relay { via: Vec<ServerName>, state: RelayPath },
    /// By files that an operator carries.
    Bundle,
}

/// How far the path through relays to a peer works.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RelayPath {
    /// The settings name no relay for the peer.
    NoFirstHop,
    /// No relay is granted one of the streams that the peer follows.
    LacksGrant,
    /// A relay says that it has a path to the peer now.
    Open,
    /// A relay is linked to this server, and has no path to the peer now.
    NoOnwardPath,
    /// No relay is linked to this server now.
    NoLink,
}
