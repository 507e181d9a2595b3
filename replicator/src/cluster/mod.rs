//! A cluster: one logical server that runs on several machines, its members.
//!
//! `lease` holds the logic of leader election over an external log. `core` is one member as a state
//! machine with no I/O, and `runtime` drives that with threads, sockets and a clock. The cluster
//! sits under the server's store, so it imports from `server`, and `server` knows nothing of it.

pub mod core;
pub(crate) mod lease;
pub(crate) mod runtime;
