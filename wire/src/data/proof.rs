//! How a server signs statements about its data, and how others verify them.
//!
//! A stream's host, the server that orders it, states that a run of consecutive writes has
//! committed (a commit notice), and what became of each write in a batch (its outcomes). All the
//! statements of one transaction are the leaves of a Merkle tree whose root is signed once. Each
//! gets a [`CommitProof`] that verifies alone, so it can pass through servers that are not trusted.
//! Envelopes, which carry writes and replies through relays, are signed in the same way.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::applied::Placement;
use super::run::Run;
use super::stream::{Mark, Place, StreamState};
use crate::base::codec::encode;
use crate::base::hash::{Domain, Fields, Hash};
use crate::base::key::{BadSignature, PublicKey, SecretKey, Signature};
use crate::base::merkle::{Proof, Tree};
use crate::base::name::{ServerName, StreamName};

/// The hash of one claim that a host, or the sender of an envelope, signs.
#[derive(Debug, Clone, Copy)]
pub struct Statement(pub(crate) Hash);

impl Statement {
    /// A commit notice: the host has the stream on disk through `after`.
    ///
    /// The notice covers the stream's whole state, for a copy that lacks the stream's start. It
    /// also covers the run and its placement, so that whoever forwards the run can change nothing
    /// in it.
    pub fn notice(placement: &Placement, run: &Run, after: &StreamState) -> Self {
        Self(
            Fields::hashed_in(Domain::Notice)
                .hash(&run.leaf())
                .bytes(&encode(&(placement, after)))
                .finish(),
        )
    }

    /// A skip: the host has nothing of `stream` between `from` and the run that ends at `after`,
    /// and no record through the version `floor`.
    pub fn skip(stream: &StreamName, from: Place, after: &Mark, floor: u64) -> Self {
        Self(Fields::hashed_in(Domain::Skip).bytes(&encode(&(stream, from, after, floor))).finish())
    }

    /// The outcomes of one of `origin`'s batches, as they were encoded.
    pub fn outcomes(origin: &ServerName, encoded: &[u8]) -> Self {
        Self(Fields::hashed_in(Domain::Outcomes).text(origin.as_str()).bytes(encoded).finish())
    }
}

/// A signature over a Merkle root, with the proof that one statement is under that root.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitProof {
    signature: Signature,
    proof: Proof,
}

impl CommitProof {
    /// Signs all the statements with one signature, and returns a proof for each, in order.
    pub fn seal(host: &ServerName, key: &SecretKey, statements: &[Statement]) -> Vec<Self> {
        if statements.is_empty() {
            return Vec::new();
        }
        let tree = Tree::new(statements.iter().map(|statement| statement.0).collect());
        let signature = key.sign(&signed(host, &tree.root()));
        (0..statements.len()).map(|n| Self { signature, proof: tree.proof(n) }).collect()
    }
}

/// The bytes that `host` signs for a tree of statements.
fn signed(host: &ServerName, root: &Hash) -> Fields {
    Fields::signed_as("tidepost 1 commit").text(host.as_str()).hash(root)
}

/// Verifies one signer's proofs. It caches recent signatures, because consecutive proofs usually
/// share one.
#[derive(Debug)]
pub struct ProofVerifier {
    host: ServerName,
    /// The keys under which a proof is accepted.
    keys: Vec<PublicKey>,
    /// Roots with a signature that was found valid.
    checked: BTreeMap<Hash, Signature>,
    /// The most entries in `checked`.
    capacity: usize,
}

impl ProofVerifier {
    /// The number of valid signatures that are remembered by default.
    const CACHED: usize = 16;

    /// A verifier that accepts `host`'s signature under any of `keys`.
    pub fn new(host: ServerName, keys: &[PublicKey]) -> Self {
        Self { host, keys: keys.to_vec(), checked: BTreeMap::new(), capacity: Self::CACHED }
    }

    /// Remembers this many signatures, for proofs that do not come in the order of their signing.
    #[doc(hidden)]
    pub fn remembering(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Checks that `proof` shows the signer to have made `statement`.
    pub fn check(&mut self, statement: Statement, proof: &CommitProof) -> Result<(), BadSignature> {
        let root = proof.proof.root(statement.0);
        if self.checked.get(&root) == Some(&proof.signature) {
            return Ok(());
        }
        let fields = signed(&self.host, &root);
        if !self.keys.iter().any(|key| key.verify(&fields, &proof.signature).is_ok()) {
            return Err(BadSignature);
        }
        if self.checked.len() >= self.capacity {
            self.checked.clear();
        }
        self.checked.insert(root, proof.signature);
        Ok(())
    }
}
