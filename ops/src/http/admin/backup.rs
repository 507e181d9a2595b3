//! `GET /v1/admin/backup`: streams a backup of the whole server, while it goes on working.
//!
//! The replicator writes a snapshot of the data. This module adds the configuration, the private
//! key and the admin token, so the answer is as secret as the server's directory. A backup that
//! fails must never look whole: either the connection is cut, or the backup's last frame reports
//! the failure.

use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tidepost_replicator::ServerFiles;
use tidepost_wire::PublicKey;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use utoipa::IntoParams;

use crate::config::{Config, without_cluster};
use crate::http::request::parts::Params;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;

/// Limits the backups under way, because each keeps the memtables of its snapshot in memory.
static BACKUP_PERMITS: Semaphore = Semaphore::const_new(2);

/// Reads the server's own files, and gives the public key that goes with them. They may have been
/// edited since the start, so they are checked: a restore must be able to use them.
fn files(server: &Server) -> Result<(ServerFiles, PublicKey)> {
    let home = &server.home;
    let name = server.config().node.name.clone();
    let config = home.read_config()?;
    let is_ours = Config::parse(&home.config, &config, &[])?.node.name == name;
    ensure!(
        is_ours,
        "{}: a server's name cannot change; set it back to {name}",
        home.config.display()
    );
    // A cluster is restored as one server, so its `[cluster]` section is left out.
    let config = without_cluster(&config)?;
    let key = home.key()?;
    let token = home.token()? + "\n";
    Ok((
        ServerFiles {
            config: config.into(),
            key: key.to_pem().to_string().into(),
            token: token.into(),
        },
        key.public(),
    ))
}

/// The query of a backup.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct BackupParams {
    /// Tell of a failure in the backup's last frame, for a client that reads the frames.
    #[serde(default)]
    report: bool,
}

/// Download the key, the configuration, the tokens, the queues and all history.
///
/// Without `report`, a failure after the first byte breaks off the answer.
#[utoipa::path(
    get, path = "/v1/admin/backup", operation_id = "backUp",
    params(BackupParams),
    responses((status = 200, description = "A backup, for `tidepost restore`", content(("*/*")))),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    Params(BackupParams { report }): Params<BackupParams>,
) -> Result<Response, Problem> {
    let permit = BACKUP_PERMITS.try_acquire();
    let permit = permit.map_err(|_| {
        Problem::too_busy("two backups are under way, which is the limit; wait for one")
    })?;
    // The key file must match the snapshot, so no rotation may come between the two.
    let _no_rotation = server.key.lock().await;
    let (files, key) = block_in_place(|| files(&server))
        .map_err(|why| Problem::conflict(format!("no backup can be made: {why:#}")))?;
    let backup = server.node.backup(files, key).await?;
    let pieces = futures_util::stream::try_unfold(
        (backup, permit),
        move |(mut backup, permit)| async move {
            match backup.next().await {
                None if !backup.is_whole() && !report => Err("the backup has failed"),
                piece => Ok(piece.map(|piece| (piece, (backup, permit)))),
            }
        },
    );
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream"), (header::CACHE_CONTROL, "no-store")];
    Ok((headers, Body::from_stream(pieces)).into_response())
}
