//! The server as an origin: step 1, and what it does with outcomes.

mod abandon;
mod damage;
mod delta_sender;
mod exposure;
mod gather;
mod handing;
mod kept;
mod lanes;
mod outbox;
mod producers;
mod reseal;
mod settle;
mod waiters;

pub(super) use delta_sender::DeltaSender;
pub(super) use lanes::{Lanes, lane_id};
pub(super) use outbox::{Offer, Outbox, Synced};
pub(super) use producers::KnownProducer;
pub(super) use settle::{Settlement, pin, untaken};
pub(super) use waiters::{Shown, Waiter, Waiters};
