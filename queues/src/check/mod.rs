//! Finds and mends damage in stored data, for the commands `tidepost verify` and `tidepost repair`.
//!
//! - `verify` checks one stream's committed history against its checksums, hashes and signatures.
//! - `scrub` reads all other rows, and the bulk bytes of queues and receipts that they refer to.
//! - `references` lists the bulk bytes to which a row refers.
//! - `payloads` checks all bulk bytes of a cluster's member, and replaces them with another's.
//! - `mend` replaces damaged history with a copy that the caller has fetched from another server.
//!
//! The checks only read, and work in bounded steps so that they can run beside a live server. They
//! collect damaged records as findings and go on. `mend` and `Store::write_off` write in the
//! store's open transaction, and `payloads` writes below the log.

pub(crate) mod mend;
pub(crate) mod payloads;
pub(crate) mod references;
pub(crate) mod scrub;
pub(crate) mod verify;
