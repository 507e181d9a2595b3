//! What a host checks before it commits a delta.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::stream::Incarnation;
use crate::base::hash::{Domain, Fields};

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

    pub fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

fn short(fields: Fields) -> [u8; 16] {
    fields.finish().start()
}

/// One write of a client that numbers its writes from 0 within each of its epochs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    id: [u8; 16],
    pub epoch: u64,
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

    /// What a repeat of this write has in common with it.
    #[doc(hidden)]
    pub fn key(&self) -> IdempotencyKey {
        IdempotencyKey(short(Fields::hashed_in(Domain::Producer).bytes(&self.id).number(self.epoch).number(self.seq)))
    }
}

/// Something that the host checks before it commits a delta.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Condition {
    /// Only on the stream that the origin knew, not on a later one of the same name.
    Incarnation(Incarnation),
    /// Only if no delta with this key has committed on the stream.
    Once(IdempotencyKey),
    /// Only if the stream ends exactly here. In the place of the incarnation, which is the start of the history hash
    /// after the create, may stand the start of the hash at that end. It then holds in that one history only.
    AtTail { incarnation: Incarnation, version: u64 },
    /// Only if it is this producer's next write.
    Producer(Producer),
    /// Only if these bytes sort after those of every delta that has committed on the stream with some.
    Sequence(Bytes),
    /// On the delete by which a host expires a stream: only if that still began at the index `since`, and
    /// has come no further than `through`. Otherwise there is nothing to do, and that is no rejection.
    Expired { since: u64, through: u64 },
}
