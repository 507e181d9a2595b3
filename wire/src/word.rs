//! The host's signed word: one seal over all the commit notices and outcomes of one transaction.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::hash::{Domain, Fields};
use crate::merkle::{Proof, Tree};
use crate::{BadSignature, Hash, PublicKey, SecretKey, ServerName, Signature, StreamName, StreamState, encode};

/// One thing that a host vouches for.
#[derive(Debug, Clone, Copy)]
pub struct Statement(Hash);

impl Statement {
    /// A commit notice: "this stream is on my disk through here, with this hash". It covers what the stream
    /// then is, for a copy that lacks the stream's start.
    pub fn notice(stream: &StreamName, StreamState { mark, life }: &StreamState) -> Self {
        let fields = Fields::hashed_in(Domain::Notice).text(stream.as_str());
        Self(
            fields
                .number(mark.place.since)
                .number(mark.place.version)
                .number(mark.place.index)
                .hash(&mark.hash)
                .bytes(&encode(life))
                .finish(),
        )
    }

    /// The outcomes of one of `origin`'s batches, as they were encoded.
    pub fn outcomes(origin: &ServerName, encoded: &[u8]) -> Self {
        Self(Fields::hashed_in(Domain::Outcomes).text(origin.as_str()).bytes(encoded).finish())
    }
}

/// The host's signature, with the proof that it covers one statement.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostWord {
    signature: Signature,
    proof: Proof,
}

impl HostWord {
    /// Signs once, and gives the word for each statement in turn.
    pub fn seal(host: &ServerName, key: &SecretKey, statements: &[Statement]) -> Vec<Self> {
        if statements.is_empty() {
            return Vec::new();
        }
        let tree = Tree::new(statements.iter().map(|statement| statement.0).collect());
        let signature = key.sign(&signed(host, &tree.root()));
        (0..statements.len()).map(|n| Self { signature, proof: tree.proof(n) }).collect()
    }
}

fn signed(host: &ServerName, root: &Hash) -> Fields {
    Fields::signed_as("tidepost 1 commit").text(host.as_str()).hash(root)
}

/// Checks one host's words, and each seal only once while its words keep coming.
#[derive(Debug)]
pub struct WordChecker {
    host: ServerName,
    key: PublicKey,
    checked: VecDeque<(Hash, Signature)>,
}

impl WordChecker {
    const REMEMBERED: usize = 8;

    pub fn new(host: ServerName, key: PublicKey) -> Self {
        Self { host, key, checked: VecDeque::new() }
    }

    pub fn check(&mut self, statement: Statement, word: &HostWord) -> Result<(), BadSignature> {
        let seal = (word.proof.root(statement.0), word.signature);
        if !self.checked.contains(&seal) {
            self.key.verify(&signed(&self.host, &seal.0), &seal.1)?;
            self.checked.truncate(Self::REMEMBERED - 1);
            self.checked.push_front(seal);
        }
        Ok(())
    }
}
