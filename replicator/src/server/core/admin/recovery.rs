//! The start and the end of a recovery, which concern the whole server.
//!
//! A server that may have lost data, as after a restore, is *recovering*: it commits nothing to its
//! own streams until it has compared its data with every peer's. The `recovery` folder does each
//! comparison. This file starts a recovery when the server opens, ends it when no peer is left to
//! wait for, and lets an operator stop the wait. All of its state is in the recovery tables.

use tidepost_queues::{OriginTables, PendingPeer, RecoveryTables, Result, Store, Tally};

use crate::api::{Event, Recovering, RecoveryProgress};
use crate::server::core::base::{DeferredTask, Effect, Effects, Env, Milestone};
use crate::server::core::peer::{Peer, Peers};
use crate::server::core::recovery::{awaited_peers, begin_recovery};

/// Begins a recovery if the store was found, when it opened, to have lost something.
pub(crate) fn recover_if_data_was_lost(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
) -> Result<()> {
    let Some(cause) = tables.new_loss()? else {
        return Ok(());
    };
    tables.clear_new_loss();
    // All history that is here now was committed before the loss.
    let position = tables.position();
    tables.set_trusted(position);
    let peers = env.settings.peers.keys().cloned().collect();
    begin_recovery(tables, env, out, cause, peers, env.fifo_at_start);
    out.defer(DeferredTask::MarkAllAsSent);
    Ok(())
}

/// Treats every write that is queued for another server as perhaps sent, since the record of what
/// was sent may be among what was lost. An operator can then no longer drop those writes.
pub(crate) fn mark_all_as_sent(
    tables: &mut OriginTables,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
) {
    if env.is_read_only() {
        return;
    }
    for peer in peers.present.values_mut() {
        peer.queues.outbox.mark_all_as_sent(tables, out, peer.queues.is_meshed);
    }
    // A former peer's settings are gone, so it may have been reached through relays.
    for outbox in peers.former.values_mut() {
        let is_meshed = true;
        outbox.mark_all_as_sent(tables, out, is_meshed);
    }
}

/// Ends a recovery that waits for no more peers. The ordering of writes to this server's streams
/// resumes once that is on disk.
pub(crate) fn end_recovery_if_complete(tables: &mut RecoveryTables, env: &Env, out: &mut Effects) {
    if tables.recovering().is_some() && awaited_peers(tables, env).next().is_none() {
        tables.end_recovery();
        out.after_sync(tables, Effect::Reached(Milestone::Recovered));
    }
}

/// Resumes ordering now that the end of a recovery is on disk, unless another has begun since.
pub(crate) fn resume_after_recovery(tables: &mut RecoveryTables, out: &mut Effects) {
    if tables.recovering().is_none() {
        tables.resume_ordering();
        out.report(Event::Recovering(None));
    }
}

/// Stops waiting for the peers that have no link. Each is still compared with when it connects.
pub(crate) fn stop_awaiting_absent_peers(tables: &mut RecoveryTables, env: &Env, peers: &Peers) {
    let awaited: Vec<_> = awaited_peers(tables, env).cloned().collect();
    for name in awaited {
        if peers.get(&name).and_then(Peer::exchange).is_none() {
            tables.set_pending_peer(&name, Some(PendingPeer::Late));
        }
    }
}

/// The recovery as the status shows it. That lasts until the writes that peers gave back, which
/// wait as staged batches, are applied.
pub(super) fn recovery_status(
    store: &Store,
    env: &Env,
    peers: &Peers,
) -> Result<Option<Recovering>> {
    let cause = store.recovering();
    if cause.is_none() && store.staged_count() == 0 {
        return Ok(None);
    }
    // Several peers may have the same deltas, so only the largest number is certain.
    let mut deltas_left = 0;
    for exchange in peers.present.values().filter_map(Peer::exchange) {
        deltas_left = deltas_left.max(exchange.deltas_to_return(store, env)?);
    }
    let Tally { deltas, bytes } = store.returned();
    let progress = RecoveryProgress { deltas_back: deltas, bytes_back: bytes, deltas_left };
    Ok(Some(Recovering { cause, awaited: awaited_peers(store, env).cloned().collect(), progress }))
}
