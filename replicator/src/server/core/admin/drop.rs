//! Dropping writes (*deltas*) that wait to be sent to their stream's *host*, the server that orders
//! its writes. An operator asks for this.
//!
//! The deltas lie in signed batches in the *sent log*, the stored queue for that host. One may be
//! dropped only if the host cannot have received it. It is replaced by a no-op and its batch is
//! signed again, because the host accepts no holes in the deltas' numbering. Nothing of a damaged
//! batch can be sent, so dropping from one turns its other deltas into *dead letters*, which are
//! kept for an operator. Requests that wait for those deltas are also answered `DROPPED`.
//!
//! [`BatchDrop::run`], which `amend` calls for each batch, rewrites the batch and its receipt, and
//! answers the waiting requests. If the batch is intact, it also frees the sequence numbers that
//! idempotent producers gave the dropped writes. A damaged batch's numbers cannot be read, so they
//! are not freed.

use std::collections::BTreeMap;

use tidepost_queues::{DeadCause, OriginTables, Result, SentBatch, unless_damaged};
use tidepost_wire::{Batch, DeltaId, Outcome, Rejection, SecretKey, ServerName, Slot};

use crate::api::{Amended, Obstacle, Queue};
use crate::server::core::base::{Effects, Env};
use crate::server::core::origin::{KnownProducer, Outbox, Visibility, Waiters};
use crate::server::core::peer::{Peer, Peers};

/// What signing a batch again counts against a request's budget, besides the batch's bytes.
const SEAL_COST: u64 = 8 * 1024;
/// A replacement of up to this size is written even with no byte free, if it is tiny or frees at
/// least twice its size.
const SMALL_BYTES: u64 = 64 << 10;
/// The outcome of a dropped delta.
const DROPPED: Outcome = Outcome::Rejected(Rejection::Dropped);

/// A request to drop some deltas of one batch.
pub(super) struct BatchDrop<'a> {
    /// The present or former peer whose sent log has the batch.
    pub(super) host: &'a ServerName,
    pub(super) sent: &'a SentBatch,
    /// The deltas to drop, all of which lie within `sent`.
    pub(super) ids: &'a [DeltaId],
    /// Whether only to report what would be done.
    pub(super) dry_run: bool,
}

/// What became of a [`BatchDrop`].
pub(super) struct DropResults {
    /// One result for each id in order, or a single refusal if the disk has no room.
    pub(super) results: Vec<Amended>,
    /// The work that was done, in the bytes of `amend`'s budget.
    pub(super) cost: u64,
}

impl BatchDrop<'_> {
    pub(super) fn run(
        self,
        tables: &mut OriginTables,
        env: &Env,
        out: &mut Effects,
        peers: &mut Peers,
        waiters: &mut Waiters,
    ) -> Result<DropResults> {
        let Self { host, sent, ids, dry_run } = self;
        let outbox = peers.outbox_mut(host).expect("each sent log has its outbox");
        if outbox.cursors().may_have_sent(sent) {
            let results = vec![Amended::Left(Obstacle::MayHaveBeenSent); ids.len()];
            return Ok(DropResults { results, cost: 0 });
        }
        let mut others: BTreeMap<_, _> = outbox.deltas_of(tables, sent)?.into_iter().collect();
        let mut results = Vec::new();
        for id in ids {
            results.push(match others.remove(id) {
                Some(_) => Amended::Dropped(Queue::Outbound),
                None => Amended::Left(Obstacle::NotQueued),
            });
        }
        let cost = sent.payload.length() + SEAL_COST;
        if dry_run {
            return Ok(DropResults { results, cost });
        }

        let intact = unless_damaged(tables.read_batch(&sent.payload))?;
        let replacement = match &intact {
            Some(batch) => with_no_ops(batch, ids, &env.key),
            None => outbox.no_op_batch(tables, env, sent)?,
        };
        let space = env.space(tables);
        let bytes = replacement.bytes().len() as u64;
        let is_small = bytes <= SMALL_BYTES && bytes <= sent.payload.length().max(SEAL_COST) / 2;
        if !is_small && !space.has_room_to_rewrite(bytes) {
            let results = vec![Amended::Left(Obstacle::Refused(space.refusal()))];
            return Ok(DropResults { results, cost: 0 });
        }
        let mut gone = ids.to_vec();
        if let Some(batch) = &intact {
            outbox.replace(tables, sent, &replacement)?;
            free_producer_numbers(tables, batch, ids)?;
        } else {
            gone.extend(others.keys());
            let emptied = Outbox::keep_damaged(tables, sent, others, &DeadCause::Damaged)?;
            outbox.replace(tables, &emptied, &replacement)?;
        }
        // The replies come last, because a reply waits only for what was written before it. A
        // dropped delta is in no history, so they have no copy to wait for and no hash to give.
        for id in gone {
            waiters.settle(tables, out, id, &DROPPED, Visibility::Now(None));
        }
        if intact.is_none()
            && let Some(exchange) = peers.get_mut(host).and_then(Peer::exchange_mut)
        {
            exchange.look_past_damage();
        }
        Ok(DropResults { results, cost })
    }
}

/// The batch with no-ops in place of the deltas `ids`, signed again.
fn with_no_ops(batch: &Batch, ids: &[DeltaId], key: &SecretKey) -> Batch {
    let mut runs = batch.runs().to_vec();
    for DeltaId { number, .. } in ids {
        let at = runs.partition_point(|run| run.last() < *number);
        let run = &mut runs[at];
        run.slots[(number - run.first) as usize] = Slot::Dropped;
    }
    Batch::seal(batch.header().clone(), runs, key)
}

/// Lets each producer use the sequence number of its dropped write again. The host never saw that
/// write, so it still expects the number, and would reject a later one as a gap.
fn free_producer_numbers(
    tables: &mut OriginTables,
    batch: &Batch,
    dropped: &[DeltaId],
) -> Result<()> {
    for run in batch.runs() {
        let stream = run.stream.at(&batch.header().host);
        for (number, delta) in run.deltas() {
            if let Some(write) = delta.producer()
                && dropped.iter().any(|id| id.number == number)
            {
                let known = KnownProducer::load(tables, &stream, *write)?;
                // The producer may already have been answered "queued". It then never hears of the
                // drop, and will not send the write again by itself.
                let producer_is_not_told = true;
                known.correct(tables, &DROPPED, producer_is_not_told)?;
            }
        }
    }
    Ok(())
}
