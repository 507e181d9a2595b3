//! `/v1/admin/streams` and `/v1/admin/forget`: lists the streams that this server stores, and
//! deletes a local copy.
//!
//! A stream is either hosted here, which means that this server orders its writes, or is a copy of
//! one that a peer hosts. Forgetting a copy touches no other server, and is refused for a hosted
//! stream. A stream is broken when two histories of it conflict. A `Head` is a snapshot of where
//! one stream stands on this server.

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
use crate::schema::{Forgotten, Page, StreamEntry};

/// The query of the listing.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct StreamsParams {
    /// The `next` of the page before.
    after: Option<String>,
    /// List only this stream.
    stream: Option<String>,
}

/// The committed state of the stream that an operator has named. Fails with 404 unless the stream
/// exists here or is broken.
pub(super) async fn head_of(server: &Server, stream: &str) -> Result<Head, Problem> {
    let stream = StreamRef::parse(stream, &server.config().api.default_host)?;
    let with_tentative = false;
    let head = server.node.head(stream, with_tentative).await?;
    // `life` is called only for its 404, which it gives unless the stream exists.
    if head.broken.is_none() {
        parts::life(server, &head)?;
    }
    Ok(head)
}

/// One page of streams, including deleted ones. The listing ends with an empty page.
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
pub(crate) async fn list(
    State(server): State<Arc<Server>>,
    Params(params): Params<StreamsParams>,
) -> Answer<Page<StreamEntry>> {
    let Page { items, next } = heads(&server, params).await?;
    Ok(Json(Page { items: items.iter().filter_map(StreamEntry::new).collect(), next }))
}

/// The query of `forget`.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ForgetParams {
    stream: String,
    /// Delete nothing, and tell what would go.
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
        let detail = format!(
            "{stream} is hosted here, so this is no copy; `tidepost delete` deletes it everywhere"
        );
        return Err(Problem::conflict(detail));
    }
    // Tentative deltas are stored here and not yet known to have committed. They count as a copy.
    let with_tentative = true;
    let head = server.node.head(stream.clone(), with_tentative).await?;
    if head.state.mark.place.index == 0 && head.broken.is_none() {
        let detail = format!("there is no copy of {stream} here; `tidepost streams` lists them");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    }
    if !dry_run {
        server.node.forget(stream.clone()).await?;
        tracing::info!(peer = %stream.host, %stream, "an operator deleted the copy of {stream}");
    }
    let followed = head.is_copied;
    let records = head.committed.mark.place.version;
    let broken = head.broken;
    Ok(Json(Forgotten { stream: stream.to_string(), dry_run, records, broken, followed }))
}
