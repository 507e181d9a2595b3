//! What a server says of itself to those that it reaches through others. Relays pass bulletins on and cannot make
//! them. Each has a topic, and on each topic only the newest counts.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::codec::{Malformed, decode, encode, ensure};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::id::DeltaId;
use crate::base::key::{BadSignature, PublicKey, SecretKey, Signature};
use crate::base::limits;
use crate::base::name::{ServerName, StreamName};
use crate::data::grant::Pattern;
use crate::data::question::Question;
use crate::data::stream::Mark;

/// The version of what travels through relays and in bundles.
const VERSION: u32 = 1;

/// One server's rising number, with which it tells newer things from older ones. It starts from the clock, so that
/// it goes on rising after a loss of data, and is only ever compared with another of the same server.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial(pub u64);

/// A random number that a server changes whenever it may have gone back on what it once said.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Era(pub u64);

/// Stands for a stream's name in marks, which also pass through relays that may not read that stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId([u8; 16]);

impl StreamId {
    pub const FIRST: Self = Self([0; 16]);
    pub const LAST: Self = Self([u8::MAX; 16]);

    pub fn of(name: &StreamName) -> Self {
        Self(Fields::hashed_in(Domain::StreamId).text(name.as_str()).finish().start())
    }

    /// The page of marks that it is on.
    pub fn page(&self) -> u8 {
        self.0[0]
    }
}

/// In the order in which they are sent, so that each comes after those that give it its meaning.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    RouteCard,
    Page(ServerName, u8),
    PairSettings(ServerName),
    PairStatus(ServerName),
    Reads(ServerName),
    Heartbeat,
}

impl Topic {
    /// The server that it is for, unless it is for all.
    pub fn addressee(&self) -> Option<&ServerName> {
        match self {
            Self::RouteCard | Self::Heartbeat => None,
            Self::Page(to, _) | Self::PairSettings(to) | Self::PairStatus(to) | Self::Reads(to) => Some(to),
        }
    }
}

/// Whom a server reaches through others, and who may carry that.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteCard {
    pub era: Era,
    /// Each with the streams hosted at the author that it may be sent.
    pub relays: BTreeMap<ServerName, Vec<Pattern>>,
    pub ends: BTreeSet<ServerName>,
}

/// What a hello would say, for a server with which there may never be a link.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairSettings {
    pub read: Vec<Pattern>,
    pub follow: Vec<Pattern>,
    pub max_delta: u64,
    pub expire_after_ms: u64,
    pub former_keys: Vec<PublicKey>,
    /// The pages that the author has marks on. Any other is from before it lost them.
    pub pages: BTreeSet<u8>,
}

/// How far the author has committed some of the addressee's streams, and whether each copy is broken.
pub type MarkPage = BTreeMap<StreamId, (Mark, bool)>;

/// How far the deltas between two servers have come. Its size does not depend on their lanes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairStatus {
    /// The present series of the author's deltas for the addressee, how many of them are settled, and the last of those.
    pub series: Serial,
    pub settled: u64,
    pub last_settled: Option<DeltaId>,
    /// The addressee's present series, and any earlier one that a neighbour still holds.
    pub taken: BTreeMap<Serial, Taken>,
    /// What the author asks, if it may have lost something.
    pub question: Option<(Serial, Question)>,
    /// The addressee's marks that are not in the author's history.
    pub diverged: BTreeMap<StreamId, Mark>,
}

/// How much of a series is on its host's disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taken {
    pub through: u64,
    pub last: Option<DeltaId>,
}

impl Taken {
    /// The host takes no more of the series. If its origin still needs it, that begins another.
    pub const TOMBSTONE: Self = Self { through: u64::MAX, last: None };
}

/// A sign of life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The same for all beats from one start.
    pub run: Serial,
    /// On the author's monotonic clock. It shows up a relay that saves beats and gives them out later.
    pub clock_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    RouteCard(RouteCard),
    Page(ServerName, u8, MarkPage),
    PairSettings(ServerName, PairSettings),
    PairStatus(ServerName, Box<PairStatus>),
    /// The addressee's streams that have lately been read at the author, so that they are not idle.
    Reads(ServerName, BTreeSet<StreamId>),
    Heartbeat(Heartbeat),
}

impl Body {
    pub fn topic(&self) -> Topic {
        match self {
            Self::RouteCard(_) => Topic::RouteCard,
            Self::Page(to, page, _) => Topic::Page(to.clone(), *page),
            Self::PairSettings(to, _) => Topic::PairSettings(to.clone()),
            Self::PairStatus(to, _) => Topic::PairStatus(to.clone()),
            Self::Reads(to, _) => Topic::Reads(to.clone()),
            Self::Heartbeat(_) => Topic::Heartbeat,
        }
    }
}

/// An encoded [`Body`], under its author's signature.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub author: ServerName,
    pub serial: Serial,
    /// The newest version of the wire protocol that its author speaks. Two servers that have no link negotiate
    /// nothing, so this is how a later release learns what it may send through a relay or in a bundle.
    speaks: u32,
    pub encoded: Bytes,
    signature: Signature,
}

fn signed(author: &ServerName, serial: Serial, speaks: u32, encoded: &[u8]) -> Fields {
    let start = Fields::signed_as("tidepost 1 bulletin").text(author.as_str());
    start.number(serial.0).number(speaks.into()).hash(&Hash::of(encoded))
}

impl Announcement {
    pub fn sign(author: &ServerName, serial: Serial, body: &Body, key: &SecretKey) -> Self {
        Self::sign_speaking(VERSION, author, serial, body, key)
    }

    fn sign_speaking(speaks: u32, author: &ServerName, serial: Serial, body: &Body, key: &SecretKey) -> Self {
        let encoded = encode(body);
        let signature = key.sign(&signed(author, serial, speaks, &encoded));
        Self { author: author.clone(), serial, speaks, encoded, signature }
    }

    pub fn verify(&self, key: &PublicKey) -> Result<(), BadSignature> {
        key.verify(&signed(&self.author, self.serial, self.speaks, &self.encoded), &self.signature)
    }

    pub fn body(&self) -> Result<Body, Malformed> {
        ensure(self.encoded.len() <= limits::ANNOUNCEMENT_BYTES, "a bulletin is longer than the limit of 1 MiB")?;
        decode(&self.encoded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_from_a_later_release_is_read_and_no_relay_can_change_what_it_speaks() {
        let (key, body) = (SecretKey::from_seed([1; 32]), Body::RouteCard(RouteCard::default()));
        let later = Announcement::sign_speaking(VERSION + 1, &"north".parse().unwrap(), Serial(1), &body, &key);
        let read: Announcement = decode(&encode(&later)).unwrap();
        assert_eq!((read.verify(&key.public()), read.body()), (Ok(()), Ok(body)));
        assert_eq!(Announcement { speaks: VERSION, ..read }.verify(&key.public()), Err(BadSignature));
    }
}
