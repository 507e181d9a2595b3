//! Taking back what was lost, and repairing what is damaged or has forked.
//!
//! A server that has lost data orders nothing until it has compared with every peer. History comes back from
//! followers, under the server's own signature. Origins hand back what they have kept, with its sealed outcomes.
//! That is staged, and applied in its first order when the recovery ends.

mod answer;
mod compare;
mod dialogue;
mod refill;
mod repair;
mod take;

use std::mem;

use tidepost_queues::{Loss, PendingPeer, Result};
use tidepost_wire::{BranchPosition, Goodbye, Position, ServerName};

pub(crate) use self::answer::answer_when_ready;
pub(crate) use self::compare::Comparison;
pub(crate) use self::dialogue::Dialogue;
pub(crate) use self::repair::Repair;
use crate::api::{Event, Recovering};
use crate::server::core::base::{Context, DeferredTask, Effect, Reply};
use crate::server::core::{Core, Mode};

impl Context {
    /// Whether the commit index here is the one that had come this far.
    pub(super) fn has_reached(&self, reach: BranchPosition) -> Result<bool> {
        Ok(reach.position <= self.committed && self.store.reach(reach.position)? == reach)
    }

    fn set_pending_peers(&mut self, peer: &ServerName, pending_peers: Option<PendingPeer>) {
        let old = match pending_peers {
            Some(pending_peers) => self.pending_peers.insert(peer.clone(), pending_peers),
            None => self.pending_peers.remove(peer),
        };
        if old != pending_peers {
            self.store.set_pending_peers(&self.pending_peers);
        }
    }

    /// A peer that is added during a recovery may hold something too.
    pub(super) fn await_new_peer(&mut self, peer: &ServerName, is_added: bool) {
        if is_added && self.store.recovering().is_some() {
            self.set_pending_peers(peer, Some(PendingPeer::Awaited));
        }
    }

    /// Stops ordering until these peers have been met.
    fn begin_recovery(&mut self, cause: Loss, peers: Vec<ServerName>, old_entries: u64) {
        peers.iter().for_each(|peer| self.set_pending_peers(peer, Some(PendingPeer::Awaited)));
        self.store.begin_recovery(cause, old_entries);
        self.begin_era();
        self.is_ordering = false;
        self.report(Event::Recovering(Some(cause)));
    }

    /// `peer` has shown something of ours that we lack. If it was late for a recovery, the others have been met.
    fn found_loss(&mut self, peer: &ServerName) {
        match self.pending_peers.get(peer) {
            Some(PendingPeer::Late) => {
                self.begin_recovery(self.store.recovering().unwrap_or(Loss::Shown), vec![peer.clone()], 0)
            }
            _ if self.store.recovering().is_some() => {
                self.set_pending_peers(peer, self.pending_peers.get(peer).copied().or(Some(PendingPeer::Awaited)))
            }
            _ => {
                // Nobody knows when it happened, so anything here may have been written since.
                self.store.set_trusted(Position(0));
                self.begin_recovery(Loss::Shown, self.settings.peers.keys().cloned().collect(), self.fifo_at_start);
                self.errands.push(DeferredTask::DoubtOutboxes);
            }
        }
    }

    /// Whether a recovery has yet to compare with this peer, and may now.
    pub(super) fn is_due_to_compare(&self, peer: &ServerName) -> bool {
        match self.pending_peers.get(peer) {
            Some(PendingPeer::Deferred) => self.peers_that_are(&[PendingPeer::Awaited]).next().is_none(),
            pending_peers => pending_peers.is_some(),
        }
    }

    /// The peers that stand so with a recovery.
    fn peers_that_are(&self, wanted: &[PendingPeer]) -> impl Iterator<Item = &ServerName> {
        self.pending_peers
            .iter()
            .filter(|(peer, pending_peers)| wanted.contains(pending_peers) && self.settings.peers.contains_key(peer))
            .map(|(peer, _)| peer)
    }
}

const AWAITED: &[PendingPeer] = &[PendingPeer::Awaited, PendingPeer::Deferred];

impl Core {
    /// At the start: begins to recover if the directory says that it has lost something.
    pub(super) fn take_up_loss(&mut self) -> Result<()> {
        if let Some(cause) = self.cx.store.new_loss()? {
            self.cx.store.clear_new_loss();
            self.cx.store.set_trusted(self.cx.store.position());
            self.cx.begin_recovery(cause, self.peers.keys().cloned().collect(), self.cx.fifo_at_start);
            self.cx.errands.push(DeferredTask::DoubtOutboxes);
        }
        self.run_errands()
    }

    /// Ends a recovery that waits for nobody.
    pub(super) fn advance_recovery(&mut self) {
        let cx = &mut self.cx;
        if cx.store.recovering().is_some() && cx.peers_that_are(AWAITED).next().is_none() {
            cx.store.end_recovery();
            cx.after_sync(Effect::Recovered);
        }
    }

    pub(super) fn finish_recovery(&mut self) {
        let absent = self.cx.peers_that_are(AWAITED).filter(|peer| self.peers[*peer].exchange().is_none());
        absent
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|peer| self.cx.set_pending_peers(peer, Some(PendingPeer::Late)));
    }

    pub(super) fn recovering(&self) -> Option<Recovering> {
        let (cause, awaited) = (self.cx.store.recovering(), self.cx.peers_that_are(AWAITED).cloned().collect());
        (cause.is_some() || self.cx.store.staged() > 0).then_some(Recovering { cause, awaited })
    }

    pub(super) fn run_errands(&mut self) -> Result<()> {
        for errand in mem::take(&mut self.cx.errands) {
            match errand {
                DeferredTask::DoubtOutboxes if self.mode == Mode::Inspect => {}
                DeferredTask::DoubtOutboxes => {
                    let present = self.peers.values_mut().map(|peer| (peer.queues.is_meshed, &mut peer.queues.outbox));
                    let all = present.chain(self.former.values_mut().map(|outbox| (true, outbox)));
                    all.for_each(|(is_meshed, outbox)| outbox.doubt(&mut self.cx, is_meshed));
                }
                DeferredTask::Cut(stream, ticket, theirs) => self.erase_then(stream, ticket, Reply::Cut(theirs))?,
                DeferredTask::Repaired(stream) => {
                    let is_hosted = stream.host == *self.cx.name();
                    for (_, peer) in self.peers.iter_mut().filter(|(name, _)| is_hosted || **name == stream.host) {
                        peer.leave(&mut self.cx, &mut self.shared, Goodbye::Leaving, "a stream was repaired");
                        if !is_hosted {
                            peer.queues.inbound.forget_cursor(&mut self.cx);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
