//! Putting a new server in the place of a lost one, under the same name.
//!
//! A peer of the lost server, the *inviter*, describes that server in an invite. The new server
//! *accepts* the description on its operator's word: it takes the former keys as its own, and
//! begins a recovery, in which it orders no writes until it has got back what others hold of its
//! streams. `invites` has the step between the two, in which the inviter changes to the new key.

use std::collections::BTreeSet;

use tidepost_queues::{Loss, PendingPeer, Result, Store};
use tidepost_wire::{
    Grants, Hash, Pattern, Position, PublicKey, Replacement, ServerName, Terms, limits,
};

use super::trust::record_own_former_keys;
use crate::server::core::base::{Effects, Env};
use crate::server::core::mesh::Mesh;
use crate::server::core::recovery::begin_recovery;

/// What this server can tell the server that is to replace the peer `lost`.
pub(crate) fn describe_lost_peer(
    store: &Store,
    env: &Env,
    mesh: &Mesh,
    lost: &ServerName,
) -> Result<Replacement> {
    // Another server's key may once have been entered for this peer by mistake.
    let is_anothers = |key: &PublicKey| {
        let mut servers = env.settings.peers.keys().chain([env.name()]);
        servers.any(|other| other != lost && env.present_key(other) == Some(key))
    };
    let keys = env.keys.of(lost).iter().copied().filter(|key| !is_anothers(key));

    let mut others = BTreeSet::from_iter(store.writers_to(lost, limits::INVITE_SERVERS)?);
    others.extend(mesh.partners_of(lost).filter(|other| *other != env.name()).cloned());

    let assumed =
        Terms { grants: Grants::default(), follow: vec![Pattern::all()], follows_from_now: false };
    let mut terms = store.terms_of(lost)?.unwrap_or(assumed);
    // Terms come only on a direct connection. What this server may read also comes through relays
    // and bundles, and so may have been narrowed since.
    terms.grants.read = store.following(lost)?.readable;
    Ok(Replacement {
        former_keys: keys.take(limits::FORMER_KEYS).collect(),
        others: others.into_iter().take(limits::INVITE_SERVERS).collect(),
        terms,
    })
}

/// Acts on the invite `id`, unless that has been done before, and tells whether it did. The caller
/// must then end all links, whose comparisons lacked the former keys, and run `Core::configure`.
pub(crate) fn accept_replacement(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    id: &Hash,
    inviter: ServerName,
    replacement: Replacement,
) -> Result<bool> {
    if store.has_accepted(id)? {
        return Ok(false);
    }
    let Replacement { former_keys, others, .. } = replacement;
    let has_new_keys = record_own_former_keys(&mut store.trust(), env, former_keys)?;
    let is_first = !store.has_accepted_any()?;
    store.trust().set_accepted(id);

    let mut tables = store.recovery();
    if is_first && tables.recovering().is_none() {
        // The server may have ordered writes since it was made, and so after the loss.
        tables.set_trusted(Position(0));
    }
    // A second invite, from another of the lost server's peers, usually brings only that peer.
    // Those that have been compared with, or that an operator has given up, are not waited for
    // again.
    let is_settled = |name: &ServerName| match tables.pending_peers().get(name) {
        Some(state) => *state == PendingPeer::Late,
        None => !is_first && !has_new_keys && env.settings.peers.contains_key(name),
    };
    let known = others.into_iter().chain(env.settings.peers.keys().cloned());
    let awaited = known.filter(|name| !is_settled(name)).chain([inviter]);
    let (peers, strangers): (Vec<_>, Vec<_>) = awaited
        .filter(|name| name != env.name())
        .partition(|name| env.settings.peers.contains_key(name));
    for name in &strangers {
        tables.set_pending_peer(name, Some(PendingPeer::Named));
    }
    // Nothing in the inbound queue here is from before the loss.
    let old_entries = 0;
    begin_recovery(&mut tables, env, out, Loss::Replaced, peers, old_entries);
    Ok(true)
}
