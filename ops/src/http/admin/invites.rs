//! `/v1/admin/invites` and `/v1/admin/join`: the two halves of making two servers peers, which know
//! each other's keys and replicate with each other, without exchanging keys by hand.
//!
//! The inviter makes an invite, a single-use secret that names the invited server. That server
//! joins by dialling the inviter with it, and then writes the inviter into its own configuration.
//! An invite cannot be used twice, so all that could fail here is checked before the inviter is
//! dialled.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use tidepost_wire::{Grants, Invite, Joining, PublicKey, ServerName, limits};
use tokio::task::block_in_place;

use super::peers;
use crate::base::output::plain_line;
use crate::config::{self, parse_address};
use crate::http::request::body::Body;
use crate::http::request::parts;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Invitation, Invited, JoinRequest, PeerChange, PeerChanged};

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
    let Invitation { name, address, read, append, write, expires } =
        serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    let address = parse_address(&address).map_err(Problem::bad_request)?;
    let valid_for = parts::duration("expires", expires.as_deref().or(Some("24h")))?;
    let lists = [read, append, write].map(Option::unwrap_or_default);
    if lists.iter().any(|patterns| patterns.len() > limits::PATTERNS) {
        return Err(Problem::bad_request("a list holds at most 1024 items"));
    }
    let [read, append, write] = lists;
    let invite = server
        .node
        .invite(name.clone(), address, Grants { read, append, write }, valid_for)
        .await?;
    tracing::info!(peer = %name, "an operator invited {name}");
    Ok(Json(Invited { name, invite: invite.to_string(), expires_in_s: valid_for.as_secs_f64() }))
}

/// Dial the server that made an invite, and become peers with it.
///
/// An invite that is used, expired or unknown there gets `410`.
#[utoipa::path(
    post, path = "/v1/admin/join", operation_id = "joinPeer",
    request_body = JoinRequest,
    responses((status = 200, description = "The inviter, as a peer here", body = PeerChanged)),
)]
pub(crate) async fn join(
    State(server): State<Arc<Server>>,
    Body(body, _memory): Body,
) -> Answer<PeerChanged> {
    let JoinRequest { invite, read, append, write } =
        serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    let invite: Invite = invite.parse().map_err(Problem::bad_request)?;
    let inviter = &invite.inviter;
    let address = parse_address(&invite.address).map_err(Problem::bad_request)?;
    let known = server.peers().await.remove(inviter);
    let others =
        known.iter().flat_map(|peer| &peer.addresses).filter(|other| **other != address).cloned();
    let addresses = [address.clone()].into_iter().chain(others).collect();
    let mut change = PeerChange {
        address: Some(addresses),
        read,
        append,
        write,
        ..PeerChange::new(inviter.clone(), invite.key)
    };
    check_can_join(&server, &invite, known.as_ref().map(|peer| peer.key), &change)
        .map_err(|problem| problem.and("the invite has not been used"))?;

    let key = server.key.lock().await.clone();
    let (joining, present_key) = tidepost_replicator::join(&key, &invite).await.map_err(|error| {
        let cause = plain_line(&error.to_string()).into_owned();
        let detail = format!("could not join {inviter} at {address}: {cause}; check that it runs there, and try again");
        Problem::new(StatusCode::BAD_GATEWAY, detail)
    })?;
    check_welcome(joining, inviter, known.is_some())?;
    change.key = Some(present_key.to_string());
    let changed = peers::apply(
        &server,
        &change,
        if known.is_some() { config::set_peer } else { config::add_peer },
    )
    .await;
    let changed =
        changed.map_err(|problem| problem.and("mend that, and join again with the same invite"))?;
    tracing::info!(peer = %inviter, "an operator joined {inviter}");
    peers::answer(&server, inviter, None, changed).await
}

/// Fails unless the inviter's answer makes the two peers. `is_peer` says whether the inviter is a
/// peer here already.
fn check_welcome(joining: Joining, inviter: &ServerName, is_peer: bool) -> Result<(), Problem> {
    let gone = |why: &str| {
        let detail =
            format!("the invite {why}; ask the operator of {inviter} for a new one if you need it");
        Err(Problem::new(StatusCode::GONE, detail).rejected())
    };
    match joining {
        Joining::Welcome => Ok(()),
        // This server has used the invite before, and that join did not get as far as the file.
        Joining::Again if !is_peer => Ok(()),
        Joining::Again => gone(&format!("has been used, and {inviter} is a peer already")),
        Joining::Used => gone("has been used"),
        Joining::Expired => gone("has expired"),
        Joining::Unknown => {
            gone(&format!("is unknown at {inviter}, which may have been restored since"))
        }
        Joining::Refused(why) => {
            Err(Problem::conflict(format!("{inviter} refused the invite: {}", plain_line(&why))))
        }
    }
}

/// Checks all that could keep the inviter from becoming a peer here, so that the invite is not used
/// up in vain. `key_in_force` is the key by which this server now knows the inviter, if it is a
/// peer already.
fn check_can_join(
    server: &Server,
    Invite { inviter, guest, key, .. }: &Invite,
    key_in_force: Option<PublicKey>,
    change: &PeerChange,
) -> Result<(), Problem> {
    let config = server.config();
    let name = &config.node.name;
    let written = config.node.peers.get(inviter).map(|peer| peer.key);
    if guest != name {
        return Err(Problem::conflict(format!(
            "the invite is for {guest}, and this server is {name}; ask for one in that name"
        )));
    }
    if key_in_force.is_some() && ![key_in_force, written].contains(&Some(*key)) {
        return Err(Problem::conflict(format!(
            "{inviter} is a peer already, with another key than the invite's; if that is right, run `tidepost peer remove {inviter}` first"
        )));
    }
    server.check_may_edit().map_err(Problem::conflict)?;
    peers::check_not_overridden(server, change)?;
    block_in_place(|| config::rehearse_peer(&server.home, change)).map_err(Problem::conflict)
}
