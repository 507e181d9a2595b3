//! *Folded* receipts: what became of consecutive deltas (writes) of one lane, as runs of numbers.
//!
//! A stream's host signs the outcomes of each batch of deltas, which takes over 150 bytes. The
//! signature matters only while the batch's origin keeps the deltas for a recovery. After that it
//! is enough to know that, say, the next 5,000 deltas committed to one stream at consecutive
//! versions. A host also keeps the few numbers from which it can sign a batch's outcomes again, for
//! an origin that was restored from a backup.
//!
//! This file has the form in memory, and `packing` has the stored form. Neither touches the store.

use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Hash, LaneId, Outcome, Outcomes, Rejection, RunOutcomes, StreamName, Timestamp,
};

use super::batches::{BatchReceipt, Span};

/// What became of one delta.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Fate {
    Settled(StreamName, Outcome),
    /// The delta will never have an outcome.
    Abandoned(StreamName),
    /// The delta's receipt was transient, and is no longer kept.
    Forgotten,
}

impl Fate {
    /// The version of the stream's end that the outcome names, if it names one.
    fn version_mut(&mut self) -> Option<&mut u64> {
        let Self::Settled(_, outcome) = self else { return None };
        match outcome {
            Outcome::Committed(tail)
            | Outcome::Duplicate(tail)
            | Outcome::Resent { tail, .. }
            | Outcome::Rejected(Rejection::Closed(tail) | Rejection::NotAtTail(Some(tail))) => {
                Some(&mut tail.version)
            }
            Outcome::Rejected(_) => None,
        }
    }

    pub(super) fn stream(&self) -> Option<&StreamName> {
        match self {
            Self::Settled(stream, _) | Self::Abandoned(stream) => Some(stream),
            Self::Forgotten => None,
        }
    }
}

/// Consecutive deltas whose fates differ only in their versions, which change by equal steps.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct FateRun {
    /// The fate of the deltas, with 0 for its version.
    pub(super) shape: Fate,
    /// The first delta's version, or 0 if the fate names none.
    pub(super) version: u64,
    /// What each delta adds to the version of the one before. The sum may wrap around.
    pub(super) step: u64,
    /// The number of deltas, which is at least 1.
    pub(super) count: u64,
}

impl FateRun {
    /// The version of the delta that has `offset` deltas of the run before it.
    pub(super) fn version_at(&self, offset: u64) -> u64 {
        self.version.wrapping_add(self.step.wrapping_mul(offset))
    }

    fn fate_at(&self, offset: u64) -> Fate {
        let mut fate = self.shape.clone();
        if let Some(version) = fate.version_mut() {
            *version = self.version_at(offset);
        }
        fate
    }
}

/// What a batch's [`Outcomes`] say besides the outcome of each delta and the batch's digest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct BatchFacts {
    pub(super) time: Timestamp,
    pub(super) lamport: u64,
    pub(super) runs: Vec<RunFacts>,
}

/// The same for one run of a batch, which is its consecutive deltas for one stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct RunFacts {
    /// The number of deltas, which is at least 1.
    pub(super) deltas: u64,
    /// The stream's index after the run.
    pub(super) index: u64,
}

/// The receipts of consecutive deltas of one lane.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct FoldedReceipts {
    /// The number of the first delta.
    pub(super) first: u64,
    /// The number after that of the last delta.
    pub(super) end: u64,
    pub(super) runs: Vec<FateRun>,
    /// The batches of all the deltas, at a host that may have to sign their outcomes again.
    /// Otherwise it is empty.
    pub(super) batches: Vec<BatchFacts>,
}

impl FoldedReceipts {
    pub(super) fn starting_at(first: u64) -> Self {
        Self { first, end: first, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// The number of the last delta. There must be one.
    pub(super) fn last(&self) -> u64 {
        self.end - 1
    }

    /// The length of the longer list, which is what the work of reading these receipts grows with.
    pub(super) fn entries(&self) -> usize {
        self.runs.len().max(self.batches.len())
    }

    /// Adds the fate of the next delta.
    pub(super) fn push(&mut self, mut shape: Fate) {
        let version = shape.version_mut().map_or(0, std::mem::take);
        self.end += 1;
        match self.runs.last_mut().filter(|run| run.shape == shape) {
            Some(run) if run.count == 1 => {
                run.step = version.wrapping_sub(run.version);
                run.count = 2;
            }
            Some(run) if run.version_at(run.count) == version => run.count += 1,
            _ => self.runs.push(FateRun { shape, version, step: 0, count: 1 }),
        }
    }

    /// Adds what is needed to sign `outcomes` again. The caller adds each of their fates too.
    pub(super) fn push_facts(&mut self, outcomes: &Outcomes) {
        let facts =
            |run: &RunOutcomes| RunFacts { deltas: run.outcomes.len() as u64, index: run.index };
        self.batches.push(BatchFacts {
            time: outcomes.time,
            lamport: outcomes.lamport,
            runs: outcomes.runs.iter().map(facts).collect(),
        });
    }

    /// The first `limit` receipts that end at or after `number`, each with its last number. Where
    /// the batches are not known, each delta has a receipt of its own. `None` means damage.
    pub(super) fn receipts_from(
        &self,
        lane: LaneId,
        number: u64,
        limit: usize,
    ) -> Option<Vec<(u64, BatchReceipt)>> {
        if self.batches.is_empty() {
            self.delta_receipts(lane, number, limit)
        } else {
            self.batch_receipts(lane, number, limit)
        }
    }

    fn delta_receipts(
        &self,
        lane: LaneId,
        number: u64,
        limit: usize,
    ) -> Option<Vec<(u64, BatchReceipt)>> {
        let mut cursor = RunCursor::new(self.first, &self.runs);
        let mut receipts = Vec::new();
        let mut number = number.max(self.first);
        while number < self.end && receipts.len() < limit {
            let (run, offset) = cursor.seek(number)?;
            let receipt = match run.fate_at(offset) {
                Fate::Forgotten => {
                    number += run.count - offset;
                    continue;
                }
                Fate::Abandoned(stream) => {
                    let span = Span { stream, first: number, last: number, dropped: Vec::new() };
                    BatchReceipt::Abandoned(vec![span])
                }
                Fate::Settled(stream, outcome) => BatchReceipt::Folded(Outcomes {
                    runs: vec![RunOutcomes { stream, index: 0, outcomes: vec![outcome] }],
                    ..no_outcomes(lane, number)
                }),
            };
            receipts.push((number, receipt));
            number += 1;
        }
        Some(receipts)
    }

    fn batch_receipts(
        &self,
        lane: LaneId,
        number: u64,
        limit: usize,
    ) -> Option<Vec<(u64, BatchReceipt)>> {
        let mut cursor = RunCursor::new(self.first, &self.runs);
        let mut receipts = Vec::new();
        let mut first = self.first;
        for batch in &self.batches {
            if receipts.len() == limit {
                break;
            }
            let end = first + batch.runs.iter().map(|run| run.deltas).sum::<u64>();
            if end > number {
                let mut outcomes = Outcomes {
                    time: batch.time,
                    lamport: batch.lamport,
                    ..no_outcomes(lane, first)
                };
                for run in &batch.runs {
                    outcomes.runs.push(cursor.run_outcomes(first, *run)?);
                    first += run.deltas;
                }
                receipts.push((end - 1, BatchReceipt::Folded(outcomes)));
            }
            first = end;
        }
        Some(receipts)
    }
}

/// Outcomes of no deltas. Their digest is the one that stands for a digest that is not known.
fn no_outcomes(lane: LaneId, first: u64) -> Outcomes {
    Outcomes {
        lane,
        first,
        time: Timestamp(0),
        lamport: 0,
        digest: Hash::of(&[]),
        runs: Vec::new(),
    }
}

/// Finds the runs of deltas whose numbers never fall from one call to the next.
pub(super) struct RunCursor<'a> {
    /// The number of the first delta of `runs`.
    first: u64,
    runs: &'a [FateRun],
}

impl<'a> RunCursor<'a> {
    pub(super) fn new(first: u64, runs: &'a [FateRun]) -> Self {
        Self { first, runs }
    }

    /// The run with the delta `number`, and the delta's offset in it.
    pub(super) fn seek(&mut self, number: u64) -> Option<(&'a FateRun, u64)> {
        loop {
            let (run, later) = self.runs.split_first()?;
            let offset = number.checked_sub(self.first)?;
            if offset < run.count {
                return Some((run, offset));
            }
            self.first += run.count;
            self.runs = later;
        }
    }

    /// The outcomes of a batch's run that begins with the delta `first`.
    fn run_outcomes(&mut self, first: u64, facts: RunFacts) -> Option<RunOutcomes> {
        let stream = self.seek(first)?.0.shape.stream()?.clone();
        let mut outcomes = Vec::new();
        for number in first..first + facts.deltas {
            let (run, offset) = self.seek(number)?;
            let Fate::Settled(_, outcome) = run.fate_at(offset) else { return None };
            outcomes.push(outcome);
        }
        Some(RunOutcomes { stream, index: facts.index, outcomes })
    }
}
