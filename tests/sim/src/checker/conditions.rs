//! Checks promise 2 of "Guarantees" in `docs/concepts.md` for conditional writes: each condition of
//! a committed delta (one write) held at the delta's place in its stream. A violation panics.
//!
//! The host, the server that orders a stream, commits deltas in runs, which are consecutive deltas
//! for one stream. This file replays those runs against its own model of each stream, and reads no
//! store. It shares no code with the host's checks, so that a bug there cannot hide itself.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_queues::StoredRun;
use tidepost_wire::{Change, Condition, Run, StreamRef};

use super::promise;

/// What the conditions can refer to in a stream's present incarnation (its life from a create to a
/// delete).
#[derive(Default)]
struct Used {
    /// The position of the create among the stream's deltas, from 1, or 0 while the stream does not
    /// exist.
    since: u64,
    /// The number of records.
    version: u64,
    /// Each producer's last epoch and number.
    producers: BTreeMap<[u8; 16], (u64, u64)>,
    /// The latest sequence value, which the next must exceed.
    sequence: Option<Bytes>,
}

/// The model of each stream.
#[derive(Default)]
pub(super) struct Conditions(BTreeMap<StreamRef, Used>);

impl Conditions {
    /// Checks the conditions of each delta of a run, and advances the model past it.
    pub(super) fn committed(&mut self, stored: &StoredRun, run: &Run) {
        let used = self.0.entry(stored.stream.clone()).or_default();
        let before = stored.placement.before.place.index;
        for (index, (number, delta)) in (before..).zip(run.deltas()) {
            if index == 0 {
                *used = Used::default();
            }
            for condition in delta.conditions() {
                // The arms for a sequence and a producer also store the new value in the model.
                let held = match condition {
                    Condition::AtTail { version, .. } => *version == used.version,
                    // The host may repeat a delete, if that is still the stream's last delta.
                    Condition::Expired { since, through } if used.since == 0 => {
                        index > 0 && (*since, *through) == (index, index)
                    }
                    Condition::Expired { since, through } => {
                        *since == used.since && *through >= index
                    }
                    Condition::Sequence(sequence) => {
                        used.sequence.replace(sequence.clone()).as_ref() < Some(sequence)
                    }
                    Condition::Producer(next) => match used
                        .producers
                        .insert(*next.id(), (next.epoch, next.seq))
                    {
                        Some((epoch, seq)) if epoch == next.epoch => next.seq == seq + 1,
                        last => next.seq == 0 && last.is_none_or(|(epoch, _)| epoch < next.epoch),
                    },
                    // The model leaves out incarnations, and `outcomes.rs` checks idempotency keys.
                    Condition::Incarnation(_) | Condition::Once(_) => true,
                    _ => unimplemented!("the checker does not know {condition:?}"),
                };
                promise!(
                    2,
                    held,
                    "{} was committed against {condition:?}",
                    stored.placement.lane.delta(number)
                );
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
