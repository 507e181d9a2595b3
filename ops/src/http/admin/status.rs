//! `GET /v1/admin/status`: a snapshot of the server's state, queues and links, with findings on
//! what is stuck. It changes nothing. On a cluster's standby, `routing::gate` answers in its place.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use crate::http::response::json::Answer;
use crate::http::state::server::Server;
use crate::schema::StatusBody;

/// Tell how the queues and links stand.
#[utoipa::path(
    get, path = "/v1/admin/status", operation_id = "getStatus",
    responses((status = 200, description = "The status", body = StatusBody)),
)]
pub(crate) async fn status(State(server): State<Arc<Server>>) -> Answer<StatusBody> {
    Ok(Json(server.describe(&server.node.status().await?)))
}
