//! Reads the items that are to be sent, from wherever they are on this server.
//!
//! Items that originate here are built and signed on demand, from a sent log, from receipts or from
//! history. Other servers' items come from the relay store or from this server's copy of a stream.
//! Channels call [`fetch_items`]. This folder imports `state` and the folders before it.

mod chunk;
mod envelopes;
mod fetch;
mod history;

pub(crate) use self::chunk::{ChunkBudget, ItemChunk};
pub(crate) use self::fetch::{FetchRequest, fetch_items, probe_copy};
