//! `/v1/admin/retire` and `/v1/admin/trim`: frees space on this server now, rather than when the
//! retention rules would.
//!
//! Retiring moves old history from the database to archive files, which readers do not notice.
//! Trimming removes a stream's oldest records for good. Without `force`, a trim removes nothing if
//! a follower, a server that copies the stream, has yet to get some of those records.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use serde::Deserialize;
use utoipa::IntoParams;

use super::streams::head_of;
use crate::base::wording::{count, listed};
use crate::http::request::parts::{self, Params};
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::page_log::trim_copies;
use crate::http::state::server::Server;
use crate::schema::{Retired, Trimmed};

/// Apply the retention rules, and move all that is settled and not recent to the archive.
#[utoipa::path(
    post, path = "/v1/admin/retire", operation_id = "retireHistory",
    responses((status = 200, description = "What was moved", body = Retired)),
)]
pub(crate) async fn retire(State(server): State<Arc<Server>>) -> Answer<Retired> {
    trim_copies(&server.node, &server.config().node.name).await?;
    let tidepost_replicator::Retired { records, receipts, .. } = server.node.retire().await?;
    Ok(Json(Retired {
        records,
        receipts,
        recent_records: server.node.status().await?.recent_records,
    }))
}

/// The query of a trim.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct TrimParams {
    stream: String,
    /// The first version that stays.
    before: u64,
    /// Also remove what a follower has yet to copy, which leaves a gap there.
    #[serde(default)]
    force: bool,
    /// Remove nothing, and tell what would go.
    #[serde(default)]
    dry_run: bool,
}

/// Remove a stream's records below a version, on this server only.
#[utoipa::path(
    post, path = "/v1/admin/trim", operation_id = "trimStream",
    params(TrimParams, parts::AtHost),
    responses((status = 200, description = "What was removed", body = Trimmed)),
)]
pub(crate) async fn trim(
    State(server): State<Arc<Server>>,
    Params(TrimParams { stream, before, force, dry_run }): Params<TrimParams>,
    headers: HeaderMap,
) -> Answer<Trimmed> {
    let head = head_of(&server, &stream).await?;
    parts::check_host(&server, &headers, &head.stream)?;
    let stream = head.stream;
    let version = head.committed.mark.place.version;
    if before > version + 1 {
        let detail = format!(
            "{stream} ends at version {version} here, so nothing was trimmed; --before {} takes all of it",
            version + 1
        );
        return Err(Problem::conflict(detail));
    }
    let tidepost_replicator::Trimmed { records, needed_by, .. } =
        server.node.trim(stream.clone(), before, force, dry_run).await?;
    if !force && !needed_by.is_empty() {
        let detail = format!(
            "nothing was trimmed, since records of {stream} below version {before} have yet to reach {}; wait with \
             `tidepost queue drain`, or give --force, which leaves a gap there for good",
            listed(&needed_by)
        );
        return Err(Problem::conflict(detail));
    }
    if !dry_run && records > 0 {
        tracing::info!(%stream, "an operator trimmed {} of {stream}, below version {before}", count(records, "record"));
    }
    Ok(Json(Trimmed { stream: stream.to_string(), dry_run, before, records, needed_by }))
}
