//! Numbering an accepted write (a *delta*), and moving it into the durable queue for its stream's
//! *host*, the one server that orders that stream.
//!
//! A delta first joins the open batch of its *lane*, which is the numbered sequence of deltas from
//! this start of the server to one host. *Sealing* signs that batch and stores it. If the host is a
//! peer, it goes into the *sent log*, the outbound queue for that peer. If the host is this server,
//! it goes into the host's inbound queue, the *FIFO*.
//!
//! An open batch is only in memory, though rows that name its deltas are written at once. So the
//! `Core` must call [`WritePath::seal_all`] before it takes a commit, and before it changes the
//! peers or the signing key.

use tidepost_queues::{BatchReceipt, IncarnationUnknown, QueuedAt, Result, Store, UnsettledKey};
use tidepost_wire::{Change, Delta, DeltaId, ServerName, StreamRef};

use super::refusal::WriteChecks;
use crate::server::core::base::{Effects, Env};
use crate::server::core::host::HostFifo;
use crate::server::core::origin::{Lanes, Waiters};
use crate::server::core::peer::{Peers, Shared};

/// The parts that a write passes through on this server, borrowed from the core for one call.
pub(crate) struct WritePath<'a> {
    pub(super) lanes: &'a mut Lanes,
    /// The peers, whose sent logs take the batches for other hosts.
    pub(crate) peers: &'a mut Peers,
    /// The queue that takes the batches for streams hosted here.
    fifo: &'a mut HostFifo,
    /// The requests that wait for a delta's outcome.
    pub(crate) waiters: &'a mut Waiters,
}

impl<'a> WritePath<'a> {
    pub(crate) fn new(lanes: &'a mut Lanes, peers: &'a mut Peers, shared: &'a mut Shared) -> Self {
        Self { lanes, peers, fifo: &mut shared.fifo, waiters: &mut shared.waiters }
    }

    /// The read-only checks of a write, against the queues as they are now.
    pub(crate) fn checks<'b>(&'b self, store: &'b Store, env: &'b Env) -> WriteChecks<'b> {
        WriteChecks { store, env, peers: self.peers, lanes: self.lanes }
    }

    /// Gives a delta the next number in its host's lane, and records what later writes to the
    /// stream must know of it. The host must be this server or a present peer.
    pub(crate) fn add(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        stream: &StreamRef,
        delta: Delta,
    ) -> Result<DeltaId> {
        if self.lanes.is_full(&stream.host, &delta) {
            self.seal(store, env, out, &stream.host)?;
        }
        let keyed =
            delta.repeat_key().map(|key| (key, delta.content_hash(), delta.conditions_hash()));
        let is_delete = *delta.change() == Change::Delete;
        let may_replace_stream = is_delete || delta.change().creates().is_some();

        let mut tables = store.origin();
        let id = self.lanes.add(&mut tables, stream, delta);
        if is_delete {
            tables.count_own_delete(stream)?;
        }
        // Later appends must not be bound to the incarnation (one lifetime of the stream) that this
        // delta may replace.
        if may_replace_stream && stream.host != *env.name() {
            tables.set_incarnation_unknown(stream, Some(IncarnationUnknown::UntilSettled(id)));
        }
        // Until the delta has its outcome, a retry with the same key finds it by this row.
        if let Some((key, content_hash, conditions_hash)) = keyed {
            let deletes = tables.own_deletes(stream)?;
            tables.set_unsettled_key(
                stream,
                key,
                &UnsettledKey { content_hash, conditions_hash, deletes, id },
            );
        }
        Ok(id)
    }

    /// Seals and stores the open batch of every lane.
    pub(crate) fn seal_all(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
    ) -> Result<()> {
        for host in self.lanes.unsealed() {
            self.seal(store, env, out, &host)?;
        }
        debug_assert!(self.lanes.unsealed().is_empty(), "sealing leaves no delta in memory alone");
        Ok(())
    }

    fn seal(
        &mut self,
        store: &mut Store,
        env: &Env,
        out: &mut Effects,
        host: &ServerName,
    ) -> Result<()> {
        let Some(batch) = self.lanes.seal(store, env, host)? else {
            return Ok(());
        };
        if let Some(peer) = self.peers.get_mut(host) {
            return peer.queues.outbox.enqueue(&mut store.origin(), env, out, &batch);
        }
        // The host's own deltas pass through its FIFO, like those that arrive from peers.
        let waits = QueuedAt::Fifo(store.host_fifo().end);
        store.receipts().set_batch_receipt(batch.last(), BatchReceipt::submitted(&batch, waits));
        // The list of refusals is empty, since each delta was checked when it was accepted.
        self.fifo.enqueue(&mut store.host(), env, out, batch, Vec::new())
    }
}
