//! The host's signed word: one seal over all the commit notices and outcomes of one transaction.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::applied::Placement;
use super::run::Run;
use super::stream::{Mark, Place, StreamState};
use crate::base::codec::encode;
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::key::{BadSignature, PublicKey, SecretKey, Signature};
use crate::base::merkle::{Proof, Tree};
use crate::base::name::{ServerName, StreamName};

/// One thing that a host vouches for, or the sender of a parcel.
#[derive(Debug, Clone, Copy)]
pub struct Statement(pub(crate) Hash);

impl Statement {
    /// A commit notice: "this stream is on my disk through here, with this hash". It covers what the stream
    /// then is, for a copy that lacks the stream's start. It covers all of the run that led there too, so that
    /// whoever passes that on can change nothing of it.
    pub fn notice(placement: &Placement, run: &Run, after: &StreamState) -> Self {
        Self(Fields::hashed_in(Domain::Notice).hash(&run.leaf()).bytes(&encode(&(placement, after))).finish())
    }

    /// "Of this stream I have nothing between this place and the run that ends at this mark, and no record through
    /// this version."
    pub fn skip(stream: &StreamName, from: Place, after: &Mark, floor: u64) -> Self {
        Self(Fields::hashed_in(Domain::Skip).bytes(&encode(&(stream, from, after, floor))).finish())
    }

    /// The outcomes of one of `origin`'s batches, as they were encoded.
    pub fn outcomes(origin: &ServerName, encoded: &[u8]) -> Self {
        Self(Fields::hashed_in(Domain::Outcomes).text(origin.as_str()).bytes(encoded).finish())
    }
}

/// The host's signature, with the proof that it covers one statement.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitProof {
    signature: Signature,
    proof: Proof,
}

impl CommitProof {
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
pub struct ProofVerifier {
    host: ServerName,
    keys: Vec<PublicKey>,
    checked: VecDeque<(Hash, Signature)>,
}

impl ProofVerifier {
    const REMEMBERED: usize = 8;

    /// It takes a word under any of these keys.
    pub fn new(host: ServerName, keys: &[PublicKey]) -> Self {
        Self { host, keys: keys.to_vec(), checked: VecDeque::new() }
    }

    pub fn check(&mut self, statement: Statement, word: &CommitProof) -> Result<(), BadSignature> {
        let seal = (word.proof.root(statement.0), word.signature);
        if !self.checked.contains(&seal) {
            let fields = signed(&self.host, &seal.0);
            self.keys.iter().find(|key| key.verify(&fields, &seal.1).is_ok()).ok_or(BadSignature)?;
            self.checked.truncate(Self::REMEMBERED - 1);
            self.checked.push_front(seal);
        }
        Ok(())
    }
}
