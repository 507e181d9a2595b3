//! A snapshot of a node's health, queues and links, as `Node::status` returns it.
//!
//! The protocol fills it in, and the runtime adds what outlives a reopening of the data. It is
//! plain data, from which the status command, the metrics and the alarms are all derived.
//!
//! Counts are of deltas, which are atomic writes, unless a field says otherwise. A delta is queued
//! for its stream's *host*, the server that orders it. The host first *acks* it, once it is on disk
//! there, and later gives it an *outcome*, such as committed or rejected. A *dead letter* is an
//! accepted delta that did not commit, and is kept for an operator. The glossary in
//! `docs/concepts.md` has the other terms.

use std::collections::BTreeMap;
use std::ops::Add;
use std::time::Duration;

use tidepost_queues::{DeadCause, Loss};
use tidepost_wire::{DeltaId, PublicKey, ServerName, StreamName, StreamRef, Timestamp};

use super::disk::DiskStatus;
use super::upkeep::{FullStreams, HeldTrim};

/// A node's health, queues and links at one moment.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// The server's name.
    pub name: ServerName,
    /// The server's key, if it has succeeded one that was lost. A peer does not learn such a key by
    /// itself.
    pub new_key: Option<PublicKey>,
    /// Whether the node takes writes, and if not, why.
    pub health: Health,
    /// False while the data cannot be opened. The other fields are then the last that were known,
    /// or empty.
    pub is_current: bool,
    /// When the status was taken.
    pub time: Timestamp,
    /// When the node was opened.
    pub started_at: Timestamp,
    /// How the server ended the last time, or `None` if this is its first start.
    pub last_exit: Option<Exit>,
    /// Whether an operator has stopped the applying of deltas.
    pub paused: bool,
    /// The deltas that are on disk here and not yet committed, as host and as follower together.
    pub inbound: Depth,
    /// The inbound deltas by the server that they came from, which may be this one. A server with
    /// none is left out.
    pub inbound_from: BTreeMap<ServerName, Depth>,
    /// The dead letters of each host that has any, whether or not it is still a peer.
    pub dead: Vec<DeadLetters>,
    /// How many dead letters this server has ever made.
    pub dead_letters_made: u64,
    /// How many streams are broken: they have two conflicting histories, and wait for a repair.
    pub broken_count: u64,
    /// The first thousand broken streams.
    pub broken: Vec<StreamRef>,
    /// The first hundred streams that lack versions which never came or were lost.
    pub streams_with_gaps: Vec<StreamRef>,
    /// The link and the queues of each peer.
    pub peers: Vec<PeerStatus>,
    /// The servers that were removed from the settings while deltas were queued for them. Those
    /// deltas stay on disk.
    pub former_peers: Vec<FormerPeer>,
    /// The disk's free space when it was last measured.
    pub free_bytes: Option<u64>,
    /// The space that the data takes, and the damage that has been found in it.
    pub disk: DiskStatus,
    /// The free space that new data may not use.
    pub reserve_bytes: u64,
    /// The most bytes that may wait for one host, dead letters included. By default this falls as
    /// the disk fills.
    pub outbound_limit_bytes: u64,
    /// How many signatures this node has made. Each covers many items.
    pub signatures: u64,
    /// How many fsyncs its commits have taken since the data was opened.
    pub syncs: u64,
    /// How many batches have been read from the archive since the data was opened.
    pub archive_reads: u64,
    /// How many records have not been retired to the archive.
    pub recent_records: u64,
    /// The first hundred streams that are over their retention limit and cannot be trimmed.
    pub held_trims: Vec<HeldTrim>,
    /// The streams that take no more records for that reason, by the follower that they wait for.
    pub full_streams: Vec<FullStreams>,
    /// The recovery that is under way, if there is one.
    pub recovering: Option<Recovering>,
    /// What this server stores as a relay, on its way to other servers.
    pub relay: Depth,
    /// The most bytes that it may store as a relay.
    pub relay_limit_bytes: u64,
    /// The size of an item that it has lately been asked to relay, and that exceeds that limit.
    pub relay_oversize_bytes: Option<u64>,
    /// What has been turned away since the start, by reason.
    pub refused: Vec<Refusals>,
}

/// The connections or inputs that were turned away for one reason.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusals {
    /// The reason, which is one of a few fixed labels.
    pub reason: &'static str,
    /// How many were turned away.
    pub count: u64,
    /// A description of the newest. It may hold text that a peer has chosen.
    pub last: String,
}

impl Refusals {
    /// Adds `count` refusals to a list that is ordered by reason.
    pub(crate) fn add(all: &mut Vec<Self>, reason: &'static str, count: u64, last: &str) {
        let at = all.partition_point(|each| each.reason < reason);
        let last = last.to_owned();
        match all.get_mut(at).filter(|each| each.reason == reason) {
            Some(each) => {
                each.count += count;
                each.last = last;
            }
            None => all.insert(at, Self { reason, count, last }),
        }
    }
}

/// A recovery, in which a server takes back from its peers what it may have lost. It commits no new
/// writes to its own streams meanwhile.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Recovering {
    /// Why the server is recovering. It is `None` once it only has to commit again the deltas that
    /// their origins had kept.
    pub cause: Option<Loss>,
    /// The servers that it has yet to compare its data with. One that an invite has named may not
    /// be a peer yet.
    pub awaited: Vec<ServerName>,
    pub progress: RecoveryProgress,
}

/// How much of its lost data a server has got back since it started, and how much is left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoveryProgress {
    /// A delta counts twice if both a follower and its origin give it back.
    pub deltas_back: u64,
    pub bytes_back: u64,
    /// At least this many more are at the peers that have a link.
    pub deltas_left: u64,
}

/// The dead letters of one host.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeadLetters {
    /// The host that the deltas were for.
    pub host: ServerName,
    /// The number, size and age of the dead letters.
    pub depth: Depth,
    /// The id of the oldest dead letter.
    pub oldest: DeltaId,
    /// Why the oldest is dead.
    pub cause: DeadCause,
}

/// A server that is no longer a peer, and the deltas that are still queued for it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FormerPeer {
    /// The server's name.
    pub name: ServerName,
    /// The deltas that it had not acked.
    pub outbound: Depth,
    /// The deltas that it had acked, and given no outcome for.
    pub unsettled: Depth,
}

impl FormerPeer {
    /// How many deltas are queued for the server.
    pub fn deltas(&self) -> u64 {
        self.outbound.deltas + self.unsettled.deltas
    }
}

/// Whether a node takes writes, and if not, why.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// The node works normally.
    Ready,
    /// The node may have lost data, and compares with its peers. See [`Status::recovering`].
    Recovering,
    /// Writes are refused, because a peer has its link to another running copy of this server, and
    /// no peer has one to this copy.
    Twin,
    /// New data is refused until there is space.
    DiskFull,
    /// The disk failed for this cause. The node keeps trying to open it again.
    Failed(String),
}

/// How a server ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// The server was stopped, and recorded that.
    Clean,
    /// The server ended without recording a clean stop.
    Crash,
}

/// What waits in one queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Depth {
    /// How many deltas wait.
    pub deltas: u64,
    /// The size of the deltas that wait.
    pub bytes: u64,
    /// The age of the oldest delta, if there is one and its age is known.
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

/// The state of the link to a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// The peer is connected.
    Up,
    /// The peer is connected, but the oldest message has gone unacked for too long.
    Stalled,
    /// The peer is not connected.
    Down,
    /// An operator keeps the link closed.
    Held,
    /// The peer does not know this server by its name and key, or has a link to a twin of it.
    Refused,
}

/// The link to one peer, and what waits for it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The peer's name.
    pub name: ServerName,
    /// The state of the link.
    pub link: LinkState,
    /// The peer's present key. After a rotation it differs from the one in the settings.
    pub key: PublicKey,
    /// A key that says it has replaced the peer's, unless the peer has been heard since. Anyone can
    /// say that, so only the peer's operator can confirm it.
    pub claimed_key: Option<PublicKey>,
    /// The keys that the peer says this server once had, and that are not known here. See
    /// [`Settings::former_keys`](crate::Settings::former_keys).
    pub forgotten_keys: Vec<PublicKey>,
    /// Whether the peer has been heard within its `expire_after`, directly or through a relay.
    pub live: bool,
    /// The time since the peer is last known to have run, by a link or a heartbeat, up to its
    /// `expire_after`. It is `None` if it has not been heard since this server started.
    pub heard: Option<Duration>,
    /// The relays through which the peer is reached.
    pub via: Vec<ServerName>,
    /// Whether one of those relays has a path to the peer now.
    pub is_near: bool,
    /// A stream that the peer lacks, and that none of its relays is allowed to carry.
    pub uncarried: Option<StreamName>,
    /// Whether a bundle has been exported for the peer or imported from it.
    pub is_bundled: bool,
    /// How many of the outbound deltas a relay has reported to be on its disk.
    pub relayed: u64,
    /// What this server stores as a relay, on its way to the peer or from the peer's streams.
    pub relay: Depth,
    /// How long the link has not been up, since this server started at most.
    pub down_for: Option<Duration>,
    /// The peer's [`expect_offline`](crate::PeerSettings::expect_offline) setting.
    pub expect_offline: Duration,
    /// The deltas for the peer's streams that it has not acked.
    pub outbound: Depth,
    /// The deltas that the peer has acked, and given no outcome for.
    pub unsettled: Depth,
    /// How long the peer has owed an outcome and given none.
    pub outcome_wait: Option<Duration>,
    /// The deltas that have an outcome and are kept for a while, in case the peer loses them. The
    /// age of the oldest is how far back they reach.
    pub kept: Depth,
    /// Whether some of those deltas have given way to new data before their time, since this server
    /// started.
    pub is_kept_cut_short: bool,
    /// The deltas of the streams hosted here that the peer has yet to copy.
    pub follower_lag: Depth,
    /// False while `follower_lag` is still being counted, and so may be too low.
    pub lag_known: bool,
    /// Whether the copies here are short of what the peer has announced, or may be.
    pub behind: bool,
    /// How many deltas a second the peer has lately taken.
    pub drain_per_s: f64,
    /// How many messages have been sent and not acked.
    pub in_flight: u64,
    /// How many messages may be in flight.
    pub window: u64,
    /// How many bytes may be in flight.
    pub window_bytes: u64,
    /// The smoothed time from sending a message to its ack.
    pub ack_delay: Option<Duration>,
    /// The time until the next dial or resend.
    pub retry_in: Option<Duration>,
    /// Why the link is not up, or what blocks its queues. It may hold text that the peer has
    /// chosen.
    pub last_error: Option<String>,
    /// The peer's streams that it has said take no more records, up to 1,024.
    pub full_streams: Vec<StreamName>,
    /// Whether something that the peer should be sent is damaged on the disk here.
    pub has_damage: bool,
    /// Whether the peer has yet to confirm that it has erased the deltas which it keeps, and which
    /// have been trimmed or deleted here.
    pub is_erasing: bool,
    /// The capabilities of this release that the peer does not offer. It is `None` while there is
    /// no link.
    pub lacks: Option<Vec<String>>,
    /// Two running copies of the peer, or of this server, that compete for this link.
    pub twins: Vec<TwinStatus>,
    /// Present while the exchanges with the peer keep failing, even if the link is up just now.
    pub repeated_fault: Option<RepeatedFault>,
    /// The repairs from this peer through relays or bundles that have not succeeded yet.
    pub repairs: Vec<PendingRepair>,
}

/// A repair through relays or bundles, which goes on with no call waiting for it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PendingRepair {
    /// The stream that is being repaired.
    pub stream: StreamRef,
    /// Why the repair has ended without success, if it has.
    pub failure: Option<String>,
}

/// Several exchanges in a row that have ended because one end could not accept what the other sent.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RepeatedFault {
    /// Why the last one ended. It may quote the peer.
    pub cause: String,
    /// How many have ended so.
    pub count: u32,
    /// The time since the first.
    pub duration: Duration,
}

/// The key that a peer has now, and those that are never accepted for it again.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerKeys {
    /// The key in force.
    pub present: PublicKey,
    /// The keys that the peer has rotated away from.
    pub rotated: Vec<PublicKey>,
    /// The keys that the peer had before an invite replaced it.
    pub replaced: Vec<PublicKey>,
}

/// Two running copies of one server's directory.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TwinStatus {
    /// The server that runs twice.
    pub server: ServerName,
    /// The copy that keeps the link.
    pub linked: TwinCopy,
    /// The copy that is refused.
    pub refused: TwinCopy,
}

/// One of two running copies of a server.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TwinCopy {
    /// The copy's address, as the server that both copies connect to sees it. It may hold text that
    /// a peer has chosen.
    pub address: String,
    /// When the copy was started.
    pub started_at: Timestamp,
    /// Whether this copy is the node that reports.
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
    /// The status of a node whose data has never been opened.
    pub(crate) fn unknown(name: ServerName, started_at: Timestamp) -> Self {
        Self {
            name,
            new_key: None,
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
            disk: DiskStatus::default(),
            reserve_bytes: 0,
            outbound_limit_bytes: 0,
            signatures: 0,
            syncs: 0,
            archive_reads: 0,
            recent_records: 0,
            streams_with_gaps: Vec::new(),
            held_trims: Vec::new(),
            full_streams: Vec::new(),
            recovering: None,
            relay: Depth::default(),
            relay_limit_bytes: 0,
            relay_oversize_bytes: None,
            refused: Vec::new(),
        }
    }

    /// The dead letters of the deltas for `host`.
    pub fn dead_for(&self, host: &ServerName) -> Depth {
        self.dead.iter().find(|dead| dead.host == *host).map(|dead| dead.depth).unwrap_or_default()
    }

    /// Whether every queue is known to be empty, dead letters and the relay store aside, and no
    /// recovery is under way.
    pub fn is_drained(&self) -> bool {
        self.is_current
            && self.recovering.is_none()
            && self.inbound.deltas == 0
            && self.former_peers.is_empty()
            && self.peers.iter().all(PeerStatus::is_drained)
    }
}
