//! `/v1/admin/join`: uses an invite, a single-use secret from another server, to make the two
//! servers peers without exchanging keys by hand.
//!
//! This server dials the inviter with the invite, and then writes the inviter into its own
//! configuration. An invite cannot be used twice, so all that could fail here is checked before the
//! inviter is dialled.
//!
//! An invite may ask this server to replace one that was lost. It then begins to recover before it
//! dials, so that it orders no write over the lost history even if the rest fails. Each step may be
//! repeated, so the same request finishes a join that was cut short.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use tidepost_wire::{Invite, Joining, PublicKey, Replacement, ServerName, Terms};
use tokio::task::block_in_place;

use super::{key, peers};
use crate::base::output::plain_line;
use crate::config::{self, parse_address};
use crate::http::request::body::Body;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{FollowFrom, JoinRequest, PeerChange, PeerChanged};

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
    let JoinRequest { invite, no_dial, read, append, write } =
        serde_json::from_slice(&body).map_err(Problem::bad_request)?;
    let invite: Invite = invite.parse().map_err(Problem::bad_request)?;
    let inviter = &invite.inviter;
    if no_dial && invite.replacement.is_none() {
        return Err(Problem::bad_request(
            "only an invite to replace a server works without dialling; use `tidepost peer add` at \
             both ends",
        ));
    }
    let known = server.peers().await.remove(inviter);
    let known_addresses = known.as_ref().map_or(&[][..], |peer| &peer.addresses);
    let mut change =
        PeerChange { read, append, write, ..PeerChange::new(inviter.clone(), invite.key) };
    if let Some(replacement) = &invite.replacement
        && known.is_none()
    {
        restore_terms(&mut change, replacement.terms.clone());
    }
    let to_dial = if no_dial { Vec::new() } else { addresses_to_dial(&invite, known_addresses)? };
    check_can_join(&server, &invite, known.as_ref().map(|peer| peer.key), &change)
        .and_then(|()| check_can_set_address(&server, &invite, &to_dial, known_addresses))
        .map_err(|problem| problem.and("the invite has not been used"))?;

    if let Some(replacement) = &invite.replacement {
        become_replacement(&server, &invite, replacement).await?;
    }
    if !to_dial.is_empty() {
        let Presented { joining, inviter_key, address } =
            present(&server, &invite, &to_dial).await?;
        // A replacement may have had the inviter as a peer from the start.
        check_welcome(joining, inviter, known.is_some() && invite.replacement.is_none())?;
        change.key = Some(inviter_key.to_string());
        if invite.replacement.is_none() || !known_addresses.contains(&address) {
            let others = known_addresses.iter().filter(|other| **other != address).cloned();
            change.address = Some([address.clone()].into_iter().chain(others).collect());
        }
    }
    let edit = if known.is_some() { config::set_peer } else { config::add_peer };
    let changed = peers::apply(&server, &change, edit).await;
    let changed =
        changed.map_err(|problem| problem.and("mend that, and join again with the same invite"))?;
    tracing::info!(peer = %inviter, "an operator joined {inviter}");

    let mut answer = peers::answer(&server, inviter, None, changed).await?;
    let own_key = server.key.lock().await.public();
    let newest_known = invite.replacement.as_ref().and_then(|lost| lost.former_keys.first());
    if to_dial.is_empty() && newest_known != Some(&own_key) {
        answer.warnings.push(format!(
            "{inviter} has not been dialled, and refuses this server until its operator runs \
             `tidepost peer set {} --key {own_key}`",
            invite.guest
        ));
    }
    Ok(answer)
}

/// Fills in the settings that the lost server had for the inviter. Any grant that the operator has
/// given replaces all of its grants.
fn restore_terms(change: &mut PeerChange, Terms { grants, follow, follows_from_now }: Terms) {
    if change.read.is_none() && change.append.is_none() && change.write.is_none() {
        change.read = Some(grants.read);
        change.append = Some(grants.append);
        change.write = Some(grants.write);
    }
    change.follow = Some(follow);
    change.follow_from = follows_from_now.then_some(FollowFrom::Now);
}

/// Where to present the invite, in order. `known` are the addresses that this server has for the
/// inviter. A replacement tries those first, since they are the ones that the lost server used.
fn addresses_to_dial(invite: &Invite, known: &[String]) -> Result<Vec<String>, Problem> {
    let is_replacement = invite.replacement.is_some();
    let mut addresses = if is_replacement { known.to_vec() } else { Vec::new() };
    if !is_replacement || !invite.address.is_empty() {
        let address = parse_address(&invite.address).map_err(Problem::bad_request)?;
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// Fails if the join may have to write an address for the inviter, and that would have no effect.
fn check_can_set_address(
    server: &Server,
    invite: &Invite,
    to_dial: &[String],
    known: &[String],
) -> Result<(), Problem> {
    if invite.replacement.is_some() && to_dial.iter().all(|address| known.contains(address)) {
        return Ok(());
    }
    let address = Some(to_dial.to_vec());
    let change = PeerChange { address, ..PeerChange::new(invite.inviter.clone(), invite.key) };
    peers::check_not_overridden(server, &change)
}

/// Begins the recovery, and writes the former keys into `server.key`, where they outlive `data/`.
async fn become_replacement(
    server: &Server,
    invite: &Invite,
    replacement: &Replacement,
) -> Result<(), Problem> {
    server.node.accept_replacement(invite).await?;
    let mut key = server.key.lock().await;
    let new = key.replacing(&invite.guest, &replacement.former_keys);
    if new.lineage() == key.lineage() {
        return Ok(());
    }
    let installed = key::install(server, &mut key, new).await;
    installed.map_err(|problem| problem.and("mend that, and join again with the same invite"))
}

/// An inviter's answer to an invite.
struct Presented {
    joining: Joining,
    /// The inviter's present key, which differs from the invite's after a rotation.
    inviter_key: PublicKey,
    /// Where the inviter answered.
    address: String,
}

/// Presents the invite at the first of `addresses` where the inviter answers.
async fn present(
    server: &Server,
    invite: &Invite,
    addresses: &[String],
) -> Result<Presented, Problem> {
    let key = server.key.lock().await.clone();
    let mut failures = Vec::new();
    for address in addresses {
        let mut there = invite.clone();
        there.address = address.clone();
        match tidepost_replicator::join(&key, &there).await {
            Ok((joining, inviter_key)) => {
                return Ok(Presented { joining, inviter_key, address: there.address });
            }
            Err(error) => failures.push(format!("{address}: {}", plain_line(&error.to_string()))),
        }
    }
    let otherwise = match invite.replacement {
        Some(_) => ", or give --no-dial if it cannot be reached from here",
        None => "",
    };
    let detail = format!(
        "could not join {} at {}; check that it runs there, and try again{otherwise}",
        invite.inviter,
        failures.join("; nor at ")
    );
    Err(Problem::new(StatusCode::BAD_GATEWAY, detail))
}

/// Fails unless the inviter's answer makes the two peers. `is_done` says whether an earlier
/// join by this invite is known to have finished here.
fn check_welcome(joining: Joining, inviter: &ServerName, is_done: bool) -> Result<(), Problem> {
    let gone = |why: &str| {
        let detail =
            format!("the invite {why}; ask the operator of {inviter} for a new one if you need it");
        Err(Problem::new(StatusCode::GONE, detail).rejected())
    };
    match joining {
        Joining::Welcome => Ok(()),
        // This server has used the invite before, and that join did not get as far as the file.
        Joining::Again if !is_done => Ok(()),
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
    Invite { inviter, guest, key, replacement, .. }: &Invite,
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
    // A server that is rebuilt from an old configuration may have an outdated key for the inviter.
    let is_other_key = key_in_force.is_some() && ![key_in_force, written].contains(&Some(*key));
    if is_other_key && replacement.is_none() {
        return Err(Problem::conflict(format!(
            "{inviter} is a peer already, with another key than the invite's; if that is right, \
             run `tidepost peer remove {inviter}` first"
        )));
    }
    server.check_may_edit().map_err(Problem::conflict)?;
    peers::check_not_overridden(server, change)?;
    block_in_place(|| config::rehearse_peer(&server.home, change)).map_err(Problem::conflict)
}
