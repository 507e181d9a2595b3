//! Announcements: the signed state that a server publishes to those that it reaches through relays
//! (servers that store and forward) or bundles (files).
//!
//! Two such servers, a pair of endpoints, may never share a connection, so announcements take the
//! place of a connection's handshake and acks. They give the author's relays, its settings, how far
//! its deltas (writes) have come, and its marks, which are the ends of its copies of streams.
//! Relays pass them on but cannot forge them. Each announcement has a topic, and for each author
//! and topic only the one with the highest serial counts. So losing, repeating or reordering them
//! does no harm. Decoding checks no signature: the caller must call [`Announcement::verify`].

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::codec::{Malformed, at_most, decode, encode, ensure};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::id::DeltaId;
use crate::base::key::{BadSignature, PublicKey, SecretKey, Signature};
use crate::base::limits;
use crate::base::name::{ServerName, StreamName};
use crate::data::erasure::Erasure;
use crate::data::grant::Pattern;
use crate::data::question::Question;
use crate::data::stream::{Mark, Place};

/// The newest version of the mesh's formats that this release reads.
const VERSION: u32 = 2;
/// The first version that has erased deltas, and the announcements that ask for and confirm them.
const ERASING_VERSION: u32 = 2;

/// A rising number with which one server orders what it issues. It starts from the wall clock, so
/// that it goes on rising after a loss of data. Serials of different servers are never compared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial(pub u64);

/// A random number that a server changes whenever its earlier statements may no longer hold, as
/// after a loss of data or the repair of a fork.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Era(pub u64);

/// The hash of a stream's name. Marks use it in place of the name, because they also pass through
/// relays that may not read the stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId([u8; 16]);

impl StreamId {
    /// The least id, as the start of a range.
    pub const FIRST: Self = Self([0; 16]);
    /// The greatest id, as the end of a range.
    pub const LAST: Self = Self([u8::MAX; 16]);

    pub fn of(name: &StreamName) -> Self {
        Self(Fields::hashed_in(Domain::StreamId).text(name.as_str()).finish().prefix())
    }

    /// The number of the page of marks that lists this stream.
    pub fn page(&self) -> u8 {
        self.0[0]
    }
}

/// The key under which a newer announcement replaces an older one. Each variant stands for the
/// [`AnnouncementBody`] of the same name. Announcements are sent in this order, so that each
/// arrives after those needed to interpret it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    RouteCard,
    Page(ServerName, u8),
    PairSettings(ServerName),
    PairStatus(ServerName),
    Reads(ServerName),
    Heartbeat,
    Erase(ServerName),
    Erased(ServerName),
    FromNow(ServerName),
    Starts(ServerName),
}

impl Topic {
    /// The server that the topic is meant for, or `None` if it is for all.
    pub fn addressee(&self) -> Option<&ServerName> {
        match self {
            Self::RouteCard | Self::Heartbeat => None,
            Self::Page(to, _)
            | Self::PairSettings(to)
            | Self::PairStatus(to)
            | Self::Reads(to)
            | Self::Erase(to)
            | Self::Erased(to)
            | Self::FromNow(to)
            | Self::Starts(to) => Some(to),
        }
    }
}

/// Which servers the author reaches through others, and which relays may carry that traffic.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteCard {
    /// The author's present era.
    pub era: Era,
    /// Each relay, with the patterns of the author's streams that it may be sent.
    pub relays: BTreeMap<ServerName, Vec<Pattern>>,
    /// The other endpoints of the author's pairs.
    pub endpoints: BTreeSet<ServerName>,
}

/// The author's settings for one other endpoint, which on a link would be in its hello.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairSettings {
    /// The author's streams that the addressee may copy.
    pub read: Vec<Pattern>,
    /// The addressee's streams that the author wants a copy of.
    pub follow: Vec<Pattern>,
    /// The most record bytes that the author admits in one delta.
    pub max_delta: u64,
    /// The author's `link.expire_after` setting, in milliseconds.
    pub expire_after_ms: u64,
    /// The addressee's former keys, as the author knows them.
    pub former_keys: Vec<PublicKey>,
    /// The pages on which the author has marks. Any other page that is still in circulation is from
    /// before the author lost data.
    pub pages: BTreeSet<u8>,
}

/// How far a follower has committed one stream, as its announcements report it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyMark {
    /// The end of the follower's committed copy.
    pub mark: Mark,
    /// Whether the copy has forked from its host's history, and so takes no more runs.
    pub is_broken: bool,
}

/// The state of the author's copies of some of the addressee's streams.
pub type MarkPage = BTreeMap<StreamId, CopyMark>;

/// How far the deltas between two endpoints have come, in both directions. Deltas are counted in a
/// series that spans restarts, so the size does not grow with them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairStatus {
    /// The present series of the author's deltas for the addressee.
    pub series: Serial,
    /// The number of deltas in `series` whose outcomes the author has.
    pub settled: u64,
    /// The id of the last settled delta.
    pub last_settled: Option<DeltaId>,
    /// What the author has of the addressee's present series, and of any earlier one that a relay
    /// has been seen to store.
    pub admitted: BTreeMap<Serial, SeriesProgress>,
    /// The author's open request for data that it may have lost, with the request's serial.
    pub question: Option<(Serial, Question)>,
    /// The addressee's marks that are not in the author's history.
    pub diverged: BTreeMap<StreamId, Mark>,
}

/// How much of a series is on its host's disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeriesProgress {
    /// The host has every delta of the series through this number.
    pub through: u64,
    /// The id of the delta at `through`.
    pub last: Option<DeltaId>,
}

impl SeriesProgress {
    /// The value for a series of which the host takes no more. An origin that still has deltas in
    /// it begins another series.
    pub const TOMBSTONE: Self = Self { through: u64::MAX, last: None };
}

/// Where a host lets one follower's new copies begin, if they are to go without old records. No
/// other follower may skip history on the strength of this.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyStarts {
    /// The host's era. In any other, the places may be of another history.
    pub era: Era,
    /// For each stream that has old records, the place before the last run with any. A copy begins
    /// with that run, and hides its records.
    pub places: BTreeMap<StreamId, Place>,
    /// The streams with greater ids are left for a later announcement, and are not copied yet.
    pub through: StreamId,
}

/// A sign that the author is running.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Identifies the author's process: all heartbeats since one start have the same value, unless
    /// the author's wall clock has jumped against its monotonic clock.
    pub instance: Serial,
    /// The time on the author's monotonic clock. It exposes a relay that saves heartbeats and gives
    /// them out later.
    pub clock_ms: u64,
}

/// The content of an announcement. A server name in a variant is the addressee's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum AnnouncementBody {
    RouteCard(RouteCard),
    /// The author's marks for the streams whose ids start with this byte.
    Page(ServerName, u8, MarkPage),
    PairSettings(ServerName, PairSettings),
    PairStatus(ServerName, Box<PairStatus>),
    /// The addressee's streams that have lately been read at the author, and so must not expire as
    /// idle.
    Reads(ServerName, BTreeSet<StreamId>),
    Heartbeat(Heartbeat),
    /// The addressee's deltas that the author has trimmed or deleted, and that the addressee has
    /// yet to confirm as erased from the copies that it keeps.
    Erase(
        ServerName,
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<Erasure>,
    ),
    /// Repeats the list of the addressee's last `Erase` that the author has carried out.
    Erased(
        ServerName,
        #[serde(deserialize_with = "at_most::<{ limits::PAGE_MARKS }, _, _>")] Vec<Erasure>,
    ),
    /// Whether the author's new copies of the addressee's streams go without old records.
    FromNow(ServerName, bool),
    /// The author's answer to that wish of the addressee.
    Starts(ServerName, CopyStarts),
}

impl AnnouncementBody {
    pub fn topic(&self) -> Topic {
        match self {
            Self::RouteCard(_) => Topic::RouteCard,
            Self::Page(to, page, _) => Topic::Page(to.clone(), *page),
            Self::PairSettings(to, _) => Topic::PairSettings(to.clone()),
            Self::PairStatus(to, _) => Topic::PairStatus(to.clone()),
            Self::Reads(to, _) => Topic::Reads(to.clone()),
            Self::Heartbeat(_) => Topic::Heartbeat,
            Self::Erase(to, _) => Topic::Erase(to.clone()),
            Self::Erased(to, _) => Topic::Erased(to.clone()),
            Self::FromNow(to, _) => Topic::FromNow(to.clone()),
            Self::Starts(to, _) => Topic::Starts(to.clone()),
        }
    }
}

/// An encoded [`AnnouncementBody`], under its author's signature.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub author: ServerName,
    pub serial: Serial,
    /// The newest version of the wire protocol that its author speaks. Two servers that have no
    /// link negotiate nothing, so this is how a later release learns what it may send through a
    /// relay or in a bundle.
    speaks: u32,
    pub encoded: Bytes,
    signature: Signature,
}

/// The bytes that an announcement's author signs.
fn signed(author: &ServerName, serial: Serial, speaks: u32, encoded: &[u8]) -> Fields {
    let start = Fields::signed_as("tidepost 1 bulletin").text(author.as_str());
    start.number(serial.0).number(speaks.into()).hash(&Hash::of(encoded))
}

impl Announcement {
    pub fn sign(
        author: &ServerName,
        serial: Serial,
        body: &AnnouncementBody,
        key: &SecretKey,
    ) -> Self {
        Self::sign_speaking(VERSION, author, serial, body, key)
    }

    /// Signs an announcement that claims the version `speaks`.
    pub fn sign_speaking(
        speaks: u32,
        author: &ServerName,
        serial: Serial,
        body: &AnnouncementBody,
        key: &SecretKey,
    ) -> Self {
        let encoded = encode(body);
        let signature = key.sign(&signed(author, serial, speaks, &encoded));
        Self { author: author.clone(), serial, speaks, encoded, signature }
    }

    /// Whether the author's release knows erased deltas.
    pub fn knows_erasing(&self) -> bool {
        self.speaks >= ERASING_VERSION
    }

    pub fn verify(&self, key: &PublicKey) -> Result<(), BadSignature> {
        key.verify(&signed(&self.author, self.serial, self.speaks, &self.encoded), &self.signature)
    }

    /// Decodes the content. This does not check the signature: [`Self::verify`] does.
    pub fn body(&self) -> Result<AnnouncementBody, Malformed> {
        ensure(
            self.encoded.len() <= limits::ANNOUNCEMENT_BYTES,
            "a bulletin is longer than the limit of 1 MiB",
        )?;
        decode(&self.encoded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_from_a_later_release_is_read_and_no_relay_can_change_what_it_speaks() {
        let key = SecretKey::from_seed([1; 32]);
        let body = AnnouncementBody::RouteCard(RouteCard::default());
        let later = Announcement::sign_speaking(
            VERSION + 1,
            &"north".parse().unwrap(),
            Serial(1),
            &body,
            &key,
        );
        let read: Announcement = decode(&encode(&later)).unwrap();
        assert_eq!((read.verify(&key.public()), read.body()), (Ok(()), Ok(body)));
        assert_eq!(
            Announcement { speaks: VERSION, ..read }.verify(&key.public()),
            Err(BadSignature)
        );
    }
}
