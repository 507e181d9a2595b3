//! A sealed batch: the runs that an origin took in together, under one signature.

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
use crate::base::name::ServerName;

/// What a seal says of all the runs under it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchHeader {
    pub origin: ServerName,
    pub host: ServerName,
    pub lane: LaneId,
    /// In a lane's first batch, the last delta of the lane before it, which the host finishes first.
    pub follows: Option<DeltaId>,
    /// The highest Lamport stamp that the origin had seen.
    pub lamport: u64,
}

impl BatchHeader {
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

/// The part of a seal that shows who wrote one run, and nothing of the others.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authorship {
    follows: Option<DeltaId>,
    lamport: u64,
    signature: Signature,
    proof: Proof,
}

impl Authorship {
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

/// Runs that cover consecutive numbers of one lane, with their bytes.
#[derive(Debug, Clone)]
pub struct Batch {
    header: BatchHeader,
    /// Absent when the origin is the host, whose commit notice signs the same deltas.
    signature: Option<Signature>,
    runs: Vec<Run>,
    ranges: Vec<Range<usize>>,
    bytes: Bytes,
}

impl Batch {
    /// Seals `runs`, of which there must be at least one.
    pub fn seal(header: BatchHeader, runs: Vec<Run>, key: &SecretKey) -> Self {
        let signature = (header.origin != header.host).then(|| key.sign(&header.signed(&tree(&runs).root())));
        let mut encoder = Encoder::with_capacity(runs.iter().map(Run::size).sum::<usize>() + 640);
        encoder.put(&(&header, signature, runs.len()));
        let ranges = runs.iter().map(|run| {
            let start = encoder.len();
            run.encode(&mut encoder);
            start..encoder.len()
        });
        let ranges = ranges.collect();
        Self { header, signature, runs, ranges, bytes: encoder.finish() }
    }

    /// Seals as one the batches that follow each other in a lane. There must be at least one.
    pub fn gather(batches: Vec<Self>, key: &SecretKey) -> Self {
        let lamport = batches.iter().map(|batch| batch.header.lamport).max().unwrap_or(0);
        let (header, mut runs) = (BatchHeader { lamport, ..batches[0].header.clone() }, Vec::<Run>::new());
        for mut run in batches.into_iter().flat_map(|batch| batch.runs) {
            match runs.last_mut().filter(|last| last.continues_with(&run.stream)) {
                Some(last) => last.slots.append(&mut run.slots),
                None => runs.push(run),
            }
        }
        Self::seal(header, runs, key)
    }

    /// Checks the batch's shape. [`Batch::verify`] checks its seal.
    pub fn from_bytes(bytes: Bytes) -> Result<Self, Malformed> {
        ensure(bytes.len() <= limits::BATCH_BYTES, "a batch is too large")?;
        let mut decoder = Decoder::new(&bytes);
        let (header, signature): (BatchHeader, _) = decoder.take()?;
        ensure(header.lamport < limits::LAMPORT, "a Lamport stamp is absurd")?;
        let (mut runs, mut ranges, mut room) = (Vec::<Run>::new(), Vec::new(), limits::BATCH_DELTAS);
        for _ in 0..decoder.take_count(limits::BATCH_RUNS)? {
            let start = decoder.at();
            let run = Run::decode(&mut decoder, room)?;
            ensure(runs.last().is_none_or(|before| before.last() + 1 == run.first), "a batch skips a number")?;
            ensure(!run.slots.iter().any(|slot| matches!(slot, Slot::Withheld(_))), "a batch withholds a delta")?;
            room -= run.slots.len();
            runs.push(run);
            ranges.push(start..decoder.at());
        }
        decoder.finish()?;
        ensure(!runs.is_empty(), "a batch is empty")?;
        Ok(Self { header, signature, runs, ranges, bytes })
    }

    pub fn verify(&self, origin_key: &PublicKey) -> Result<(), BadSignature> {
        origin_key.verify(&self.header.signed(&tree(&self.runs).root()), &self.signature.ok_or(BadSignature)?)
    }

    /// For each run, what shows its author to a follower.
    pub fn authorships(&self) -> Vec<Option<Authorship>> {
        let Some(signature) = self.signature else {
            return vec![None; self.runs.len()];
        };
        let (tree, BatchHeader { follows, lamport, .. }) = (tree(&self.runs), &self.header);
        (0..self.runs.len())
            .map(|n| Some(Authorship { follows: *follows, lamport: *lamport, signature, proof: tree.proof(n) }))
            .collect()
    }

    /// Stands for all its deltas, with their streams and numbers.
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

fn tree(runs: &[Run]) -> Tree {
    Tree::new(runs.iter().map(Run::leaf).collect())
}
