//! The traffic with one neighbour, over a link or in a bundle.
//!
//! Two things flow. Gossip is control traffic: signed announcements, and each side's holdings (the
//! ranges of items that it has). Items are the data. A channel sends the items that lie between a
//! destination's need and what the neighbour holds. This folder imports `source` and all before it.

mod coverage;
mod gossip_queue;
mod neighbour;
mod offer;

pub(crate) use self::neighbour::{Channel, ReceivedRange};
pub(crate) use self::offer::ItemMessage;
