//! The server as a follower: steps 5, 6 and 8.

mod carried;
mod history_receiver;
mod inbound;
mod renewals;

pub(crate) use self::history_receiver::HistoryReceiver;
pub(crate) use self::inbound::FollowerFifo;
pub(crate) use self::renewals::Renewals;
