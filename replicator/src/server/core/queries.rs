//! Read-only queries on a server's state machine, [`Core`]: stream heads, the status and the
//! queues.
//!
//! The *driver*, which runs the core and does its I/O, may call these at any time. They read the
//! store's open transaction, so an answer may include writes that a crash would lose. Before it
//! shows one to a client, the driver must give the core an
//! [`Input::Barrier`](super::Input::Barrier) and wait for the reply, which comes once those writes
//! are on disk. [`Core::committed`] and [`Core::head_after`] need no barrier, because they describe
//! only synced history.
//!
//! A stream's *host* is the one server that orders its writes (*deltas*), and a *run* is
//! consecutive deltas from one server to one stream. Unlike in Raft, a host first *applies* a run,
//! which fixes its place, and then *commits* it to its disk. A follower may have the run in
//! between.

use std::collections::BTreeMap;

use tidepost_queues::{KnownKeys, Result, Rows};
use tidepost_wire::{Access, DeltaId, Grantee, Lineage, Position, Producer, ServerName, StreamRef};

use super::Core;
use crate::api::{
    Head, OpenedDelta, PeerKeys, PendingRepair, QueueBytes, QueuedDelta, Selection, Settings,
    Status,
};
use crate::server::core::admin::{
    QueueCursor, StatusSources, committed_head, head_after_change, list_queue_page, open_delta,
    tentative_head,
};
use crate::server::core::base::Changed;
use crate::server::core::origin::KnownProducer;
use crate::server::core::revocations::returned_limits;

impl Core {
    /// Read access to all tables.
    pub fn rows(&self) -> &Rows {
        &self.store
    }

    /// The position through which the commit index is on disk. That index is not a number, as in
    /// Raft, but this server's list of all the runs that it has committed, of any stream.
    pub fn committed(&self) -> Position {
        self.env.committed()
    }

    /// Every key that this server and its present peers have had.
    pub fn keys(&self) -> &KnownKeys {
        &self.env.keys
    }

    /// Each peer's present key, and its retired ones.
    pub fn peer_keys(&self) -> Result<BTreeMap<ServerName, PeerKeys>> {
        let known = &self.env.keys;
        let mut all = BTreeMap::new();
        for (name, peer) in &self.env.settings.peers {
            let rotated = known.of(name).iter().filter(|key| known.is_superseded(name, key));
            let keys = PeerKeys {
                present: peer.key,
                rotated: rotated.copied().collect(),
                replaced: self.store.replaced_keys(name)?,
            };
            all.insert(name.clone(), keys);
        }
        Ok(all)
    }

    /// The repairs from the peer `from`, through relays or bundles, that are under way or have
    /// failed.
    pub fn repairs_from(&self, from: &ServerName) -> Vec<PendingRepair> {
        self.mesh.repairs_from(from)
    }

    /// The signed chain from this server's former keys to its present one.
    pub fn lineage(&self) -> &Lineage {
        &self.env.lineage
    }

    /// The settings that the server runs with: the operator's, plus invited peers and rotated keys.
    pub fn settings(&self) -> &Settings {
        &self.env.settings
    }

    /// The peers and tokens to which the given settings grant more than the operator had left them
    /// before a loss of data. Each comes with the access that is in force, if any is.
    pub fn revoked(&self) -> Result<Vec<(Grantee, Option<Access>)>> {
        returned_limits(&self.store, &self.env)
    }

    /// Where a stream's history ends. With `tentative`, that includes the runs which its host has
    /// applied but is not yet known to have committed.
    pub fn head(&self, stream: &StreamRef, tentative: bool) -> Result<Head> {
        if tentative {
            tentative_head(&self.store, &self.env, &self.peers, stream)
        } else {
            committed_head(&self.store, &self.env, &self.peers, stream)
        }
    }

    /// Where a stream's history ended after a change that is on disk, whatever has been written
    /// since.
    ///
    /// The result is `None` if the change was not a new run (a trim, for example), if the run
    /// cannot be read, or if the stream has since been stopped by a fork, cut back or recreated.
    /// The caller must then use [`Core::head`] and a barrier.
    pub fn head_after(&self, change: &Changed) -> Option<Head> {
        head_after_change(&self.store, &self.env, &self.peers, change)
    }

    /// The server's health, and the state of its links and queues.
    pub fn status(&self) -> Result<Status> {
        let sources = StatusSources {
            store: &self.store,
            env: &self.env,
            peers: &self.peers,
            mesh: &self.mesh,
            trust: &self.trust,
            refusals: self.out.refusals(),
            blocked_trims: self.retention.blocked(),
            is_disk_full: self.disk_watch.is_full(),
            last_exit: self.last_exit,
        };
        sources.status()
    }

    /// The sizes of the queues, of which `status` is this server's status.
    pub(crate) fn queue_bytes(&self, status: &Status) -> QueueBytes {
        let present = self.peers.present.values().map(|peer| &peer.queues.outbox);
        let mut bytes = QueueBytes { inbound: status.inbound.bytes, ..QueueBytes::default() };
        for cursors in present.chain(self.peers.former.values()).map(|outbox| outbox.cursors()) {
            bytes.waiting += cursors.waiting().bytes;
            bytes.kept += cursors.kept().bytes;
        }
        bytes
    }

    /// One page of the selected deltas in the queues, from `cursor` on or from the start. Also
    /// gives the cursor for the next page, if there may be one.
    pub fn list_queues(
        &self,
        selection: &Selection,
        cursor: Option<QueueCursor>,
    ) -> Result<(Vec<QueuedDelta>, Option<QueueCursor>)> {
        list_queue_page(&self.store, &self.env, &self.peers, selection, cursor)
    }

    /// A delta that is in some queue here, with its records.
    pub fn open_queued(&self, id: DeltaId) -> Result<Option<OpenedDelta>> {
        open_delta(&self.store, &self.env, &self.peers, id)
    }

    /// Whether an idempotent producer's sequence has a gap before `write`, because an earlier write
    /// was accepted here, did not commit, and is now kept for an operator as a dead letter.
    pub fn follows_dead_letter(&self, stream: &StreamRef, write: Producer) -> Result<bool> {
        Ok(KnownProducer::load(&self.store, stream, write)?.follows_dead_letter())
    }

    /// Whether something that is queued here will enter a stream's history without further input.
    pub fn is_applying(&self) -> bool {
        let store = &self.store;
        // A host orders no writes while it recovers lost data, and that may wait for peers. Once
        // the recovery has ended, ordering resumes with the next sync, which needs no peer.
        let awaits_peers = !store.is_ordering() && store.recovering().is_some();
        // Besides its inbound queue, a host applies the batches that a recovery has staged, which
        // are those that other servers gave back after the loss.
        let as_host = !awaits_peers && (!store.host_fifo().is_empty() || store.staged_count() > 0);
        // A follower commits a queued run once it has the host's commit notice for that run.
        let as_follower = self.peers.present.values().any(|peer| peer.queues.inbound.has_noticed());
        self.env.may_write() && !store.paused() && (as_host || as_follower)
    }
}
