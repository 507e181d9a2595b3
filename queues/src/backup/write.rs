//! Produces a backup of an open data directory, one frame at a time.
//!
//! The backup shows the store as it was between two commits, while the server goes on writing. The
//! caller sends the bytes wherever they belong. An error in mid-stream cannot be returned that way,
//! so it becomes a final failure frame, which makes every reader refuse the backup.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::ServerFiles;
use super::frame::{FrameWriter, Kind, MOST_BODY_BYTES};
use crate::base::error::{Result, StoreError};
use crate::base::snapshot::SnapshotChunk;
use crate::local::LocalDisk;
use crate::storage::Snapshot;

/// An iterator over the bytes of a backup. Each step reads the disk.
///
/// If the disk cannot be read, the last item says why, and no reader accepts the backup. A payload
/// that cannot be read is only left out. That backup can be restored, but is not whole.
pub struct Backup {
    frames: FrameWriter,
    /// The header and the frames of the files, until they have been returned.
    first: VecDeque<Bytes>,
    /// The snapshot that is being read. `None` after the last frame.
    snapshot: Option<Snapshot>,
    is_whole: bool,
    /// Keeps the directory locked. It is the last field, and so is dropped last.
    _disk: Arc<LocalDisk>,
}

impl Backup {
    /// Starts a backup of all that is committed now. The writer goes on, and the files that there
    /// are now stay as they are until the backup is dropped.
    pub fn start(disk: Arc<LocalDisk>, files: &ServerFiles) -> Result<Self> {
        let mut frames = FrameWriter::default();
        let mut first = VecDeque::from([frames.header()]);
        for file in [&files.config, &files.key, &files.token] {
            first.push_back(frames.frame(Kind::File, &[within_bounds("a file", file)?]));
        }
        let snapshot = Some(Snapshot::of(disk.storage().clone())?);
        Ok(Self { frames, first, snapshot, is_whole: false, _disk: disk })
    }

    /// Whether the whole backup has been returned, with no failure and no payload left out.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// The frame for the next chunk of `snapshot`, or `None` after the last.
    fn next_frame(&mut self, snapshot: &mut Snapshot) -> Result<Option<Bytes>> {
        let Some(chunk) = snapshot.next_chunk()? else { return Ok(None) };
        Ok(Some(self.frame(chunk)?))
    }

    /// Encodes one chunk of the snapshot as a frame.
    fn frame(&mut self, chunk: SnapshotChunk) -> Result<Bytes> {
        match chunk {
            SnapshotChunk::Rows(rows) => {
                let mut body = Vec::new();
                for (key, value) in
                    rows.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)))
                {
                    body.extend_from_slice(&(key.len() as u16).to_be_bytes());
                    body.extend_from_slice(&(value.len() as u32).to_be_bytes());
                    body.extend_from_slice(key);
                    body.extend_from_slice(value);
                }
                Ok(self.frames.frame(Kind::Rows, &[within_bounds("a row", &body)?]))
            }
            SnapshotChunk::Payloads(payloads) => {
                let mut body = Vec::new();
                for (start, payload) in &payloads {
                    body.extend_from_slice(&start.arena.0.to_be_bytes());
                    body.extend_from_slice(&start.offset.to_be_bytes());
                    body.push(payload.purpose as u8);
                    body.extend_from_slice(&(payload.bytes.len() as u32).to_be_bytes());
                    body.extend_from_slice(&payload.bytes);
                }
                Ok(self.frames.frame(Kind::Payloads, &[&body]))
            }
        }
    }
}

/// Returns `body`, or fails if it is too large for a frame.
fn within_bounds<'a>(what: &str, body: &'a [u8]) -> Result<&'a [u8]> {
    if body.len() > MOST_BODY_BYTES {
        return Err(StoreError::io(format_args!("back up {what}"), "it is larger than 32 MiB"));
    }
    Ok(body)
}

impl Iterator for Backup {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        if let Some(first) = self.first.pop_front() {
            return Some(first);
        }
        let mut snapshot = self.snapshot.take()?;
        Some(match self.next_frame(&mut snapshot) {
            Ok(Some(frame)) => {
                self.snapshot = Some(snapshot);
                frame
            }
            Ok(None) => {
                self.is_whole = !snapshot.has_left_out();
                self.frames.frame(Kind::End, &[])
            }
            Err(error) => self.frames.frame(Kind::Failure, &[error.to_string().as_bytes()]),
        })
    }
}
