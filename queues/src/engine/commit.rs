//! The path from a transaction to the proof that it is on disk.
//!
//! The [`Store`] hands over each transaction as a [`Commit`]. A [`Writer`], usually on another
//! thread, syncs it and returns a [`Durable`]. Once the store has been given that, the [`Gate`]
//! releases the acks and replies that waited for the commit. Only this module can construct a
//! `Durable`, which is how the compiler enforces that acknowledged means synced.

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use serde::{Deserialize, Serialize};
use tidepost_wire::LogId;

use super::rows::Rows;
use super::store::Store;
use crate::base::disk::Disk;
use crate::base::error::Result;
use crate::base::transaction::Transaction;

/// The number of a commit. A store counts its commits from 1, across restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitNumber(pub(crate) u64);

/// One transaction of a store, on its way to the disk.
#[derive(Debug, Default)]
pub struct Commit {
    /// The commit's number, or 0 until the store hands it over.
    pub(crate) number: CommitNumber,
    pub(crate) transaction: Transaction,
    /// Whether the commit moves or removes history or receipts, so that the writer must exclude
    /// readers on other threads.
    pub(crate) rearranges: bool,
    /// Whether the commit changes what readers are told of streams whose rows it does not write.
    pub(crate) changes_all_heads: bool,
    /// Roughly the bytes that the commit writes.
    pub(crate) bytes: u64,
}

impl Commit {
    /// Roughly the bytes that the commit writes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn transaction(&self) -> &Transaction {
        &self.transaction
    }
}

/// A value that may be sent to others, because everything that it vouches for is synced.
///
/// The field is private and there is no constructor: only a [`Writer`] makes one, and a [`Gate`]
/// passes that proof on to the values that waited.
#[derive(Debug)]
pub struct Durable<T>(T);

impl<T> Durable<T> {
    pub fn into_inner(self) -> T {
        self.0
    }
}

/// Puts commits on a disk, one at a time and in order.
pub struct Writer {
    disk: Arc<dyn Disk>,
    /// The lock that keeps readers on other threads out while a commit rearranges history.
    latch: Arc<RwLock<()>>,
}

impl Writer {
    /// A writer for a disk that no other thread is reading.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, latch: Arc::default() }
    }

    /// A writer that shares its lock with every [`Rows::view`] of `rows`, so that those may read
    /// while it writes.
    pub fn sharing_latch_with(rows: &Rows) -> Self {
        Self { disk: rows.disk.clone(), latch: rows.latch.clone() }
    }

    /// Writes and syncs one commit. After an error the commit may or may not be on disk, and no
    /// later one may be written.
    pub fn write(&mut self, commit: &Commit) -> Result<Durable<CommitNumber>> {
        let _latch = self.latch_for(commit);
        self.disk.commit(&commit.transaction)?;
        Ok(Durable(commit.number))
    }

    /// Completes a commit at a cluster's coordinator, which has given it to the members' logs.
    ///
    /// `cleared` must wait until this member and every in-sync one have synced the entry, and
    /// return its log id. Readers see the commit only if that succeeds.
    pub fn apply_entry(
        &mut self,
        commit: &Commit,
        cleared: impl FnOnce() -> Result<LogId>,
    ) -> Result<Durable<CommitNumber>> {
        let log_id = cleared()?;
        let _latch = self.latch_for(commit);
        self.disk.apply_entries(log_id.number)?;
        Ok(Durable(commit.number))
    }

    /// Fails, without writing, if the next commit is bound to fail because the disk's files are
    /// gone.
    pub fn check_in_place(&self) -> Result<()> {
        self.disk.check_in_place()
    }

    /// Keeps other threads from reading, if the commit moves what they may be looking for.
    fn latch_for(&self, commit: &Commit) -> Option<RwLockWriteGuard<'_, ()>> {
        commit.rearranges.then(|| self.latch.write().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Holds values back until the commit that each depends on is durable, and keeps their order.
pub struct Gate<T> {
    /// The values in the order in which they came, each with the commit that must be durable first.
    waiting: VecDeque<(CommitNumber, T)>,
}

impl<T> Default for Gate<T> {
    fn default() -> Self {
        Self { waiting: VecDeque::new() }
    }
}

impl<T> Gate<T> {
    /// Holds `value` until everything that has been written to `store` so far is on disk. Lazy
    /// writes, which a crash may lose without harm, are not waited for.
    pub fn hold(&mut self, store: &Store, value: T) {
        self.waiting.push_back((store.barrier(), value));
    }

    /// Removes the oldest value, if `store` knows its commit to be durable.
    pub fn release(&mut self, store: &Store) -> Option<Durable<T>> {
        let (_, value) = self.waiting.pop_front_if(|(needs, _)| *needs <= store.durable())?;
        Some(Durable(value))
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::table::{Key, Table};
    use crate::engine::testing::NullDisk;

    /// An empty store, with its writer and a gate.
    struct Fixture {
        store: Store,
        writer: Writer,
        gate: Gate<u8>,
    }

    impl Fixture {
        fn new() -> Self {
            let store = Store::open(Arc::new(NullDisk), &"north".parse().unwrap()).unwrap();
            Self { writer: Writer::sharing_latch_with(&store), store, gate: Gate::default() }
        }

        fn write_and_hold(&mut self, value: u8) {
            self.store.put(Key::new(Table::Holds), &value);
            self.gate.hold(&self.store, value);
        }

        fn released(&mut self) -> Vec<u8> {
            std::iter::from_fn(|| self.gate.release(&self.store)).map(Durable::into_inner).collect()
        }
    }

    #[test]
    fn a_value_waits_until_its_commit_is_confirmed() {
        let mut fixture = Fixture::new();
        fixture.write_and_hold(1);
        assert!(fixture.released().is_empty());
        let commit = fixture.store.take_commit().unwrap();
        // This value wrote nothing, but it may depend on the commit that is in flight.
        fixture.gate.hold(&fixture.store, 2);
        fixture.write_and_hold(3);
        let durable = fixture.writer.write(&commit).unwrap();
        assert!(fixture.released().is_empty());
        fixture.store.confirm(durable);
        assert_eq!(fixture.released(), [1, 2]);
        assert!(!fixture.gate.is_empty());
    }

    #[test]
    fn confirming_a_commit_releases_all_earlier_values_in_order() {
        let mut fixture = Fixture::new();
        fixture.write_and_hold(1);
        let first = fixture.store.take_commit().unwrap();
        fixture.write_and_hold(2);
        let second = fixture.store.take_commit().unwrap();
        fixture.writer.write(&first).unwrap();
        fixture.store.confirm(fixture.writer.write(&second).unwrap());
        assert_eq!(fixture.released(), [1, 2]);
        assert!(fixture.store.is_synced());
    }

    #[test]
    fn a_lazy_write_delays_nothing_until_a_commit_is_requested() {
        let mut fixture = Fixture::new();
        fixture.store.put_lazily(Key::new(Table::Holds), &true);
        fixture.gate.hold(&fixture.store, 1);
        fixture.store.request_commit();
        fixture.gate.hold(&fixture.store, 2);
        assert_eq!(fixture.released(), [1]);
    }

    #[test]
    #[should_panic(expected = "commits are confirmed in order")]
    fn commits_cannot_be_confirmed_out_of_order() {
        let mut fixture = Fixture::new();
        let mut proofs = Vec::new();
        for value in 1..=2 {
            fixture.write_and_hold(value);
            let commit = fixture.store.take_commit().unwrap();
            proofs.push(fixture.writer.write(&commit).unwrap());
        }
        for durable in proofs.into_iter().rev() {
            fixture.store.confirm(durable);
        }
    }
}
