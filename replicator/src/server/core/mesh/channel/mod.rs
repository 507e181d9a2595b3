//! Chooses what to send to one neighbour: a server with which this one exchanges relayed traffic
//! directly, over a connection or in a bundle file.
//!
//! Two things flow. Items are the signed, replicated data. Gossip is control traffic: the servers'
//! signed announcements of their routes and progress, and each side's holdings, which are the
//! ranges of items that it has. A [`Channel`] is the state of both for one connection or one
//! bundle.
//!
//! - `neighbour` has the channel itself, which counts messages and acks, and times resends.
//! - `offer` fills a message with items.
//! - `coverage` tracks the ranges that the neighbour holds or has been sent.
//! - `gossip_queue` tracks the gossip that the neighbour has yet to be sent.
//!
//! A channel offers only items that a destination lacks, and that the neighbour neither holds nor
//! has in flight. (A bundle may be asked to ignore what others have.) A holding is unsigned, so it
//! must never be a reason to drop data. A channel lives in memory, and its caller does the sending.
//! Of the mesh, the folder imports `routing`, `storage`, `state` and `source`.

mod coverage;
mod gossip_queue;
mod neighbour;
mod offer;

pub(crate) use self::neighbour::{Channel, ReceivedRange};
pub(crate) use self::offer::ItemMessage;
