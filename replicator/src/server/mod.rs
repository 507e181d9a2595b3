//! One server: the protocol as a state machine, and the runtime that drives it.

pub mod core;
pub(crate) mod runtime;
