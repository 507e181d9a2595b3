//! What a server stores as an origin, the server at which clients submit deltas (writes): the log
//! of what it sends to each host, and what it must remember of deltas that have no outcome yet.
//! These tables are written through `OriginTables`.

pub(crate) mod outbox;
pub(crate) mod producers;
pub(crate) mod unsettled;
