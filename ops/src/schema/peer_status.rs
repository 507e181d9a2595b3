//! The JSON of one peer in the server's status: the state of the connection to it (its link), and
//! the queues that wait for it. It is a snapshot, converted from the replicator's `PeerStatus`.
//!
//! A peer is another server that this one exchanges streams with, over a direct link, through a
//! relay (a server that stores and forwards), or by bundle (a file). Queues are counted in deltas,
//! each one atomic write. The status page reads these fields too, so a change here may need one in
//! its `status.d.ts`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidepost_replicator::{LinkState, PeerStatus, Settings, Status, findings};
use tidepost_wire::ServerName;
use utoipa::ToSchema;

/// The link to one peer, and what waits for that peer.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct PeerStatusBody {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// `up`, `stalled`, `held`, `refused` or `down`.
    pub(crate) link: String,
    /// `live`, or `expired` if the peer has not been heard within `link.expire_after`.
    pub(crate) liveness: String,
    /// Seconds since the peer was last heard, directly or not, up to `link.expire_after`. Null if
    /// it has not been heard since this server started.
    pub(crate) heard_s: Option<u64>,
    /// The peer's public key that is in force, which a rotation changes.
    pub(crate) key: String,
    pub(crate) route: Route,
    /// The relays that are used as the first hop to the peer.
    #[schema(value_type = Vec<String>)]
    pub(crate) via: Vec<ServerName>,
    /// Whether a relay reports that it has a path to the peer now.
    pub(crate) near: bool,
    /// Seconds for which the link has not been up, since this server started.
    pub(crate) down_for_s: Option<u64>,
    /// Seconds for which the peer may be away before that is a warning.
    pub(crate) expect_offline_s: u64,
    /// Deltas for the peer's streams that it has not acked.
    pub(crate) outbound: u64,
    /// The part of `outbound` that is on a relay's disk.
    pub(crate) relayed: u64,
    /// Deltas that the peer has acked, and that have no outcome yet.
    pub(crate) unsettled: u64,
    /// Deltas of the streams hosted here that the peer has yet to copy.
    pub(crate) follower_lag: u64,
    /// False while `follower_lag` is still being counted.
    pub(crate) follower_lag_known: bool,
    /// Deltas from the peer that are on disk here and not yet committed.
    pub(crate) inbound: u64,
    /// Deltas for the peer that did not commit, and are kept for an operator.
    pub(crate) dead_letters: u64,
    /// The size of what is outbound or unsettled.
    pub(crate) queued_bytes: u64,
    /// Deltas that this server stores as a relay, on their way to the peer. Relayed history counts
    /// under the host of its stream.
    pub(crate) relay_deltas: u64,
    /// The size of `relay_deltas`.
    pub(crate) relay_bytes: u64,
    /// Whether the copies here are, or may be, short of what the peer has announced.
    pub(crate) behind: bool,
    /// Whether nothing waits to go to the peer or to come from it.
    pub(crate) drained: bool,
    /// The age in seconds of the oldest delta that waits for the peer.
    pub(crate) oldest_age_s: u64,
    /// Deltas that the peer has lately taken each second.
    pub(crate) drain_per_s: u64,
    /// Messages that were sent and are not yet acked.
    pub(crate) in_flight: u64,
    /// The most messages that may be in flight.
    pub(crate) window: u64,
    /// The most bytes that may be in flight.
    pub(crate) window_bytes: u64,
    /// The size of the settled deltas that are kept in case the peer loses them.
    pub(crate) kept_bytes: u64,
    /// How far back those deltas reach: the age in seconds of the oldest. Null if none is kept.
    pub(crate) kept_age_s: Option<u64>,
    /// Whether the peer has yet to confirm that it has erased its copies of the deltas that have
    /// been trimmed or deleted here.
    pub(crate) erasing: bool,
    /// The smoothed time from sending a message to its ack.
    pub(crate) ack_delay_ms: Option<f64>,
    /// Seconds until the next dial or resend.
    pub(crate) retry_in_s: Option<f64>,
    /// Why the link is not up, or what holds its queues back. The text may quote the peer.
    pub(crate) last_error: Option<String>,
    /// The capabilities of this release that the peer lacks, as an older release does. Null while
    /// there is no link.
    pub(crate) lacks: Option<Vec<String>>,
}

impl PeerStatusBody {
    pub(super) fn new(
        peer: &PeerStatus,
        status: &Status,
        settings: &Settings,
        is_running: bool,
    ) -> Self {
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
            kept_age_s: peer.kept.oldest.map(|age| age.as_secs()),
            erasing: peer.is_erasing,
            ack_delay_ms: peer.ack_delay.map(|delay| delay.as_micros() as f64 / 1000.0),
            retry_in_s: peer.retry_in.map(seconds),
            last_error: peer.last_error.clone(),
            lacks: peer.lacks.clone(),
        }
    }

    /// The deltas that wait for the peer to ack, settle or copy them.
    pub(crate) fn waiting(&self) -> u64 {
        self.outbound + self.unsettled + self.follower_lag
    }
}

/// Seconds, to a whole millisecond.
fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

/// How a peer is reached. A missing link is a fault only if the route is `direct`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Route {
    Direct,
    Relay,
    Bundle,
}

impl Route {
    /// Infers the route from the peer's settings and from how it has been reached so far.
    pub(crate) fn of(peer: &PeerStatus, settings: &Settings) -> Self {
        match findings::Route::of(peer, settings) {
            findings::Route::Direct => Self::Direct,
            findings::Route::Relay => Self::Relay,
            findings::Route::Bundle => Self::Bundle,
        }
    }
}
