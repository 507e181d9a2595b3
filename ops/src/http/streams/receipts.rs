//! `/v1/receipts`: what has become of a delta.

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
    responses((status = 200, description = "Its receipt", body = ReceiptBody)),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    access: Access,
    Id(id): Id,
    Params(ReceiptParams { wait }): Params<ReceiptParams>,
) -> Answer<ReceiptBody> {
    let wait = parts::duration("wait", wait.as_deref())?;
    // A token is checked before the wait too, whose length would tell a stranger when the delta settled.
    let first_wait = if matches!(access, Access::Token { .. }) { Duration::ZERO } else { wait };
    let mut receipt = look_up(&server, &access, id, first_wait).await?;
    if first_wait < wait && !matches!(receipt.progress, Progress::Settled(_)) {
        receipt = look_up(&server, &access, id, wait).await?;
    }
    Ok(Json(ReceiptBody::from(&receipt)))
}

async fn look_up(server: &Server, access: &Access, id: DeltaId, wait: Duration) -> Result<Receipt, Problem> {
    let Some(receipt) = server.node.receipt(id, wait).await? else {
        let detail = format!("there is no receipt {id} here; ask the server that accepted the delta, or its host");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    access.check_receipt(&receipt.stream).map(|()| receipt)
}
