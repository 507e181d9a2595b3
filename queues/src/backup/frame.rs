//! The framing of a backup file: its header, and the hash chain over its frames.
//!
//! A frame is its kind, its body's length in four big-endian bytes, the body, and the BLAKE3 hash
//! of every byte of the backup before that hash. So damage that changes, drops or moves a frame is
//! detected, and the last frame vouches for all. The hashes are not signed, so `read` must still
//! validate each body.

use std::io::Read;

use bytes::Bytes;

use super::BackupError;
use crate::base::format::{FORMAT, OLDEST_FORMAT};

/// The first bytes of every backup.
const MAGIC: &[u8; 16] = b"tidepost backup\n";
/// The version of the framing. In the header it is followed by the data format, which says what the
/// rows mean.
const VERSION: u32 = 2;
/// The oldest version of the framing that this release reads.
const OLDEST_VERSION: u32 = 1;
/// The most bytes in a frame's body, which bounds what a reader allocates.
pub(super) const MOST_BODY_BYTES: usize = 32 << 20;
/// The size of the kind and the length that start each frame.
const HEAD_BYTES: usize = 5;

/// What a frame's body holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// The bytes of one file.
    File = 1,
    /// For each row, the lengths of its key and its value in two and four bytes, and then both.
    Rows = 2,
    /// A part of a segment file. Only a backup of format 1 has these.
    Piece = 3,
    /// The empty last frame of a whole backup.
    End = 4,
    /// The last frame of a backup that failed: the text of the server's error.
    Failure = 5,
    /// For each range of payload, its arena and offset in eight bytes each, its purpose in one, its
    /// length in four, and then its bytes.
    Payloads = 6,
}

/// Encodes a backup's header and frames, and keeps the hash of all that it has returned.
#[derive(Default)]
pub(super) struct FrameWriter(blake3::Hasher);

impl FrameWriter {
    /// The header, which must be written before any frame.
    pub(super) fn header(&mut self) -> Bytes {
        let header = [&MAGIC[..], &VERSION.to_be_bytes(), &FORMAT.to_be_bytes()].concat();
        self.0.update(&header);
        header.into()
    }

    /// Encodes a frame whose body is the concatenation of `parts`.
    pub(super) fn frame(&mut self, kind: Kind, parts: &[&[u8]]) -> Bytes {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        assert!(
            length <= MOST_BODY_BYTES,
            "a frame's body is within the limit that readers enforce"
        );
        let mut frame = Vec::with_capacity(HEAD_BYTES + length + blake3::OUT_LEN);
        frame.push(kind as u8);
        frame.extend((length as u32).to_be_bytes());
        for part in parts {
            frame.extend_from_slice(part);
        }
        let hash = self.0.update(&frame).finalize();
        self.0.update(hash.as_bytes());
        frame.extend(hash.as_bytes());
        frame.into()
    }
}

/// Reads a backup's frames, and checks the hash of each.
pub(super) struct FrameReader<R> {
    input: R,
    /// The hash of every byte read so far.
    hasher: blake3::Hasher,
    /// The offset at which the latest frame began.
    frame_at: u64,
    /// The data format that the header states.
    format: u32,
}

impl<R: Read> FrameReader<R> {
    /// Reads the header, and refuses a file that is no backup or has a newer format.
    pub(super) fn start(input: R) -> Result<Self, BackupError> {
        let mut reader = Self { input, hasher: blake3::Hasher::new(), frame_at: 0, format: 0 };
        let magic = reader.up_to(MAGIC.len())?;
        if magic.is_empty() || !MAGIC.starts_with(&magic) {
            return Err(BackupError::Foreign);
        }
        for (what, oldest, known) in
            [("backup format", OLDEST_VERSION, VERSION), ("data format", OLDEST_FORMAT, FORMAT)]
        {
            match u32::from_be_bytes(reader.array()?) {
                found if found > known => return Err(BackupError::Newer { what, found, known }),
                found if found < oldest => {
                    return Err(reader.altered("has a version that never was"));
                }
                found => reader.format = found,
            }
        }
        Ok(reader)
    }

    /// Reads the next frame. The body is returned only if the hash matches.
    pub(super) fn frame(&mut self) -> Result<(Kind, Bytes), BackupError> {
        self.frame_at = self.bytes_read();
        let [kind, length @ ..] = self.array::<HEAD_BYTES>()?;
        let kinds = [Kind::File, Kind::Rows, Kind::Piece, Kind::End, Kind::Failure, Kind::Payloads];
        let kind = kinds.into_iter().find(|known| *known as u8 == kind);
        let length = u32::from_be_bytes(length) as usize;
        let Some(kind) = kind.filter(|_| length <= MOST_BODY_BYTES) else {
            return Err(self.altered("is of no known kind or size"));
        };
        let body = self.up_to(length)?;
        if self.hasher.finalize() != self.array::<{ blake3::OUT_LEN }>()? {
            return Err(self.altered("does not match its hash"));
        }
        Ok((kind, body.into()))
    }

    /// Fails if any byte follows the last frame that was read.
    pub(super) fn finish(&mut self) -> Result<(), BackupError> {
        let end = self.bytes_read();
        if self.up_to(1)?.is_empty() { Ok(()) } else { Err(BackupError::Trailing(end)) }
    }

    pub(super) fn format(&self) -> u32 {
        self.format
    }

    pub(super) fn bytes_read(&self) -> u64 {
        self.hasher.count()
    }

    /// The error for a fault in the latest frame. `how` completes the sentence "the part at byte N
    /// ...".
    pub(super) fn altered(&self, how: &'static str) -> BackupError {
        BackupError::Altered { at: self.frame_at, how }
    }

    /// Reads exactly `N` bytes, or fails because the backup is cut short.
    fn array<const N: usize>(&mut self) -> Result<[u8; N], BackupError> {
        self.up_to(N)?.try_into().map_err(|_| BackupError::Cut(self.bytes_read()))
    }

    /// Reads and hashes `length` bytes, or fewer if the input ends.
    fn up_to(&mut self, length: usize) -> Result<Vec<u8>, BackupError> {
        let mut bytes = Vec::with_capacity(length);
        (&mut self.input)
            .take(length as u64)
            .read_to_end(&mut bytes)
            .map_err(BackupError::Unreadable)?;
        self.hasher.update(&bytes);
        Ok(bytes)
    }
}
