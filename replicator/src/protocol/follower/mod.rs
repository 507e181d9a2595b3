//! The server as a follower: steps 5, 6 and 8.

mod fold;
mod gap;
mod intake;
mod renewals;
mod replica;

pub(super) use fold::{Refolding, committing as fold_committing, refold};
pub(super) use gap::skip_to;
pub(super) use intake::Intake;
pub(super) use renewals::Renewals;
pub(super) use replica::Replica;
