//! Reads the bytes of a *piece* (a range of payload in one file), and decompresses them if need be.
//!
//! It keeps a few files open and a few decompressed blocks, since reads mostly go on where the last
//! ended. A block's bytes never change, and a file's number is not reused while the storage is
//! open, so only the removal of a file has to be reported here.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Bytes, BytesMut};
use zstd::bulk::Decompressor;

use super::pieces::{Block, Piece};
use crate::base::error::{Result, StoreError};
use crate::base::files::{File, FileName, Files};

/// The most files that are kept open.
const OPEN_FILES: usize = 8;
/// The most decompressed blocks that are kept.
const BLOCKS: usize = 16;

/// The most unpackers that are kept.
const UNPACKERS: usize = 4;

/// A decompressor with a buffer. Making either for each block takes time, and scatters memory.
#[derive(Default)]
struct Unpacker {
    decompressor: Decompressor<'static>,
    raw: Vec<u8>,
    /// The file and the offset of the block that `raw` holds.
    holds: Option<(FileName, u64)>,
}

/// The most recently used items, newest first.
#[derive(Default)]
struct Caches {
    files: VecDeque<(FileName, Arc<dyn File>)>,
    /// Each block by its file and its offset there.
    blocks: VecDeque<((FileName, u64), Bytes)>,
    /// The unpackers that no reader is using, with the most recently used last.
    unpackers: Vec<Unpacker>,
    /// The number of files that have been removed, by which one that was opened meanwhile is known.
    removals: u64,
}

/// Finds an item, and moves it to the front.
fn find<K: PartialEq, V: Clone>(cache: &mut VecDeque<(K, V)>, key: &K) -> Option<V> {
    let item = cache.remove(cache.iter().position(|(each, _)| each == key)?)?;
    Some(cache.push_front_mut(item).1.clone())
}

/// The reader of one directory's payloads.
pub(super) struct PieceReader {
    files: Arc<dyn Files>,
    caches: Mutex<Caches>,
}

impl PieceReader {
    pub(super) fn new(files: Arc<dyn Files>) -> Self {
        Self { files, caches: Mutex::default() }
    }

    fn caches(&self) -> MutexGuard<'_, Caches> {
        self.caches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes a file that has been removed or wiped in part, and forgets its blocks.
    pub(super) fn forget(&self, name: FileName) {
        let mut caches = self.caches();
        caches.removals += 1;
        caches.files.retain(|(each, _)| *each != name);
        caches.blocks.retain(|((each, _), _)| *each != name);
        caches.unpackers.retain(|unpacker| unpacker.holds.is_none_or(|(each, _)| each != name));
    }

    fn file(&self, name: FileName) -> Result<Arc<dyn File>> {
        let mut caches = self.caches();
        if let Some(file) = find(&mut caches.files, &name) {
            return Ok(file);
        }
        let removals = caches.removals;
        drop(caches);
        let file = self.files.open(name)?;
        let mut caches = self.caches();
        // A file that stayed open after its removal would keep its space.
        if caches.removals == removals {
            caches.files.truncate(OPEN_FILES - 1);
            caches.files.push_front((name, file.clone()));
        }
        Ok(file)
    }

    pub(super) fn read(&self, piece: &Piece) -> Result<Bytes> {
        let Some(block) = piece.block else { return self.read_stored(piece) };
        let from = block.skip as usize;
        Ok(self.block(piece, block)?.slice(from..from + piece.length as usize))
    }

    /// Adds a piece's bytes to `gathered`. It is part of a longer read, so its block is not kept.
    pub(super) fn read_onto(&self, piece: &Piece, gathered: &mut BytesMut) -> Result<()> {
        let Some(block) = piece.block else {
            gathered.extend_from_slice(&self.read_stored(piece)?);
            return Ok(());
        };
        self.unpack(piece, block, |raw| {
            gathered.extend_from_slice(&raw[block.skip as usize..][..piece.length as usize]);
        })
    }

    fn read_stored(&self, piece: &Piece) -> Result<Bytes> {
        let range = piece.stored_range();
        let bytes = self.file(piece.file)?.read(range.start, range.end - range.start)?;
        if bytes.len() as u64 == range.end - range.start {
            return Ok(bytes);
        }
        let path = self.files.path(piece.file);
        Err(StoreError::damaged(format_args!("{} (it is too short)", path.display())))
    }

    fn block(&self, piece: &Piece, block: Block) -> Result<Bytes> {
        let key = (piece.file, piece.position);
        if let Some(bytes) = find(&mut self.caches().blocks, &key) {
            return Ok(bytes);
        }
        let bytes = self.unpack(piece, block, Bytes::copy_from_slice)?;
        let mut caches = self.caches();
        caches.blocks.truncate(BLOCKS - 1);
        caches.blocks.push_front((key, bytes.clone()));
        Ok(bytes)
    }

    /// Calls `take` with the decompressed bytes of a piece's block.
    fn unpack<T>(&self, piece: &Piece, block: Block, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let key = (piece.file, piece.position);
        let spare = self.caches().unpackers.pop();
        let mut unpacker = spare.unwrap_or_default();
        if unpacker.holds != Some(key) {
            let length = block.raw_bytes as usize;
            let Unpacker { decompressor, raw, .. } = &mut unpacker;
            raw.clear();
            raw.reserve(length);
            let unpacked = decompressor.decompress_to_buffer(&self.read_stored(piece)?, raw);
            if unpacked.ok() != Some(length) {
                return Err(StoreError::damaged(format_args!("{} at byte {}", key.0, key.1)));
            }
            unpacker.holds = Some(key);
        }
        let taken = take(&unpacker.raw);
        let mut caches = self.caches();
        if caches.unpackers.len() < UNPACKERS {
            caches.unpackers.push(unpacker);
        }
        Ok(taken)
    }
}
