//! A node's queues and links at one moment.

use std::collections::BTreeMap;
use std::ops::Add;
use std::time::Duration;

use tidepost_queues::{DeadCause, Loss};
use tidepost_wire::{DeltaId, PublicKey, ServerName, StreamName, StreamRef, Timestamp};

use crate::HeldTrim;

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    pub name: ServerName,
    pub health: Health,
    /// False while the data cannot be opened. The rest is then what was last known, or nothing.
    pub is_current: bool,
    /// When it was taken.
    pub time: Timestamp,
    pub started_at: Timestamp,
    /// How the run before this one ended, if there was one.
    pub last_exit: Option<Exit>,
    pub paused: bool,
    /// The host's FIFO and every follower FIFO together.
    pub inbound: Depth,
    /// The same by the server that it came from, which may be this one. One that has none is left out.
    pub inbound_from: BTreeMap<ServerName, Depth>,
    /// For each host that has any, whether or not it is still a peer.
    pub dead: Vec<DeadLetters>,
    /// All that this server has ever made.
    pub dead_letters_made: u64,
    pub broken_count: u64,
    /// The first thousand.
    pub broken: Vec<StreamRef>,
    /// The first hundred streams that lack versions which never came or were lost.
    pub streams_with_gaps: Vec<StreamRef>,
    pub peers: Vec<PeerStatus>,
    /// Servers that have left the settings while deltas were queued for them. Those stay on disk.
    pub former_peers: Vec<FormerPeer>,
    /// On the disk when it was last measured, and the part of that which new data may not use.
    pub free_bytes: Option<u64>,
    pub reserve_bytes: u64,
    /// The most that may wait for one host, dead letters included.
    pub outbound_limit_bytes: u64,
    /// The seals that this node has signed.
    pub signatures: u64,
    /// The syncs that its commits have taken since the data was opened.
    pub syncs: u64,
    /// The batches that it has read from the archive in that time.
    pub archive_reads: u64,
    /// The records whose history has not been retired.
    pub recent_records: u64,
    /// The first hundred.
    pub held_trims: Vec<HeldTrim>,
    pub recovering: Option<Recovering>,
    /// The relay store, and the most that it may hold.
    pub relay: Depth,
    pub relay_limit_bytes: u64,
    /// What has been turned away since the start, by reason.
    pub refused: Vec<Refusals>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusals {
    pub reason: &'static str,
    pub count: u64,
    /// What the newest was. It may hold a peer's own words.
    pub last: String,
}

impl Refusals {
    /// Counts some in a list that is ordered by reason.
    pub(crate) fn add(all: &mut Vec<Self>, reason: &'static str, count: u64, last: &str) {
        let (at, last) = (all.partition_point(|each| each.reason < reason), last.to_owned());
        match all.get_mut(at).filter(|each| each.reason == reason) {
            Some(each) => (each.count, each.last) = (each.count + count, last),
            None => all.insert(at, Self { reason, count, last }),
        }
    }
}

/// A server that takes back what it has lost, and orders nothing meanwhile.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Recovering {
    /// `None` once it only has to commit again what origins had kept.
    pub cause: Option<Loss>,
    /// The peers that it has yet to compare with.
    pub awaited: Vec<ServerName>,
}

/// The dead letters of one host.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeadLetters {
    pub host: ServerName,
    pub depth: Depth,
    pub oldest: DeltaId,
    /// Why that one is dead.
    pub cause: DeadCause,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FormerPeer {
    pub name: ServerName,
    pub outbound: Depth,
    pub unsettled: Depth,
}

impl FormerPeer {
    pub fn deltas(&self) -> u64 {
        self.outbound.deltas + self.unsettled.deltas
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    Ready,
    /// See [`Status::recovering`].
    Recovering,
    /// Writes are refused, because a peer has its link to a twin of this server, and no peer has one to this copy.
    Twin,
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

impl Add for Depth {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            deltas: self.deltas + other.deltas,
            bytes: self.bytes + other.bytes,
            oldest: self.oldest.max(other.oldest),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    Up,
    /// Connected, but the oldest message has gone unacked for too long.
    Stalled,
    Down,
    /// An operator keeps it closed.
    Held,
    /// The peer does not know this server by its name and key, or has a link to a twin of it.
    Refused,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PeerStatus {
    pub name: ServerName,
    pub link: LinkState,
    /// The one in force, which after a rotation is not that of the settings.
    pub key: PublicKey,
    /// Those that it says that this server once had, and that are not known here. See `Settings::former_keys`.
    pub forgotten_keys: Vec<PublicKey>,
    pub live: bool,
    /// The time since it is last known to have run, by a link or a beat, up to its `expire_after`. It is `None` until
    /// it has been heard in this run.
    pub heard: Option<Duration>,
    /// The relays that it is reached through, and whether one of them has a path to it now.
    pub via: Vec<ServerName>,
    pub is_near: bool,
    /// A stream that it lacks, and that none of those relays may be sent.
    pub uncarried: Option<StreamName>,
    /// Whether a bundle has been exported for it or imported from it.
    pub is_bundled: bool,
    /// The outbound deltas that a relay has said that it has on its disk.
    pub relayed: u64,
    /// What the relay store holds on its way to it, and of its streams.
    pub relay: Depth,
    /// How long the link has not been up, within this run.
    pub down_for: Option<Duration>,
    pub expect_offline: Duration,
    /// Not yet acked.
    pub outbound: Depth,
    /// Acked, with no outcome yet.
    pub unsettled: Depth,
    /// How long it has owed an outcome and given none.
    pub outcome_wait: Option<Duration>,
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
    /// Whether something for it is damaged on the disk here.
    pub has_damage: bool,
    /// The capabilities of this release that the peer does not offer. It is `None` while there is no link.
    pub lacks: Option<Vec<String>>,
    /// Two running copies of the peer, or of this server, that compete for this link.
    pub twins: Vec<TwinStatus>,
}

/// Two running copies of one server's directory.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TwinStatus {
    pub server: ServerName,
    /// The copy that keeps the link.
    pub linked: TwinCopy,
    pub refused: TwinCopy,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TwinCopy {
    /// Its address, as the server that both copies connect to sees it. It may hold a peer's own words.
    pub address: String,
    pub started_at: Timestamp,
    /// Whether it is the node that reports.
    pub is_this_one: bool,
}

impl PeerStatus {
    /// All that waits for this peer.
    pub fn waiting(&self) -> Depth {
        self.outbound + self.unsettled + self.follower_lag
    }

    /// Whether nothing waits to go to this peer or to come from it.
    pub fn is_drained(&self) -> bool {
        self.waiting().deltas == 0 && self.lag_known && !self.behind
    }
}

impl Status {
    /// That of a node whose data has never opened.
    pub(crate) fn unknown(name: ServerName, started_at: Timestamp) -> Self {
        Self {
            name,
            health: Health::Ready,
            is_current: false,
            time: started_at,
            started_at,
            last_exit: None,
            paused: false,
            inbound: Depth::default(),
            inbound_from: BTreeMap::new(),
            dead: Vec::new(),
            dead_letters_made: 0,
            broken_count: 0,
            broken: Vec::new(),
            peers: Vec::new(),
            former_peers: Vec::new(),
            free_bytes: None,
            reserve_bytes: 0,
            outbound_limit_bytes: 0,
            signatures: 0,
            syncs: 0,
            archive_reads: 0,
            recent_records: 0,
            streams_with_gaps: Vec::new(),
            held_trims: Vec::new(),
            recovering: None,
            relay: Depth::default(),
            relay_limit_bytes: 0,
            refused: Vec::new(),
        }
    }

    /// The dead letters that `host` rejected.
    pub fn dead_for(&self, host: &ServerName) -> Depth {
        self.dead.iter().find(|dead| dead.host == *host).map(|dead| dead.depth).unwrap_or_default()
    }

    pub fn is_drained(&self) -> bool {
        self.is_current
            && self.recovering.is_none()
            && self.inbound.deltas == 0
            && self.former_peers.is_empty()
            && self.peers.iter().all(PeerStatus::is_drained)
    }
}
