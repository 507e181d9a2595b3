//! Reads and validates a backup, one frame at a time.
//!
//! A backup is untrusted input: whoever altered it may have recomputed its hashes. So beyond those,
//! the reader enforces that the keys of the database's rows rise, that segments (append-only data
//! files) are in order and have no gaps, and that no frame can take much memory. A backup counts as
//! sound only once its end frame has been read. Nothing here writes to a disk.

use std::io::Read;

use bytes::{Buf, Bytes};

use super::frame::{FrameReader, Kind};
use super::outline::BackupOutline;
use super::{BackupError, FILES, ServerFiles};
use crate::base::disk::{RowChanges, SegmentId};
use crate::base::snapshot::SnapshotChunk;
use crate::local::PART_BYTES;

/// The most characters of a failure frame's text that are put in an error.
const MOST_FAILURE_CHARS: usize = 2000;

/// What a backup holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupSummary {
    /// The length of the whole backup.
    pub bytes: u64,
    pub rows: u64,
    pub segments: u64,
}

/// A backup whose files have been read, and whose data is still to come.
pub struct BackupReader<R> {
    frames: FrameReader<R>,
    files: ServerFiles,
    /// The key of the last row that was read. Every later key must be greater.
    last_key: Vec<u8>,
    /// The last segment, and its length so far.
    last_piece: Option<(SegmentId, u64)>,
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
            last_piece: None,
            summary: BackupSummary::default(),
            has_ended: false,
        })
    }

    pub fn files(&self) -> &ServerFiles {
        &self.files
    }

    /// Validates the whole backup, and keeps none of its data.
    pub fn check(mut self) -> Result<BackupSummary, BackupError> {
        while self.next_chunk()?.is_some() {}
        Ok(self.summary)
    }

    /// Reads past the rows, which come before the segments, and returns their outline with what is
    /// left of the backup.
    pub fn outline(mut self) -> Result<(BackupOutline, BackupRest<R>), BackupError> {
        let mut outline = BackupOutline::default();
        while let Some(SnapshotChunk::Rows(rows)) = self.next_chunk()? {
            outline.note(&rows);
        }
        Ok((outline, BackupRest(self)))
    }

    /// The next validated chunk, or `None` once the whole backup has proved sound.
    pub(super) fn next_chunk(&mut self) -> Result<Option<SnapshotChunk>, BackupError> {
        if self.has_ended {
            return Ok(None);
        }
        let chunk = match self.frames.frame()? {
            (Kind::Rows, body) if self.last_piece.is_none() => self.rows(body),
            (Kind::Piece, body) => self.piece(body),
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
        chunk.map(Some).ok_or_else(|| self.frames.altered("is out of place or malformed"))
    }

    /// Decodes a frame of rows. Returns `None` if it is malformed or its keys do not rise.
    fn rows(&mut self, mut body: Bytes) -> Option<SnapshotChunk> {
        let mut rows = RowChanges::new();
        let length = body.len();
        while !body.is_empty() {
            // Only the last row may take a frame past its usual size. Small rows are far larger in
            // memory.
            let starts_early_enough = length - body.len() < PART_BYTES;
            let key_length = usize::from(body.try_get_u16().ok()?);
            let value_length = body.try_get_u32().ok()? as usize;
            if key_length > body.len() || value_length > body.len() - key_length {
                return None;
            }
            let key = body.split_to(key_length).to_vec();
            let value = body.split_to(value_length);
            if !starts_early_enough || key <= self.last_key || key[0] == 0 {
                return None;
            }
            self.last_key.clone_from(&key);
            rows.insert(key, Some(value));
        }
        self.summary.rows += rows.len() as u64;
        Some(SnapshotChunk::Rows(rows))
    }

    /// Decodes a piece of a segment. Returns `None` unless it continues the last segment or starts
    /// a later one.
    fn piece(&mut self, mut bytes: Bytes) -> Option<SnapshotChunk> {
        let segment = SegmentId(bytes.try_get_u64().ok()?);
        let at = bytes.try_get_u64().ok()?;
        let starts = at == 0 && self.last_piece.is_none_or(|(last, _)| last < segment);
        if bytes.is_empty() || !(starts || self.last_piece == Some((segment, at))) {
            return None;
        }
        self.last_piece = Some((segment, at + bytes.len() as u64));
        self.summary.segments += u64::from(starts);
        Some(SnapshotChunk::Piece { segment, at, bytes })
    }
}
