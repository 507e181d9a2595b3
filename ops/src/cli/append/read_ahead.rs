//! The records that the reading thread of `tidepost append` has found, until a batch takes them.
//!
//! The queue is bounded in records and in bytes. Unlike a channel, it wakes the taker once for a
//! whole batch, and not for each record.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The reader waits while this much is queued. It is enough for any batch.
const LIMIT: Amount = Amount { records: 32 << 10, bytes: 2 << 20 };

/// A number of records, and their size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Amount {
    pub(super) records: usize,
    pub(super) bytes: usize,
}

impl Amount {
    pub(super) const ONE_RECORD: Self = Self { records: 1, bytes: usize::MAX };

    /// Whether this is as many records as `other`, or as many bytes.
    pub(super) fn reaches(self, other: Self) -> bool {
        self.records >= other.records || self.bytes >= other.bytes
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    records: VecDeque<Vec<u8>>,
    /// The size of `records`.
    bytes: usize,
    /// How much the taker is waiting for, if it is.
    awaited: Option<Amount>,
    /// Whether either end has been dropped.
    is_closed: bool,
}

impl State {
    fn amount(&self) -> Amount {
        Amount { records: self.records.len(), bytes: self.bytes }
    }
}

/// One end of the queue. Dropping it closes the queue, from which what is left can still be taken.
pub(super) struct ReadAhead(Arc<Shared>);

/// What is in the queue after a wait.
pub(super) struct Queued {
    pub(super) amount: Amount,
    /// Whether nothing more will come.
    pub(super) is_closed: bool,
}

impl ReadAhead {
    /// The two ends of an empty queue.
    pub(super) fn ends() -> (Self, Self) {
        let shared = Arc::<Shared>::default();
        (Self(shared.clone()), Self(shared))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a record, once there is room. Returns false if the taker has gone.
    pub(super) fn push(&self, record: Vec<u8>) -> bool {
        let is_full = |state: &mut State| state.amount().reaches(LIMIT) && !state.is_closed;
        let waited = self.0.changed.wait_while(self.state(), is_full);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.bytes += record.len();
        state.records.push_back(record);
        let amount = state.amount();
        if state.awaited.take_if(|awaited| amount.reaches(*awaited)).is_some() {
            self.0.changed.notify_all();
        }
        !state.is_closed
    }

    /// Waits until `wanted` is queued or the queue is closed, for at most `timeout`.
    pub(super) fn wait_for(&self, wanted: Amount, timeout: Duration) -> Queued {
        let wanted = Amount {
            records: wanted.records.min(LIMIT.records),
            bytes: wanted.bytes.min(LIMIT.bytes),
        };
        let mut state = self.state();
        state.awaited = Some(wanted);
        let is_short = |state: &mut State| !state.amount().reaches(wanted) && !state.is_closed;
        let waited = self.0.changed.wait_timeout_while(state, timeout, is_short);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.awaited = None;
        Queued { amount: state.amount(), is_closed: state.is_closed }
    }

    /// Takes the oldest records that fit in `most`, and at least one if there is any.
    pub(super) fn take(&self, most: Amount) -> Vec<Vec<u8>> {
        let mut state = self.state();
        let mut batch = Vec::with_capacity(most.records.min(state.records.len()));
        let mut bytes = 0;
        while batch.len() < most.records
            && let Some(record) = state
                .records
                .pop_front_if(|next| batch.is_empty() || bytes + next.len() <= most.bytes)
        {
            bytes += record.len();
            batch.push(record);
        }
        state.bytes -= bytes;
        self.0.changed.notify_all();
        batch
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.state().is_closed = true;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOR_EVER: Duration = Duration::from_secs(3600);

    #[test]
    fn records_come_out_in_order_in_batches_that_fit_and_a_large_one_comes_alone() {
        let (reader, taker) = ReadAhead::ends();
        for size in [3, 3, 3, 20, 1] {
            assert!(reader.push(vec![0; size]));
        }
        let most = Amount { records: 10, bytes: 8 };
        let sizes = || taker.take(most).iter().map(Vec::len).collect::<Vec<_>>();
        assert_eq!([sizes(), sizes(), sizes(), sizes()], [vec![3, 3], vec![3], vec![20], vec![1]]);
    }

    #[test]
    fn a_reader_stops_at_the_limit_and_ends_when_the_taker_has_gone() {
        let (reader, taker) = ReadAhead::ends();
        let reading = std::thread::spawn(move || (0..).take_while(|_| reader.push(vec![])).count());
        let queued = taker.wait_for(LIMIT, FOR_EVER);
        assert!(queued.amount.records == LIMIT.records && !queued.is_closed);
        drop(taker);
        assert_eq!(reading.join().unwrap(), LIMIT.records);
    }
}
