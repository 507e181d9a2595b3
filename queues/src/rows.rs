//! Reading the disk from under the commits that have not reached it yet.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::archive::Cache;
use crate::overlay::overlay;
use crate::table::Key;
use crate::{Commit, Disk, Result, StoreError};

/// A view of a store's rows. The other modules give it a method for each thing that they keep.
pub struct Rows {
    pub(crate) disk: Arc<dyn Disk>,
    /// Commits on their way to the disk, oldest first.
    pub(crate) in_flight: VecDeque<Arc<Commit>>,
    pub(crate) open: Commit,
    pub(crate) cache: Cache,
    /// The writer holds it while a commit moves or removes what a reader may be looking for.
    pub(crate) latch: Arc<RwLock<()>>,
    /// The store's own rows need no latch, since they show each commit whole.
    takes_latch: bool,
}

impl Rows {
    /// Beside a running writer, history and receipts must be read through [`Rows::view`] instead.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        let (in_flight, open, cache, latch) = Default::default();
        Self { disk, in_flight, open, cache, latch, takes_latch: false }
    }

    /// A view of the disk alone, for another thread. While a commit is being written it may show part
    /// of it, so a reader stops at a mark that is known to be durable.
    pub fn view(&self) -> Self {
        Self {
            cache: self.cache.sibling(),
            latch: self.latch.clone(),
            takes_latch: true,
            ..Self::new(self.disk.clone())
        }
    }

    /// Keeps everything in its place for one lookup. It must not be taken twice.
    pub(crate) fn steady(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.takes_latch.then(|| self.latch.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// The syncs that writes have taken since the disk was opened.
    pub fn syncs(&self) -> u64 {
        self.disk.syncs()
    }

    /// Oldest first.
    pub(crate) fn pending(&self) -> impl DoubleEndedIterator<Item = &Commit> {
        self.in_flight.iter().map(Arc::as_ref).chain([&self.open])
    }

    pub(crate) fn get_bytes(&self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.pending().rev().find_map(|commit| commit.rows.get(key)) {
            Some(value) => Ok(value.clone()),
            None => self.disk.get(key),
        }
    }

    pub(crate) fn get<V: DeserializeOwned>(&self, key: Key<V>) -> Result<Option<V>> {
        let key = key.into_bytes();
        self.get_bytes(&key)?.map(|value| decode(&key, &value)).transpose()
    }

    /// The first `limit` values in `keys`.
    pub(crate) fn scan<V: DeserializeOwned>(&self, keys: Range<Key<V>>, limit: usize) -> Result<Vec<V>> {
        self.scan_with(keys, limit, decode)
    }

    /// What `make` makes of each of the first `limit` keys and values.
    pub(crate) fn scan_with<V, T>(
        &self,
        keys: Range<Key<V>>,
        limit: usize,
        make: impl Fn(&[u8], &[u8]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let keys = keys.start.into_bytes()..keys.end.into_bytes();
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut changes = BTreeMap::new();
        for commit in self.pending() {
            changes.extend(
                commit.rows.range::<Vec<u8>, _>(&keys.start..&keys.end).map(|(key, value)| (key, value.as_ref())),
            );
        }
        let deletions = changes.values().filter(|value| value.is_none()).count();
        let stored = self.disk.scan(&keys.start[..]..&keys.end[..], limit.saturating_add(deletions))?;
        let rows = overlay(stored.iter().map(|(key, value)| Ok((key, value))), changes);
        rows.take(limit).map(|row| row.and_then(|(key, value)| make(key, value))).collect()
    }

    pub(crate) fn first<V: DeserializeOwned>(&self, keys: Range<Key<V>>) -> Result<Option<V>> {
        Ok(self.scan(keys, 1)?.pop())
    }
}

pub(crate) fn decode<V: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<V> {
    tidepost_wire::decode(value).map_err(|_| StoreError::damaged(format_args!("a row of table {:#04x}", key[0])))
}
