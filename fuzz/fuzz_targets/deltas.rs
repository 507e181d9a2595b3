//! Fuzzes the decoders of the formats that carry deltas (writes) between servers: a signed batch of
//! deltas, a message on a connection, and a bundle, which is a file that stands in for a
//! connection.
//!
//! No input may cause a panic. The checks are in `wire/tests/formats/exercise.rs`, which the wire
//! crate's property tests share. `fuzz/run deltas` runs this target.

#![no_main]

#[expect(dead_code, reason = "each target runs one half")]
#[path = "../../wire/tests/formats/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| exercise::deltas(bytes));
