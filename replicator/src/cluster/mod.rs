//! A cluster: one logical server that runs on several machines, its *members*. One member, the
//! *coordinator*, runs the server and replicates each of its transactions to the others.
//!
//! - `lease` is leader election over an external log. It does no I/O, and imports neither of the
//!   other two folders.
//! - `core` is one member as a state machine with no socket, thread or clock. It imports `lease`.
//! - `runtime` drives `core` with threads, sockets and a clock, behind the public `Cluster`.
//!
//! Every write that one coordinator has acknowledged must be held by every later coordinator.
//! Replication happens beneath the server's database, so other servers see a failover as a restart.
//! This folder imports `server`, and `server` never imports it.

pub mod core;
pub(crate) mod lease;
pub(crate) mod runtime;
