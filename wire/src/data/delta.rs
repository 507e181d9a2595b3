//! A delta: one atomic write to one stream, which creates, appends to, closes or deletes it.
//!
//! A delta is a head (the change and its preconditions) and a body of records. It is made at the
//! server where a client submits it, its origin, and never changes afterwards. The head keeps the
//! bytes that the origin encoded, so every server computes the same hash. Decoding checks only
//! sizes: the stream's host, the server that orders it, must call `check` before it trusts the
//! records.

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
    /// Creates the stream, and closes it too if `close` is set.
    Create {
        content_type: ContentType,
        close: bool,
        expiry: Option<Expiry>,
        apply: Option<ApplyName>,
    },
    /// Appends at least one record. With `create` a missing stream is created first, and with
    /// `close` the stream is closed afterwards.
    Append { content_type: ContentType, create: bool, close: bool },
    /// Closes the stream to further records.
    Close,
    /// Deletes the stream. Its name can be created again.
    Delete,
}

impl Change {
    /// Whether the change closes or deletes the stream, which takes more than the right to append.
    pub fn ends_stream(&self) -> bool {
        match self {
            Self::Create { close, .. } | Self::Append { close, .. } => *close,
            Self::Close | Self::Delete => true,
        }
    }

    /// The content type of the stream that the change creates if none exists, or `None` if the
    /// change never creates one.
    pub fn creates(&self) -> Option<&ContentType> {
        match self {
            Self::Create { content_type, .. } | Self::Append { content_type, create: true, .. } => {
                Some(content_type)
            }
            _ => None,
        }
    }
}

/// All of a delta but its records' bytes.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Head {
    change: Change,
    conditions: Vec<Condition>,
    framing: Framing,
    /// The number of records in the body.
    count: u32,
}

/// One atomic change: create, append, close or delete.
#[derive(Debug, Clone)]
pub struct Delta {
    head: Head,
    /// The head as its origin encoded it. These bytes are hashed, so the head is never encoded
    /// again.
    head_bytes: Bytes,
    records: Records,
    /// The delta's hash, computed on first use.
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

    /// The key by which the origin recognises a repeat of this delta: the idempotency key, or else
    /// one made from the producer's epoch and number.
    #[doc(hidden)]
    pub fn repeat_key(&self) -> Option<IdempotencyKey> {
        self.idempotency_key().or_else(|| self.producer().map(Producer::key))
    }

    /// The conditions that the client gave, without the incarnation that the origin adds.
    #[doc(hidden)]
    pub fn given_conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conditions().iter().filter(|condition| !matches!(condition, Condition::Incarnation(_)))
    }

    /// The hash of the change and of the conditions that the client gave. The host treats two
    /// deltas alike only if these agree.
    #[doc(hidden)]
    pub fn conditions_hash(&self) -> Hash {
        let given: Vec<_> = self.given_conditions().collect();
        Hash::of(&encode(&(self.change(), given)))
    }

    /// The hash of the head and the records, which the origin's signature and the history hash
    /// cover.
    pub fn hash(&self) -> Hash {
        *self.hash.get_or_init(|| {
            Fields::hashed_in(Domain::Delta)
                .bytes(&self.head_bytes)
                .hash(&self.records.hash())
                .finish()
        })
    }

    /// The hash that a repeat under the same idempotency key must share. It covers the records, and
    /// whether the delta ends the stream.
    #[doc(hidden)]
    pub fn content_hash(&self) -> Hash {
        Fields::hashed_in(Domain::Content)
            .hash(&self.records.hash())
            .number(self.change().ends_stream().into())
            .finish()
    }

    /// An upper bound on the bytes that the delta takes in an encoded run.
    #[doc(hidden)]
    pub fn size(&self) -> usize {
        let body =
            if self.records.is_erased() { size_of::<Hash>() } else { self.records.body().len() };
        self.head_bytes.len() + body + 8
    }

    /// Whether the parts of the head agree: the framing and count of the records suit the change,
    /// no kind of condition appears twice, and only a delete has an expiry's guard.
    #[doc(hidden)]
    pub fn is_coherent(&self) -> bool {
        let Head { change, conditions, framing, count } = &self.head;
        for (n, condition) in conditions.iter().enumerate() {
            let is_repeated = conditions[..n]
                .iter()
                .any(|earlier| discriminant(earlier) == discriminant(condition));
            let is_misplaced =
                matches!(condition, Condition::Expired { .. }) && *change != Change::Delete;
            if is_repeated || is_misplaced {
                return false;
            }
        }
        if *count == 0 {
            return !matches!(change, Change::Append { .. });
        }
        match change {
            Change::Create { content_type, .. } | Change::Append { content_type, .. } => {
                content_type.is_json() == (*framing == Framing::JsonArray)
            }
            Change::Close | Change::Delete => false,
        }
    }

    /// Validates a delta that came from another server. Returns the total bytes of its records.
    #[doc(hidden)]
    pub fn check(&self) -> Result<usize, RecordsError> {
        if self.is_coherent() { self.records.check() } else { Err(RecordsError::Mislabelled) }
    }

    /// Replaces the records by their hash, which leaves the delta's own hash unchanged. Returns
    /// whether there were any to erase.
    pub(crate) fn erase(&mut self) -> bool {
        let has_records = self.head.count > 0 && !self.records.is_erased();
        if has_records {
            self.records = Records::erased(self.head.framing, self.head.count, self.records.hash());
        }
        has_records
    }

    pub(crate) fn encode(&self, encoder: &mut Encoder) {
        encoder.put_bytes(&self.head_bytes);
        if self.records.is_erased() {
            encoder.put(&self.records.hash());
        } else {
            encoder.put_bytes(self.records.body());
        }
    }

    /// Reads one delta and checks its sizes. The records are not looked at. If `is_erased`, their
    /// hash stands in their place.
    pub(crate) fn decode(decoder: &mut Decoder<'_>, is_erased: bool) -> Result<Self, Malformed> {
        let head_bytes = decoder.take_bytes(limits::DELTA_HEAD_BYTES)?;
        let head: Head = decode(&head_bytes)?;
        ensure(head.count as usize <= limits::DELTA_RECORDS, "a delta has too many records")?;
        let records = if is_erased {
            ensure(head.count > 0, "an erased delta had no records")?;
            Records::erased(head.framing, head.count, decoder.take()?)
        } else {
            Records::unchecked(head.framing, head.count, decoder.take_bytes(limits::BODY_BYTES)?)
        };
        Ok(Self { head, head_bytes, records, hash: OnceLock::new() })
    }
}
