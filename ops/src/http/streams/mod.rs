//! The handlers for applications. `/v1/stream` speaks Durable Streams, an open HTTP protocol for
//! append-only streams, and the other routes are Tidepost's own.
//!
//! - `write` and `keyed_write` turn a request into writes, and `write_answer` words the result.
//! - `read` and `sse` give a stream's bytes, `records` its records with their metadata, and `feed`
//!   the records of all streams. `reader`, `chunk` and `live_cursor` are their helpers.
//! - `receipts` tells what became of a write that was only queued.
//! - `roles` offers leader election.
//!
//! Apart from `/v1/openapi.json`, these are the only routes that an application's token can reach.
//! So each handler must check the token's grants (its permissions on streams), through the `Stream`
//! or `Access` extractor. No write is answered with a success before it is on this server's disk.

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
