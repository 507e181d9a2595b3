//! Reading a backup that nobody vouches for. Whoever altered it may have made the hashes anew.

use std::io::Read;

use bytes::{Buf, Bytes};

use super::frame::{FrameReader, Kind};
use super::outline::BackupOutline;
use super::{BackupError, FILES, ServerFiles};
use crate::base::disk::{RowChanges, SegmentId};
use crate::base::snapshot::SnapshotChunk;
use crate::local::PART_BYTES;

/// The characters of a server's failure that are passed on.
const MOST_FAILURE_CHARS: usize = 2000;

/// What a backup holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupSummary {
    pub bytes: u64,
    pub rows: u64,
    pub segments: u64,
}

/// A backup whose files have been read, and whose data is still to come.
pub struct BackupReader<R> {
    frames: FrameReader<R>,
    files: ServerFiles,
    last_key: Vec<u8>,
    /// The last segment, and its length so far.
    last_piece: Option<(SegmentId, u64)>,
    pub(super) summary: BackupSummary,
    has_ended: bool,
}

impl<R: Read> BackupReader<R> {
    pub fn start(input: R) -> Result<Self, BackupError> {
        let (mut frames, mut files) = (FrameReader::start(input)?, <[Bytes; FILES]>::default());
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

    /// Reads to the end, and keeps nothing.
    pub fn check(mut self) -> Result<BackupSummary, BackupError> {
        while self.next_part()?.is_some() {}
        Ok(self.summary)
    }

    /// Reads past the rows, which come before the segments. After this the backup can only be checked, not restored.
    pub fn outline(&mut self) -> Result<BackupOutline, BackupError> {
        let mut outline = BackupOutline::default();
        while let Some(SnapshotChunk::Rows(rows)) = self.next_part()? {
            outline.note(&rows);
        }
        Ok(outline)
    }

    /// `None` once the whole backup has proved sound.
    pub(super) fn next_part(&mut self) -> Result<Option<SnapshotChunk>, BackupError> {
        if self.has_ended {
            return Ok(None);
        }
        let part = match self.frames.frame()? {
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
        part.map(Some).ok_or_else(|| self.frames.altered("is out of place or malformed"))
    }

    fn rows(&mut self, mut body: Bytes) -> Option<SnapshotChunk> {
        let (mut rows, length) = (RowChanges::new(), body.len());
        while !body.is_empty() {
            // Only the last row may take a frame past its usual size. Small rows are far larger in memory.
            let is_in_time = length - body.len() < PART_BYTES;
            let lengths = (usize::from(body.try_get_u16().ok()?), body.try_get_u32().ok()? as usize);
            let mut take = |length| (length <= body.len()).then(|| body.split_to(length));
            let (key, value) = (take(lengths.0)?.to_vec(), take(lengths.1)?);
            if !is_in_time || key <= self.last_key || key[0] == 0 {
                return None;
            }
            self.last_key.clone_from(&key);
            rows.insert(key, Some(value));
        }
        self.summary.rows += rows.len() as u64;
        Some(SnapshotChunk::Rows(rows))
    }

    fn piece(&mut self, mut bytes: Bytes) -> Option<SnapshotChunk> {
        let (segment, at) = (SegmentId(bytes.try_get_u64().ok()?), bytes.try_get_u64().ok()?);
        let starts = at == 0 && self.last_piece.is_none_or(|(last, _)| last < segment);
        if bytes.is_empty() || !(starts || self.last_piece == Some((segment, at))) {
            return None;
        }
        self.last_piece = Some((segment, at + bytes.len() as u64));
        self.summary.segments += u64::from(starts);
        Some(SnapshotChunk::Piece { segment, at, bytes })
    }
}
