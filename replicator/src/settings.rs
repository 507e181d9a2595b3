//! All that a node is told about itself and its peers, as one value.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Grants, Pattern, PublicKey, ServerName, limits};

/// A node's name, peers and limits.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    pub name: ServerName,
    pub peers: BTreeMap<ServerName, PeerSettings>,
    /// The most record bytes in one delta for a stream hosted here.
    pub max_delta: u64,
    /// New deltas for a host are refused while this many bytes wait for it, dead letters included.
    pub outbound_bytes: u64,
    /// The streams that each peer may have made here.
    pub max_streams: u64,
    /// New data is refused when the disk has no more than this free.
    pub min_free_disk: u64,
    /// How long a delta is kept at its origin after it is settled.
    pub keep_sent: Duration,
    /// For a connection whose peer is not known yet.
    pub link: LinkSettings,
}

impl Settings {
    /// The defaults, with no peers.
    pub fn new(name: ServerName) -> Self {
        Self {
            name,
            peers: BTreeMap::new(),
            max_delta: limits::DELTA_BYTES as u64,
            outbound_bytes: 10 << 30,
            max_streams: 1_000_000,
            min_free_disk: 256 << 20,
            keep_sent: Duration::from_secs(7 * 24 * 60 * 60),
            link: LinkSettings::default(),
        }
    }
}

/// One peer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PeerSettings {
    pub key: PublicKey,
    /// `HOST:PORT`, tried in turn. A peer with none is never dialled.
    pub addresses: Vec<String>,
    /// What it may do with the streams hosted here.
    pub grants: Grants,
    /// Which of its streams to copy, of those that it grants.
    pub follow: Vec<Pattern>,
    /// How long it may be away before that is trouble. Only the status uses it.
    pub expect_offline: Duration,
    pub link: LinkSettings,
}

impl PeerSettings {
    /// A peer that is granted nothing, and all of whose granted streams are followed.
    pub fn new(key: PublicKey) -> Self {
        let (grants, link) = (Grants::default(), LinkSettings::default());
        Self { key, addresses: Vec::new(), grants, follow: vec![Pattern::all()], expect_offline: Duration::ZERO, link }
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
