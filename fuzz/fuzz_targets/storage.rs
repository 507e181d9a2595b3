//! Fuzzes the decoders of what a server stores: the log's records, the checkpoint's saves, and the
//! rows that locate payloads.
//!
//! No input may cause a panic. `fuzz/run storage` runs this target.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tidepost_queues::decode_everything(bytes));
