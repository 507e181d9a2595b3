//! The questions that a driver may ask the core at any time. None of them changes anything.
//!
//! The answers come from the open transaction, so they include writes that are not on disk yet. A
//! driver must pass an [`Input::Barrier`](super::Input::Barrier) before it shows one to a client.
//! The exceptions are [`Core::committed`] and [`Core::head_after`], which describe synced data.

use tidepost_queues::{KnownKeys, Result, Rows};
use tidepost_wire::{DeltaId, Lineage, Position, Producer, StreamRef};

use super::Core;
use crate::api::{Head, OpenedDelta, QueuedDelta, Selection, Settings, Status};
use crate::server::core::admin::{
    QueueCursor, StatusSources, committed_head, head_after_change, list_queue_page, open_delta, tentative_head,
};
use crate::server::core::base::Changed;
use crate::server::core::origin::KnownProducer;

impl Core {
    /// Read access to all tables.
    pub fn rows(&self) -> &Rows {
        &self.store
    }

    /// The position through which the commit index, the list of all committed runs, is on disk.
    pub fn committed(&self) -> Position {
        self.env.committed()
    }

    /// Every key that this server and its present peers have had.
    pub fn keys(&self) -> &KnownKeys {
        &self.env.keys
    }

    /// The signed chain from this server's former keys to its present one.
    pub fn lineage(&self) -> &Lineage {
        &self.env.lineage
    }

    /// The settings in force, which include invited peers and rotated keys.
    pub fn settings(&self) -> &Settings {
        &self.env.settings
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
    /// since. The result is `None` where only [`Core::head`] can tell.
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
            refusals: self.out.refusals(),
            blocked_trims: self.retention.blocked(),
            is_disk_full: self.disk_watch.is_full(),
            last_exit: self.last_exit,
        };
        sources.status()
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

    /// Whether a number before this producer's write is missing because an earlier write, which
    /// was accepted here, has become a dead letter.
    pub fn follows_dead_letter(&self, stream: &StreamRef, write: Producer) -> Result<bool> {
        Ok(KnownProducer::load(&self.store, stream, write)?.follows_dead_letter())
    }

    /// Whether something that is queued here is about to be applied without further input.
    pub fn is_applying(&self) -> bool {
        let store = &self.store;
        let awaits_peers = !store.is_ordering() && store.recovering().is_some();
        let as_host = !awaits_peers && (!store.host_fifo().is_empty() || store.staged() > 0);
        let as_follower = self.peers.present.values().any(|peer| peer.queues.inbound.has_noticed());
        self.env.may_write() && !store.paused() && (as_host || as_follower)
    }
}
