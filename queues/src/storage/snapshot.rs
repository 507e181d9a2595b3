//! A storage as it was between two entries, in chunks, for a backup or for another member of a
//! cluster.
//!
//! A snapshot has the rows and the payloads that were live at that moment, and no released byte.
//! The writer goes on meanwhile. Cleaning leaves the files of that moment alone until the snapshot
//! is dropped or interrupted. A payload that cannot be read is left out, so that damage to one does
//! not keep the rest from being saved.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::sync::Arc;

use bytes::Bytes;
use tidepost_wire::LogId;

use super::check::CheckCursor;
use super::handle::Storage;
use super::pieces::{Piece, Pieces, cut_out, stored_pieces};
use super::shared::Hold;
use crate::base::address::Address;
use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::files::PAGE_BYTES;
use crate::base::index::{Index, RowIter};
use crate::base::overlay::overlay;
use crate::base::snapshot::{CHUNK_BYTES, SnapshotChunk};
use crate::base::transaction::{Payload, RowChanges};

/// What a row or a payload is counted as, besides its bytes.
const ITEM_BYTES: usize = 24;

/// Pieces in the order of their addresses.
type PieceIter = Box<dyn Iterator<Item = Result<(Address, Piece)>> + Send>;

/// A copy of a storage that is being read. Each step reads the disk.
pub struct Snapshot {
    rows: Peekable<RowIter>,
    pieces: PieceIter,
    /// The live parts of the piece that is being read.
    current: Pieces,
    /// The address after the last byte that has been given.
    reached: Address,
    /// The end of each range that was released since the last flush, by its start.
    released: BTreeMap<Address, Address>,
    applied: Option<LogId>,
    /// Whether a payload that could not be read has been left out.
    has_left_out: bool,
    /// Whether such a payload is given as zeros instead.
    fills_gaps: bool,
    /// The number of the hold that keeps the files.
    hold: u64,
    /// How often snapshots had been interrupted when this one began.
    interruptions: u64,
    /// The last field, so that the index is open for as long as it is read.
    storage: Arc<Storage>,
}

impl Snapshot {
    /// Begins a snapshot of all that has been applied. It first reads the whole index, which mends
    /// any damage there.
    pub fn of(storage: Arc<Storage>) -> Result<Self> {
        let mut cursor = CheckCursor::default();
        while !cursor.has_passed_index() {
            storage.check_some(&mut cursor)?;
        }
        let shared = &storage.shared;
        // With this lock no save is under way, so the index and the memory fit together.
        storage.with_maintenance(|maintenance| {
            let mut rows = RowChanges::new();
            let mut pieces = BTreeMap::new();
            let mut released = BTreeMap::new();
            let recent = shared.view.recent();
            for layer in recent.layers().rev() {
                rows.extend(layer.rows.clone());
                pieces.extend(layer.pieces.iter().map(|(start, piece)| (*start, Some(*piece))));
                released.extend(layer.released.iter().map(|each| (each.start, each.range().end)));
            }
            let end = recent.entries.end();
            let applied = end.state.replicates().then(|| recent.entries.applied());
            drop(recent);

            let index = shared.view.index();
            let rows: RowIter = Box::new(overlay(index.range(&[1][..]..&[u8::MAX][..]), rows));
            let pieces = Box::new(overlay(stored_pieces(&*index, Address::default()), pieces));
            let mut holds = shared.holds();
            holds.last_id += 1;
            let hold = holds.last_id;
            let last_segment = maintenance.cleaner.last_segment();
            holds.by_id.insert(hold, Hold { last_log: end.file, last_segment });
            Ok(Self {
                rows: rows.peekable(),
                pieces,
                current: Pieces::new(),
                reached: Address::default(),
                released,
                applied,
                has_left_out: false,
                fills_gaps: false,
                hold,
                interruptions: holds.interruptions(),
                storage: storage.clone(),
            })
        })
    }

    /// Begins a snapshot for another member of a cluster. It has zeros for a payload that cannot be
    /// read, so that the member knows those bytes to be live and damaged, and can mend them.
    pub fn for_member(storage: Arc<Storage>) -> Result<Self> {
        let mut snapshot = Self::of(storage)?;
        snapshot.fills_gaps = true;
        Ok(snapshot)
    }

    /// The last entry of a cluster's log that the snapshot includes, or `None` unless the storage
    /// is a whole copy of a cluster's.
    pub fn applied(&self) -> Option<LogId> {
        self.applied
    }

    /// Whether any payload so far could not be read, and so is missing from the chunks.
    pub fn has_left_out(&self) -> bool {
        self.has_left_out
    }

    /// The next chunk, or `None` after the last.
    pub fn next_chunk(&mut self) -> Result<Option<SnapshotChunk>> {
        let chunk =
            if self.rows.peek().is_some() { self.next_rows() } else { self.next_payloads() };
        // This comes afterwards, since whoever interrupts may have changed the files before they
        // were read.
        let storage = &self.storage;
        if storage.has_ended() || storage.shared.holds().interruptions() != self.interruptions {
            return Err(StoreError::Closed);
        }
        chunk
    }

    fn next_rows(&mut self) -> Result<Option<SnapshotChunk>> {
        let mut rows = RowChanges::new();
        let mut bytes = 0;
        while bytes < self.chunk_bytes()
            && let Some((key, value)) = self.rows.next().transpose()?
        {
            bytes += ITEM_BYTES + key.len() + value.len();
            rows.insert(key, Some(value));
        }
        Ok(Some(SnapshotChunk::Rows(rows)))
    }

    /// The size of a chunk, which is a small part of a log file even on a small disk.
    fn chunk_bytes(&self) -> usize {
        CHUNK_BYTES.min(self.storage.shared.sizes.file_bytes as usize / 2)
    }

    fn next_payloads(&mut self) -> Result<Option<SnapshotChunk>> {
        let mut payloads = BTreeMap::new();
        let mut bytes = 0;
        while bytes < self.chunk_bytes()
            && let Some((start, piece)) = self.next_live_piece()?
        {
            let part = piece.part(0, piece.length.min((self.chunk_bytes() - bytes) as u64));
            let (length, read) = self.read_front(part)?;
            self.reached = start.plus(length);
            cut_out(&mut self.current, &(start..self.reached), |_| {});
            let filler = || self.fills_gaps.then(|| vec![0; length as usize].into());
            if let Some(read) = read.or_else(filler) {
                bytes += ITEM_BYTES + read.len();
                payloads.insert(start, Payload { purpose: piece.purpose, bytes: read });
            } else {
                self.has_left_out = true;
            }
        }
        Ok((!payloads.is_empty()).then_some(SnapshotChunk::Payloads(payloads)))
    }

    /// Reads a piece, or only its first page if the whole cannot be read. Returns the length that
    /// it has covered, and the bytes unless those are unreadable.
    fn read_front(&self, piece: Piece) -> Result<(u64, Option<Bytes>)> {
        let read = |piece| unless_damaged(self.storage.shared.view.payloads.read(piece));
        let whole = read(&piece)?;
        if whole.is_some() || piece.block.is_some() {
            return Ok((piece.length, whole));
        }
        let page = piece.part(0, piece.length.min(PAGE_BYTES - piece.position % PAGE_BYTES));
        Ok((page.length, read(&page)?))
    }

    /// The first piece that has been neither given nor released.
    fn next_live_piece(&mut self) -> Result<Option<(Address, Piece)>> {
        while self.current.is_empty() {
            let Some((start, piece)) = self.pieces.next().transpose()? else { return Ok(None) };
            self.current.insert(start, piece);
            // After a rebuild, the index may already have the pieces of a flush that is under way.
            if start < self.reached {
                cut_out(&mut self.current, &(start..self.reached), |_| {});
            }
            let overlapping = self.released.range(..start.plus(piece.length)).rev();
            for (from, to) in overlapping.take_while(|(_, to)| **to > start) {
                cut_out(&mut self.current, &(*from..*to), |_| {});
            }
        }
        Ok(self.current.first_key_value().map(|(start, piece)| (*start, *piece)))
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.storage.shared.holds().by_id.remove(&self.hold);
    }
}
