//! The HTTP API: applications' reads and writes, and every operation of an administrator.
//!
//! A request passes through these folders in order. `listener` takes the connection, `routing`
//! checks the token and finds the handler, and the handlers in `streams` and `admin` turn the
//! request into calls on the replicator's `Node`. They share `request` (extractors), `state` (the
//! open server) and `response` (errors and headers).
//!
//! No protocol logic lives here. The commands use the same routes, in their own process if the
//! server is stopped, so they work alike on a running server and a stopped one.

pub(crate) mod admin;
pub(crate) mod listener;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod routing;
pub(crate) mod state;
pub(crate) mod streams;
