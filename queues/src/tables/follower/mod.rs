//! What a server stores as a *follower*, which copies streams that another server, their *host*,
//! orders.
//!
//! `fifo` has one queue for each host, with the writes that have arrived and are not yet committed
//! here. It also records how far this server has copied each host's history. A write leaves the
//! queue for `history` only once its host has signed that it committed, which the caller checks.
//! These tables are written through `FollowerTables`, in the store's open transaction.

pub(crate) mod fifo;
