//! The preconditions that a delta (a write) can carry, for deduplication and optimistic
//! concurrency.
//!
//! The server where the delta is submitted, its origin, signs them as part of the delta. The
//! stream's host, the server that orders it, evaluates them when it applies the delta. This module
//! only defines the values. Keys and producer names that clients choose are hashed to 16 bytes, so
//! they have a fixed size on the wire and on disk.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::stream::Incarnation;
use crate::base::hash::{Domain, Fields};
use crate::base::id::DeltaId;

/// The hash of a key that a client chose so that a repeat commits nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdempotencyKey([u8; 16]);

impl IdempotencyKey {
    /// The key for a whole request.
    pub fn new(key: &[u8]) -> Self {
        Self(short(Fields::hashed_in(Domain::IdempotencyKey).bytes(key)))
    }

    /// The key for record `number` of an input that a client named `key`.
    pub fn for_record(key: &[u8], number: u64) -> Self {
        Self(short(Fields::hashed_in(Domain::IdempotencyKey).bytes(key).number(number)))
    }

    /// The key under which the records of the dead letter `id` are submitted again, if it has none
    /// of its own. They then commit once, however often and wherever that is done.
    #[doc(hidden)]
    pub fn for_dead_letter(id: DeltaId) -> Self {
        Self::new(id.to_string().as_bytes())
    }

    pub fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

/// The first 16 bytes of the hash of `fields`.
fn short(fields: Fields) -> [u8; 16] {
    fields.finish().prefix()
}

/// One write of a client that numbers its writes from 0 within each of its epochs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    id: [u8; 16],
    /// The producer's epoch. A write in a higher epoch fences those in lower ones.
    pub epoch: u64,
    /// The write's number within its epoch, from 0.
    pub seq: u64,
}

impl Producer {
    pub fn new(id: &[u8], epoch: u64, seq: u64) -> Self {
        Self { id: short(Fields::hashed_in(Domain::Producer).bytes(id)), epoch, seq }
    }

    /// The hash of the name that the client chose.
    pub fn id(&self) -> &[u8; 16] {
        &self.id
    }

    /// The idempotency key that every repeat of this write shares.
    #[doc(hidden)]
    pub fn key(&self) -> IdempotencyKey {
        IdempotencyKey(short(
            Fields::hashed_in(Domain::Producer).bytes(&self.id).number(self.epoch).number(self.seq),
        ))
    }
}

/// A precondition that the host checks before it commits a delta.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Condition {
    /// The stream must be the incarnation that the origin knew, not a later one of the same name.
    Incarnation(Incarnation),
    /// No delta with this key may have committed on the stream.
    Once(IdempotencyKey),
    /// The stream must end exactly at this version of this incarnation.
    ///
    /// `incarnation` may instead hold the first 8 bytes of the history hash at that end. The
    /// condition then holds in that one history only.
    AtTail { incarnation: Incarnation, version: u64 },
    /// The delta must be this producer's next write.
    Producer(Producer),
    /// These bytes must sort after every sequence that has committed on the stream.
    Sequence(Bytes),
    /// The guard on the delete by which a host expires a stream: the stream must still have been
    /// created at the index `since`, and have no delta after the index `through`. Otherwise the
    /// delete does nothing, which is not a rejection.
    Expired { since: u64, through: u64 },
}
