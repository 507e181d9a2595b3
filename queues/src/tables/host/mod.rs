//! What a server stores as a *host*, the one server that orders a stream's writes.
//!
//! - `fifo`: the queue of writes that have arrived and are yet to be applied.
//! - `used_keys`, `producers`: the idempotency keys and sequence numbers that have committed.
//! - `packed_keys`, `key_sweep`: the small form of old keys, and the work of packing them.
//! - `quota`: how many streams each other server has created here.
//! - `deadlines`: when streams expire.
//! - `erasures`: which trimmed or deleted writes their origins have yet to erase.
//! - `followers`: how far each server that copies these streams has come.
//!
//! These tables are written through `HostTables`. The caller must take a write off the queue in the
//! same transaction that commits it and records its key, so that it commits once despite any crash.

pub(crate) mod deadlines;
pub(crate) mod erasures;
pub(crate) mod fifo;
pub(crate) mod followers;
pub(crate) mod key_sweep;
pub(crate) mod packed_keys;
pub(crate) mod producers;
pub(crate) mod quota;
pub(crate) mod used_keys;
