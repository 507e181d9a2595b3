//! Gossip: the control data that two adjacent servers on a relayed path exchange, on a connection
//! or in a bundle file.
//!
//! It forwards announcements, which are what servers have signed about their own routes and
//! progress. It also reports the sender's holdings, the ranges of items (units of replicated data)
//! that it stores, and how much room it has. Only the announcements are signed. The rest is the
//! sender's own claim, so it must never be a reason to drop data or to count it as delivered. This
//! module only defines the values.

use serde::{Deserialize, Serialize};

use super::announcement::Announcement;
use super::item::Subject;
use super::ranges::RangeSet;
use crate::base::codec::at_most;
use crate::base::limits;
use crate::base::name::ServerName;
use crate::data::stream::Place;

/// What a server has on disk of one subject: a route of envelopes, or a stream's history.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    /// The ranges that the server has, and need not be sent.
    #[serde(deserialize_with = "RangeSet::deserialize_capped")]
    pub ranges: RangeSet,
    /// The end of the server's own copy of the stream. A host that also feeds the server over a
    /// link sends as items only what is missing before this place.
    pub copied: Place,
}

/// One update from a neighbour.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gossip {
    /// Announcements to pass on. A heartbeat comes with its age in milliseconds, if the sender
    /// knows it.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub announcements: Vec<(Announcement, Option<u64>)>,
    /// The holdings that have changed since the sender last reported them.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub holdings: Vec<(Subject, Holding)>,
    /// Present when the sender has no more announcements or holdings to report.
    pub summary: Option<GossipSummary>,
}

/// The state of the sender once it has reported all its announcements and holdings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GossipSummary {
    /// The number of the receiver's messages of items that the reported holdings account for.
    pub messages_received: u64,
    /// The number of messages of items that the sender has sent, if it has nothing more that it can
    /// send now.
    pub messages_sent: Option<u64>,
    /// How much more the sender can store for others.
    pub room: Room,
    /// A counter that rises when the sender has recomputed its routes, and so may accept
    /// announcements that it declined before.
    pub routes_version: u64,
    /// A counter that rises when the sender has made room, and so may accept items that it declined
    /// before.
    pub room_version: u64,
    /// The servers to which the sender has a path of links that are up, each with the number of
    /// hops.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub hops: Vec<(ServerName, u8)>,
}

/// The bytes of each kind of item that a relay has room for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    pub envelope_bytes: u64,
    pub history_bytes: u64,
}

impl Holding {
    /// An estimate of the bytes that the holding and its subject take in gossip.
    pub fn estimated_bytes(&self) -> usize {
        64 * (self.ranges.iter().len() + 1)
    }
}

impl Gossip {
    /// Roughly the bytes of memory that the gossip holds.
    pub fn memory_bytes(&self) -> usize {
        let announcements =
            self.announcements.iter().map(|(announcement, _)| announcement.encoded.len() + 128);
        announcements
            .chain(self.holdings.iter().map(|(_, holding)| holding.estimated_bytes()))
            .sum()
    }
}
