//! Revocations of access: a peer or a token that was removed, lost a grant or got a new credential.
//!
//! They are found by comparing the settings in force with those that were stored last, so a file that
//! was edited while the server was stopped counts too. A grantee's entry has its whole present access.
//! Any later change replaces it, so a grant that is given again is not revoked by a recovery.
//!
//! A returned entry limits the operator's settings until those are within it by themselves.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_queues::{KnownAccess, Loss, RecoveryTables, Result, ReturnedAccess, Store};
use tidepost_wire::{
    Access, Grantee, Grants, Pattern, PublicKey, Revoked, Timestamp, decode, encode,
};

use crate::api::{PeerSettings, Settings};
use crate::server::core::base::Env;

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
    let all = tables.all_known_access()?.into_iter();
    let mut known: BTreeMap<_, _> = all.map(|known| (known.grantee.clone(), known)).collect();
    // A backup of format 1 has no known access, and its settings are older than every entry.
    let is_from_old_backup = known.is_empty() && tables.new_loss()? == Some(Loss::Restored);
    let now = if is_from_old_backup { 0 } else { env.now.wall.0 };
    let peers = env.settings.peers.keys().cloned().map(Grantee::Peer);
    for grantee in peers.chain(env.settings.tokens.keys().cloned().map(Grantee::Token)) {
        let access = access_of(&env.settings, &grantee).expect("the grantee is in the settings");
        match known.remove(&grantee) {
            Some(known) if known.access == access => {}
            Some(known) => record_change(tables, env, known, access)?,
            None => record_addition(tables, grantee, access, now)?,
        }
    }
    for known in known.into_values() {
        add_entry(tables, &known.grantee, None, number_after(env, &known))?;
        tables.clear_known_access(&known.grantee);
    }
    Ok(())
}

/// The least number for a change that is made now, even if the wall clock has gone back.
fn number_after(env: &Env, known: &KnownAccess) -> u64 {
    env.now.wall.0.max(known.last_changed().saturating_add(1))
}

/// Records what a grantee has `left`, under at least this number. Returns the entry's number.
fn add_entry(
    tables: &mut RecoveryTables,
    grantee: &Grantee,
    left: Option<Access>,
    number: u64,
) -> Result<u64> {
    let mut page = tables.revocation_page(grantee.page())?;
    let number = page.record(Revoked::Access { grantee: grantee.clone(), left }, Timestamp(number));
    tables.set_revocation_page(grantee.page(), &page);
    Ok(number)
}

/// Notes a new grantee. It has lost nothing, and so gets an entry only in place of an earlier one.
fn record_addition(
    tables: &mut RecoveryTables,
    grantee: Grantee,
    access: Access,
    mut number: u64,
) -> Result<()> {
    if tables.revocation_page(grantee.page())?.has_entry_for(&grantee) {
        number = add_entry(tables, &grantee, Some(access.clone()), number)?;
    }
    tables.set_known_access(&KnownAccess { grantee, access, admitted: number, granted: number });
    Ok(())
}

/// Records that a grantee now has other access than is `known`.
fn record_change(
    tables: &mut RecoveryTables,
    env: &Env,
    mut known: KnownAccess,
    access: Access,
) -> Result<()> {
    let number =
        add_entry(tables, &known.grantee, Some(access.clone()), number_after(env, &known))?;
    let credential = access.credential.clone();
    if credential != known.access.credential && !is_rotation(env, &known, &credential) {
        known.admitted = number;
    }
    if access != (Access { credential, ..known.access }) {
        known.granted = number;
    }
    tables.set_known_access(&KnownAccess { access, ..known });
    Ok(())
}

/// Whether a peer has rotated to the key `new`. That is the peer's own doing, and so must not count
/// as later than a revocation which this server has yet to get back.
fn is_rotation(env: &Env, known: &KnownAccess, new: &[u8]) -> bool {
    let Grantee::Peer(name) = &known.grantee else { return false };
    let (Ok(from), Ok(to)) = (decode(&known.access.credential), decode::<PublicKey>(new)) else {
        return false;
    };
    env.lineages.iter().any(|lineage| lineage.key_history(name, from).present == to)
}

/// Takes a peer's copy of the entry with this `number`, by which a grantee has `left` no more than
/// that. Stores the limit that follows from it and gives a description, unless there is none.
///
/// Only the part that is later than the operator's last word here counts. So an old entry does
/// nothing, and a change of grants after a restore does not undo a removal that had been lost.
pub(super) fn take_returned_access(
    tables: &mut RecoveryTables,
    env: &Env,
    grantee: &Grantee,
    left: Option<&Access>,
    number: u64,
) -> Result<Option<String>> {
    let Some(mut known) = tables.known_access(grantee)? else { return Ok(None) };
    let present = known.access.clone();
    let mut returned = returned_limit(env, &known, left, number);
    if left.is_some() {
        // The grantee still had access at this entry, so an earlier removal has been undone.
        known.admitted = known.admitted.max(number);
        known.granted = known.granted.max(number);
    }
    // The settings are about to follow the limit, and that must not pass for the operator's change.
    match &returned.left {
        Some(access) => tables.set_known_access(&KnownAccess { access: access.clone(), ..known }),
        None => tables.clear_known_access(grantee),
    }
    let description = match &returned.left {
        Some(access) if *access == present => return Ok(None),
        Some(_) if returned.replaced.is_empty() => format!("{grantee} had lost grants"),
        Some(_) => format!("{grantee} had been replaced"),
        None => format!("{grantee} had been removed"),
    };
    let earlier = tables.returned_access()?.into_iter().find(|earlier| earlier.grantee == *grantee);
    returned.replaced.extend(earlier.into_iter().flat_map(|earlier| earlier.replaced));
    tables.set_returned_access(&returned);
    Ok(Some(description))
}

/// What is left of the `known` access under the parts of a returned entry that are later than it.
fn returned_limit(
    env: &Env,
    known: &KnownAccess,
    left: Option<&Access>,
    number: u64,
) -> ReturnedAccess {
    let KnownAccess { grantee, access: present, .. } = known;
    let outranks_admission = number > known.admitted;
    let mut returned =
        ReturnedAccess { grantee: grantee.clone(), left: None, replaced: Vec::new() };
    let Some(left) = left else {
        returned.left = (!outranks_admission).then(|| present.clone());
        return returned;
    };
    let mut limit = if number > known.granted { present.within(left) } else { present.clone() };
    let credentials = credentials_of(env, grantee, present);
    if outranks_admission && !credentials.contains(&left.credential) {
        limit.credential = left.credential.clone();
        returned.replaced = credentials;
    }
    returned.left = Some(limit);
    returned
}

/// The grantee's present credential, and for a peer every key that it is known to have had.
fn credentials_of(env: &Env, grantee: &Grantee, present: &Access) -> Vec<Bytes> {
    let mut credentials = vec![present.credential.clone()];
    if let Grantee::Peer(name) = grantee {
        credentials.extend(env.keys.of(name).iter().map(encode));
    }
    credentials
}

/// Whether the operator has changed the grantee's access here since the entry with this number.
pub(super) fn is_overruled(store: &Store, grantee: &Grantee, number: u64) -> Result<bool> {
    Ok(store.known_access(grantee)?.is_some_and(|known| known.last_changed() > number))
}

/// Gives the grantee a new entry with its known access.
pub(super) fn restate_entry(
    tables: &mut RecoveryTables,
    env: &Env,
    grantee: &Grantee,
) -> Result<()> {
    let known = tables.known_access(grantee)?;
    let number = known.as_ref().map_or(env.now.wall.0, |known| number_after(env, known));
    add_entry(tables, grantee, known.map(|known| known.access), number)?;
    Ok(())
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
