//! Making a backup of an open directory, a frame at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::ServerFiles;
use super::frame::{FrameWriter, Kind, MOST_BODY_BYTES};
use crate::base::error::{Result, StoreError};
use crate::base::snapshot::SnapshotChunk;
use crate::local::{LocalDisk, Parts};

/// The bytes of a backup, in pieces. Each step reads the disk, and so does dropping it.
///
/// If the disk cannot be read, the last piece says why, and no reader takes the backup.
pub struct Backup {
    frames: FrameWriter,
    first: VecDeque<Bytes>,
    /// `None` after the last frame.
    parts: Option<Parts>,
    is_whole: bool,
}

impl Backup {
    /// Of all that is committed now. The writer goes on, and the segments that it frees stay until this is dropped.
    pub fn start(disk: Arc<LocalDisk>, files: &ServerFiles) -> Result<Self> {
        let mut frames = FrameWriter::default();
        let mut first = VecDeque::from([frames.header()]);
        for file in [&files.config, &files.key, &files.token] {
            first.push_back(frames.frame(Kind::File, &[within_bounds("a file", file)?]));
        }
        Ok(Self { frames, first, parts: Some(Parts::of(disk)?), is_whole: false })
    }

    /// Whether all of it has been given, with no failure.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    fn frame(&mut self, part: SnapshotChunk) -> Result<Bytes> {
        match part {
            SnapshotChunk::Rows(rows) => {
                let mut body = Vec::new();
                for (key, value) in rows.iter().filter_map(|(key, value)| Some((key, value.as_ref()?))) {
                    let lengths = [&(key.len() as u16).to_be_bytes()[..], &(value.len() as u32).to_be_bytes()];
                    lengths.into_iter().chain([&key[..], value]).for_each(|part| body.extend_from_slice(part));
                }
                Ok(self.frames.frame(Kind::Rows, &[within_bounds("a row", &body)?]))
            }
            SnapshotChunk::Piece { segment, at, bytes } => {
                Ok(self.frames.frame(Kind::Piece, &[&segment.0.to_be_bytes(), &at.to_be_bytes(), &bytes]))
            }
        }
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
        let mut parts = self.parts.take()?;
        Some(match parts.next_part().and_then(|part| part.map(|part| self.frame(part)).transpose()) {
            Ok(Some(frame)) => {
                self.parts = Some(parts);
                frame
            }
            Ok(None) => {
                self.is_whole = true;
                self.frames.frame(Kind::End, &[])
            }
            Err(error) => self.frames.frame(Kind::Failure, &[error.to_string().as_bytes()]),
        })
    }
}
