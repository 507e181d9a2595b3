//! The handlers under `/v1/admin/queue`, with which an operator inspects and changes the queues.
//!
//! Queues hold deltas, each one atomic write, that have yet to commit. A dead letter is a delta
//! that did not commit, and is kept for an operator.
//!
//! - `list` and `show` only read: many deltas, or one in detail.
//! - `amend` drops deltas, and submits dead letters again.
//! - `control` pauses and resumes the applying of deltas, and marks dead letters as reported.
//! - `filter` has the query parameters that choose deltas.
//!
//! The replicator makes every change, and decides whether it is allowed. Each answer is a bounded
//! page, so a queue of any length costs little memory.

pub(crate) mod amend;
pub(crate) mod control;
mod filter;
pub(crate) mod list;
pub(crate) mod show;

pub(crate) use self::amend::MOST_IDS;
