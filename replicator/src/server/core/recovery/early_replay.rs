//! Applying lost deltas (writes) again before a recovery has ended, because the disk could not hold
//! them all until then.
//!
//! The servers where deltas were submitted give back the batches that they have kept, each in the
//! order of its Lamport stamps. The host *stages* those, and applies them in the order of all
//! stamps. It may do so as soon as no history can come back any more, as far as the lowest stamp
//! that any peer has reached. A retention rule can then trim the result.
//!
//! This happens only on a disk that is short of space. There a peer that is ahead of the others is
//! not asked for more, so at most one answer of each peer waits.

use tidepost_queues::{PendingPeer, RecoveryTables, Store};
use tidepost_wire::ServerName;

use super::progress::pending_peers;
use crate::server::core::base::Env;

/// Records that all of `peer`'s history is back, and its kept batches through `stamp`.
pub(super) fn note_staged(tables: &mut RecoveryTables, peer: &ServerName, stamp: u64) {
    let through = match tables.pending_peers().get(peer) {
        Some(PendingPeer::Awaited | PendingPeer::Named | PendingPeer::Deferred) => stamp,
        Some(PendingPeer::Staging { through }) => stamp.max(*through),
        Some(PendingPeer::Late) | None => return,
    };
    tables.set_pending_peer(peer, Some(PendingPeer::Staging { through }));
}

/// Records that `peer` has history to give back. It may have got that from a relay since it was
/// last asked.
pub(super) fn note_history_returning(tables: &mut RecoveryTables, peer: &ServerName) {
    if let Some(PendingPeer::Staging { .. }) = tables.pending_peers().get(peer) {
        tables.set_pending_peer(peer, Some(PendingPeer::Awaited));
    }
}

/// The stamp through which a recovering host is to apply batches now, if it is to apply any.
pub(crate) fn early_replay_limit(store: &Store, env: &Env) -> Option<u64> {
    if store.recovering().is_none() || !env.space(store).is_short() {
        return None;
    }
    let mut limit = None;
    for (_, state) in pending_peers(store, env) {
        match state {
            PendingPeer::Awaited | PendingPeer::Named | PendingPeer::Deferred => return None,
            PendingPeer::Staging { through } => limit = Some(through.min(limit.unwrap_or(through))),
            PendingPeer::Late => {}
        }
    }
    limit
}

/// Whether more of `peer`'s batches would only wait for those of another, on a disk that has no
/// room for that.
pub(crate) fn is_too_far_ahead(store: &Store, env: &Env, peer: &ServerName) -> bool {
    let Some(PendingPeer::Staging { through }) = store.pending_peers().get(peer) else {
        return false;
    };
    env.space(store).is_short() && early_replay_limit(store, env) < Some(*through)
}
