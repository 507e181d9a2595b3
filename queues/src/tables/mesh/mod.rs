//! What a server stores for the *mesh*: replication with servers to which it has no connection,
//! through *relays* that store and forward, or by *bundle* files that an operator carries.
//!
//! - `peer_state` has how far the exchange with each such server has come, and the newest signed
//!   statements of other servers.
//! - `relay_store` has the writes and the history that this server carries for others.
//!
//! Nothing here checks a signature or chooses a route: the caller does both. Whatever is in the
//! relay store also has a copy at its source, so dropping it loses no data. These tables are
//! written through `MeshTables`, in the store's open transaction.

pub(crate) mod peer_state;
pub(crate) mod relay_store;
