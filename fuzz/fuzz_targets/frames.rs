//! Fuzzes the decoders of frames, the length-prefixed units on a connection between two servers or
//! between two members of a cluster.
//!
//! No input may cause a panic, and a frame that decodes must read the same once it is encoded
//! again. The checks are in `wire/tests/formats/exercise.rs`, which the wire crate's property tests
//! share. `fuzz/run frames` runs this target.

#![no_main]

#[expect(dead_code, reason = "each target runs one half")]
#[path = "../../wire/tests/formats/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| exercise::frames(bytes));
