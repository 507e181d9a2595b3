//! What relays and bundles carry. Each item can be checked alone, and says where it belongs.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::announcement::{Era, Serial, StreamId};
use crate::base::codec::{at_most, encode};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::id::DeltaId;
use crate::base::limits;
use crate::base::name::ServerName;
use crate::data::applied::Placement;
use crate::data::outcome::SealedOutcomes;
use crate::data::proof::{CommitProof, Statement};
use crate::data::stream::{Life, Place};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EnvelopeKind {
    /// The bytes of a [`Batch`](crate::Batch).
    Deltas,
    /// An encoded [`EnvelopeOutcomes`].
    Outcomes,
    /// An encoded [`Answer`](crate::Answer). Its series is the serial of the question.
    Answer,
}

/// Parcels of one kind from one server to another, in one order.
///
/// A series numbers an origin's deltas for a host through all its lanes, so one number is a mark for them all. The
/// outcomes go back under the same numbers. An origin begins another series whenever a number could mean two things.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route {
    pub from: ServerName,
    pub to: ServerName,
    pub kind: EnvelopeKind,
    pub series: Serial,
}

/// Something of which a server can hold stretches.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    /// Its places count deltas.
    Envelopes(Route),
    History(ServerName, StreamId),
}

impl Subject {
    /// The server that signs its items.
    pub fn signer(&self) -> &ServerName {
        match self {
            Self::Envelopes(route) => &route.from,
            Self::History(host, _) => host,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvelopeHeader {
    pub route: Route,
    /// The host's, as far as the sender knew it. Deltas that were sent before a loss are not taken after it.
    pub era: Era,
    /// The parcel has the deltas after `start` and through `end`. Those through `floor` were settled when it left.
    pub floor: u64,
    pub start: u64,
    pub end: u64,
}

impl Statement {
    /// "This is what I send under this waybill."
    pub fn envelope(header: &EnvelopeHeader, body: &[u8]) -> Self {
        Self(Fields::hashed_in(Domain::Envelope).hash(&Hash::of(body)).bytes(&encode(header)).finish())
    }
}

/// The outcomes for one parcel of deltas. There are none if the host has lost them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvelopeOutcomes {
    pub last: DeltaId,
    #[serde(deserialize_with = "at_most::<{ limits::BATCH_DELTAS }, _, _>")]
    pub batches: Vec<SealedOutcomes>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub header: EnvelopeHeader,
    pub body: Bytes,
    pub word: CommitProof,
}

/// A committed run, with its notice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedRun {
    pub host: ServerName,
    /// The host's, as far as the sender knows it.
    pub era: Era,
    pub placement: Placement,
    /// The bytes of a [`Run`](crate::Run), and what the stream was before it.
    pub run: Bytes,
    pub life: Option<Life>,
    pub notice: CommitProof,
    pub skip: Option<Skip>,
}

/// The host's word that a copy at or after `from` may go on with this run. A relay cannot make a gap without it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skip {
    pub from: Place,
    /// The records through this version are gone.
    pub floor: u64,
    pub word: CommitProof,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Envelope(Box<Envelope>),
    Run(Box<CarriedRun>),
}

impl Item {
    /// The server that it says it is from.
    pub fn signer(&self) -> &ServerName {
        match self {
            Self::Envelope(envelope) => &envelope.header.route.from,
            Self::Run(run) => &run.host,
        }
    }
}
