//! A node's queues and links at one moment.

use std::time::Duration;

use tidepost_wire::{DeltaId, Rejection, ServerName, StreamRef, Timestamp};

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    pub name: ServerName,
    pub health: Health,
    /// False while the data cannot be opened. The rest is then what was last known, or nothing.
    pub is_current: bool,
    pub started_at: Timestamp,
    /// How the run before this one ended, if there was one.
    pub last_exit: Option<Exit>,
    pub paused: bool,
    /// The host's FIFO and every follower FIFO together.
    pub inbound: Depth,
    pub dead: Depth,
    pub broken_count: u64,
    /// The first thousand.
    pub broken: Vec<StreamRef>,
    pub peers: Vec<PeerStatus>,
    /// Servers that have left the settings while deltas were queued for them. Those stay on disk.
    pub former_peers: Vec<(ServerName, Depth)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    Ready,
    /// New data is refused until there is space.
    DiskFull,
    /// The disk failed for this cause. The node keeps trying to open it again.
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Clean,
    Crash,
}

/// What waits in one queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Depth {
    pub deltas: u64,
    pub bytes: u64,
    /// The age of the oldest, if there is one and it is known.
    pub oldest: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    Up,
    /// Connected, but the oldest message has gone unacked for too long.
    Stalled,
    Down,
    /// The peer does not know this server by its name and key.
    Refused,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PeerStatus {
    pub name: ServerName,
    pub link: LinkState,
    pub live: bool,
    /// Not yet acked.
    pub outbound: Depth,
    /// Acked, with no outcome yet.
    pub unsettled: Depth,
    /// Settled, and kept for a while in case the peer loses them.
    pub kept: Depth,
    /// What the peer has yet to take from the streams hosted here.
    pub follower_lag: Depth,
    /// False while `follower_lag` is still being counted, and so may be too low.
    pub lag_known: bool,
    /// Whether the copies here are short of what the peer has announced, or may be.
    pub behind: bool,
    /// Deltas that the peer has lately taken in a second.
    pub drain_per_s: f64,
    pub in_flight: u64,
    /// The messages that may be in flight, and their bytes.
    pub window: u64,
    pub window_bytes: u64,
    pub ack_delay: Option<Duration>,
    /// The time until the next dial or resend.
    pub retry_in: Option<Duration>,
    /// Why the link is not up, or what holds its queues back. It may hold the peer's own words.
    pub last_error: Option<String>,
}

impl PeerStatus {
    /// Whether nothing waits to go to this peer or to come from it.
    pub fn is_drained(&self) -> bool {
        self.outbound.deltas + self.unsettled.deltas + self.follower_lag.deltas == 0 && self.lag_known && !self.behind
    }
}

impl Status {
    /// That of a node whose data has never opened.
    pub(crate) fn unknown(name: ServerName, started_at: Timestamp) -> Self {
        let (inbound, dead, broken, peers, former_peers) = Default::default();
        let (health, is_current, last_exit, paused, broken_count) = (Health::Ready, false, None, false, 0);
        Self {
            name,
            health,
            is_current,
            started_at,
            last_exit,
            paused,
            inbound,
            dead,
            broken_count,
            broken,
            peers,
            former_peers,
        }
    }

    pub fn is_drained(&self) -> bool {
        self.is_current
            && self.inbound.deltas == 0
            && self.former_peers.is_empty()
            && self.peers.iter().all(PeerStatus::is_drained)
    }
}

/// One delta in a queue.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct QueuedDelta {
    pub id: DeltaId,
    /// The server that it is going to or came from.
    pub peer: ServerName,
    pub stream: StreamRef,
    pub queue: Queue,
    pub age: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queue {
    Outbound,
    Unsettled,
    Inbound,
    /// With its rejection, or `None` if its host was removed and its outcome is unknown.
    Dead(Option<Rejection>),
}
