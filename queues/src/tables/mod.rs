//! The rows that the protocol keeps, with one folder for each group of tables.
//!
//! Each file defines its rows' types and keys, adds methods for reading to `Rows`, and adds methods
//! for writing to its group's handle, such as `HostTables`. All writes go to the store's one open
//! transaction. The row types are the disk format: their fields may be renamed, but never reordered
//! or retyped. docs/disk-format.md lists them all.

pub(crate) mod dead_letters;
pub(crate) mod follower;
pub(crate) mod history;
pub(crate) mod host;
pub(crate) mod mesh;
pub(crate) mod origin;
pub(crate) mod receipts;
pub(crate) mod recovery;
pub(crate) mod trust;
