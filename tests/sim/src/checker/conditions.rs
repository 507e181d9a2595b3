//! Promise 2 for conditions: each held where its delta stands in the history.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_queues::StoredRun;
use tidepost_wire::{Change, Condition, Run, StreamRef};

use super::promise;

/// What the history of a stream's present incarnation has used.
#[derive(Default)]
struct Used {
    /// The index of its create, or 0 while there is none.
    since: u64,
    version: u64,
    /// Each producer's last epoch and number.
    producers: BTreeMap<[u8; 16], (u64, u64)>,
    sequence: Option<Bytes>,
}

#[derive(Default)]
pub(super) struct Conditions(BTreeMap<StreamRef, Used>);

impl Conditions {
    pub(super) fn committed(&mut self, stored: &StoredRun, run: &Run) {
        let (used, before) = (self.0.entry(stored.stream.clone()).or_default(), stored.placement.before.place.index);
        for (index, (number, delta)) in (before..).zip(run.deltas()) {
            if index == 0 {
                *used = Used::default();
            }
            for condition in delta.conditions() {
                let held = match condition {
                    Condition::AtTail { version, .. } => *version == used.version,
                    Condition::Expired { since, through } => *since == used.since && *through >= index,
                    Condition::Sequence(sequence) => used.sequence.replace(sequence.clone()).as_ref() < Some(sequence),
                    Condition::Producer(next) => match used.producers.insert(*next.id(), (next.epoch, next.seq)) {
                        Some((epoch, seq)) if epoch == next.epoch => next.seq == seq + 1,
                        last => next.seq == 0 && last.is_none_or(|(epoch, _)| epoch < next.epoch),
                    },
                    Condition::Incarnation(_) | Condition::Once(_) => true,
                    _ => unimplemented!("the checker does not know {condition:?}"),
                };
                promise!(2, held, "{} was committed against {condition:?}", stored.placement.lane.delta(number));
            }
            if used.since == 0 {
                used.since = index + 1;
            }
            used.version += u64::from(delta.records().count());
            if *delta.change() == Change::Delete {
                *used = Used::default();
            }
        }
    }
}
