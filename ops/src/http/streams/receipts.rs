//! `GET /v1/receipts/ID`: what has become of a delta, that is, of one write.
//!
//! A write that was only queued is answered with the id of its receipt, and its client asks here
//! for the outcome. Only the server that accepted the delta and the stream's host, the server that
//! orders its writes, know that outcome. A token sees only the receipts of streams that it may read
//! or append to.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use tidepost_replicator::{Progress, Receipt};
use tidepost_wire::DeltaId;
use utoipa::IntoParams;

use crate::http::request::access::Access;
use crate::http::request::parts::{self, Id, Params};
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::ReceiptBody;

/// The query of `GET /v1/receipts/ID`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ReceiptParams {
    /// How long to wait for the outcome, such as `20s`.
    wait: Option<String>,
}

/// Tell how far a delta has come, at its origin or its host.
#[utoipa::path(
    get, path = "/v1/receipts/{id}", operation_id = "getReceipt",
    params(ReceiptParams),
    responses((status = 200, description = "The delta's receipt", body = ReceiptBody)),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    access: Access,
    Id(id): Id,
    Params(ReceiptParams { wait }): Params<ReceiptParams>,
) -> Answer<ReceiptBody> {
    let wait = parts::duration("wait", wait.as_deref())?;
    // An application's grant is checked before any wait, whose length would tell a stranger when
    // the delta got its outcome.
    let first_wait = if matches!(access, Access::Token { .. }) { Duration::ZERO } else { wait };
    let mut receipt = look_up(&server, &access, id, first_wait).await?;
    if first_wait < wait && !matches!(receipt.progress, Progress::Settled(_)) {
        receipt = look_up(&server, &access, id, wait).await?;
    }
    Ok(Json(ReceiptBody::from(&receipt)))
}

/// Waits up to `wait` for the delta's outcome, and then checks that the sender may see its receipt.
async fn look_up(
    server: &Server,
    access: &Access,
    id: DeltaId,
    wait: Duration,
) -> Result<Receipt, Problem> {
    let Some(receipt) = server.node.receipt(id, wait).await? else {
        let detail = format!(
            "there is no receipt {id} here; ask the server that accepted the delta, or its host"
        );
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    access.check_receipt(&receipt.stream)?;
    Ok(receipt)
}
