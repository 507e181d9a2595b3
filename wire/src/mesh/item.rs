//! The items that relays and bundle files carry between servers that have no direct link.
//!
//! An item is an envelope or a run. An envelope is addressed from one server to another, and holds
//! deltas (writes) for their host, the server that orders their streams, or a reply. A run is
//! consecutive committed deltas of one stream, which any server that copies the stream may use.
//! Each item is signed by its author and says where it belongs, so every hop can verify it alone
//! and items may arrive in any order. This module defines the values; the replicator verifies,
//! stores and forwards them.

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

/// What the body of an envelope holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EnvelopeKind {
    /// An encoded [`Batch`](crate::Batch).
    Deltas,
    /// An encoded [`EnvelopeOutcomes`].
    Outcomes,
    /// An encoded [`Answer`](crate::Answer). Its series is the serial of the question.
    Answer,
}

/// One ordered sequence of envelopes of one kind, from one server to another.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route {
    pub from: ServerName,
    pub to: ServerName,
    pub kind: EnvelopeKind,
    /// The id of the numbering that the envelopes use.
    ///
    /// A series numbers an origin's deltas for a host through all its restarts, so one number says
    /// how far they have come. The outcomes go back under the same numbers. An origin begins
    /// another series whenever a number could otherwise mean two things.
    pub series: Serial,
}

/// A sequence of items, of which a server can store some ranges.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    /// The envelopes of one route. Its places count deltas.
    Envelopes(Route),
    /// The committed runs of one stream, given by its host and the hash of its name.
    History(ServerName, StreamId),
}

impl Subject {
    /// The server that signs this subject's items.
    pub fn signer(&self) -> &ServerName {
        match self {
            Self::Envelopes(route) => &route.from,
            Self::History(host, _) => host,
        }
    }
}

/// An envelope's address, and its position in its route.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvelopeHeader {
    pub route: Route,
    /// For deltas, the host's era as far as the sender knew it. A host changes its era after a
    /// loss, and so refuses deltas that were sent before the loss.
    pub era: Era,
    /// For deltas, the number in the series through which the sender had the outcomes when the
    /// envelope left.
    pub floor: u64,
    /// The envelope covers the deltas after this number in the series.
    pub start: u64,
    /// The number in the series of the last delta that the envelope covers.
    pub end: u64,
}

impl Statement {
    /// The statement that a sender signs for an envelope with this header and body.
    pub fn envelope(header: &EnvelopeHeader, body: &[u8]) -> Self {
        Self(
            Fields::hashed_in(Domain::Envelope)
                .hash(&Hash::of(body))
                .bytes(&encode(header))
                .finish(),
        )
    }
}

/// The outcomes for one envelope of deltas.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvelopeOutcomes {
    /// The id of the last delta in that envelope.
    pub last: DeltaId,
    /// The signed outcomes. Empty if the host has lost them.
    #[serde(deserialize_with = "at_most::<{ limits::BATCH_DELTAS }, _, _>")]
    pub batches: Vec<SealedOutcomes>,
}

/// A signed body on its way from one server to another.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub header: EnvelopeHeader,
    /// An encoded value of the kind that the header's route names.
    pub body: Bytes,
    /// The sender's signature over the header and the body.
    pub proof: CommitProof,
}

/// A committed run of one stream's deltas, with everything needed to verify it alone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CarriedRun {
    pub host: ServerName,
    /// The host's era, as far as the sender knows it. No signature covers this field.
    pub era: Era,
    pub placement: Placement,
    /// An encoded [`Run`](crate::Run).
    pub run: Bytes,
    /// What the stream was before the run.
    pub life: Option<Life>,
    /// The host's signature that the run has committed.
    pub notice: CommitProof,
    /// Present if the host no longer has the history just before the run.
    pub skip: Option<Skip>,
}

/// The host's signed permission for a copy to jump over missing history to a run. A relay cannot
/// make a gap without one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skip {
    /// A copy that ends at or after this place may go on with the run.
    pub from: Place,
    /// The records through this version are gone.
    pub floor: u64,
    /// The host's signature over [`Statement::skip`].
    pub proof: CommitProof,
}

/// The unit that a relay stores and forwards.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Envelope(Box<Envelope>),
    Run(Box<CarriedRun>),
}

impl Item {
    /// The server that the item claims to be from. No signature is checked.
    pub fn signer(&self) -> &ServerName {
        match self {
            Self::Envelope(envelope) => &envelope.header.route.from,
            Self::Run(run) => &run.host,
        }
    }
}
