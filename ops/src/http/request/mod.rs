//! The axum extractors and parsers that turn a request into checked values for a handler.
//!
//! Everything here treats its input as hostile. A bad part is refused with a `Problem` that says
//! what to send instead, and a request's body is read only within limits of size, time and memory.

pub(crate) mod access;
pub(crate) mod body;
pub(crate) mod encoding;
pub(crate) mod parts;
pub(crate) mod terms;
