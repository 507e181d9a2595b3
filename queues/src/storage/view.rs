//! What readers see: the index, with the changes of newer entries laid over it.
//!
//! Any thread may read while the writer applies entries, and while the background flushes and
//! cleans. A reader looks at the newest changes first. Changes leave memory only once the index has
//! them, so none is ever missed. No lock is held over memory while the index or a file is read.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use bytes::{Bytes, BytesMut};

use super::entries::Entries;
use super::held_back::HeldBack;
use super::piece_reader::PieceReader;
use super::pieces::{Piece, piece_at, stored_pieces};
use super::unflushed::Unflushed;
use crate::base::address::Address;
use crate::base::error::{Result, StoreError};
use crate::base::index::{Index, Unusable};
use crate::base::overlay::overlay;

/// All that is in memory, and newer than the index.
pub(super) struct Recent {
    pub(super) entries: Entries,
    /// The changes of the entries that have been applied since the last flush began.
    pub(super) unflushed: Unflushed,
    /// The changes that the last flush has taken, until the index has them.
    pub(super) flushing: Option<Arc<Unflushed>>,
}

impl Recent {
    /// The changes that the index may lack, newest first.
    pub(super) fn layers(&self) -> impl DoubleEndedIterator<Item = &Unflushed> {
        [&self.unflushed].into_iter().chain(self.flushing.as_deref())
    }
}

/// Why a read failed.
pub(super) enum ReadError {
    /// The index could not be read. If it is damaged, it can be rebuilt.
    Index(StoreError),
    /// A payload's file could not be read.
    Payload(StoreError),
}

/// The rows and payloads as of the last applied entry.
pub(super) struct View {
    recent: RwLock<Recent>,
    /// The index. It is locked for writing only while it is rebuilt.
    index: RwLock<HeldBack>,
    pub(super) payloads: PieceReader,
    /// The number of times that the index has been told of bytes that are about to be wiped.
    changes_of_place: AtomicU64,
}

impl View {
    pub(super) fn new(recent: Recent, index: HeldBack, payloads: PieceReader) -> Self {
        Self { recent: recent.into(), index: index.into(), payloads, changes_of_place: 0.into() }
    }

    pub(super) fn recent(&self) -> RwLockReadGuard<'_, Recent> {
        self.recent.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn recent_mut(&self) -> RwLockWriteGuard<'_, Recent> {
        self.recent.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn index(&self) -> RwLockReadGuard<'_, HeldBack> {
        self.index.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets `refill` empty the index and fill it again, while no reader sees it. If that fails, the
    /// index may lack rows, and so every later use of it fails too.
    pub(super) fn replace_index(
        &self,
        refill: impl FnOnce(&mut HeldBack) -> Result<()>,
    ) -> Result<()> {
        let mut index = self.index.write().unwrap_or_else(PoisonError::into_inner);
        let refilled = refill(&mut index);
        if let Err(error) = &refilled {
            *index = HeldBack::new(Box::new(Unusable(StoreError::io("rebuild the index", error))));
        }
        refilled
    }

    /// Makes the reads that are under way look their payloads up again. This must be called after
    /// pieces have changed in the index, and before their old bytes are wiped or removed.
    pub(super) fn invalidate_reads(&self) {
        self.changes_of_place.fetch_add(1, Ordering::SeqCst);
    }

    pub(super) fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let changed = self.recent().layers().find_map(|layer| layer.rows.get(key).cloned());
        changed.map_or_else(|| self.index().get(key), Ok)
    }

    pub(super) fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<(Vec<u8>, Bytes)>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let changes = self.first_changes(keys.clone(), limit);
        let index = self.index();
        overlay(index.range(keys), changes).take(limit).collect()
    }

    /// The recent changes in `keys`, as far as the first `limit` that are not deletions.
    fn first_changes(&self, keys: Range<&[u8]>, limit: usize) -> Vec<(Vec<u8>, Option<Bytes>)> {
        let recent = self.recent();
        let older = recent.flushing.iter().flat_map(|layer| layer.rows_in(keys.clone()));
        let newer = recent.unflushed.rows_in(keys.clone()).map(|(key, value)| (key, Some(value)));
        let mut changes = Vec::new();
        let mut rows = 0;
        for (key, value) in overlay(older.map(Ok), newer).flatten() {
            if rows == limit {
                break;
            }
            rows += usize::from(value.is_some());
            changes.push((key.clone(), value.clone()));
        }
        changes
    }

    /// The piece that holds the byte at `address`, cut to begin there.
    pub(super) fn piece_from(&self, address: Address) -> Result<Option<Piece>> {
        let mut found = self.recent().layers().find_map(|layer| piece_at(&layer.pieces, address));
        if found.is_none() {
            let index = self.index();
            found = stored_pieces(&*index, address).next().transpose()?;
        }
        Ok(found.filter(|(start, _)| *start <= address).map(|(start, piece)| {
            let skip = address.offset - start.offset;
            piece.part(skip, piece.length - skip)
        }))
    }

    /// Reads payload bytes. If cleaning has moved any meanwhile, it reads them again.
    pub(super) fn read(&self, start: Address, length: u64) -> Result<Bytes, ReadError> {
        loop {
            let before = self.changes_of_place.load(Ordering::SeqCst);
            let read = self.read_once(start, length);
            if self.changes_of_place.load(Ordering::SeqCst) == before {
                return read;
            }
        }
    }

    fn read_once(&self, start: Address, length: u64) -> Result<Bytes, ReadError> {
        let mut gathered = BytesMut::new();
        while let done = gathered.len() as u64
            && done < length
        {
            let piece = self.piece_from(start.plus(done)).map_err(ReadError::Index)?;
            let lost = || ReadError::Payload(StoreError::damaged("a payload (it is missing)"));
            let piece = piece.ok_or_else(lost)?;
            let part = piece.part(0, piece.length.min(length - done));
            if part.length == length {
                return self.payloads.read(&part).map_err(ReadError::Payload);
            }
            gathered.reserve((length - done) as usize);
            self.payloads.read_onto(&part, &mut gathered).map_err(ReadError::Payload)?;
        }
        Ok(gathered.freeze())
    }
}
