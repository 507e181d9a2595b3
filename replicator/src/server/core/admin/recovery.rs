//! Starting and ending a recovery, and the tasks that it leaves to the core.

use tidepost_queues::{PendingPeer, Result};
use tidepost_wire::Goodbye;

use crate::api::Recovering;
use crate::server::core::base::{DeferredTask, Effect, Milestone, Reply};
use crate::server::core::recovery::{AWAITED, begin_recovery, peers_that_are};
use crate::server::core::{Core, Mode};

impl Core {
    /// At the start: begins to recover if the directory says that it has lost something.
    pub(crate) fn take_up_loss(&mut self) -> Result<()> {
        if let Some(cause) = self.store.new_loss()? {
            self.store.recovery().clear_new_loss();
            let position = self.store.position();
            self.store.recovery().set_trusted(position);
            begin_recovery(
                &mut self.store.recovery(),
                &self.env,
                &mut self.out,
                cause,
                self.peers.keys().cloned().collect(),
                self.env.fifo_at_start,
            );
            self.out.defer(DeferredTask::MarkAllAsSent);
        }
        self.run_errands()
    }

    /// Ends a recovery that waits for nobody.
    pub(crate) fn advance_recovery(&mut self) {
        if self.store.recovering().is_some() && peers_that_are(&self.store, &self.env, AWAITED).next().is_none() {
            self.store.recovery().end_recovery();
            self.out.after_sync(&self.store, Effect::Reached(Milestone::Recovered));
        }
    }

    pub(crate) fn finish_recovery(&mut self) {
        let absent =
            peers_that_are(&self.store, &self.env, AWAITED).filter(|peer| self.peers[*peer].exchange().is_none());
        absent
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|peer| self.store.recovery().set_pending_peer(peer, Some(PendingPeer::Late)));
    }

    pub(crate) fn recovering(&self) -> Option<Recovering> {
        let (cause, awaited) =
            (self.store.recovering(), peers_that_are(&self.store, &self.env, AWAITED).cloned().collect());
        (cause.is_some() || self.store.staged() > 0).then_some(Recovering { cause, awaited })
    }

    pub(crate) fn run_errands(&mut self) -> Result<()> {
        for errand in self.out.take_tasks() {
            match errand {
                DeferredTask::MarkAllAsSent if self.mode == Mode::Inspect => {}
                DeferredTask::MarkAllAsSent => {
                    let present = self.peers.values_mut().map(|peer| (peer.queues.is_meshed, &mut peer.queues.outbox));
                    let all = present.chain(self.former.values_mut().map(|outbox| (true, outbox)));
                    all.for_each(|(is_meshed, outbox)| {
                        outbox.mark_all_as_sent(&mut self.store.origin(), &mut self.out, is_meshed)
                    });
                }
                DeferredTask::EraseBranch { stream, ticket, peer_head: theirs } => {
                    self.erase_then(stream, ticket, Reply::Cut(theirs))?
                }
                DeferredTask::ResetLinks(stream) => {
                    let is_hosted = stream.host == *self.env.name();
                    for (_, peer) in self.peers.iter_mut().filter(|(name, _)| is_hosted || **name == stream.host) {
                        peer.leave(
                            &mut self.store.origin(),
                            &self.env,
                            &mut self.out,
                            &mut self.shared,
                            Goodbye::Leaving,
                            "a stream was repaired",
                        );
                        if !is_hosted {
                            peer.queues.inbound.forget_cursor(&mut self.store.follower());
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
