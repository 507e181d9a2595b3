//! The state that the API's handlers share between requests.
//!
//! - `server` has [`Server`](server::Server): the replicator's `Node`, which owns the data, with
//!   the configuration in use. It also reloads that configuration.
//! - `read_budget` limits the memory and processors that readers take.
//! - `pipelines` puts an idempotent producer's concurrent writes back in order.
//! - `elections` times the leases of roles (named locks for applications), and `role_stream` stores
//!   each role in a stream. `page_log` trims that stream, and a cluster's role log.
//!
//! Only the `Node`'s data, which includes those streams, and the files in the server's directory
//! are durable. All else here is in memory, and may be lost at any restart without harm. Within
//! `http`, this folder imports only `response`.

pub(crate) mod elections;
pub(crate) mod page_log;
pub(crate) mod pipelines;
pub(crate) mod read_budget;
pub(crate) mod role_stream;
pub(crate) mod server;
