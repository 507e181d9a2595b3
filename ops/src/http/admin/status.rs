//! `/v1/admin`: the status, and the streams that are kept here.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use tidepost_replicator::Head;
use tidepost_wire::StreamRef;
use utoipa::IntoParams;

use crate::http::request::parts::{self, Params};
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Forgotten, Page, StatusBody, StreamEntry};

/// Tell how the queues and links stand.
#[utoipa::path(
    get, path = "/v1/admin/status", operation_id = "getStatus",
    responses((status = 200, description = "The status", body = StatusBody)),
)]
pub(crate) async fn status(State(server): State<Arc<Server>>) -> Answer<StatusBody> {
    Ok(Json(server.describe(&server.node.status().await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct StreamsParams {
    after: Option<String>,
    /// Only this one.
    stream: Option<String>,
}

/// The head of a stream that exists here or is broken.
pub(crate) async fn head_of(server: &Server, stream: &str) -> Result<Head, Problem> {
    let head = server.node.head(StreamRef::parse(stream, &server.config().api.default_host)?, false).await?;
    if head.broken.is_none() {
        parts::life(server, &head)?;
    }
    Ok(head)
}

async fn heads(server: &Server, params: StreamsParams) -> Result<Page<Head>, Problem> {
    if let Some(stream) = params.stream {
        return Ok(Page { items: vec![head_of(server, &stream).await?], next: None });
    }
    let items = server.node.streams(params.after.map(|after| after.parse()).transpose()?).await?;
    Ok(Page { next: items.last().map(|last| last.stream.to_string()), items })
}

/// List the streams that are hosted or copied here.
#[utoipa::path(
    get, path = "/v1/admin/streams", operation_id = "listStreams",
    params(StreamsParams),
    responses((status = 200, description = "A page", body = Page<StreamEntry>)),
)]
pub(crate) async fn streams(
    State(server): State<Arc<Server>>,
    Params(params): Params<StreamsParams>,
) -> Answer<Page<StreamEntry>> {
    let Page { items, next } = heads(&server, params).await?;
    Ok(Json(Page { items: items.iter().filter_map(StreamEntry::new).collect(), next }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ForgetParams {
    stream: String,
    #[serde(default)]
    dry_run: bool,
}

/// Delete the copy of a stream that is hosted elsewhere.
#[utoipa::path(
    post, path = "/v1/admin/forget", operation_id = "forgetStream",
    params(ForgetParams),
    responses((status = 200, description = "What was deleted", body = Forgotten)),
)]
pub(crate) async fn forget(
    State(server): State<Arc<Server>>,
    Params(ForgetParams { stream, dry_run }): Params<ForgetParams>,
) -> Answer<Forgotten> {
    let config = server.config();
    let stream = StreamRef::parse(&stream, &config.api.default_host)?;
    if stream.host == config.node.name {
        let detail = format!("{stream} is hosted here, so this is no copy; `tidepost delete` deletes it everywhere");
        return Err(Problem::conflict(detail));
    }
    let head = server.node.head(stream.clone(), true).await?;
    if head.state.mark.place.index == 0 && head.broken.is_none() {
        let detail = format!("there is no copy of {stream} here; `tidepost streams` lists them");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    }
    if !dry_run {
        server.node.forget(stream.clone()).await?;
        tracing::info!(peer = %stream.host, %stream, "an operator deleted the copy of {stream}");
    }
    let followed = head.is_copied;
    let (records, broken) = (head.committed.mark.place.version, head.broken);
    Ok(Json(Forgotten { stream: stream.to_string(), dry_run, records, broken, followed }))
}
