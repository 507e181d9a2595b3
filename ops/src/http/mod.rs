//! The HTTP API. Commands use the same routes, so they work alike on a running and a stopped server.

pub(crate) mod admin;
pub(crate) mod listener;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod routing;
pub(crate) mod state;
pub(crate) mod streams;
