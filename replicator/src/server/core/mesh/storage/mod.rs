//! The items that this server has for the mesh, and the check that every item passes.
//!
//! An item is a signed envelope (of deltas, outcomes or a recovery's answer) or a committed run.
//! A relay serves items from its relay store or from its own copy of a stream. This folder imports
//! only `routing`.

mod copies;
mod eviction;
mod quota;
mod relay_store;
mod verify;

pub(crate) use self::copies::{CopyUpdate, LocalCopies, MAX_MESH_STREAMS};
pub(crate) use self::eviction::DestinationProgress;
pub(crate) use self::quota::{ItemKind, RelayRoom};
pub(crate) use self::relay_store::{EncodedItem, RelayPriority, RelayStore};
pub(crate) use self::verify::{ItemContent, ItemVerifier, VerifiedItem, report_refused_input};
