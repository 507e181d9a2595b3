//! The server as an *origin*: it accepts writes (*deltas*) from clients, stores them, sends each to
//! its stream's *host*, the one server that orders that stream, and records the host's *outcome*:
//! committed, duplicate or rejected.
//!
//! A delta passes through the files in this order:
//!
//! | File | Job |
//! |---|---|
//! | `producers` | Predicts the host's answer to an idempotent producer's write |
//! | `lanes` | Numbers the delta, and signs all waiting deltas as one batch |
//! | `outbox` | Appends the batch to the *sent log*, the stored queue for its host |
//! | `delta_sender`, `export` | Read the log for a connection, or for a relay or a bundle file |
//! | `delete_search` | Finds a delete in the log, for a host whose disk is full |
//! | `settle`, `abandon` | Record the host's outcomes, or that there will be none |
//! | `waiters` | Answers the requests that waited for the outcome |
//! | `eraser` | Erases the delta's records, once its host has trimmed or deleted them |
//!
//! An [`Outbox`] is made of parts that each own a little state: `sent_log` (the stored cursors),
//! `send_mark` (what may have been sent), `gather` (merging small batches), `oldest` (the age of
//! the queue) and `kept` (the expiry of batches that have their outcomes).
//!
//! A delta is sent only once it is on disk. It never vanishes: if it is rejected, its client is
//! told or it is kept as a dead letter, unless an operator dropped it. The folder writes the
//! origin's tables, receipts and dead letters. It does no I/O, and of the core's folders it imports
//! only `base`.

mod abandon;
mod delete_search;
mod delta_sender;
mod eraser;
mod export;
mod gather;
mod kept;
mod lanes;
mod oldest;
mod outbox;
mod producers;
mod send_mark;
mod sent_log;
mod settle;
mod waiters;

pub(crate) use self::delta_sender::{DeltaSender, Wanted};
pub(crate) use self::eraser::KeptEraser;
pub(crate) use self::lanes::{Lanes, lane_id};
pub(crate) use self::outbox::Outbox;
pub(crate) use self::producers::KnownProducer;
pub(crate) use self::send_mark::SendPosition;
pub(crate) use self::sent_log::OfferedLane;
pub(crate) use self::settle::{Settlement, incarnation_pin, untaken_reason};
pub(crate) use self::waiters::{Visibility, Waiter, Waiters};
