//! `GET /v1/admin/status`: a snapshot of the server's state, its queues and its connections to
//! other servers, with findings, each a problem and its remedy. It changes nothing. On a member of
//! a cluster that is not serving, `routing::gate` answers in place of this handler.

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
