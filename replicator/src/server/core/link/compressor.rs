//! Deciding whether to compress each message of one connection.
//!
//! Compression pays only where the link is slower than zstd and the data shrinks. The sender gives
//! each message here with the link's present rate. The receiver reads both forms, so the choice
//! affects only speed.

use bytes::Bytes;
use tidepost_wire::Message;

/// A shorter message has too little to gain.
const SMALLEST_BYTES: usize = 512;
/// On a link that takes more bytes a second than this, compressing costs more time than it saves.
const FAST_LINK: f64 = 40e6;
/// On a link that takes fewer bytes a second than this, every message is worth a try.
const SLOW_LINK: f64 = 2e6;
/// The longest pause, in messages, between two tries on data that does not shrink.
const MOST_SKIPPED: u32 = 64;

/// Compresses messages, and backs off exponentially while they do not shrink.
#[derive(Default)]
pub(super) struct Compressor {
    /// The length of the present pause. It is 0 if the last message that was tried shrank.
    pause: u32,
    /// The messages that are still to go untried. It is at most `pause`.
    left_to_skip: u32,
}

impl Compressor {
    /// Gives the bytes to send for the encoded message `plain`.
    pub(super) fn compress(&mut self, plain: Bytes, bytes_per_s: f64) -> Bytes {
        if plain.len() < SMALLEST_BYTES || bytes_per_s > FAST_LINK {
            return plain;
        }
        if self.left_to_skip > 0 && bytes_per_s > SLOW_LINK {
            self.left_to_skip -= 1;
            return plain;
        }
        let compressed = Message::compress(&plain);
        self.pause = if compressed.is_some() { 0 } else { (self.pause * 2 + 1).min(MOST_SKIPPED) };
        self.left_to_skip = self.pause;
        compressed.unwrap_or(plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shrinks(compressor: &mut Compressor, length: usize, bytes_per_s: f64) -> bool {
        compressor.compress(vec![b'a'; length].into(), bytes_per_s).len() < length
    }

    #[test]
    fn short_messages_and_fast_links_are_left_alone() {
        let mut compressor = Compressor::default();
        assert!(shrinks(&mut compressor, 4096, 10e6));
        assert!(!shrinks(&mut compressor, 511, 10e6));
        assert!(!shrinks(&mut compressor, 4096, 50e6));
    }

    #[test]
    fn data_that_does_not_shrink_pauses_the_tries_except_on_a_slow_link() {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: Bytes = (0..4096).map(|_| rng.u8(..)).collect();
        let mut compressor = Compressor::default();
        compressor.compress(noise.clone(), 10e6);
        assert_eq!([(); 2].map(|()| shrinks(&mut compressor, 4096, 10e6)), [false, true]);
        compressor.compress(noise, 1e6);
        assert!(shrinks(&mut compressor, 4096, 1e6));
    }
}
