//! All that a node is told about itself and its peers, as one value.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Grants, Pattern, PublicKey, ServerName, StreamRef, limits};

/// A node's name, peers and limits.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    pub name: ServerName,
    /// Keys that this server once had and has lost with its data. History under them is then taken as its own.
    pub former_keys: Vec<PublicKey>,
    pub peers: BTreeMap<ServerName, PeerSettings>,
    /// The most record bytes in one delta for a stream hosted here.
    pub max_delta: u64,
    /// New deltas for a host are refused while this many bytes wait for it, dead letters included.
    pub outbound_bytes: u64,
    /// The most that is kept on its way to other servers.
    pub relay_bytes: u64,
    /// The streams that each peer may have made here.
    pub max_streams: u64,
    /// New data is refused when the disk has no more than this free.
    pub min_free_disk: u64,
    /// How long a delta is kept at its origin after it is settled.
    pub keep_sent: Duration,
    /// The newest records, of all streams together, whose history is not retired to the archive.
    pub keep_recent: u64,
    /// A stream is limited by the first that matches it. With none, its history is kept for ever.
    pub retention: Vec<RetentionRule>,
    /// For a connection whose peer is not known yet.
    pub link: LinkSettings,
}

impl Settings {
    /// The defaults, with no peers.
    pub fn new(name: ServerName) -> Self {
        Self {
            name,
            former_keys: Vec::new(),
            peers: BTreeMap::new(),
            max_delta: limits::DELTA_BYTES as u64,
            outbound_bytes: 10 << 30,
            relay_bytes: 10 << 30,
            max_streams: 1_000_000,
            min_free_disk: 256 << 20,
            keep_sent: Duration::from_secs(7 * 24 * 60 * 60),
            keep_recent: 10_000,
            retention: Vec::new(),
            link: LinkSettings::default(),
        }
    }

    /// The relays through which a peer is reached: those in its `via` that are peers with `relay` set.
    pub fn via<'a>(&'a self, peer: &'a ServerName) -> impl Iterator<Item = &'a ServerName> {
        let named = self.peers.get(peer).into_iter().flat_map(|settings| &settings.via);
        named.filter(move |relay| *relay != peer && self.peers.get(relay).is_some_and(|settings| settings.relay))
    }
}

/// A limit on the history that some streams keep on this server.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RetentionRule {
    pub pattern: Pattern,
    /// Only streams of this host.
    pub host: Option<ServerName>,
    /// Since a record committed here.
    pub max_age: Option<Duration>,
    /// For each stream, as it is stored.
    pub max_bytes: Option<u64>,
}

impl RetentionRule {
    /// One with no limit yet.
    pub fn new(pattern: Pattern) -> Self {
        Self { pattern, host: None, max_age: None, max_bytes: None }
    }

    pub(crate) fn matches(&self, stream: &StreamRef) -> bool {
        self.host.as_ref().is_none_or(|host| *host == stream.host) && self.pattern.matches(&stream.name)
    }
}

/// One peer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PeerSettings {
    pub key: PublicKey,
    /// `HOST:PORT`, tried in turn. A peer with none is never dialled.
    pub addresses: Vec<String>,
    /// Whether it may carry what passes between this server and others. It can read that, but of the streams hosted
    /// here it is sent only those that `grants` lets it read.
    pub relay: bool,
    /// The relays that are handed what is for this peer, whether or not there is a link to it too.
    pub via: Vec<ServerName>,
    /// What it may do with the streams hosted here.
    pub grants: Grants,
    /// Which of its streams to copy, of those that it grants.
    pub follow: Vec<Pattern>,
    /// Whether a stream with no copy here is copied without what it held at the first link since this was set.
    pub follow_from_now: bool,
    /// How long it may be away before that is trouble. Only the status uses it.
    pub expect_offline: Duration,
    pub link: LinkSettings,
}

impl PeerSettings {
    /// A peer that is granted nothing, and all of whose granted streams are followed.
    pub fn new(key: PublicKey) -> Self {
        let (grants, link) = (Grants::default(), LinkSettings::default());
        Self {
            key,
            addresses: Vec::new(),
            relay: false,
            via: Vec::new(),
            grants,
            follow: vec![Pattern::all()],
            follow_from_now: false,
            expect_offline: Duration::ZERO,
            link,
        }
    }
}

/// The timers and bounds of one link.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LinkSettings {
    /// The longest wait between dials.
    pub redial_max: Duration,
    /// A connection on which no bytes arrive for this long is dropped.
    pub dead_after: Duration,
    /// A peer that has not been heard for this long is no longer live.
    pub expire_after: Duration,
    pub max_in_flight: u64,
    pub max_in_flight_bytes: u64,
    /// With no ack for this long, nothing new is sent and only the oldest message is resent.
    pub stall_after: Duration,
    /// The longest wait between resends.
    pub retry_max: Duration,
    /// The most data bytes sent in a second.
    pub rate: Option<u64>,
    /// Whether messages are compressed where that pays.
    pub compress: bool,
}

impl LinkSettings {
    /// The time from a TCP connection to the peer's hello.
    pub fn handshake_time(&self) -> Duration {
        self.dead_after.min(Duration::from_secs(10))
    }
}

impl Default for LinkSettings {
    fn default() -> Self {
        Self {
            redial_max: Duration::from_secs(30),
            dead_after: Duration::from_secs(30),
            expire_after: Duration::from_secs(60),
            max_in_flight: 1024,
            max_in_flight_bytes: 32 << 20,
            stall_after: Duration::from_secs(10),
            retry_max: Duration::from_secs(24 * 60 * 60),
            rate: None,
            compress: true,
        }
    }
}
