//! Getting lost data back from peers, and repairing a stream that is damaged or has forked.
//!
//! A host, the server that orders a stream's writes (its deltas), may lose data, for example when
//! it is restored from a backup. It then orders nothing until it has compared with every peer.
//! Followers return the history that they have copied. Origins, the servers where deltas were
//! submitted, return the deltas that they have kept for this purpose, which the host applies again
//! in their old order when the recovery ends.
//!
//! | File | Its job |
//! |---|---|
//! | `progress` | Begins a recovery, and tracks which peers are still to be compared with |
//! | `questions` | Carries the questions and answers of one connection |
//! | `compare` | Asks one peer for all that it has and this server lacks |
//! | `take_back`, `stage` | Store the history and the kept deltas that come back |
//! | `ages` | Decides how old those are, for the retention rules |
//! | `early_replay` | Says when kept deltas are applied before the recovery ends, to save space |
//! | `repair`, `mend` | Repair one stream from one peer, at an operator's request |
//! | `answer` | Answers a peer's questions |
//!
//! Data is taken back only if it carries its host's own signature, so a peer cannot invent history.
//! Nothing here does I/O: the code writes the open transaction and queues frames. The folder
//! imports `base`, `history`, `origin`, `host` and `follower`.

mod ages;
mod answer;
mod compare;
mod early_replay;
mod mend;
mod progress;
mod questions;
mod repair;
mod stage;
mod take_back;

pub(crate) use self::answer::{Answering, AskingPeer, answer_when_ready};
pub(crate) use self::compare::Comparison;
pub(crate) use self::early_replay::{early_replay_limit, is_too_far_ahead};
pub(crate) use self::progress::{await_new_peer, awaited_peers, begin_recovery, is_due_to_compare};
pub(crate) use self::questions::Questions;
pub(crate) use self::repair::Repair;
