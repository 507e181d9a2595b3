//! What a server stores for traffic that goes through relays or bundle files: its state towards
//! each server that it reaches that way, and the items that it carries for others. These tables are
//! written through `MeshTables`.

pub(crate) mod peer_state;
pub(crate) mod relay_store;
