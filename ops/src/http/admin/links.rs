//! `/v1/admin/peers/retry`, `/hold` and `/release`: an operator's control of the link, the one
//! connection between this server and a peer (another server that it replicates with).
//!
//! A retry only cuts short a backoff. A hold keeps the link closed until it is released, across
//! restarts too, while writes for the peer go on being queued. Neither changes the configuration
//! file.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use tidepost_replicator::LinkState;
use tidepost_wire::ServerName;
use utoipa::IntoParams;

use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{PeerHold, Retried};

/// The query of a retry.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RetryParams {
    /// The peer to try. By default, every peer.
    #[param(value_type = Option<String>)]
    peer: Option<ServerName>,
}

/// End the wait for the next dial or resend, also of the relays that lead to the peer.
#[utoipa::path(
    post, path = "/v1/admin/peers/retry", operation_id = "retryPeer",
    params(RetryParams),
    responses((status = 200, description = "Whether the peer's link is held", body = Retried)),
)]
pub(crate) async fn retry(
    State(server): State<Arc<Server>>,
    Params(RetryParams { peer }): Params<RetryParams>,
) -> Answer<Retried> {
    let Some(peer) = peer else {
        let every_peer = None;
        server.node.retry(every_peer).await?;
        return Ok(Json(Retried { name: None, held: false }));
    };
    check_is_peer(&server, &peer).await?;
    server.node.retry(Some(peer.clone())).await?;
    let status = server.node.status().await?.peers.into_iter().find(|status| status.name == peer);
    for relay in status.iter().flat_map(|status| &status.via) {
        server.node.retry(Some(relay.clone())).await?;
    }
    Ok(Json(Retried {
        name: Some(peer),
        held: status.is_some_and(|status| status.link == LinkState::Held),
    }))
}

/// The query of a hold or a release.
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
    responses((status = 200, description = "The change is on disk", body = PeerHold)),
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
    responses((status = 200, description = "The change is on disk", body = PeerHold)),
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
    if server.peers().await.contains_key(name) { Ok(()) } else { Err(Problem::not_a_peer(name)) }
}
