//! `POST /v1/admin/key/rotate`: replaces the key with which this server signs and is known to its
//! peers, the servers that it replicates with.
//!
//! The order of the steps is what matters. In a cluster, the new key is first replicated to the
//! other members. Then it is written to `server.key`, and only then given to the replicator's
//! `Node`, which tells the peers. So no peer can learn of a key that is not on disk, and after a
//! crash the next start uses the written key.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use tidepost_wire::SecretKey;
use tokio::task::block_in_place;

use crate::base::random::random_bytes;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::Rotated;

/// Change to a new key. Peers learn it by themselves, whenever they next hear from this server.
#[utoipa::path(
    post, path = "/v1/admin/key/rotate", operation_id = "rotateKey",
    responses((status = 200, description = "The new key is on disk and in force", body = Rotated)),
)]
pub(crate) async fn rotate(State(server): State<Arc<Server>>) -> Answer<Rotated> {
    // The work runs on a task of its own, so that a client that leaves cannot stop it between the
    // file and the node.
    let rotated = tokio::spawn(async move { replace(&server).await }).await;
    rotated.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?.map(Json)
}

/// Does the rotation, with the key locked against backups and other rotations.
async fn replace(server: &Server) -> Result<Rotated, Problem> {
    let mut key = server.key.lock().await;
    let former = key.public();
    let new = key.rotated(&server.config().node.name, random_bytes().map_err(Problem::conflict)?);
    install(server, &mut key, new).await?;
    tracing::info!("an operator rotated the key to {}; take a new backup", key.public());
    Ok(Rotated { key: key.public().to_string(), former_key: Some(former.to_string()) })
}

/// Stores `new` and puts it in force in place of `key`, which is the server's and is locked.
pub(super) async fn install(
    server: &Server,
    key: &mut SecretKey,
    new: SecretKey,
) -> Result<(), Problem> {
    let home = &server.home;
    let former = key.public();
    // A valid key that somebody else has put in the file must not be overwritten. A file that
    // cannot be read is left to `replace_key`, which moves a damaged one aside.
    if block_in_place(|| home.key()).is_ok_and(|written| written.public() != former) {
        let path = home.key_file();
        return Err(Problem::conflict(format!(
            "{} holds another key than the one in use; put that one back, or restart the server",
            path.display()
        )));
    }
    if let Some(member) = &server.member {
        member.share_key(&server.node, &new).await.map_err(Problem::not_in_force)?;
    }
    block_in_place(|| home.replace_key(&new)).map_err(Problem::conflict)?;
    *key = new.clone();
    let late = "the new key is in server.key, and comes into force with the next start or rotation";
    server.node.rotate_key(new).await.map_err(|error| Problem::from(error).and(late))
}
