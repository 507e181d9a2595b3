//! Compresses messages where that pays: where the link is slower than zstd and the data shrinks.

use bytes::Bytes;
use tidepost_wire::Message;

const SMALLEST_BYTES: usize = 512;
/// On a link that takes more bytes a second than this, compressing costs more time than it saves.
const FAST: f64 = 40e6;
/// On one that takes fewer than this, every message is worth a try.
const SLOW: f64 = 2e6;
const MOST_SKIPPED: u32 = 64;

/// After each message that did not shrink, it lets more go by untried.
#[derive(Default)]
pub(super) struct Packer {
    skips: u32,
    left_to_skip: u32,
}

impl Packer {
    pub(super) fn pack(&mut self, plain: Bytes, bytes_per_s: f64) -> Bytes {
        if plain.len() < SMALLEST_BYTES || bytes_per_s > FAST {
            return plain;
        }
        if self.left_to_skip > 0 && bytes_per_s > SLOW {
            self.left_to_skip -= 1;
            return plain;
        }
        let packed = Message::compress(&plain);
        self.skips = if packed.is_some() { 0 } else { (self.skips * 2 + 1).min(MOST_SKIPPED) };
        self.left_to_skip = self.skips;
        packed.unwrap_or(plain)
    }
}
