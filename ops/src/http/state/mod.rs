//! The state that the handlers work on.

pub(crate) mod elections;
pub(crate) mod pipelines;
pub(crate) mod read_budget;
pub(crate) mod role_stream;
pub(crate) mod server;
