//! The server as a host: steps 2, 3, 4 and 7.

mod admit;
mod applied;
mod catch_up;
mod damage;
mod feeder;
mod fifo;
mod hindsight;
mod judge;
mod lag;
mod rotation;
mod round;
mod rules;
mod teller;
mod view;

pub(super) use admit::{admit, held_of_lanes, lane_mark};
pub(super) use feeder::Feeder;
pub(super) use fifo::HostFifo;
pub(super) use judge::Record;
pub(super) use lag::Lag;
pub(super) use teller::Teller;
