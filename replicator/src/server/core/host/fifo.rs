//! The host's inbound queue, the *FIFO*, through which every write (*delta*) to a stream hosted
//! here passes. A stream's *host* is the one server that orders it.
//!
//! `admit` and local submissions append batches of deltas, and the `Core` calls [`HostFifo::apply`]
//! in each turn of work. To *apply* an entry is to give each of its deltas an outcome and, if it
//! commits, its place in its stream. Two rules make each delta commit exactly once. An entry is
//! dequeued in the same transaction that stores its history and outcomes. And the result of
//! applying it depends only on committed state and the entry itself, so a replay after a crash
//! gives bit-identical history.
//!
//! An entry that has nothing before it may be applied in the transaction that queues it. No replay
//! could repeat that, so its history is sent to nobody until it is on disk.

use std::collections::BTreeMap;

use tidepost_queues::{BatchReceipt, HostEntry, HostTables, Result, Store, StoreError};
use tidepost_wire::{Batch, Change, Rejection};

use super::applied::AppliedEntry;
use super::damage::reject_damaged_entry;
use super::entry::{DequeuedEntry, EntrySource};
use super::round::sign_and_record;
use crate::server::core::base::{Effect, Effects, Env, Milestone};
use crate::server::core::origin::Waiters;

/// The most memory that parsed batches may take while they wait. Others are read back from disk.
const CACHE_BYTES: usize = 32 << 20;
/// A transaction applies no more entries once their cost, in bytes, has reached this.
const TRANSACTION_COST: u64 = 16 << 20;
/// What each delta adds to a cost beyond its own bytes, for its rows and its share of memory.
const DELTA_COST: u64 = 512;

/// The FIFO's state in memory. The entries themselves are in the store, numbered from 0.
pub(crate) struct HostFifo {
    /// The entries before this one are on disk. Only their history may be sent before it is
    /// synced, because a follower must never see an order that a crash could change.
    synced: u64,
    cache: BatchCache,
    /// The cost of what has been applied in the open transaction.
    applied_cost: u64,
}

impl HostFifo {
    /// Takes over the FIFO of a store that has just been opened, all of which is on disk.
    pub(crate) fn load(store: &Store) -> Self {
        Self { synced: store.host_fifo().end, cache: BatchCache::default(), applied_cost: 0 }
    }

    /// Appends a batch, and stores with it all that a replay could not decide again: the time, the
    /// stream quota, and the rejections. `refused` has those that the caller found, by delta
    /// number.
    pub(crate) fn enqueue(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        batch: Batch,
        mut refused: Vec<(u64, Rejection)>,
    ) -> Result<()> {
        for run in batch.runs() {
            // A broken stream has conflicting histories, and commits nothing until it is repaired.
            if tables.is_broken(&run.stream.at(env.name()))? {
                refused.extend(run.deltas().map(|(number, _)| (number, Rejection::Broken)));
            }
        }
        // The sort is stable, so a delta that is refused twice keeps the caller's reason.
        refused.sort_by_key(|(number, _)| *number);
        refused.dedup_by_key(|(number, _)| *number);
        let number = tables.host_fifo().end;
        tables.enqueue_at_host(
            &batch,
            env.now.wall,
            env.steady(),
            refused,
            env.settings.max_streams,
        )?;
        out.after_sync(tables, Effect::Reached(Milestone::Admitted { end: number + 1 }));
        self.cache.insert(number, batch);
        Ok(())
    }

    /// Takes note that the entries before `end` are on disk.
    pub(crate) fn synced(&mut self, end: u64) {
        assert!(end > self.synced, "the FIFO's entries reach the disk in order, each once");
        self.synced = end;
    }

    /// Takes note that the open transaction has gone to the writer, so a new one has begun.
    pub(crate) fn commit_taken(&mut self) {
        self.applied_cost = 0;
    }

    /// Applies the synced entries that fit in the open transaction: step 3 of `docs/protocol.md`,
    /// and the writes of step 7. A crash leaves either all their results or the entries still
    /// queued.
    ///
    /// A host that is recovering lost data applies only what it had applied before the loss, and
    /// only through the Lamport stamp `replay_limit`.
    pub(crate) fn apply(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
        replay_limit: Option<u64>,
    ) -> Result<()> {
        let Some(limit) = tables.is_ordering().then_some(u64::MAX).or(replay_limit) else {
            return Ok(());
        };
        let mut round = Vec::new();
        while !tables.paused() && self.applied_cost < TRANSACTION_COST {
            let Some(dequeued) = self.dequeue(tables, env, limit)? else { break };
            round.push(self.apply_entry(tables, env, out, dequeued)?);
        }
        if round.is_empty() {
            return Ok(());
        }
        sign_and_record(tables, env, out, waiters, round)
    }

    /// Applies the entries that are themselves in the open transaction, if no other waits before
    /// them, and returns whether there were any. The caller must keep their history from followers
    /// until that transaction is on disk.
    pub(crate) fn apply_unsynced(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        waiters: &mut Waiters,
    ) -> Result<bool> {
        if tables.paused() || !tables.is_ordering() || tables.staged_count() > 0 {
            return Ok(false);
        }
        let mut round = Vec::new();
        while let number = tables.host_fifo().start
            && number >= self.synced
            && self.applied_cost < TRANSACTION_COST
            && let Some(batch) = self.cache.batches.get(&number)
            && !replaces_a_stream(tables, env, batch)?
        {
            let entry = tables.host_entry(number)?;
            if entry.came_in_recovery {
                break;
            }
            tables.dequeue_at_host(&entry);
            let dequeued = DequeuedEntry { entry, source: EntrySource::Fifo { number } };
            round.push(self.apply_entry(tables, env, out, dequeued)?);
        }
        if round.is_empty() {
            return Ok(false);
        }
        sign_and_record(tables, env, out, waiters, round)?;
        Ok(true)
    }

    /// Removes the next entry from its queue, in the open transaction, unless its stamp is above
    /// `limit`.
    ///
    /// After a loss of data, other servers give back batches that this host once applied, and the
    /// recovery *stages* those in a table of their own. They are merged with the FIFO by their
    /// Lamport stamps, which gives the order in which they were applied the first time.
    fn dequeue(
        &self,
        tables: &mut HostTables,
        env: &Env,
        limit: u64,
    ) -> Result<Option<DequeuedEntry>> {
        let front = self.synced_front(tables)?.filter(|front| front.lamport <= limit);
        if let Some(staged) = tables.first_staged()?
            && staged.entry.lamport <= limit
            && front.as_ref().is_none_or(|front| staged.entry.lamport < front.lamport)
        {
            tables.recovery().unstage(&staged.entry);
            let outcomes = BatchReceipt::outcomes(&staged.outcomes)?;
            let committed_at = staged.committed_at.unwrap_or(env.steady());
            let source = EntrySource::Staged { outcomes, committed_at };
            let entry = HostEntry { arrived: env.steady(), ..staged.entry };
            return Ok(Some(DequeuedEntry { entry, source }));
        }
        let Some(entry) = front else { return Ok(None) };
        let number = tables.host_fifo().start;
        assert!(number < self.synced, "only synced entries are applied");
        tables.dequeue_at_host(&entry);
        Ok(Some(DequeuedEntry { entry, source: EntrySource::Fifo { number } }))
    }

    /// Reads the front entry with its final Lamport stamp, if there is one, it is on disk and that
    /// stamp is known.
    fn synced_front(&self, store: &Store) -> Result<Option<HostEntry>> {
        let number = store.host_fifo().start;
        if number >= self.synced {
            return Ok(None);
        }
        let mut entry = store.host_entry(number)?;
        if entry.came_in_recovery {
            if !store.is_ordering() {
                return Ok(None);
            }
            // Such an entry stores a relative stamp, so that it follows all that was recovered.
            entry.lamport += store.stamp_base();
        }
        Ok(Some(entry))
    }

    /// Gives every delta of an entry its outcome, and adds the cost to the open transaction's.
    fn apply_entry(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        dequeued: DequeuedEntry,
    ) -> Result<AppliedEntry> {
        let batch = match self.batch_of(tables, &dequeued) {
            Ok(batch) => batch,
            Err(error @ StoreError::Damaged(_)) => {
                self.applied_cost += dequeued.entry.deltas.max(1) * DELTA_COST;
                return reject_damaged_entry(tables, env, out, dequeued, &error);
            }
            Err(error) => return Err(error),
        };
        let cost = dequeued.entry.payload.length() + batch.delta_count() * DELTA_COST;
        let unwritten_before = tables.unwritten_bytes();
        let applied = AppliedEntry::new(tables, env, out, dequeued, &batch)?;
        // An `Apply` may write more than it was given.
        self.applied_cost += cost.max(tables.unwritten_bytes() - unwritten_before);
        Ok(applied)
    }

    /// Takes an entry's batch out of the cache, or else reads it from the store.
    fn batch_of(&mut self, store: &Store, dequeued: &DequeuedEntry) -> Result<Batch> {
        if let EntrySource::Fifo { number } = dequeued.source
            && let Some(batch) = self.cache.remove(number)
        {
            return Ok(batch);
        }
        store.read_batch(&dequeued.entry.payload)
    }
}

/// Whether a batch may delete a stream, or make one anew. That hides the stream's earlier history,
/// which senders then pass over for good. So such a batch is applied only once it is on disk.
fn replaces_a_stream(store: &Store, env: &Env, batch: &Batch) -> Result<bool> {
    for run in batch.runs() {
        let changes = || run.deltas().map(|(_, delta)| delta.change());
        if changes().any(|change| *change == Change::Delete) {
            return Ok(true);
        }
        if changes().any(|change| change.creates().is_some()) {
            let state = store.stream_state(&run.stream.at(env.name()))?;
            if state.life.is_none() && state.mark.place.index > 0 {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Batches as they were parsed and hashed on arrival, so that applying need not do that again.
#[derive(Default)]
struct BatchCache {
    /// The batches, by the number of their entry in the FIFO.
    batches: BTreeMap<u64, Batch>,
    /// The memory that `batches` takes, which is at most [`CACHE_BYTES`].
    bytes: usize,
}

impl BatchCache {
    /// Keeps the batch if there is room for it.
    fn insert(&mut self, number: u64, batch: Batch) {
        let bytes = self.bytes + Self::memory(&batch);
        if bytes <= CACHE_BYTES {
            self.bytes = bytes;
            self.batches.insert(number, batch);
        }
    }

    fn remove(&mut self, number: u64) -> Option<Batch> {
        let batch = self.batches.remove(&number)?;
        self.bytes -= Self::memory(&batch);
        Some(batch)
    }

    /// An estimate of the bytes that a parsed batch takes.
    fn memory(batch: &Batch) -> usize {
        batch.bytes().len() + (batch.delta_count() * DELTA_COST) as usize
    }
}
