//! Reads or builds the items that are to be sent through a relay or in a bundle file.
//!
//! An item is a signed envelope (of writes, their outcomes or an answer to a recovering server) or
//! a committed run (consecutive writes to one stream). This server's own items are built on demand.
//! Other servers' items come from the relay store, or from this server's copy of a stream.
//!
//! - `fetch` has the entry point, [`fetch_items`], which chooses the source and handles disk
//!   damage.
//! - `envelopes` builds and signs this server's envelopes.
//! - `history` turns a stream's committed history into items.
//! - `chunk` collects the items, within a size budget.
//!
//! The items of one fetch follow each other without a gap, and this server signs only what it is
//! the author of. The folder sends nothing. It records in the open transaction which writes may
//! have been sent and which data is damaged, so the caller must sync before it sends the items. Of
//! the mesh, the folder imports `routing`, `storage`, `endpoint` and `state`.

mod chunk;
mod envelopes;
mod fetch;
mod history;

pub(crate) use self::chunk::{ChunkBudget, ItemChunk};
pub(crate) use self::fetch::{FetchRequest, fetch_items, probe_copy};
