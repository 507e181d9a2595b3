//! The server as an origin: it accepts writes (deltas) for streams that other servers host, stores
//! them, sends them, and records the outcome that the host gives each one.
//!
//! A delta passes through the files in this order:
//!
//! | File | Job |
//! |---|---|
//! | `producers` | Predicts the host's answer to an idempotent producer's write |
//! | `lanes` | Numbers the delta, and signs all waiting deltas as one batch |
//! | `outbox` | Appends the batch to the sent log for its host, and moves that log's cursors |
//! | `delta_sender`, `export` | Read the log for a link, or for a relay or a bundle |
//! | `settle`, `abandon` | Record the host's outcomes, or that there will be none |
//! | `waiters` | Answers the requests that waited for the outcome |
//!
//! An [`Outbox`] is made of parts that each own a little state: `sent_log` (the stored cursors),
//! `send_mark` (what may have been sent), `gather` (merging small batches), `oldest` (the age of
//! the queue) and `kept` (the expiry of settled batches).

mod abandon;
mod delta_sender;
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

pub(crate) use self::delta_sender::DeltaSender;
pub(crate) use self::lanes::{Lanes, lane_id};
pub(crate) use self::outbox::Outbox;
pub(crate) use self::producers::KnownProducer;
pub(crate) use self::send_mark::SendPosition;
pub(crate) use self::sent_log::OfferedLane;
pub(crate) use self::settle::{Settlement, incarnation_pin, untaken_reason};
pub(crate) use self::waiters::{Visibility, Waiter, Waiters};
