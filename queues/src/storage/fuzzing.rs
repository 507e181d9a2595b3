//! The entry point through which a fuzzer reaches the storage's decoders. On disk they lie behind
//! checksums, which random bytes would never pass.

use super::catalog::FileRow;
use super::checkpoint::Frame;
use super::pieces;
use crate::base::format::decode_versioned;
use crate::log::entry::{Changes, split};
use crate::log::record::{Header, Seed, Statement};

/// Gives `bytes` to every decoder, and discards the results. No input may cause a panic.
#[doc(hidden)]
pub fn decode_everything(bytes: &[u8]) {
    let _ = split(bytes).and_then(|(head, rest)| Changes::from_head(head, rest.len() as u64));
    let _ = Header::decode(bytes, Seed::new(0, 1));
    let _ = tidepost_wire::decode::<Statement>(bytes);
    let _ = tidepost_wire::decode::<FileRow>(bytes);
    let _ = decode_versioned::<Frame<'_>>(bytes, "a save");
    if let Some((key, value)) = bytes.split_at_checked(pieces::KEY_BYTES) {
        let _ = pieces::decode(key, value);
    }
}
