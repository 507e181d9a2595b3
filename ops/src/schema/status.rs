//! `tidepost status --json`.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_replicator::{Exit, Health, LinkState, Loss, PeerStatus, Recovering, Settings, Status, findings};
use tidepost_wire::ServerName;
use utoipa::ToSchema;

use super::{ClusterBody, time_text};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct StatusBody {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) version: String,
    pub(crate) state: State,
    /// Why the state is `failed`.
    pub(crate) error: Option<String>,
    /// Null unless it is taking back what it has lost, or will once it runs.
    pub(crate) recovering: Option<Recovery>,
    /// False while the data cannot be opened. The counts are then the last that were known.
    pub(crate) current: bool,
    /// When the counts were taken. A listing takes it as `as_of`.
    pub(crate) time: Option<String>,
    pub(crate) started_at: Option<String>,
    pub(crate) last_exit: Option<String>,
    pub(crate) paused: bool,
    pub(crate) inbound: u64,
    pub(crate) inbound_age_s: u64,
    pub(crate) dead_letters: u64,
    /// All that this server has ever made. A listing takes it as `dead_since`.
    pub(crate) dead_letters_made: u64,
    pub(crate) free_bytes: Option<u64>,
    /// The records, of all streams, whose history has not been retired.
    pub(crate) recent_records: u64,
    /// What is kept here for other servers, its size, and `limits.relay_bytes`.
    pub(crate) relay_deltas: u64,
    pub(crate) relay_bytes: u64,
    pub(crate) relay_limit_bytes: u64,
    /// What links, relays and bundles have brought since the start and was turned away, by reason.
    pub(crate) refused: Vec<Refused>,
    pub(crate) broken_streams: Vec<String>,
    /// The first hundred streams that lack versions which never came or were lost.
    #[serde(default)]
    pub(crate) streams_with_gaps: Vec<String>,
    /// The first hundred streams that are over a retention rule's limit, and cannot be trimmed.
    pub(crate) held_trims: Vec<HeldTrim>,
    pub(crate) peers: Vec<PeerStatusBody>,
    pub(crate) former_peers: Vec<FormerPeer>,
    /// Null on a server of its own, and on a stopped member.
    pub(crate) cluster: Option<ClusterBody>,
    /// Worst first.
    pub(crate) findings: Vec<Finding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Starting,
    Ready,
    Recovering,
    DiskFull,
    Failed,
    Standby,
    Stopped,
    Twin,
}

impl State {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Recovering => "recovering",
            Self::DiskFull => "disk_full",
            Self::Failed => "failed",
            Self::Standby => "standby",
            Self::Stopped => "stopped",
            Self::Twin => "twin",
        }
    }
}

impl From<&Health> for State {
    fn from(health: &Health) -> Self {
        match health {
            Health::Ready => Self::Ready,
            Health::DiskFull => Self::DiskFull,
            Health::Recovering => Self::Recovering,
            Health::Twin => Self::Twin,
            _ => Self::Failed,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Recovery {
    /// `restored`, `missing`, `rolled_back`, `forced` or `shown`. Null once every peer has been met.
    pub(crate) cause: Option<String>,
    /// The peers that it has yet to compare with.
    #[schema(value_type = Vec<String>)]
    pub(crate) awaited: Vec<ServerName>,
}

impl From<&Recovering> for Recovery {
    fn from(recovering: &Recovering) -> Self {
        let word = |loss| match loss {
            Loss::Restored => "restored",
            Loss::Missing => "missing",
            Loss::RolledBack => "rolled_back",
            Loss::Forced => "forced",
            _ => "shown",
        };
        Self { cause: recovering.cause.map(|loss| word(loss).into()), awaited: recovering.awaited.clone() }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HeldTrim {
    pub(crate) stream: String,
    /// Null if what would go is damaged.
    #[schema(value_type = Option<String>)]
    pub(crate) follower: Option<ServerName>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Refused {
    pub(crate) reason: String,
    pub(crate) count: u64,
    /// The last of them. It may hold a peer's own words.
    pub(crate) last: String,
}

/// How a peer is reached while there is no link to it. Only for a direct one is that trouble.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Route {
    Direct,
    Relay,
    Bundle,
}

impl Route {
    pub(crate) fn of(peer: &PeerStatus, settings: &Settings) -> Self {
        match findings::Route::of(peer, settings) {
            findings::Route::Direct => Self::Direct,
            findings::Route::Relay => Self::Relay,
            findings::Route::Bundle => Self::Bundle,
        }
    }
}

/// Something that an operator should know, and what to do about it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Finding {
    pub(crate) level: Level,
    #[schema(value_type = Option<String>)]
    pub(crate) peer: Option<ServerName>,
    /// It may hold a peer's own words.
    pub(crate) what: String,
    /// Commands stand in backticks.
    pub(crate) next: String,
    /// Whether it is a reason why a queue does not drain.
    pub(crate) blocks: bool,
}

impl Finding {
    /// Whether it concerns this peer, or the whole server. With no peer, all do.
    pub(crate) fn is_about(&self, peer: Option<&ServerName>) -> bool {
        peer.zip(self.peer.as_ref()).is_none_or(|(wanted, peer)| wanted == peer)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Error => "error",
            Level::Warning => "warning",
            Level::Note => "note",
        };
        write!(f, "{level}: {}\n  next: {}", self.what, self.next)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    Error,
    Warning,
    Note,
}

/// A server that has left the configuration while deltas were queued for it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct FormerPeer {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) queued: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerStatusBody {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    pub(crate) link: String,
    pub(crate) liveness: String,
    /// The time since it was last heard, directly or not, up to `link.expire_after`. Null if not since the start.
    pub(crate) heard_s: Option<u64>,
    /// The one in force.
    pub(crate) key: String,
    pub(crate) route: Route,
    /// The relays that are used as the first hop to it.
    #[schema(value_type = Vec<String>)]
    pub(crate) via: Vec<ServerName>,
    /// Whether a relay says that it has a path to it now.
    pub(crate) near: bool,
    pub(crate) down_for_s: Option<u64>,
    pub(crate) expect_offline_s: u64,
    pub(crate) outbound: u64,
    /// The part of `outbound` that is on a relay's disk.
    pub(crate) relayed: u64,
    pub(crate) unsettled: u64,
    pub(crate) follower_lag: u64,
    /// False while `follower_lag` is still being counted.
    pub(crate) follower_lag_known: bool,
    pub(crate) inbound: u64,
    pub(crate) dead_letters: u64,
    /// Of what is outbound or unsettled.
    pub(crate) queued_bytes: u64,
    /// What is kept here on the way to it, and its size. History counts under its host.
    pub(crate) relay_deltas: u64,
    pub(crate) relay_bytes: u64,
    /// Whether the copies here are, or may be, short of what the peer has announced.
    pub(crate) behind: bool,
    pub(crate) drained: bool,
    pub(crate) oldest_age_s: u64,
    pub(crate) drain_per_s: u64,
    pub(crate) in_flight: u64,
    pub(crate) window: u64,
    pub(crate) window_bytes: u64,
    pub(crate) kept_bytes: u64,
    pub(crate) ack_delay_ms: Option<f64>,
    pub(crate) retry_in_s: Option<f64>,
    pub(crate) last_error: Option<String>,
    /// The capabilities of this release that the peer lacks, as one of an older release does. Null with no link.
    pub(crate) lacks: Option<Vec<String>>,
}

impl StatusBody {
    /// That of a server whose data is not open yet.
    pub(crate) fn starting(name: ServerName) -> Self {
        Self {
            name,
            version: env!("CARGO_PKG_VERSION").into(),
            state: State::Starting,
            error: None,
            recovering: None,
            current: false,
            time: None,
            started_at: None,
            last_exit: None,
            paused: false,
            inbound: 0,
            inbound_age_s: 0,
            dead_letters: 0,
            dead_letters_made: 0,
            free_bytes: None,
            recent_records: 0,
            relay_deltas: 0,
            relay_bytes: 0,
            relay_limit_bytes: 0,
            refused: Vec::new(),
            broken_streams: Vec::new(),
            streams_with_gaps: Vec::new(),
            held_trims: Vec::new(),
            peers: Vec::new(),
            former_peers: Vec::new(),
            cluster: None,
            findings: Vec::new(),
        }
    }

    /// Adds the cluster, whose findings come first among those of their level.
    pub(crate) fn within(mut self, cluster: ClusterBody) -> Self {
        self.findings.splice(..0, cluster.findings.iter().cloned());
        self.findings.sort_by_key(|finding| finding.level);
        Self { cluster: Some(cluster), ..self }
    }

    pub(crate) fn new(status: &Status, settings: &Settings, is_running: bool, findings: Vec<Finding>) -> Self {
        let refused = status.refused.iter().map(|refusals| Refused {
            reason: refusals.reason.into(),
            count: refusals.count,
            last: refusals.last.clone(),
        });
        let former =
            status.former_peers.iter().map(|peer| FormerPeer { name: peer.name.clone(), queued: peer.deltas() });
        let held = status
            .held_trims
            .iter()
            .map(|held| HeldTrim { stream: held.stream.to_string(), follower: held.follower.clone() });
        Self {
            state: if is_running { State::from(&status.health) } else { State::Stopped },
            error: if let Health::Failed(cause) = &status.health { Some(cause.clone()) } else { None },
            recovering: status.recovering.as_ref().map(Recovery::from),
            current: status.is_current,
            time: Some(time_text(status.time)),
            started_at: is_running.then(|| time_text(status.started_at)),
            last_exit: status.last_exit.map(|exit| if exit == Exit::Clean { "clean" } else { "crash" }.into()),
            paused: status.paused,
            inbound: status.inbound.deltas,
            inbound_age_s: status.inbound.oldest.unwrap_or_default().as_secs(),
            dead_letters: status.dead.iter().map(|dead| dead.depth.deltas).sum(),
            dead_letters_made: status.dead_letters_made,
            free_bytes: status.free_bytes,
            broken_streams: status.broken.iter().map(ToString::to_string).collect(),
            peers: status.peers.iter().map(|peer| PeerStatusBody::new(peer, status, settings, is_running)).collect(),
            recent_records: status.recent_records,
            relay_deltas: status.relay.deltas,
            relay_bytes: status.relay.bytes,
            relay_limit_bytes: status.relay_limit_bytes,
            refused: refused.collect(),
            streams_with_gaps: status.streams_with_gaps.iter().map(ToString::to_string).collect(),
            held_trims: held.collect(),
            former_peers: former.collect(),
            findings,
            ..Self::starting(status.name.clone())
        }
    }
}

impl PeerStatusBody {
    fn new(peer: &PeerStatus, status: &Status, settings: &Settings, is_running: bool) -> Self {
        let link = match peer.link {
            LinkState::Up => "up",
            LinkState::Stalled => "stalled",
            LinkState::Held => "held",
            LinkState::Refused => "refused",
            _ => "down",
        };
        Self {
            name: peer.name.clone(),
            link: link.into(),
            liveness: if peer.live { "live" } else { "expired" }.into(),
            heard_s: peer.heard.map(|age| age.as_secs()),
            key: peer.key.to_string(),
            route: Route::of(peer, settings),
            via: peer.via.clone(),
            near: peer.is_near,
            relayed: peer.relayed,
            relay_deltas: peer.relay.deltas,
            relay_bytes: peer.relay.bytes,
            down_for_s: peer.down_for.filter(|_| is_running).map(|time| time.as_secs()),
            expect_offline_s: peer.expect_offline.as_secs(),
            outbound: peer.outbound.deltas,
            unsettled: peer.unsettled.deltas,
            follower_lag: peer.follower_lag.deltas,
            follower_lag_known: peer.lag_known,
            inbound: status.inbound_from.get(&peer.name).map_or(0, |depth| depth.deltas),
            dead_letters: status.dead_for(&peer.name).deltas,
            queued_bytes: peer.outbound.bytes + peer.unsettled.bytes,
            behind: peer.behind,
            drained: peer.is_drained(),
            oldest_age_s: peer.waiting().oldest.unwrap_or_default().as_secs(),
            drain_per_s: peer.drain_per_s.round() as u64,
            in_flight: peer.in_flight,
            window: peer.window,
            window_bytes: peer.window_bytes,
            kept_bytes: peer.kept.bytes,
            ack_delay_ms: peer.ack_delay.map(|delay| delay.as_micros() as f64 / 1000.0),
            retry_in_s: peer.retry_in.map(seconds),
            last_error: peer.last_error.clone(),
            lacks: peer.lacks.clone(),
        }
    }

    pub(crate) fn waiting(&self) -> u64 {
        self.outbound + self.unsettled + self.follower_lag
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
