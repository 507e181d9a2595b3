//! The bytes of a *segment*, the kind of file in which format 1 kept large payloads, as an old
//! backup or an old journal carries them.

use bytes::{Buf, Bytes};

/// Consecutive bytes of a segment file.
pub(crate) struct SegmentPiece {
    pub(crate) segment: u64,
    pub(crate) at: u64,
    pub(crate) bytes: Bytes,
}

impl SegmentPiece {
    /// Decodes a frame's body: the segment's number and the offset in eight big-endian bytes each,
    /// and then the bytes.
    pub(crate) fn decode(mut body: Bytes) -> Option<Self> {
        Some(Self { segment: body.try_get_u64().ok()?, at: body.try_get_u64().ok()?, bytes: body })
    }
}
