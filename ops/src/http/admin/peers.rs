//! `/v1/admin/peers`: lists, adds, changes and removes the servers that this one exchanges streams
//! with.
//!
//! A change is written to `tidepost.toml` and reloaded, so the running server uses it by the time
//! that it is answered. A guest is a peer that has joined by an invite and is not in the file yet.
//! Removing a peer never silently loses the deltas (writes) queued for it: without `force` it is
//! refused, and with `force` they become dead letters, which are kept for an operator to requeue or
//! drop.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;

use tidepost_wire::{PublicKey, ServerName};
use tokio::task::block_in_place;
use utoipa::IntoParams;

use crate::base::home::Home;
use crate::base::wording::count;
use crate::http::request::body::Body;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Page, PeerChange, PeerChanged, PeerEntry, PeerRemoval};
use crate::{config, findings};

/// The refusal to remove a peer for which deltas are queued.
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
    responses((status = 200, description = "The change is in force", body = PeerChanged)),
)]
pub(crate) async fn add(
    State(server): State<Arc<Server>>,
    Body(body, _memory): Body,
) -> Answer<PeerChanged> {
    let mut change: PeerChange = serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    // If the peer has rotated its key, the file still has the old one. Adding it again with the new
    // key then counts as adding it with the key in the file.
    let config = server.config();
    let key = change.key.as_ref().and_then(|key| key.parse().ok());
    let in_force = server.peers().await;
    if let Some(written) = config.node.peers.get(&change.name)
        && let Some(peer) = in_force.get(&change.name)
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
    responses((status = 200, description = "The change is in force", body = PeerChanged)),
)]
pub(crate) async fn set(
    State(server): State<Arc<Server>>,
    Body(body, _memory): Body,
) -> Answer<PeerChanged> {
    let change: PeerChange = serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    let changed = apply(&server, &change, config::set_peer).await?;
    answer(&server, &change.name, change.key.and_then(|key| key.parse().ok()), changed).await
}

/// Refuses to change a setting that `serve --set` overrides, since the change would have no effect.
pub(super) fn check_not_overridden(server: &Server, change: &PeerChange) -> Result<(), Problem> {
    let name = &change.name;
    match change
        .settings()
        .find(|(key, _)| server.overrides.iter().any(|set| set.sets_peer(name, key)))
    {
        Some((key, _)) => Err(Problem::conflict(format!(
            "`serve --set` overrides the {key} of {name}; start the server without that"
        ))),
        None => Ok(()),
    }
}

/// Edits the file with `edit` and reloads it. A guest is first written to the file. Returns whether
/// the edit changed anything.
pub(super) async fn apply(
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
    if change.key.is_some() {
        server.keep_keys().await;
    }
    Ok(changed)
}

/// Describes the peer as it is in force after a change, with warnings. `key` is the key that the
/// change named, if any.
pub(super) async fn answer(
    server: &Server,
    name: &ServerName,
    key: Option<PublicKey>,
    changed: bool,
) -> Answer<PeerChanged> {
    let peers = server.peers().await;
    let config = server.config();
    let peer = peers.get(name).ok_or_else(|| Problem::not_a_peer(name))?;
    let mut warnings = findings::unused_relay_warnings(&config.node, Some(name));
    if key.is_some_and(|key| key != peer.key) {
        warnings.push(format!(
            "{name} has rotated away from that key or been replaced, so the one in force stays {}",
            peer.key
        ));
    }
    Ok(Json(PeerChanged { peer: PeerEntry::new(name, peer), changed, warnings }))
}

/// The query of a removal.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RemoveParams {
    #[param(value_type = String)]
    peer: ServerName,
    /// Remove the peer even if deltas are queued for it. They become dead letters.
    #[serde(default)]
    force: bool,
    /// Remove nothing, and tell what would happen.
    #[serde(default)]
    dry_run: bool,
}

/// Remove a peer.
///
/// This works on a former peer too, so a removal that a crash cut short can be finished.
#[utoipa::path(
    delete, path = "/v1/admin/peers", operation_id = "removePeer",
    params(RemoveParams),
    responses((status = 200, description = "The change is in force", body = PeerRemoval)),
)]
pub(crate) async fn remove(
    State(server): State<Arc<Server>>,
    Params(RemoveParams { peer: name, force, dry_run }): Params<RemoveParams>,
) -> Answer<PeerRemoval> {
    let Some(queued) = unsettled(&server, &name).await? else {
        return Err(Problem::not_a_peer(&name));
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
    let edit =
        block_in_place(|| config::remove_peer(&server.home, &name)).map_err(Problem::conflict)?;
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
    // This turns the deltas that are still queued for the peer into dead letters.
    server.node.abandon(&name).await?;
    Ok(Json(PeerRemoval { name, dry_run, dead_letters }))
}

/// The number of deltas for `name` that have no outcome yet. Returns `None` if `name` is neither a
/// peer nor a former peer that still has a queue.
async fn unsettled(server: &Server, name: &ServerName) -> Result<Option<u64>, Problem> {
    let status = server.node.status().await?;
    // While the data cannot be opened the counts may be stale, and a queue could pass for empty.
    if !status.is_current {
        return Err(Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the queues cannot be read just now; see `tidepost status`",
        ));
    }
    let present =
        status.peers.iter().map(|peer| (&peer.name, peer.outbound.deltas + peer.unsettled.deltas));
    let former = status.former_peers.iter().map(|peer| (&peer.name, peer.deltas()));
    Ok(present.chain(former).find(|(peer, _)| *peer == name).map(|(_, deltas)| deltas))
}
