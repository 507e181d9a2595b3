//! From a transaction to the proof that it is on disk.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, PoisonError, RwLock};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{LogId, encode};

use super::rows::Rows;
use super::store::Store;
use crate::base::disk::{Disk, RowChanges, SegmentId};
use crate::base::error::Result;
use crate::base::table::{Key, Table};

/// Counts a store's commits from 1, across restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitNumber(pub(crate) u64);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Append {
    pub(crate) segment: SegmentId,
    pub(crate) at: u64,
    pub(crate) bytes: Bytes,
}

/// One transaction, as plain data. What is serialised of it is a stored format: an entry of a cluster's journal.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Commit {
    #[serde(skip)]
    pub(crate) number: CommitNumber,
    pub(crate) appends: Vec<Append>,
    pub(crate) rows: RowChanges,
    /// Segments to which no row refers once `rows` are written.
    pub(crate) unused: Vec<SegmentId>,
    /// Whether it moves or removes history or receipts.
    #[serde(skip)]
    pub(crate) rearranges: bool,
    /// About how much it writes.
    #[serde(skip)]
    pub(crate) bytes: u64,
}

impl Commit {
    /// About how many bytes it writes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The first half of writing it. Nothing refers to these bytes until the second.
    pub(crate) fn write_segments(&self, disk: &dyn Disk) -> Result<()> {
        for Append { segment, at, bytes } in &self.appends {
            disk.append(*segment, *at, bytes)?;
        }
        let segments: BTreeSet<_> = self.appends.iter().map(|append| append.segment).collect();
        segments.into_iter().try_for_each(|segment| disk.sync(segment))
    }

    /// The second half, with these rows in place of its own.
    pub(crate) fn write_rows(&self, disk: &dyn Disk, rows: &RowChanges) -> Result<()> {
        // A crash here leaves segment tails that no row refers to. The next start cuts them.
        disk.commit(rows)?;
        // A crash here leaves whole segments that no row refers to. The next start removes them.
        self.unused.iter().try_for_each(|segment| disk.cut(*segment, 0))
    }
}

/// A value that may be told to the world, because all that it vouches for is synced.
///
/// It has a private field and no other constructor: only a [`Writer`] makes one, and a [`Gate`]
/// passes its proof on.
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
    latch: Arc<RwLock<()>>,
}

impl Writer {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, latch: Arc::default() }
    }

    /// One that keeps in step with every [`Rows::view`] of these rows.
    pub fn beside(rows: &Rows) -> Self {
        Self { disk: rows.disk.clone(), latch: rows.latch.clone() }
    }

    /// After an error the commit may or may not be on disk, and no later one may be written.
    pub fn write(&mut self, commit: &Commit) -> Result<Durable<CommitNumber>> {
        commit.write_segments(&*self.disk)?;
        self.write_rows(commit, &commit.rows)
    }

    /// The same for a cluster. `cleared` waits until every in-sync member has the commit in its journal, and gives its
    /// stamp. The segments are written meanwhile, and no row is unless that succeeds.
    pub fn write_entry(
        &mut self,
        commit: &Commit,
        cleared: impl FnOnce() -> Result<LogId>,
    ) -> Result<Durable<CommitNumber>> {
        commit.write_segments(&*self.disk)?;
        let mut rows = commit.rows.clone();
        rows.extend(log_id_row(cleared()?));
        self.write_rows(commit, &rows)
    }

    /// Tells, with no write, whether the next commit is bound to fail because the disk's files are gone.
    pub fn check_in_place(&self) -> Result<()> {
        self.disk.check_in_place()
    }

    fn write_rows(&mut self, commit: &Commit, rows: &RowChanges) -> Result<Durable<CommitNumber>> {
        let _latch = commit.rearranges.then(|| self.latch.write().unwrap_or_else(PoisonError::into_inner));
        commit.write_rows(&*self.disk, rows).map(|()| Durable(commit.number))
    }
}

/// Holds values back until the commit that each depends on is durable, and keeps their order.
pub struct Gate<T> {
    held: VecDeque<(CommitNumber, T)>,
}

impl<T> Default for Gate<T> {
    fn default() -> Self {
        Self { held: VecDeque::new() }
    }
}

impl<T> Gate<T> {
    /// Holds `value` until all that `store` has been given so far is on disk.
    pub fn hold(&mut self, store: &Store, value: T) {
        self.held.push_back((store.barrier(), value));
    }

    /// The next value whose commit `store` knows to be durable.
    pub fn release(&mut self, store: &Store) -> Option<Durable<T>> {
        self.held.pop_front_if(|(needs, _)| *needs <= store.durable()).map(|(_, value)| Durable(value))
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

pub(crate) fn applied_key() -> Vec<u8> {
    Key::<LogId>::new(Table::Applied).into_bytes()
}

pub(crate) fn log_id_row(stamp: LogId) -> RowChanges {
    [(applied_key(), Some(encode(&stamp)))].into()
}
