//! What the storage engine and the disk implementations share: the disk traits, the table numbers
//! and keys, errors, and format versions. Nothing here imports from the rest of the crate.

pub(crate) mod disk;
pub(crate) mod error;
pub mod filesystem;
pub(crate) mod format;
pub(crate) mod loss;
pub(crate) mod overlay;
pub(crate) mod snapshot;
pub(crate) mod table;
pub(crate) mod tally;
