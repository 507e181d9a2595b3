//! The helpers that the benchmarks share. Nothing here starts a server or imports another folder.
//!
//! - `records` generates the records to write, and checks those that are read back. The bytes are
//!   seeded, so every system and every round gets the same ones.
//! - `disk` measures the disk under `TMPDIR`. It is the only file here that does I/O.
//! - `report` computes medians, and formats numbers and Markdown tables.

pub(crate) mod disk;
pub(crate) mod records;
pub(crate) mod report;
