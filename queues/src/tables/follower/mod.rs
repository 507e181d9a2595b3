//! What a server stores as a follower, which copies streams that another server hosts: the runs
//! that have arrived and are not yet committed. Committed copies are in `history`. These tables are
//! written through `FollowerTables`.

pub(crate) mod fifo;
