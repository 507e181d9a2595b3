//! The files of the *checkpoint*: a checked copy of all rows, from which the index is rebuilt.
//!
//! The checkpoint is a sequence of *saves*, each one compressed frame with the row changes that the
//! index then takes, and a [`Marker`]. A save counts from the moment that its frame is synced. To
//! keep the checkpoint short, a *renewal* begins a new file and copies every row into it, a few
//! with each save. Changes are blind puts and deletes, so the frames in order give the right rows,
//! and the older files can go once the copying is complete.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::base::error::{Result, StoreError, unless_damaged};
use crate::base::files::{FileName, Files};
use crate::base::format::{decode_versioned, encode_versioned};
use crate::base::transaction::RowChanges;
use crate::log::cursor::Cursor;

/// A frame's header: the save's number (8), the sizes of its body as stored (4) and decompressed
/// (4), and an XXH3 of those and the body (8). All are little-endian.
const HEADER_BYTES: u64 = 24;
/// The most bytes in a frame's body, which is more than the largest transaction has.
const MOST_BYTES: u32 = 1 << 30;
/// Saves are frequent, so they take zstd's quickest ordinary level.
const LEVEL: i32 = 1;

/// The state of the storage after a save.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Marker {
    /// The random number with which the log's checksums are seeded.
    pub(super) salt: u64,
    /// The number of this save. They are counted from 1.
    pub(super) saves: u64,
    /// The rows hold all entries before this point of the log, and a start replays the rest.
    pub(super) replay_from: Cursor,
    /// A member of a cluster has given up the entries in the log files before this one.
    pub(super) first_kept_file: u64,
    /// If an erasure is unfinished, the last log file that may hold what it must wipe.
    pub(super) erase_through: Option<u64>,
    /// The first checkpoint file that a rebuild needs.
    pub(super) first_file: u64,
    /// The checkpoint file that holds this save.
    pub(super) file: u64,
    /// If `file` is being renewed, the key from which the rows have yet to be copied.
    pub(super) renew_from: Option<Vec<u8>>,
    /// The size of the checkpoint when its last renewal was complete.
    pub(super) renewed_bytes: u64,
    /// The size of the index at that time.
    pub(super) renewed_index_bytes: u64,
}

/// The contents of one frame.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Frame<'a> {
    pub(super) marker: Marker,
    /// Whether all earlier rows are gone.
    pub(super) clears: bool,
    /// Rows that a renewal has copied, and that the index has already.
    pub(super) copied: Cow<'a, RowChanges>,
    /// The changes to the storage's own rows, whose keys start with a zero byte.
    pub(super) own: Cow<'a, RowChanges>,
    /// The changes that the log's entries made.
    pub(super) rows: Cow<'a, RowChanges>,
}

/// The point after a save in the checkpoint's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) file: u64,
    pub(super) offset: u64,
    /// The number of the save, or `None` at the start of a file whose first save may have any.
    pub(super) saves: Option<u64>,
}

impl Position {
    pub(super) fn start_of(file: u64) -> Self {
        Self { file, offset: 0, saves: None }
    }
}

/// A frame whose checksum is right.
pub(super) struct StoredFrame {
    /// The point after the frame.
    pub(super) end: Position,
    pub(super) body: Bytes,
    raw_bytes: u32,
}

fn hash(fields: &[u8], body: &[u8]) -> u64 {
    let mut hasher = Xxh3::new();
    hasher.update(fields);
    hasher.update(body);
    hasher.digest()
}

impl Frame<'_> {
    /// The frame's header and body.
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let raw = encode_versioned(self, 1 << 16);
        let failed = |cause: &dyn std::fmt::Display| StoreError::io("write the checkpoint", cause);
        if raw.len() > MOST_BYTES as usize {
            return Err(failed(&"one save has more than 1 GiB of rows"));
        }
        let body = zstd::bulk::compress(&raw, LEVEL).map_err(|error| failed(&error))?;
        let mut bytes = Vec::with_capacity(HEADER_BYTES as usize + body.len());
        bytes.put_u64_le(self.marker.saves);
        bytes.put_u32_le(body.len() as u32);
        bytes.put_u32_le(raw.len() as u32);
        bytes.put_u64_le(hash(&bytes, &body));
        bytes.extend(body);
        Ok(bytes)
    }
}

impl StoredFrame {
    pub(super) fn decode(&self) -> Result<Frame<'static>> {
        let name = FileName::Checkpoint(self.end.file);
        let raw = zstd::bulk::decompress(&self.body, self.raw_bytes as usize);
        decode_versioned(&raw.map_err(|_| StoreError::damaged(name))?, name)
    }
}

/// The frame that is the next save after `from`, in the same file or at the start of the next.
/// Returns `None` if there is none, or it is torn or damaged.
pub(super) fn next_frame(files: &dyn Files, from: Position) -> Result<Option<StoredFrame>> {
    let mut places = vec![(from.file, from.offset)];
    places.extend(from.saves.map(|_| (from.file + 1, 0)));
    for (file, at) in places {
        let found = unless_damaged(frame_at(files, file, at))?.flatten();
        let is_next =
            |frame: &StoredFrame| from.saves.is_none_or(|saves| frame.end.saves == Some(saves + 1));
        if let Some(frame) = found.filter(is_next) {
            return Ok(Some(frame));
        }
    }
    Ok(None)
}

fn frame_at(files: &dyn Files, number: u64, at: u64) -> Result<Option<StoredFrame>> {
    let file = files.open(FileName::Checkpoint(number))?;
    let header = file.read(at, HEADER_BYTES)?;
    if header.len() as u64 != HEADER_BYTES {
        return Ok(None);
    }
    let mut rest = &header[..];
    let saves = rest.get_u64_le();
    let stored_bytes = u64::from(rest.get_u32_le());
    let raw_bytes = rest.get_u32_le();
    let offset = at + HEADER_BYTES + stored_bytes;
    if raw_bytes > MOST_BYTES || offset > file.size()?.length {
        return Ok(None);
    }
    let body = file.read(at + HEADER_BYTES, stored_bytes)?;
    let is_sound = hash(&header[..HEADER_BYTES as usize - 8], &body) == rest.get_u64_le();
    let end = Position { file: number, offset, saves: Some(saves) };
    Ok(is_sound.then_some(StoredFrame { end, body, raw_bytes }))
}
