//! Dropping and requeueing. Each delta leaves one place and enters the next in one transaction, so
//! a crash leaves it in exactly one of them.

use std::collections::BTreeMap;

use tidepost_queues::{DeadCause, DeadLetter, OriginTables, Result, SentBatch, StoreError};
use tidepost_wire::{Batch, Change, Condition, Delta, DeltaId, Outcome, Rejection, SecretKey, ServerName, Slot};

use super::locate::Location;
use crate::api::{Amended, Amendment, Obstacle, Queue, Refusal, Submission};
use crate::server::core::base::{Reply, Ticket};
use crate::server::core::origin::{KnownProducer, Outbox, Visibility};
use crate::server::core::peer::Peer;
use crate::server::core::{Core, Mode};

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
    pub(crate) fn amend(&mut self, ticket: Ticket, amendment: Amendment, ids: &[DeltaId], dry_run: bool) -> Result<()> {
        let mut step = Step { dry_run, results: Vec::new(), cost: 0 };
        while let rest @ [id, ..] = &ids[step.results.len()..]
            && step.cost + step.results.len() as u64 * DELTA_COST < STEP_COST
            && !step.results.last().is_some_and(Amended::stops_the_rest)
        {
            let result = match (self.locate(*id)?, amendment) {
                _ if !dry_run && (self.mode == Mode::Inspect || self.stopping) => left(Refusal::NotWriting),
                (None, _) => Amended::Left(Obstacle::NotQueued),
                (Some(Location::Dead(letter)), Amendment::Drop) => {
                    (!dry_run).then(|| self.store.dead().remove_dead_letter(&letter)).transpose()?;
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
        self.store.dead().find_oldest_dead_letters()?;
        self.out.reply(&self.store, ticket, Reply::Amended(step.results));
        Ok(())
    }

    /// The quota does not stop it, since the letter counts against that already. Nor do the grants
    /// that were last heard of: if the host rejects it again, it is a dead letter again.
    fn requeue(&mut self, step: &mut Step, letter: DeadLetter, force: bool) -> Result<Amended> {
        step.cost += letter.tally().bytes;
        let delta = match self.store.read_dead_letter(&letter) {
            Ok(delta) => delta,
            Err(error @ StoreError::Damaged(_)) => return Ok(Amended::Left(Obstacle::Unreadable(error.to_string()))),
            Err(error) => return Err(error),
        };
        let exists = self.store.stream_state(&letter.stream)?.life.is_some();
        let change = change_for_requeue(&delta, exists);
        let mut submission = Submission::new(letter.stream.clone(), change, delta.records().clone());
        let (spent, kept): (Vec<_>, _) =
            delta.given_conditions().cloned().partition(|condition| would_fail_again(condition, &letter.cause));
        submission.conditions = kept;
        if !spent.is_empty() && !force {
            return Ok(Amended::Left(Obstacle::Conditional));
        }
        if let Some(refusal) = self.refusal_of_requeue(&submission)? {
            return Ok(left(refusal));
        }
        let is_in_doubt = match letter.cause {
            DeadCause::Abandoned { may_have_been_sent } => may_have_been_sent && delta.repeat_key().is_none(),
            // The key that the repair gave it was not on the delta that may have committed.
            DeadCause::PerhapsForked => true,
            _ => false,
        };
        if is_in_doubt && !force {
            return Ok(Amended::Left(Obstacle::InDoubt));
        }
        if delta.change().ends_stream() && !force {
            return Ok(Amended::Left(Obstacle::EndsStream));
        }
        if step.dry_run {
            return Ok(Amended::Requeued(None));
        }
        self.store.dead().remove_dead_letter(&letter)?;
        Ok(Amended::Requeued(Some(self.enter_again(&submission)?)))
    }

    /// Drops as many of the first `ids` as are in this batch, and seals it anew. Nothing of a damaged
    /// batch can be sent, so its other deltas become dead letters.
    fn drop_from(&mut self, step: &mut Step, host: &ServerName, sent: &SentBatch, ids: &[DeltaId]) -> Result<()> {
        let ids = &ids[..ids.iter().take_while(|id| sent.holds(**id)).count()];
        let peer = self.peers.get_mut(host).map(|peer| &mut peer.queues.outbox);
        let outbox = peer.or(self.former.get_mut(host)).expect("each sent log has its outbox");
        if outbox.cursors().may_have_sent(sent) {
            step.results.extend(vec![Amended::Left(Obstacle::MayHaveBeenSent); ids.len()]);
            return Ok(());
        }
        let mut others: BTreeMap<_, _> = outbox.deltas_of(&self.store, sent)?.into_iter().collect();
        let result =
            |was_there| if was_there { Amended::Dropped(Queue::Outbound) } else { Amended::Left(Obstacle::NotQueued) };
        let results: Vec<_> = ids.iter().map(|id| result(others.remove(id).is_some())).collect();
        if !step.dry_run {
            let (batch, whole) = match self.store.read_batch(&sent.payload) {
                Ok(whole) => (without(&whole, ids, &self.env.key), Some(whole)),
                Err(StoreError::Damaged(_)) => (outbox.no_op_batch(&self.store, &self.env, sent)?, None),
                Err(error) => return Err(error),
            };
            let is_damaged = whole.is_none();
            if !self.env.space(&self.store).has_room_to_rewrite(batch.bytes().len() as u64) {
                step.results.push(left(self.env.space(&self.store).refusal()));
                return Ok(());
            }
            others.retain(|_, _| is_damaged);
            let gone: Vec<_> = ids.iter().chain(others.keys()).copied().collect();
            let old = if is_damaged {
                Outbox::keep_damaged(&mut self.store.origin(), sent, others, &DeadCause::Damaged)?
            } else {
                sent.clone()
            };
            outbox.replace(&mut self.store.origin(), &old, &batch)?;
            if let Some(whole) = &whole {
                set_producers_back(&mut self.store.origin(), whole, ids)?;
            }
            // Only now, since a reply waits for what was written before it.
            for id in gone {
                self.shared.waiters.settle(
                    &self.store,
                    &mut self.out,
                    id,
                    &Outcome::Rejected(Rejection::Dropped),
                    Visibility::Now(None),
                );
            }
            if let Some(exchange) = self.peers.get_mut(host).and_then(Peer::exchange_mut).filter(|_| is_damaged) {
                exchange.look_past_damage();
            }
        }
        step.cost += sent.payload.length() + SEAL_COST;
        step.results.extend(results);
        Ok(())
    }
}

/// A create's records would be left out again if its stream exists, so they go as an append. That cannot make a stream
/// with an expiry or an `Apply`, so such a create stays one unless the stream is known to exist.
fn change_for_requeue(delta: &Delta, exists: bool) -> Change {
    let Change::Create { content_type, close, expiry, apply } = delta.change() else { return delta.change().clone() };
    let is_plain = expiry.is_none() && apply.is_none();
    if delta.records().count() == 0 || !(is_plain || exists) {
        return delta.change().clone();
    }
    Change::Append { content_type: content_type.clone(), create: is_plain, close: *close }
}

/// Frees the numbers of the producers' writes among these dropped deltas of a batch.
fn set_producers_back(tables: &mut OriginTables, batch: &Batch, dropped: &[DeltaId]) -> Result<()> {
    for run in batch.runs() {
        let stream = run.stream.at(&batch.header().host);
        for (number, delta) in run.deltas() {
            if let Some(write) = delta.producer().filter(|_| dropped.iter().any(|id| id.number == number)) {
                KnownProducer::load(tables, &stream, *write)?.correct(
                    tables,
                    &Outcome::Rejected(Rejection::Dropped),
                    true,
                )?;
            }
        }
    }
    Ok(())
}

/// Whether sending `condition` again would only fail again. A producer's number that was rejected is free
/// for other records, and the letter could then pass for a repeat of those and vanish. After a fork or a loss, a
/// tail's version may stand for other records.
fn would_fail_again(condition: &Condition, cause: &DeadCause) -> bool {
    let DeadCause::Rejected(rejection) = cause else { return false };
    matches!(
        (condition, rejection),
        (Condition::Producer(_), _)
            | (Condition::AtTail { .. }, Rejection::NotAtTail(_) | Rejection::Broken | Rejection::Overtaken)
            | (Condition::Sequence(_), Rejection::SequenceNotLater)
            | (Condition::Once(_), Rejection::KeyReused)
    )
}

/// The batch with no-ops in place of these of its deltas.
fn without(batch: &Batch, ids: &[DeltaId], key: &SecretKey) -> Batch {
    let mut runs = batch.runs().to_vec();
    for DeltaId { number, .. } in ids {
        let at = runs.partition_point(|run| run.last() < *number);
        let run = &mut runs[at];
        run.slots[(number - run.first) as usize] = Slot::Dropped;
    }
    Batch::seal(batch.header().clone(), runs, key)
}

fn left(refusal: Refusal) -> Amended {
    Amended::Left(Obstacle::Refused(refusal))
}
