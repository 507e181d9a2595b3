//! One atomic change to a stream.

use std::mem::discriminant;
use std::sync::OnceLock;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::condition::{Condition, IdempotencyKey, Producer};
use super::content_type::ContentType;
use super::records::{Framing, Records, RecordsError};
use super::stream::Expiry;
use crate::base::codec::{Decoder, Encoder, Malformed, decode, encode, ensure};
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::limits;
use crate::base::name::ApplyName;

/// What a delta does. Its records, if it has any, are appended after a create and before a close.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Change {
    Create { content_type: ContentType, close: bool, expiry: Option<Expiry>, apply: Option<ApplyName> },
    Append { content_type: ContentType, create: bool, close: bool },
    Close,
    Delete,
}

impl Change {
    /// Whether it closes or deletes, which takes more than the right to append.
    pub fn ends_stream(&self) -> bool {
        match self {
            Self::Create { close, .. } | Self::Append { close, .. } => *close,
            Self::Close | Self::Delete => true,
        }
    }

    /// The type of the stream that it makes if there is none.
    pub fn creates(&self) -> Option<&ContentType> {
        match self {
            Self::Create { content_type, .. } | Self::Append { content_type, create: true, .. } => Some(content_type),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Head {
    change: Change,
    conditions: Vec<Condition>,
    framing: Framing,
    count: u32,
}

/// One atomic change: create, append, close or delete.
#[derive(Debug, Clone)]
pub struct Delta {
    head: Head,
    /// The head as its origin encoded it: these are the bytes that are hashed.
    head_bytes: Bytes,
    records: Records,
    hash: OnceLock<Hash>,
}

impl Delta {
    pub fn new(change: Change, conditions: Vec<Condition>, records: Records) -> Self {
        let head = Head { change, conditions, framing: records.framing(), count: records.count() };
        Self { head_bytes: encode(&head), head, records, hash: OnceLock::new() }
    }

    pub fn change(&self) -> &Change {
        &self.head.change
    }

    pub fn conditions(&self) -> &[Condition] {
        &self.head.conditions
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn idempotency_key(&self) -> Option<IdempotencyKey> {
        self.head.conditions.iter().find_map(|condition| match condition {
            Condition::Once(key) => Some(*key),
            _ => None,
        })
    }

    pub fn producer(&self) -> Option<&Producer> {
        self.head.conditions.iter().find_map(|condition| match condition {
            Condition::Producer(producer) => Some(producer),
            _ => None,
        })
    }

    pub fn sequence(&self) -> Option<&Bytes> {
        self.head.conditions.iter().find_map(|condition| match condition {
            Condition::Sequence(sequence) => Some(sequence),
            _ => None,
        })
    }

    /// The key by which its origin knows a repeat of it: its own, or its producer's number.
    #[doc(hidden)]
    pub fn repeat_key(&self) -> Option<IdempotencyKey> {
        self.idempotency_key().or_else(|| self.producer().map(Producer::key))
    }

    /// Its conditions, without the one by which its origin ties it to an incarnation.
    #[doc(hidden)]
    pub fn given_conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conditions().iter().filter(|condition| !matches!(condition, Condition::Incarnation(_)))
    }

    /// Its change and the conditions that its client gave. The host treats two deltas alike only if these agree.
    #[doc(hidden)]
    pub fn terms(&self) -> Hash {
        let given: Vec<_> = self.given_conditions().collect();
        Hash::of(&encode(&(self.change(), given)))
    }

    pub fn hash(&self) -> Hash {
        *self.hash.get_or_init(|| {
            Fields::hashed_in(Domain::Delta).bytes(&self.head_bytes).hash(&self.records.hash()).finish()
        })
    }

    /// What a repeat under the same idempotency key must have in common with it.
    #[doc(hidden)]
    pub fn content(&self) -> Hash {
        Fields::hashed_in(Domain::Content)
            .hash(&self.records.hash())
            .number(self.change().ends_stream().into())
            .finish()
    }

    /// At least the bytes that it takes in a run.
    #[doc(hidden)]
    pub fn size(&self) -> usize {
        self.head_bytes.len() + self.records.body().len() + 8
    }

    /// Whether its records, if it has any, are of the kind that its change calls for, and its conditions
    /// suit that change and are each of another kind.
    #[doc(hidden)]
    pub fn is_coherent(&self) -> bool {
        let Head { change, conditions, framing, count } = &self.head;
        let is_amiss = |(n, condition): (usize, &Condition)| {
            conditions[..n].iter().any(|earlier| discriminant(earlier) == discriminant(condition))
                || (matches!(condition, Condition::Expired { .. }) && *change != Change::Delete)
        };
        match change {
            _ if conditions.iter().enumerate().any(is_amiss) => false,
            Change::Append { .. } if *count == 0 => false,
            _ if *count == 0 => true,
            Change::Create { content_type, .. } | Change::Append { content_type, .. } => {
                content_type.is_json() == (*framing == Framing::JsonArray)
            }
            Change::Close | Change::Delete => false,
        }
    }

    /// Checks a delta that came from another server, and gives the record bytes that it holds.
    #[doc(hidden)]
    pub fn check(&self) -> Result<usize, RecordsError> {
        if self.is_coherent() { self.records.check() } else { Err(RecordsError::Mislabelled) }
    }

    pub(crate) fn encode(&self, encoder: &mut Encoder) {
        encoder.put_bytes(&self.head_bytes);
        encoder.put_bytes(self.records.body());
    }

    pub(crate) fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let head_bytes = decoder.take_bytes(limits::DELTA_HEAD_BYTES)?;
        let head: Head = decode(&head_bytes)?;
        ensure(head.count as usize <= limits::DELTA_RECORDS, "a delta has too many records")?;
        let records = Records::unchecked(head.framing, head.count, decoder.take_bytes(limits::BODY_BYTES)?);
        Ok(Self { head, head_bytes, records, hash: OnceLock::new() })
    }
}
