//! Rows that change atomically, with one sync for each transaction.
//!
//! A small transaction is synced in the front log, and its rows wait in memory. A large one, or one
//! that finds the log full, goes to the database as one batch with all that waits. So a row that is
//! written again and again reaches the database once.

use std::ops::{Bound, Range};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use bytes::Bytes;

use super::database::{Database, FrozenRows};
use super::front::FrontLog;
use super::high_water::HighWater;
use super::{Opening, guard};
use crate::base::disk::RowChanges;
use crate::base::error::{Result, StoreError};
use crate::base::overlay::overlay;
use crate::base::table::Space;

pub(super) struct Transactions {
    pub(super) database: Database,
    /// `None` once it is closed.
    front: Mutex<Option<FrontLog>>,
    /// What the front log holds.
    waiting: RwLock<RowChanges>,
    /// Last, so that its lock is lifted after the database has closed.
    high_water: HighWater,
}

impl Transactions {
    pub(super) fn create(data: &Path) -> Result<()> {
        Database::create(data)?;
        let made = FrontLog::create(data).and_then(|()| HighWater::create(data));
        made.map_err(|error| StoreError::io(format_args!("create {}", data.display()), error))
    }

    pub(super) fn open(data: &Path, opening: Opening) -> Result<Self> {
        let high_water = HighWater::lock(data)?;
        let (database, front, waiting) = guard::open(data, opening, &high_water)?;
        Ok(Self { database, front: Some(front).into(), waiting: waiting.into(), high_water })
    }

    /// Nobody holds it while reading the database, which would hold up the writer.
    fn waiting(&self) -> RwLockReadGuard<'_, RowChanges> {
        self.waiting.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let waiting = self.waiting().get(key).cloned();
        waiting.map_or_else(|| self.database.get(key), Ok)
    }

    pub(super) fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        // First, since a change that leaves them meanwhile is in the database by then.
        let waiting = self.first_waiting(keys.clone(), limit);
        overlay(self.database.scan(keys), waiting).take(limit).collect()
    }

    /// The waiting changes in `keys`, as far as the first `limit` that are not deletions.
    fn first_waiting(&self, keys: Range<&[u8]>, mut limit: usize) -> Vec<(Vec<u8>, Option<Bytes>)> {
        let waiting = self.waiting();
        let changes =
            waiting.range::<[u8], _>((Bound::Included(keys.start), Bound::Excluded(keys.end)));
        let first = changes.map_while(|(key, value)| {
            limit = (limit > 0).then(|| limit - usize::from(value.is_some()))?;
            Some((key.clone(), value.clone()))
        });
        first.collect()
    }

    fn front(&self) -> MutexGuard<'_, Option<FrontLog>> {
        self.front.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn waiting_mut(&self) -> RwLockWriteGuard<'_, RowChanges> {
        self.waiting.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The rows as they are between two commits.
    pub(super) fn freeze(&self) -> Result<FrozenRows> {
        let between_commits = self.front();
        between_commits.as_ref().ok_or(StoreError::Closed)?;
        Ok(Box::new(overlay(self.database.freeze(), self.waiting().clone())))
    }

    pub(super) fn commit(&self, changes: &RowChanges) -> Result<()> {
        // Before the front log, from which such a key would come back at every start.
        changes.keys().try_for_each(|key| Database::check_key(key))?;
        let mut front = self.front();
        let front = front
            .as_mut()
            .ok_or_else(|| StoreError::io("write", "the data directory has been closed"))?;
        // Space comes back only once the database knows of a deletion.
        let frees_space = changes.iter().any(|(key, value)| {
            value.is_none() && matches!(Space::of(key), Space::Sent | Space::Payload)
        });
        if !frees_space && front.try_append(changes)? {
            self.waiting_mut()
                .extend(changes.iter().map(|(key, value)| (key.clone(), value.clone())));
        } else {
            self.hand_over(front, changes)?;
        }
        self.high_water.mark(front.count())
    }

    /// Fails unless the front log and the high-water mark still hold what was last written to them.
    pub(super) fn check_contents(&self) -> Result<()> {
        let between_commits = self.front();
        let Some(front) = between_commits.as_ref() else { return Ok(()) };
        front.check_contents()?;
        self.high_water.check_contents()
    }

    /// A crash here leaves the front log whole, and it counts unless the database has this batch.
    fn hand_over(&self, front: &mut FrontLog, changes: &RowChanges) -> Result<()> {
        let older = self.waiting();
        let all = older.iter().filter(|(key, _)| !changes.contains_key(*key)).chain(changes);
        self.database.commit(all, front.count() + 1)?;
        drop(older);
        front.start_again(front.count() + 1);
        let _freed_after_the_lock = std::mem::take(&mut *self.waiting_mut());
        Ok(())
    }

    pub(super) fn close(&self) -> Result<()> {
        match self.front().take() {
            Some(mut front) if self.database.is_worth_flushing()? => {
                self.hand_over(&mut front, &RowChanges::new())?;
                self.high_water.mark(front.count())?;
                self.database.empty_journal()
            }
            _ => Ok(()),
        }
    }
}
