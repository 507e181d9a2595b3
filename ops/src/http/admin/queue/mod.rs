//! `/v1/admin/queue`: looks into the queues, and lets an operator drop, requeue and pause.
//!
//! Queues hold deltas, each one atomic write. A dead letter is a delta that did not commit, and is
//! kept for an operator. Each answer is a bounded page, so a queue of any length costs little
//! memory.

pub(crate) mod amend;
pub(crate) mod control;
mod filter;
pub(crate) mod list;
pub(crate) mod show;

pub(crate) use self::amend::MOST_IDS;
