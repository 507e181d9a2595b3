//! The rows that a server stores, with one folder for each part of the protocol.
//!
//! - `origin`: writes that were submitted here, on their way to the server that orders them.
//! - `host`: the inbound queue and the bookkeeping of the streams that this server orders.
//! - `follower`: uncommitted writes of the streams that it copies.
//! - `history`: the committed writes of all streams.
//! - `receipts`, `dead_letters`: the outcome of each write, and the writes that did not commit.
//! - `mesh`, `recovery`, `trust`: relayed traffic, getting lost data back, and keys and invites.
//!
//! Each file defines its rows' types and keys, adds methods for reading to `Rows` or `Store`, and
//! adds methods for writing to its group's handle, such as `HostTables`. All writes go to the
//! store's one open transaction, and nothing here syncs. The row types are the disk format: their
//! fields may be renamed, but never reordered or retyped. docs/disk-format.md lists them all.

pub(crate) mod dead_letters;
pub(crate) mod follower;
pub(crate) mod history;
pub(crate) mod host;
pub(crate) mod mesh;
pub(crate) mod origin;
pub(crate) mod receipts;
pub(crate) mod recovery;
pub(crate) mod trust;
