//! Fuzzes the decoders of the frames between peers and between cluster members. No input may cause
//! a panic. The checks are shared with the wire crate's property tests, and `fuzz/run frames` runs
//! this target.

#![no_main]

#[expect(dead_code, reason = "each target runs one half")]
#[path = "../../wire/tests/formats/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| exercise::frames(bytes));
