//! The server as a follower: steps 5, 6 and 8.

mod intake;
mod replica;

pub(super) use intake::Intake;
pub(super) use replica::Replica;
