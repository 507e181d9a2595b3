//! One server on several machines: leases, the member as a state machine, and the runtime that drives it.

pub mod core;
pub(crate) mod lease;
pub(crate) mod runtime;
