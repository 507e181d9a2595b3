//! Giving up what is queued for a server that is no longer a peer.
//!
//! Removing a peer deletes nothing: its queues stay on disk, and resume if it is added again. Only
//! an operator's request to abandon it ends that. The writes (*deltas*) for its streams that have
//! no outcome then become *dead letters*, which an operator can requeue or drop, so no accepted
//! write disappears. The local copies of its streams stay.

use tidepost_queues::{OriginTables, OutboxCursors, Result, Store};
use tidepost_wire::ServerName;

use crate::server::core::base::{Effects, Env, Reply, Ticket};
use crate::server::core::follower::FollowerFifo;
use crate::server::core::origin::Outbox;
use crate::server::core::peer::Peers;

/// The most batches that become dead letters in one transaction.
const BATCHES_PER_STEP: usize = 256;
/// The bytes after which a transaction starts on no further batch.
const BYTES_PER_STEP: u64 = 8 << 20;
/// The deltas after which a transaction starts on no further batch.
const DELTAS_PER_STEP: u64 = 8192;

/// Takes one bounded step in abandoning `name`, and answers [`Reply::Again`] if more remain. The
/// last step discards the uncommitted history from that server, and any operator's hold on its
/// link.
pub(crate) fn abandon_former_peer(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    peers: &mut Peers,
    ticket: Ticket,
    name: &ServerName,
) -> Result<()> {
    if peers.get(name).is_some() || env.is_read_only() {
        out.reply(store, ticket, Reply::Unknown);
        return Ok(());
    }
    if let Some(outbox) = peers.former.get_mut(name) {
        let may_have_more = shrink_sent_log(&mut store.origin(), env, outbox, name)?;
        if may_have_more {
            out.reply(store, ticket, Reply::Again);
            return Ok(());
        }
    }
    FollowerFifo::load(store, name)?.discard_all(&mut store.follower())?;
    store.trust().set_held(name, false);
    out.reply(store, ticket, Reply::Synced);
    Ok(())
}

/// Shrinks the stored queue for `host`: the oldest batches without outcomes become dead letters,
/// and the oldest of all are removed. Gives `false` once there was nothing to remove.
fn shrink_sent_log(
    tables: &mut OriginTables,
    env: &Env,
    outbox: &mut Outbox,
    host: &ServerName,
) -> Result<bool> {
    let OutboxCursors { settled, end, .. } = *outbox.cursors();
    for sent in tables.sent_batches(host, settled.deltas, end.deltas, BATCHES_PER_STEP)? {
        let done = sent.start() - settled;
        if done.bytes >= BYTES_PER_STEP || done.deltas >= DELTAS_PER_STEP {
            break;
        }
        outbox.give_up(tables, env, &sent)?;
    }
    outbox.drop_oldest_kept(tables)
}
