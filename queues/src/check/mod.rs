//! Finding and mending damage in stored data. `verify` checks a stream's history against its hashes
//! and signatures, `scrub` reads everything else, and `mend` replaces damaged history with a peer's
//! copy. The checks only read, and work in bounded steps so that they can run beside a live server.

pub(crate) mod mend;
pub(crate) mod scrub;
pub(crate) mod verify;
