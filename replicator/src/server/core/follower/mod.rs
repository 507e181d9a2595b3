//! The server as a follower: it keeps copies of the streams that its peers host.
//!
//! History arrives in runs, which are consecutive deltas of one origin for one stream. A follower
//! syncs each run to its FIFO for that host before it acks (steps 5 and 6 of docs/protocol.md). It
//! commits the run only with the host's signed commit notice (step 8). It never judges a delta.
//!
//! `history_receiver` checks what comes over a link, `fifo` stores and commits it, and `queued`
//! is the FIFO's index in memory. `marks` tells a host where the copies stand, and `renewals`
//! tells it of reads. The folder writes the follower's and the history's tables.

mod fifo;
mod history_receiver;
mod marks;
mod queued;
mod renewals;

pub(crate) use self::fifo::FollowerFifo;
pub(crate) use self::history_receiver::{CommitNotices, HistoryReceiver};
pub(crate) use self::marks::MarkPages;
pub(crate) use self::renewals::Renewals;
