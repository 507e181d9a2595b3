//! Making a backup of an open directory, a frame at a time.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;

use super::ServerFiles;
use super::frame::{FrameWriter, Kind, MOST_BODY_BYTES};
use crate::local::Snapshot;
use crate::{LocalDisk, Result, SegmentId, StoreError};

/// The usual size of a frame.
pub(super) const FRAME_BYTES: usize = 1 << 20;

/// The bytes of a backup, in pieces. Each step reads the disk, and so does dropping it.
///
/// If the disk cannot be read, the last piece says why, and no reader takes the backup.
pub struct Backup {
    frames: FrameWriter,
    first: VecDeque<Bytes>,
    /// `None` after the last frame.
    snapshot: Option<Snapshot>,
    segments: VecDeque<(SegmentId, u64)>,
    /// How much of the first of these has been given.
    at: u64,
}

impl Backup {
    /// Of all that is committed now. The writer goes on, and the segments that it frees stay until this is dropped.
    pub fn start(disk: Arc<LocalDisk>, files: &ServerFiles) -> Result<Self> {
        let mut frames = FrameWriter::default();
        let mut first = VecDeque::from([frames.header()]);
        for file in [&files.config, &files.key, &files.token] {
            first.push_back(frames.frame(Kind::File, &[within_bounds("a file", file)?]));
        }
        let mut snapshot = Snapshot::take(disk)?;
        let segments = mem::take(&mut snapshot.segments).into_iter().filter(|(_, length)| *length > 0).collect();
        Ok(Self { frames, first, snapshot: Some(snapshot), segments, at: 0 })
    }

    /// The next frame before the end.
    fn frame(&mut self, snapshot: &mut Snapshot) -> Result<Option<Bytes>> {
        let mut rows = Vec::new();
        while rows.len() < FRAME_BYTES
            && let Some((key, value)) = snapshot.next_row()?
        {
            let lengths = [&(key.len() as u16).to_be_bytes()[..], &(value.len() as u32).to_be_bytes()];
            lengths.into_iter().chain([&key[..], &value]).for_each(|part| rows.extend_from_slice(part));
        }
        if !rows.is_empty() {
            return Ok(Some(self.frames.frame(Kind::Rows, &[within_bounds("a row", &rows)?])));
        }
        let Some(&(segment, length)) = self.segments.front() else { return Ok(None) };
        let bytes = snapshot.read(segment, self.at, (length - self.at).min(FRAME_BYTES as u64) as usize)?;
        let frame = self.frames.frame(Kind::Piece, &[&segment.0.to_be_bytes(), &self.at.to_be_bytes(), &bytes]);
        self.at += bytes.len() as u64;
        if self.at == length {
            self.segments.pop_front();
            self.at = 0;
        }
        Ok(Some(frame))
    }
}

fn within_bounds<'a>(what: &str, body: &'a [u8]) -> Result<&'a [u8]> {
    let too_large = || StoreError::io(format_args!("back up {what}"), "it is larger than 32 MiB");
    (body.len() <= MOST_BODY_BYTES).then_some(body).ok_or_else(too_large)
}

impl Iterator for Backup {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        if let Some(first) = self.first.pop_front() {
            return Some(first);
        }
        let mut snapshot = self.snapshot.take()?;
        Some(match self.frame(&mut snapshot) {
            Ok(Some(frame)) => {
                self.snapshot = Some(snapshot);
                frame
            }
            Ok(None) => self.frames.frame(Kind::End, &[]),
            Err(error) => self.frames.frame(Kind::Failure, &[error.to_string().as_bytes()]),
        })
    }
}
