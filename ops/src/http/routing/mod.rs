//! Admits each request, and takes it to its handler.
//!
//! There are three ways in: `guard::Guard` for a server of its own, `gate::Gate` for a member of a
//! cluster, and `guard::trusted` for a command that has opened the data itself. The first two serve
//! the network, and pass every request through `admission`.

mod admission;
mod bearer;
pub(crate) mod gate;
pub(crate) mod guard;
mod openapi;
mod route_table;
mod routes;
