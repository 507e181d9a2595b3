//! What a server stores as an *origin*, the server at which clients submit *deltas* (atomic
//! writes). It keeps each delta at least until the stream's *host*, the server that orders it, has
//! sent an outcome.
//!
//! - `outbox`: the log of the deltas for each host, with how far they are acked and have outcomes.
//! - `kept_index`, `kept_erasing`: finding and erasing a stream's deltas that have their outcomes.
//! - `old_lanes`: folding the receipts of the deltas that have left that log.
//! - `unsettled`: the idempotency keys of deltas with no outcome, by which a repeat is recognised.
//! - `producers`: the sequence numbers that idempotent producers have used here.
//!
//! A delta that may have been sent must never be changed, because its host may already have it.
//! These tables are written through `OriginTables`, in the store's open transaction.

pub(crate) mod kept_erasing;
pub(crate) mod kept_index;
mod old_lanes;
pub(crate) mod outbox;
pub(crate) mod producers;
pub(crate) mod unsettled;
