//! `/v1/admin/peers`. A change is written to the configuration, and is in force when it is answered.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use tidepost_replicator::LinkState;
use tidepost_wire::{PublicKey, ServerName};
use tokio::task::block_in_place;
use utoipa::IntoParams;

use crate::base::home::Home;
use crate::base::output::count;
use crate::http::request::body::Body;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Page, PeerChange, PeerChanged, PeerEntry, PeerHold, PeerRemoval, Retried};
use crate::{config, findings};

pub(crate) fn not_a_peer(name: &ServerName) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, format!("{name} is not a peer; `tidepost peer list` names them"))
}

fn has_a_queue(name: &ServerName, deltas: u64) -> Problem {
    Problem::conflict(format!(
        "{} {} queued for {name}, so it was not removed; run `tidepost queue drain --peer {name}` first, \
         or give --force to keep them as dead letters",
        count(deltas, "delta"),
        if deltas == 1 { "is" } else { "are" }
    ))
}

/// List the peers.
#[utoipa::path(
    get, path = "/v1/admin/peers", operation_id = "listPeers",
    responses((status = 200, description = "A page", body = Page<PeerEntry>)),
)]
pub(crate) async fn list(State(server): State<Arc<Server>>) -> Json<Page<PeerEntry>> {
    Json(server.peers().await.iter().map(|(name, peer)| PeerEntry::new(name, peer)).collect())
}

/// Add a peer.
#[utoipa::path(
    post, path = "/v1/admin/peers", operation_id = "addPeer",
    request_body = PeerChange,
    responses((status = 200, description = "It is in force", body = PeerChanged)),
)]
pub(crate) async fn add(State(server): State<Arc<Server>>, Body(body, _memory): Body) -> Answer<PeerChanged> {
    let mut change: PeerChange = serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    // The key that a peer has rotated to is as good as the one in the file.
    let (config, key) = (server.config(), change.key.as_ref().and_then(|key| key.parse().ok()));
    if let (Some(written), Some(peer)) = (config.node.peers.get(&change.name), server.peers().await.get(&change.name))
        && key == Some(peer.key)
    {
        change.key = Some(written.key.to_string());
    }
    let changed = apply(&server, &change, config::add_peer).await?;
    answer(&server, &change.name, key, changed).await
}

/// Replace those of a peer's settings that are given.
#[utoipa::path(
    patch, path = "/v1/admin/peers", operation_id = "setPeer",
    request_body = PeerChange,
    responses((status = 200, description = "It is in force", body = PeerChanged)),
)]
pub(crate) async fn set(State(server): State<Arc<Server>>, Body(body, _memory): Body) -> Answer<PeerChanged> {
    let change: PeerChange = serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    let changed = apply(&server, &change, config::set_peer).await?;
    answer(&server, &change.name, change.key.and_then(|key| key.parse().ok()), changed).await
}

pub(crate) fn check_not_overridden(server: &Server, change: &PeerChange) -> Result<(), Problem> {
    let name = &change.name;
    match change.settings().find(|(key, _)| server.overrides.iter().any(|set| set.sets_peer(name, key))) {
        Some((key, _)) => Err(Problem::conflict(format!(
            "`serve --set` overrides the {key} of {name}; start the server without that"
        ))),
        None => Ok(()),
    }
}

/// Edits the file and puts it in force. It tells whether that made a difference.
pub(crate) async fn apply(
    server: &Server,
    change: &PeerChange,
    edit: fn(&Home, &PeerChange) -> anyhow::Result<bool>,
) -> Result<bool, Problem> {
    let name = &change.name;
    server.check_may_edit().map_err(Problem::conflict)?;
    check_not_overridden(server, change)?;
    if !server.config().node.peers.contains_key(name) && server.peers().await.contains_key(name) {
        server.adopt_guests().await.map_err(Problem::not_in_force)?;
    }
    let changed = block_in_place(|| edit(&server.home, change)).map_err(Problem::conflict)?;
    server.reload().await.map_err(Problem::not_in_force)?;
    Ok(changed)
}

/// The peer as it is in force, after a change that named this key.
pub(crate) async fn answer(
    server: &Server,
    name: &ServerName,
    key: Option<PublicKey>,
    changed: bool,
) -> Answer<PeerChanged> {
    let (peers, config) = (server.peers().await, server.config());
    let peer = peers.get(name).ok_or_else(|| not_a_peer(name))?;
    let mut warnings = findings::unused_relay_warnings(&config.node, Some(name));
    if key.is_some_and(|key| key != peer.key) {
        warnings.push(format!("{name} has rotated away from that key, so the one in force stays {}", peer.key));
    }
    Ok(Json(PeerChanged { peer: PeerEntry::new(name, peer), changed, warnings }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RemoveParams {
    #[param(value_type = String)]
    peer: ServerName,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    dry_run: bool,
}

/// Remove a peer.
///
/// It works on a former peer too, so a removal that a crash cut short can be finished.
#[utoipa::path(
    delete, path = "/v1/admin/peers", operation_id = "removePeer",
    params(RemoveParams),
    responses((status = 200, description = "It is in force", body = PeerRemoval)),
)]
pub(crate) async fn remove(
    State(server): State<Arc<Server>>,
    Params(RemoveParams { peer: name, force, dry_run }): Params<RemoveParams>,
) -> Answer<PeerRemoval> {
    let Some(queued) = unsettled(&server, &name).await? else {
        return Err(not_a_peer(&name));
    };
    if queued > 0 && !force {
        return Err(has_a_queue(&name, queued));
    }
    if dry_run {
        return Ok(Json(PeerRemoval { name, dry_run, dead_letters: queued }));
    }
    let is_guest = !server.config().node.peers.contains_key(&name);
    if is_guest {
        server.dismiss(&name).await?;
    }
    let edit = block_in_place(|| config::remove_peer(&server.home, &name)).map_err(Problem::conflict)?;
    server.reload().await.map_err(Problem::not_in_force)?;
    if server.config().node.peers.contains_key(&name) {
        return Err(Problem::conflict(format!(
            "{name} is still a peer through `serve --set`; start the server without that"
        )));
    }
    let dead_letters = unsettled(&server, &name).await?.unwrap_or(0);
    // A write can slip in between the first look and the reload.
    if dead_letters > 0 && !force && is_guest {
        return Err(Problem::conflict(format!(
            "{name} was removed just as deltas were queued for it; add it again, or give --force to keep them as dead letters"
        )));
    } else if dead_letters > 0 && !force {
        block_in_place(|| edit.undo()).map_err(Problem::conflict)?;
        server.reload().await.map_err(Problem::not_in_force)?;
        return Err(has_a_queue(&name, dead_letters));
    }
    server.node.abandon(&name).await?;
    Ok(Json(PeerRemoval { name, dry_run, dead_letters }))
}

/// The deltas that have no outcome from a peer or a former peer, if it is either.
async fn unsettled(server: &Server, name: &ServerName) -> Result<Option<u64>, Problem> {
    let status = server.node.status().await?;
    if !status.is_current {
        return Err(Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the queues cannot be read just now; see `tidepost status`",
        ));
    }
    let present = status.peers.iter().map(|peer| (&peer.name, peer.outbound.deltas + peer.unsettled.deltas));
    let former = status.former_peers.iter().map(|peer| (&peer.name, peer.deltas()));
    Ok(present.chain(former).find(|(peer, _)| *peer == name).map(|(_, deltas)| deltas))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RetryParams {
    /// Without it, every peer.
    #[param(value_type = Option<String>)]
    peer: Option<ServerName>,
}

/// End the wait for the next dial or resend, also of the relays that lead to the peer.
#[utoipa::path(
    post, path = "/v1/admin/peers/retry", operation_id = "retryPeer",
    params(RetryParams),
    responses((status = 200, description = "Whether it is held", body = Retried)),
)]
pub(crate) async fn retry(
    State(server): State<Arc<Server>>,
    Params(RetryParams { peer }): Params<RetryParams>,
) -> Answer<Retried> {
    let Some(peer) = peer else {
        server.node.retry(None).await?;
        return Ok(Json(Retried { name: None, held: false }));
    };
    check_is_peer(&server, &peer).await?;
    server.node.retry(Some(peer.clone())).await?;
    let status = server.node.status().await?.peers.into_iter().find(|status| status.name == peer);
    for relay in status.iter().flat_map(|status| &status.via) {
        server.node.retry(Some(relay.clone())).await?;
    }
    Ok(Json(Retried { name: Some(peer), held: status.is_some_and(|status| status.link == LinkState::Held) }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct HoldParams {
    #[param(value_type = String)]
    peer: ServerName,
}

/// Keep a peer's link closed.
#[utoipa::path(
    post, path = "/v1/admin/peers/hold", operation_id = "holdPeer",
    params(HoldParams),
    responses((status = 200, description = "It is on disk", body = PeerHold)),
)]
pub(crate) async fn hold(
    State(server): State<Arc<Server>>,
    Params(HoldParams { peer }): Params<HoldParams>,
) -> Answer<PeerHold> {
    set_held(&server, peer, true).await
}

/// End a hold.
#[utoipa::path(
    post, path = "/v1/admin/peers/release", operation_id = "releasePeer",
    params(HoldParams),
    responses((status = 200, description = "It is on disk", body = PeerHold)),
)]
pub(crate) async fn release(
    State(server): State<Arc<Server>>,
    Params(HoldParams { peer }): Params<HoldParams>,
) -> Answer<PeerHold> {
    set_held(&server, peer, false).await
}

async fn set_held(server: &Server, peer: ServerName, held: bool) -> Answer<PeerHold> {
    check_is_peer(server, &peer).await?;
    server.node.set_held(peer.clone(), held).await?;
    tracing::info!(%peer, "an operator {} the link to {peer}", if held { "holds" } else { "released" });
    Ok(Json(PeerHold { name: peer, held }))
}

async fn check_is_peer(server: &Server, name: &ServerName) -> Result<(), Problem> {
    server.peers().await.get(name).map(drop).ok_or_else(|| not_a_peer(name))
}
