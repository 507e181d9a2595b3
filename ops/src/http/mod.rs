//! The HTTP API: applications' reads and writes, and every operation of an administrator. A request
//! passes through the first three of these in order:
//!
//! - `listener` takes the connection, and enforces timeouts and the limit on requests.
//! - `routing` checks the token and the parameters, and finds the handler.
//! - `streams` (for applications) and `admin` have the handlers. They turn the request into calls
//!   on the replicator's `Node`, the handle through which a server's data is read and written.
//! - `request` (extractors), `state` (the open server) and `response` (errors and headers) are
//!   shared by the handlers.
//!
//! No replication logic lives here, and only the `Node` touches the database. No request from the
//! network reaches a handler before `routing` has admitted it. The commands use the same routes, in
//! their own process if the server is stopped, so they work alike on a running server and a stopped
//! one.

pub(crate) mod admin;
pub(crate) mod listener;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod routing;
pub(crate) mod state;
pub(crate) mod streams;
