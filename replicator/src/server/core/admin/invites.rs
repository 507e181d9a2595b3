//! Invites, each of which lets one server, the *guest*, become a peer, or take the place of a peer
//! that has been lost. Such a replacement changes only the peer's key, so its grants and queues
//! stay.
//!
//! An invite can be used once, and only until it expires. It is also valid only in the *era* in
//! which it was made. A new era begins when this server finds that it has lost data, so a restored
//! backup cannot bring a used invite back. This file writes only the trust tables. After a guest
//! has joined, the caller must run `Core::configure`, which adds the guest to the peers.

use std::time::Duration;

use tidepost_queues::{Guest, OpenInvite, Result, Store, TrustTables};
use tidepost_wire::{Grants, Hash, JoinRequest, Joining, PublicKey, Replacement, ServerName};

use crate::server::core::base::{Effects, Env, Reply, Ticket};

/// The most invites that may be open at once, which bounds the cost of reading them all.
const MOST_OPEN: usize = 4096;

/// An operator's request for an invite.
pub(crate) struct InviteRequest {
    pub(crate) ticket: Ticket,
    /// The id of the join request that the guest will present.
    pub(crate) id: Hash,
    /// The name under which the guest becomes a peer.
    pub(crate) guest: ServerName,
    pub(crate) grants: Grants,
    pub(crate) valid_for: Duration,
    /// Present if the guest is to replace the peer of its name.
    pub(crate) replacement: Option<Replacement>,
}

/// What came of a guest's request to join. The guest must not be told before the next sync.
pub(crate) enum JoinResult {
    /// The guest is now on record under this name, and the core must reconfigure.
    Joined(ServerName),
    /// Nothing has changed, and the guest gets this answer.
    Unchanged(Joining),
}

/// Stores an invite, or declines the request.
pub(crate) fn create_invite(
    tables: &mut TrustTables,
    env: &Env,
    out: &mut Effects,
    request: InviteRequest,
) -> Result<()> {
    let InviteRequest { ticket, id, guest, grants, valid_for, replacement } = request;
    let now = env.steady();
    let era = tables.era();
    let mut invites = tables.open_invites()?;
    // Expired invites stay while there is room, so that a guest who comes late is told so.
    if env.may_write() && invites.len() >= MOST_OPEN {
        for invalid in
            invites.extract_if(.., |invite| invite.expires_at <= now || invite.era != era)
        {
            tables.remove_invite(&invalid.id);
        }
    }
    let present_key = env.present_key(&guest);
    let reply = if !env.may_write() {
        Reply::Unknown
    } else if guest == *env.name() {
        Reply::Declined(format!("{guest} is this server; give the name of the one that is to join"))
    } else if present_key.is_some() && replacement.is_none() {
        Reply::Declined(format!(
            "{guest} is a peer already; change it with `tidepost peer set`, or give --replace if a \
             new machine is to take its place"
        ))
    } else if present_key.is_none() && replacement.is_some() {
        Reply::Declined(format!(
            "{guest} is not a peer, so there is nothing to replace; check the name with `tidepost \
             peer list`, or leave out --replace"
        ))
    } else if invites.len() >= MOST_OPEN {
        Reply::Declined(format!(
            "{MOST_OPEN} invites are open, which is the limit; \
             wait for some to be used or to expire"
        ))
    } else {
        tables.add_invite(&OpenInvite { id, guest, grants, expires_at: now.after(valid_for), era });
        if let Some(key) = present_key {
            tables.set_key_to_replace(&id, key);
        }
        replacement.map_or(Reply::Synced, |replacement| Reply::Replacing(replacement.into()))
    };
    out.reply(tables, ticket, reply);
    Ok(())
}

/// Decides on a request to join, from a guest that has proved it holds `key`.
pub(crate) fn admit_guest(
    tables: &mut TrustTables,
    env: &Env,
    out: &mut Effects,
    request: &JoinRequest,
    key: &PublicKey,
) -> Result<JoinResult> {
    let id = request.id();
    let mut known_servers = env.settings.peers.keys().chain([env.name()]);
    let key_holder = known_servers.find(|name| env.present_key(name) == Some(key));
    let used_by = tables.user_of_invite(&id)?;
    let open = tables.open_invite(&id)?.filter(|invite| invite.era == tables.era());

    let answer = match (used_by, open) {
        // A guest that missed the first answer may ask again, for as long as it is a peer.
        (Some((name, user)), _) if user == *key && key_holder == Some(&name) => Joining::Again,
        (Some(_), _) => Joining::Used,
        (None, None) => Joining::Unknown,
        (None, Some(invite)) => match objection_to(tables, env, &invite, key, key_holder)? {
            Some(objection) => objection,
            None => return Ok(JoinResult::Joined(redeem(tables, invite, key)?)),
        },
    };
    let why = match &answer {
        Joining::Again | Joining::Used => "has been used",
        Joining::Expired => "has expired",
        Joining::Refused(_) => "is for a name or a key that is taken",
        Joining::Welcome | Joining::Unknown => "is not known here",
    };
    out.report_refusal(None, "invite", format!("a guest with the key {key}, whose invite {why}"));
    Ok(JoinResult::Unchanged(answer))
}

/// Why the guest with `key` cannot use an open invite. `key_holder` is the known server that has
/// that key.
fn objection_to(
    store: &Store,
    env: &Env,
    invite: &OpenInvite,
    key: &PublicKey,
    key_holder: Option<&ServerName>,
) -> Result<Option<Joining>> {
    let guest = &invite.guest;
    if invite.expires_at <= env.steady() {
        return Ok(Some(Joining::Expired));
    }
    let to_replace = store.key_to_replace(&invite.id)?;
    // The server that replaces a peer may have that peer's key.
    let other_holder = key_holder.filter(|name| *name != guest || to_replace.is_none());
    let why = match (other_holder, to_replace, env.present_key(guest)) {
        (Some(name), _, _) => format!("it knows this key as {name} already"),
        _ if store.is_key_retired(guest, key)? => format!(
            "it never takes this former key of {guest} again; run `tidepost key rotate` here first"
        ),
        (None, None, Some(_)) => format!("it has a peer named {guest} already, with another key"),
        (None, Some(_), None) => format!("it has removed {guest} since; ask for a new invite"),
        // A rotation does not void the invite, or whoever has stolen the old key could do so.
        (None, Some(old), Some(present))
            if present != key && !has_only_rotated_since(env, guest, &old) =>
        {
            format!("it has been given another key for {guest} since; ask for a new invite")
        }
        _ => return Ok(None),
    };
    Ok(Some(Joining::Refused(why)))
}

/// Whether each key that `peer` has had here since `old`, if any, came by a rotation. A key that an
/// operator enters displaces one that has signed for no successor.
fn has_only_rotated_since(env: &Env, peer: &ServerName, old: &PublicKey) -> bool {
    let newest_first = env.keys.of(peer);
    newest_first.iter().position(|key| key == old).is_some_and(|at| {
        newest_first[1..=at].iter().all(|displaced| env.keys.is_superseded(peer, displaced))
    })
}

/// Uses up an invite, records its guest under `key`, and gives the guest's name.
fn redeem(tables: &mut TrustTables, invite: OpenInvite, key: &PublicKey) -> Result<ServerName> {
    let guest = invite.guest.clone();
    let is_replacement = tables.key_to_replace(&invite.id)?.is_some();
    // Any other invite for this name would let the guest back in after it has been removed.
    for other in tables.open_invites()? {
        if other.guest == guest {
            tables.remove_invite(&other.id);
        }
    }
    tables.use_invite(&invite, *key);
    if is_replacement {
        tables.replace_key(&guest, *key)?;
    } else {
        tables.add_guest(&Guest { name: invite.guest, key: *key, grants: invite.grants });
    }
    Ok(guest)
}
