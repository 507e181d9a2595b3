//! Working through the host's FIFO. The result depends on committed state and the FIFO alone, so a
//! replay after a crash gives the same history, to the bit.

use std::collections::BTreeMap;

use tidepost_queues::{BatchReceipt, HostEntry, HostTables, Result, Store, StoreError};
use tidepost_wire::{Batch, Outcomes, Rejection};

use super::applied::Applied;
use super::round::sign_and_record;
use crate::server::core::base::{Effect, Effects, Env, Milestone};
use crate::server::core::origin::Waiters;

/// Entries keep their parsed and hashed batches in memory up to this many bytes in all.
const PARSED_BYTES: usize = 32 << 20;
/// One transaction applies about this much at most, in bytes with a surcharge for each delta.
const TRANSACTION_COST: u64 = 16 << 20;
const DELTA_COST: u64 = 512;

pub(crate) struct HostFifo {
    /// The entries before this one are on disk. Only those may be applied, because a follower
    /// must never see an order that a crash could change.
    synced: u64,
    parsed: BTreeMap<u64, Batch>,
    parsed_bytes: usize,
    /// What has been applied in the open transaction.
    applied_cost: u64,
}

impl HostFifo {
    pub(crate) fn load(store: &Store) -> Self {
        Self { synced: store.host_fifo().end, parsed: BTreeMap::new(), parsed_bytes: 0, applied_cost: 0 }
    }

    pub(crate) fn enqueue(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        batch: Batch,
        mut refused: Vec<(u64, Rejection)>,
    ) -> Result<()> {
        for run in batch.runs() {
            if tables.is_broken(&run.stream.at(env.name()))? {
                refused.extend(run.deltas().map(|(number, _)| (number, Rejection::Broken)));
            }
        }
        refused.sort_by_key(|(number, _)| *number);
        refused.dedup_by_key(|(number, _)| *number);
        let number = tables.host_fifo().end;
        tables.enqueue_at_host(&batch, env.now.wall, env.steady(), refused, env.settings.max_streams)?;
        out.after_sync(tables, Effect::Reached(Milestone::Admitted { end: number + 1 }));
        if self.parsed_bytes + memory(&batch) <= PARSED_BYTES {
            self.parsed_bytes += memory(&batch);
            self.parsed.insert(number, batch);
        }
        Ok(())
    }

    pub(crate) fn synced(&mut self, end: u64) {
        self.synced = end;
    }

    pub(crate) fn commit_taken(&mut self) {
        self.applied_cost = 0;
    }

    /// Step 3, and the writes of step 7. History, outcomes and the dequeue all go into the open
    /// transaction, so a crash leaves either all of them or the entries still queued.
    pub(crate) fn apply(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
    ) -> Result<()> {
        let mut round = Vec::new();
        while tables.is_ordering()
            && !tables.paused()
            && self.applied_cost < TRANSACTION_COST
            && let Some((number, entry, known)) = self.dequeue(tables, env)?
        {
            let batch = match self.parsed.remove(&number) {
                Some(batch) => {
                    self.parsed_bytes -= memory(&batch);
                    batch
                }
                None => match tables.read_batch(&entry.payload) {
                    Err(error @ StoreError::Damaged(_)) => {
                        self.applied_cost += entry.deltas.max(1) * DELTA_COST;
                        round.push(Applied::of_damaged(tables, env, out, number, entry, known, &error)?);
                        continue;
                    }
                    batch => batch?,
                },
            };
            let (cost, before) = (entry.payload.length() + batch.delta_count() * DELTA_COST, tables.unwritten_bytes());
            round.push(Applied::new(tables, env, out, number, entry, known, &batch)?);
            // An `Apply` may write more than it was given.
            self.applied_cost += cost.max(tables.unwritten_bytes() - before);
        }
        if round.is_empty() { Ok(()) } else { sign_and_record(tables, env, out, waiters, round) }
    }

    /// The next entry, with its number and any outcomes that it once had. What a recovery has staged is merged with
    /// the FIFO by their stamps, which gives the order of the first time.
    fn dequeue(&self, tables: &mut HostTables, env: &Env) -> Result<Option<(u64, HostEntry, Option<Outcomes>)>> {
        let (store, fifo) = (&*tables, tables.host_fifo());
        let front = (fifo.start < self.synced).then(|| store.host_entry(fifo.start)).transpose()?;
        let stamp = |entry: &HostEntry| entry.lamport + if entry.came_in_recovery { store.stamp_base() } else { 0 };
        let front = front.map(|entry| HostEntry { lamport: stamp(&entry), ..entry });
        if let Some(staged) = store
            .first_staged()?
            .filter(|staged| front.as_ref().is_none_or(|front| staged.entry.lamport < front.lamport))
        {
            tables.recovery().unstage(&staged.entry);
            let entry = HostEntry { arrived: env.steady(), ..staged.entry };
            return Ok(Some((u64::MAX, entry, Some(BatchReceipt::outcomes(&staged.outcomes)?))));
        }
        front.as_ref().inspect(|entry| tables.dequeue_at_host(entry));
        Ok(front.map(|entry| (fifo.start, entry, None)))
    }
}

fn memory(batch: &Batch) -> usize {
    batch.bytes().len() + (batch.delta_count() * DELTA_COST) as usize
}
