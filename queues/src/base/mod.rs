//! The types that every other folder of this crate builds on. Stored data is *rows* in a sorted
//! key-value store, and *payloads*, the bulk bytes to which rows refer.
//!
//! - `disk`, `transaction`, `address`: what the storage offers to a server's store.
//! - `files`, `index`: what the storage runs on, which the simulator replaces.
//! - `table`: the number of each table, and how keys are built.
//! - `format`: the version number of stored data.
//! - `loss`: the row that records a loss of acknowledged data.
//! - `snapshot`: the chunks in which a whole store is copied.
//! - `error`, `tally`, `overlay`: the error type, a queue's size, and merging unwritten rows.
//! - `space`: the size and the free space of a disk.
//! - `filesystem`: private files and atomic replacement. No other file here does I/O.
//!
//! Nothing here imports from the rest of the crate. Table numbers and encodings are the disk
//! format, so later releases must still read what they describe.

pub(crate) mod address;
pub(crate) mod disk;
pub(crate) mod error;
pub(crate) mod files;
pub mod filesystem;
pub(crate) mod format;
pub(crate) mod index;
pub(crate) mod loss;
pub(crate) mod overlay;
pub(crate) mod snapshot;
pub(crate) mod space;
pub(crate) mod table;
pub(crate) mod tally;
pub(crate) mod transaction;
