//! `/v1/admin/queue/pause`, `/resume` and `/reported`: the switches of the queues, which last
//! across restarts.
//!
//! While a server is paused it still queues and acks deltas (writes), but applies none to its
//! streams. `tidepost queue drain` fails if it finds dead letters, the deltas that did not commit,
//! and then marks them as reported so that they fail no later drain. None of this removes a delta.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use tidepost_wire::ServerName;
use utoipa::IntoParams;

use super::filter::check_is_known;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::state::server::Server;
use crate::schema::{Paused, Reported};

/// The query that says which dead letters have been reported.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ReportedParams {
    /// Only the dead letters for this host.
    #[param(value_type = Option<String>)]
    peer: Option<ServerName>,
    /// The `dead_letters_made` of a status from before the dead letters were listed.
    dead_until: u64,
}

/// Take note that dead letters have been reported, so that they fail no later drain.
#[utoipa::path(
    post, path = "/v1/admin/queue/reported", operation_id = "markReported",
    params(ReportedParams),
    responses((status = 200, description = "The change is on disk", body = Reported)),
)]
pub(crate) async fn reported(
    State(server): State<Arc<Server>>,
    Params(ReportedParams { peer, dead_until }): Params<ReportedParams>,
) -> Answer<Reported> {
    if let Some(peer) = &peer {
        check_is_known(&server, peer).await?;
    }
    server.node.mark_reported(peer, dead_until).await?;
    Ok(Json(Reported { dead_until }))
}

/// Stop applying. Queueing and acking go on.
#[utoipa::path(
    post, path = "/v1/admin/queue/pause", operation_id = "pauseQueue",
    responses((status = 200, description = "The change is on disk", body = Paused)),
)]
pub(crate) async fn pause(State(server): State<Arc<Server>>) -> Answer<Paused> {
    server.node.set_paused(true).await?;
    tracing::info!("an operator paused applying");
    Ok(Json(Paused { paused: true }))
}

/// Start applying again.
#[utoipa::path(
    post, path = "/v1/admin/queue/resume", operation_id = "resumeQueue",
    responses((status = 200, description = "The change is on disk", body = Paused)),
)]
pub(crate) async fn resume(State(server): State<Arc<Server>>) -> Answer<Paused> {
    server.node.set_paused(false).await?;
    tracing::info!("an operator resumed applying");
    Ok(Json(Paused { paused: false }))
}
