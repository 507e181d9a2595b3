//! What a server stores as a host, the one server that orders a stream's writes: its inbound queue,
//! the state for deduplication, quotas and expiry, and how far each follower has come. These tables
//! are written through `HostTables`.

pub(crate) mod deadlines;
pub(crate) mod fifo;
pub(crate) mod followers;
pub(crate) mod producers;
pub(crate) mod quota;
pub(crate) mod used_keys;
