//! Puts an idempotent producer's writes back in order before they are submitted.
//!
//! A producer numbers its writes, and sends several at once on as many connections, so they can
//! overtake each other. A write that was queued ahead of its turn would be rejected by the stream's
//! host (the server that orders its writes), perhaps long after its client could do anything about
//! it. This is only a best effort, in memory: a write waits a short time for a missing one, and the
//! host still enforces the order. A gap here is a number that is missing from a producer's
//! sequence.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tidepost_wire::{Producer, StreamRef};
use tokio::sync::watch;

/// How long a write waits for the one before it, which may have gone to another server.
const PATIENCE: Duration = Duration::from_millis(250);
/// How long one of a producer's first writes waits, if none has come before it. The first writes
/// open new connections, and a lost SYN delays one by a second.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// The number of writes that count as a producer's first.
const FIRST_WRITES: u64 = 8;
/// Beyond this many producers, those with no write waiting are forgotten.
const PRODUCERS: usize = 16 * 1024;
/// After this many answers about one gap, the producer is taken to be in a loop. A write that was
/// only overtaken gets one such answer, and a client has about five writes in flight.
const GAP_ANSWERS: u32 = 32;

/// What is known of the writes of one producer, in one epoch, to one stream.
#[derive(Default)]
struct Pipeline {
    /// The number after the highest that has been let through.
    next: u64,
    /// The numbers of the writes that have a [`WriteSlot`].
    waiting: BTreeSet<u64>,
    /// The highest number that has been answered with a success.
    acknowledged: Option<u64>,
    /// The gap that the producer was last told of.
    gap: Option<ReportedGap>,
}

/// A missing number that a producer has been told of.
#[derive(Clone, Copy)]
struct ReportedGap {
    expected: u64,
    /// How many answers in a row have named this number.
    answers: u32,
}

/// Names a [`Pipeline`].
#[derive(PartialEq, Eq, Hash)]
struct Key {
    stream: StreamRef,
    producer_id: [u8; 16],
    epoch: u64,
}

/// The pipelines of all recent producers. Each is in a channel, so that writes can wait for it to
/// change.
#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<Key, watch::Sender<Pipeline>>>);

/// Stands for a write that has begun to arrive and has not been submitted. Writes with higher
/// numbers wait until it is dropped.
pub(crate) struct WriteSlot {
    pipeline: watch::Sender<Pipeline>,
    seq: u64,
}

impl Drop for WriteSlot {
    fn drop(&mut self) {
        self.pipeline.send_modify(|pipeline| {
            pipeline.waiting.remove(&self.seq);
        });
    }
}

impl WriteSlot {
    /// Runs `submit` once the writes before it have been submitted, or are overdue and have not
    /// begun to arrive. `submit` must hand its write to the node when it is first polled, because
    /// the next write is released right after that.
    pub(crate) async fn in_turn<T>(self, submit: impl Future<Output = T>) -> T {
        let mut changes = self.pipeline.subscribe();
        let seq = self.seq;
        let is_first = changes.borrow().next == 0 && seq < FIRST_WRITES;
        let patience = if is_first { FIRST_PATIENCE } else { PATIENCE };
        // The first wait is for writes that have not begun to arrive, and its timeout is no error:
        // the host then judges the order. The second is for earlier writes whose bodies are
        // arriving.
        let _ =
            tokio::time::timeout(patience, changes.wait_for(|pipeline| pipeline.next >= seq)).await;
        let _ = changes
            .wait_for(|pipeline| pipeline.waiting.first().is_none_or(|first| *first >= seq))
            .await;
        let pass_on = async move {
            self.pipeline.send_modify(|pipeline| pipeline.next = pipeline.next.max(seq + 1));
            drop(self)
        };
        tokio::join!(biased; submit, pass_on).0
    }
}

impl Pipelines {
    /// Notes that a new write has been answered with a success, so that its producer will not send
    /// it again. No waiting write depends on this, so none is woken.
    pub(crate) fn acknowledged(&self, stream: &StreamRef, producer: Producer) {
        self.pipeline(stream, producer).send_if_modified(|pipeline| {
            let begins_anew = producer.seq == 0;
            pipeline.acknowledged =
                pipeline.acknowledged.filter(|_| !begins_anew).max(Some(producer.seq));
            false
        });
    }

    /// Counts one more answer that the number `expected` is missing, and tells whether waiting for
    /// it is in vain: either that write has been acknowledged already, or the producer is in a
    /// loop.
    pub(crate) fn gap_persists(
        &self,
        stream: &StreamRef,
        producer: Producer,
        expected: u64,
    ) -> bool {
        let mut persists = false;
        self.pipeline(stream, producer).send_if_modified(|pipeline| {
            let before =
                pipeline.gap.filter(|gap| gap.expected == expected).map_or(0, |gap| gap.answers);
            pipeline.gap = Some(ReportedGap { expected, answers: before.saturating_add(1) });
            persists = before >= GAP_ANSWERS || pipeline.acknowledged >= Some(expected);
            false
        });
        persists
    }

    /// Registers a write. Call this before its body is read, so that a short write cannot overtake
    /// a long one.
    pub(crate) fn join(&self, stream: &StreamRef, producer: Producer) -> WriteSlot {
        let pipeline = self.pipeline(stream, producer);
        pipeline.send_modify(|pipeline| {
            pipeline.waiting.insert(producer.seq);
        });
        WriteSlot { pipeline, seq: producer.seq }
    }

    fn pipeline(&self, stream: &StreamRef, producer: Producer) -> watch::Sender<Pipeline> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() >= PRODUCERS {
            all.retain(|_, pipeline| pipeline.sender_count() > 1);
        }
        let key =
            Key { stream: stream.clone(), producer_id: *producer.id(), epoch: producer.epoch };
        all.entry(key).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Sends the writes 10 ms apart, and returns the order in which they were submitted.
    async fn order_of(pipelines: &Pipelines, arrivals: &[u64]) -> Vec<u64> {
        let stream = "a@north".parse().unwrap();
        let order = Mutex::new(Vec::new());
        join_all((0..).zip(arrivals).map(async |(n, seq)| {
            sleep(Duration::from_millis(10 * n)).await;
            let slot = pipelines.join(&stream, Producer::new(b"till", 0, *seq));
            slot.in_turn(async { order.lock().unwrap().push(*seq) }).await;
        }))
        .await;
        order.into_inner().unwrap()
    }

    #[test]
    fn a_gap_persists_once_its_write_was_acknowledged_or_it_is_reported_again_and_again() {
        let pipelines = Pipelines::default();
        let stream = "a@north".parse().unwrap();
        let write = |seq| Producer::new(b"till", 0, seq);
        pipelines.acknowledged(&stream, write(3));
        assert!(pipelines.gap_persists(&stream, write(9), 3));
        for _ in 0..GAP_ANSWERS {
            assert!(!pipelines.gap_persists(&stream, write(9), 4));
        }
        assert!(pipelines.gap_persists(&stream, write(9), 4));
        assert!(!pipelines.gap_persists(&stream, write(9), 5));
    }

    #[tokio::test(start_paused = true)]
    async fn writes_go_on_in_their_order_and_only_a_gap_costs_time() {
        let pipelines = Pipelines::default();
        let began = Instant::now();
        assert_eq!(order_of(&pipelines, &[2, 0, 3, 1, 1]).await, [0, 1, 2, 3, 1]);
        assert!(began.elapsed() < PATIENCE);
        assert_eq!(order_of(&pipelines, &[9, 8, 7, 10]).await, [7, 8, 9, 10]);
    }
}
