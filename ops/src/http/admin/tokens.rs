//! `/v1/admin/tokens`: lists, adds and removes the bearer tokens with which applications use
//! streams.
//!
//! A change is written to `tidepost.toml` and reloaded, so the running server uses it by the time
//! that it is answered. If the reload fails, the edit is undone. Only a token's hash is stored: its
//! secret is in the answer that adds it, and nowhere else.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use tokio::task::block_in_place;
use utoipa::IntoParams;

use crate::config::{self, Config, Edit, token};
use crate::http::request::body::Body;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Page, TokenAdded, TokenEntry, TokenName, TokenRemoval};

/// List the tokens and their grants.
#[utoipa::path(
    get, path = "/v1/admin/tokens", operation_id = "listTokens",
    responses((status = 200, description = "A page", body = Page<TokenEntry>)),
)]
pub(crate) async fn list(State(server): State<Arc<Server>>) -> Json<Page<TokenEntry>> {
    Json(
        server
            .config()
            .tokens
            .iter()
            .map(|(name, token)| TokenEntry::new(name, &token.grants))
            .collect(),
    )
}

/// Add a token.
#[utoipa::path(
    post, path = "/v1/admin/tokens", operation_id = "addToken",
    request_body = TokenEntry,
    responses((status = 200, description = "The token's secret, which is given only this once", body = TokenAdded)),
)]
pub(crate) async fn add(
    State(server): State<Arc<Server>>,
    Body(body, _memory): Body,
) -> Result<impl IntoResponse, Problem> {
    let entry: TokenEntry = serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    check_is_editable(&server, &entry.name)?;
    let secret =
        token::new_secret().map_err(|why| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, why))?;
    let edit = block_in_place(|| config::add_token(&server.home, &entry, token::hash(&secret)))
        .map_err(Problem::conflict)?;
    put_in_force(&server, edit, "the token was not added").await?;
    tracing::info!("an operator added the token {}", entry.name);
    Ok((
        [(header::CACHE_CONTROL, "no-store")],
        Json(TokenAdded { name: entry.name, token: secret }),
    ))
}

/// The query of a removal.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RemoveParams {
    #[param(value_type = String)]
    name: TokenName,
    /// Remove nothing, and only check that the token can be removed.
    #[serde(default)]
    dry_run: bool,
}

/// Remove a token.
///
/// This also works on a token that is only in the file, or only in force, after the file was
/// edited.
#[utoipa::path(
    delete, path = "/v1/admin/tokens", operation_id = "removeToken",
    params(RemoveParams),
    responses((status = 200, description = "The removal is in force", body = TokenRemoval)),
)]
pub(crate) async fn remove(
    State(server): State<Arc<Server>>,
    Params(RemoveParams { name, dry_run }): Params<RemoveParams>,
) -> Answer<TokenRemoval> {
    check_is_editable(&server, &name)?;
    let written = block_in_place(|| Config::load(&server.home, &server.overrides))
        .map_err(Problem::conflict)?;
    if !written.tokens.contains_key(&name) && !server.config().tokens.contains_key(&name) {
        let detail = format!("there is no token {name}; `tidepost token list` names them");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    }
    if !dry_run {
        let edit = block_in_place(|| config::remove_token(&server.home, &name))
            .map_err(Problem::conflict)?;
        put_in_force(&server, edit, "the token still works").await?;
        tracing::info!("an operator removed the token {name}");
    }
    Ok(Json(TokenRemoval { name, dry_run }))
}

/// Refuses a change of the token that would not last, or that `serve --set` would override.
fn check_is_editable(server: &Server, name: &TokenName) -> Result<(), Problem> {
    server.check_may_edit().map_err(Problem::conflict)?;
    if server.overrides.iter().any(|set| set.sets_token(name)) {
        return Err(Problem::conflict(format!(
            "`serve --set` sets the token {name}; start the server without that"
        )));
    }
    Ok(())
}

/// Reloads the edited file. If that fails, the edit is undone so that the file does not mislead,
/// and the error begins with `otherwise`.
async fn put_in_force(server: &Server, edit: Edit, otherwise: &str) -> Result<(), Problem> {
    let Err(why) = server.reload().await else { return Ok(()) };
    block_in_place(|| edit.undo()).map_err(Problem::conflict)?;
    Err(Problem::not_in_force(
        why.context(format!("{otherwise}, since the configuration cannot be reloaded")),
    ))
}
