//! Bringing the running peers into line with new settings.
//!
//! `Core::configure` calls this at the start and after each change of settings or keys, with the
//! new settings already in [`Env`]. A hello (the first frame that describes a server to its peer)
//! states the settings, so a peer whose settings have changed gets a new connection. Other
//! connections are left undisturbed. Removing a peer deletes none of its queues.
//!
//! A copy of a stream is *broken*, and stops, if a signature in its history fails. The key
//! configured here may have been wrong, so this file also lets such copies try again. It tells
//! peers of new key rotations too.

use std::collections::BTreeSet;

use tidepost_queues::{BrokenUntil, HistoryTables, Result, Store};
use tidepost_wire::{Frame, Goodbye, Lineage, ServerName};

use crate::server::core::base::{Effect, Effects, Env, Mode};
use crate::server::core::peer::{Peer, Peers, Shared};
use crate::server::core::recovery::await_new_peer;

/// The most broken streams that are fetched in one read of the store.
const BROKEN_PER_READ: usize = 1000;

/// What has changed besides each peer's own settings.
pub(crate) struct Reconfiguration {
    /// Whether the server is starting, so that its peers are being loaded and not added.
    pub(crate) is_start: bool,
    /// Whether something has changed that the hello to every peer states.
    pub(crate) hello_changed: bool,
}

/// Removes, reconfigures and loads peers until the present ones are those of the settings.
pub(crate) fn reconfigure_peers(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
    shared: &mut Shared,
    change: Reconfiguration,
) -> Result<()> {
    let wanted = &env.settings.peers;
    let retried_hosts = retry_streams_broken_by_a_key(&mut store.history(), env, out)?;
    for (name, mut peer) in
        peers.present.all_mut().extract_if(.., |name, _| !wanted.contains_key(name))
    {
        let goodbye = Goodbye::Refused("it has removed this server from its peers".into());
        peer.leave(&mut store.origin(), env, out, shared, goodbye, "it was removed");
        shared.waiters.host_is_away(store, out, &name);
    }
    for (name, settings) in wanted {
        let is_retried = retried_hosts.contains(name);
        let mut peer = match peers.present.all_mut().remove(name) {
            Some(mut peer) => {
                if peer.queues.settings != *settings || change.hello_changed || is_retried {
                    peer.configure(&mut store.origin(), env, out, shared, settings)?;
                }
                peer
            }
            None => {
                let peer = Peer::load(store, env, out, name, settings)?;
                if !change.is_start {
                    await_new_peer(&mut store.recovery(), name);
                }
                peer
            }
        };
        peer.queues.outbox.reconsider_kept();
        peer.queues.outcomes = env.keys.verifier(name);
        // The cursor from which this peer resumes has passed the history that was set aside when
        // the copy broke. Without the cursor, the peer sends that history again.
        if is_retried {
            peer.queues.inbound.forget_cursor(&mut store.follower());
        }
        peers.present.all_mut().insert(name.clone(), peer);
    }
    assert!(peers.present.keys().eq(wanted.keys()), "the present peers are those of the settings");
    Ok(())
}

/// Gives another try to the copies that broke on a signature, since the key that was configured
/// here may have been wrong. Gives their hosts. If the key is still wrong, they break again.
fn retry_streams_broken_by_a_key(
    tables: &mut HistoryTables,
    env: &Env,
    out: &mut Effects,
) -> Result<BTreeSet<ServerName>> {
    let mut hosts = BTreeSet::new();
    if env.mode != Mode::Serve {
        return Ok(hosts);
    }
    let mut after = None;
    loop {
        let page = tables.broken_after(after.as_ref(), BROKEN_PER_READ)?;
        if page.is_empty() {
            return Ok(hosts);
        }
        for broken in page {
            if broken.until == BrokenUntil::Reconfigured
                && env.settings.peers.contains_key(&broken.stream.host)
            {
                tables.unmark_broken(&broken.stream)?;
                out.publish_change(tables, &broken.stream);
                hosts.insert(broken.stream.host.clone());
            }
            after = Some(broken.stream);
        }
    }
}

/// Every lineage (signed chain of a server's keys) that is known: other servers', then this one's.
pub(crate) fn known_lineages(env: &Env) -> impl Iterator<Item = &Lineage> {
    env.lineages.iter().chain([&env.lineage])
}

/// Sends each linked peer the lineages that are known now and are not among `known_before`.
pub(crate) fn send_new_lineages(
    store: &Store,
    env: &Env,
    out: &mut Effects,
    peers: &Peers,
    known_before: &[Lineage],
) {
    let learned: Vec<_> =
        known_lineages(env).filter(|lineage| !known_before.contains(lineage)).collect();
    for connection in peers.present.values().filter_map(Peer::link) {
        for lineage in &learned {
            out.after_sync(store, Effect::Send(connection, Frame::Lineage((*lineage).clone())));
        }
    }
}
