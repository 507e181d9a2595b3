//! The server as an origin: step 1, and what it does with outcomes.

mod abandon;
mod delta_sender;
mod export;
mod gather;
mod kept;
mod lanes;
mod outbox;
mod producers;
mod reseal;
mod send_mark;
mod sent_log;
mod settle;
mod waiters;

pub(crate) use self::delta_sender::DeltaSender;
pub(crate) use self::lanes::{Lanes, lane_id};
pub(crate) use self::outbox::{OfferedLane, Outbox};
pub(crate) use self::producers::KnownProducer;
pub(crate) use self::send_mark::SendPosition;
pub(crate) use self::settle::{Settlement, incarnation_pin, untaken};
pub(crate) use self::waiters::{Visibility, Waiter, Waiters};
