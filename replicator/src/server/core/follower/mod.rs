//! The server as a *follower*: it keeps copies of other servers' streams. A stream's *host* is the
//! one server that orders its writes.
//!
//! History arrives in *runs*, which are consecutive writes that one server accepted for one stream.
//! A follower syncs each run to its *FIFO*, the inbound queue for that host, before it acks (steps
//! 5 and 6 of `docs/protocol.md`). It commits the run only with the host's signed *commit notice*
//! (step 8). It checks signatures and continuity, but never decides whether a write is accepted.
//!
//! | File | Job |
//! |---|---|
//! | `history_receiver` | Checks the runs and notices that come over a connection |
//! | `fifo`, `queued` | Store the runs, index them in memory, and commit them |
//! | `marks` | Tells a host where each copy ends |
//! | `broken_copies` | Tells a host which copies are broken, so that it keeps what they lack |
//! | `renewals` | Tells a host which streams were read here, so that they do not expire |
//!
//! The folder writes the follower's and the history's tables, and does no I/O. It imports `base`,
//! `history`, `link` and `origin`.

mod broken_copies;
mod fifo;
mod history_receiver;
mod marks;
mod queued;
mod renewals;

pub(crate) use self::broken_copies::BrokenCopies;
pub(crate) use self::fifo::FollowerFifo;
pub(crate) use self::history_receiver::{CommitNotices, HistoryReceiver};
pub(crate) use self::marks::MarkPages;
pub(crate) use self::renewals::Renewals;
