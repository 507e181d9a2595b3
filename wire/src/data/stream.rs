//! The state of a stream at one point in its history, and the rule by which a delta (a write)
//! advances it.
//!
//! A stream's name can be created and deleted many times; each lifetime is an incarnation. The
//! history and its hash chain go on through all of them. The server that orders the stream (its
//! host) and every server that copies it compute the same [`StreamState`] from the same deltas, and
//! the host signs it, so the rule in `advance` is part of the wire format. Nothing here checks that
//! a delta is allowed: the host has decided that before.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::content_type::ContentType;
use super::delta::{Change, Delta};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::id::Timestamp;
use crate::base::name::{ApplyName, StreamRef};

/// A point in the history of one stream name. Later points compare greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// The `index` of the latest create or delete.
    pub since: u64,
    /// The number of records since the latest create or delete.
    pub version: u64,
    /// The number of deltas committed under this name, through all its deletes and creates.
    pub index: u64,
}

impl Place {
    /// A place after all others.
    pub const END: Self = Self { since: u64::MAX, version: u64::MAX, index: u64::MAX };

    /// The place after this many deltas in a sequence that has no versions or incarnations, such as
    /// an origin's deltas on their way through a relay.
    #[doc(hidden)]
    pub fn after(deltas: u64) -> Self {
        Self { index: deltas, ..Self::default() }
    }
}

/// A place, with the hash of all history up to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub place: Place,
    pub hash: Hash,
}

/// The id of one lifetime of a stream, which tells it from earlier and later streams of the same
/// name. It is the first 8 bytes of the history hash after the delta that created the stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation(#[serde(with = "postcard::fixint::be")] pub u64);

/// The end of a stream, as it is reported to a writer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tail {
    pub incarnation: Incarnation,
    /// The version of the last record, or 0 if there is none.
    pub version: u64,
    pub closed: bool,
}

/// When a stream's host deletes the stream by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expiry {
    /// Once the stream has been neither written nor read for this long.
    Idle { seconds: u64 },
    /// At this time on the host's clock.
    At(Timestamp),
}

impl Expiry {
    /// The time at which a stream that was last used at `time` expires.
    pub fn deadline(self, time: Timestamp) -> Timestamp {
        match self {
            Self::Idle { seconds } => time.after(Duration::from_secs(seconds)),
            Self::At(deadline) => deadline,
        }
    }
}

/// The properties that a stream has between its create and its delete.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Life {
    pub incarnation: Incarnation,
    pub content_type: ContentType,
    /// Whether the stream takes no more records.
    pub closed: bool,
    pub expiry: Option<Expiry>,
    /// The embedding program's rules that validate the stream's records and keep state from them.
    pub apply: Option<ApplyName>,
}

/// The result of a stream name's history so far.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamState {
    /// The end of the history.
    pub mark: Mark,
    /// The live stream. Absent before the first create and after a delete.
    pub life: Option<Life>,
}

impl StreamState {
    /// The state before any history.
    pub fn start(stream: &StreamRef) -> Self {
        let hash = Fields::hashed_in(Domain::HistoryStart)
            .text(stream.name.as_str())
            .text(stream.host.as_str())
            .finish();
        Self { mark: Mark { place: Place::default(), hash }, life: None }
    }

    /// The stream's end, or `None` if the stream does not exist.
    pub fn tail(&self) -> Option<Tail> {
        let life = self.life.as_ref()?;
        Some(Tail {
            incarnation: life.incarnation,
            version: self.mark.place.version,
            closed: life.closed,
        })
    }

    /// Moves past a delta that the host has accepted. `hash` is the history hash after that delta.
    /// Nothing is validated here.
    pub(crate) fn advance(&mut self, delta: &Delta, hash: Hash) {
        let index = self.mark.place.index + 1;
        let fresh = Place { since: index, version: 0, index };
        self.mark = Mark { place: Place { index, ..self.mark.place }, hash };
        if *delta.change() == Change::Delete {
            self.mark.place = fresh;
            self.life = None;
        } else if let (None, Some(content_type)) = (&self.life, delta.change().creates()) {
            let incarnation = Incarnation(u64::from_be_bytes(hash.prefix()));
            let (expiry, apply) = match delta.change() {
                Change::Create { expiry, apply, .. } => (*expiry, apply.clone()),
                _ => (None, None),
            };
            self.life = Some(Life {
                incarnation,
                content_type: content_type.clone(),
                closed: false,
                expiry,
                apply,
            });
            self.mark.place = fresh;
        }
        if let Some(life) = &mut self.life {
            self.mark.place.version += u64::from(delta.records().count());
            life.closed |= delta.change().ends_stream();
        }
    }
}
