//! Taking back what was lost, and repairing what is damaged or has forked.
//!
//! A server that has lost data orders nothing until it has compared with every peer. History comes back from
//! followers, under the server's own signature. Origins hand back what they have kept, with its sealed outcomes.
//! That is staged, and applied in its first order when the recovery ends.

mod answer;
mod compare;
mod dialogue;
mod progress;
mod refill;
mod repair;
mod take;

pub(crate) use self::answer::{AskingPeer, answer_when_ready};
pub(crate) use self::compare::Comparison;
pub(crate) use self::dialogue::Dialogue;
pub(crate) use self::progress::{AWAITED, await_new_peer, begin_recovery, is_due_to_compare, peers_that_are};
pub(crate) use self::repair::Repair;
