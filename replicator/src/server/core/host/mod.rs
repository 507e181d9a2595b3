//! The server as a *host*: the one server that orders the writes (*deltas*) of its streams.
//!
//! Deltas come in signed batches from their *origins*, the servers that accepted them from clients.
//! The host gives each an *outcome* (committed, duplicate or rejected), and sends its followers the
//! committed ones in *runs* of consecutive deltas for one stream. Unlike in Raft, a delta is
//! applied before it is committed. The steps are those of `docs/protocol.md`:
//!
//! | Step | File | Job |
//! |---|---|---|
//! | 2 | `admit`, `fifo` | Check the batch, drop a resend, and store it in the inbound queue |
//! | 3 | `fifo`, `entry`, `applied` | Take the next entry, and give each delta an outcome |
//! | 4 | `history_sender` | Sends the applied runs to a follower |
//! | 7 | `round` | Signs and stores the history and the outcomes |
//! | 7 | `history_sender`, `outcome_sender` | Send commit notices and outcomes, after the sync |
//! | 7 | `signed_outcomes` | Signs old outcomes again, for an origin that has lost them |
//!
//! Step 3 decides by `append_rules` and `apply_hook`, by `replay_filter` after a loss of data, and
//! by `damage` for an unreadable entry. It also moves the `deadlines` of streams that expire. Step
//! 4 finds a follower's runs with `view`, `catch_up` and `rotation`, and `lag` counts what it
//! lacks.
//!
//! After a trim or a delete, `erasure_sender` has the origins erase the deltas that they keep, and
//! `erased` deals with those if they come back after a loss. `stranded` leaves out the deltas
//! that come back for a part of a stream which a retention rule would have removed.
//!
//! Each delta commits at most once, and a replay after a crash gives the same history. The folder
//! writes the host's tables, history, receipts and dead letters, and does no I/O. It imports
//! `base`, `history`, `link` and `origin`.

mod admit;
mod append_rules;
mod applied;
mod apply_hook;
mod catch_up;
mod damage;
mod deadlines;
mod entry;
mod erased;
mod erasure_sender;
mod fifo;
mod history_sender;
mod lag;
mod outcome_sender;
mod replay_filter;
mod rotation;
mod round;
mod signed_outcomes;
mod stranded;
mod view;

pub(crate) use self::admit::{BatchSource, accept_lane_offers, admit, lane_mark, refused_deltas};
pub(crate) use self::append_rules::record_conditions;
pub(crate) use self::catch_up::MarksPage;
pub(crate) use self::deadlines::{deadline_from_now, note_read, note_use, users_of};
pub(crate) use self::erasure_sender::ErasureSender;
pub(crate) use self::fifo::HostFifo;
pub(crate) use self::history_sender::HistorySender;
pub(crate) use self::lag::Lag;
pub(crate) use self::outcome_sender::OutcomeSender;
pub(crate) use self::signed_outcomes::signed_outcomes;
