//! The axum extractors and parsers that turn a request into checked values for a handler.
//!
//! - `access` decides which streams the sender's token may use.
//! - `parts` parses the path, the query and common headers.
//! - `terms` parses the headers that say on what terms a write is made: its conditions, its
//!   idempotency key or producer number, the stream's expiry, and whether to wait for the outcome.
//! - `body` reads a request's body.
//! - `encoding` decompresses a gzipped body. It also gzips a response if the request accepts that,
//!   which is the only work on responses here.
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
