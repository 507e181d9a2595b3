//! `/v1/admin/invites`: makes an invite, a single-use secret with which the server that it names
//! becomes a peer, or takes the place of a peer that has been lost. Peers know each other's keys
//! and replicate with each other. `join.rs` has the other server's half.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use tidepost_wire::{Grants, limits};

use crate::config::parse_address;
use crate::http::request::body::Body;
use crate::http::request::parts;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Invitation, Invited};

/// Make an invite, with which one server can become a peer, once.
#[utoipa::path(
    post, path = "/v1/admin/invites", operation_id = "invitePeer",
    request_body = Invitation,
    responses((status = 200, description = "The invite, which is now valid", body = Invited)),
)]
pub(crate) async fn invite(
    State(server): State<Arc<Server>>,
    Body(body, _memory): Body,
) -> Answer<Invited> {
    let Invitation { name, address, replace, read, append, write, expires } =
        serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    let address =
        address.as_deref().map(parse_address).transpose().map_err(Problem::bad_request)?;
    let valid_for = parts::duration("expires", expires.as_deref().or(Some("24h")))?;
    let lists = [read, append, write].map(Option::unwrap_or_default);
    if lists.iter().any(|patterns| patterns.len() > limits::PATTERNS) {
        return Err(Problem::bad_request("a list holds at most 1024 items"));
    }
    let [read, append, write] = lists;
    let grants = Grants { read, append, write };
    let invite = if replace {
        if grants != Grants::default() {
            let why = "a replaced peer keeps its grants; change them with `tidepost peer set`";
            return Err(Problem::bad_request(why));
        }
        let address = address.or_else(|| own_address(&server)).unwrap_or_default();
        server.node.invite_replacement(name.clone(), address, valid_for).await?
    } else {
        let missing = || Problem::bad_request("give the address at which this server is dialled");
        server.node.invite(name.clone(), address.ok_or_else(missing)?, grants, valid_for).await?
    };
    tracing::info!(peer = %name, "an operator invited {name}");
    Ok(Json(Invited { name, invite: invite.to_string(), expires_in_s: valid_for.as_secs_f64() }))
}

/// The address at which this server listens for peers, if that names one interface and one port.
fn own_address(server: &Server) -> Option<String> {
    let bound = server.home.addresses().and_then(|addresses| addresses.link);
    let address = bound.or(server.config().link_listen.0)?;
    (!address.ip().is_unspecified() && address.port() != 0).then(|| address.to_string())
}
