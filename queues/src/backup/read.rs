//! Reads and validates a backup, one frame at a time.
//!
//! A backup is untrusted input: whoever altered it may have recomputed its hashes. So beyond those,
//! the reader enforces that the keys of the database's rows rise, that the addresses of payloads (bulk
//! bytes) do too, and that no frame can take much memory. A backup counts as
//! sound only once its end frame has been read. Nothing here writes to a disk.

use std::collections::BTreeMap;
use std::io::Read;

use bytes::{Buf, Bytes};

use super::frame::{FrameReader, Kind};
use super::outline::BackupOutline;
use super::{BackupError, FILES, ServerFiles};
use crate::base::address::{Address, Arena, Purpose};
use crate::base::format::FORMAT;
use crate::base::snapshot::{CHUNK_BYTES, SnapshotChunk};
use crate::base::transaction::{Payload, RowChanges, check_keys};
use crate::migrate::SegmentPiece;

/// The most characters of a failure frame's text that are put in an error.
const MOST_FAILURE_CHARS: usize = 2000;

/// What a backup holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupSummary {
    /// The length of the whole backup.
    pub bytes: u64,
    pub rows: u64,
    /// The number of arenas, the ranges of addresses that payloads are written in.
    pub segments: u64,
}

/// The contents of one frame.
pub(super) enum Part {
    Chunk(SnapshotChunk),
    /// A part of a segment file, in a backup of format 1.
    OfSegment(SegmentPiece),
}

/// A backup whose files have been read, and whose data is still to come.
pub struct BackupReader<R> {
    frames: FrameReader<R>,
    files: ServerFiles,
    /// The key of the last row that was read. Every later key must be greater.
    last_key: Vec<u8>,
    /// The address after the last payload byte that was read. In format 1 it is the number of the
    /// last segment, and its length so far.
    reached: Option<Address>,
    pub(super) summary: BackupSummary,
    /// Whether the end frame has been read.
    has_ended: bool,
}

/// A backup whose rows have been read and discarded, so that it can be checked but not restored.
pub struct BackupRest<R>(BackupReader<R>);

impl<R: Read> BackupRest<R> {
    /// Validates the rest of the backup, and returns the summary of the whole.
    pub fn check(self) -> Result<BackupSummary, BackupError> {
        self.0.check()
    }
}

impl<R: Read> BackupReader<R> {
    /// Reads the header and the server's files.
    pub fn start(input: R) -> Result<Self, BackupError> {
        let mut frames = FrameReader::start(input)?;
        let mut files = <[Bytes; FILES]>::default();
        for file in &mut files {
            match frames.frame()? {
                (Kind::File, body) => *file = body,
                _ => return Err(frames.altered("is out of place")),
            }
        }
        let files = files.into();
        // Keys that start with 0 belong to the database itself.
        Ok(Self {
            frames,
            files,
            last_key: vec![0],
            reached: None,
            summary: BackupSummary::default(),
            has_ended: false,
        })
    }

    pub fn files(&self) -> &ServerFiles {
        &self.files
    }

    pub(super) fn format(&self) -> u32 {
        self.frames.format()
    }

    /// Validates the whole backup, and keeps none of its data.
    pub fn check(mut self) -> Result<BackupSummary, BackupError> {
        while self.next_part()?.is_some() {}
        Ok(self.summary)
    }

    /// Reads past the rows, which come before the payloads, and returns their outline with what is
    /// left of the backup.
    pub fn outline(mut self) -> Result<(BackupOutline, BackupRest<R>), BackupError> {
        let mut outline = BackupOutline::default();
        while let Some(Part::Chunk(SnapshotChunk::Rows(rows))) = self.next_part()? {
            outline.note(&rows);
        }
        Ok((outline, BackupRest(self)))
    }

    /// The next validated part, or `None` once the whole backup has proved sound.
    pub(super) fn next_part(&mut self) -> Result<Option<Part>, BackupError> {
        if self.has_ended {
            return Ok(None);
        }
        let is_older = self.format() < FORMAT;
        let part = match self.frames.frame()? {
            (Kind::Rows, body) if self.reached.is_none() => self.rows(body).map(Part::Chunk),
            (Kind::Payloads, body) if !is_older => self.payloads(body).map(Part::Chunk),
            (Kind::Piece, body) if is_older => self.piece(body).map(Part::OfSegment),
            (Kind::End, body) if body.is_empty() => {
                self.summary.bytes = self.frames.bytes_read();
                self.frames.finish()?;
                self.has_ended = true;
                return Ok(None);
            }
            (Kind::Failure, why) => {
                let why = String::from_utf8_lossy(&why).chars().take(MOST_FAILURE_CHARS).collect();
                return Err(BackupError::Unfinished(why));
            }
            _ => None,
        };
        part.map(Some).ok_or_else(|| self.frames.altered("is out of place or malformed"))
    }

    /// Decodes a frame of rows. Returns `None` if it is malformed or its keys do not rise.
    fn rows(&mut self, mut body: Bytes) -> Option<SnapshotChunk> {
        let mut rows = RowChanges::new();
        let length = body.len();
        while !body.is_empty() {
            // Only the last row may take a frame past its usual size. Small rows are far larger in
            // memory.
            let starts_early_enough = length - body.len() < CHUNK_BYTES;
            let key_length = usize::from(body.try_get_u16().ok()?);
            let value_length = body.try_get_u32().ok()? as usize;
            if key_length > body.len() || value_length > body.len() - key_length {
                return None;
            }
            let key = body.split_to(key_length).to_vec();
            let value = body.split_to(value_length);
            if !starts_early_enough || key <= self.last_key {
                return None;
            }
            self.last_key.clone_from(&key);
            rows.insert(key, Some(value));
        }
        check_keys(&rows).ok()?;
        self.summary.rows += rows.len() as u64;
        Some(SnapshotChunk::Rows(rows))
    }

    /// Decodes a frame of payloads. Returns `None` if it is malformed or its addresses do not rise.
    fn payloads(&mut self, mut body: Bytes) -> Option<SnapshotChunk> {
        let mut payloads = BTreeMap::new();
        let whole = body.len();
        while !body.is_empty() {
            let starts_early_enough = whole - body.len() < CHUNK_BYTES;
            let arena = Arena(body.try_get_u64().ok()?);
            let start = Address { arena, offset: body.try_get_u64().ok()? };
            let purpose = *Purpose::ALL.get(usize::from(body.try_get_u8().ok()?))?;
            let length = body.try_get_u32().ok()? as usize;
            if !starts_early_enough || length > body.len() {
                return None;
            }
            self.advance(start, length)?;
            payloads.insert(start, Payload { purpose, bytes: body.split_to(length) });
        }
        Some(SnapshotChunk::Payloads(payloads))
    }

    /// Decodes a piece of a segment. Returns `None` unless it continues the last segment or starts
    /// a later one.
    fn piece(&mut self, body: Bytes) -> Option<SegmentPiece> {
        let piece = SegmentPiece::decode(body)?;
        let start = Address { arena: Arena(piece.segment), offset: piece.at };
        if piece.at > 0 && self.reached != Some(start) {
            return None;
        }
        self.advance(start, piece.bytes.len())?;
        Some(piece)
    }

    /// Notes that bytes have been read from `start`. Returns `None` if there are none, or they do
    /// not lie after all earlier ones.
    fn advance(&mut self, start: Address, length: usize) -> Option<()> {
        let end = Address { offset: start.offset.checked_add(length as u64)?, ..start };
        if length == 0 || self.reached > Some(start) {
            return None;
        }
        self.summary.segments +=
            u64::from(self.reached.is_none_or(|last| last.arena < start.arena));
        self.reached = Some(end);
        Some(())
    }
}
