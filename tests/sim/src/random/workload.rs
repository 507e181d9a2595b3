//! Generates the writes of a random scenario: appends, creates, closes and deletes, with
//! idempotency keys, producer numbers, conditions, expiry, and stock movements for the example
//! ledger application. Many are meant to be rejected. It has its own seeded generator, and only
//! builds submissions; the scenario chooses where they go.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_replicator::Submission;
use tidepost_wire::{
    Change, Condition, ContentType, Expiry, IdempotencyKey, Producer, Tail, Timestamp,
};

use crate::base::ledger::{GLASS, create_ledger, movements};
use crate::base::submissions::{append, append_only, change, noise};

/// The names of the streams at each server. `stock` runs the rules of the example ledger.
pub(super) const STREAMS: [&str; 5] = ["a", "b", "logs/1", "logs/2", "stock"];

/// The state of the generator.
pub(super) struct Workload {
    rng: fastrand::Rng,
    /// The number of submissions so far. It goes into their records, so that no two are alike by
    /// accident.
    written: usize,
    /// Submissions with an idempotency key or a producer's number, to be sent again anywhere.
    repeatable: Vec<Submission>,
    /// The epoch and the next number of each stream's producer.
    producers: BTreeMap<String, (u64, u64)>,
}

impl Workload {
    pub(super) fn new(rng: fastrand::Rng) -> Self {
        Self { rng, written: 0, repeatable: Vec::new(), producers: BTreeMap::new() }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// A random write to `stream`. `tail` is the stream's end, as the server that gets the
    /// submission knows it.
    pub(super) fn submission(&mut self, stream: &str, tail: Option<Tail>) -> Submission {
        self.written += 1;
        let mut submission = if stream.starts_with("stock@") {
            self.for_a_ledger(stream, tail)
        } else {
            self.for_a_log(stream, tail)
        };
        submission.wait = Duration::from_millis(self.pick(&[0, 0, 20, 5_000]));
        submission
    }

    /// An append that is long, and yet too short to be stored in a
    /// segment, one of the append-only files for large payloads.
    pub(super) fn long_append(&mut self, stream: &str) -> Submission {
        self.written += 1;
        append(stream, &format!("{}.{}", self.written, noise(self.written as u64, 30_000)))
    }

    /// A write to a ledger: mostly movements, and sometimes one that the rules reject or panic on.
    fn for_a_ledger(&mut self, stream: &str, tail: Option<Tail>) -> Submission {
        match self.rng.u8(..40) {
            0 => change(stream, Change::Delete),
            1 => append_only(stream, &format!("no movement {}", self.written)),
            2 => movements(stream, self.written, &[("rope", 1), (GLASS, 1)]),
            3..25 if tail.is_none() => create_ledger(stream),
            _ => {
                let count = self.rng.usize(1..4);
                let changes: Vec<_> = (0..count)
                    .map(|_| (self.pick(&["rope", "lamp"]), self.rng.i64(-4..=6)))
                    .collect();
                movements(stream, self.written, &changes)
            }
        }
    }

    /// A write to a plain stream.
    fn for_a_log(&mut self, stream: &str, tail: Option<Tail>) -> Submission {
        // One in fifty is long enough for a segment.
        let padding = if self.rng.u8(..50) == 0 {
            self.rng.usize(60_000..150_000)
        } else {
            self.rng.usize(..40)
        };
        let text = format!("{}.{}", self.written, noise(self.written as u64, padding));
        let mut submission = append(stream, &text);
        match self.rng.u8(..100) {
            0..2 => return change(stream, Change::Close),
            2..7 => return change(stream, Change::Delete),
            7..14 => {
                let idle = |seconds| Some(Expiry::Idle { seconds });
                let expiry =
                    self.pick(&[None, None, idle(1), idle(5), Some(Expiry::At(Timestamp(0)))]);
                return change(
                    stream,
                    Change::Create {
                        content_type: ContentType::json(),
                        close: false,
                        expiry,
                        apply: None,
                    },
                );
            }
            14..24 if !self.repeatable.is_empty() => {
                return self.repeatable
                    [self.repeatable.len() - 1 - self.rng.usize(..self.repeatable.len().min(4))]
                .clone();
            }
            14..34 => {
                submission.key = Some(IdempotencyKey::new(&self.written.to_be_bytes()));
                self.repeatable.push(submission.clone());
            }
            34..46 => {
                let (epoch, seq) = self.producers.entry(stream.into()).or_default();
                if self.rng.u8(..4) == 0 {
                    *epoch += 1;
                    *seq = 0;
                }
                submission.conditions.push(Condition::Producer(Producer::new(
                    stream.as_bytes(),
                    *epoch,
                    *seq,
                )));
                *seq += 1;
                self.repeatable.push(submission.clone());
            }
            46..52 => submission
                .conditions
                .push(Condition::Sequence(format!("{:04}", self.written / 3).into())),
            52..60 => {
                let Tail { incarnation, version, .. } = tail.unwrap_or_default();
                submission.conditions.push(Condition::AtTail { incarnation, version });
                submission.needs_host = self.written.is_multiple_of(3);
            }
            60..80 => return append_only(stream, &text),
            80..84 => {
                submission.change = Change::Create {
                    content_type: ContentType::json(),
                    close: false,
                    expiry: None,
                    apply: None,
                };
            }
            _ => {}
        }
        submission
    }
}
