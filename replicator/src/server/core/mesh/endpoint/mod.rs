//! This server's side of each pair of which it is an endpoint.
//!
//! A pair is two servers that replicate through relays or bundles. What a link settles by hellos
//! and acks, a pair settles by signed announcements. This folder applies the other endpoint's
//! announcements to that one peer's queues, and composes this server's own. It imports `routing`
//! and `storage`.

mod comparison;
mod lag;
mod reads;
mod review;
mod state;

pub(crate) use self::lag::lagging_streams;
pub(crate) use self::reads::apply_announced_reads;
pub(crate) use self::review::ReviewChanges;
pub(crate) use self::state::Endpoint;
