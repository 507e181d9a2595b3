//! The header and the frames of a backup. Numbers are big-endian.
//!
//! A frame is its kind, its body's length in four bytes, the body, and the BLAKE3 hash of every byte
//! of the backup before that hash. So no frame can be changed, dropped or moved, and the last vouches for all.

use std::io::Read;

use bytes::Bytes;

use super::BackupError;
use crate::base::format::{FORMAT, OLDEST_FORMAT};

const MAGIC: &[u8; 16] = b"tidepost backup\n";
/// The version of this framing. That of the data directory follows it, and says what the rows mean.
const VERSION: u32 = 1;
pub(super) const MOST_BODY_BYTES: usize = 32 << 20;
const HEAD_BYTES: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// The bytes of one file.
    File = 1,
    /// For each row, the lengths of its key and its value in two and four bytes, and then both.
    Rows = 2,
    /// A segment's number and a place in it, in eight bytes each, and its bytes from there.
    Piece = 3,
    End = 4,
    /// In place of the end: why the rest could not be read.
    Failure = 5,
}

#[derive(Default)]
pub(super) struct FrameWriter(blake3::Hasher);

impl FrameWriter {
    pub(super) fn header(&mut self) -> Bytes {
        let header = [&MAGIC[..], &VERSION.to_be_bytes(), &FORMAT.to_be_bytes()].concat();
        self.0.update(&header);
        header.into()
    }

    /// The body is these parts, which must not exceed [`MOST_BODY_BYTES`].
    pub(super) fn frame(&mut self, kind: Kind, parts: &[&[u8]]) -> Bytes {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut frame = Vec::with_capacity(HEAD_BYTES + length + blake3::OUT_LEN);
        frame.push(kind as u8);
        frame.extend((length as u32).to_be_bytes());
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        let hash = self.0.update(&frame).finalize();
        self.0.update(hash.as_bytes());
        frame.extend(hash.as_bytes());
        frame.into()
    }
}

pub(super) struct FrameReader<R> {
    input: R,
    hasher: blake3::Hasher,
    /// Where the last frame began.
    frame_at: u64,
}

impl<R: Read> FrameReader<R> {
    pub(super) fn start(input: R) -> Result<Self, BackupError> {
        let mut reader = Self { input, hasher: blake3::Hasher::new(), frame_at: 0 };
        let magic = reader.up_to(MAGIC.len())?;
        if magic.is_empty() || !MAGIC.starts_with(&magic) {
            return Err(BackupError::Foreign);
        }
        for (what, oldest, known) in [("backup format", VERSION, VERSION), ("data format", OLDEST_FORMAT, FORMAT)] {
            match u32::from_be_bytes(reader.array()?) {
                found if found > known => return Err(BackupError::Newer { what, found, known }),
                found if found < oldest => return Err(reader.altered("has a version that never was")),
                _ => {}
            }
        }
        Ok(reader)
    }

    pub(super) fn frame(&mut self) -> Result<(Kind, Bytes), BackupError> {
        self.frame_at = self.bytes_read();
        let [kind, length @ ..] = self.array::<HEAD_BYTES>()?;
        let kinds = [Kind::File, Kind::Rows, Kind::Piece, Kind::End, Kind::Failure];
        let kind = kinds.into_iter().find(|known| *known as u8 == kind);
        let (Some(kind), length @ ..=MOST_BODY_BYTES) = (kind, u32::from_be_bytes(length) as usize) else {
            return Err(self.altered("is of no known kind or size"));
        };
        let body = self.up_to(length)?;
        if self.hasher.finalize() != self.array::<{ blake3::OUT_LEN }>()? {
            return Err(self.altered("does not match its hash"));
        }
        Ok((kind, body.into()))
    }

    pub(super) fn finish(&mut self) -> Result<(), BackupError> {
        let end = self.bytes_read();
        if self.up_to(1)?.is_empty() { Ok(()) } else { Err(BackupError::Trailing(end)) }
    }

    pub(super) fn bytes_read(&self) -> u64 {
        self.hasher.count()
    }

    /// The fault of the last frame.
    pub(super) fn altered(&self, how: &'static str) -> BackupError {
        BackupError::Altered { at: self.frame_at, how }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], BackupError> {
        self.up_to(N)?.try_into().map_err(|_| BackupError::Cut(self.bytes_read()))
    }

    /// Fewer only at the end of the input.
    fn up_to(&mut self, length: usize) -> Result<Vec<u8>, BackupError> {
        let mut bytes = Vec::with_capacity(length);
        (&mut self.input).take(length as u64).read_to_end(&mut bytes).map_err(BackupError::Unreadable)?;
        self.hasher.update(&bytes);
        Ok(bytes)
    }
}
