//! The routes for applications: reading and writing streams, the feed, receipts and roles.
//!
//! `/v1/stream` speaks the Durable Streams protocol, and the other routes are Tidepost's own. These
//! are the only routes that an application's token can reach, so each handler must check its
//! grants, through the `Stream` or `Access` extractor.

mod chunk;
pub(crate) mod feed;
pub(crate) mod keyed_write;
mod live_cursor;
pub(crate) mod read;
mod reader;
pub(crate) mod receipts;
pub(crate) mod records;
pub(crate) mod roles;
mod sse;
pub(crate) mod write;
mod write_answer;
