//! `/v1/admin/bundle`: exports and imports bundles, the files that carry replication traffic
//! between two peers (servers that replicate with each other) that have no network connection.
//!
//! Both directions are streamed, so a bundle may be of any size. The replicator writes and verifies
//! the contents. An import keeps what it has verified even if the rest fails, and importing a
//! bundle again does no harm.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use serde::Deserialize;
use tidepost_replicator::BundleImport;
use tidepost_wire::ServerName;
use utoipa::IntoParams;

use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{ExportReport, Imported};

/// The longest pause in an import. A bundle may come from a slow medium or through a pipe, so this
/// is much longer than for other bodies.
const PATIENCE: Duration = Duration::from_secs(300);

/// The query of an export.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ExportParams {
    /// The peer that is to import the bundle.
    #[param(value_type = String)]
    peer: ServerName,
    /// Also include what the peer is known to have.
    #[serde(default)]
    all: bool,
    /// Stop at about this many bytes.
    max_bytes: Option<u64>,
    /// Add 4,096 bytes of JSON after the bundle, with `exported` or `error`. They are no part of
    /// the bundle.
    #[serde(default)]
    report: bool,
}

/// Download a bundle for a peer.
///
/// Without `report`, a failure after the first byte breaks off the answer.
#[utoipa::path(
    post, path = "/v1/admin/bundle/export", operation_id = "exportBundle",
    params(ExportParams),
    responses((status = 200, description = "A bundle", content(("*/*")))),
)]
pub(crate) async fn export(
    State(server): State<Arc<Server>>,
    Params(ExportParams { peer, all, max_bytes, report }): Params<ExportParams>,
) -> Result<Response, Problem> {
    let export = server.node.export_bundle(peer.clone(), all, max_bytes).await?;
    tracing::info!(%peer, "an operator is exporting a bundle for {peer}");
    let pieces = futures_util::stream::unfold(Some(export), move |export| async move {
        let mut export = export?;
        let end = match export.next().await {
            Ok(Some(piece)) => return Some((Ok(piece), Some(export))),
            Ok(None) if report => Ok(ExportReport::Exported(export.exported().into())),
            Ok(None) => return None,
            Err(error) if report => Ok(ExportReport::failure(&error)),
            Err(error) => Err(error),
        };
        Some((end.map(|report| report.padded().into()), None))
    });
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream"), (header::CACHE_CONTROL, "no-store")];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

/// Take in a bundle that a peer wrote for this server.
///
/// A bundle that is cut short, altered or misaddressed gets `422`. What was verified before that is
/// kept, and the problem counts it in `imported`.
#[utoipa::path(
    post, path = "/v1/admin/bundle/import", operation_id = "importBundle",
    request_body(description = "A bundle", content(("application/octet-stream"))),
    responses((status = 200, description = "What was new is on disk", body = Imported)),
)]
pub(crate) async fn import(State(server): State<Arc<Server>>, body: Body) -> Answer<Imported> {
    let mut import = server.node.import_bundle();
    let result = feed_body(&mut import, body).await;
    let imported = Imported::from(import.imported());
    if let Some(peer) = &imported.from {
        tracing::info!(%peer, "an operator imported {} bundle from {peer}", if result.is_ok() { "a" } else { "part of a" });
    }
    match result {
        Ok(()) => Ok(Json(imported)),
        Err(problem) => Err(problem.after_importing(imported).with_header("connection", "close")),
    }
}

/// Gives the whole body to the import, and ends it.
async fn feed_body(import: &mut BundleImport, mut body: Body) -> Result<(), Problem> {
    // If the body breaks off or stalls, `finish` finds the bundle cut short.
    while let Ok(Some(Ok(frame))) = tokio::time::timeout(PATIENCE, body.frame()).await {
        import.write(&frame.into_data().unwrap_or_default()).await?;
    }
    Ok(import.finish().await?)
}
