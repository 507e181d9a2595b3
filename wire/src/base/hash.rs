//! BLAKE3 hashes, each taken in a domain of its own so that none can pass for another.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A BLAKE3 hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(pub(crate) [u8; 32]);

impl Hash {
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Its first bytes, for an id that need not be as long.
    #[doc(hidden)]
    pub fn start<const BYTES: usize>(&self) -> [u8; BYTES] {
        std::array::from_fn(|n| self.0[n])
    }

    /// The plain BLAKE3 of `bytes`. With nothing before them, large inputs hash fastest.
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

/// The first byte of what is hashed.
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

/// Fields laid end to end so that no two lists of them give the same bytes.
pub(crate) struct Fields(Vec<u8>);

impl Fields {
    pub(crate) fn hashed_in(domain: Domain) -> Self {
        let mut bytes = Vec::with_capacity(160);
        bytes.push(domain as u8);
        Self(bytes)
    }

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

    pub(crate) fn finish(self) -> Hash {
        Hash::of(&self.0)
    }
}
