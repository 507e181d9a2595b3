//! What a host, the server that orders a stream, tells an origin once it has trimmed or deleted
//! records that were submitted there.
//!
//! An origin keeps its deltas (writes) for a time after they have committed, in case the host loses
//! them. It may not follow their stream, and so has no other way to learn that they must go.

use serde::{Deserialize, Serialize};

use crate::base::id::DeltaId;
use crate::base::name::StreamName;

/// A host's statement that some of one origin's deltas for one stream are no longer wanted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erasure {
    pub stream: StreamName,
    /// The statement covers the stream's deltas in this delta's lane, up to and including it. A
    /// lane is the numbered deltas from one start of the origin.
    pub through: DeltaId,
}
