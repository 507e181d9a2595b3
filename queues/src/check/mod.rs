//! Finds and mends damage in stored data, for the commands `tidepost verify` and `tidepost repair`.
//!
//! - `verify` checks one stream's committed history against its checksums, hashes and signatures.
//! - `scrub` reads all other rows, and the bulk bytes of queues and receipts that they refer to.
//! - `references` lists the bulk bytes to which a row refers.
//! - `mend` replaces damaged history with a copy that the caller has fetched from another server.
//!
//! The checks only read, and work in bounded steps so that they can run beside a live server. They
//! collect damaged records as findings and go on. Only `mend` and `Store::write_off` write, and
//! both do so in the store's open transaction.

pub(crate) mod mend;
pub(crate) mod references;
pub(crate) mod scrub;
pub(crate) mod verify;
