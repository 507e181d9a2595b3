//! The JSON that the API answers with and the commands print. Scripts rely on these field names.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_replicator::{
    Depth, Exit, Head, Health, LinkState, PeerSettings, PeerStatus, Progress, Queue, QueuedDelta, Receipt, Status,
    Verified,
};
use tidepost_wire::{ContentType, Outcome, Pattern, ServerName, Timestamp};

const UNKNOWN: &str = "its host was removed before it gave an outcome, so that is unknown: it may have committed there";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ProblemBody {
    pub(crate) title: String,
    pub(crate) status: u16,
    pub(crate) detail: String,
    /// Whether this is the word of the stream's host.
    pub(crate) rejected: bool,
}

/// Part of a listing. `next` is the `after` of the next part.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RecordsPage<R> {
    pub(crate) records: Vec<R>,
    pub(crate) version: u64,
    pub(crate) hash: String,
    pub(crate) content_type: ContentType,
    /// Differs between streams that have had the same name.
    pub(crate) incarnation: String,
    pub(crate) broken: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReceiptBody {
    pub(crate) id: String,
    pub(crate) stream: String,
    pub(crate) state: String,
    pub(crate) version: Option<u64>,
    pub(crate) reason: Option<String>,
}

impl From<&Receipt> for ReceiptBody {
    fn from(receipt: &Receipt) -> Self {
        let (state, version, reason) = match &receipt.progress {
            Progress::Queued => ("queued", None, None),
            Progress::Acked => ("acked", None, None),
            Progress::Unknown => ("unknown", None, Some(UNKNOWN.into())),
            Progress::Settled(Outcome::Committed(tail)) => ("committed", Some(tail.version), None),
            Progress::Settled(Outcome::Duplicate(tail)) => ("duplicate", Some(tail.version), None),
            Progress::Settled(Outcome::Rejected(rejection)) => ("rejected", None, Some(rejection.to_string())),
        };
        Self { id: receipt.id.to_string(), stream: receipt.stream.to_string(), state: state.into(), version, reason }
    }
}

/// Numbers of records, by how far they have come, and the receipt of the last.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Appended {
    pub(crate) committed: u64,
    pub(crate) duplicate: u64,
    pub(crate) queued: u64,
    #[serde(flatten)]
    pub(crate) last: Option<ReceiptBody>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StatusBody {
    pub(crate) name: ServerName,
    pub(crate) state: String,
    /// Why the state is `failed`.
    pub(crate) error: Option<String>,
    /// False while the data cannot be opened. The counts are then the last that were known.
    pub(crate) current: bool,
    pub(crate) started_at: Option<String>,
    pub(crate) last_exit: Option<String>,
    pub(crate) paused: bool,
    pub(crate) inbound: u64,
    pub(crate) dead_letters: u64,
    pub(crate) broken_streams: Vec<String>,
    pub(crate) peers: Vec<PeerStatusBody>,
    pub(crate) former_peers: Vec<FormerPeer>,
}

/// A server that has left the configuration while deltas were queued for it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FormerPeer {
    pub(crate) name: ServerName,
    pub(crate) queued: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Removal {
    pub(crate) name: ServerName,
    pub(crate) dry_run: bool,
    /// The deltas that were, or would be, given up.
    pub(crate) dead_letters: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PeerStatusBody {
    pub(crate) name: ServerName,
    pub(crate) link: String,
    pub(crate) liveness: String,
    pub(crate) outbound: u64,
    pub(crate) unsettled: u64,
    pub(crate) follower_lag: u64,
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
}

impl StatusBody {
    pub(super) fn new(status: &Status, is_running: bool) -> Self {
        let former = |(name, depth): &(ServerName, Depth)| FormerPeer { name: name.clone(), queued: depth.deltas };
        Self {
            name: status.name.clone(),
            state: if is_running { state_word(&status.health) } else { "stopped" }.into(),
            error: if let Health::Failed(cause) = &status.health { Some(cause.clone()) } else { None },
            current: status.is_current,
            former_peers: status.former_peers.iter().map(former).collect(),
            started_at: is_running.then(|| time_text(status.started_at)),
            last_exit: status.last_exit.map(|exit| if exit == Exit::Clean { "clean" } else { "crash" }.into()),
            paused: status.paused,
            inbound: status.inbound.deltas,
            dead_letters: status.dead.deltas,
            broken_streams: status.broken.iter().map(ToString::to_string).collect(),
            peers: status.peers.iter().map(PeerStatusBody::from).collect(),
        }
    }
}

pub(crate) fn state_word(health: &Health) -> &'static str {
    match health {
        Health::Ready => "ready",
        Health::DiskFull => "disk_full",
        _ => "failed",
    }
}

impl From<&PeerStatus> for PeerStatusBody {
    fn from(peer: &PeerStatus) -> Self {
        let oldest = [peer.outbound, peer.unsettled, peer.follower_lag].iter().filter_map(|depth| depth.oldest).max();
        let link = match peer.link {
            LinkState::Up => "up",
            LinkState::Stalled => "stalled",
            LinkState::Refused => "refused",
            _ => "down",
        };
        Self {
            name: peer.name.clone(),
            link: link.into(),
            liveness: if peer.live { "live" } else { "expired" }.into(),
            outbound: peer.outbound.deltas,
            unsettled: peer.unsettled.deltas,
            follower_lag: peer.follower_lag.deltas,
            behind: peer.behind,
            drained: peer.is_drained(),
            oldest_age_s: oldest.unwrap_or_default().as_secs(),
            drain_per_s: peer.drain_per_s.round() as u64,
            in_flight: peer.in_flight,
            window: peer.window,
            window_bytes: peer.window_bytes,
            kept_bytes: peer.kept.bytes,
            ack_delay_ms: peer.ack_delay.map(|delay| delay.as_micros() as f64 / 1000.0),
            retry_in_s: peer.retry_in.map(seconds),
            last_error: peer.last_error.clone(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StreamEntry {
    pub(crate) stream: String,
    pub(crate) version: u64,
    pub(crate) hash: String,
    pub(crate) state: String,
    pub(crate) content_type: Option<ContentType>,
    /// Why it is broken.
    pub(crate) reason: Option<String>,
}

impl StreamEntry {
    /// A deleted stream has none.
    pub(super) fn new(head: &Head) -> Option<Self> {
        let (mark, life) = (head.state.mark, head.state.life.as_ref());
        let state = match head.broken {
            Some(_) => "broken",
            None if life?.closed => "closed",
            None => "open",
        };
        Some(Self {
            stream: head.stream.to_string(),
            version: mark.place.version,
            hash: mark.hash.to_string(),
            state: state.into(),
            content_type: life.map(|life| life.content_type.clone()),
            reason: head.broken.clone(),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VerifyEntry {
    pub(crate) stream: String,
    pub(crate) ok: bool,
    pub(crate) version: u64,
    pub(crate) hash: String,
    /// The records checked, those of deleted streams of this name too.
    pub(crate) records: u64,
    /// False if its host is no longer a peer, so that its signatures could not be checked.
    pub(crate) signed: bool,
    pub(crate) error: Option<String>,
}

impl VerifyEntry {
    pub(super) fn new(head: &Head, Verified { records, signed, .. }: Verified, error: Option<String>) -> Self {
        let (stream, mark) = (head.stream.to_string(), head.state.mark);
        Self {
            stream,
            ok: error.is_none(),
            version: mark.place.version,
            hash: mark.hash.to_string(),
            records,
            signed,
            error,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct QueueEntry {
    pub(crate) id: String,
    pub(crate) peer: ServerName,
    pub(crate) stream: String,
    pub(crate) state: String,
    pub(crate) age_s: u64,
    pub(crate) reason: Option<String>,
}

impl From<&QueuedDelta> for QueueEntry {
    fn from(delta: &QueuedDelta) -> Self {
        let (state, reason) = match &delta.queue {
            Queue::Outbound => ("outbound", None),
            Queue::Unsettled => ("unsettled", None),
            Queue::Dead(rejection) => ("dead", Some(rejection.as_ref().map_or(UNKNOWN.into(), ToString::to_string))),
            _ => ("inbound", None),
        };
        let (id, peer, stream) = (delta.id.to_string(), delta.peer.clone(), delta.stream.to_string());
        Self { id, peer, stream, state: state.into(), age_s: delta.age.as_secs(), reason }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerEntry {
    pub(crate) name: ServerName,
    pub(crate) key: String,
    pub(crate) address: Vec<String>,
    pub(crate) read: Vec<Pattern>,
    pub(crate) append: Vec<Pattern>,
    pub(crate) write: Vec<Pattern>,
    pub(crate) follow: Vec<Pattern>,
}

impl PeerEntry {
    pub(crate) fn new(name: &ServerName, peer: &PeerSettings) -> Self {
        let PeerSettings { key, addresses, grants, follow, .. } = peer.clone();
        let (read, append, write) = (grants.read, grants.append, grants.write);
        Self { name: name.clone(), key: key.to_string(), address: addresses, read, append, write, follow }
    }
}

/// RFC 3339, in UTC. Another server's clock may say anything.
pub(super) fn time_text(Timestamp(ms): Timestamp) -> String {
    let time = i64::try_from(ms).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
