//! The state that outlives a request: the open [`Server`](server::Server), and the budgets,
//! producers' queues and elections that it holds for the handlers.
//!
//! Only the node's data and the configuration file are durable. All else here is in memory, and may
//! be lost at any restart without harm.

pub(crate) mod elections;
pub(crate) mod pipelines;
pub(crate) mod read_budget;
pub(crate) mod role_stream;
pub(crate) mod server;
