//! The order in which the parts of the protocol work, and when commits and timers are due.
//!
//! The *driver*, which runs the [`Core`] and does its I/O, calls [`Core::work`] after each input or
//! timer. That runs one or more *turns*. In a turn, each part takes one bounded step. All parts
//! write to the store's one open transaction, which [`Core::take_commit`] ends. No part waits for
//! the disk: it leaves an *effect*, such as an ack to send, that is released after the sync, and
//! the turn goes on.
//!
//! A part that has more to do must either ask for another turn or have a timer in [`Core::due`].
//! Otherwise its work waits for the next input.

use std::sync::Arc;
use std::time::Duration;

use tidepost_queues::{Commit, LastShutdown, Result, Store};
use tidepost_wire::Goodbye;

use super::Core;
use crate::server::core::admin::{
    end_recovery_if_complete, mark_all_as_sent, reset_links_after_repair,
};
use crate::server::core::base::{DeferredTask, Effects, Env, Mode, Now, Reply, Unreplayable};
use crate::server::core::history::StateReplay;
use crate::server::core::maintenance::{Erasure, FollowerProgress, StreamExpiry};
use crate::server::core::mesh::LocalQueues;
use crate::server::core::origin::Outbox;
use crate::server::core::peer::{Peer, Rest};
use crate::server::core::recovery::early_replay_limit;
use crate::server::core::revocations::ReturnedTrims;
use crate::server::core::writes::{WritePath, answer_expired_waiters};

/// How long lazy writes, which nobody waits for, may wait for a commit that is needed anyway.
const LAZY_WRITE_DELAY: Duration = Duration::from_secs(1);

impl Core {
    /// Does all that can be done now, within each part's budget.
    pub fn work(&mut self, now: Now) -> Result<()> {
        self.env.set_time(now);
        self.out.begin_work();
        self.release_effects();
        // An effect that waits for no unsynced write is released at once, and may enable more work.
        loop {
            self.turn()?;
            let has_released = self.release_effects();
            if !has_released {
                break;
            }
        }
        if self.store.has_uncommitted_rows() {
            let save_at = *self.save_lazy_writes_at.get_or_insert(now.elapsed + LAZY_WRITE_DELAY);
            if save_at <= now.elapsed {
                self.save_lazy_writes_at = None;
                self.store.request_commit();
            }
        }
        if self.clock_save_due() == Some(now.elapsed) {
            self.store.request_commit();
        }
        Ok(())
    }

    /// Gives every part one step. The order follows the data, so that what one part produces is
    /// taken further in the same turn. It is also the order of the frames and writes that result.
    fn turn(&mut self) -> Result<()> {
        // Tasks come first, because they end connections and restrict what may be sent or dropped.
        self.run_deferred_tasks()?;
        self.peers.present.wake_due(self.env.elapsed());
        // A recovery waits for one peer after another, and each step of it concerns them all.
        if !self.store.is_ordering() || !self.store.pending_peers().is_empty() {
            self.peers.present.wake_all();
        }
        // History grows before the links work, so that new writes leave for followers in this turn.
        if self.env.may_write() {
            self.advance_history()?;
            let mut queues =
                LocalQueues { peers: &mut self.peers.present, shared: &mut self.shared };
            self.mesh.work(&mut self.store, &self.env, &mut self.out, &mut queues)?;
        }
        self.readers.route(&self.store, &mut self.env, &mut self.out, &mut self.peers.present)?;
        self.work_on_peers()?;
        if self.disk_watch.due().is_some_and(|due| due <= self.env.elapsed()) {
            self.make_room(0)?;
        }
        // Expiry, and the writes that are parked until a dial ends, depend on which links are up,
        // so they follow the links' work.
        let mut path = WritePath::new(&mut self.lanes, &mut self.peers, &mut self.shared);
        self.expiry.step(&mut self.store, &self.env, &mut self.out, &mut path, &self.mesh)?;
        self.folding.queue_repeats(&mut self.store, &self.env, &mut self.out, &mut path)?;
        for group in self.parked.take_ready(&self.env, &self.peers) {
            self.submit(group)?;
        }
        while let Some(group) = self.awaiting_room.pop_ready(&self.env, self.env.space(&self.store))
        {
            self.accept_or_refuse(group)?;
        }
        self.out.work_again_if(self.out.has_tasks());
        // Timeouts come last, so that a request gets any outcome that this turn has brought.
        self.shared.waiters.postpone_unsynced(&self.store, self.env.elapsed());
        answer_expired_waiters(
            &self.store,
            &mut self.out,
            &mut self.shared.waiters,
            self.env.elapsed(),
        )
    }

    /// Does what parts have left to the core, because it concerns parts that they cannot reach.
    pub(super) fn run_deferred_tasks(&mut self) -> Result<()> {
        let Self { store, env, out, peers, shared, forgetting, folding, mesh, .. } = self;
        let mut has_revocations = false;
        for task in out.take_tasks() {
            match task {
                DeferredTask::MarkAllAsSent => {
                    mark_all_as_sent(&mut store.origin(), env, out, peers)
                }
                DeferredTask::EraseBranch { stream, ticket, peer_head } => {
                    let erasure = Erasure { stream, ticket, reply: Reply::Cut(peer_head) };
                    forgetting.add(store, env, out, peers, shared, erasure)?;
                }
                DeferredTask::ReplayStates => self.state_replay = StateReplay::start(env),
                DeferredTask::RepeatDelete(stream) => folding.repeat_delete(stream),
                DeferredTask::ResetLinks(stream) => {
                    reset_links_after_repair(store, env, out, peers, shared, &stream);
                    mesh.note_repaired(&mut store.mesh(), &stream);
                    // The damage may have held up the state of the stream's `Apply`.
                    self.state_replay = StateReplay::start(env);
                }
                DeferredTask::EnforceRevocations => has_revocations = true,
            }
        }
        if has_revocations {
            self.returned_trims = ReturnedTrims::new();
            self.configure()?;
        }
        Ok(())
    }

    /// Commits what is queued here, as a host and as a follower, and trims and erases old history.
    fn advance_history(&mut self) -> Result<()> {
        let Self { store, env, out, peers, shared, mesh, .. } = self;
        // Upkeep must be first in its transaction, so that it erases only what an earlier commit
        // hid. If the transaction is under way, upkeep gets its step in `take_commit`.
        if !store.commit_is_due() {
            self.upkeep.step(store, env, out, &self.retention)?;
        }
        end_recovery_if_complete(&mut store.recovery(), env, out);
        self.retention.step(&mut store.history(), env, out, FollowerProgress { peers, mesh })?;
        if let Some(groups) = self.retention.take_untrimmed(env) {
            let limit = env.space(store).limit(env.settings.untrimmed_bytes);
            env.full_streams.update(groups, limit);
        }
        self.folding.step(&mut store.history(), env, out, FollowerProgress { peers, mesh })?;
        let replay_limit = early_replay_limit(store, env);
        shared.fifo.apply(&mut store.host(), env, out, &mut shared.waiters, replay_limit)?;
        self.commit_arrivals()?;
        let Self { store, env, out, peers, shared, .. } = self;
        peers.present.for_each_awake(|host| {
            host.queues.inbound.commit(&mut store.follower(), env, out, &mut shared.waiters)
        })?;
        self.returned_trims.step(store, env, out)?;
        self.state_replay.step(&mut store.history(), env, out)?;
        self.forgetting.step(store, env, out, peers, shared)
    }

    /// Applies the writes that have only just entered the host's FIFO, so that one sync serves for
    /// queueing them and for committing them. While the writer is busy they gather, and so share a
    /// batch and a signature.
    fn commit_arrivals(&mut self) -> Result<()> {
        if !self.env.tuning.commits_on_arrival
            || self.store.is_writing()
            || self.store.durable() < self.queue_only_through
        {
            return Ok(());
        }
        self.seal_all()?;
        let Self { store, env, out, shared, .. } = self;
        let after = env.sendable(store);
        if shared.fifo.apply_unsynced(&mut store.host(), env, out, &mut shared.waiters)? {
            env.unreplayable = Some(Unreplayable { after, until: store.barrier() });
        }
        Ok(())
    }

    /// Lets each peer that is awake dial, send and time out. Its lag as a follower is counted even
    /// by a server without links, because the status shows it.
    fn work_on_peers(&mut self) -> Result<()> {
        let Self { store, env, out, peers, shared, .. } = self;
        let may_sleep = peers.present.may_sleep(env);
        peers.present.step_awake(env, |peer| {
            let (worked, wants_more) = out.watching_for_more(|out| {
                peer.queues.lag.count(store, env, out)?;
                if env.has_links() {
                    peer.work(store, env, out, shared)?;
                }
                maintain_sent_log(store, env, out, &mut peer.queues.outbox)
            });
            worked?;
            let stays_awake = !may_sleep || wants_more || peer.is_busy(store);
            Ok(if stays_awake { Rest::Awake } else { Rest::Until(peer_due(env, peer)) })
        })?;
        peers.former.values_mut().try_for_each(|outbox| maintain_sent_log(store, env, out, outbox))
    }

    /// Ends the open transaction, if anything waits for it. The driver writes and syncs the commit,
    /// and then gives the proof to the core as an [`Input::Synced`](super::Input::Synced).
    pub fn take_commit(&mut self) -> Result<Option<Arc<Commit>>> {
        if self.env.is_read_only() || !self.store.commit_is_due() {
            return Ok(None);
        }
        // Replies that wait for this commit say that their writes are in it, so none may stay in
        // memory.
        self.seal_all()?;
        self.shared.fifo.commit_taken();
        self.save_lazy_writes_at = None;
        self.store.set_clock_reading(&self.env.clock.save());
        let commit = self.store.take_commit();
        if let Some(commit) = &commit {
            self.retention.note_written(&self.store, &self.env, commit.bytes());
        }
        // A busy server never starts a turn with an empty transaction, so upkeep gets a step here.
        if self.env.may_write() {
            self.upkeep.step(&mut self.store, &self.env, &mut self.out, &self.retention)?;
        }
        Ok(commit)
    }

    /// When [`Core::work`] must next be called if no input comes first, on the monotonic clock.
    pub fn due(&self) -> Option<Duration> {
        let Self { store, env, peers, .. } = self;
        let present = peers.present.due(|peer| peer_due(env, peer));
        let former = peers.former.values().map(|outbox| sent_log_due(env, outbox));
        // A part that gets no step in a turn must have no timer, or the driver would spin.
        let writers = [
            self.upkeep.due(store, env),
            self.retention.due(store, env),
            self.returned_trims.due(store),
            self.folding.due(store),
            self.mesh.due(),
        ];
        let writers = writers.into_iter().filter(|_| env.may_write());
        let others = [
            self.out.has_more_work().then_some(env.elapsed()),
            self.save_lazy_writes_at,
            self.clock_save_due(),
            StreamExpiry::due(store, env, peers),
            self.shared.waiters.due(),
            self.awaiting_room.due(),
            self.disk_watch.due(),
        ];
        former.chain([present]).chain(writers).chain(others).flatten().min()
    }

    /// When an idle server must commit its clock, so that a power cut does not set its ages back.
    fn clock_save_due(&self) -> Option<Duration> {
        let is_idle = self.env.has_links() && !self.store.commit_is_due();
        is_idle.then(|| self.env.elapsed() + self.env.clock.until_save())
    }

    /// Ends the links, records a clean exit, and answers the requests that wait.
    pub(super) fn stop(&mut self) -> Result<()> {
        let Self { store, env, out, peers, shared, upkeep, .. } = self;
        env.is_stopping = true;
        for peer in peers.present.values_mut() {
            peer.leave(
                &mut store.origin(),
                env,
                out,
                shared,
                Goodbye::Leaving,
                "this server is stopping",
            );
        }
        if env.mode == Mode::Serve {
            store.set_last_shutdown(LastShutdown::Stopped);
        }
        upkeep.stop(store, out);
        // Every deadline counts as passed, so that no request is left waiting.
        answer_expired_waiters(store, out, &mut shared.waiters, Duration::MAX)
    }

    /// Whether the core was told to stop, all its writes are on disk, and no action is left.
    pub fn has_stopped(&self) -> bool {
        self.env.is_stopping && self.out.is_empty() && self.store.is_synced()
    }
}

/// Looks after a sent log, which stores the writes accepted here for one other host. It finds the
/// oldest unacked write for the status, and drops old writes that have their outcomes.
fn maintain_sent_log(
    store: &mut Store,
    env: &Env,
    out: &mut Effects,
    outbox: &mut Outbox,
) -> Result<()> {
    outbox.find_oldest(store, out)?;
    if !env.is_read_only() {
        outbox.drop_expired(&mut store.origin(), env)?;
        if env.may_write() {
            outbox.maintain_kept_index(&mut store.origin())?;
        }
    }
    Ok(())
}

fn sent_log_due(env: &Env, outbox: &Outbox) -> Option<Duration> {
    outbox.due().filter(|_| !env.is_read_only())
}

/// When a peer's link or its sent log next has something to do.
fn peer_due(env: &Env, peer: &Peer) -> Option<Duration> {
    let link = peer.due().filter(|_| env.has_links());
    link.into_iter().chain(sent_log_due(env, &peer.queues.outbox)).min()
}
