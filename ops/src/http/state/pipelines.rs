//! Putting a producer's writes back in order. A client sends several at once, on as many connections.
//!
//! One that was queued ahead of its turn would be rejected by the host, perhaps long after its client could mend that.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tidepost_wire::{Producer, StreamRef};
use tokio::sync::watch;

/// How long a write waits for the one before it, which may have gone to another server.
const PATIENCE: Duration = Duration::from_millis(250);
/// The same for one of a producer's first few writes, if none has come before it. They open new connections, and a
/// lost SYN delays one by a second.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_WRITES: u64 = 8;
/// Beyond this many producers, those with no write waiting are forgotten.
const PRODUCERS: usize = 16 * 1024;
/// Writes that were only overtaken are told of a gap once each, and a client has about five in flight.
const GAP_ANSWERS: u32 = 32;

#[derive(Default)]
struct Pipeline {
    /// The number after the highest that has been let through.
    next: u64,
    waiting: BTreeSet<u64>,
    /// The highest number that has been answered with a success.
    acknowledged: Option<u64>,
    /// The number that was missing when the producer was last told of a gap, and how often it has been told so.
    gap: Option<(u64, u32)>,
}

type Key = (StreamRef, [u8; 16], u64);

#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<Key, watch::Sender<Pipeline>>>);

/// A write's place among those that have begun to arrive and have not been handed on.
pub(crate) struct Place(watch::Sender<Pipeline>, u64);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.send_modify(|pipeline| pipeline.waiting.retain(|seq| *seq != self.1));
    }
}

impl Place {
    /// Runs `submit` in its turn. That must hand its write on when it is first polled.
    pub(crate) async fn in_turn<T>(self, submit: impl Future<Output = T>) -> T {
        let (mut changes, seq) = (self.0.subscribe(), self.1);
        let is_first = changes.borrow().next == 0 && seq < FIRST_WRITES;
        let patience = if is_first { FIRST_PATIENCE } else { PATIENCE };
        let _ = tokio::time::timeout(patience, changes.wait_for(|pipeline| pipeline.next >= seq)).await;
        let _ = changes.wait_for(|pipeline| pipeline.waiting.first().is_none_or(|first| *first >= seq)).await;
        let pass_on = async move {
            self.0.send_modify(|pipeline| pipeline.next = pipeline.next.max(seq + 1));
            drop(self)
        };
        tokio::join!(biased; submit, pass_on).0
    }
}

impl Pipelines {
    /// Notes that a new write has been answered with a success, so that its producer will not send it again.
    pub(crate) fn acknowledged(&self, stream: &StreamRef, producer: Producer) {
        self.pipeline(stream, producer).send_if_modified(|pipeline| {
            let begins_anew = producer.seq == 0;
            pipeline.acknowledged = pipeline.acknowledged.filter(|_| !begins_anew).max(Some(producer.seq));
            false
        });
    }

    /// Counts an answer that the number `expected` is missing, and tells whether it is in vain to wait for that: it has
    /// been acknowledged, or the producer goes round in a loop.
    pub(crate) fn gap_persists(&self, stream: &StreamRef, producer: Producer, expected: u64) -> bool {
        let mut persists = false;
        self.pipeline(stream, producer).send_if_modified(|pipeline| {
            let before = pipeline.gap.filter(|(missing, _)| *missing == expected).map_or(0, |(_, answers)| answers);
            pipeline.gap = Some((expected, before.saturating_add(1)));
            persists = before >= GAP_ANSWERS || pipeline.acknowledged >= Some(expected);
            false
        });
        persists
    }

    /// To be called before the body is read, so that a short write does not overtake a long one.
    pub(crate) fn join(&self, stream: &StreamRef, producer: Producer) -> Place {
        let pipeline = self.pipeline(stream, producer);
        pipeline.send_modify(|pipeline| pipeline.waiting.extend([producer.seq]));
        Place(pipeline, producer.seq)
    }

    fn pipeline(&self, stream: &StreamRef, producer: Producer) -> watch::Sender<Pipeline> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() >= PRODUCERS {
            all.retain(|_, pipeline| pipeline.sender_count() > 1);
        }
        all.entry((stream.clone(), *producer.id(), producer.epoch)).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// The writes arrive 10 ms apart. Gives the order in which they are handed on.
    async fn order_of(pipelines: &Pipelines, arrivals: &[u64]) -> Vec<u64> {
        let (stream, order) = ("a@north".parse().unwrap(), Mutex::new(Vec::new()));
        join_all((0..).zip(arrivals).map(async |(n, seq)| {
            sleep(Duration::from_millis(10 * n)).await;
            let place = pipelines.join(&stream, Producer::new(b"till", 0, *seq));
            place.in_turn(async { order.lock().unwrap().push(*seq) }).await;
        }))
        .await;
        order.into_inner().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn writes_go_on_in_their_order_and_only_a_gap_costs_time() {
        let (pipelines, began) = (Pipelines::default(), Instant::now());
        assert_eq!(order_of(&pipelines, &[2, 0, 3, 1, 1]).await, [0, 1, 2, 3, 1]);
        assert!(began.elapsed() < PATIENCE);
        assert_eq!(order_of(&pipelines, &[9, 8, 7, 10]).await, [7, 8, 9, 10]);
    }
}
