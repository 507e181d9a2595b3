//! Dropping and requeueing. Each delta leaves one place and enters the next in one transaction, so
//! a crash leaves it in exactly one of them.

use std::mem;

use tidepost_queues::{DeadCause, DeadLetter, Result, SentBatch, StoreError};
use tidepost_wire::{Batch, DeltaId, Outcome, Rejection, ServerName, Slot};

use super::locate::Location;
use super::{Core, Mode, Reply, Ticket};
use crate::{Amended, Amendment, Obstacle, Queue, Refusal, Submission};

/// One step does about this much, in bytes with a surcharge for each delta and for each new seal.
const STEP_COST: u64 = 8 << 20;
const DELTA_COST: u64 = 1024;
const SEAL_COST: u64 = 8 * 1024;

/// What has been done so far in one step.
struct Step {
    dry_run: bool,
    results: Vec<Amended>,
    cost: u64,
}

impl Core {
    /// Takes a bounded step through `ids`, and answers for as many as it got to: at least one.
    pub(super) fn amend(&mut self, ticket: Ticket, amendment: Amendment, ids: &[DeltaId], dry_run: bool) -> Result<()> {
        let mut step = Step { dry_run, results: Vec::new(), cost: 0 };
        while let rest @ [id, ..] = &ids[step.results.len()..]
            && step.cost + step.results.len() as u64 * DELTA_COST < STEP_COST
            && !step.results.last().is_some_and(Amended::stops_the_rest)
        {
            let result = match (self.locate(*id)?, amendment) {
                _ if !dry_run && (self.mode == Mode::Inspect || self.stopping) => left(Refusal::NotWriting),
                (None, _) => Amended::Left(Obstacle::NotQueued),
                (Some(Location::Dead(letter)), Amendment::Drop) => {
                    (!dry_run).then(|| self.cx.store.remove_dead_letter(&letter)).transpose()?;
                    Amended::Dropped(Queue::Dead)
                }
                (Some(Location::Dead(letter)), Amendment::Requeue { force }) => {
                    self.requeue(&mut step, letter, force)?
                }
                (Some(_), Amendment::Requeue { .. }) => Amended::Left(Obstacle::NotDead),
                (Some(Location::Sent(stream, sent)), Amendment::Drop) => {
                    self.drop_from(&mut step, &stream.host, &sent, rest)?;
                    continue;
                }
                (Some(_), Amendment::Drop) => Amended::Left(Obstacle::Inbound),
            };
            step.results.push(result);
        }
        self.cx.store.find_oldest_dead_letters()?;
        self.cx.reply(ticket, Reply::Amended(step.results));
        Ok(())
    }

    /// The quota does not stop it, since the letter counts against that already. Nor do the grants
    /// that were last heard of: if the host rejects it again, it is a dead letter again.
    fn requeue(&mut self, step: &mut Step, letter: DeadLetter, force: bool) -> Result<Amended> {
        step.cost += letter.tally().bytes;
        let delta = match self.cx.store.read_dead_letter(&letter) {
            Ok(delta) => delta,
            Err(error) => return unreadable(error).map(Amended::Left),
        };
        let mut submission = Submission::new(letter.stream.clone(), delta.change().clone(), delta.records().clone());
        submission.key = delta.idempotency_key();
        if let Some(refusal) = self.refusal_of_requeue(&letter.stream, &delta)? {
            return Ok(left(refusal));
        }
        if letter.cause == (DeadCause::Abandoned { may_have_been_sent: true }) && submission.key.is_none() && !force {
            return Ok(Amended::Left(Obstacle::InDoubt));
        }
        if step.dry_run {
            return Ok(Amended::Requeued(None));
        }
        self.cx.store.remove_dead_letter(&letter)?;
        Ok(Amended::Requeued(Some(self.enter_again(&submission)?)))
    }

    /// Drops as many of the first `ids` as are in this batch, and seals it anew.
    fn drop_from(&mut self, step: &mut Step, host: &ServerName, sent: &SentBatch, ids: &[DeltaId]) -> Result<()> {
        let ids = &ids[..ids.iter().take_while(|id| sent.holds(**id)).count()];
        let mut leave = |obstacle| step.results.extend(vec![Amended::Left(obstacle); ids.len()]);
        if self.cx.store.outbox_cursors(host)?.may_have_sent(sent) {
            leave(Obstacle::MayHaveBeenSent);
            return Ok(());
        }
        let batch = match self.cx.store.read_batch(&sent.payload) {
            Ok(batch) => batch,
            Err(error) => return unreadable(error).map(leave),
        };
        let (mut runs, mut dropped, mut results) = (batch.runs().to_vec(), Vec::new(), Vec::new());
        for id in ids {
            let at = runs.partition_point(|run| run.last() < id.number);
            let run = &mut runs[at];
            results.push(match mem::replace(&mut run.slots[(id.number - run.first) as usize], Slot::Dropped) {
                Slot::Delta(delta) => {
                    dropped.push((*id, run.stream.at(host), delta.idempotency_key()));
                    Amended::Dropped(Queue::Outbound)
                }
                _ => Amended::Left(Obstacle::NotQueued),
            });
        }
        if !step.dry_run {
            let batch = Batch::seal(batch.header().clone(), runs, &self.cx.key);
            if !self.cx.has_space_to_rewrite(batch.bytes().len() as u64) {
                step.results.push(left(self.cx.disk_full()));
                return Ok(());
            }
            let (cx, peer) = (&mut self.cx, self.peers.get_mut(host).map(|peer| &mut peer.queues.outbox));
            peer.or(self.former.get_mut(host)).expect("each sent log has its outbox").replace(cx, sent, &batch)?;
            for (id, stream, key) in dropped {
                key.map(|key| cx.store.free_unsettled_key(&stream, key, id)).transpose()?;
                self.shared.waiters.settle(cx, id, &Outcome::Rejected(Rejection::Dropped), None);
            }
        }
        step.cost += sent.payload.length() + SEAL_COST;
        step.results.extend(results);
        Ok(())
    }
}

fn left(refusal: Refusal) -> Amended {
    Amended::Left(Obstacle::Refused(refusal))
}

/// Damage to one payload is that delta's trouble. Any other error is the store's.
fn unreadable(error: StoreError) -> Result<Obstacle> {
    match error {
        StoreError::Damaged(_) => Ok(Obstacle::Unreadable(error.to_string())),
        error => Err(error),
    }
}
