//! Admitting a request and finding its handler.

pub(crate) mod auth;
pub(crate) mod gate;
pub(crate) mod openapi;
pub(crate) mod route_table;
mod routes;
