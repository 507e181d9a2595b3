//! The formats of the mesh: what travels between servers that have no direct connection, through
//! relays (servers that store and forward) or in bundles (files).
//!
//! - `item` has the units of replicated data.
//! - `announcement` has what a server states about its own routes and progress.
//! - `gossip` has the control data between two adjacent servers, and `ranges` the sets with which
//!   they report what they store.
//! - `bundle` has the file format.
//!
//! Announcements and items are signed by their authors, so a carrier can delay or drop them but
//! cannot forge them. Decoding checks no signature: the caller must verify a value before it acts
//! on it. The folder does no I/O, and imports only from `base` and `data`.

pub(crate) mod announcement;
pub(crate) mod bundle;
pub(crate) mod gossip;
pub(crate) mod item;
pub(crate) mod ranges;
