#![no_main]

#[expect(dead_code, reason = "each target runs one half")]
#[path = "../../wire/tests/formats/exercise.rs"]
mod exercise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| exercise::deltas(bytes));
