//! Beginning a recovery, and tracking the peers that it has yet to compare with.
//!
//! A recovery is the state of a server that has lost data. Until it ends, the server orders no
//! writes to its own streams, and it *compares* with each peer: it asks for all that the peer has
//! of them. This file writes only the recovery's own rows, so the list of pending peers outlives a
//! restart.
//!
//! A peer whose history begins beyond a gap is deferred. It is asked again only after every other
//! peer, since one of those may be able to fill the gap. A *late* peer is one that a recovery ended
//! without. It is not waited for, but is compared with when it connects. A server that has left the
//! settings is not waited for either, unless an invite to replace this server has *named* it.

use tidepost_queues::{Loss, PendingPeer, RecoveryTables, Store};
use tidepost_wire::{Position, ProofVerifier, ServerName};

use crate::api::Event;
use crate::server::core::base::{DeferredTask, Effects, Env};

/// Makes a recovery that is under way wait for a newly added peer, which may hold lost data too.
pub(crate) fn await_new_peer(tables: &mut RecoveryTables, peer: &ServerName) {
    if tables.recovering().is_some() {
        tables.set_pending_peer(peer, Some(PendingPeer::Awaited));
    }
}

/// Stops the ordering of writes until `peers` have been compared with. The entries of the inbound
/// queue that are numbered below `old_entries` are from before the loss.
pub(crate) fn begin_recovery(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    cause: Loss,
    peers: Vec<ServerName>,
    old_entries: u64,
) {
    for peer in &peers {
        tables.set_pending_peer(peer, Some(PendingPeer::Awaited));
    }
    tables.begin_recovery(cause, old_entries);
    // A new era voids what was valid only before the loss, such as open invites.
    tables.begin_era(env.random.era());
    out.report(Event::Recovering(Some(cause)));
}

/// Records that `peer` has shown something which this server signed and no longer has, and begins
/// a recovery unless one already covers that.
pub(super) fn found_loss(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    peer: &ServerName,
) {
    let pending = tables.pending_peers().get(peer).copied();
    if pending == Some(PendingPeer::Late) {
        // A recovery ended without this peer, so the others have been compared with already.
        let cause = tables.recovering().unwrap_or(Loss::Shown);
        let old_entries = 0;
        begin_recovery(tables, env, out, cause, vec![peer.clone()], old_entries);
    } else if tables.recovering().is_some() {
        tables.set_pending_peer(peer, Some(pending.unwrap_or(PendingPeer::Awaited)));
    } else {
        // The time of the loss is unknown, so anything here may have been written after it.
        tables.set_trusted(Position(0));
        let peers = env.settings.peers.keys().cloned().collect();
        begin_recovery(tables, env, out, Loss::Shown, peers, env.fifo_at_start);
        out.defer(DeferredTask::MarkAllAsSent);
    }
}

/// The verifier for this server's own signature on lost data that `peer` returns.
///
/// A key that was lost may be in other hands, and can sign anything at any later time. So it counts
/// only until a recovery has compared with the peer, and can never start one.
pub(super) fn own_verifier(store: &Store, env: &Env, peer: &ServerName) -> ProofVerifier {
    if store.pending_peers().contains_key(peer) {
        env.keys.verifier(env.name())
    } else {
        ProofVerifier::new(env.name().clone(), &env.trusted_own_keys)
    }
}

/// Whether a recovery has yet to compare with `peer`, and may do so now.
pub(crate) fn is_due_to_compare(store: &Store, env: &Env, peer: &ServerName) -> bool {
    match store.pending_peers().get(peer) {
        Some(PendingPeer::Deferred) => {
            pending_peers(store, env).all(|(_, state)| !state.is_awaited())
        }
        Some(_) => true,
        None => false,
    }
}

/// The peers for which the recovery waits before it can end.
pub(crate) fn awaited_peers<'a>(
    store: &'a Store,
    env: &'a Env,
) -> impl Iterator<Item = &'a ServerName> {
    pending_peers(store, env).filter(|(_, state)| *state != PendingPeer::Late).map(|(peer, _)| peer)
}

/// Whether the recovery waits for history that `peer` may have.
pub(super) fn may_return_history(store: &Store, env: &Env, peer: &ServerName) -> bool {
    pending_peers(store, env)
        .any(|(name, state)| name == peer && (state.is_awaited() || state == PendingPeer::Deferred))
}

/// The peers and the named servers that are still to be compared with.
pub(super) fn pending_peers<'a>(
    store: &'a Store,
    env: &'a Env,
) -> impl Iterator<Item = (&'a ServerName, PendingPeer)> {
    let stored = store.pending_peers().iter().map(|(peer, state)| (peer, *state));
    stored.filter(|(peer, state)| {
        *state == PendingPeer::Named || env.settings.peers.contains_key(*peer)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::PeerSettings;
    use crate::server::core::base::testing::{Fixture, key_of};

    fn name(text: &str) -> ServerName {
        text.parse().unwrap()
    }

    /// The server `north`, whose peers are `east` and `south`.
    fn north() -> Fixture {
        let mut fixture = Fixture::new("north");
        for peer in ["east", "south"] {
            fixture.env.settings.peers.insert(name(peer), PeerSettings::new(key_of(peer).public()));
        }
        fixture
    }

    fn awaited(fixture: &Fixture) -> Vec<String> {
        awaited_peers(&fixture.store, &fixture.env).map(ToString::to_string).collect()
    }

    fn show_loss(fixture: &mut Fixture, peer: &str) {
        found_loss(&mut fixture.store.recovery(), &fixture.env, &mut fixture.out, &name(peer));
    }

    #[test]
    fn a_loss_that_one_peer_shows_makes_the_server_wait_for_every_peer() {
        let mut north = north();
        show_loss(&mut north, "east");
        assert_eq!(north.store.recovering(), Some(Loss::Shown));
        assert_eq!(awaited(&north), ["east", "south"]);
    }

    #[test]
    fn a_loss_that_a_late_peer_shows_makes_the_server_wait_only_for_that_peer() {
        let mut north = north();
        north.store.recovery().set_pending_peer(&name("east"), Some(PendingPeer::Late));
        assert!(awaited(&north).is_empty());
        show_loss(&mut north, "east");
        assert_eq!(awaited(&north), ["east"]);
    }

    #[test]
    fn a_deferred_peer_is_asked_again_only_when_no_present_peer_is_awaited() {
        let mut north = north();
        show_loss(&mut north, "east");
        north.store.recovery().set_pending_peer(&name("east"), Some(PendingPeer::Deferred));
        assert!(!is_due_to_compare(&north.store, &north.env, &name("east")));
        assert!(is_due_to_compare(&north.store, &north.env, &name("south")));
        north.env.settings.peers.remove(&name("south"));
        assert!(is_due_to_compare(&north.store, &north.env, &name("east")));
    }
}
