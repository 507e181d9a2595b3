//! The stored form of folded receipts, which are the fates of consecutive writes as runs of
//! numbers.
//!
//! One [`PackedReceipts`] holds any number of *lists* of them. Each distinct fate, which names a
//! stream, is stored once for all the lists, and each numeric field is one column. The layout is
//! part of the disk format, and `docs/disk-format.md` describes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidepost_wire::{StreamName, Timestamp, encode, limits};

use super::column::{Column, ColumnReader, ColumnWriter};
use super::folded::{BatchFacts, Fate, FateRun, FoldedReceipts, RunCursor, RunFacts};

/// More entries than any server packs together. A column can claim any length, so this bounds the
/// memory that a damaged one takes.
const MOST_ENTRIES: u64 = 1 << 22;

/// Lists of folded receipts, as they are stored.
#[derive(Serialize, Deserialize)]
pub(super) struct PackedReceipts {
    /// The distinct fates, each with 0 for its version.
    shapes: Vec<Fate>,
    columns: Columns<Column>,
}

/// The fields of the lists. Each column runs on from one list to the next.
#[derive(Default, Serialize, Deserialize)]
struct Columns<C> {
    /// For each list, the number of its first delta.
    first: C,
    /// For each list, its number of runs of fates.
    fate_runs: C,
    /// For each list, its number of batches.
    batches: C,
    /// For each run of fates, its index in `shapes`.
    shape: C,
    /// For each run of fates, its number of deltas.
    count: C,
    /// For each run of fates, its first version, less the last version of that shape.
    version: C,
    /// For each run of more than one fate, its step.
    step: C,
    /// For each batch, its time less that of the one before.
    time: C,
    /// For each batch, its Lamport stamp less that of the one before.
    lamport: C,
    /// For each batch, its number of runs.
    batch_runs: C,
    /// For each run of a batch, its number of deltas.
    deltas: C,
    /// For each run of a batch, its index less the last index of that stream.
    index: C,
}

impl<C> Columns<C> {
    fn map<D>(self, convert: impl Fn(C) -> D) -> Columns<D> {
        Columns {
            first: convert(self.first),
            fate_runs: convert(self.fate_runs),
            batches: convert(self.batches),
            shape: convert(self.shape),
            count: convert(self.count),
            version: convert(self.version),
            step: convert(self.step),
            time: convert(self.time),
            lamport: convert(self.lamport),
            batch_runs: convert(self.batch_runs),
            deltas: convert(self.deltas),
            index: convert(self.index),
        }
    }
}

/// The values from which the next differences are taken. All start at 0.
#[derive(Default)]
struct Previous {
    /// The last version of each shape, by its index.
    versions: BTreeMap<u64, u64>,
    indexes: BTreeMap<StreamName, u64>,
    time: u64,
    lamport: u64,
}

impl Previous {
    /// The last index of the stream of the delta `number`.
    fn index_at(&mut self, cursor: &mut RunCursor<'_>, number: u64) -> Option<&mut u64> {
        let stream = cursor.seek(number)?.0.shape.stream()?;
        Some(self.indexes.entry(stream.clone()).or_default())
    }
}

impl PackedReceipts {
    pub(super) fn pack<'a>(lists: impl IntoIterator<Item = &'a FoldedReceipts>) -> Self {
        let mut shapes = Vec::new();
        let mut shape_indexes = BTreeMap::new();
        let mut columns = Columns::<ColumnWriter>::default();
        let mut previous = Previous::default();
        for list in lists {
            columns.first.push(list.first);
            columns.fate_runs.push(list.runs.len() as u64);
            columns.batches.push(list.batches.len() as u64);
            for run in &list.runs {
                let shape = *shape_indexes.entry(encode(&run.shape)).or_insert_with(|| {
                    shapes.push(run.shape.clone());
                    shapes.len() as u64 - 1
                });
                columns.shape.push(shape);
                columns.count.push(run.count);
                let version = previous.versions.entry(shape).or_default();
                columns.version.push_after(version, run.version);
                *version = run.version_at(run.count - 1);
                if run.count > 1 {
                    columns.step.push(run.step);
                }
            }
            columns.push_batches(list, &mut previous);
        }
        Self { shapes, columns: columns.map(ColumnWriter::finish) }
    }

    /// The lists, or `None` if they are damaged.
    pub(super) fn unpack(self) -> Option<Vec<FoldedReceipts>> {
        let mut unpacker = Unpacker {
            shapes: self.shapes,
            columns: self.columns.map(ColumnReader::new),
            previous: Previous::default(),
            entries_left: MOST_ENTRIES,
        };
        let mut lists = Vec::new();
        while let Some(first) = unpacker.columns.first.take() {
            lists.push(unpacker.list(first)?);
        }
        Some(lists)
    }
}

impl Columns<ColumnWriter> {
    fn push_batches(&mut self, list: &FoldedReceipts, previous: &mut Previous) {
        let mut cursor = RunCursor::new(list.first, &list.runs);
        let mut number = list.first;
        for batch in &list.batches {
            self.time.push_after(&mut previous.time, batch.time.0);
            self.lamport.push_after(&mut previous.lamport, batch.lamport);
            self.batch_runs.push(batch.runs.len() as u64);
            for run in &batch.runs {
                let index = previous.index_at(&mut cursor, number);
                self.index.push_after(index.expect("each delta of a batch has a fate"), run.index);
                self.deltas.push(run.deltas);
                number += run.deltas;
            }
        }
    }
}

/// The state of reading one [`PackedReceipts`]. Each method returns `None` for damage.
struct Unpacker {
    shapes: Vec<Fate>,
    columns: Columns<ColumnReader>,
    previous: Previous,
    /// What is left of [`MOST_ENTRIES`].
    entries_left: u64,
}

impl Unpacker {
    fn count_entries(&mut self, count: u64) -> Option<u64> {
        self.entries_left = self.entries_left.checked_sub(count)?;
        Some(count)
    }

    fn list(&mut self, first: u64) -> Option<FoldedReceipts> {
        self.count_entries(1)?;
        let mut list = FoldedReceipts::starting_at(first);
        let fate_runs = self.columns.fate_runs.take()?;
        for _ in 0..self.count_entries(fate_runs)? {
            let run = self.fate_run()?;
            list.end = list.end.checked_add(run.count)?;
            list.runs.push(run);
        }

        let mut cursor = RunCursor::new(first, &list.runs);
        let mut number = first;
        let batches = self.columns.batches.take()?;
        for _ in 0..self.count_entries(batches)? {
            list.batches.push(self.batch(&mut cursor, &mut number)?);
        }
        (batches == 0 || number == list.end).then_some(list)
    }

    fn fate_run(&mut self) -> Option<FateRun> {
        let shape = self.columns.shape.take()?;
        let count = self.columns.count.take().filter(|count| *count > 0)?;
        let version = self.previous.versions.entry(shape).or_default();
        let run = FateRun {
            shape: self.shapes.get(usize::try_from(shape).ok()?)?.clone(),
            version: self.columns.version.take_after(version)?,
            step: if count > 1 { self.columns.step.take()? } else { 0 },
            count,
        };
        *version = run.version_at(count - 1);
        Some(run)
    }

    /// Reads the batch that begins with the delta `number`, and moves `number` past it.
    fn batch(&mut self, cursor: &mut RunCursor<'_>, number: &mut u64) -> Option<BatchFacts> {
        let time = Timestamp(self.columns.time.take_after(&mut self.previous.time)?);
        let lamport = self.columns.lamport.take_after(&mut self.previous.lamport)?;
        let mut runs = Vec::new();
        let count = self.columns.batch_runs.take().filter(|count| *count > 0)?;
        for _ in 0..self.count_entries(count)? {
            let index = self.columns.index.take_after(self.previous.index_at(cursor, *number)?)?;
            let is_possible = |deltas: &u64| (1..=limits::BATCH_DELTAS as u64).contains(deltas);
            let deltas = self.columns.deltas.take().filter(is_possible)?;
            *number = number.checked_add(deltas)?;
            runs.push(RunFacts { deltas, index });
        }
        Some(BatchFacts { time, lamport, runs })
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{
        Hash, Incarnation, LaneId, Outcome, Outcomes, Rejection, RunOutcomes, Tail, decode,
    };

    use super::super::batches::BatchReceipt;
    use super::*;

    const LANE: LaneId = LaneId(7);

    fn random_outcome(rng: &mut fastrand::Rng, version: &mut u64) -> Outcome {
        let step = if rng.u8(..8) == 0 { rng.u64(..) } else { rng.u64(1..3) };
        *version = version.wrapping_add(step);
        let incarnation = Incarnation(rng.u64(..10) / 9);
        let tail = Tail { incarnation, version: *version, closed: rng.u8(..20) == 0 };
        match rng.u8(..12) {
            0 => Outcome::Duplicate(tail),
            1 => Outcome::Resent { tail, last_seq: rng.u64(..3) },
            2 => Outcome::Rejected(Rejection::NotAtTail(rng.bool().then_some(tail))),
            3 => Outcome::Rejected(Rejection::Dropped),
            _ => Outcome::Committed(tail),
        }
    }

    /// The outcomes of random batches that follow one another, and the same folded.
    fn random_lane(rng: &mut fastrand::Rng) -> (Vec<Outcomes>, FoldedReceipts) {
        let mut folded = FoldedReceipts::starting_at(rng.u64(1..1000));
        let mut batches = Vec::new();
        let mut version = 0;
        for _ in 0..rng.u8(..12) {
            let mut runs = Vec::new();
            for _ in 0..rng.u8(1..4) {
                let stream = ["a", "b", "c"][rng.usize(..3)].parse().unwrap();
                let outcomes =
                    (0..rng.u8(1..6)).map(|_| random_outcome(rng, &mut version)).collect();
                runs.push(RunOutcomes { stream, index: rng.u64(..) >> rng.u8(..64), outcomes });
            }
            let batch = Outcomes {
                lane: LANE,
                first: folded.end,
                time: Timestamp(rng.u64(..)),
                lamport: rng.u64(..100),
                digest: Hash::of(&[]),
                runs,
            };
            folded.push_facts(&batch);
            for (_, run, outcome) in batch.iter() {
                folded.push(Fate::Settled(run.stream.clone(), outcome.clone()));
            }
            batches.push(batch);
        }
        (batches, folded)
    }

    fn outcomes_from(folded: &FoldedReceipts, number: u64) -> Vec<Outcomes> {
        let receipts = folded.receipts_from(LANE, number, usize::MAX).unwrap();
        let outcomes = |(last, receipt)| {
            let BatchReceipt::Folded(outcomes) = receipt else { panic!("it has outcomes") };
            assert_eq!(outcomes.iter().last().unwrap().0, last);
            outcomes
        };
        receipts.into_iter().map(outcomes).collect()
    }

    #[test]
    fn random_outcomes_come_back_exactly_from_any_delta_on() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (lanes, lists): (Vec<_>, Vec<_>) = (0..3).map(|_| random_lane(&mut rng)).unzip();
            let stored = encode(&PackedReceipts::pack(&lists));
            assert_eq!(decode::<PackedReceipts>(&stored).unwrap().unpack().unwrap(), lists);

            for (batches, mut folded) in lanes.into_iter().zip(lists) {
                for (at, batch) in batches.iter().enumerate() {
                    let number = rng.u64(batch.first..=batch.iter().last().unwrap().0);
                    assert_eq!(outcomes_from(&folded, number), batches[at..], "seed {seed}");
                }
                let fates = |batches: &[Outcomes]| -> Vec<_> {
                    let all = batches.iter().flat_map(Outcomes::iter);
                    all.map(|(n, run, outcome)| (n, run.stream.clone(), outcome.clone())).collect()
                };
                folded.batches.clear();
                assert_eq!(fates(&outcomes_from(&folded, 0)), fates(&batches), "seed {seed}");
            }
        }
    }

    #[test]
    fn damaged_bytes_never_panic() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut stored = encode(&PackedReceipts::pack([&random_lane(&mut rng).1])).to_vec();
            let at = rng.usize(..stored.len());
            stored[at] = rng.u8(..);
            let lists = decode::<PackedReceipts>(&stored).ok().and_then(PackedReceipts::unpack);
            for list in lists.into_iter().flatten() {
                let receipts = list.receipts_from(LANE, rng.u64(..1000), 10);
                assert!(receipts.is_none_or(|receipts| receipts.len() <= 10));
            }
        }
    }

    #[test]
    fn the_layout_is_frozen_and_a_regular_run_takes_no_room_for_its_length() {
        let mut folded = FoldedReceipts::starting_at(1);
        for version in 1..=100_000 {
            let tail = Tail { incarnation: Incarnation(9), version, closed: false };
            folded.push(Fate::Settled("a".parse().unwrap(), Outcome::Committed(tail)));
        }
        let stored = encode(&PackedReceipts::pack([&folded]));
        let shapes = [1, 0, 1, b'a', 0, 0, 0, 0, 0, 0, 0, 0, 9, 0, 0];
        let columns = [1, 4, 1, 4, 1, 0, 1, 0, 1, 0x80, 0xb5, 0x18, 1, 4, 1, 4, 0, 0, 0, 0, 0];
        assert_eq!(stored, [&shapes[..], &columns].concat());
    }
}
