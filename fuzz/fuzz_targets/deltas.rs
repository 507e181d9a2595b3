//! Fuzzes the decoders of batches, messages and bundles. No input may cause a panic. The checks are
//! shared with the wire crate's property tests, and `fuzz/run deltas` runs this target.

#![no_main]

#[expect(dead_code, reason = "each target runs one half")]
#[path = "../../wire/tests/formats/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| exercise::deltas(bytes));
