//! The server as a host: steps 2, 3, 4 and 7.

mod admit;
mod applied;
mod catch_up;
mod damage;
mod fifo;
mod history_sender;
mod judge;
mod lag;
mod outcome_sender;
mod replay_filter;
mod rotation;
mod round;
mod rules;
mod view;

pub(super) use admit::{admit, held_of_lanes, lane_mark};
pub(super) use fifo::HostFifo;
pub(super) use history_sender::HistorySender;
pub(super) use judge::Record;
pub(super) use lag::Lag;
pub(super) use outcome_sender::OutcomeSender;
