//! Reading the disk from under the commits that have not reached it yet.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::table::Key;
use crate::{Commit, Disk, Result, StoreError};

/// A view of a store's rows. The other modules give it a method for each thing that they keep.
pub struct Rows {
    pub(crate) disk: Arc<dyn Disk>,
    /// Commits on their way to the disk, oldest first.
    pub(crate) in_flight: VecDeque<Arc<Commit>>,
    pub(crate) open: Commit,
}

impl Rows {
    /// A view of the disk alone, for any thread. While a commit is being written it may show part
    /// of it, so a reader stops at a mark that is known to be durable.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, in_flight: VecDeque::new(), open: Commit::default() }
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
        let keys = keys.start.into_bytes()..keys.end.into_bytes();
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let changes = || self.pending().flat_map(|commit| commit.rows.range(keys.clone()));
        let deletions = changes().filter(|(_, value)| value.is_none()).count();
        let stored = self.disk.scan(&keys.start[..]..&keys.end[..], limit.saturating_add(deletions))?;
        let mut merged: BTreeMap<_, _> = stored.iter().map(|(key, value)| (key, Some(value))).collect();
        merged.extend(changes().map(|(key, value)| (key, value.as_ref())));
        merged.into_iter().filter_map(|(key, value)| Some(decode(key, value?))).take(limit).collect()
    }

    pub(crate) fn first<V: DeserializeOwned>(&self, keys: Range<Key<V>>) -> Result<Option<V>> {
        Ok(self.scan(keys, 1)?.pop())
    }
}

fn decode<V: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<V> {
    tidepost_wire::decode(value).map_err(|_| StoreError::damaged(format_args!("a row of table {:#04x}", key[0])))
}
