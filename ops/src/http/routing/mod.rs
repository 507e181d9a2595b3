//! Admits each request, and takes it to its handler.
//!
//! There are three ways in: `auth::Guard` for a server of its own, `gate::Gate` for a member of a
//! cluster, and `auth::trusted` for a command that has opened the data itself. The first two serve
//! the network, and pass every request through `admission`.

mod admission;
pub(crate) mod auth;
mod bearer;
pub(crate) mod gate;
mod openapi;
mod route_table;
mod routes;
