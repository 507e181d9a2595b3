//! A batch: consecutive deltas (writes) under one signature. The server that accepted them from
//! clients, their origin, sends the batch to their host, the server that orders their streams.
//!
//! Neighbouring deltas for the same stream are grouped into runs. The signature, called the seal,
//! covers the header and the Merkle root of the runs, so a server that copies one stream can verify
//! one run without seeing the others. A batch is encoded once, and those same bytes are stored and
//! sent. It always has at least one run, and its deltas have consecutive numbers in one lane, which
//! is the origin's sequence for that host since it started.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::run::{Run, Slot};
use crate::base::codec::{Decoder, Encoder, Malformed, ensure};
use crate::base::hash::{Fields, Hash};
use crate::base::id::{DeltaId, LaneId};
use crate::base::key::{BadSignature, PublicKey, SecretKey, Signature};
use crate::base::limits;
use crate::base::merkle::{Proof, Tree};
use crate::base::name::{ServerName, StreamName};

/// The room that is reserved for a batch's header and signature, so that encoding allocates once.
const HEADER_BYTES: usize = 640;

/// The fields that a seal covers besides the runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchHeader {
    /// The server that accepted and signed the deltas.
    pub origin: ServerName,
    /// The server that orders the streams to which the deltas go.
    pub host: ServerName,
    pub lane: LaneId,
    /// In a lane's first batch, the last delta of the lane before it, which the host finishes
    /// first.
    pub follows: Option<DeltaId>,
    /// The highest Lamport stamp that the origin had seen.
    pub lamport: u64,
}

impl BatchHeader {
    /// The bytes that the origin signs, given the Merkle root of the runs.
    fn signed(&self, root: &Hash) -> Fields {
        let follows = self.follows.unwrap_or(LaneId(0).delta(0));
        Fields::signed_as("tidepost 1 deltas")
            .text(self.origin.as_str())
            .text(self.host.as_str())
            .number(self.lane.0)
            .number(follows.lane.0)
            .number(follows.number)
            .number(self.lamport)
            .hash(root)
    }
}

/// The proof that an origin sealed one run, which reveals nothing of the batch's other runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authorship {
    /// The batch header's `follows`.
    follows: Option<DeltaId>,
    /// The batch header's `lamport`.
    lamport: u64,
    signature: Signature,
    /// The path from the run to the batch's Merkle root.
    proof: Proof,
}

impl Authorship {
    /// Checks that `key` sealed `run` in a batch with this origin, host and lane.
    pub(crate) fn verify(
        &self,
        key: &PublicKey,
        origin: &ServerName,
        host: &ServerName,
        lane: LaneId,
        run: &Run,
    ) -> Result<(), BadSignature> {
        let header = BatchHeader {
            origin: origin.clone(),
            host: host.clone(),
            lane,
            follows: self.follows,
            lamport: self.lamport,
        };
        key.verify(&header.signed(&self.proof.root(run.leaf())), &self.signature)
    }
}

/// Runs that cover consecutive numbers of one lane, both decoded and encoded.
#[derive(Debug, Clone)]
pub struct Batch {
    header: BatchHeader,
    /// The origin's seal. Absent when the origin is the host, whose commit notice signs the same
    /// deltas.
    signature: Option<Signature>,
    /// The runs, in lane order. Never empty.
    runs: Vec<Run>,
    /// For each run, where its encoding lies in `bytes`.
    ranges: Vec<Range<usize>>,
    bytes: Bytes,
}

impl Batch {
    /// Signs and encodes `runs`. A batch whose origin is its host gets no signature.
    ///
    /// Panics if there is no run.
    pub fn seal(header: BatchHeader, runs: Vec<Run>, key: &SecretKey) -> Self {
        assert!(!runs.is_empty(), "a batch has at least one run");
        let signature = if header.origin == header.host {
            None
        } else {
            Some(key.sign(&header.signed(&tree(&runs).root())))
        };
        Self::encode(header, signature, runs)
    }

    fn encode(header: BatchHeader, signature: Option<Signature>, runs: Vec<Run>) -> Self {
        let mut encoder =
            Encoder::with_capacity(runs.iter().map(Run::size).sum::<usize>() + HEADER_BYTES);
        encoder.put(&(&header, signature, runs.len()));
        let mut ranges = Vec::with_capacity(runs.len());
        for run in &runs {
            let start = encoder.len();
            run.encode(&mut encoder);
            ranges.push(start..encoder.len());
        }
        Self { header, signature, runs, ranges, bytes: encoder.finish() }
    }

    /// Merges consecutive batches of one lane into one, under a new seal.
    ///
    /// Panics if there is no batch.
    pub fn merge(batches: Vec<Self>, key: &SecretKey) -> Self {
        assert!(!batches.is_empty(), "there is a batch to gather");
        let lamport = batches.iter().map(|batch| batch.header.lamport).max().unwrap_or(0);
        let header = BatchHeader { lamport, ..batches[0].header.clone() };
        let mut runs = Vec::<Run>::new();
        for mut run in batches.into_iter().flat_map(|batch| batch.runs) {
            match runs.last_mut().filter(|last| last.continues_with(&run.stream, &run.slots[0])) {
                Some(last) => last.slots.append(&mut run.slots),
                None => runs.push(run),
            }
        }
        Self::seal(header, runs, key)
    }

    /// The batch under the same seal, without the records of the deltas that are `chosen` by their
    /// stream and lane number. It is `None` if that would remove no record.
    pub fn erased(mut self, chosen: impl Fn(&StreamName, u64) -> bool) -> Option<Self> {
        let mut has_erased = false;
        for run in &mut self.runs {
            let stream = run.stream.clone();
            has_erased |= run.erase(|number| chosen(&stream, number));
        }
        has_erased.then(|| Self::encode(self.header, self.signature, self.runs))
    }

    /// Decodes a batch and checks its shape and limits. [`Batch::verify`] checks its seal.
    pub fn from_bytes(bytes: Bytes) -> Result<Self, Malformed> {
        ensure(bytes.len() <= limits::BATCH_BYTES, "a batch is too large")?;
        let mut decoder = Decoder::new(&bytes);
        let (header, signature): (BatchHeader, _) = decoder.take()?;
        ensure(header.lamport < limits::LAMPORT, "a Lamport stamp is absurd")?;
        let mut runs = Vec::<Run>::new();
        let mut ranges = Vec::new();
        let mut room = limits::BATCH_DELTAS;
        for _ in 0..decoder.take_count(limits::BATCH_RUNS)? {
            let start = decoder.at();
            let run = Run::decode(&mut decoder, room)?;
            ensure(
                runs.last().is_none_or(|before| before.last() + 1 == run.first),
                "a batch skips a number",
            )?;
            ensure(
                !run.slots.iter().any(|slot| matches!(slot, Slot::Withheld(_))),
                "a batch withholds a delta",
            )?;
            room -= run.slots.len();
            runs.push(run);
            ranges.push(start..decoder.at());
        }
        decoder.finish()?;
        ensure(!runs.is_empty(), "a batch is empty")?;
        Ok(Self { header, signature, runs, ranges, bytes })
    }

    /// Checks the origin's seal. A batch that has none fails.
    pub fn verify(&self, origin_key: &PublicKey) -> Result<(), BadSignature> {
        origin_key.verify(
            &self.header.signed(&tree(&self.runs).root()),
            &self.signature.ok_or(BadSignature)?,
        )
    }

    /// For each run, the proof of its origin that a follower checks. All are `None` if the batch
    /// has no seal.
    pub fn authorships(&self) -> Vec<Option<Authorship>> {
        let Some(signature) = self.signature else {
            return vec![None; self.runs.len()];
        };
        let tree = tree(&self.runs);
        let BatchHeader { follows, lamport, .. } = &self.header;
        (0..self.runs.len())
            .map(|n| {
                Some(Authorship {
                    follows: *follows,
                    lamport: *lamport,
                    signature,
                    proof: tree.proof(n),
                })
            })
            .collect()
    }

    /// The Merkle root of the runs, which identifies all the deltas with their streams and numbers.
    pub fn digest(&self) -> Hash {
        tree(&self.runs).root()
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// Where run `n` lies in [`Batch::bytes`].
    pub fn range_of(&self, n: usize) -> Range<usize> {
        self.ranges[n].clone()
    }

    /// The batch's encoding, as it is stored and sent.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn first(&self) -> DeltaId {
        self.header.lane.delta(self.runs[0].first)
    }

    pub fn last(&self) -> DeltaId {
        self.header.lane.delta(self.runs[self.runs.len() - 1].last())
    }

    pub fn delta_count(&self) -> u64 {
        self.last().number - self.first().number + 1
    }
}

/// The Merkle tree with one leaf for each run.
fn tree(runs: &[Run]) -> Tree {
    Tree::new(runs.iter().map(Run::leaf).collect())
}
