//! Verifies and keeps the items that travel through relays and bundle files.
//!
//! An item is a signed envelope (of writes, their outcomes or an answer to a recovering server) or
//! a committed run (consecutive writes to one stream). A relay passes items on from its relay
//! store, or from its own copy of a stream.
//!
//! - `verify` checks an item's signatures and numbers.
//! - `relay_store` keeps items on disk until their destinations have them.
//! - `quota` counts the relay store's bytes, and `eviction` chooses what to drop when it is full.
//! - `copies` indexes the streams of which this server has history.
//!
//! Only a verified item is stored, and any stored item may be dropped, because its signer keeps the
//! data and resends it. The folder writes only the mesh tables, in the open transaction, and sends
//! nothing. Of the mesh, it imports only `routing`.

mod copies;
mod eviction;
mod quota;
mod relay_store;
mod verify;

pub(crate) use self::copies::{CopyUpdate, LocalCopies, LocalCopy, MAX_MESH_STREAMS};
pub(crate) use self::eviction::DestinationProgress;
pub(crate) use self::quota::{ItemKind, RelayRoom};
pub(crate) use self::relay_store::{RelayPriority, RelayStore};
pub(crate) use self::verify::{ItemContent, ItemVerifier, VerifiedItem, report_refused_input};
