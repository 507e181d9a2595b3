//! The settings of a node: its name, its peers and its limits, as one value with defaults.
//!
//! A program gives them to `Node::open`, and may replace them with `Node::configure`. They are
//! plain data. A *peer* is another server whose key this one trusts, and a *link* is the connection
//! to it. A stream's *host* is the server that orders its writes, which are called *deltas*.
//!
//! `docs/configuration.md` describes the same settings as the `tidepost` program reads them from
//! its file.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_wire::{Access, Grants, Pattern, PublicKey, ServerName, StreamRef, limits};

/// A node's name, peers and limits.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// This server's name. It is the host in the names of the streams that it orders.
    pub name: ServerName,
    /// Keys that this server once had and has lost with its data. History that was signed with them
    /// is then accepted as this server's own.
    pub former_keys: Vec<PublicKey>,
    /// The servers that this one trusts, by name.
    pub peers: BTreeMap<ServerName, PeerSettings>,
    /// The most bytes of records in one delta for a stream that is hosted here.
    pub max_delta: u64,
    /// New deltas for a host are refused while this many bytes wait for it, dead letters included.
    /// The default is [`Self::SHARE_OF_DISK`]: a quarter of the disk, and no more than is still
    /// free above the reserve.
    pub outbound_bytes: u64,
    /// The most bytes that this server stores as a relay, on their way to other servers. The
    /// default is [`Self::SHARE_OF_DISK`]: half of the space that the relay store could take.
    pub relay_bytes: u64,
    /// The most bytes of history that retention rules would trim, and that are kept for one
    /// follower. New records for those streams are refused at two thirds of it. The default is
    /// [`Self::SHARE_OF_DISK`], as for `outbound_bytes`.
    pub untrimmed_bytes: u64,
    /// The most streams that each peer may have created here.
    pub max_streams: u64,
    /// New data is refused when the disk has no more than this many bytes free. The default is
    /// [`Self::SHARE_OF_DISK`]: a tenth of the disk, and at most 256 MiB.
    pub min_free_disk: u64,
    /// How long a delta is kept at the server where it was submitted after its outcome is known, in
    /// case its host loses it.
    pub keep_sent: Duration,
    /// How many of the newest records, of all streams together, are not retired to the archive.
    pub keep_recent: u64,
    /// The time between two scrubs, each of which reads and checks all that is stored.
    pub scrub_every: Duration,
    /// The limits on history. The first rule that matches a stream applies. With none, its history
    /// is kept for ever.
    pub retention: Vec<RetentionRule>,
    /// The timers for a connection whose peer is not known yet.
    pub link: LinkSettings,
    /// The tokens that the program accepts, by name. The node only records what is revoked of them.
    #[doc(hidden)]
    pub tokens: BTreeMap<String, Access>,
}

impl Settings {
    /// The value of a limit in bytes that makes it follow the size and the free space of the disk.
    /// `Node::status` gives the limits that are in force.
    // It is not `u64::MAX`, which a program may set to mean no limit.
    pub const SHARE_OF_DISK: u64 = u64::MAX - 1;

    /// The number that the operator has chosen for a limit, or `None` if it follows the disk.
    pub(crate) fn chosen(limit: u64) -> Option<u64> {
        (limit != Self::SHARE_OF_DISK).then_some(limit)
    }

    /// The defaults, with no peers.
    pub fn new(name: ServerName) -> Self {
        Self {
            name,
            former_keys: Vec::new(),
            peers: BTreeMap::new(),
            max_delta: limits::DELTA_BYTES as u64,
            outbound_bytes: Self::SHARE_OF_DISK,
            relay_bytes: Self::SHARE_OF_DISK,
            untrimmed_bytes: Self::SHARE_OF_DISK,
            max_streams: 1_000_000,
            min_free_disk: Self::SHARE_OF_DISK,
            keep_sent: Duration::from_secs(7 * 24 * 60 * 60),
            keep_recent: 10_000,
            scrub_every: Duration::from_secs(7 * 24 * 60 * 60),
            retention: Vec::new(),
            tokens: BTreeMap::new(),
            link: LinkSettings::default(),
        }
    }

    /// The retention rule of a stream, which is the first that matches it.
    pub(crate) fn rule_for(&self, stream: &StreamRef) -> Option<&RetentionRule> {
        self.retention.iter().find(|rule| rule.matches(stream))
    }

    /// The relays through which a peer is reached: those in its `via` that are peers with `relay`
    /// set.
    pub fn via<'a>(&'a self, peer: &'a ServerName) -> impl Iterator<Item = &'a ServerName> {
        let named = self.peers.get(peer).into_iter().flat_map(|settings| &settings.via);
        named.filter(move |relay| {
            *relay != peer && self.peers.get(relay).is_some_and(|settings| settings.relay)
        })
    }
}

/// A limit on the history that some streams keep on this server.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RetentionRule {
    /// The names of the streams that the rule applies to.
    pub pattern: Pattern,
    /// If set, the rule applies only to streams of this host.
    pub host: Option<ServerName>,
    /// Records are trimmed this long after they committed here.
    pub max_age: Option<Duration>,
    /// The oldest records are trimmed when a stream takes more than this many bytes, as it is
    /// stored.
    pub max_bytes: Option<u64>,
    /// The host forgets an idempotency key once this long has passed since its write committed. A
    /// later write with that key commits again. With `None`, keys last as long as their stream.
    pub key_age: Option<Duration>,
}

impl RetentionRule {
    /// A rule for the streams that match `pattern`, with no limit yet.
    pub fn new(pattern: Pattern) -> Self {
        Self { pattern, host: None, max_age: None, max_bytes: None, key_age: None }
    }

    pub(crate) fn matches(&self, stream: &StreamRef) -> bool {
        self.host.as_ref().is_none_or(|host| *host == stream.host)
            && self.pattern.matches(&stream.name)
    }
}

/// What this server knows of one peer, and what it allows it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PeerSettings {
    /// The peer's public key. A connection counts as the peer's only if it proves this key, or one
    /// that this was rotated to.
    pub key: PublicKey,
    /// Keys that the peer has had before `key`. They verify old history, and are never accepted for
    /// a connection again. The data directory records them too, so they matter only after its loss.
    /// [`Node::peer_keys`](crate::Node::peer_keys) gives them, and the settings in force omit them.
    pub retired_keys: Vec<PublicKey>,
    /// The peer's addresses as `HOST:PORT`, which are tried in turn. A peer with none is never
    /// dialled.
    pub addresses: Vec<String>,
    /// Whether the peer may carry traffic between this server and others. It can read that traffic.
    /// Of the streams hosted here, it is sent only those that `grants` lets it read.
    pub relay: bool,
    /// The relays that are given the traffic for this peer, whether or not there is a direct link
    /// too.
    pub via: Vec<ServerName>,
    /// What the peer may do with the streams hosted here.
    pub grants: Grants,
    /// Which of the peer's streams to copy, of those that it grants.
    pub follow: Vec<Pattern>,
    /// Whether to skip old history. A stream with no copy here is then copied without the records
    /// that it had when the link first came up after this was set.
    pub follow_from_now: bool,
    /// How long the peer may be away before that counts as a fault. Only the status uses this.
    pub expect_offline: Duration,
    /// The timers and bounds of the link to this peer.
    pub link: LinkSettings,
}

impl PeerSettings {
    /// A peer that is granted nothing, and all of whose granted streams are followed.
    pub fn new(key: PublicKey) -> Self {
        Self {
            key,
            retired_keys: Vec::new(),
            addresses: Vec::new(),
            relay: false,
            via: Vec::new(),
            grants: Grants::default(),
            follow: vec![Pattern::all()],
            follow_from_now: false,
            expect_offline: Duration::ZERO,
            link: LinkSettings::default(),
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
    /// The most messages that may be unacked.
    pub max_in_flight: u64,
    /// The most bytes that may be unacked.
    pub max_in_flight_bytes: u64,
    /// With no ack for this long, nothing new is sent and only the oldest message is resent.
    pub stall_after: Duration,
    /// The longest wait between resends.
    pub retry_max: Duration,
    /// The most bytes of data that are sent in a second, or `None` for no limit.
    pub rate: Option<u64>,
    /// Whether messages are compressed where that pays.
    pub compress: bool,
}

impl LinkSettings {
    /// The time limit from a TCP connection to the peer's hello.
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
