//! Beginning a recovery, and keeping track of the peers that it has yet to compare with.

use tidepost_queues::{Loss, PendingPeer, RecoveryTables, Store};
use tidepost_wire::{Position, ServerName};

use crate::api::Event;
use crate::server::core::base::{DeferredTask, Effects, Env};

/// A peer that is added during a recovery may hold something too.
pub(crate) fn await_new_peer(tables: &mut RecoveryTables, peer: &ServerName, is_added: bool) {
    if is_added && tables.recovering().is_some() {
        tables.set_pending_peer(peer, Some(PendingPeer::Awaited));
    }
}

/// Stops ordering until these peers have been met.
pub(crate) fn begin_recovery(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    cause: Loss,
    peers: Vec<ServerName>,
    old_entries: u64,
) {
    peers.iter().for_each(|peer| tables.set_pending_peer(peer, Some(PendingPeer::Awaited)));
    tables.begin_recovery(cause, old_entries);
    tables.begin_era(env.random.era());
    out.report(Event::Recovering(Some(cause)));
}

/// `peer` has shown something of ours that we lack. If it was late for a recovery, the others have been met.
pub(crate) fn found_loss(tables: &mut RecoveryTables, env: &Env, out: &mut Effects, peer: &ServerName) {
    match tables.pending_peers().get(peer) {
        Some(PendingPeer::Late) => {
            begin_recovery(tables, env, out, tables.recovering().unwrap_or(Loss::Shown), vec![peer.clone()], 0)
        }
        _ if tables.recovering().is_some() => {
            tables.set_pending_peer(peer, tables.pending_peers().get(peer).copied().or(Some(PendingPeer::Awaited)))
        }
        _ => {
            // Nobody knows when it happened, so anything here may have been written since.
            tables.set_trusted(Position(0));
            begin_recovery(
                tables,
                env,
                out,
                Loss::Shown,
                env.settings.peers.keys().cloned().collect(),
                env.fifo_at_start,
            );
            out.defer(DeferredTask::MarkAllAsSent);
        }
    }
}

/// Whether a recovery has yet to compare with this peer, and may now.
pub(crate) fn is_due_to_compare(store: &Store, env: &Env, peer: &ServerName) -> bool {
    match store.pending_peers().get(peer) {
        Some(PendingPeer::Deferred) => peers_that_are(store, &env, &[PendingPeer::Awaited]).next().is_none(),
        pending_peers => pending_peers.is_some(),
    }
}

/// The peers that stand so with a recovery.
pub(crate) fn peers_that_are<'a>(
    store: &'a Store,
    env: &'a Env,
    wanted: &'a [PendingPeer],
) -> impl Iterator<Item = &'a ServerName> {
    store
        .pending_peers()
        .iter()
        .filter(|(peer, pending_peers)| wanted.contains(pending_peers) && env.settings.peers.contains_key(peer))
        .map(|(peer, _)| peer)
}

pub(crate) const AWAITED: &[PendingPeer] = &[PendingPeer::Awaited, PendingPeer::Deferred];
