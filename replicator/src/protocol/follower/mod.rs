//! The server as a follower: steps 5, 6 and 8.

mod fold;
mod gap;
mod history_receiver;
mod inbound;
mod renewals;

pub(super) use fold::{Refolding, committing as fold_committing, refold};
pub(super) use gap::skip_to;
pub(super) use history_receiver::HistoryReceiver;
pub(super) use inbound::FollowerFifo;
pub(super) use renewals::Renewals;
