//! Reading the disk from under the commits that have not reached it yet.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::commit::Commit;
use crate::base::disk::Disk;
use crate::base::error::{Result, StoreError};
use crate::base::overlay::overlay;
use crate::base::table::Key;

/// A view of a store's rows. The other modules give it a method for each thing that they keep.
pub struct Rows {
    pub(crate) disk: Arc<dyn Disk>,
    /// Commits on their way to the disk, oldest first.
    pub(crate) in_flight: VecDeque<Arc<Commit>>,
    pub(crate) open: Commit,
    /// This view's cache of the archive. Its type is erased because the tables, which are built on this module, define it.
    cache: OnceLock<Box<dyn Any + Send + Sync>>,
    /// The number of reads of the archive by the store and all its views.
    archive_reads: Arc<AtomicU64>,
    /// The writer holds it while a commit moves or removes what a reader may be looking for.
    pub(crate) latch: Arc<RwLock<()>>,
    /// The store's own rows need no latch, since they show each commit whole.
    takes_latch: bool,
}

impl Rows {
    /// Beside a running writer, history and receipts must be read through [`Rows::view`] instead.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            in_flight: VecDeque::new(),
            open: Commit::default(),
            cache: OnceLock::new(),
            archive_reads: Arc::default(),
            latch: Arc::default(),
            takes_latch: false,
        }
    }

    /// A view of the disk alone, for another thread. While a commit is being written it may show part
    /// of it, so a reader stops at a mark that is known to be durable.
    pub fn view(&self) -> Self {
        Self {
            archive_reads: self.archive_reads.clone(),
            latch: self.latch.clone(),
            takes_latch: true,
            ..Self::new(self.disk.clone())
        }
    }

    /// Keeps everything in its place for one lookup. It must not be taken twice.
    pub(crate) fn steady(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.takes_latch.then(|| self.latch.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// This view's cache of the archive, which is made on first use. Every caller must name the same type.
    pub(crate) fn cache<C: Any + Default + Send + Sync>(&self) -> &C {
        let cache = self.cache.get_or_init(|| Box::new(C::default()));
        cache.downcast_ref().expect("a view has one type of cache")
    }

    /// Counts one read of an archive batch, or of a range of retired receipts.
    pub(crate) fn count_archive_read(&self) {
        self.archive_reads.fetch_add(1, Ordering::Relaxed);
    }

    /// The number of reads of the archive by the store and all its views.
    pub(crate) fn archive_reads(&self) -> u64 {
        self.archive_reads.load(Ordering::Relaxed)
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
        self.get_bytes(&key)?.map(|value| decode_row(&key, &value)).transpose()
    }

    /// The first `limit` values in `keys`.
    pub(crate) fn scan<V: DeserializeOwned>(&self, keys: Range<Key<V>>, limit: usize) -> Result<Vec<V>> {
        self.scan_with(keys, limit, decode_row)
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

pub(crate) fn decode_row<V: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<V> {
    tidepost_wire::decode(value).map_err(|_| StoreError::damaged(format_args!("a row of table {:#04x}", key[0])))
}
