//! The status of a server, as `/v1/admin/status`, `/status.json` and `tidepost status --json` give
//! it.
//!
//! It is a snapshot that is converted from the replicator's `Status`, and holds no payload and no
//! secret, because `/status.json` needs no token. Queues are counted in deltas, each one atomic
//! write. A peer is another server that this one replicates with, and a finding is a problem
//! together with its remedy. The status page reads these fields too, so a change here may need one
//! in its `status.d.ts`.

use serde::{Deserialize, Serialize};
use tidepost_replicator::{Exit, Health, Loss, Recovering, Settings, Status};
use tidepost_wire::ServerName;
use utoipa::ToSchema;

use super::{ClusterBody, DiskBody, Finding, PeerStatusBody, time_text};

/// The state of a server, its queues and its links.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct StatusBody {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// The release of Tidepost.
    pub(crate) version: String,
    pub(crate) state: State,
    /// Why the state is `failed`.
    pub(crate) error: Option<String>,
    /// Null unless the server is taking lost data back from its peers, or will once it runs.
    pub(crate) recovering: Option<Recovery>,
    /// False while the data cannot be opened. The counts are then the last that were known.
    pub(crate) current: bool,
    /// When the counts were taken. A queue listing accepts this as `as_of`.
    pub(crate) time: Option<String>,
    /// When the server started. Null if it is not running.
    pub(crate) started_at: Option<String>,
    /// How the previous process ended: `clean` or `crash`. Null if that is not known.
    pub(crate) last_exit: Option<String>,
    /// Whether an operator has paused the applying of deltas.
    pub(crate) paused: bool,
    /// Deltas that are on disk here and not yet committed.
    pub(crate) inbound: u64,
    /// The age in seconds of the oldest inbound delta.
    pub(crate) inbound_age_s: u64,
    /// Deltas that did not commit, and are kept for an operator.
    pub(crate) dead_letters: u64,
    /// The number of dead letters ever made here. A queue listing accepts this as `dead_since`.
    pub(crate) dead_letters_made: u64,
    /// The free space on the data's disk, if it has been measured.
    pub(crate) free_bytes: Option<u64>,
    /// What the data directory holds. Null while the data is not open.
    #[serde(default)]
    pub(crate) disk: Option<DiskBody>,
    /// The records, of all streams, whose history has not been retired.
    pub(crate) recent_records: u64,
    /// Deltas that this server stores as a relay, for other servers.
    pub(crate) relay_deltas: u64,
    /// The size of `relay_deltas`.
    pub(crate) relay_bytes: u64,
    /// The limit `limits.relay_bytes` that is in force.
    pub(crate) relay_limit_bytes: u64,
    /// What links, relays and bundles have brought since the start and was refused, by reason.
    pub(crate) refused: Vec<Refused>,
    /// The first thousand streams that commit nothing until they are repaired.
    pub(crate) broken_streams: Vec<String>,
    /// The first hundred streams that lack versions which never came or were lost.
    #[serde(default)]
    pub(crate) streams_with_gaps: Vec<String>,
    /// The first hundred streams that are over a retention rule's limit, and cannot be trimmed.
    pub(crate) held_trims: Vec<HeldTrim>,
    pub(crate) peers: Vec<PeerStatusBody>,
    pub(crate) former_peers: Vec<FormerPeer>,
    /// Null on a server that is not in a cluster, and on a stopped member.
    pub(crate) cluster: Option<ClusterBody>,
    /// What needs an operator's attention, worst first.
    pub(crate) findings: Vec<Finding>,
}

/// What a server is doing. Only `ready` passes the readiness probe.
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
    /// The name of the state in JSON, in metrics and in `/readyz`.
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

/// A recovery: the server may have lost data, and compares what it has with its peers.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Recovery {
    /// `restored`, `missing`, `rolled_back`, `forced`, `replaced` or `shown`. Null once the server
    /// has compared with every peer.
    pub(crate) cause: Option<String>,
    /// The peers that the server has yet to compare with.
    #[schema(value_type = Vec<String>)]
    pub(crate) awaited: Vec<ServerName>,
    /// The deltas that peers have given back since the server started.
    #[serde(default)]
    pub(crate) deltas_back: u64,
    /// The size of those deltas.
    #[serde(default)]
    pub(crate) bytes_back: u64,
    /// At least this many more deltas are to come.
    #[serde(default)]
    pub(crate) deltas_left: u64,
}

impl From<&Recovering> for Recovery {
    fn from(recovering: &Recovering) -> Self {
        let word = |loss| match loss {
            Loss::Restored => "restored",
            Loss::Missing => "missing",
            Loss::RolledBack => "rolled_back",
            Loss::Replaced => "replaced",
            Loss::Forced => "forced",
            _ => "shown",
        };
        Self {
            cause: recovering.cause.map(|loss| word(loss).into()),
            awaited: recovering.awaited.clone(),
            deltas_back: recovering.progress.deltas_back,
            bytes_back: recovering.progress.bytes_back,
            deltas_left: recovering.progress.deltas_left,
        }
    }
}

/// A stream that is over a retention limit and cannot be trimmed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HeldTrim {
    pub(crate) stream: String,
    /// The follower that has yet to copy the records. Null if damage blocks the trim.
    #[schema(value_type = Option<String>)]
    pub(crate) follower: Option<ServerName>,
}

/// The refusals that have one reason.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Refused {
    pub(crate) reason: String,
    pub(crate) count: u64,
    /// A description of the latest refusal. The text may quote a peer.
    pub(crate) last: String,
}

/// A server that has left the configuration while deltas were queued for it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct FormerPeer {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// The number of deltas that are still queued for that server.
    pub(crate) queued: u64,
}

impl StatusBody {
    /// The status of a server whose data is not open yet. Every count is zero or empty.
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
            disk: None,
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

    /// `is_running` is false if a command has opened the data of a stopped server.
    pub(crate) fn new(
        status: &Status,
        settings: &Settings,
        is_running: bool,
        findings: Vec<Finding>,
    ) -> Self {
        let refused = status.refused.iter().map(|refusals| Refused {
            reason: refusals.reason.into(),
            count: refusals.count,
            last: refusals.last.clone(),
        });
        let former = status
            .former_peers
            .iter()
            .map(|peer| FormerPeer { name: peer.name.clone(), queued: peer.deltas() });
        let held = status.held_trims.iter().map(|held| HeldTrim {
            stream: held.stream.to_string(),
            follower: held.follower.clone(),
        });
        Self {
            state: if is_running { State::from(&status.health) } else { State::Stopped },
            error: if let Health::Failed(cause) = &status.health {
                Some(cause.clone())
            } else {
                None
            },
            recovering: status.recovering.as_ref().map(Recovery::from),
            current: status.is_current,
            time: Some(time_text(status.time)),
            started_at: is_running.then(|| time_text(status.started_at)),
            last_exit: status
                .last_exit
                .map(|exit| if exit == Exit::Clean { "clean" } else { "crash" }.into()),
            paused: status.paused,
            inbound: status.inbound.deltas,
            inbound_age_s: status.inbound.oldest.unwrap_or_default().as_secs(),
            dead_letters: status.dead.iter().map(|dead| dead.depth.deltas).sum(),
            dead_letters_made: status.dead_letters_made,
            free_bytes: status.free_bytes,
            disk: status.is_current.then(|| (&status.disk).into()),
            broken_streams: status.broken.iter().map(ToString::to_string).collect(),
            peers: status
                .peers
                .iter()
                .map(|peer| PeerStatusBody::new(peer, status, settings, is_running))
                .collect(),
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
