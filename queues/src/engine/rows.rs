//! Reads *rows*, the entries of the sorted key-value store, from the disk and from the *commits*
//! (transactions) that have not reached it yet.
//!
//! The store's own [`Rows`] overlays its pending commits on the disk, so it reads its own writes. A
//! [view](Rows::view) reads only the disk, and is for other threads. This module has the generic
//! lookups and scans, and the modules in `tables` add a method for each kind of row. Nothing here
//! writes. A row that cannot be decoded is an error, never a panic.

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

/// Read access to a store's rows.
pub struct Rows {
    pub(crate) disk: Arc<dyn Disk>,
    /// Commits on their way to the disk, oldest first.
    pub(crate) in_flight: VecDeque<Arc<Commit>>,
    /// The open transaction. It is empty in a view.
    pub(crate) open: Commit,
    /// This view's cache of the archive. Its type is erased because the tables, which are built on
    /// this module, define it.
    cache: OnceLock<Box<dyn Any + Send + Sync>>,
    /// The number of reads of the archive by the store and all its views.
    archive_reads: Arc<AtomicU64>,
    /// The lock that the writer holds while a commit moves or removes rows that a view may be
    /// looking for.
    pub(crate) latch: Arc<RwLock<()>>,
    /// Whether lookups take `latch`. The store's own rows need not, since they show each commit
    /// whole.
    takes_latch: bool,
}

impl Rows {
    /// Rows that read `disk` and take no lock. Beside a running writer, history and receipts must
    /// be read through [`Rows::view`] instead.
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

    /// A view of the disk alone, for another thread. While a commit is being written the view may
    /// show part of it, so a reader must stop at a point that is known to be durable.
    pub fn view(&self) -> Self {
        Self {
            archive_reads: self.archive_reads.clone(),
            latch: self.latch.clone(),
            takes_latch: true,
            ..Self::new(self.disk.clone())
        }
    }

    /// Keeps the writer from moving history or receipts while the guard lives, for a lookup that
    /// takes several reads. Taking a second guard meanwhile could deadlock.
    pub(crate) fn read_latch(&self) -> Option<RwLockReadGuard<'_, ()>> {
        if !self.takes_latch {
            return None;
        }
        Some(self.latch.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// This view's cache of the archive, which is made on first use. Every caller must name the
    /// same type.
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

    /// The number of syncs that writes have made since the disk was opened.
    pub fn syncs(&self) -> u64 {
        self.disk.syncs()
    }

    /// The commits that are not known to be on disk, oldest first. The last is the open
    /// transaction.
    pub(crate) fn pending(&self) -> impl DoubleEndedIterator<Item = &Commit> {
        self.in_flight.iter().map(Arc::as_ref).chain([&self.open])
    }

    pub(crate) fn get_bytes(&self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.pending().rev().find_map(|commit| commit.transaction.rows.get(key)) {
            Some(value) => Ok(value.clone()),
            None => self.disk.get(key),
        }
    }

    pub(crate) fn get<V: DeserializeOwned>(&self, key: Key<V>) -> Result<Option<V>> {
        let key = key.into_bytes();
        self.get_bytes(&key)?.map(|value| decode_row(&key, &value)).transpose()
    }

    /// The first `limit` values in `keys`.
    pub(crate) fn scan<V: DeserializeOwned>(
        &self,
        keys: Range<Key<V>>,
        limit: usize,
    ) -> Result<Vec<V>> {
        self.scan_with(keys, limit, decode_row)
    }

    /// Calls `make` on the key and the encoded value of each of the first `limit` rows in `keys`,
    /// and collects the results.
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
                commit
                    .transaction
                    .rows
                    .range::<Vec<u8>, _>(&keys.start..&keys.end)
                    .map(|(key, value)| (key, value.as_ref())),
            );
        }
        // Each pending deletion may hide one stored row, so that many more are read.
        let deletions = changes.values().filter(|value| value.is_none()).count();
        let stored =
            self.disk.scan(&keys.start[..]..&keys.end[..], limit.saturating_add(deletions))?;
        let rows = overlay(stored.iter().map(|(key, value)| Ok((key, value))), changes);
        rows.take(limit).map(|row| row.and_then(|(key, value)| make(key, value))).collect()
    }

    /// The first value in `keys`.
    pub(crate) fn first<V: DeserializeOwned>(&self, keys: Range<Key<V>>) -> Result<Option<V>> {
        Ok(self.scan(keys, 1)?.pop())
    }
}

/// Decodes a row's value. A failure is reported as damage to the table that `key` names.
pub(crate) fn decode_row<V: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<V> {
    tidepost_wire::decode(value)
        .map_err(|_| StoreError::damaged(format_args!("a row of table {:#04x}", key[0])))
}
