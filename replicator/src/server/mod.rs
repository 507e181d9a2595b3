//! One Tidepost server, which accepts writes to streams, queues them on disk, and replicates them
//! to and from other servers over links that may be down for long.
//!
//! - `core` is the protocol, as a state machine. It makes every decision, and reads and writes the
//!   store's open transaction. It has no socket, thread or clock, so the simulator can run it.
//! - `runtime` gives `core` sockets, threads, clocks and a real disk, behind the public `Node`.
//!
//! `runtime` imports `core`, never the reverse, and neither imports `cluster`. Together they keep
//! one guarantee: a write is acknowledged only after it has been synced to disk.

pub mod core;
pub(crate) mod runtime;
