//! The axum extractors and parsers that turn a request into checked values for a handler.
//!
//! - `access` decides which streams the sender's token may use.
//! - `parts` parses the path, the query and common headers, and `terms` the headers of a write.
//! - `body` reads a body, and `encoding` undoes its gzip and compresses answers.
//!
//! Everything here treats its input as hostile. A bad part is refused with a `Problem`, the API's
//! error, which says what to send instead. A body is read only within limits of size, time and
//! memory. Nothing here changes stored data, so a request that is refused here has had no effect.
//! Within `http`, this folder imports only `state` and `response`.

pub(crate) mod access;
pub(crate) mod body;
pub(crate) mod encoding;
pub(crate) mod parts;
pub(crate) mod terms;
