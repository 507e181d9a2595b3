//! Checks each request's token and parameters, and takes it to its handler.
//!
//! There are three ways in: `guard::Guard` for a server that is not in a cluster, `gate::Gate` for
//! a member of a cluster, and `guard::trusted` for a command that has opened a stopped server's
//! data itself. The first two serve the network, and let no request reach a handler except through
//! `admission`. The third checks nothing, and must never be put behind a listener.
//!
//! - `admission` runs the checks before a handler, and completes the answer after it.
//! - `bearer` identifies the token, and `route_table` refuses what a route does not take.
//! - `routes` lists all routes, and `openapi` publishes that list.
//!
//! Whether a token may use a particular stream is checked later, by the handler's extractors.

mod admission;
mod bearer;
pub(crate) mod gate;
pub(crate) mod guard;
mod openapi;
mod route_table;
mod routes;
