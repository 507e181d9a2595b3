//! What two neighbours in a mesh tell each other besides items. Only the bulletins are signed. The rest is the
//! neighbour's own word, which changes nothing but what that neighbour is sent.

use serde::{Deserialize, Serialize};

use super::announcement::Announcement;
use super::item::Subject;
use super::ranges::RangeSet;
use crate::base::codec::at_most;
use crate::base::limits;
use crate::base::name::ServerName;
use crate::data::stream::Place;

/// What a server has on its disk of one subject.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    #[serde(deserialize_with = "RangeSet::told")]
    pub ranges: RangeSet,
    /// The end of its own copy. A host that feeds it over a link carries to it only what is missing before that.
    pub copied: Place,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gossip {
    /// Each with how long ago it was signed, in milliseconds, if it is a beat and the sender knows.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub announcements: Vec<(Announcement, Option<u64>)>,
    /// Those that have changed.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub holdings: Vec<(Subject, Holding)>,
    /// Present when the sender has nothing more to tell.
    pub summary: Option<Summary>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The messages of items that its holdings take account of.
    pub taken: u64,
    /// If it has nothing more that it can send now, the messages that it has sent.
    pub sent: Option<u64>,
    /// The bytes that it has room for, of parcels and of history.
    pub room: [u64; 2],
    /// These rise when it may take bulletins that it did not take before, and when it may take such items.
    pub rethought: u64,
    pub freed: u64,
    /// The servers to which it has a path of links that are up, with the number of those links.
    #[serde(deserialize_with = "at_most::<{ limits::GOSSIP_ENTRIES }, _, _>")]
    pub near: Vec<(ServerName, u8)>,
}

impl Holding {
    /// At least the bytes that it takes in tidings, with its subject.
    pub fn weight(&self) -> usize {
        64 * (self.ranges.iter().len() + 1)
    }
}

impl Gossip {
    /// Roughly the memory that it holds.
    pub fn weight(&self) -> usize {
        let announcements = self.announcements.iter().map(|(announcement, _)| announcement.encoded.len() + 128);
        announcements.chain(self.holdings.iter().map(|(_, holding)| holding.weight())).sum()
    }
}
