//! The index in memory, by number and by stream, of a follower's inbound queue (*FIFO*) for one
//! host.
//!
//! The queue holds *runs*, which are consecutive writes to one stream, until the host's *commit
//! notice* lets each commit. `FollowerFifo` keeps this index equal to the queue's rows, and nothing
//! here touches the disk. Payloads stay on disk, and the limit on what a host may send ahead bounds
//! the rest. Within a stream, runs are in the order of its history, and leave only from the front
//! (to commit) or the back (to be dropped).

use std::collections::{BTreeMap, VecDeque};

use tidepost_queues::{InboundRun, Tally};
use tidepost_wire::StreamName;

/// The runs that a follower has from one host and has not committed.
#[derive(Default)]
pub(super) struct QueuedRuns {
    by_number: BTreeMap<u64, InboundRun>,
    /// The numbers of each stream's runs, rising. No list is empty, and all are in `by_number`.
    by_stream: BTreeMap<StreamName, VecDeque<u64>>,
    /// The sum over all runs.
    tally: Tally,
}

impl QueuedRuns {
    /// Adds a run after all others of its stream.
    pub(super) fn push(&mut self, run: InboundRun) {
        self.by_stream.entry(run.run.stream.name.clone()).or_default().push_back(run.number);
        self.tally += run.run.tally();
        self.by_number.insert(run.number, run);
    }

    /// Takes out the oldest run of a stream, if there is one and `is_wanted` says so.
    pub(super) fn pop_oldest_if(
        &mut self,
        stream: &StreamName,
        is_wanted: impl FnOnce(&InboundRun) -> bool,
    ) -> Option<InboundRun> {
        let number = self
            .by_stream
            .get_mut(stream)?
            .pop_front_if(|number| is_wanted(&self.by_number[number]))?;
        Some(self.remove(stream, number))
    }

    /// Takes out the newest run of a stream, if there is one whose number is at least `from`.
    pub(super) fn pop_newest_from(&mut self, stream: &StreamName, from: u64) -> Option<InboundRun> {
        let number = self.by_stream.get_mut(stream)?.pop_back_if(|number| *number >= from)?;
        Some(self.remove(stream, number))
    }

    /// Finishes taking out a run whose number has left its stream's list.
    fn remove(&mut self, stream: &StreamName, number: u64) -> InboundRun {
        if self.by_stream[stream].is_empty() {
            self.by_stream.remove(stream);
        }
        let run = self.by_number.remove(&number).expect("every listed number has its run");
        self.tally -= run.run.tally();
        assert_eq!(
            self.by_number.is_empty(),
            self.by_stream.is_empty(),
            "the two indexes hold the same runs"
        );
        run
    }

    pub(super) fn get(&self, number: u64) -> Option<&InboundRun> {
        self.by_number.get(&number)
    }

    /// The caller may set the run's notice, and must change nothing else.
    pub(super) fn get_mut(&mut self, number: u64) -> Option<&mut InboundRun> {
        self.by_number.get_mut(&number)
    }

    /// The runs of all streams whose number is at least `number`, in the order in which they came.
    pub(super) fn starting_at(&self, number: u64) -> impl Iterator<Item = &InboundRun> {
        self.by_number.range(number..).map(|(_, run)| run)
    }

    /// The runs of one stream, oldest first.
    pub(super) fn of_stream(
        &self,
        stream: &StreamName,
    ) -> impl DoubleEndedIterator<Item = &InboundRun> {
        self.by_stream.get(stream).into_iter().flatten().map(|number| &self.by_number[number])
    }

    /// The run that holds the delta after the first `index` of a stream's history.
    pub(super) fn holding_delta_after(
        &self,
        stream: &StreamName,
        index: u64,
    ) -> Option<&InboundRun> {
        let (_, next) = self.split(stream, |queued| queued.run.after.place.index <= index);
        next.filter(|queued| queued.run.placement.before.place.index <= index)
    }

    /// A stream's newest run that has its commit notice.
    pub(super) fn last_with_notice(&self, stream: &StreamName) -> Option<&InboundRun> {
        self.split(stream, |queued| queued.notice.is_some()).0
    }

    /// A stream's oldest run that lacks its commit notice.
    pub(super) fn first_without_notice(&self, stream: &StreamName) -> Option<&InboundRun> {
        self.split(stream, |queued| queued.notice.is_some()).1
    }

    /// The last run of a stream that `is_before`, and the first that is not. All of the former kind
    /// must come first, since this is a binary search.
    fn split(
        &self,
        stream: &StreamName,
        is_before: impl Fn(&InboundRun) -> bool,
    ) -> (Option<&InboundRun>, Option<&InboundRun>) {
        let Some(numbers) = self.by_stream.get(stream) else { return (None, None) };
        let at = numbers.partition_point(|number| is_before(&self.by_number[number]));
        let run_at = |index: usize| numbers.get(index).map(|number| &self.by_number[number]);
        (at.checked_sub(1).and_then(run_at), run_at(at))
    }

    pub(super) fn len(&self) -> usize {
        self.by_number.len()
    }

    pub(super) fn tally(&self) -> Tally {
        self.tally
    }
}
