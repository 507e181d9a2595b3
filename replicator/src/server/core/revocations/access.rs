//! Revocations of access: a peer or a token that was removed, lost a grant or got a new credential.
//!
//! They are found by comparing the settings in force with those that were stored last, so a file that
//! was edited while the server was stopped counts too. A grantee's entry has its whole present access.
//! Any later change replaces it, so a grant that is given again is not revoked by a recovery.
//!
//! A returned entry limits the operator's settings until those are within it by themselves.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_queues::{RecoveryTables, Result, ReturnedAccess, Store};
use tidepost_wire::{Access, Grantee, Grants, Pattern, PublicKey, Revoked, decode, encode};

use crate::api::{PeerSettings, Settings};
use crate::server::core::base::Env;

/// The most earlier credentials that an entry lists.
const RETIRED_LISTED: usize = 16;

fn access_of_peer(peer: &PeerSettings) -> Access {
    let texts = |patterns: &[Pattern]| patterns.iter().map(ToString::to_string).collect();
    let Grants { read, append, write } = &peer.grants;
    let credential = encode(&peer.key);
    Access { credential, read: texts(read), append: texts(append), write: texts(write) }
}

fn access_of(settings: &Settings, grantee: &Grantee) -> Option<Access> {
    match grantee {
        Grantee::Peer(name) => settings.peers.get(name).map(access_of_peer),
        Grantee::Token(name) => settings.tokens.get(name).cloned(),
    }
}

/// Replaces the access of a grantee that `settings` has. `None` removes the grantee.
fn set_access(settings: &mut Settings, grantee: &Grantee, access: Option<Access>) {
    match (grantee, access) {
        (Grantee::Token(name), Some(access)) => {
            settings.tokens.insert(name.clone(), access);
        }
        (Grantee::Token(name), None) => {
            settings.tokens.remove(name);
        }
        (Grantee::Peer(name), Some(Access { credential, read, append, write })) => {
            let patterns =
                |texts: Vec<String>| texts.iter().flat_map(|text| text.parse()).collect();
            let peer = settings.peers.get_mut(name).expect("only a present peer is limited");
            peer.key = decode(&credential).unwrap_or(peer.key);
            peer.grants =
                Grants { read: patterns(read), append: patterns(append), write: patterns(write) };
        }
        (Grantee::Peer(name), None) => {
            settings.peers.remove(name);
        }
    }
}

/// Brings the record up to date with the settings in force.
pub(crate) fn record_access(tables: &mut RecoveryTables, env: &Env) -> Result<()> {
    let settings = &env.settings;
    let mut known: BTreeMap<_, _> = tables.known_access()?.into_iter().collect();
    let peers = settings.peers.keys().cloned().map(Grantee::Peer);
    for grantee in peers.chain(settings.tokens.keys().cloned().map(Grantee::Token)) {
        let before = known.remove(&grantee);
        record_change(tables, env, grantee, before)?;
    }
    for (grantee, before) in known {
        record_change(tables, env, grantee, Some(before))?;
    }
    Ok(())
}

/// Records how a grantee's access differs from what it was `before`, if it does.
fn record_change(
    tables: &mut RecoveryTables,
    env: &Env,
    grantee: Grantee,
    before: Option<Access>,
) -> Result<()> {
    let left = access_of(&env.settings, &grantee);
    if left == before {
        return Ok(());
    }
    tables.set_known_access(grantee.clone(), left.clone());
    if before
        .as_ref()
        .zip(left.as_ref())
        .is_some_and(|(old, new)| is_rotation(env, &grantee, old, new))
    {
        return Ok(());
    }
    let number = grantee.page();
    let mut page = tables.revocation_page(number)?;
    let listed = page.entries().iter().find_map(|entry| match &entry.revoked {
        Revoked::Access { grantee: other, retired, .. } if *other == grantee => Some(retired),
        _ => None,
    });
    // A new grantee has lost nothing.
    if before.is_none() && listed.is_none() {
        return Ok(());
    }
    let mut retired = listed.cloned().unwrap_or_default();
    retired.extend(before.map(|before| before.credential));
    retired.retain(|old| left.as_ref().is_none_or(|left| left.credential != *old));
    retired.drain(..retired.len().saturating_sub(RETIRED_LISTED));
    page.record(Revoked::Access { grantee, left, retired }, env.now.wall);
    tables.set_revocation_page(number, &page);
    Ok(())
}

/// Whether only a peer's key has changed, by a rotation. That is the peer's own doing, and so must
/// not count as later than a revocation which this server has yet to get back.
fn is_rotation(env: &Env, grantee: &Grantee, old: &Access, new: &Access) -> bool {
    let Grantee::Peer(name) = grantee else { return false };
    let (Ok(from), Ok(to)) = (decode(&old.credential), decode::<PublicKey>(&new.credential)) else {
        return false;
    };
    *old == Access { credential: old.credential.clone(), ..new.clone() }
        && env.lineages.iter().any(|lineage| lineage.key_history(name, from).present == to)
}

/// Stores the limit that follows from a returned entry. Gives a description of it, or `None` if the
/// settings are within it already.
pub(super) fn note_returned_access(
    tables: &mut RecoveryTables,
    env: &Env,
    grantee: &Grantee,
    left: &Option<Access>,
    retired: &[Bytes],
) -> Option<String> {
    let present = access_of(&env.settings, grantee)?;
    let known = match grantee {
        Grantee::Peer(name) => env.keys.of(name).iter().map(encode).collect(),
        Grantee::Token(_) => vec![present.credential.clone()],
    };
    // A credential that the entry has not heard of may be newer than the entry. A peer can change its
    // key by itself, so it is removed whatever that is.
    let is_older = known.iter().any(|credential| retired.contains(credential));
    let is_replaced =
        is_older && left.as_ref().is_some_and(|left| !known.contains(&left.credential));
    if left.is_none() && !is_older && matches!(grantee, Grantee::Token(_)) {
        return None;
    }
    let replaced = if is_replaced { known } else { Vec::new() };
    let returned = ReturnedAccess { grantee: grantee.clone(), left: left.clone(), replaced };
    let description = match limited(&present, &returned) {
        None => format!("{grantee} had been removed"),
        Some(_) if is_replaced => format!("{grantee} had been replaced"),
        Some(access) if access != present => format!("{grantee} had lost grants"),
        Some(_) => return None,
    };
    tables.set_returned_access(&returned);
    Some(description)
}

/// What is left of the `given` access under a returned limit.
fn limited(given: &Access, returned: &ReturnedAccess) -> Option<Access> {
    let left = returned.left.as_ref()?;
    let is_replaced = returned.replaced.contains(&given.credential);
    let credential = if is_replaced { &left.credential } else { &given.credential }.clone();
    Some(Access { credential, ..given.within(left) })
}

/// Cuts the operator's settings down to the returned limits, and forgets each limit that they keep
/// by themselves. The operator can then grant more again.
pub(crate) fn limit_to_returned(store: &mut Store, settings: &mut Settings) -> Result<()> {
    for returned in store.returned_access()? {
        let grantee = &returned.grantee;
        let given = access_of(settings, grantee);
        let left = given.as_ref().and_then(|given| limited(given, &returned));
        if left == given {
            store.recovery().clear_returned_access(grantee);
            continue;
        }
        if let (Grantee::Peer(name), None) = (grantee, &left) {
            store.trust().remove_guest(name);
        }
        set_access(settings, grantee, left);
    }
    Ok(())
}

/// The grantees to whom the operator's settings give too much, each with the access that is in force.
pub(crate) fn returned_limits(store: &Store, env: &Env) -> Result<Vec<(Grantee, Option<Access>)>> {
    let grantees = store.returned_access()?.into_iter().map(|returned| returned.grantee);
    Ok(grantees.map(|grantee| (grantee.clone(), access_of(&env.settings, &grantee))).collect())
}
