//! How far a stream's history has come, and what the stream is at that point.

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
    /// The index of the latest create or delete.
    pub since: u64,
    /// Records since then.
    pub version: u64,
    /// Deltas committed under this name, through all its deletes and creates.
    pub index: u64,
}

impl Place {
    /// After all others.
    pub const END: Self = Self { since: u64::MAX, version: u64::MAX, index: u64::MAX };

    /// The point after this many deltas of something that only counts them.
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

/// Tells a stream from earlier and later ones of the same name: the start of the history hash after
/// the delta that created it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation(#[serde(with = "postcard::fixint::be")] pub u64);

/// The end of a stream, as a writer is told it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tail {
    pub incarnation: Incarnation,
    pub version: u64,
    pub closed: bool,
}

/// When a stream's host deletes it unasked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expiry {
    /// Once it has been neither written nor read for this long.
    Idle { seconds: u64 },
    /// At this time on the host's clock.
    At(Timestamp),
}

impl Expiry {
    /// For a stream that was last used at `time`.
    pub fn deadline(self, time: Timestamp) -> Timestamp {
        match self {
            Self::Idle { seconds } => time.after(Duration::from_secs(seconds)),
            Self::At(deadline) => deadline,
        }
    }
}

/// What a stream has between its create and its delete.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Life {
    pub incarnation: Incarnation,
    pub content_type: ContentType,
    pub closed: bool,
    pub expiry: Option<Expiry>,
    /// What judges its records and keeps state from them, besides the append log.
    pub apply: Option<ApplyName>,
}

/// The result of a stream name's history so far.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamState {
    pub mark: Mark,
    /// Absent before the first create and after a delete.
    pub life: Option<Life>,
}

impl StreamState {
    /// The state before any history.
    pub fn start(stream: &StreamRef) -> Self {
        let hash =
            Fields::hashed_in(Domain::HistoryStart).text(stream.name.as_str()).text(stream.host.as_str()).finish();
        Self { mark: Mark { place: Place::default(), hash }, life: None }
    }

    pub fn tail(&self) -> Option<Tail> {
        let life = self.life.as_ref()?;
        Some(Tail { incarnation: life.incarnation, version: self.mark.place.version, closed: life.closed })
    }

    /// Takes in a delta that the host accepted, with the history hash after it. It judges nothing.
    pub(crate) fn advance(&mut self, delta: &Delta, hash: Hash) {
        let index = self.mark.place.index + 1;
        let fresh = Place { since: index, version: 0, index };
        self.mark = Mark { place: Place { index, ..self.mark.place }, hash };
        if *delta.change() == Change::Delete {
            (self.mark.place, self.life) = (fresh, None);
        } else if let (None, Some(content_type)) = (&self.life, delta.change().creates()) {
            let incarnation = Incarnation(u64::from_be_bytes(hash.start()));
            let (expiry, apply) = match delta.change() {
                Change::Create { expiry, apply, .. } => (*expiry, apply.clone()),
                _ => (None, None),
            };
            self.life = Some(Life { incarnation, content_type: content_type.clone(), closed: false, expiry, apply });
            self.mark.place = fresh;
        }
        if let Some(life) = &mut self.life {
            self.mark.place.version += u64::from(delta.records().count());
            life.closed |= delta.change().ends_stream();
        }
    }
}
