//! BLAKE3 hashes, and the builder for the bytes that are hashed or signed.
//!
//! Each kind of hash starts with its own [`Domain`] byte, and each kind of signature with its own
//! context string, so none can pass for another. Streams' histories store these hashes for ever:
//! the domain numbers and the layout of [`Fields`] must never change.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A BLAKE3 hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(pub(crate) [u8; 32]);

impl Hash {
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The first `BYTES` bytes of the hash, for an id that need not be as long. `BYTES` is at most
    /// 32.
    #[doc(hidden)]
    pub fn prefix<const BYTES: usize>(&self) -> [u8; BYTES] {
        const { assert!(BYTES <= 32, "a hash has 32 bytes") };
        std::array::from_fn(|n| self.0[n])
    }

    /// The plain BLAKE3 hash of `bytes`, with no domain. Large inputs hash fastest with no prefix.
    pub fn of(bytes: &[u8]) -> Self {
        Self(*blake3::hash(bytes).as_bytes())
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&data_encoding::HEXLOWER.encode(&self.0))
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&data_encoding::HEXLOWER.encode(&self.0[..6]))
    }
}

/// The first byte of a hash's input, which says what kind of thing is hashed. docs/wire-format.md
/// gives the rest of each input.
#[derive(Clone, Copy)]
pub(crate) enum Domain {
    Delta = 1,
    Run = 2,
    MerkleNode = 3,
    HistoryStart = 4,
    History = 5,
    Notice = 6,
    Outcomes = 7,
    IdempotencyKey = 8,
    Content = 9,
    Producer = 10,
    Envelope = 11,
    Skip = 12,
    StreamId = 13,
    Invite = 14,
}

/// The input of a hash or a signature. Each field has a fixed width or a length prefix, so two
/// different lists of the same kinds of field never give the same bytes.
pub(crate) struct Fields(Vec<u8>);

impl Fields {
    /// Starts the input of a hash.
    pub(crate) fn hashed_in(domain: Domain) -> Self {
        let mut bytes = Vec::with_capacity(160);
        bytes.push(domain as u8);
        Self(bytes)
    }

    /// Starts the input of a signature. `context` names the kind of thing that is signed.
    pub(crate) fn signed_as(context: &str) -> Self {
        Self(Vec::with_capacity(160)).text(context)
    }

    pub(crate) fn number(mut self, number: u64) -> Self {
        self.0.extend_from_slice(&number.to_be_bytes());
        self
    }

    pub(crate) fn hash(mut self, hash: &Hash) -> Self {
        self.0.extend_from_slice(&hash.0);
        self
    }

    pub(crate) fn bytes(self, bytes: &[u8]) -> Self {
        let mut fields = self.number(bytes.len() as u64);
        fields.0.extend_from_slice(bytes);
        fields
    }

    pub(crate) fn text(self, text: &str) -> Self {
        self.bytes(text.as_bytes())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Hashes the fields.
    pub(crate) fn finish(self) -> Hash {
        Hash::of(&self.0)
    }
}
