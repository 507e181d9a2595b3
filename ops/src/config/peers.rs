//! Builds the peers, the servers that this one exchanges streams with, from `[peers.NAME]` tables.
//!
//! Every peer has a key that no other peer has, and a name that differs from the server's own. The
//! settings of a link, the connection to a peer, can be given at the top of the file for all peers,
//! and in a peer's table for that one. An entry is one setting as it was written, and its path here
//! is always `peers`, the peer's name, and then the setting.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use tidepost_replicator::{LinkSettings, PeerSettings};
use tidepost_wire::ServerName;

use super::entries::Entry;
use super::keys::{Keys, apply, check_known, names, set, value_of};
use super::values::{
    DAY, LONGEST, duration, flag, list, number, parse_address, parsed, rate, size, text, timer,
};
use crate::schema::FollowFrom;

/// The settings of a link, which are valid at the top of the file and in a peer's table.
pub(super) const LINK: Keys<LinkSettings> = &[
    ("link.redial_max", |l, v| set(&mut l.redial_max, timer(v))),
    ("link.dead_after", |l, v| set(&mut l.dead_after, timer(v))),
    ("link.expire_after", |l, v| set(&mut l.expire_after, timer(v))),
    ("link.compress", |l, v| set(&mut l.compress, flag(v))),
    ("flow.max_in_flight", |l, v| set(&mut l.max_in_flight, number(v, 1..=1 << 20))),
    ("flow.max_in_flight_bytes", |l, v| set(&mut l.max_in_flight_bytes, size(v, 1024..=1 << 30))),
    ("flow.stall_after", |l, v| set(&mut l.stall_after, timer(v))),
    ("flow.retry_max", |l, v| set(&mut l.retry_max, duration(v, Duration::from_millis(1)..=DAY))),
];

/// The settings that only a peer's table has.
const PEER: Keys<PeerSettings> = &[
    ("key", |p, v| set(&mut p.key, parsed(v))),
    ("address", |p, v| set(&mut p.addresses, list(v, |item| text(item).and_then(parse_address)))),
    ("via", |p, v| set(&mut p.via, list(v, parsed))),
    ("relay", |p, v| set(&mut p.relay, flag(v))),
    ("rate", |p, v| set(&mut p.link.rate, rate(v).map(Some))),
    ("read", |p, v| set(&mut p.grants.read, list(v, parsed))),
    ("append", |p, v| set(&mut p.grants.append, list(v, parsed))),
    ("write", |p, v| set(&mut p.grants.write, list(v, parsed))),
    ("follow", |p, v| set(&mut p.follow, list(v, parsed))),
    ("follow_from", |p, v| {
        set(&mut p.follow_from_now, parsed(v).map(|from: FollowFrom| from == FollowFrom::Now))
    }),
    ("expect_offline", |p, v| set(&mut p.expect_offline, duration(v, Duration::ZERO..=LONGEST))),
];

/// Builds all peers of the server `own_name`. `link` has the defaults for their links.
pub(super) fn build(
    entries: &[&Entry],
    own_name: &ServerName,
    link: LinkSettings,
) -> Result<BTreeMap<ServerName, PeerSettings>> {
    let mut peers = BTreeMap::<ServerName, PeerSettings>::new();
    for (name, entries) in group_by_peer(entries)? {
        let (peer, key_entry) = build_peer(&name, &entries, link)?;
        if name == *own_name {
            return Err(
                key_entry.error(format!("{name} is this server, which cannot be its own peer"))
            );
        }
        if let Some((other, _)) = peers.iter().find(|(_, other)| other.key == peer.key) {
            return Err(key_entry.error(format!(
                "the peers {other} and {name} have the same key; each needs its own"
            )));
        }
        peers.insert(name, peer);
    }
    Ok(peers)
}

/// Sorts the entries by peer. No list in the result is empty.
fn group_by_peer<'a>(entries: &[&'a Entry]) -> Result<BTreeMap<ServerName, Vec<&'a Entry>>> {
    let mut peers = BTreeMap::<ServerName, Vec<&Entry>>::new();
    for entry in entries {
        if entry.path.len() <= 2 && entry.value.is_some() {
            return Err(entry.error("each peer is a table of its own, such as [peers.north]"));
        }
        // An empty `[peers]` names no peer.
        let [_, spelling, setting @ ..] = &entry.path[..] else { continue };
        if looks_like_rest_of_name(setting) {
            let whole = entry.path[1..entry.path.len() - 1].join(".");
            return Err(
                entry.error(format!("a name with dots needs quotes: write [peers.{whole:?}]"))
            );
        }
        let name: ServerName = spelling.parse().map_err(|error| entry.error(error))?;
        let earlier = peers.entry(name.clone()).or_default();
        // Only a `--set` may spell the name differently from the file.
        if earlier.first().is_some_and(|first| first.path[1] != *spelling)
            && !entry.source.starts_with("--set")
        {
            return Err(entry
                .error(format!("the peer {name} is there twice, since names ignore letter case")));
        }
        earlier.push(entry);
    }
    Ok(peers)
}

/// Whether what follows a peer's name is more of that name and then a setting, as TOML makes of
/// `[peers.north.example]`.
fn looks_like_rest_of_name(setting: &[String]) -> bool {
    let [first, .., last] = setting else { return false };
    first != "link" && first != "flow" && names(PEER).any(|key| key == last)
}

/// Builds one peer. It also gives the entry of the peer's key, to which later errors can point.
fn build_peer<'a>(
    name: &ServerName,
    entries: &[&'a Entry],
    link: LinkSettings,
) -> Result<(PeerSettings, &'a Entry)> {
    for entry in entries {
        check_known(entry, &entry.path[2..], names(PEER).chain(names(LINK)))?;
    }
    let last_entry = |key| entries.iter().rfind(|entry| entry.path[2..] == [key]);
    let Some(key) = last_entry("key") else {
        let why =
            format!("the peer {name} has no key; add the one that `tidepost id` prints there");
        return Err(entries[0].error(why));
    };
    let mut peer = PeerSettings::new(value_of(key, parsed)?);
    peer.link = link;
    for entry in entries {
        apply(PEER, &mut peer, entry, &entry.path[2..])?;
        apply(LINK, &mut peer.link, entry, &entry.path[2..])?;
    }
    if peer.via.contains(name)
        && let Some(via) = last_entry("via")
    {
        return Err(via.error(format!(
            "{name} cannot be reached via itself; name the relay that leads to it"
        )));
    }
    Ok((peer, key))
}
